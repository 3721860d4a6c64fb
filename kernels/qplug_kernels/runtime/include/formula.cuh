// The terms of a formula over a row, for a generated function that has one line for each. `formula.py` describes them.
//
// A row stays in registers, as FP32, from its first load to its last store.
//
// Macros: ROW_THREADS share a row of COLUMNS and hold ROW_VECTORS vectors each; BLOCK_THREADS; the numbers of OPERANDS
// and CONSTANTS; CODES_ONLY if no floats are stored.
#pragma once
#include "activations.cuh"
#include "int8_codes.cuh"

struct Place {
  void* data;
  i64 outer, token, head;  // strides, in elements
};

struct Inputs {
  Place operands[OPERANDS];
  float constants[CONSTANTS];
};

// A row past the end repeats the last one, so that its threads still take part in sums.
struct Row {
  int outer, token;
  bool present;
  int head = 0;  // for a kernel whose row is a single head
};

// This thread's results, with zeros past the end of a segment.
struct RowShare {
  float values[ROW_VECTORS][VECTOR];
  int columns[ROW_VECTORS];
};

enum Heads { ADJACENT, REPEATED, APART };

template <class T, int PAIR_STRIDE_, bool WHOLE_VECTORS_, Heads HEADS_>
struct Operand {
  using Type = T;
  static constexpr int PAIR_STRIDE = PAIR_STRIDE_;
  static constexpr bool WHOLE_VECTORS = WHOLE_VECTORS_;
  static constexpr Heads HEADS = HEADS_;
};

constexpr int PAIRS = VECTOR / 2;

// One value for each of this thread's pairs of columns.
template <int VECTORS>
struct Term {
  float values[VECTORS][PAIRS];
};

namespace op {
DEVICE float add(float a, float b) { return a + b; }
DEVICE float sub(float a, float b) { return a - b; }
DEVICE float mul(float a, float b) { return a * b; }
DEVICE float div(float a, float b) { return a / b; }
DEVICE float maximum(float a, float b) { return max_keeping_nan(a, b); }
DEVICE float minimum(float a, float b) { return -max_keeping_nan(-a, -b); }
DEVICE float neg(float x) { return -x; }
DEVICE float rsqrt(float x) { return rsqrtf(x); }
DEVICE float sqrt(float x) { return sqrtf(x); }
DEVICE float tanh(float x) { return tanhf(x); }
DEVICE float erf(float x) { return erff(x); }
DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }
DEVICE float silu(float x) { return CODES_ONLY ? activate_roughly<SILU>(x) : activate<SILU>(x); }
DEVICE float gelu(float x) { return CODES_ONLY ? activate_roughly<GELU>(x) : activate<GELU>(x); }
DEVICE float gelu_tanh(float x) { return CODES_ONLY ? activate_roughly<GELU_TANH>(x) : activate<GELU_TANH>(x); }
}  // namespace op

template <auto FUNCTION, int VECTORS, class... Others>
DEVICE Term<VECTORS> each(const Term<VECTORS>& first, const Others&... others) {
  Term<VECTORS> result;
#pragma unroll
  for (int v = 0; v < VECTORS; v++)
#pragma unroll
    for (int i = 0; i < PAIRS; i++) result.values[v][i] = FUNCTION(first.values[v][i], others.values[v][i]...);
  return result;
}

// WIDTH columns from FIRST_COLUMN on, which are a thread's VECTORS vectors from FIRST_VECTOR on.
template <int FIRST_COLUMN, int WIDTH, int HEAD_COLUMNS, int FIRST_VECTOR, int VECTORS>
struct Segment {
  using Values = Term<VECTORS>;
  struct Loaded {
    Values even, odd;
  };

  static DEVICE u32 column(int v) { return (v * ROW_THREADS + threadIdx.x % ROW_THREADS) * VECTOR; }
  static DEVICE bool has(int v) { return (v + 1) * ROW_THREADS * VECTOR <= WIDTH || column(v) < WIDTH; }

