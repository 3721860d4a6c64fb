// output[ROWS, N] = input[ROWS, K] . weight[N, K] + bias in one launch, straight from the packed tensors.
// Macros: ELEMENT (Half or BFloat16), ROWS (1, 2, 4 or 8 input rows for each block), PTCSR (0 or 1), SLOT_DIGITS.
//
// Each multiprocessor gets one block, which owns a few bands of 16 weight rows. Each of its warps takes one
// slice of one band's columns, 4 tiles at a step: lane 4g + t holds rows 2g and 2g + 1 of tile t.
//
// Memory delivers a weight in the time that a lane has for five instructions, so weights are never fully
// decoded. Two instructions make code - zero point for two weights, and the tensor cores multiply those by the
// input. The input operand is block diagonal: columns 2t and 2t + 1 hold tile t of two input rows, and zeros
// elsewhere. Each group's dot product thus returns to the lane that holds the group, which applies its scale.
#include "format.cuh"
#include "sm80.cuh"
#include "staged_input.cuh"

constexpr int STEP_TILES = 4;
// One batch is on its way while a warp works on the one before. More in flight only delays the input.
constexpr int BATCH_STEPS = 4;
constexpr int BATCH_TILES = BATCH_STEPS * STEP_TILES;
// Two blocks fit on a multiprocessor, so that one launch can fetch weights while the one before it computes.
constexpr int RESIDENT_BLOCKS = ROWS <= 2 ? 2 : 1;

struct Params {
  const uint4* dense_weights;
  const int* row_offsets;
  const u32* col_vals;
  const float* bias;  // [16 * bands]
  ELEMENT* output;
  Input input;
  int out_features;
  int bands;
  int band_tiles;
  int slice_tiles;  // a multiple of STEP_TILES, and small enough to leave the last slice some tiles
};

// A warp's own shared memory. Unaligned copies into it would fetch each sector from L2 twice.
struct alignas(128) Batch {
  uint4 words[BATCH_STEPS][32];
  // One outlier for each lane and each of its rows, which keeps up with a share of 1.56%.
  u32 outliers[2][32];
  uint2 records[BATCH_TILES];
};

DEVICE int slice_count() { return blockDim.y; }

// ---- The dense part

// Where a batch keeps rows 2g and 2g + 1 of a step's tile t, so that neither copying tile by tile nor reading
// row by row has bank conflicts.
DEVICE int word_place(int g, int t) { return 8 * t + (g ^ 2 * t); }

// Starts to copy the first `tiles` tiles of a batch, and fills the rest with zeros.
DEVICE void fetch_words(Batch& batch, const uint4* source, int tiles) {
  const int lane = threadIdx.x, t = lane / 8;
#pragma unroll
  for (int step = 0; step < BATCH_STEPS; step++) {
    const u32 destination = shared_address(&batch.words[step][word_place(lane % 8, t)]);
    copy_async(destination, source + 32 * step + lane, step * STEP_TILES < tiles - t);
  }
}

// (code - zero point) / 2^CODE_SHIFT for a word's 16 weights, a factor that the sums keep until the end. They
// are paired so that two shifts bring them all within reach, and the comments give the columns.
DEVICE void center_group(u32 (&pairs)[8], u32 low, u32 high, u32 minus_zero) {
  const u32 from_9 = __funnelshift_r(low, high, 9), from_21 = __funnelshift_r(low, high, 21);
  pairs[0] = small_codes_plus<6, 2>(low, minus_zero);      // 0, 4
  pairs[1] = small_codes_plus<4, 0>(high, minus_zero);     // 10, 14
  pairs[2] = small_codes_plus<7, 3>(high, minus_zero);     // 11, 15
  pairs[3] = small_codes_plus<0, 2>(from_9, minus_zero);   // 1, 7
  pairs[4] = small_codes_plus<3, 5>(from_9, minus_zero);   // 2, 8
  pairs[5] = small_codes_plus<6, 8>(from_9, minus_zero);   // 3, 9
  pairs[6] = small_codes_plus<0, 5>(from_21, minus_zero);  // 5, 12
  pairs[7] = small_codes_plus<3, 8>(from_21, minus_zero);  // 6, 13
}

// The input is staged in that same order. Hex digit c of SLOT_DIGITS is the place of a group's column c.
DEVICE int slot_of(int column) { return (column & -TILE) | (u64(SLOT_DIGITS) >> (4 * (column % TILE)) & 15); }

