// What the rounding passes hand to the attention kernel. `reference.py` defines the arithmetic.
//
// Macro: HEAD_WIDTH, of a head.
#pragma once
#include "types.cuh"

constexpr int TILE = 128;
// More than a Hopper card has multiprocessors.
constexpr int MAX_BLOCKS = 256;
// The codes of values are stored this much higher, so that every sum of them is positive.
constexpr int VALUE_OFFSET = 128;

// One head's, from a sample of its tokens.
struct alignas(16) Centers {
  float key_mean[HEAD_WIDTH];
  float value_mean[HEAD_WIDTH];
  float value_spread[HEAD_WIDTH];
};

struct alignas(8) TileScales {
  float key, value;
};

// A head's number counts on through the batch.
struct Rounded {
  i8* queries;              // [query heads, queries, HEAD_WIDTH]
  i8* keys;                 // [key heads, tiles, TILE, HEAD_WIDTH], each tile in the order of `key_row`
  u8* values;               // [key heads, tiles, HEAD_WIDTH, TILE], since wgmma transposes no 8-bit operand
  float* query_scales;      // [query heads, queries]
  TileScales* tile_scales;  // [key heads, tiles]
  Centers* centers;         // [key heads]
  u32* handed_on;           // [MAX_BLOCKS] zeros, for the attention kernel's blocks to count in
};

// Of 16 columns of scores, lane t of a quad gets 2t, 2t + 1, 2t + 8 and 2t + 9, but it must give the weights of
// keys 4t to 4t + 3 to the next product. With the keys in this order, the weights stay in the lanes that made them.
DEVICE int key_row(int key) { return key / 16 * 16 + key / 2 % 2 * 8 + key / 4 % 4 * 2 + key % 2; }
