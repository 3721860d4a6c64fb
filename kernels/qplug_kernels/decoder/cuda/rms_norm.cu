// RMSNorm of each row, after the residual has taken in what was waiting for it. A block takes one row, and those
// past the last only hold their places.
//
// Macros: those of residual.cuh.
#include "residual.cuh"

struct Params {
  Norm norm;
  Pending pending;
  const Element* input;  // [rows, features], where 8 divides the features
  Element* output;
  int features, rows;
};

extern "C" __global__ __launch_bounds__(BLOCK_THREADS) void rms_norm(const __grid_constant__ Params params) {
  const i64 start = i64(blockIdx.x) * params.features;
  allow_next_kernel();
  if (blockIdx.x >= params.rows) return wait_for_previous_kernel();
  const Residual residual(params.norm, params.pending, params.features);
  wait_for_previous_kernel();
  residual.normalized_row(params.input, start, true).store(params.output + start, params.features);
}
