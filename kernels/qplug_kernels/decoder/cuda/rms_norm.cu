// RMSNorm of each row, after the residual has taken in what was waiting for it. A block takes one row, and those
// past the last only hold their places.
//
// One or two ADDENDS may wait. Two get a norm each, and AFTER puts one more on their sum. The residual is then
// (input + addend_gain * that) * gain.
//
// Macros: ELEMENT; BLOCK_THREADS that hold VECTORS vectors each; ADDENDS; AFTER; GAIN, the type of the gain.
#include "vectors.cuh"

using Element = ELEMENT;

struct Norm {
  const Element* weight;  // [features]
  float epsilon, offset;
};

struct Params {
  Norm norm, after, first_norm, second_norm;
  const Element* input;  // [rows, features], where 8 divides the features
  const Element *first, *second;
  const GAIN* gain;  // [1], or null
  Element* sum;      // the new residual
  Element* output;
  float addend_gain;
  int features, rows;
};

// A thread's part of a row. Each operation rounds, as it does in the model.
struct Row {
  Vector<Element> vectors[VECTORS];
  int features;

  static DEVICE int column(int vector) { return (vector * BLOCK_THREADS + threadIdx.x) * VECTOR; }

  DEVICE Row(const Element* row, int features) : features(features) {
#pragma unroll
    for (int v = 0; v < VECTORS; v++) vectors[v] = load_vector<true>(row + column(v), features - column(v));
  }

  DEVICE void store(Element* row) const {
#pragma unroll
    for (int v = 0; v < VECTORS; v++)
      if (column(v) < features) *reinterpret_cast<Vector<Element>*>(row + column(v)) = vectors[v];
  }

  DEVICE void add(const Row& other, float other_gain = 1, float gain = 1) {
#pragma unroll
    for (int v = 0; v < VECTORS; v++) {
      Vector<float> sum = widened(vectors[v]);
#pragma unroll
      for (int i = 0; i < VECTOR; i++)
        sum.values[i] = (sum.values[i] + other_gain * to_float(other.vectors[v].values[i])) * gain;
      vectors[v] = narrowed<Element>(sum);
    }
  }

  DEVICE void normalize(const Norm& norm, const Row& weight, float* scratch) {
    float squares = 0;
#pragma unroll
    for (int v = 0; v < VECTORS; v++) squares += sum_of_squares(widened(vectors[v]));
    const float factor =
        rsqrtf(reduce<BLOCK_THREADS, BLOCK_THREADS>(squares, scratch, Sum{}) / features + norm.epsilon);
#pragma unroll
    for (int v = 0; v < VECTORS; v++)
      vectors[v] = narrowed<Element>(normalized(widened(vectors[v]), factor, weight.vectors[v], norm.offset));
  }
};

extern "C" __global__ __launch_bounds__(BLOCK_THREADS) void rms_norm(const __grid_constant__ Params params) {
  __shared__ float scratch[BLOCK_THREADS / 32];
  const int features = params.features;
  const i64 start = i64(blockIdx.x) * features;
  allow_next_kernel();
  if (blockIdx.x >= params.rows) return wait_for_previous_kernel();
  // What is not used is not read.
  const Row weight(params.norm.weight, features), after(params.after.weight, features);
  const Row first_weight(params.first_norm.weight, features), second_weight(params.second_norm.weight, features);
  const float gain = params.gain ? to_float(*params.gain) : 1;
  wait_for_previous_kernel();

  Row row(params.input + start, features), first(params.first + start, features),
      second(params.second + start, features);
  if constexpr (ADDENDS == 2) {
    first.normalize(params.first_norm, first_weight, scratch);
    second.normalize(params.second_norm, second_weight, scratch);
    first.add(second);
  }
  if constexpr (AFTER) first.normalize(params.after, after, scratch);
  if constexpr (ADDENDS > 0) {
    row.add(first, params.addend_gain, gain);
    row.store(params.sum + start);
  }
  row.normalize(params.norm, weight, scratch);
  row.store(params.output + start);
}
