// Runs a chain of small tensor operations. `chain.py` has the terms.
//
// generated.cuh has `compute`, where each value is a function from an element's offset to that element as a float. Places
// and truth values are floats too, which hold them exactly.
//
// Macros: BLOCKS of BLOCK_THREADS, a power of two; the number of TENSORS, which are the inputs and then the outputs.
#include "activations.cuh"
#include "vectors.cuh"

struct Params {
  void* tensors[TENSORS];
};

#define INFINITE __uint_as_float(0x7f800000)

namespace op {
DEVICE float add(float a, float b) { return a + b; }
DEVICE float sub(float a, float b) { return a - b; }
DEVICE float mul(float a, float b) { return a * b; }
DEVICE float div(float a, float b) { return a / b; }
DEVICE float maximum(float a, float b) { return a > b || a != a ? a : b; }
DEVICE float minimum(float a, float b) { return a < b || a != a ? a : b; }
DEVICE float neg(float x) { return -x; }
DEVICE float rsqrt(float x) { return rsqrtf(x); }
DEVICE float sqrt(float x) { return sqrtf(x); }
DEVICE float tanh(float x) { return tanhf(x); }
DEVICE float erf(float x) { return erff(x); }
DEVICE float exp(float x) { return expf(x); }
DEVICE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }
DEVICE float sigmoid(float x) { return 1 / (1 + expf(-x)); }
DEVICE float silu(float x) { return activate<SILU>(x); }
DEVICE float gelu(float x) { return activate<GELU>(x); }
DEVICE float gelu_tanh(float x) { return activate<GELU_TANH>(x); }
DEVICE float copy(float x) { return x; }
DEVICE float logical_not(float x) { return x == 0; }
DEVICE float where(float condition, float a, float b) { return condition != 0 ? a : b; }
}  // namespace op

struct Largest {
  DEVICE float operator()(float a, float b) const { return op::maximum(a, b); }
};

template <class T>
DEVICE T convert(float x) {
  if constexpr (is_same<T, bool> || is_same<T, i64>) return T(x);
  else return from_float<T>(x);
}

template <class T>
DEVICE float widen(T x) {
  if constexpr (is_same<T, bool> || is_same<T, i64>) return float(x);
  else return to_float(x);
}

template <class T>
DEVICE float rounded(float x) {
  return widen(convert<T>(x));
}

// This block's share of a staged value of SIZE elements.
template <int SIZE>
struct Staged {
  static constexpr int SHARE = SIZE / BLOCKS;
  float values[SHARE];

  DEVICE float operator()(u32 i) const { return values[i - blockIdx.x * SHARE]; }

  template <class F>
  DEVICE void fill(F element) {
    for (u32 i = threadIdx.x; i < SHARE; i += BLOCK_THREADS) values[i] = element(blockIdx.x * SHARE + i);
    __syncthreads();
  }

  // Each element combines a row of WIDTH, which LANES threads share. `element` takes the row and the column.
  template <int WIDTH, int LANES, class Combine, class F>
  DEVICE void combine(Combine both, float start, float* scratch, F element) {
    for (u32 first = 0; first < SHARE; first += BLOCK_THREADS / LANES) {
      const u32 row = first + threadIdx.x / LANES, lane = threadIdx.x % LANES;
      float result = start;
#pragma unroll 8
      for (u32 step = 0; step < ceil_div(WIDTH, LANES); step++)
        if (const u32 column = step * LANES + lane; row < SHARE && column < WIDTH)
          result = both(result, element(blockIdx.x * SHARE + row, column));
      result = reduce<LANES, BLOCK_THREADS>(result, scratch, both);
      if (row < SHARE && lane == 0) values[row] = result;
    }
    __syncthreads();
  }

  // Each row of COUNT gets the places of the largest among WIDTH. LANES threads count what comes before one element.
  // NaN ranks as infinity and ties go by place, so every rank is taken exactly once.
  template <int WIDTH, int COUNT, int LANES, class F>
  DEVICE void rank(F element) {
    constexpr u32 ROWS = SHARE / COUNT;
    const auto key = [&](u32 row, u32 column) {
      const float x = element(blockIdx.x * ROWS + row, column);
      return x != x ? INFINITE : x;
    };
    for (u32 first = 0; first < ROWS * WIDTH; first += BLOCK_THREADS / LANES) {
      const u32 i = first + threadIdx.x / LANES, row = i / WIDTH, column = i % WIDTH, lane = threadIdx.x % LANES;
      float before = 0;
      if (row < ROWS) {
        const float own = key(row, column);
#pragma unroll 8
        for (u32 other = lane; other < WIDTH; other += LANES) {
          const float x = key(row, other);
          before += x > own || (x == own && other < column);
        }
      }
      before = reduce<LANES, BLOCK_THREADS>(before, nullptr, Sum{});
      if (row < ROWS && lane == 0 && before < COUNT) values[row * COUNT + u32(before)] = column;
    }
    __syncthreads();
  }
};

// This thread's part of an output. All outputs are computed before any is stored, so that loads are in flight together.
template <class T, int SIZE>
struct Output {
  static constexpr int SHARE = ceil_div(SIZE, BLOCKS), STEPS = ceil_div(SHARE, BLOCK_THREADS);
  float values[STEPS];

  static DEVICE u32 offset(int step) { return blockIdx.x * SHARE + step * BLOCK_THREADS + threadIdx.x; }
  static DEVICE bool has(int step) { return step * BLOCK_THREADS + threadIdx.x < SHARE && offset(step) < SIZE; }

  template <class F>
  DEVICE explicit Output(F element) {
#pragma unroll
    for (int step = 0; step < STEPS; step++) values[step] = has(step) ? element(offset(step)) : 0;
  }

  DEVICE void store(void* tensor) const {
#pragma unroll
    for (int step = 0; step < STEPS; step++)
      if (has(step)) static_cast<T*>(tensor)[offset(step)] = convert<T>(values[step]);
  }
};

#include "generated.cuh"

extern "C" __global__ __launch_bounds__(BLOCK_THREADS) void chain(const __grid_constant__ Params params) {
  __shared__ float scratch[BLOCK_THREADS / 32];
  allow_next_kernel();
  wait_for_previous_kernel();
  compute(params, scratch);
}
