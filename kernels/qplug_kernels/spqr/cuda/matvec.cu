// output[ROWS, N] = input[ROWS, K] . weight[N, K] + bias in one launch, straight from the packed tensors.
// Macros: ELEMENT (Half or BFloat16), ROWS (1, 2, 4 or 8 input rows for each block), PTCSR (0 or 1).
//
// Each multiprocessor gets one block, which owns a few bands of 16 weight rows. Each of its warps takes one
// slice of one band's columns, 4 tiles at a step: lane 4g + t holds rows 2g and 2g + 1 of tile t.
//
// Memory delivers a weight in the time of a sixth of an instruction, so weights are never fully decoded.
// Two instructions make code - zero point for two weights, and the tensor cores multiply those by the input.
// The input operand is block diagonal: columns 2t and 2t + 1 hold tile t of two input rows, and zeros
// elsewhere. Each group's dot product thus returns to the lane that holds the group, which applies its scale.
#include "format.cuh"
#include "sm80.cuh"

using Element = ELEMENT;

constexpr int MAX_WARPS = 16;
constexpr int STEP_TILES = 4;
// The steps that a warp keeps in registers, and so in flight.
constexpr int BATCH_STEPS = 4;
constexpr int BATCH_TILES = BATCH_STEPS * STEP_TILES;
// Two blocks fit on a multiprocessor, so that one launch can fetch weights while the one before it computes.
constexpr int RESIDENT_BLOCKS = ROWS <= 2 ? 2 : 1;

struct Params {
  const uint4* dense_weights;
  const int* row_offsets;
  const u32* col_vals;
  const uint4* input_slots;  // [K] u16: where each input element goes in shared memory
  const float* bias;         // [16 * bands], or null
  const uint4* input;
  Element* output;
  int input_rows;
  int out_features;
  int bands;
  int band_tiles;
  int slice_tiles;           // a multiple of STEP_TILES
  int entries;               // the length of col_vals
  int block_entries;         // how many of those each block asks L2 to fetch: a multiple of 4
  int staged_stride;         // halves between input rows in shared memory
  int prefetch_bytes;        // how much of its slice a warp asks L2 to fetch at the start
};

// A block's dimensions are lanes, slices and bands.
DEVICE int slice_count() { return blockDim.y; }
DEVICE int warp_count() { return blockDim.y * blockDim.z; }
DEVICE int warp_index() { return threadIdx.z * blockDim.y + threadIdx.y; }
DEVICE int thread_index() { return 32 * warp_index() + threadIdx.x; }

// ---- The dense part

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

// One step. `inputs` is this lane's part of the block-diagonal operand, and stays zero unless `on_diagonal`.
DEVICE void add_tiles(float (&sums)[2][ROWS], uint4 words, uint2 record, bool in_slice, uint4 (&inputs)[2],
                      bool on_diagonal, const Half* staged, int staged_stride) {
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
    for (int half = 0; half < 2; half++) {
      if (on_diagonal) inputs[half] = reinterpret_cast<const uint4*>(staged + row * staged_stride)[half];
      const int i = 4 * half;
      mma_16bit<Half>(dots, {even[i], odd[i], even[i + 1], odd[i + 1]}, inputs[half].x, inputs[half].y);
      mma_16bit<Half>(dots, {even[i + 2], odd[i + 2], even[i + 3], odd[i + 3]}, inputs[half].z, inputs[half].w);
    }
#pragma unroll
    for (int r = 0; r < (ROWS > 1 ? 2 : 1); r++) {
      if (in_slice) sums[0][row + r] += scales.x * dots[r], sums[1][row + r] += scales.y * dots[2 + r];
    }
  }
}

// ---- Outliers. The 4 * slices lanes that share a row take turns at its entries.

DEVICE u32 take_entry(Entries& entries, const Params& params) {
  const u32 entry = entries.next < entries.end ? __ldg(params.col_vals + entries.next) : 0;
  entries.next += STEP_TILES * slice_count() * ENTRY_STRIDE;
  return entry;
}

DEVICE void add_outlier(float (&sums)[ROWS], u32 entry, const Half* staged, int staged_stride) {
  const float value = outlier_value(entry) * (1.0f / (1 << CODE_SHIFT));
  const Half* column = staged + slot_of(outlier_column(entry));
#pragma unroll
  for (int row = 0; row < ROWS; row++) sums[row] += value * to_float(column[row * staged_stride]);
}

// ---- Staging the input: permuted, as halves, in shared memory

// An ordinary load, which stays behind the wait for the kernel that writes the input.
DEVICE uint4 load_input(const Params& params, int row, int chunk) {
  const int source_row = min(blockIdx.y * ROWS + row, params.input_rows - 1);
  return params.input[source_row * params.band_tiles * 2 + chunk];
}

