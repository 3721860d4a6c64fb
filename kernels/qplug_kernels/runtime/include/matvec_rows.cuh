// The bands of a weight that lies in plain rows, for matvec.cuh.
#pragma once
#include "matvec.cuh"

// A step is one 128-byte line from each of a band's rows. In shared memory the lines stand in the order of A's rows,
// and their 16-byte chunks are swizzled so that any eight rows cover all banks.
//
// A row has values of the type T, and is padded to a multiple of ALIGNMENT of them.
template <class T, int ALIGNMENT>
class RowBand {
 public:
  static constexpr int STEP_FEATURES = 128 / sizeof(T);
  static constexpr int STEP_BYTES = BAND * 128;
  static constexpr bool SPREADS_SUMS = false;

  DEVICE RowBand(const Layer& layer, int channel, int features)
      : row_bytes(ceil_div(features, ALIGNMENT) * ALIGNMENT * sizeof(T)),
        rows(layer.channels - channel),
        first(layer.weights + i64(channel) * row_bytes) {}

  DEVICE void fetch(u32 slot, int step) const {
    const int chunk = lane() % 8, offset = step * 128 + chunk * 16;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int place = 4 * i + lane() / 8, row = place % 8 * 2 + place / 8;
      copy_async(slot + place * 128 + (chunk ^ place % 8) * 16, first + row * row_bytes + offset,
                 row < rows && offset < row_bytes);
    }
  }

  template <class Total>
  static DEVICE void multiply(Total (&sums)[4], u32 slot, u32 input, int step) {
#pragma unroll
    for (int pair = 0; pair < 4; pair += 2) {
      u32 tokens[4], weights[4];
      load_matrices(tokens, input + step * 128 + pair * 32);
#pragma unroll
      for (int i = 0; i < 2; i++) {
        load_matrices(weights, slot + lane() % 16 * 128 + ((2 * (pair + i) + lane() / 16) ^ lane() % 8) * 16);
        if constexpr (is_same<T, i8>) mma_int8(sums, weights, tokens[2 * i], tokens[2 * i + 1]);
        else mma_16bit<T>(sums, weights, tokens[2 * i], tokens[2 * i + 1]);
      }
    }
  }

 private:
  int row_bytes, rows;
  const u8* first;

  static DEVICE int lane() { return threadIdx.x % 32; }
};
