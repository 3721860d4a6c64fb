// What the experts' kernels are told of a projection, and how a warp reads a band of it in each kind of storage.
//
// A slice is the weights of a band that meet 128 bytes of a token, and it makes four A operands. A kind of band has:
//   Kind(projection, weights, channel)
//   fetch<COUNT>(slot, slice)  starts to copy that many slices of SLOT_BYTES each, which are zeros past any edge
//   unpack(slot, slice, fragments)  gives the A operands, once the warp's copies have arrived
//   multiply(sums, a, b0, b1)  is the tensor cores' instruction, into sums of the type Total
//
// Macros: ELEMENT; KIND; GATE, and CLAMPED for gpt-oss's; for a PackedBand, those of unpacking.cuh.
#pragma once
#include "activations.cuh"
#include "levels.cuh"
#include "sm80.cuh"

// The gates and the values are two sources, unless a CLAMPED gate finds them in neighbouring channels.
constexpr int SOURCES = GATE == NO_GATE || CLAMPED ? 1 : 2;
constexpr int SLICE_BYTES = 128;

struct alignas(16) Weights {
  const u8* codes;
  const u8* scales;          // the records of a packed weight, or the scales of FP8 blocks
  const float* row_scales;   // [channels]
  const Element* bias;       // [channels], or null
  const float* input_scale;  // [features], for a kind that rounds its inputs
};

struct Projection {
  const Weights* table;  // [experts, SOURCES]
  int experts;
  int channels;   // of each source; 8 divides them
  int features;   // likewise
  int row_bytes;  // between the rows of weights that are not packed
};

// Each thread of the grid asks for one 128-byte line of the table.
DEVICE void prefetch_table(const Projection& projection) {
  if (const u32 offset = 128 * (blockIdx.x * blockDim.x + threadIdx.x);
      offset < projection.experts * SOURCES * sizeof(Weights))
    prefetch_to_l2(reinterpret_cast<const u8*>(projection.table) + offset);
}

DEVICE int lane() { return threadIdx.x % 32; }

