// What the kernels that multiply 16-bit inputs by stored weights are told.
//
// Macros: ELEMENT; LAYERS that read the same input; GATE if the output is gate(first layer) * second layer.
#pragma once
#include "activations.cuh"
#include "band.cuh"

constexpr int MAX_LAYERS = 4;
// The layers that make one output.
constexpr int SOURCES = GATE == NO_GATE ? 1 : 2;

struct Layer {
  const u8* weights;
  const u8* scales;
  const float* row_scales;
  const Element* bias;  // [channels], or null
  Element* output;      // [tokens, channels]
  int channels;
};

struct Product {
  Layer layers[MAX_LAYERS];
  const Element* input;   // [tokens, features], where 8 divides the features
  const Element* addend;  // like the output, or null
  int tokens;
  int features;
};

struct Place {
  int layer, channel;
};

// Where a run of CHANNELS begins, when the runs of all outputs are counted through.
template <int CHANNELS>
DEVICE Place place_of(const Product& product, int run) {
  int layer = 0;
#pragma unroll
  for (int i = 0; i < LAYERS / SOURCES - 1; i++)
    if (const int runs = ceil_div(product.layers[i].channels, CHANNELS); layer == i && run >= runs)
      run -= runs, layer++;
  return {layer, run * CHANNELS};
}

// What turns a channel's sum into its output. It is asked for long before that is ready.
struct Finish {
  Element bias;  // as it is, since converting it would wait for it
  float scale;

  Finish() = default;

  DEVICE Finish(const Layer& layer, int channel)
      : bias(layer.bias && channel < layer.channels ? layer.bias[channel] : Element{}),
        scale(ROW_SCALES && channel < layer.channels ? layer.row_scales[channel] : 1) {}

  DEVICE float operator()(float sum) const { return sum * scale + to_float(bias); }
};
