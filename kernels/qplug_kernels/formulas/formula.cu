// Computes a formula over rows, and stores them as floats, as INT8 codes or as both. generated.cuh has `compute`.
//
// Macros: those of formula.cuh; ROUND to store codes, with SMOOTH and ROTATE.
#include "formula.cuh"

struct Params {
  Inputs inputs;
  Place output;
  i8* codes;      // of the first token
  float* scales;  // likewise
  const float* input_scale;
  int outer, tokens;
  int all_tokens;  // of the codes, for each outer index
};

#include "generated.cuh"

extern "C" __global__ __launch_bounds__(BLOCK_THREADS) void formula(const __grid_constant__ Params params) {
  __shared__ float scratch[BLOCK_THREADS / 32];
  const u32 count = params.outer * params.tokens;
  const u32 index = block_from_the_end() * (BLOCK_THREADS / ROW_THREADS) + threadIdx.x / ROW_THREADS,
            last = min(index, count - 1);
  const Row row{int(last / params.tokens), int(last % params.tokens), index < count};
  allow_next_kernel();
  wait_for_previous_kernel();

  RowShare share;
  compute(params.inputs, params.output, row, scratch, share);
  if constexpr (ROUND) {
    constexpr int PADDED = ceil_div(COLUMNS, 64) * 64;
    const i64 place = i64(row.outer) * params.all_tokens + row.token;
    const float scale = round_row<ROW_THREADS, BLOCK_THREADS, true, SMOOTH, ROTATE>(
        {params.input_scale, COLUMNS, PADDED}, share.values, scratch, [&](int v) { return share.columns[v]; },
        [&](int column, uint2 codes) {
          if (row.present) *reinterpret_cast<uint2*>(params.codes + place * PADDED + column) = codes;
        });
    if (threadIdx.x % ROW_THREADS == 0 && row.present) params.scales[place] = scale;
  }
}
