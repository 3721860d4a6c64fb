// Quantizes rows of a linear layer's input. Each row stays in registers between finding its peak and encoding
// it, so it is read once.
//
// Macros: ELEMENT (Half, BFloat16 or float); ROW_THREADS share a row and hold ROW_VECTORS vectors each; ROWS_ALIGNED
// if 8 divides the features; SMOOTH if there is an input scale; ROTATE; NORM to normalize each row first;
// STREAM_INPUT to have L2 drop the input before the codes.
#pragma once
#include "int8_codes.cuh"

using Element = ELEMENT;

enum Norm { NO_NORM, LAYER_NORM, RMS_NORM };

struct Rows {
  const Element* data;         // [count, features]
  const float* input_scale;    // [features]
  const Element* norm_weight;  // [features]
  const Element* norm_bias;    // [features], for a LayerNorm
  float norm_epsilon;
  int count;
  int features;
  int padded_features;
};

struct RowInput {
  Vector<Element> vectors[ROW_VECTORS];
};
using RowValues = float[ROW_VECTORS][VECTOR];

DEVICE int vector_column(int vector) { return (vector * ROW_THREADS + threadIdx.x % ROW_THREADS) * VECTOR; }

template <int THREADS>
DEVICE void normalize_row(const Rows& rows, RowValues& values, float* scratch) {
  static_assert(ROWS_ALIGNED || NORM == NO_NORM);
  float sum = 0, squares = 0;
#pragma unroll
  for (int v = 0; v < ROW_VECTORS; v++)
#pragma unroll
    for (int i = 0; i < VECTOR; i++) sum += values[v][i];
  const float mean = NORM == RMS_NORM ? 0.0f : reduce<ROW_THREADS, THREADS>(sum, scratch, Sum{}) / rows.features;
#pragma unroll
  for (int v = 0; v < ROW_VECTORS; v++)
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
      if (vector_column(v) < rows.features) values[v][i] -= mean;
      squares += values[v][i] * values[v][i];
    }
  const float variance = reduce<ROW_THREADS, THREADS>(squares, scratch, Sum{}) / rows.features;
  const float inverse_deviation = rsqrtf(variance + rows.norm_epsilon);
#pragma unroll
  for (int v = 0; v < ROW_VECTORS; v++) {
    const int column = vector_column(v);
    const auto weight = load_vector<true>(rows.norm_weight + column, rows.features - column);
    const auto bias = load_vector<true>(rows.norm_bias + column, NORM == RMS_NORM ? 0 : rows.features - column);
#pragma unroll
    for (int i = 0; i < VECTOR; i++)
      values[v][i] = values[v][i] * inverse_deviation * to_float(weight.values[i]) + to_float(bias.values[i]);
  }
}

// This thread's share of a row, or zeros for a row at or past `end`.
DEVICE RowInput load_row(const Rows& rows, int row, int end) {
  const Element* source = rows.data + i64(row) * rows.features;
  RowInput input;
#pragma unroll
  for (int v = 0; v < ROW_VECTORS; v++)
    input.vectors[v] = load_vector<ROWS_ALIGNED, STREAM_INPUT>(source + vector_column(v),
                                                               row < end ? rows.features - vector_column(v) : 0);
  return input;
}

DEVICE void widen(const RowInput& input, RowValues& values) {
#pragma unroll
  for (int v = 0; v < ROW_VECTORS; v++)
#pragma unroll
    for (int i = 0; i < VECTOR; i++) values[v][i] = widened(input.vectors[v]).values[i];
}

// As round_row, after the norm.
template <int THREADS, class Store>
DEVICE float quantize_row(const Rows& rows, RowValues& values, float* scratch, Store store) {
  if constexpr (NORM != NO_NORM) normalize_row<THREADS>(rows, values, scratch);
  return round_row<ROW_THREADS, THREADS, ROWS_ALIGNED, SMOOTH, ROTATE>(
      {rows.input_scale, rows.features, rows.padded_features}, values, scratch, [](int v) { return vector_column(v); },
      store);
}

// Quantizes COUNT rows from `first_row` into shared memory, for a kernel that keeps its input there.
// address_of(token, column) places each 8 codes.
template <int THREADS, int COUNT, class Place>
DEVICE void quantize_tile(const Rows& rows, int first_row, float* token_scales, float* scratch, Place address_of) {
  constexpr int ROWS_AT_ONCE = THREADS / ROW_THREADS;
  static_assert(COUNT % ROWS_AT_ONCE == 0);
  const int end = min(first_row + COUNT, rows.count);
  RowInput input = load_row(rows, first_row + threadIdx.x / ROW_THREADS, end);
#pragma unroll 1
  for (int first = 0; first_row + first < end; first += ROWS_AT_ONCE) {
    const int token = first + threadIdx.x / ROW_THREADS;
    RowValues values;
    widen(input, values);
    // The next rows travel while these are encoded.
    if (ROWS_AT_ONCE < COUNT) input = load_row(rows, first_row + token + ROWS_AT_ONCE, end);
    const float scale = quantize_row<THREADS>(rows, values, scratch, [&](int column, uint2 codes) {
      asm volatile("st.shared.v2.u32 [%0], {%1, %2};" ::"r"(address_of(token, column)), "r"(codes.x), "r"(codes.y)
                   : "memory");
    });
    if (threadIdx.x % ROW_THREADS == 0) token_scales[token] = scale;
  }
}
