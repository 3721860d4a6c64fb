// Copies and reads the tiles that `weight_only/layout.py` describes. This is the only part of the kernels that depends
// on the weights' format.
//
// Macros: LEVELS, a kind of levels.cuh; those of scaling.cuh.
#pragma once
#include "levels.cuh"
#include "scaling.cuh"
#include "sm80.cuh"

using Levels = LEVELS;
constexpr int TILE_FEATURES = 64;
constexpr int TILE_BYTES = BAND * TILE_FEATURES * Levels::BITS / 8;

// The bytes of the records that cover a band's first tiles, or any aligned run of a power of two of them.
__host__ __device__ constexpr int record_bytes(int tiles) {
  return ceil_div(tiles * TILE_FEATURES, SPAN) * RECORD_BYTES;
}

// How far into a band's records the one lies that covers a tile's first feature.
DEVICE u32 record_offset(u32 tile) {
  return (SPAN < TILE_FEATURES ? tile * (TILE_FEATURES / SPAN) : tile / ceil_div(SPAN, TILE_FEATURES)) * RECORD_BYTES;
}

// A warp starts to copy BYTES, of which those from `valid` on are zeros. Both addresses are the lane's own, 16 bytes
// past its neighbour's.
template <int BYTES>
DEVICE void copy_by_warp(u32 destination, const u8* source, int valid) {
#pragma unroll
  for (int offset = 0; offset < BYTES; offset += 512)
    if (const int own = offset + threadIdx.x % 32 * 16; offset + 512 <= BYTES || own < BYTES)
      copy_async(destination + offset, source + offset, own < valid);
}

// A lane's codes of a tile in shared memory.
struct TileCodes {
  u32 words[Levels::BITS];

  TileCodes() = default;

  DEVICE explicit TileCodes(u32 tile) {
    constexpr int RUN = Levels::BITS % 4 == 0 ? 4 : Levels::BITS % 2 == 0 ? 2 : 1;
#pragma unroll
    for (int i = 0; i < Levels::BITS; i += RUN)
      load_shared(reinterpret_cast<u32(&)[RUN]>(words[i]), tile + i * 128 + threadIdx.x % 32 * RUN * 4);
  }
};

// A tile's four A operands with their scales applied, for kernels that have too many sums to scale those instead.
// `index` is the tile's place in its band.
DEVICE void decode_tile(u32 tile, u32 records, u32 index, u32 (&fragments)[4][4]) {
  const TileCodes codes(tile);
  auto both = [](float value) { return pack_pair<Element>(value, value); };
  constexpr int GROUP_WORDS = GROUP < TILE_FEATURES ? GROUP / 16 : 4;
#pragma unroll
  for (int first = 0; first < 4; first += GROUP_WORDS) {
    const Group group(records, index * TILE_FEATURES, 16 * first);
    const u32 scales[2] = {both(Levels::UNIT * group.scale.x), both(Levels::UNIT * group.scale.y)};
    const u32 offsets[2] = {both(group.offset.x), both(group.offset.y)};
#pragma unroll
    for (int w = first; w < first + GROUP_WORDS; w++) {
      Levels::decode(codes.words, w, fragments[w]);
#pragma unroll
      for (int i = 0; i < 4; i++)
        fragments[w][i] =
            multiply_add_pairs(fragments[w][i], scales[i % 2], HAS_OFFSETS ? offsets[i % 2] : MINUS_ZEROS);
    }
  }
}

// Tokens that are multiplied by 2^LOG_GAIN can meet raw levels, and their products stay far from both ends of FP32's
// range.
constexpr int LOG_GAIN = Levels::LOG_SHRINK > 64 ? 64 : 0;

// The products of levels and tokens that share a scale. GAINED says that the tokens have their gain.
template <bool GAINED>
class GroupSums {
  static constexpr bool IS_RAW = GAINED && Levels::LOG_SHRINK, IS_BIASED = IS_RAW && Levels::RAW_BIAS;

 public:
  static constexpr bool NEEDS_INPUTS = HAS_OFFSETS || IS_BIASED;

  // What `add_scaled` leaves for its caller to multiply by, once for many groups.
  static DEVICE float unit() { return IS_RAW ? power_of_two(Levels::LOG_SHRINK - LOG_GAIN) : Levels::UNIT; }

  template <class Kind = Levels>
  DEVICE void add(const TileCodes& codes, int w, u32 b0, u32 b1) {
    u32 fragment[4];
    if constexpr (IS_RAW) Kind::decode_raw(codes.words, w, fragment);
    else Kind::decode(codes.words, w, fragment);
    mma_16bit<Element>(products, fragment, b0, b1);
  }

  // Offsets and raw levels' bias need the sum of the group's tokens.
  DEVICE void add_inputs(u32 b0, u32 b1) {
    const u32 one = constant_pair(1), ones[4] = {one, one, one, one};
    if constexpr (NEEDS_INPUTS) mma_16bit<Element>(inputs, ones, b0, b1);
  }

  // Adds the sum at a place of the tensor cores' result to `total`.
  DEVICE void add_scaled(float& total, int place, const Group& group) const {
    constexpr float BIAS = Levels::RAW_BIAS / 128.0f;
    const float sum =
        IS_BIASED ? products[place] - inputs[place] * (BIAS * power_of_two(7 - Levels::LOG_SHRINK)) : products[place];
    total += sum * (place < 2 ? group.scale.x : group.scale.y);
    if constexpr (HAS_OFFSETS) total += inputs[place] * ((place < 2 ? group.offset.x : group.offset.y) / Levels::UNIT);
  }

 private:
  float products[4] = {}, inputs[4] = {};
};

// Adds the product of TILES tiles and eight tokens. The levels are multiplied as they are, and each group's sums are
// scaled in FP32. `tokens_of(pair, words)` gives the B operands for the features from 32 * pair on.
template <int TILES, bool GAINED, class Tokens>
DEVICE void multiply_tiles(float (&sums)[4], u32 tiles, u32 records, u32 index, Tokens tokens_of) {
  constexpr int GROUP_WORDS = GROUP / 16 < 4 * TILES ? GROUP / 16 : 4 * TILES;
  TileCodes codes;
  float totals[4] = {-0.0f, -0.0f, -0.0f, -0.0f};
  u32 tokens[4];
#pragma unroll
  for (int first = 0; first < 4 * TILES; first += GROUP_WORDS) {
    const Group group(records, index * TILE_FEATURES, 16 * first);
    GroupSums<GAINED> own;
#pragma unroll
    for (int w = first; w < first + GROUP_WORDS; w++) {
      if (w % 4 == 0) codes = TileCodes(tiles + w / 4 * TILE_BYTES);
      if (w % 2 == 0) tokens_of(w / 2, tokens);
      own.add(codes, w % 4, tokens[w % 2 * 2], tokens[w % 2 * 2 + 1]);
      own.add_inputs(tokens[w % 2 * 2], tokens[w % 2 * 2 + 1]);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) own.add_scaled(totals[i], i, group);
  }
#pragma unroll
  for (int i = 0; i < 4; i++) sums[i] += GroupSums<GAINED>::unit() * totals[i];
}