  template <class O>
  static DEVICE typename O::Type* address(const Place& place, Row row, int v) {
    // Spelled so that the compiler sees where all vectors read the same place, and loads it once.
    const u32 in_head = (ROW_THREADS * VECTOR % HEAD_COLUMNS == 0 ? column(0) : column(v)) % HEAD_COLUMNS;
    const i64 head = (row.head + (O::HEADS == APART ? column(v) / HEAD_COLUMNS : 0)) * place.head;
    const u32 pair = (O::HEADS == ADJACENT ? column(v) : in_head) / 2;
    return static_cast<typename O::Type*>(place.data) + (row.outer * place.outer + row.token * place.token) + head +
           pair * O::PAIR_STRIDE;
  }

  template <class O>
  static DEVICE Loaded load(const Place& place, Row row) {
    Loaded loaded = {};
#pragma unroll
    for (int v = 0; v < VECTORS; v++) {
      const auto* source = address<O>(place, row, v);
      if constexpr (O::WHOLE_VECTORS) {
        const auto vector = widened(load_vector<true>(source, has(v) ? VECTOR : 0));
#pragma unroll
        for (int i = 0; i < PAIRS; i++) {
          loaded.even.values[v][i] = vector.values[2 * i];
          loaded.odd.values[v][i] = vector.values[2 * i + 1];
        }
      } else if (has(v)) {
#pragma unroll
        for (int i = 0; i < PAIRS; i++) loaded.even.values[v][i] = to_float(source[i * O::PAIR_STRIDE]);
      }
    }
    return loaded;
  }

  static DEVICE Values filled(float value) {
    Values result;
#pragma unroll
    for (int v = 0; v < VECTORS; v++) fill(result, v, value);
    return result;
  }

  static DEVICE Values row_mean(const Values& even, const Values& odd, float* scratch) {
    float sum = 0;
#pragma unroll
    for (int v = 0; v < VECTORS; v++) sum += sum_of(even, odd, v);
    return filled(reduce<ROW_THREADS, BLOCK_THREADS>(sum, scratch, Sum{}) * (1.0f / WIDTH));
  }

  static DEVICE Values head_mean(const Values& even, const Values& odd, float* scratch) {
    constexpr int LANES = HEAD_COLUMNS / VECTOR;
    Values result;
#pragma unroll
    for (int v = 0; v < VECTORS; v++)
      fill(result, v, reduce<LANES, BLOCK_THREADS>(sum_of(even, odd, v), scratch, Sum{}) * (1.0f / HEAD_COLUMNS));
    return result;
  }

  static DEVICE void keep(const Values& even, const Values& odd, RowShare& share) {
#pragma unroll
    for (int v = 0; v < VECTORS; v++) {
      // Only the last segment runs on into the codes' padding.
      const bool is_last = FIRST_COLUMN + WIDTH == COLUMNS;
      share.columns[FIRST_VECTOR + v] = has(v) || is_last ? FIRST_COLUMN + column(v) : 2 * COLUMNS;
#pragma unroll
      for (int i = 0; i < VECTOR; i++)
        share.values[FIRST_VECTOR + v][i] = has(v) ? (i % 2 ? odd : even).values[v][i / 2] : 0;
    }
  }

  template <class O>
  static DEVICE void store(const RowShare& share, const Place& place, Row row) {
    using T = typename O::Type;
#pragma unroll
    for (int v = 0; v < VECTORS; v++) {
      Vector<float> vector;
#pragma unroll
      for (int i = 0; i < VECTOR; i++) vector.values[i] = share.values[FIRST_VECTOR + v][i];
      if (!(has(v) && row.present)) continue;
      auto* const target = reinterpret_cast<Vector<T>*>(address<O>(place, row, v) + FIRST_COLUMN);
      if constexpr (is_same<T, float>) *target = vector;
      else *target = narrowed<T>(vector);
    }
  }

 private:
  static DEVICE void fill(Values& term, int v, float value) {
#pragma unroll
    for (int i = 0; i < PAIRS; i++) term.values[v][i] = value;
  }

  static DEVICE float sum_of(const Values& even, const Values& odd, int v) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < PAIRS; i++) sum = sum + even.values[v][i] + odd.values[v][i];
    return has(v) ? sum : 0;
  }
};