// The value as it is, but the compiler must keep it. It would work an address out anew in every round of a loop.
DEVICE const u8* kept(const u8* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

DEVICE u32 kept(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

DEVICE float gated(float gate, float value) {
  if constexpr (!CLAMPED) return activate<GATE>(gate) * value;
  constexpr float LIMIT = 7, SLOPE = 1.702f;
  // Unlike fminf, a comparison keeps a NaN.
  gate = gate > LIMIT ? LIMIT : gate, value = fabsf(value) > LIMIT ? copysignf(LIMIT, value) : value;
  return activate<SILU>(SLOPE * gate) / SLOPE * (value + 1);
}

// Rows of 128 bytes in shared memory have their 16-byte chunks swizzled, so that any eight rows cover all banks.
DEVICE u32 swizzled(u32 row, u32 chunk) { return row * SLICE_BYTES + (chunk ^ row % 8) * 16; }

// The B operands of a slice, for the eight tokens from `rows` on. With ONE, all eight are that one row, unswizzled.
template <bool ONE = false>
DEVICE void load_tokens(u32 (&words)[2][4], u32 rows) {
#pragma unroll
  for (int half = 0; half < 2; half++)
    load_matrices(words[half], rows + swizzled(ONE ? 0 : lane() % 8, 4 * half + lane() / 8));
}

struct SixteenBits {
  using Total = float;
  static constexpr bool ROUNDS = false;
  static constexpr int SLICE_FEATURES = 64;

  static DEVICE void multiply(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    mma_16bit<Element>(sums, a, b0, b1);
  }
};

#ifdef LEVELS
#include "unpacking.cuh"

// A tile of a weight-only layer, and then its records.
class PackedBand : public SixteenBits {
 public:
  static constexpr int SLOT_BYTES = TILE_BYTES + record_bytes(1);

  DEVICE PackedBand(const Projection& projection, const Weights& weights, int channel)
      : tiles(kept(channel < projection.channels ? ceil_div(projection.features, TILE_FEATURES) : 0)),
        codes(kept(weights.codes + i64(channel / BAND) * tiles * TILE_BYTES + lane() * 16)),
        records(kept(weights.scales + channel / BAND * record_bytes(tiles) + lane() % RECORD_LANES * 16)) {}

  template <int COUNT>
  DEVICE void fetch(u32 slot, u32 first) const {
    const u8* const source = kept(codes + u64(first) * TILE_BYTES);
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      copy_by_warp<TILE_BYTES>(slot + i * SLOT_BYTES + lane() * 16, source + i * TILE_BYTES,
                               first + i < tiles ? TILE_BYTES : 0);
    // One copy brings the records of as many tiles as the lanes allow.
    constexpr u32 AT_ONCE = 32 / RECORD_LANES;
#pragma unroll
    for (u32 start = 0; start < COUNT; start += AT_ONCE)
      if (const u32 i = start + lane() / RECORD_LANES; i < min(COUNT, start + AT_ONCE))
        copy_async(slot + i * SLOT_BYTES + TILE_BYTES + lane() % RECORD_LANES * 16, records + record_offset(first + i),
                   first + i < tiles);
  }

  static DEVICE void unpack(u32 slot, int slice, u32 (&fragments)[4][4]) {
    decode_tile(slot, slot + TILE_BYTES, slice, fragments);
  }

 private:
  static constexpr u32 RECORD_LANES = record_bytes(1) / 16;
  u32 tiles;
  const u8 *codes, *records;
};
#endif

// Floats as [features, channels]. A word holds a lane's two channels, and two such words make two pairs of features.
// In shared memory the even features of each eight come first, which keeps a warp's words in different banks.
class TransposedBand : public SixteenBits {
 public:
  static constexpr int SLOT_BYTES = BAND * SLICE_BYTES;

  DEVICE TransposedBand(const Projection& projection, const Weights& weights, int channel)
      : features(channel + lane() % 2 * 8 < projection.channels ? projection.features : 0),
        row_bytes(projection.row_bytes),
        first(kept(weights.codes + 2 * channel + lane() % 2 * 16)) {}

  template <int COUNT>
  DEVICE void fetch(u32 slot, int slice) const {
    const int row = lane() / 2, own = row / 8 * 8 + row % 4 * 2 + row / 4 % 2;
#pragma unroll
    for (int i = 0; i < 4 * COUNT; i++) {
      const int feature = slice * SLICE_FEATURES + 16 * i + own;
      copy_async(slot + 512 * i + lane() * 16, first + i64(feature) * row_bytes, feature < features);
    }
  }

  static DEVICE void unpack(u32 slot, int, u32 (&fragments)[4][4]) {
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const u32 address = slot + 256 * i + lane() % 4 * 32 + lane() / 4 * 4;
      const u32 even = load_shared(address), odd = load_shared(address + 128);
      fragments[i / 2][i % 2 * 2] = __byte_perm(even, odd, 0x5410);
      fragments[i / 2][i % 2 * 2 + 1] = __byte_perm(even, odd, 0x7632);
    }
  }

 private:
  int features, row_bytes;
  const u8* first;
};

// Values as [channels, features]. In shared memory the channels stand in the order of A's rows.
class RowBand {
 public:
  static constexpr int SLOT_BYTES = BAND * SLICE_BYTES;

  DEVICE RowBand(const Projection& projection, const Weights& weights, int channel)
      : row_bytes(projection.row_bytes),
        rows(kept(max(0, projection.channels - channel))),
        first(kept(weights.codes + i64(channel + lane() / 8 * 2) * row_bytes + lane() % 8 * 16)) {}

  template <int COUNT>
  DEVICE void fetch(u32 slot, int slice) const {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      // Row 4i + lane / 8 of A stands for this channel past the lane's first.
      const int channel = i % 2 * 8 + i / 2;
      const u8* const source = kept(first + u32(channel * row_bytes + slice * SLICE_BYTES));
#pragma unroll
      for (int j = 0; j < COUNT; j++)
        copy_async(slot + j * SLOT_BYTES + swizzled(4 * i + lane() / 8, lane() % 8), source + j * SLICE_BYTES,
                   channel < rows && (slice + j) * SLICE_BYTES + lane() % 8 * 16 < row_bytes);
    }
  }

  static DEVICE void unpack(u32 slot, int, u32 (&fragments)[4][4]) {
#pragma unroll
    for (int i = 0; i < 4; i++) load_matrices(fragments[i], slot + swizzled(lane() % 16, 2 * i + lane() / 16));
  }

 private:
  int row_bytes, rows;
  const u8* first;
};

struct FloatBand : RowBand, SixteenBits {
  using RowBand::RowBand;
};

// INT8 weights with an FP32 scale for each channel, times tokens that are rounded to INT8 for each expert.
struct Int8Band : RowBand {
  using RowBand::RowBand;
  using Total = int;
  static constexpr bool ROUNDS = true;
  static constexpr int SLICE_FEATURES = 128;