// BF16 has more range than a half and fewer digits. Scaled by a power of two so that its largest element is
// just under 2^15, a row converts exactly, down to elements 2^31 times smaller. Writes the inverse scales.
DEVICE void measure_input(float (&unscale)[ROWS], const Params& params) {
  __shared__ u32 warp_peaks[ROWS][MAX_WARPS];
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    u32 peaks = 0;
#pragma unroll 4
    for (int chunk = thread_index(); chunk < params.band_tiles * 2; chunk += 32 * warp_count()) {
      const uint4 values = load_input(params, row, chunk);
      constexpr u32 exponents = 0x7f807f80;
      peaks = __vmaxu2(peaks, __vmaxu2(__vmaxu2(values.x & exponents, values.y & exponents),
                                       __vmaxu2(values.z & exponents, values.w & exponents)));
    }
    warp_peaks[row][warp_index()] = __reduce_max_sync(ALL_LANES, max(peaks & 0xffff, peaks >> 16));
  }
  __syncthreads();
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    const int warp = threadIdx.x;
    const int exponent = __reduce_max_sync(ALL_LANES, warp < warp_count() ? warp_peaks[row][warp] : 0) >> 7;
    unscale[row] = __uint_as_float(max(exponent - 14, 1) << 23);
  }
}

DEVICE void scatter_pair(Half* staged, u32 slots, u32 pair, float unscale) {
  if constexpr (is_same<Element, BFloat16>) {
    const float scale = __uint_as_float((254 << 23) - __float_as_uint(unscale));
    const float2 values = unpack_pair<BFloat16>(pair);
    pair = pack_pair<Half>(values.x * scale, values.y * scale);
  }
  staged[slots & 0xffff] = {u16(pair)};
  staged[slots >> 16] = {u16(pair >> 16)};
}

// The slots of the 8-element chunks of a row that one thread stages at a time.
struct Slots {
  static constexpr int CHUNKS = 3;
  int first_chunk;
  uint4 of_chunk[CHUNKS];

  DEVICE int chunk(int i) const { return first_chunk + i * 32 * warp_count(); }
  DEVICE bool has_chunk(int i, const Params& params) const { return chunk(i) < params.band_tiles * 2; }
  DEVICE void load(int first, const Params& params) {
    first_chunk = first;
#pragma unroll
    for (int i = 0; i < CHUNKS; i++) {
      if (has_chunk(i, params)) of_chunk[i] = load_streaming(params.input_slots + chunk(i));
    }
  }
};

// Scatters in shared memory, since a gather from global memory would pay a cache line for each element.
DEVICE void stage_input(Half* staged, Slots& slots, const float (&unscale)[ROWS], const Params& params) {
  for (; slots.has_chunk(0, params); slots.load(slots.chunk(Slots::CHUNKS), params)) {
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      uint4 values[Slots::CHUNKS];
#pragma unroll
      for (int i = 0; i < Slots::CHUNKS; i++) {
        if (slots.has_chunk(i, params)) values[i] = load_input(params, row, slots.chunk(i));
      }
      Half* staged_row = staged + row * params.staged_stride;
#pragma unroll
      for (int i = 0; i < Slots::CHUNKS; i++) {
        if (!slots.has_chunk(i, params)) break;
        scatter_pair(staged_row, slots.of_chunk[i].x, values[i].x, unscale[row]);
        scatter_pair(staged_row, slots.of_chunk[i].y, values[i].y, unscale[row]);
        scatter_pair(staged_row, slots.of_chunk[i].z, values[i].z, unscale[row]);
        scatter_pair(staged_row, slots.of_chunk[i].w, values[i].w, unscale[row]);
      }
    }
  }
}

// Asks L2 for a range whose ends are multiples of 16 bytes, and waits for nothing. Called by whole warps.
DEVICE void prefetch(const void* start, int bytes) {
#if __CUDA_ARCH__ >= 900
  if (threadIdx.x == 0 && bytes > 0)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
#else
  for (int offset = threadIdx.x * 128; offset < bytes; offset += 32 * 128)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const u8*>(start) + offset));
#endif
}

