// Up to 8 tokens times packed weights. The codes are multiplied as they are, and each group's sums are scaled in FP32.
//
// Macros: those of matvec.cuh and unpacking.cuh.
#include "matvec.cuh"
#include "unpacking.cuh"

// A step is two tiles, followed by their scales.
class PackedBand {
 public:
  static constexpr int STEP_FEATURES = 2 * TILE_FEATURES;
  static constexpr int STEP_GROUPS = STEP_FEATURES / GROUP;
  static constexpr int STEP_BYTES = 2 * TILE_BYTES + STEP_GROUPS * GROUP_BYTES;

  DEVICE PackedBand(const Layer& layer, int channel, int features)
      : tiles(ceil_div(features, TILE_FEATURES)),
        codes(layer.weights + i64(channel / BAND) * tiles * TILE_BYTES + lane() * 16),
        scales(layer.scales + i64(channel / BAND) * groups() * GROUP_BYTES + lane() * 16) {}

  // A second tile that the band does not have gets scales of zero.
  DEVICE void fetch(u32 slot, int step) const {
    const u32 destination = slot + lane() * 16;
    copy_tile(destination, codes + 2 * step * TILE_BYTES);
    if (GROUP == STEP_FEATURES || 2 * step + 1 < tiles)
      copy_tile(destination + TILE_BYTES, codes + (2 * step + 1) * TILE_BYTES);
    if (lane() < STEP_GROUPS * 2)
      copy_async(destination + 2 * TILE_BYTES, scales + step * STEP_GROUPS * GROUP_BYTES,
                 GROUP == STEP_FEATURES || step * STEP_GROUPS + lane() / 2 < groups());
  }

  static DEVICE void multiply(float (&sums)[4], u32 slot, u32 input) {
    constexpr int GROUP_WORDS = GROUP / 16;
    const Unpacking tiles[2] = {Unpacking(slot), Unpacking(slot + TILE_BYTES)};
#pragma unroll
    for (int group = 0; group < STEP_GROUPS; group++) {
      const float2 scale = unpack_pair<Half>(load_shared(slot + 2 * TILE_BYTES + group * GROUP_BYTES + lane() / 4 * 4));
      float unscaled[4] = {};
#pragma unroll
      for (int pair = group * GROUP_WORDS; pair < (group + 1) * GROUP_WORDS; pair += 2) {
        u32 tokens[4], weights[4];
        load_matrices(tokens, input + pair * 32);
#pragma unroll
        for (int i = 0; i < 2; i++) {
          tiles[pair / 4].decode(pair % 4 + i, weights);
          mma_16bit<Element>(unscaled, weights, tokens[2 * i], tokens[2 * i + 1]);
        }
      }
#pragma unroll
      for (int i = 0; i < 4; i++) sums[i] += unscaled[i] * (i < 2 ? scale.x : scale.y);
    }
  }

 private:
  int tiles;
  const u8 *codes, *scales;

  static DEVICE int lane() { return threadIdx.x % 32; }
  DEVICE int groups() const { return tiles * TILE_FEATURES / GROUP; }
};

extern "C" __global__ __launch_bounds__(THREADS, 2) void packed_matvec(const __grid_constant__ Params params) {
  run_matvec<PackedBand>(params);
}