  static DEVICE void multiply(int (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) { mma_int8(sums, a, b0, b1); }
};

// E4M3 bits as [channels, features], which become 16-bit operands. A word of a row gives a pair of even features and a
// pair of odd ones, so `round_to_fp8.cu` puts the tokens in that order. With BLOCKS, a band has an FP32 scale for each
// 128 features, which follows the slice's rows.
template <bool BLOCKS>
class Fp8Band : public SixteenBits {
 public:
  static constexpr int SLOT_BYTES = BAND * SLICE_FEATURES + 16;

  DEVICE Fp8Band(const Projection& projection, const Weights& weights, int channel)
      : row_bytes(channel < projection.channels ? projection.row_bytes : 0),
        first(kept(weights.codes + i64(channel + lane() / 4 * 2) * row_bytes + lane() % 4 * 16)),
        scales(weights.scales + channel / BAND * (row_bytes / 128) * 4) {}

  template <int COUNT>
  DEVICE void fetch(u32 slot, int slice) const {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const int offset = (slice + i) * SLICE_FEATURES;
#pragma unroll
      for (int h = 0; h < 2; h++)
        copy_async(slot + i * SLOT_BYTES + place(8 * h + lane() / 4, lane() % 4), first + h * row_bytes + offset,
                   offset + lane() % 4 * 16 < row_bytes);
      if (BLOCKS && lane() == 0)
        copy_async<4>(slot + i * SLOT_BYTES + BAND * SLICE_FEATURES, scales + offset / 128 * 4, offset < row_bytes);
    }
  }

  static DEVICE void unpack(u32 slot, int, u32 (&fragments)[4][4]) {
    u32 words[8];
#pragma unroll
    for (int half = 0; half < 2; half++)
      load_matrices(reinterpret_cast<u32(&)[4]>(words[4 * half]), slot + place(lane() % 16, 2 * half + lane() / 16));
    const float scale = BLOCKS ? __uint_as_float(load_shared(slot + BAND * SLICE_FEATURES)) : 1;
#pragma unroll
    for (int w = 0; w < 4; w++) {
      u32 levels[4];
      SmallFloats<4, 3>::decode(words, w, levels);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const u32 pair = levels[i % 2 * 2 + i / 2];
        fragments[w][i] = BLOCKS ? multiply_add_pairs(pair, pack_pair<Element>(scale, scale), MINUS_ZEROS) : pair;
      }
    }
  }

 private:
  int row_bytes;
  const u8 *first, *scales;

  // The 16-byte chunks are swizzled, so that any eight rows cover all banks.
  static DEVICE u32 place(u32 row, u32 chunk) { return row * SLICE_FEATURES + (chunk ^ row / 2 % 4) * 16; }
};

using Kind = KIND;
using Total = Kind::Total;

// Adds the product of a slice's A operands and eight tokens.
DEVICE void multiply_fragments(Total (&sums)[4], const u32 (&fragments)[4][4], const u32 (&tokens)[2][4]) {
#pragma unroll
  for (int i = 0; i < 4; i++)
    Kind::multiply(sums, fragments[i], tokens[i / 2][i % 2 * 2], tokens[i / 2][i % 2 * 2 + 1]);
}

// The same for a slice that meets no other tokens. Packed weights then have fewer sums to scale than operands.
DEVICE void multiply_slot(Total (&sums)[4], u32 slot, int slice, const u32 (&tokens)[2][4]) {
#ifdef LEVELS
  multiply_tiles<1, false>(sums, slot, slot + TILE_BYTES, slice, [&](int pair, u32(&words)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i++) words[i] = tokens[pair][i];
  });
#else
  u32 fragments[4][4];
  Kind::unpack(slot, slice, fragments);
  multiply_fragments(sums, fragments, tokens);
#endif
}

// What turns the sums of two neighbouring channels into outputs. It is asked for long before those are ready.
struct Finish {
  u32 biases = 0;
  float2 scales = {};

  Finish() = default;

  DEVICE Finish(const Projection& projection, const Weights& weights, int channel) {
    if (channel >= projection.channels) return;
    if (weights.bias) biases = *reinterpret_cast<const u32*>(weights.bias + channel);
    if constexpr (ROW_SCALES) scales = *reinterpret_cast<const float2*>(weights.row_scales + channel);
  }

  DEVICE float2 operator()(float first, float second, float token_scale) const {
    const float2 bias = unpack_pair<Element>(biases);
    if constexpr (!ROW_SCALES) return {first + bias.x, second + bias.y};
    return {first * token_scale * scales.x + bias.x, second * token_scale * scales.y + bias.y};
  }
};
