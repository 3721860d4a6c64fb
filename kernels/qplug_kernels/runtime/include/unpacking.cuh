// Reads the tiles that `weight_only/layout.py` describes. This is the only part of the kernels that depends on the
// weights' format.
//
// An unpacking has the BITS of a code. It is made from a tile's address in shared memory, and its decode(w, fragment)
// gives the lane's part of the A operand for the features from 16w on, without their scales.
//
// Macros: UNPACKING; GROUP, the features that share a scale.
#pragma once
#include "band.cuh"
#include "sm80.cuh"

constexpr int TILE_FEATURES = 64;
// The FP16 scales of one band and one group. Word g has those of lane 4g + t's two channels.
constexpr int GROUP_BYTES = BAND * 2;
constexpr int TILE_GROUPS = ceil_div(TILE_FEATURES, GROUP);

DEVICE u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  u32 result;
  if constexpr (is_same<Element, Half>) asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  else asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// (word & mask) | exponents, in one instruction where the compiler would take two.
DEVICE u32 nibbles_under(u32 word, u32 mask, u32 exponents) {
  u32 pair;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(pair) : "r"(word), "r"(mask), "r"(exponents));
  return pair;
}

// The integers from -8 to 7, exactly. A nibble in the mantissa of a power of two adds to it, and one subtraction
// removes both that power and the stored offset of 8.
struct Int4 {
  static constexpr int BITS = 4;
  u32 words[4];

  DEVICE explicit Int4(u32 tile) { load_shared(words, tile + threadIdx.x % 32 * 16); }

  DEVICE void decode(int w, u32 (&fragment)[4]) const {
    const u32 word = words[w];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      if constexpr (is_same<Element, BFloat16>)  // (128 + nibble) - 136
        fragment[i] = multiply_add_pairs(nibbles_under(word >> 4 * i, 0x000f000f, 0x43004300), 0x3f803f80, 0xc308c308);
      else if (i % 2 == 0)  // (1024 + nibble) - 1032
        fragment[i] = multiply_add_pairs(nibbles_under(word >> 4 * i, 0x000f000f, 0x64006400), 0x3c003c00, 0xe408e408);
      else  // (1024 + 16 nibble) / 16 - 72, which saves a shift
        fragment[i] =
            multiply_add_pairs(nibbles_under(word >> 4 * (i - 1), 0x00f000f0, 0x64006400), 0x2c002c00, 0xd480d480);
    }
  }
};

using Unpacking = UNPACKING;
constexpr int TILE_BYTES = BAND * TILE_FEATURES * Unpacking::BITS / 8;

// A warp starts to copy a tile, or zeros. Both addresses are the lane's own, 16 bytes past its neighbour's.
DEVICE void copy_tile(u32 destination, const u8* source, bool valid = true) {
#pragma unroll
  for (int offset = 0; offset < TILE_BYTES; offset += 512)
    if (offset + 512 <= TILE_BYTES || offset + threadIdx.x % 32 * 16 < TILE_BYTES)
      copy_async(destination + offset, source + offset, valid);
}

// A tile's four A operands with their scales applied, for kernels that have too many sums to scale those instead.
// `scales` is the address of the tile's first group.
DEVICE void decode_tile(u32 tile, u32 scales, u32 (&fragments)[4][4]) {
  constexpr u32 MINUS_ZEROS = 0x80008000;
  const int lane = threadIdx.x % 32;
  const Unpacking codes(tile);
  u32 factors[TILE_GROUPS][2];
#pragma unroll
  for (int group = 0; group < TILE_GROUPS; group++) {
    const float2 scale = unpack_pair<Half>(load_shared(scales + group * GROUP_BYTES + lane / 4 * 4));
    factors[group][0] = pack_pair<Element>(scale.x, scale.x), factors[group][1] = pack_pair<Element>(scale.y, scale.y);
  }
#pragma unroll
  for (int word = 0; word < 4; word++) {
    codes.decode(word, fragments[word]);
#pragma unroll
    for (int i = 0; i < 4; i++)
      fragments[word][i] = multiply_add_pairs(fragments[word][i], factors[word * TILE_GROUPS / 4][i % 2], MINUS_ZEROS);
  }
}
