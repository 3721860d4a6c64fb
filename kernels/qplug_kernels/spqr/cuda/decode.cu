// Writes out the whole weight in stored column order. In FP16 and FP32 it is the reference's, bit for bit.
// Macros: ELEMENT (Half, BFloat16 or float), PTCSR (0 or 1).
//
// A block owns a band. Each thread decodes one group, and then each warp adds the outliers of one row.
#include "format.cuh"

using Element = ELEMENT;

constexpr int THREADS = 32 * TILE;

struct Params {
  const uint2* dense_weights;
  const int* row_offsets;
  const u32* col_vals;
  Element* weight;
  int band_tiles;
};

struct alignas(16) Group { Element weights[TILE]; };

// The record of the tile whose 16 words this half of the warp holds.
DEVICE uint2 gather_record(uint2 word, int row) {
  u32 bytes = (word.y >> RECORD_SHIFT & 0xff) << (row / 2 % 4 * 8);
  bytes |= __shfl_xor_sync(ALL_LANES, bytes, 2);
  bytes |= __shfl_xor_sync(ALL_LANES, bytes, 4);
  return {__shfl_sync(ALL_LANES, bytes, 0, TILE), __shfl_sync(ALL_LANES, bytes, 8, TILE)};
}

DEVICE Group decode_group(uint2 word, uint2 record) {
  const Grids grid = decode_grids(word.x, word.x, record);
  Group group;
#pragma unroll
  for (int column = 0; column < TILE; column += 2) {
    const u32 bits = (u64(word.y) << 32 | word.x) >> (CODE_BITS * (2 + column));
    const u32 codes = __byte_perm(bits, 0, 0x1010);
    const float2 pair = unpack_pair<Half>(decode_codes<0, CODE_BITS>(codes, grid.scales, grid.zeros));
    group.weights[column] = from_float<Element>(pair.x);
    group.weights[column + 1] = from_float<Element>(pair.y);
  }
  return group;
}

extern "C" __global__ __launch_bounds__(THREADS) void decode(const __grid_constant__ Params params) {
  const i64 first_word = i64(blockIdx.x) * params.band_tiles * TILE;
  Group* band = reinterpret_cast<Group*>(params.weight) + first_word;

  for (int start = 0; start < params.band_tiles; start += THREADS / TILE) {
    const int tile = start + threadIdx.x / TILE, row = threadIdx.x % TILE;
    const bool in_band = tile < params.band_tiles;
    const uint2 word = in_band ? __ldg(params.dense_weights + first_word + tile * TILE + row) : uint2{};
    const Group group = decode_group(word, gather_record(word, row));
    if (in_band) band[row * params.band_tiles + tile] = group;
  }
  __syncthreads();

  const int row = blockIdx.x * TILE + threadIdx.x / 32;
  Element* weights = params.weight + i64(row) * params.band_tiles * TILE;
  Entries entries = entries_of(params.row_offsets, row);
  for (entries.seek(row, threadIdx.x % 32); entries.next < entries.end; entries.next += 32 * ENTRY_STRIDE) {
    const u32 entry = __ldg(params.col_vals + entries.next);
    if (entry == 0) continue;  // PTCSR's padding would race with a real outlier in column 0.
    Element& weight = weights[outlier_column(entry)];
    weight = from_float<Element>(to_float(from_float<Half>(to_float(weight) + outlier_value(entry))));
  }
}
