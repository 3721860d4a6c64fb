// Rows that threads hold eight values at a time, and sums over such rows.
#pragma once
#include "types.cuh"

constexpr int VECTOR = 8;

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

template <class T>
DEVICE Vector<float> widened(const Vector<T>& vector) {
  Vector<float> result;
#pragma unroll
  for (int i = 0; i < VECTOR; i++)
    if constexpr (is_same<T, BFloat16>) {
      // From whole words a value takes one instruction, and from their halves two.
      const u32 pair = reinterpret_cast<const u32*>(vector.values)[i / 2];
      result.values[i] = __uint_as_float(i % 2 ? pair & 0xffff0000 : pair << 16);
    } else {
      result.values[i] = to_float(vector.values[i]);
    }
  return result;
}

// For the 16-bit types.
template <class T>
DEVICE Vector<T> narrowed(const Vector<float>& vector) {
  union {
    Vector<T> vector;
    u32 pairs[VECTOR / 2];
  } result;
#pragma unroll
  for (int i = 0; i < VECTOR / 2; i++) result.pairs[i] = pack_pair<T>(vector.values[2 * i], vector.values[2 * i + 1]);
  return result.vector;
}

DEVICE Vector<float> scaled(Vector<float> vector, float factor) {
#pragma unroll
  for (float& value : vector.values) value *= factor;
  return vector;
}

DEVICE float sum_of_squares(const Vector<float>& vector) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < VECTOR; i++) sum += vector.values[i] * vector.values[i];
  return sum;
}

// The second half of an RMSNorm, whose first gave `factor`. Gemma stores its weights less an offset of 1.
template <class T>
DEVICE Vector<float> normalized(Vector<float> vector, float factor, const Vector<T>& weight, float offset) {
#pragma unroll
  for (int i = 0; i < VECTOR; i++) vector.values[i] = vector.values[i] * factor * (to_float(weight.values[i]) + offset);
  return vector;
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
