// gate(gates) * values, for layers whose own kernels cannot do it. The grid is [rows, pieces of a row].
//
// Macros: ELEMENT, GATE, BLOCK_THREADS.
#include "activations.cuh"
#include "vectors.cuh"

using Element = ELEMENT;

struct Params {
  const Element *gates, *values;  // [rows, features], where 8 divides the features
  Element* output;
  int features;
  int stride;  // between the rows of both inputs
};

extern "C" __global__ __launch_bounds__(BLOCK_THREADS) void gate(const __grid_constant__ Params params) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const int column = (blockIdx.y * BLOCK_THREADS + threadIdx.x) * VECTOR;
  if (column >= params.features) return;
  const i64 offset = i64(blockIdx.x) * params.stride + column;
  const Vector<float> gates = widened(load_vector<true>(params.gates + offset, VECTOR));
  Vector<float> values = widened(load_vector<true>(params.values + offset, VECTOR));
#pragma unroll
  for (int i = 0; i < VECTOR; i++) values.values[i] *= activate<GATE>(gates.values[i]);
  *reinterpret_cast<Vector<Element>*>(params.output + i64(blockIdx.x) * params.features + column) =
      narrowed<Element>(values);
}
