// Adds up each token's weighted picks. The grid is [tokens, pieces of a row].
//
// Macros: ELEMENT, PICKS, BLOCK_THREADS.
#include "vectors.cuh"

using Element = ELEMENT;

struct Params {
  const i64* experts;     // [tokens, PICKS]
  const float* weights;   // like the experts
  const Element* picked;  // [tokens * PICKS, features], where 8 divides the features
  const Element* addend;  // like the output, or null
  Element* output;        // [tokens, features]
  int features, expert_count;
};

extern "C" __global__ __launch_bounds__(BLOCK_THREADS) void combine(const __grid_constant__ Params params) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const int column = (blockIdx.y * BLOCK_THREADS + threadIdx.x) * VECTOR;
  if (column >= params.features) return;
  const i64 offset = i64(blockIdx.x) * params.features + column;
  Vector<float> sums = widened(load_vector<true>(params.addend + offset, params.addend != nullptr));
#pragma unroll
  for (int i = 0; i < PICKS; i++) {
    const i64 pick = i64(blockIdx.x) * PICKS + i;
    // The row of a pick without an expert was never written. It is read all the same, so that no load waits for
    // another.
    const Vector<float> row = widened(load_vector<true, true>(params.picked + pick * params.features + column, VECTOR));
    const float weight = params.weights[pick];
    const bool exists = u64(params.experts[pick]) < params.expert_count;
#pragma unroll
    for (int j = 0; j < VECTOR; j++) sums.values[j] += exists ? weight * row.values[j] : 0;
  }
  *reinterpret_cast<Vector<Element>*>(params.output + offset) = narrowed<Element>(sums);
}