// A lane's part of the block-diagonal operand: the input of its tile, or else zeros.
struct Operand {
  bool on_diagonal;
  const Half* tile_input;
  int staged_stride;
  uint4 halves[2];

  DEVICE uint4 load(int step, int row, int half) {
    const Half* source = tile_input + row * staged_stride + step * STEP_TILES * TILE;
    if (on_diagonal) halves[half] = reinterpret_cast<const uint4*>(source)[half];
    return halves[half];
  }
};

// Adds one step. Past the end of the slice the operand is arbitrary, so `in_slice` discards the products.
DEVICE void add_tiles(float (&sums)[2][ROWS], uint4 words, uint2 record, Operand& operand, int step, bool in_slice) {
  const Grids grids = decode_grids(words.x, words.z, record);
  const u32 minus_zeros = negate_halves(multiply_halves(grids.zeros, powers_of_two(-CODE_SHIFT, -CODE_SHIFT)));
  const float2 scales = unpack_pair<Half>(grids.scales);
  u32 even[8], odd[8];
  center_group(even, words.x, words.y, low_half_twice(minus_zeros));
  center_group(odd, words.z, words.w, high_half_twice(minus_zeros));
#pragma unroll
  for (int row = 0; row < ROWS; row += 2) {
    float dots[4] = {};
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      const uint4 input = operand.load(step, row, i / 4);
      mma_16bit<Half>(dots, {even[i], odd[i], even[i + 1], odd[i + 1]}, input.x, input.y);
      mma_16bit<Half>(dots, {even[i + 2], odd[i + 2], even[i + 3], odd[i + 3]}, input.z, input.w);
    }
#pragma unroll
    for (int r = 0; r < min(ROWS, 2); r++) {
      if (in_slice) sums[0][row + r] += scales.x * dots[r], sums[1][row + r] += scales.y * dots[2 + r];
    }
  }
}

// ---- Outliers. The lanes that share a row, four in each slice, take turns at its entries.

DEVICE int entry_turn() { return STEP_TILES * slice_count() * ENTRY_STRIDE; }

// Starts to copy the next entry of both of a lane's rows. A row that has run out gets a zero.
DEVICE void fetch_outliers(Batch& batch, const u32* col_vals, Entries (&entries)[2]) {
  for (int i = 0; i < 2; i++) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(&batch.outliers[i][threadIdx.x])),
                 "l"(col_vals + entries[i].next), "r"(entries[i].any() ? 4 : 0)
                 : "memory");
    entries[i].next += entry_turn();
  }
}

DEVICE void add_outlier(float (&sums)[ROWS], u32 entry, const Half* staged, int staged_stride) {
  const float value = outlier_value(entry) * (1.0f / (1 << CODE_SHIFT));
  const Half* column = staged + slot_of(outlier_column(entry));
#pragma unroll
  for (int row = 0; row < ROWS; row++) sums[row] += value * to_float(column[row * staged_stride]);
}

// For rows with more outliers than the batches brought along.
DEVICE void add_remaining_outliers(float (&sums)[2][ROWS], Entries (&entries)[2], const Half* staged,
                                   const Params& params) {
  constexpr int IN_FLIGHT = 8;
  while (entries[0].any() || entries[1].any()) {
    u32 outliers[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      Entries& row = entries[i % 2];
      outliers[i] = row.any() ? __ldg(params.col_vals + row.next) : 0;
      row.next += entry_turn();
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) add_outlier(sums[i % 2], outliers[i], staged, params.input.staged_stride);
  }
}

// ---- The output

// Adds up the lanes and then the slices of a band, in a fixed order, so that a result never varies between runs.
DEVICE void write_output(const float (&sums)[2][ROWS], const float (&row_scales)[ROWS], float bias, int band,
                         const Params& params) {
  __shared__ float warp_sums[MAX_WARPS][ROWS][TILE];
  const int lane = threadIdx.x, slice = threadIdx.y, g = lane / 4, t = lane % 4;
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    const float even = sums[0][row], odd = sums[1][row];
    float sum = (t % 2 ? odd : even) + __shfl_xor_sync(ALL_LANES, t % 2 ? even : odd, 1);
    sum += __shfl_xor_sync(ALL_LANES, sum, 2);
    if (t < 2) warp_sums[warp_index()][row][2 * g + t] = sum * (1 << CODE_SHIFT);
  }
  __syncthreads();
  const int feature = band * TILE + lane % TILE, first_row = blockIdx.y * ROWS;
  if (feature >= params.out_features) return;
  for (int row = 2 * slice + lane / TILE; row < min(ROWS, params.input.rows - first_row); row += 2 * slice_count()) {
    float sum = 0;
#pragma unroll
    for (int other = 0; other < MAX_WARPS; other++) {
      if (other < slice_count()) sum += warp_sums[warp_index() - slice + other][row][lane % TILE];
    }
    params.output[i64(first_row + row) * params.out_features + feature] =
        from_float<ELEMENT>(sum * row_scales[row] + bias);
  }
}

