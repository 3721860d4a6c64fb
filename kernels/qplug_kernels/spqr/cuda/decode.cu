// Writes out the whole weight in stored column order, bit for bit as the reference decodes it.
// Macros: ELEMENT (Half, BFloat16 or float), PTCSR (0 or 1).
//
// A block owns a band, and takes 32 tiles at a time through shared memory: each thread decodes one group, and
// then each warp adds the outliers of one row and writes that row's 512 weights side by side.
#include "format.cuh"

constexpr int CHUNK_TILES = 32;
constexpr int CHUNK_COLUMNS = CHUNK_TILES * TILE;

struct Params {
  const uint2* dense_weights;
  const int* row_offsets;
  const u32* col_vals;
  ELEMENT* weight;
  int band_tiles;
};

template <class T, int COUNT> struct alignas(16) Run { T at[COUNT]; };

// The record of the tile whose 16 words this half of the warp holds.
DEVICE uint2 gather_record(uint2 word, int row) {
  u32 bytes = (word.y >> RECORD_SHIFT & 0xff) << (row / 2 % 4 * 8);
  bytes |= __shfl_xor_sync(ALL_LANES, bytes, 2);
  bytes |= __shfl_xor_sync(ALL_LANES, bytes, 4);
  return {__shfl_sync(ALL_LANES, bytes, 0, TILE), __shfl_sync(ALL_LANES, bytes, 8, TILE)};
}

// A group's 16 weights, as pairs of halves.
DEVICE Run<u32, 8> decode_group(uint2 word, uint2 record) {
  const Grids grid = decode_grids(word.x, word.x, record);
  Run<u32, 8> pairs;
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const u32 bits = (u64(word.y) << 32 | word.x) >> (2 * CODE_BITS * (1 + i));
    pairs.at[i] = decode_codes<0, CODE_BITS>(__byte_perm(bits, 0, 0x1010), grid.scales, grid.zeros);
  }
  return pairs;
}

DEVICE void write_row(ELEMENT* destination, const Half* source, int columns) {
  constexpr int COUNT = 16 / sizeof(ELEMENT);
#pragma unroll 1
  for (int column = threadIdx.x % 32 * COUNT; column < columns; column += 32 * COUNT) {
    Run<ELEMENT, COUNT> run;
#pragma unroll
    for (int i = 0; i < COUNT; i++) run.at[i] = from_float<ELEMENT>(to_float(source[column + i]));
    // Left to itself, the compiler stores these one element at a time.
    const uint4 words = __builtin_bit_cast(uint4, run);
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
                 ::"l"(destination + column), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w) : "memory");
  }
}

extern "C" __global__ __launch_bounds__(CHUNK_COLUMNS) void decode(const __grid_constant__ Params params) {
  // The padding puts the rows of a tile in different banks.
  __shared__ Run<Half, CHUNK_COLUMNS + 8> chunk[TILE];
  const int columns = params.band_tiles * TILE, tile = threadIdx.x / TILE, row_in_tile = threadIdx.x % TILE;
  // A band has as many words as columns.
  const auto load_word = [&](int index) {
    return index < columns ? __ldg(params.dense_weights + i64(blockIdx.x) * columns + index) : uint2{};
  };
  uint2 word = load_word(threadIdx.x);

  const int warp = threadIdx.x / 32, row = blockIdx.x * TILE + warp;
  Entries entries = entries_of(params.row_offsets, row);
  entries.seek(row, threadIdx.x % 32);
  // A lane takes every 32nd outlier of its row, and loads one ahead. The end reads as a column beyond all.
  const auto take_entry = [&] {
    const u32 entry = entries.any() ? __ldg(params.col_vals + entries.next) : 0xffff;
    entries.next += 32 * ENTRY_STRIDE;
    return entry;
  };
  u32 entry = take_entry(), next_entry = take_entry();

  for (int start = 0; start < columns; start += CHUNK_COLUMNS) {
    const uint2 next_word = load_word(start + CHUNK_COLUMNS + threadIdx.x);
    reinterpret_cast<Run<u32, 8>*>(chunk[row_in_tile].at)[tile] = decode_group(word, gather_record(word, row_in_tile));
    word = next_word;
    __syncthreads();
    while (outlier_column(entry) < start + CHUNK_COLUMNS) {
      if (entry != 0) {  // Not PTCSR's padding.
        Half& weight = chunk[warp].at[outlier_column(entry) - start];
        weight = from_float<Half>(to_float(weight) + outlier_value(entry));
      }
      entry = next_entry;
      next_entry = take_entry();
    }
    __syncwarp();
    write_row(params.weight + i64(row) * columns + start, chunk[warp].at, min(CHUNK_COLUMNS, columns - start));
    __syncthreads();
  }
}
