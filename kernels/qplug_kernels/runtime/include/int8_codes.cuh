// Turning activations into INT8 codes, eight at a time. `int8/weights.py` defines the arithmetic.
#pragma once
#include "vectors.cuh"

constexpr float MIN_PEAK = 1e-30f;

// Unlike fmaxf this keeps a NaN, which must reach the scale and so the output.
DEVICE float max_keeping_nan(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

DEVICE u32 low_bytes(u32 a, u32 b, u32 c, u32 d) {
  return __byte_perm(__byte_perm(a, b, 0x40), __byte_perm(c, d, 0x40), 0x5410);
}

// Rounds values * multiplier, which must lie within +-127, to eight bytes.
DEVICE uint2 encode(const float (&values)[VECTOR], float multiplier) {
  // Adding 1.5 * 2^23 leaves the nearest integer in the low mantissa bits, at four times the rate of a
  // conversion. A fused multiply-add would round once where the reference rounds twice.
  constexpr float ROUNDER = 12582912.0f;
  u32 bits[VECTOR];
#pragma unroll
  for (int i = 0; i < VECTOR; i++) bits[i] = __float_as_uint(__fadd_rn(__fmul_rn(values[i], multiplier), ROUNDER));
  return make_uint2(low_bytes(bits[0], bits[1], bits[2], bits[3]), low_bytes(bits[4], bits[5], bits[6], bits[7]));
}

struct Largest {
  DEVICE float operator()(float a, float b) const { return max_keeping_nan(a, b); }
};

// The rotation of `int8/rotation.py`, over the 64 values that eight neighbouring lanes hold. Whole warps call it.
// Each bit of a value's index takes a round of sums and differences. Bits 0 and 1 lie within a thread, and bit 5 takes
// a shuffle. A tensor core does the three between, in TF32, whose error is a sixteenth of a code at most.
DEVICE void rotate_block(float (&values)[VECTOR]) {
  const int lane = threadIdx.x % 32, row = lane % 4, column = lane / 4;
  // The matrix negates the values for which bits 0 and 1, 2 and 3, or 4 and 5 of the index are both set.
  const float sign = (lane & 6) == 6 ? -1.0f : 1.0f;
  float mixed[VECTOR];
#pragma unroll
  for (int i = 0; i < VECTOR; i += 4) {
    const float a = values[i] * sign, b = values[i + 2] * sign;
    const float sums[2] = {fmaf(values[i + 1], sign, a), fmaf(values[i + 1], -sign, a)};
    const float others[2] = {fmaf(values[i + 3], -sign, b), fmaf(values[i + 3], sign, b)};
#pragma unroll
    for (int j = 0; j < 2; j++) mixed[i + j] = sums[j] + others[j], mixed[i + j + 2] = sums[j] - others[j];
  }
  // The 8 x 8 operand: its row is bits 3, 4 and 2 of an input's index, and its column bits 2 to 4 of an output's.
  const float upper = __popc(row & column / 2) % 2 ? -0.125f : 0.125f, lower = (row ^ column) % 2 ? -upper : upper;
#pragma unroll
  for (int i = 0; i < 4; i += 2)
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%10, %10, %10, %10};"
        : "=f"(values[i]), "=f"(values[i + 4]), "=f"(values[i + 1]), "=f"(values[i + 5])
        : "r"(__float_as_uint(mixed[i])), "r"(__float_as_uint(mixed[i + 1])), "r"(__float_as_uint(mixed[i + 4])),
          "r"(__float_as_uint(mixed[i + 5])), "r"(__float_as_uint(upper)), "r"(__float_as_uint(lower)), "f"(0.0f));
#pragma unroll
  for (int i = 0; i < VECTOR; i++)
    values[i] = fmaf(values[i], lane & 4 ? -1.0f : 1.0f, __shfl_xor_sync(ALL_LANES, values[i], 4));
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
  float peaks[2] = {MIN_PEAK, MIN_PEAK};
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
