// Turning activations into INT8 codes, eight at a time. `weights.py` defines the arithmetic.
//
// Macros: ELEMENT (Half, BFloat16 or float).
#pragma once
#include "types.cuh"

using Element = ELEMENT;

constexpr int VECTOR = 8;
constexpr float SMALLEST_PEAK = 1e-30f;

// Eight neighbouring values, moved with 16-byte accesses.
template <class T>
struct alignas(16) Vector {
  T values[VECTOR];
};

// Reads up to `count` values and gives zeros for the rest. ALIGNED promises a 16-byte aligned address and a
// count that is either at least 8 or at most 0. With STREAM the caches drop these values first.
template <bool ALIGNED, bool STREAM = false, class T>
DEVICE Vector<T> load_vector(const T* source, int count) {
  union {
    Vector<T> vector;
    uint4 words[sizeof(Vector<T>) / 16];
  } loaded = {};
  if constexpr (ALIGNED) {
#pragma unroll
    for (int i = 0; i < sizeof(Vector<T>) / 16; i++)
      if (const uint4* word = reinterpret_cast<const uint4*>(source) + i; count > 0)
        loaded.words[i] = STREAM ? __ldcs(word) : *word;
  } else {
#pragma unroll
    for (int i = 0; i < VECTOR; i++)
      if (i < count) loaded.vector.values[i] = source[i];
  }
  return loaded.vector;
}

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

// Combines a value over each aligned run of WIDTH threads, among the block's first THREADS. All of those must
// call it. `scratch` has a float for each warp.
template <int WIDTH, int THREADS, class Combine>
DEVICE float reduce(float value, float* scratch, Combine combine) {
  constexpr int REDUCTION_BARRIER = 1;
#pragma unroll
  for (int distance = (WIDTH < 32 ? WIDTH : 32) / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
  if constexpr (WIDTH > 32) {
    if (threadIdx.x % 32 == 0) scratch[threadIdx.x / 32] = value;
    sync_named(REDUCTION_BARRIER, THREADS);
    const float* run = scratch + threadIdx.x / WIDTH * (WIDTH / 32);
    value = run[0];
#pragma unroll
    for (int warp = 1; warp < WIDTH / 32; warp++) value = combine(value, run[warp]);
    sync_named(REDUCTION_BARRIER, THREADS);
  }
  return value;
}

struct Sum {
  DEVICE float operator()(float a, float b) const { return a + b; }
};
struct Largest {
  DEVICE float operator()(float a, float b) const { return max_keeping_nan(a, b); }
};