extern "C" __global__ __launch_bounds__(32 * MAX_WARPS,
                                        RESIDENT_BLOCKS) void matvec(const __grid_constant__ Params params) {
  // The next launch then starts as the one before this ends, and its first weights keep the memory busy while
  // this one waits and stages its input. A slice of two batches would be held up more than it gains.
  const bool is_long = params.slice_tiles > 2 * BATCH_TILES;
  if (is_long) allow_next_kernel();

  // The shuffles show the compiler that these are equal across a warp, which keeps them out of the lanes' registers.
  const int slice = __shfl_sync(ALL_LANES, threadIdx.y, 0), block_band = __shfl_sync(ALL_LANES, threadIdx.z, 0);
  const int lane = threadIdx.x, g = lane / 4, t = lane % 4;
  // Bands are dealt out in turn, so a block's last warps may have none.
  const int band = block_band * gridDim.x + blockIdx.x, first_row = min(band, params.bands - 1) * TILE;
  const int first_tile = slice * params.slice_tiles;
  const int tiles = band < params.bands ? min(params.slice_tiles, params.band_tiles - first_tile) : 0;
  const uint4* source = params.dense_weights + (i64(band) * params.band_tiles + first_tile) * 8;

  extern __shared__ Batch batches[];
  Batch& batch = batches[block_band * slice_count() + slice];
  Half* staged = reinterpret_cast<Half*>(batches + warp_count());

  // All that doesn't depend on the input is requested first, while the kernel before may still be running.
  Entries entries[2];
  for (int i = 0; i < 2; i++) entries[i] = entries_of(params.row_offsets, first_row + 2 * g + i);
  const float bias = __ldg(params.bias + first_row + lane % TILE);
  Slots slots;
  slots.load(params.input, thread_index());
  fetch_words(batch, source, tiles);
  for (int i = 0; i < 2; i++) {
    entries[i].seek(2 * g + i, slice * STEP_TILES + t);
    if (band >= params.bands) entries[i].end = 0;
  }
  fetch_outliers(batch, params.col_vals, entries);
  commit_copies();

  wait_for_previous_kernel();
  if (!is_long) allow_next_kernel();
  __shared__ float row_scales[ROWS];
  stage_input(staged, row_scales, params.input, slots);

  float sums[2][ROWS] = {};
  const int staged_stride = params.input.staged_stride;
  Operand operand{g / 2 == t && g % 2 < ROWS, staged + g % 2 * staged_stride + (first_tile + t) * TILE, staged_stride};
  for (int left = tiles; left > 0; left -= BATCH_TILES) {
    wait_for_copies<0>();
    __syncwarp();
    const u32 outliers[2] = {batch.outliers[0][lane], batch.outliers[1][lane]};
    uint4 words[BATCH_STEPS];
#pragma unroll
    for (int step = 0; step < BATCH_STEPS; step++) words[step] = batch.words[step][word_place(g, t)];
#pragma unroll
    for (int step = 0; step < BATCH_STEPS; step++) {
      reinterpret_cast<u8*>(&batch.records[step * STEP_TILES + t])[g] = words[step].y >> RECORD_SHIFT;
    }
    __syncwarp();
    if (left > BATCH_TILES) {
      source += BATCH_TILES * 8;
      fetch_words(batch, source, left - BATCH_TILES);
      fetch_outliers(batch, params.col_vals, entries);
      commit_copies();
    }
#pragma unroll
    for (int step = 0; step < BATCH_STEPS; step++) {
      add_tiles(sums, words[step], batch.records[step * STEP_TILES + t], operand, step, step * STEP_TILES < left - t);
    }
    for (int i = 0; i < 2; i++) add_outlier(sums[i], outliers[i], staged, staged_stride);
    operand.tile_input += BATCH_TILES * TILE;
  }
  wait_for_copies<0>();  // For a warp with no band.
  add_remaining_outliers(sums, entries, staged, params);
  write_output(sums, row_scales, bias, band, params);
}
