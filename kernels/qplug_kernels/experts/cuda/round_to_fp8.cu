// Rounds the inputs of FP8 experts to E4M3, and gives the numbers that those codes stand for in 16 bits. A block takes
// one row. Within each 16 features the even ones come first, which is how `Fp8Band` meets its weights.
//
// Macros: ELEMENT; BY_ROW if a whole row has one scale, and not each 128 features.
#include "band.cuh"
#include "int8_codes.cuh"

constexpr int THREADS = 256, GROUP_THREADS = 128 / VECTOR;
constexpr float MAX_VALUE = 448;

struct Params {
  const Element* input;  // [rows, features], where 16 divides the features
  Element* output;
  int features;
};

DEVICE float peak_of(const Vector<float>& vector, float peak) {
#pragma unroll
  for (const float value : vector.values) peak = max_keeping_nan(peak, fabsf(value));
  return peak;
}

DEVICE u32 rounded_pair(float low, float high, float peak) {
  const float factor = MAX_VALUE / peak, scale = peak / MAX_VALUE;
  u32 halves;
  asm("{.reg .b16 codes; cvt.rn.satfinite.e4m3x2.f32 codes, %1, %2; cvt.rn.f16x2.e4m3x2 %0, codes;}"
      : "=r"(halves)
      : "f"(high * factor), "f"(low * factor));
  const float2 levels = unpack_pair<Half>(halves);
  return pack_pair<Element>(levels.x * scale, levels.y * scale);
}

extern "C" __global__ __launch_bounds__(THREADS) void round_to_fp8(const __grid_constant__ Params params) {
  __shared__ float scratch[THREADS / 32];
  // In this order, so that the next kernel may read its picks at once.
  wait_for_previous_kernel();
  allow_next_kernel();
  const i64 row = i64(blockIdx.x) * params.features;
  auto vector_at = [&](int column) {
    return widened(load_vector<true>(params.input + row + column, params.features - column));
  };
  float peak = MIN_PEAK;
  if constexpr (BY_ROW) {
    for (int column = threadIdx.x * VECTOR; column < params.features; column += THREADS * VECTOR)
      peak = peak_of(vector_at(column), peak);
    peak = reduce<THREADS, THREADS>(peak, scratch, Largest{});
  }
  for (int start = 0; start < params.features; start += THREADS * VECTOR) {
    const int column = start + threadIdx.x * VECTOR;
    const Vector<float> vector = vector_at(column);
    if constexpr (!BY_ROW) peak = reduce<GROUP_THREADS, THREADS>(peak_of(vector, MIN_PEAK), scratch, Largest{});
    const float* const values = vector.values;
#pragma unroll
    for (int odd = 0; odd < 2; odd++)
      if (column < params.features)
        *reinterpret_cast<uint2*>(params.output + row + column / 16 * 16 + 8 * odd + column % 16 / 2) = {
            rounded_pair(values[odd], values[2 + odd], peak), rounded_pair(values[4 + odd], values[6 + odd], peak)};
  }
}