extern "C" __global__ __launch_bounds__(32 * MAX_WARPS, RESIDENT_BLOCKS) void matvec(const __grid_constant__ Params params) {
  extern __shared__ __align__(16) Half staged[];
  __shared__ __align__(8) u8 records[MAX_WARPS][BATCH_TILES][8];
  __shared__ float warp_sums[MAX_WARPS][ROWS][TILE];

  // The shuffles show the compiler that these are equal across a warp, which keeps them out of the lanes' registers.
  const int slice = __shfl_sync(ALL_LANES, threadIdx.y, 0), block_band = __shfl_sync(ALL_LANES, threadIdx.z, 0);
  const int warp = block_band * slice_count() + slice, lane = threadIdx.x, g = lane / 4, t = lane % 4;
  // Bands are dealt out in turn, so a block's last warps may have none.
  const int band = block_band * gridDim.x + blockIdx.x;
  const bool has_band = band < params.bands;
  const int first_tile = slice * params.slice_tiles;
  const int tiles = has_band ? min(params.slice_tiles, params.band_tiles - first_tile) : 0;
  const uint4* slice_words = params.dense_weights + (i64(band) * params.band_tiles + first_tile) * 8;

  // All that doesn't depend on the input is requested first, while the kernel before may still be running.
  Slots slots;
  slots.load(thread_index(), params);
  Entries entries[2] = {};
  float bias = 0;
  if (has_band) {
    for (int i = 0; i < 2; i++) entries[i] = entries_of(params.row_offsets, band * TILE + 2 * g + i);
    if (params.bias) bias = __ldg(params.bias + band * TILE + lane % TILE);
  }
  const uint4* source = slice_words + t * 8 + g;
  uint4 words[BATCH_STEPS] = {};
#pragma unroll
  for (int step = 0; step < BATCH_STEPS; step++) {
    if (step * STEP_TILES + t < tiles) words[step] = load_streaming(source + step * 32);
  }
  prefetch(slice_words + BATCH_TILES * 8, min((tiles - BATCH_TILES) * 128, params.prefetch_bytes));
  if (warp == 0) {
    // L2 serves all blocks, so equal shares do as well as each block's own, and need no offsets.
    const int first = blockIdx.x * params.block_entries;
    prefetch(params.col_vals + first, min(params.block_entries, (params.entries - first) & -4) * 4);
  }

  wait_for_previous_kernel();
  allow_next_kernel();
  float unscale[ROWS];
  for (float& factor : unscale) factor = 1;
  if constexpr (is_same<Element, BFloat16>) measure_input(unscale, params);
  stage_input(staged, slots, unscale, params);
  // One outlier for each lane, row and batch keeps up with a share of 1.56%.
  u32 outliers[2];
  for (int i = 0; i < 2; i++) {
    if (has_band) entries[i].seek(2 * g + i, slice * STEP_TILES + t);
    outliers[i] = take_entry(entries[i], params);
  }
  __syncthreads();

  float sums[2][ROWS] = {};
  uint4 inputs[2] = {};
  const bool on_diagonal = g / 2 == t && g % 2 < ROWS;
  const Half* tile_input = staged + g % 2 * params.staged_stride + (first_tile + t) * TILE;
  for (int done = 0; done < tiles; done += BATCH_TILES) {
    const int left = tiles - done - t;
    __syncwarp();
#pragma unroll
    for (int step = 0; step < BATCH_STEPS; step++) records[warp][step * STEP_TILES + t][g] = words[step].y >> RECORD_SHIFT;
    __syncwarp();
    source += BATCH_TILES * 8;
#pragma unroll
    for (int step = 0; step < BATCH_STEPS; step++) {
      const uint2 record = *reinterpret_cast<const uint2*>(records[warp][step * STEP_TILES + t]);
      add_tiles(sums, words[step], record, step * STEP_TILES < left, inputs, on_diagonal,
                tile_input + step * STEP_TILES * TILE, params.staged_stride);
      if (step * STEP_TILES + BATCH_TILES < left) words[step] = load_streaming(source + step * 32);
    }
    tile_input += BATCH_TILES * TILE;
    for (int i = 0; i < 2; i++) {
      add_outlier(sums[i], outliers[i], staged, params.staged_stride);
      outliers[i] = take_entry(entries[i], params);
    }
  }
  while (entries[0].next < entries[0].end || entries[1].next < entries[1].end) {
    u32 more[8];
#pragma unroll
    for (int i = 0; i < 8; i++) more[i] = take_entry(entries[i % 2], params);
#pragma unroll
    for (int i = 0; i < 8; i++) add_outlier(sums[i % 2], more[i], staged, params.staged_stride);
  }
  for (int i = 0; i < 2; i++) add_outlier(sums[i], outliers[i], staged, params.staged_stride);

  // Sums are added in a fixed order, so a result never varies between runs.
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    float sum = (t % 2 ? sums[1][row] : sums[0][row]) + __shfl_xor_sync(ALL_LANES, t % 2 ? sums[0][row] : sums[1][row], 1);
    sum += __shfl_xor_sync(ALL_LANES, sum, 2);
    if (t < 2) warp_sums[warp][row][2 * g + t] = sum * (1 << CODE_SHIFT) * unscale[row];
  }
  __syncthreads();
  const int feature = band * TILE + lane % TILE;
  if (feature >= params.out_features) return;
  for (int row = 2 * slice + lane / TILE; row < min(ROWS, params.input_rows - blockIdx.y * ROWS); row += 2 * slice_count()) {
    float sum = bias;
#pragma unroll
    for (int other = 0; other < MAX_WARPS; other++) {
      if (other < slice_count()) sum += warp_sums[warp - slice + other][row][lane % TILE];
    }
    params.output[i64(blockIdx.y * ROWS + row) * params.out_features + feature] = from_float<Element>(sum);
  }
}
