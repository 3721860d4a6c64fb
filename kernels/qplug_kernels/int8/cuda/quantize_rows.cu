// [rows, features] floats -> [rows, padded features] INT8 codes and a scale for each row.
//
// Macros: BLOCK_THREADS, and those of rows.cuh.
#include "rows.cuh"

struct Params {
  Rows rows;
  i8* codes;
  float* scales;
};

extern "C" __global__ __launch_bounds__(BLOCK_THREADS) void quantize_rows(const __grid_constant__ Params params) {
  __shared__ float scratch[BLOCK_THREADS / 32];
  allow_next_kernel();
  wait_for_previous_kernel();

  const int row = block_from_the_end() * (BLOCK_THREADS / ROW_THREADS) + threadIdx.x / ROW_THREADS;
  RowValues values;
  widen(load_row(params.rows, row, params.rows.count), values);
  const bool present = row < params.rows.count;
  i8* codes = params.codes + i64(row) * params.rows.padded_features;
  const float scale = quantize_row<BLOCK_THREADS>(params.rows, values, scratch, [&](int column, uint2 packed) {
    if (present) *reinterpret_cast<uint2*>(codes + column) = packed;
  });
  if (threadIdx.x % ROW_THREADS == 0 && present) params.scales[row] = scale;
}
