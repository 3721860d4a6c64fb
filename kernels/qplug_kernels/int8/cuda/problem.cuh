// What the GEMM kernels of both architectures are told, and the order in which they take tiles.
//
// Only the A operand of a tensor-core instruction can be sparse, so the weights are A and the activations B:
// a tile of sums is [channels, tokens]. A convolution's tokens are its output pixels. One launch can
// serve LAYERS layers of one shape that read the same input, such as Q, K and V.
#pragma once
#include "rows.cuh"

// Where the activation codes come from (the macro SOURCE).
enum Source {
  ROW_CODES,    // quantize_rows wrote them
  IMAGE_CODES,  // quantize_images wrote them, as [images, height, width, padded channels]
  OWN_CODES,    // each block quantizes its tokens into shared memory, which saves a launch
};

using Bias = BIAS;

struct Output {
  Element* data;          // [tokens, channels], or [images, channels, pixels]
  const float* scale;     // [weight rows]
  const Bias* bias;       // [weight rows], or null
  const Element* addend;  // [tokens / addend_span, channels]
  int addend_span;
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
  int pixels;    // tokens in one image, and 1 for a linear layer
  int channels;  // of each output; with GEGLU, half of the weight rows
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
  const int layer_tiles = ceil_div(problem.channels, TILE_CHANNELS);
  const int layer = LAYERS == 1 ? 0 : min(tile.channel / layer_tiles, LAYERS - 1);
  return {layer, (tile.channel - layer * layer_tiles) * TILE_CHANNELS, tile.token * TILE_TOKENS};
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
