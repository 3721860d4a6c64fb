// 16-bit tokens times packed weights on mma.sync, for Ampere and later. A block takes one tile.
//
// Each warp decodes its own bands in registers, and all warps share the tokens in shared memory.
//
// Macros: STAGES, each DEPTH slices of 64 features deep; those of tiling.cuh.
#include "sm80.cuh"
#include "tiling.cuh"

constexpr int THREADS = 32 * WARPS;
// A slice holds the tokens in swizzled 128-byte rows, and then a tile and its records for each band.
constexpr int INPUT_BYTES = TOKENS * 128;
constexpr int BAND_BYTES = TILE_BYTES + record_bytes(1);
constexpr int SLICE_BYTES = INPUT_BYTES + WARPS * BLOCKS * BAND_BYTES;

struct Params {
  Product product;
  int channel_tiles, token_tiles;
};

DEVICE u32 band_offset(int block) { return INPUT_BYTES + (threadIdx.x / 32 * BLOCKS + block) * BAND_BYTES; }

// Whatever lies past an edge loads as zeros, so that the main loop needs no branch.
DEVICE void copy_slice(const Product& product, Place tile, int first_token, int slice, u32 destination) {
  const int lane = threadIdx.x % 32, slices = ceil_div(product.features, TILE_FEATURES);
#pragma unroll
  for (int i = 0; i < TOKENS * 8 / THREADS; i++) {
    const int row = (i * THREADS + threadIdx.x) / 8, chunk = threadIdx.x % 8,
              column = slice * TILE_FEATURES + chunk * 8;
    copy_async(destination + row * 128 + (chunk ^ row % 8) * 16,
               product.input + i64(first_token + row) * product.features + column,
               first_token + row < product.tokens && column < product.features);
  }
#pragma unroll
  for (int block = 0; block < BLOCKS; block++) {
    const Place place = block_place(tile, block);
    const Layer& layer = product.layers[place.layer];
    const int band = place.channel / BAND + threadIdx.x / 32;
    const bool inside = band * BAND < layer.channels && slice < slices;
    const u32 target = destination + band_offset(block) + lane * 16;
    const int valid = inside ? BAND_BYTES : 0;
    copy_by_warp<TILE_BYTES>(target, layer.weights + (i64(band) * slices + slice) * TILE_BYTES + lane * 16, valid);
    copy_by_warp<record_bytes(1)>(
        target + TILE_BYTES, layer.scales + i64(band) * record_bytes(slices) + record_offset(slice) + lane * 16, valid);
  }
}

DEVICE void multiply_slice(Sums& sums, u32 slice, int index) {
  const int lane = threadIdx.x % 32;
  u32 weights[BLOCKS][4][4];
#pragma unroll
  for (int block = 0; block < BLOCKS; block++)
    decode_tile(slice + band_offset(block), slice + band_offset(block) + TILE_BYTES, index, weights[block]);
#pragma unroll
  for (int half = 0; half < 2; half++)
#pragma unroll
    for (int j = 0; j < TOKENS / 8; j++) {
      u32 tokens[4];
      load_matrices(tokens, slice + (8 * j + lane % 8) * 128 + ((4 * half + lane / 8) ^ lane % 8) * 16);
#pragma unroll
      for (int i = 0; i < 2 * BLOCKS; i++)
        mma_16bit<Element>(reinterpret_cast<float (&)[4]>(sums[i % BLOCKS][4 * j]),
                           weights[i % BLOCKS][2 * half + i / BLOCKS], tokens[i / BLOCKS * 2],
                           tokens[i / BLOCKS * 2 + 1]);
    }
}

extern "C" __global__ __launch_bounds__(THREADS) void packed_gemm_sm80(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) u8 shared[];
  const Product& product = params.product;
  const Corner corner = corner_of(blockIdx.x, params.channel_tiles, params.token_tiles);
  const Place tile = place_of<TILE_CHANNELS>(product, corner.channel_tile);
  auto slice_address = [&](int step, int i) {
    return shared_address(shared) + (step % STAGES * DEPTH + i) * SLICE_BYTES;
  };
  auto copy_step = [&](int step) {
#pragma unroll
    for (int i = 0; i < DEPTH; i++) copy_slice(product, tile, corner.token, step * DEPTH + i, slice_address(step, i));
    commit_copies();
  };
  allow_next_kernel();
  wait_for_previous_kernel();

  for (int step = 0; step < STAGES - 1; step++) copy_step(step);
  Sums sums = {};
  for (int step = 0; step < ceil_div(product.features, DEPTH * TILE_FEATURES); step++) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    copy_step(step + STAGES - 1);
#pragma unroll
    for (int i = 0; i < DEPTH; i++) multiply_slice(sums, slice_address(step, i), step * DEPTH + i);
  }
  wait_for_copies<0>();
  write_sums(product, tile, corner.token, threadIdx.x / 32, sums, Finishes(product, tile, threadIdx.x / 32));
}
