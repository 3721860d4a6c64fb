// What the experts' kernels are told of a projection, and how a warp reads a band of it in each kind of storage.
//
// Weights go from memory straight into registers, one slice at a time. A slice is the weights that meet 128 bytes of a
// token, and it makes four A operands. A kind of band has:
//   Kind(projection, weights, channel).load(slice)  starts to read a Slice, which is zeros past any edge
//   unpack(slice, fragments)                        gives its A operands
//   load_tokens(words, rows, swizzled)              gives the matching B operands, from tokens in shared memory
//   multiply(sums, a, b0, b1)                       is the tensor cores' instruction, into sums of the type Total
//
// Macros: ELEMENT; KIND; GATE, and CLAMPED for gpt-oss's; for a PackedBand, those of unpacking.cuh.
#pragma once
#include "activations.cuh"
#include "band.cuh"
#include "sm80.cuh"

// The gates and the values are two sources, unless a CLAMPED gate finds them in neighbouring channels.
constexpr int SOURCES = GATE == NO_GATE || CLAMPED ? 1 : 2;
constexpr int SLICE_BYTES = 128;

struct Weights {
  const u8* codes;
  const u8* scales;
  const Element* bias;       // [channels], or null
  const float* input_scale;  // [features], for a kind that rounds its inputs
};

struct Projection {
  const Weights* table;  // [experts, SOURCES]
  int experts;
  int channels;   // of each source; even
  int features;   // 8 divides them
  int row_bytes;  // between the rows of weights that are not packed
};

DEVICE int lane() { return threadIdx.x % 32; }

DEVICE float gated(float gate, float value) {
  if constexpr (!CLAMPED) return activate<GATE>(gate) * value;
  constexpr float LIMIT = 7, SLOPE = 1.702f;
  // Unlike fminf, a comparison keeps a NaN.
  gate = gate > LIMIT ? LIMIT : gate, value = fabsf(value) > LIMIT ? copysignf(LIMIT, value) : value;
  return activate<SILU>(SLOPE * gate) / SLOPE * (value + 1);
}

// For A operands that have their features in the tensor cores' own order.
struct InOrder {
  using Total = float;
  static constexpr bool ROUNDS = false;
  static constexpr int SLICE_FEATURES = 64;

  // A token's 16-byte chunk c lies at c ^ swizzle(token).
  static DEVICE int swizzle(int token) { return token % 8; }

  // Eight tokens start at `rows`. Unless they are swizzled, they are one and the same.
  static DEVICE void load_tokens(u32 (&words)[2][4], u32 rows, bool swizzled) {
    const int token = swizzled ? lane() % 8 : 0;
#pragma unroll
    for (int half = 0; half < 2; half++)
      load_matrices(words[half], rows + token * SLICE_BYTES + ((4 * half + lane() / 8) ^ swizzle(token)) * 16);
  }

  static DEVICE void multiply(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    mma_16bit<Element>(sums, a, b0, b1);
  }
};

#ifdef UNPACKING
#include "unpacking.cuh"

// The tiles of a weight-only layer.
class PackedBand : public InOrder {
 public:
  struct Slice {
    Unpacking codes;
    u32 scales[TILE_GROUPS];
  };

  DEVICE PackedBand(const Projection& projection, const Weights& weights, int channel)
      : tiles(channel < projection.channels ? ceil_div(projection.features, TILE_FEATURES) : 0),
        codes(weights.codes + i64(channel / BAND) * tiles * TILE_BYTES),
        scales(weights.scales + channel / BAND * (tiles * TILE_FEATURES / GROUP) * GROUP_BYTES + lane() / 4 * 4) {}

  DEVICE Slice load(u32 tile) const {
    Slice slice = {};
    if (tile < tiles) {
      slice.codes = Unpacking(codes + tile * TILE_BYTES);
#pragma unroll
      for (int i = 0; i < TILE_GROUPS; i++)
        slice.scales[i] =
            __ldg(reinterpret_cast<const u32*>(scales + (tile * TILE_FEATURES / GROUP + i) * GROUP_BYTES));
    }
    return slice;
  }

  static DEVICE void unpack(const Slice& slice, u32 (&fragments)[4][4]) {
    scale_tile(slice.codes, slice.scales, fragments);
  }

 private:
  int tiles;
  const u8 *codes, *scales;
};
#endif

// Floats as [features, channels]. A word holds a lane's two channels, and two such words make two pairs of features.
class TransposedBand : public InOrder {
 public:
  struct Slice {
    u32 words[8][2];
  };

  DEVICE TransposedBand(const Projection& projection, const Weights& weights, int channel)
      : features(channel + lane() / 4 * 2 < projection.channels ? projection.features : 0),
        row_bytes(projection.row_bytes),
        first(weights.codes + 2 * channel + lane() / 4 * 4) {}

