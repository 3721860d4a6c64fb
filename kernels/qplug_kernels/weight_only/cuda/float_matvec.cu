// Up to 8 tokens times the 16-bit weights of an nn.Linear, so that float layers get the fusions that packed ones do.
//
// Macros: those of matvec.cuh.
#include "matvec_rows.cuh"

extern "C" __global__ __launch_bounds__(THREADS, 2) void float_matvec(const __grid_constant__ Params params) {
  run_matvec<RowBand<Element, 1>, PlainInput<>>(params);
}
