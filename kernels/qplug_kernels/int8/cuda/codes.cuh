// Turning activations into INT8 codes, eight at a time. `weights.py` defines the arithmetic.
//
// Macros: ELEMENT (Half, BFloat16 or float).
#pragma once
#include "vectors.cuh"

using Element = ELEMENT;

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