  DEVICE Slice load(int index) const {
    Slice slice = {};
#pragma unroll
    for (int i = 0; i < 16; i++)
      if (const int feature = index * SLICE_FEATURES + i / 2 * 8 + lane() % 4 * 2 + i % 2; feature < features)
        // The neighbouring bands want the rest of the line.
        asm volatile("ld.global.nc.L2::128B.u32 %0, [%1];"
                     : "=r"(slice.words[i / 2][i % 2])
                     : "l"(first + i64(feature) * row_bytes));
    return slice;
  }

  static DEVICE void unpack(const Slice& slice, u32 (&fragments)[4][4]) {
#pragma unroll
    for (int i = 0; i < 16; i++)
      fragments[i / 4][i % 4] = __byte_perm(slice.words[i / 2][0], slice.words[i / 2][1], i % 2 ? 0x7632 : 0x5410);
  }

 private:
  int features, row_bytes;
  const u8* first;
};

// Values of VALUE_BYTES as [channels, features]. A sum takes its terms in any order, so lane 4g + t just reads the
// chunks t and t + 4 of its two rows, and the same chunks of token g.
template <int VALUE_BYTES>
class RowBand {
 public:
  static constexpr int SLICE_FEATURES = SLICE_BYTES / VALUE_BYTES;

  struct Slice {
    uint4 chunks[2][2];  // by half and row
  };

  DEVICE RowBand(const Projection& projection, const Weights& weights, int channel)
      : row_bytes(projection.row_bytes),
        bytes_left(channel + lane() / 4 * 2 < projection.channels ? row_bytes - lane() % 4 * 16 : 0),
        first(weights.codes + i64(channel + lane() / 4 * 2) * row_bytes + lane() % 4 * 16) {}

  DEVICE Slice load(int index) const {
    Slice slice = {};
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (const int offset = index * SLICE_BYTES + i / 2 * 64; offset < bytes_left)
        slice.chunks[i / 2][i % 2] = load_streaming(first + i % 2 * row_bytes + offset);
    return slice;
  }

  static DEVICE void unpack(const Slice& slice, u32 (&fragments)[4][4]) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const uint4& chunk = slice.chunks[i / 2][i % 2];
      u32(&first)[4] = fragments[i / 2 * 2], (&second)[4] = fragments[i / 2 * 2 + 1];
      first[i % 2] = chunk.x, first[2 + i % 2] = chunk.y, second[i % 2] = chunk.z, second[2 + i % 2] = chunk.w;
    }
  }

  // Eight lanes read at once, which is half a row of each of two tokens.
  static DEVICE int swizzle(int token) { return token % 2 * 4; }

  static DEVICE void load_tokens(u32 (&words)[2][4], u32 rows, bool swizzled) {
    const int token = swizzled ? lane() / 4 : 0;
#pragma unroll
    for (int half = 0; half < 2; half++)
      load_shared(words[half], rows + token * SLICE_BYTES + ((4 * half + lane() % 4) ^ swizzle(token)) * 16);
  }

 private:
  int row_bytes, bytes_left;
  const u8* first;
};

struct FloatBand : RowBand<2> {
  using RowBand::RowBand;
  using Total = float;
  static constexpr bool ROUNDS = false;

  static DEVICE void multiply(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    mma_16bit<Element>(sums, a, b0, b1);
  }
};

// INT8 weights with an FP32 scale for each channel, times tokens that are rounded to INT8 for each expert.
struct Int8Band : RowBand<1> {
  using RowBand::RowBand;
  using Total = int;
  static constexpr bool ROUNDS = true;

  static DEVICE void multiply(int (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) { mma_int8(sums, a, b0, b1); }
};

using Kind = KIND;
using Total = Kind::Total;

// Adds the product of a slice's A operands and eight tokens.
DEVICE void multiply_slice(Total (&sums)[4], const u32 (&fragments)[4][4], const u32 (&tokens)[2][4]) {
#pragma unroll
  for (int i = 0; i < 4; i++)
    Kind::multiply(sums, fragments[i], tokens[i / 2][i % 2 * 2], tokens[i / 2][i % 2 * 2 + 1]);
}

// What turns the sums of a lane's two channels into outputs. It is asked for long before those are ready.
struct Finish {
  u32 biases = 0;
  float2 scales = {};

  Finish() = default;

  DEVICE Finish(const Projection& projection, const Weights& weights, int band_channel) {
    const int channel = band_channel + lane() / 4 * 2;
    if (channel >= projection.channels) return;
    if (weights.bias) biases = *reinterpret_cast<const u32*>(weights.bias + channel);
    if constexpr (Kind::ROUNDS) scales = *reinterpret_cast<const float2*>(weights.scales + 4 * channel);
  }

  DEVICE float2 operator()(Total first, Total second, float token_scale) const {
    const float2 bias = unpack_pair<Element>(biases);
    if constexpr (!Kind::ROUNDS) return {first + bias.x, second + bias.y};
    return {first * token_scale * scales.x + bias.x, second * token_scale * scales.y + bias.y};
  }
};
