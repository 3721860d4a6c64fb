// Rounds each row of the input to E4M3 with its own scale. One block takes one row, and keeps it in
// registers between finding the peak and rounding, so that the input is read once.
//
// ELEMENT: the input's type.  CHUNKS: how many runs of eight elements each thread holds.
#include "types.cuh"

constexpr float MAX_VALUE = 448.0f;
constexpr float MIN_PEAK = 1e-30f;

struct alignas(16) Chunk { ELEMENT elements[8]; };

struct Params {
  const Chunk* input;
  uint2* values;
  float* scales;
  int row_chunks;
};

// The bits of magnitudes sort like the magnitudes, with NaN above inf, so an integer maximum keeps a NaN.
DEVICE u32 magnitude_bits(float value) { return __float_as_uint(value) & 0x7fffffff; }

DEVICE u32 round_four(const ELEMENT* elements, float factor) {
  u16 pairs[2];
#pragma unroll
  for (int pair = 0; pair < 2; ++pair) {
    const float low = to_float(elements[2 * pair]) * factor, high = to_float(elements[2 * pair + 1]) * factor;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pairs[pair]) : "f"(high), "f"(low));
  }
  return pairs[0] | u32(pairs[1]) << 16;
}

extern "C" __global__ void __launch_bounds__(1024) quantize(const __grid_constant__ Params params) {
  __shared__ u32 warp_peaks[32];
  const i64 row_start = i64(blockIdx.x) * params.row_chunks;
  const int lane = threadIdx.x % 32;

  Chunk chunks[CHUNKS] = {};
#pragma unroll
  for (int held = 0; held < CHUNKS; ++held) {
    const int index = threadIdx.x + held * blockDim.x;
    if (index < params.row_chunks) chunks[held] = params.input[row_start + index];
  }

  u32 peak_bits = magnitude_bits(MIN_PEAK);
#pragma unroll
  for (const Chunk& chunk : chunks) {
#pragma unroll
    for (ELEMENT element : chunk.elements) peak_bits = max(peak_bits, magnitude_bits(to_float(element)));
  }
  peak_bits = __reduce_max_sync(ALL_LANES, peak_bits);
  if (lane == 0) warp_peaks[threadIdx.x / 32] = peak_bits;
  __syncthreads();
  peak_bits = __reduce_max_sync(ALL_LANES, lane < blockDim.x / 32 ? warp_peaks[lane] : 0);

  const float peak = __uint_as_float(peak_bits), factor = MAX_VALUE / peak;
  if (threadIdx.x == 0) params.scales[blockIdx.x] = peak / MAX_VALUE;
#pragma unroll
  for (int held = 0; held < CHUNKS; ++held) {
    const int index = threadIdx.x + held * blockDim.x;
    const ELEMENT* elements = chunks[held].elements;
    if (index < params.row_chunks) {
      params.values[row_start + index] = {round_four(elements, factor), round_four(elements + 4, factor)};
    }
  }
}

struct GroupParams {
  const Chunk* input;
  uint2* values;
  float* scales;
  int row_chunks, rows, padded_rows;
};

// Rounds each 128 features of a row with their own scale. Half a warp takes such a group, and a row is a
// whole number of groups. Rows past the input's become zeros. The scales are [groups, padded_rows].
extern "C" __global__ void __launch_bounds__(256) quantize_groups(const __grid_constant__ GroupParams params) {
  constexpr int GROUP_LANES = 16;
  const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  const int row = index / params.row_chunks, group = index % params.row_chunks / GROUP_LANES;

  Chunk chunk = {};
  if (row < params.rows) chunk = params.input[index];
  u32 peak_bits = magnitude_bits(MIN_PEAK);
#pragma unroll
  for (ELEMENT element : chunk.elements) peak_bits = max(peak_bits, magnitude_bits(to_float(element)));
#pragma unroll
  for (int distance = GROUP_LANES / 2; distance; distance /= 2) {
    peak_bits = max(peak_bits, __shfl_xor_sync(ALL_LANES, peak_bits, distance));
  }

  const float peak = __uint_as_float(peak_bits), factor = MAX_VALUE / peak;
  if (threadIdx.x % GROUP_LANES == 0) params.scales[i64(group) * params.padded_rows + row] = peak / MAX_VALUE;
  params.values[index] = {round_four(chunk.elements, factor), round_four(chunk.elements + 4, factor)};
}
