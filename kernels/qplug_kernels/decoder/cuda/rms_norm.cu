// RMSNorm of each row, perhaps after an addition that has been waiting for it. A block takes one row.
//
// Macros: ELEMENT; BLOCK_THREADS that hold VECTORS vectors each; ADDEND.
#include "vectors.cuh"

using Element = ELEMENT;

struct Params {
  const Element* input;   // [rows, features], where 8 divides the features
  const Element* addend;  // like the input
  const Element* weight;  // [features]
  Element* sum;           // input + addend
  Element* output;
  float epsilon;
  float weight_offset;
  int features;
};

extern "C" __global__ __launch_bounds__(BLOCK_THREADS) void rms_norm(const __grid_constant__ Params params) {
  __shared__ float scratch[BLOCK_THREADS / 32];
  auto column = [](int vector) -> int { return (vector * BLOCK_THREADS + threadIdx.x) * VECTOR; };
  auto load = [&](const Element* row, int v) {
    return load_vector<true>(row + column(v), params.features - column(v));
  };
  auto store = [&](Element* row, int v, const Vector<Element>& vector) {
    if (column(v) < params.features) *reinterpret_cast<Vector<Element>*>(row + column(v)) = vector;
  };
  allow_next_kernel();
  if (blockIdx.x == 0 && threadIdx.x * 64 < params.features) prefetch_to_l2(params.weight + threadIdx.x * 64);
  wait_for_previous_kernel();

  const i64 start = i64(blockIdx.x) * params.features;
  Vector<Element> inputs[VECTORS], addends[VECTORS], weights[VECTORS];
#pragma unroll
  for (int v = 0; v < VECTORS; v++) {
    inputs[v] = load(params.input + start, v), weights[v] = load(params.weight, v);
    if constexpr (ADDEND) addends[v] = load(params.addend + start, v);
  }
  float squares = 0;
#pragma unroll
  for (int v = 0; v < VECTORS; v++) {
    if constexpr (ADDEND) {
      Vector<float> sum = widened(inputs[v]);
#pragma unroll
      for (int i = 0; i < VECTOR; i++) sum.values[i] += to_float(addends[v].values[i]);
      store(params.sum + start, v, inputs[v] = narrowed<Element>(sum));
    }
    squares += sum_of_squares(widened(inputs[v]));
  }
  const float factor =
      rsqrtf(reduce<BLOCK_THREADS, BLOCK_THREADS>(squares, scratch, Sum{}) / params.features + params.epsilon);
#pragma unroll
  for (int v = 0; v < VECTORS; v++)
    store(params.output + start, v,
          narrowed<Element>(normalized(widened(inputs[v]), factor, weights[v], params.weight_offset)));
}
