// A few tokens times dense INT8 weights. Each block rounds the tokens for itself.
//
// Macros: those of matvec.cuh and rows.cuh.
#include "matvec_rows.cuh"
#include "rows.cuh"

struct RoundedInput {
  using Total = int;
  static constexpr bool IS_SCALED = true;

  DEVICE explicit RoundedInput(const Params&) {}

  static DEVICE void stage(const Params& params, u8* staged, float* token_scales) {
    __shared__ float scratch[WARPS];
    const Product& product = params.product;
    const Rows rows{product.input,       params.input_scale, params.norm_weight, nullptr,
                    params.norm_epsilon, product.tokens,     product.features,   params.input_bytes - 16};
    const int token = threadIdx.x / ROW_THREADS;
    RowValues values;
    widen(load_row(rows, token, rows.count), values);
    const float scale = quantize_row<THREADS>(rows, values, scratch, [&](int column, uint2 codes) {
      *reinterpret_cast<uint2*>(staged + token * params.input_bytes + column) = codes;
    });
    if (threadIdx.x % ROW_THREADS == 0) token_scales[token] = scale;
  }
};

extern "C" __global__ __launch_bounds__(THREADS, 2) void int8_matvec(const __grid_constant__ Params params) {
  run_matvec<RowBand<i8, 64>, RoundedInput>(params);
}
