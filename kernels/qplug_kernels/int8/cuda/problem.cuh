// What the GEMM kernels of both architectures are told, and the order in which they take tiles.
//
// Only the A operand of a tensor-core instruction can be sparse, so the weights are A and the activations B:
// a tile of sums is [channels, tokens]. A convolution's tokens are its output pixels. One launch can
// serve LAYERS layers that read the same input, such as Q, K and V. With a GATE there are two, the values and then
// the gates, which make one output.
#pragma once
#include "activations.cuh"
#include "rows.cuh"

// Where the activation codes come from (the macro SOURCE).
enum Source {
  ROW_CODES,    // quantize_rows wrote them
  IMAGE_CODES,  // quantize_images wrote them, as [images, height, width, padded channels]
  OWN_CODES,    // each block quantizes its tokens into shared memory, which saves a launch
};

using Bias = BIAS;

constexpr bool GATED = GATE != NO_GATE;

struct Output {
  Element* data;          // [tokens, channels], or [images, channels, pixels]
  const float* scale;     // [channels]
  const Bias* bias;       // [channels], or null
  const Element* addend;  // [tokens, channels]
  const Element* shared;  // the gain or the shift: [tokens / shared_span, channels], with rows shared_stride apart
  int shared_span, shared_stride;
  int channels;
  int first_row;  // of the weights, which may hold both values and gates
};

struct Window {
  int height, width;  // of the input
  int output_width;
  int taps_x;
  int stride_y, stride_x;
  int padding_y, padding_x;
  int dilation_y, dilation_x;
};

struct Problem {
  Rows rows;
  Output outputs[LAYERS];
  const float* token_scales;  // [tokens / pixels]
  Window window;
  int tokens;
  int pixels;  // tokens in one image, and 1 for a linear layer
  int taps;
  int tap_features;   // padded features of each tap
  int channel_tiles;  // of all layers together
  int token_tiles;
  int band;  // token tiles that go through the channels together
};

struct TileIndex {
  int channel, token;
};

// Tiles that run at the same time form a block `band` tokens tall, so that they share both operands in L2.
DEVICE TileIndex tile_at(const Problem& problem, int index) {
  const int band_tiles = problem.band * problem.channel_tiles;
  const int first_token = index / band_tiles * problem.band;
  const int height = min(problem.band, problem.token_tiles - first_token);
  return {index % band_tiles / height, first_token + index % band_tiles % height};
}

// Where a tile begins.
struct Corner {
  int layer, channel, token;
};

template <int TILE_CHANNELS, int TILE_TOKENS>
DEVICE Corner corner_of(const Problem& problem, TileIndex tile) {
  int layer = 0;
#pragma unroll
  for (int i = 0; i < (GATED ? 0 : LAYERS - 1); i++)
    if (const int tiles = ceil_div(problem.outputs[i].channels, TILE_CHANNELS); layer == i && tile.channel >= tiles)
      tile.channel -= tiles, layer++;
  return {layer, tile.channel * TILE_CHANNELS, tile.token * TILE_TOKENS};
}

// The input pixel under the first tap of a token's window. It may lie in the padding.
struct WindowOrigin {
  int image, y, x;
};

DEVICE WindowOrigin window_origin(const Problem& problem, int token) {
  const Window& window = problem.window;
  const int pixel = token % problem.pixels;
  return {token / problem.pixels, pixel / window.output_width * window.stride_y - window.padding_y,
          pixel % window.output_width * window.stride_x - window.padding_x};
}

// Positions past the edge of the weights load as zeros, which the instruction does not allow. Their values are
// zeros too, so any valid pattern will do.
DEVICE u32 valid_positions(u32 positions) { return positions ? positions : 0x44444444; }
