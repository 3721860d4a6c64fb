// Brings a block's input rows into shared memory: permuted, and as halves whatever their type.
#pragma once
#include "format.cuh"
#include "sm80.cuh"

constexpr int MAX_WARPS = 16;

// A block's dimensions are lanes, slices and bands.
DEVICE int warp_count() { return blockDim.y * blockDim.z; }
DEVICE int warp_index() { return threadIdx.z * blockDim.y + threadIdx.y; }
DEVICE int thread_index() { return 32 * warp_index() + threadIdx.x; }

// Rows are read in chunks of 8 elements.
struct Input {
  const uint4* values;  // [rows, chunks]
  const uint4* slots;   // [chunks]: for each element, as a u16, its place in a staged row
  int rows;
  int chunks;
  int staged_stride;    // halves from one staged row to the next

  // A block with fewer than ROWS rows repeats the last. The load is an ordinary one, which the compiler
  // keeps behind the wait for the kernel that writes the input.
  DEVICE uint4 load(int block_row, int chunk) const {
    return values[min(int(blockIdx.y) * ROWS + block_row, rows - 1) * chunks + chunk];
  }
};

// The slots of the chunks that one thread has in flight.
struct Slots {
  static constexpr int CHUNKS = 3;
  int first_chunk;
  uint4 of_chunk[CHUNKS];

  DEVICE int chunk(int i) const { return first_chunk + i * 32 * warp_count(); }

  DEVICE void load(const Input& input, int first) {
    first_chunk = first;
#pragma unroll
    for (int i = 0; i < CHUNKS; i++) {
      if (chunk(i) < input.chunks) of_chunk[i] = load_streaming(input.slots + chunk(i));
    }
  }
};

// BF16 has more range than a half and fewer digits. Divided by the power of two that brings its largest
// element just under 2^15, a row converts exactly, down to elements 2^31 times smaller. Finds those powers.
DEVICE void find_divisors(float (&divisors)[ROWS], const Input& input) {
  constexpr u32 EXPONENTS = 0x7f807f80;
  __shared__ u32 warp_peaks[ROWS][MAX_WARPS];
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    u32 peaks = 0;
#pragma unroll 4
    for (int chunk = thread_index(); chunk < input.chunks; chunk += 32 * warp_count()) {
      const uint4 pairs = input.load(row, chunk);
      peaks = __vmaxu2(peaks, __vmaxu2(__vmaxu2(pairs.x & EXPONENTS, pairs.y & EXPONENTS),
                                       __vmaxu2(pairs.z & EXPONENTS, pairs.w & EXPONENTS)));
    }
    const u32 peak = __reduce_max_sync(ALL_LANES, max(peaks & 0xffff, peaks >> 16));
    if (threadIdx.x == 0) warp_peaks[row][warp_index()] = peak;
  }
  __syncthreads();
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    const u32 peak = __reduce_max_sync(ALL_LANES, threadIdx.x < warp_count() ? warp_peaks[row][threadIdx.x] : 0);
    divisors[row] = __int_as_float(max(int(peak >> 7) - 14, 1) << 23);
  }
}

DEVICE void scatter_pair(Half* staged_row, u32 slots, u32 pair, float divisor) {
  if constexpr (is_same<ELEMENT, BFloat16>) {
    const float reciprocal = __int_as_float((254 << 23) - __float_as_int(divisor));
    const float2 values = unpack_pair<BFloat16>(pair);
    pair = pack_pair<Half>(values.x * reciprocal, values.y * reciprocal);
  }
  staged_row[slots & 0xffff] = {u16(pair)};
  staged_row[slots >> 16] = {u16(pair >> 16)};
}

// Scatters in shared memory, since a gather from global memory would pay a cache line for each element.
// `slots` holds this thread's first chunks. What each row was divided by goes to `row_scales` in shared memory.
DEVICE void stage_input(Half* staged, float (&row_scales)[ROWS], const Input& input, Slots& slots) {
  float divisors[ROWS];
  for (float& divisor : divisors) divisor = 1;
  if constexpr (is_same<ELEMENT, BFloat16>) find_divisors(divisors, input);
  if (thread_index() == 0) {
    for (int row = 0; row < ROWS; row++) row_scales[row] = divisors[row];
  }
  for (; slots.chunk(0) < input.chunks; slots.load(input, slots.chunk(Slots::CHUNKS))) {
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      uint4 pairs[Slots::CHUNKS];
#pragma unroll
      for (int i = 0; i < Slots::CHUNKS; i++) {
        if (slots.chunk(i) < input.chunks) pairs[i] = input.load(row, slots.chunk(i));
      }
      Half* staged_row = staged + row * input.staged_stride;
#pragma unroll
      for (int i = 0; i < Slots::CHUNKS && slots.chunk(i) < input.chunks; i++) {
        scatter_pair(staged_row, slots.of_chunk[i].x, pairs[i].x, divisors[row]);
        scatter_pair(staged_row, slots.of_chunk[i].y, pairs[i].y, divisors[row]);
        scatter_pair(staged_row, slots.of_chunk[i].z, pairs[i].z, divisors[row]);
        scatter_pair(staged_row, slots.of_chunk[i].w, pairs[i].w, divisors[row]);
      }
    }
  }
  __syncthreads();
}
