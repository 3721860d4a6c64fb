// Up to 8 tokens times the 16-bit weights of an nn.Linear, so that float layers get the fusions that packed ones do.
//
// Macros: those of matvec.cuh.
#include "matvec.cuh"

// A step is one 128-byte line from each of a band's rows. In shared memory the lines stand in the order of A's rows,
// and their 16-byte chunks are swizzled so that any eight rows cover all banks.
class FloatBand {
 public:
  static constexpr int STEP_FEATURES = 64;
  static constexpr int STEP_BYTES = BAND * 128;

  DEVICE FloatBand(const Layer& layer, int channel, int features)
      : first(reinterpret_cast<const Element*>(layer.weights) + i64(channel) * features),
        rows(layer.channels - channel),
        features(features) {}

  DEVICE void fetch(u32 slot, int step) const {
    const int chunk = lane() % 8, column = step * STEP_FEATURES + chunk * VECTOR;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int place = 4 * i + lane() / 8, row = place % 8 * 2 + place / 8;
      copy_async(slot + place * 128 + (chunk ^ place % 8) * 16, first + row * features + column,
                 row < rows && column < features);
    }
  }

  static DEVICE void multiply(float (&sums)[4], u32 slot, u32 input, int) {
#pragma unroll
    for (int pair = 0; pair < 4; pair += 2) {
      u32 tokens[4], weights[4];
      load_matrices(tokens, input + pair * 32);
#pragma unroll
      for (int i = 0; i < 2; i++) {
        load_matrices(weights, slot + lane() % 16 * 128 + ((2 * (pair + i) + lane() / 16) ^ lane() % 8) * 16);
        mma_16bit<Element>(sums, weights, tokens[2 * i], tokens[2 * i + 1]);
      }
    }
  }

 private:
  const Element* first;
  int rows, features;

  static DEVICE int lane() { return threadIdx.x % 32; }
};

extern "C" __global__ __launch_bounds__(THREADS, 2) void float_matvec(const __grid_constant__ Params params) {
  run_matvec<FloatBand>(params);
}
