// Turning activations into INT8 codes, eight at a time. `int8/weights.py` defines the arithmetic.
#pragma once
#include "vectors.cuh"

constexpr float SMALLEST_PEAK = 1e-30f;

// Unlike fmaxf this keeps a NaN, which must reach the scale and so the output.
DEVICE float max_keeping_nan(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

// Rounds values * multiplier, which must lie within +-127, to eight bytes.
DEVICE uint2 encode(const float (&values)[VECTOR], float multiplier) {
  // Adding 1.5 * 2^23 leaves the nearest integer in the low mantissa bits, at four times the rate of a
  // conversion. A fused multiply-add would round once where the reference rounds twice.
  constexpr float ROUNDER = 12582912.0f;
  u32 bits[VECTOR];
#pragma unroll
  for (int i = 0; i < VECTOR; i++) bits[i] = __float_as_uint(__fadd_rn(__fmul_rn(values[i], multiplier), ROUNDER));
  auto low_bytes = [](u32 a, u32 b, u32 c, u32 d) {
    return __byte_perm(__byte_perm(a, b, 0x40), __byte_perm(c, d, 0x40), 0x5410);
  };
  return make_uint2(low_bytes(bits[0], bits[1], bits[2], bits[3]), low_bytes(bits[4], bits[5], bits[6], bits[7]));
}

struct Largest {
  DEVICE float operator()(float a, float b) const { return max_keeping_nan(a, b); }
};

// The rotation of `int8/rotation.py`, over the 64 values that eight neighbouring lanes hold. `lanes` call it together.
// Of its six rounds of sums and differences, three stay within a thread and three take a shuffle for each value.
DEVICE void rotate_block(float (&values)[VECTOR], u32 lanes = ALL_LANES) {
  const int lane = threadIdx.x;
  // The matrix negates the values for which bits 0 and 1, 2 and 3, or 4 and 5 of the index are both set.
  const float low = (lane & 6) == 6 ? -0.125f : 0.125f, high = lane & 1 ? -low : low;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const float a = values[i] * (i == 3 ? -low : low), factor = i == 3 ? -high : high;
    values[i] = fmaf(values[i + 4], factor, a);
    values[i + 4] = fmaf(values[i + 4], -factor, a);
  }
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2)
#pragma unroll
    for (int i = 0; i < VECTOR; i++)
      if (!(i & distance)) {
        const float a = values[i], b = values[i + distance];
        values[i] = a + b, values[i + distance] = a - b;
      }
#pragma unroll
  for (int distance = 1; distance < 8; distance *= 2) {
    const float sign = lane & distance ? -1.0f : 1.0f;
#pragma unroll
    for (int i = 0; i < VECTOR; i++) values[i] = fmaf(values[i], sign, __shfl_xor_sync(lanes, values[i], distance));
  }
}

// How a layer wants its input rounded.
struct Rounding {
  const float* input_scale;  // [features]
  int features;
  int padded_features;
};

// Calls store(column, codes) for this thread's share of a row, padding included, and returns the row's scale.
// WIDTH threads hold a row, each with values[v] from column_of(v) on and with zeros past the features. The block's
// first THREADS threads call it together. ALIGNED promises that 8 divides the features.
template <int WIDTH, int THREADS, bool ALIGNED, bool SMOOTHED, bool ROTATED, int VECTORS, class Column, class Store>
DEVICE float round_row(const Rounding& rounding, float (&values)[VECTORS][VECTOR], float* scratch, Column column_of,
                       Store store) {
  static_assert(!ROTATED || WIDTH % 8 == 0);
  // Two running maxima halve the chain of dependent instructions, which a short kernel has to wait for.
  float peaks[2] = {SMALLEST_PEAK, SMALLEST_PEAK};
#pragma unroll
  for (int v = 0; v < VECTORS; v++) {
    if constexpr (SMOOTHED) {
      const auto factors = load_vector<ALIGNED>(rounding.input_scale + column_of(v), rounding.features - column_of(v));
#pragma unroll
      for (int i = 0; i < VECTOR; i++) values[v][i] = __fmul_rn(values[v][i], factors.values[i]);
    }
    if constexpr (ROTATED) rotate_block(values[v]);
#pragma unroll
    for (int i = 0; i < VECTOR; i++) peaks[i % 2] = max_keeping_nan(peaks[i % 2], fabsf(values[v][i]));
  }
  const float peak = reduce<WIDTH, THREADS>(max_keeping_nan(peaks[0], peaks[1]), scratch, Largest{});

  const float multiplier = 127.0f / peak;
#pragma unroll
  for (int v = 0; v < VECTORS; v++)
    if (column_of(v) < rounding.padded_features) store(column_of(v), encode(values[v], multiplier));
  return peak / 127.0f;
}
