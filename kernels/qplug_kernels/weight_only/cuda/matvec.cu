// Up to 8 tokens times packed weights.
//
// Macros: those of matvec.cuh and unpacking.cuh.
#include "matvec.cuh"
#include "unpacking.cuh"

__shared__ uint4 zeros;

// A step is this many tiles, followed by their records.
constexpr int STEP_TILES = 2;

class PackedBand {
 public:
  static constexpr int STEP_FEATURES = STEP_TILES * TILE_FEATURES;
  static constexpr int CODE_BYTES = STEP_TILES * TILE_BYTES, STEP_BYTES = CODE_BYTES + record_bytes(STEP_TILES);
  static constexpr bool SPREADS_SUMS = TOKENS == 1 && GROUP <= 32;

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
    if constexpr (SPREADS_SUMS) return multiply_by_columns(sums, slot, input, step);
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

  // One token leaves seven of B's columns free. So each group gets a column of its own, with zeros at the others'
  // features, and a lane decodes only the scales of the two columns whose sums it holds.
  static DEVICE void multiply_by_columns(float (&sums)[4], u32 slot, u32 input, int step) {
    const int lane = threadIdx.x % 32;
    GroupSums<true> own;
    TileCodes codes;
#pragma unroll
    for (int pair = 0; pair < 2 * STEP_TILES; pair++) {
      const bool is_own = lane % 8 * 16 == (32 * pair + lane / 8 * 8) / GROUP * GROUP;
      u32 tokens[4];
      if (pair % 2 == 0) codes = TileCodes(slot + pair / 2 * TILE_BYTES);
      load_matrices(tokens, is_own ? input + step * STEP_FEATURES * 2 + pair * 64 : shared_address(&zeros));
#pragma unroll
      for (int i = 0; i < 2; i++) own.add(codes, pair % 2 * 2 + i, tokens[2 * i], tokens[2 * i + 1]);
    }
    // The tokens' own sums meet no weights, so all columns can take their groups at once.
    if constexpr (GroupSums<true>::NEEDS_INPUTS) {
      u32 tokens[4];
      load_matrices(tokens, input + 2 * (step * STEP_FEATURES + lane % 8 * 16 / GROUP * GROUP));
      own.add_inputs(tokens[0], tokens[1]);
      if constexpr (GROUP == 32) own.add_inputs(tokens[2], tokens[3]);
    }
    float totals[2] = {-0.0f, -0.0f};
#pragma unroll
    for (int column = 0; column < 32 / GROUP; column++) {
      const Group group(slot + CODE_BYTES, step * STEP_FEATURES, lane % 4 * 32 + 16 * column);
#pragma unroll
      for (int h = 0; h < 2; h++) own.add_scaled(totals[h], 2 * h + column, group);
    }
#pragma unroll
    for (int h = 0; h < 2; h++) sums[2 * h] += GroupSums<true>::unit() * totals[h];
  }
};

extern "C" __global__ __launch_bounds__(THREADS, 2) void packed_matvec(const __grid_constant__ Params params) {
  if (PackedBand::SPREADS_SUMS && threadIdx.x == 0) zeros = {};
  run_matvec<PackedBand, PlainInput<LOG_GAIN>>(params);
}
