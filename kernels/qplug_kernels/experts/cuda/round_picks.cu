// Rounds each pick's input to INT8 as its own expert wants it. A block takes one pick.
//
// Macros: BLOCK_THREADS that hold ROW_VECTORS vectors each; ROTATES; those of bands.cuh.
#include "bands.cuh"
#include "int8_codes.cuh"

struct Params {
  Projection projection;
  const i64* experts;    // [picks]
  const Element* input;  // [picks / picks_a_row, features]
  u8* codes;             // [picks, row_bytes]
  float* scales;         // [picks]
  int picks_a_row;
};

extern "C" __global__ __launch_bounds__(BLOCK_THREADS) void round_picks(const __grid_constant__ Params params) {
  __shared__ float scratch[BLOCK_THREADS / 32];
  // In this order, so that the next kernel may read its groups at once.
  wait_for_previous_kernel();
  allow_next_kernel();
  const Projection& projection = params.projection;
  const u64 expert = params.experts[blockIdx.x];
  if (expert >= projection.experts) return;
  auto column_of = [](int v) -> int { return (v * BLOCK_THREADS + threadIdx.x) * VECTOR; };
  const Element* row = params.input + i64(blockIdx.x / params.picks_a_row) * projection.features;
  float values[ROW_VECTORS][VECTOR];
#pragma unroll
  for (int v = 0; v < ROW_VECTORS; v++)
    reinterpret_cast<Vector<float>&>(values[v]) =
        widened(load_vector<true>(row + column_of(v), projection.features - column_of(v)));
  const Rounding rounding{projection.table[expert * SOURCES].input_scale, projection.features, projection.row_bytes};
  const float scale = round_row<BLOCK_THREADS, BLOCK_THREADS, true, true, ROTATES>(
      rounding, values, scratch, column_of, [&](int column, uint2 codes) {
        *reinterpret_cast<uint2*>(params.codes + i64(blockIdx.x) * projection.row_bytes + column) = codes;
      });
  if (threadIdx.x == 0) params.scales[blockIdx.x] = scale;
}
