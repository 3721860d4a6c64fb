// Up to 8 tokens times packed weights.
//
// Macros: those of matvec.cuh and unpacking.cuh.
#include "matvec.cuh"
#include "unpacking.cuh"

// A step is this many tiles, followed by their records.
constexpr int STEP_TILES = 2;

class PackedBand {
 public:
  static constexpr int STEP_FEATURES = STEP_TILES * TILE_FEATURES;
  static constexpr int CODE_BYTES = STEP_TILES * TILE_BYTES, STEP_BYTES = CODE_BYTES + record_bytes(STEP_TILES);

  DEVICE PackedBand(const Layer& layer, int channel, int features)
      : tiles(ceil_div(features, TILE_FEATURES)),
        codes(layer.weights + i64(channel / BAND) * tiles * TILE_BYTES + threadIdx.x % 32 * 16),
        records(layer.scales + i64(channel / BAND) * record_bytes(tiles) + threadIdx.x % 32 * 16) {}

  // Tiles that the band does not have load as zeros.
  DEVICE void fetch(u32 slot, int step) const {
    const u32 destination = slot + threadIdx.x % 32 * 16, first = STEP_TILES * step, left = tiles - first;
    copy_by_warp<CODE_BYTES>(destination, codes + first * TILE_BYTES, left * TILE_BYTES);
    copy_by_warp<record_bytes(STEP_TILES)>(destination + CODE_BYTES, records + record_offset(first),
                                           record_bytes(left));
  }

  static DEVICE void multiply(float (&sums)[4], u32 slot, u32 input, int step) {
    // Given many small groups at once, the compiler puts off their scaling and runs out of registers for their sums.
    constexpr int AT_ONCE = GROUP == 16 ? 1 : STEP_TILES;
#pragma unroll 1
    for (int tile = 0; tile < STEP_TILES; tile += AT_ONCE) {
      const u32 index = STEP_TILES * step + tile;
      multiply_tiles<AT_ONCE, true>(
          sums, slot + tile * TILE_BYTES, slot + CODE_BYTES + record_offset(tile), index,
          [&](int pair, u32(&tokens)[4]) { load_matrices(tokens, input + index * 128 + pair * 64); });
    }
  }

 private:
  int tiles;
  const u8 *codes, *records;
};

extern "C" __global__ __launch_bounds__(THREADS, 2) void packed_matvec(const __grid_constant__ Params params) {
  run_matvec<PackedBand, PlainInput<LOG_GAIN>>(params);
}
