// Up to 8 tokens times packed weights.
//
// Macros: those of matvec.cuh and unpacking.cuh.
#include "matvec.cuh"
#include "unpacking.cuh"

// A step is two tiles, followed by their records.
class PackedBand {
 public:
  static constexpr int STEP_FEATURES = 2 * TILE_FEATURES;
  static constexpr int STEP_BYTES = 2 * TILE_BYTES + record_bytes(2);

  DEVICE PackedBand(const Layer& layer, int channel, int features)
      : tiles(ceil_div(features, TILE_FEATURES)),
        codes(layer.weights + i64(channel / BAND) * tiles * TILE_BYTES + threadIdx.x % 32 * 16),
        records(layer.scales + i64(channel / BAND) * record_bytes(tiles) + threadIdx.x % 32 * 16) {}

  // A second tile that the band does not have loads as zeros.
  DEVICE void fetch(u32 slot, int step) const {
    const u32 destination = slot + threadIdx.x % 32 * 16;
    const int left = tiles - 2 * step;
    copy_by_warp<2 * TILE_BYTES>(destination, codes + 2 * step * TILE_BYTES, left > 1 ? 2 * TILE_BYTES : TILE_BYTES);
    copy_by_warp<record_bytes(2)>(destination + 2 * TILE_BYTES, records + record_offset(2 * step),
                                  left > 1 ? record_bytes(2) : record_bytes(1));
  }

  static DEVICE void multiply(float (&sums)[4], u32 slot, u32 input, int step) {
    // Given eight small groups at once, the compiler puts off their scaling and runs out of registers for their sums.
    constexpr int AT_ONCE = GROUP == 16 ? 1 : 2;
#pragma unroll 1
    for (int tile = 0; tile < 2; tile += AT_ONCE)
      multiply_tiles<AT_ONCE>(
          sums, slot + tile * TILE_BYTES, slot + 2 * TILE_BYTES + record_offset(tile), 2 * step + tile,
          [&](int pair, u32(&tokens)[4]) { load_matrices(tokens, input + (2 * step + tile) * 128 + pair * 64); });
  }

 private:
  int tiles;
  const u8 *codes, *records;
};

extern "C" __global__ __launch_bounds__(THREADS, 2) void packed_matvec(const __grid_constant__ Params params) {
  run_matvec<PackedBand, PlainInput>(params);
}
