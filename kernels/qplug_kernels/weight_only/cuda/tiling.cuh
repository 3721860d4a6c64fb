// What both GEMM kernels share: the order of their tiles, and how a warp writes its sums.
//
// A tile is BLOCKS blocks of one band for each of its WARPS, by TOKENS. The blocks follow each other along the
// channels, unless there is a GATE: then block 0 holds the gates and block 1 the values. In each block, lane 4g + t
// holds sums[4j + 2h + e] for channel 2g + h of its warp's band and token 8j + 2t + e.
//
// Macros: WARPS, BLOCKS, TOKENS; PAIRS if every layer has an even number of channels; those of unpacking.cuh.
#pragma once
#include "product.cuh"
#include "unpacking.cuh"

constexpr int BLOCK_CHANNELS = WARPS * BAND;
constexpr int TILE_CHANNELS = BLOCKS / SOURCES * BLOCK_CHANNELS;
static_assert(SOURCES == 1 || BLOCKS == 2);

using Sums = float[BLOCKS][TOKENS / 2];

// Tiles that run at the same time span this many tokens, so that they share both operands in L2.
constexpr int STRIPE_TOKENS = 2048;

struct Corner {
  int channel_tile, token;
};

DEVICE Corner corner_of(int index, int channel_tiles, int token_tiles) {
  constexpr int STRIPE = STRIPE_TOKENS / TOKENS;
  const int first = index / (STRIPE * channel_tiles) * STRIPE, within = index % (STRIPE * channel_tiles);
  const int height = min(STRIPE, token_tiles - first);
  return {within / height, (first + within % height) * TOKENS};
}

DEVICE Place block_place(Place tile, int block) {
  return SOURCES == 1 ? Place{tile.layer, tile.channel + block * BLOCK_CHANNELS} : Place{block, tile.channel};
}

// Two neighbouring values as one word. `count` of them exist.
DEVICE u32 load_pair(const Element* source, int count) {
  if constexpr (PAIRS) return count > 0 ? *reinterpret_cast<const u32*>(source) : 0;
  return (count > 0 ? source[0].bits : 0) | u32(count > 1 ? source[1].bits : 0) << 16;
}

DEVICE void store_pair(Element* destination, u32 pair, int count) {
  if (PAIRS && count > 0) *reinterpret_cast<u32*>(destination) = pair;
  if (!PAIRS && count > 0) destination[0].bits = pair;
  if (!PAIRS && count > 1) destination[1].bits = pair >> 16;
}

// Those of a lane's two channels in each block.
struct Finishes {
  Finish values[BLOCKS][2];

  DEVICE Finishes(const Product& product, Place tile, int warp) {
#pragma unroll
    for (int i = 0; i < 2 * BLOCKS; i++) {
      const Place place = block_place(tile, i / 2);
      values[i / 2][i % 2] =
          Finish(product.layers[place.layer], place.channel + warp * BAND + threadIdx.x % 32 / 4 * 2 + i % 2);
    }
  }
};

// Straight from the registers: the eight lanes that share a token fill a whole 32-byte sector.
DEVICE void write_sums(const Product& product, Place tile, int first_token, int warp, const Sums& sums,
                       const Finishes& finishes) {
  // The addends of this many tokens of a lane are asked for together.
  constexpr int AT_ONCE = TOKENS < 64 ? TOKENS / 4 : 16;
  const Layer& layer = product.layers[tile.layer];
  const int lane = threadIdx.x % 32, token = first_token + lane % 4 * 2;
  // A lane's token i is this far on.
  auto distance = [](int i) { return i / 2 * 8 + i % 2; };
#pragma unroll
  for (int block = 0; block < BLOCKS / SOURCES; block++) {
    const int channel = tile.channel + block * BLOCK_CHANNELS + warp * BAND + lane / 4 * 2;
    const i64 offset = i64(token) * layer.channels + channel;
    auto count = [&](int i) { return token + distance(i) < product.tokens ? layer.channels - channel : 0; };
    auto output = [&](int i, int h) {
      auto finished = [&](int source) { return finishes.values[source][h](sums[source][i / 2 * 4 + 2 * h + i % 2]); };
      return SOURCES == 1 ? finished(block) : activate<GATE>(finished(0)) * finished(BLOCKS - 1);
    };
#pragma unroll
    for (int start = 0; start < TOKENS / 4; start += AT_ONCE) {
      u32 addends[AT_ONCE] = {};
      if (product.addend) {
#pragma unroll
        for (int i = start; i < start + AT_ONCE; i++)
          addends[i - start] = load_pair(product.addend + offset + i64(distance(i)) * layer.channels, count(i));
      }
#pragma unroll
      for (int i = start; i < start + AT_ONCE; i++) {
        const float2 addend = unpack_pair<Element>(addends[i - start]);
        store_pair(layer.output + offset + i64(distance(i)) * layer.channels,
                   pack_pair<Element>(output(i, 0) + addend.x, output(i, 1) + addend.y), count(i));
      }
    }
  }
}
