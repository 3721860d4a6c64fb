// Scales a team's INT32 sums and writes them out.
//
// A team is four warps with sums for BLOCKS blocks of 64 weight rows by TEAM_TOKENS tokens. In each block,
// lane 4g + t of warp w holds sums[4j + 2h + e] for row 16w + 8h + g and token 8j + 2t + e. That is how wgmma
// leaves them, and the mma.sync kernel keeps to it.
//
// Macros: BLOCKS, TEAM_TOKENS, LAYOUT; ADDEND to add a tensor to the result, after multiplying that by a GAIN for each
// sequence if there is one; SHIFT to add a row for each image instead; RELU to apply that last; GATE if the second half
// of the blocks holds the gates for the first; STREAM_OUTPUT to have L2 drop the output before the operands.
#pragma once
#include "problem.cuh"
#include "sm80.cuh"
#if __CUDA_ARCH__ == 900
#include "sm90.cuh"
#endif

enum Layout {
  VECTOR_ROWS,  // [tokens, channels] of a 16-bit type, where 8 divides the channels
  ANY_ROWS,     // [tokens, channels]
  PAIR_PLANES,  // [images, channels, pixels] of a 16-bit type, with an even number of pixels
  ANY_PLANES,   // [images, channels, pixels]
};

constexpr int TEAM_THREADS = 128;
constexpr int OUTPUT_BLOCKS = GATED ? BLOCKS / 2 : BLOCKS;
constexpr int TEAM_CHANNELS = 64 * OUTPUT_BLOCKS;
constexpr int CHUNK_TOKENS = 16;
static_assert((LAYOUT == VECTOR_ROWS || !(ADDEND || SHIFT)) && (ADDEND ? !SHIFT : !GAIN));

using Sums = int[BLOCKS][TEAM_TOKENS / 2];

struct alignas(16) EpilogueStorage {
  // Two chunks, so that one barrier for each suffices. The 16 spare bytes put the rows in different banks.
  u16 chunks[2][CHUNK_TOKENS][TEAM_CHANNELS + 8];
  float2 channel_terms[64 * BLOCKS];  // scale and bias
  float token_scales[TEAM_TOKENS];
};

class Epilogue {
 public:
  // Starts to fetch the scales, so that their latency passes during the main loop.
  DEVICE Epilogue(const Problem& problem, Corner team)
      : problem(problem), output(problem.outputs[team.layer]), first_channel(team.channel), first_token(team.token) {
#pragma unroll
    for (int i = 0; i < ROWS_EACH; i++) {
      const int row = i * TEAM_THREADS + thread();
      const int channel = min(first_channel + row % TEAM_CHANNELS, output.channels - 1);
      const Output& source = GATED ? problem.outputs[row >= TEAM_CHANNELS] : output;
      scales[i] = source.scale[channel];
      biases[i] = source.bias ? source.bias[channel] : Bias{};
    }
    if constexpr (SOURCE != OWN_CODES) {
#pragma unroll
      for (int i = 0; i < TOKENS_EACH; i++) {
        const int token = min(first_token + i * TEAM_THREADS + thread(), problem.tokens - 1);
        token_scales[i] = problem.token_scales[SOURCE == IMAGE_CODES ? token / problem.pixels : token];
      }
    }
    if constexpr (ADDEND) prefetch_addends();
  }

  // `barrier` is the team's own. `own_scales` are the token scales of a kernel that quantized for itself.
  DEVICE void write(const Sums& sums, EpilogueStorage& storage, const float* own_scales, int barrier) const {
    share_scales(storage, barrier);
    Terms terms;
#pragma unroll
    for (int block = 0; block < BLOCKS; block++)
#pragma unroll
      for (int h = 0; h < 2; h++) terms[block][h] = storage.channel_terms[row_of(block, h)];
    const float* scales_of_tokens = SOURCE == OWN_CODES ? own_scales : storage.token_scales;
    if constexpr (LAYOUT == VECTOR_ROWS) {
      write_vectors(sums, terms, scales_of_tokens, storage, barrier);
    } else {
      write_elements(sums, terms, scales_of_tokens);
      // The next tile's scales must not replace these while a slower warp reads them.
      sync_named(barrier, TEAM_THREADS);
    }
  }

 private:
  static constexpr int ROWS_EACH = ceil_div(64 * BLOCKS, TEAM_THREADS);
  static constexpr int TOKENS_EACH = ceil_div(TEAM_TOKENS, TEAM_THREADS);
  using Terms = float2[BLOCKS][2];

  const Problem& problem;
  const Output& output;
  const int first_channel, first_token;
  float scales[ROWS_EACH];
  Bias biases[ROWS_EACH];
  float token_scales[TOKENS_EACH];

  static DEVICE int thread() { return threadIdx.x % TEAM_THREADS; }
  static DEVICE int lane() { return threadIdx.x % 32; }
  static DEVICE int row_of(int block, int h) { return 64 * block + 16 * (thread() / 32) + 8 * h + lane() / 4; }

  // Registers hold only a few chunks of the addend, and each would otherwise wait for memory in its turn.
  DEVICE void prefetch_addends() const {
    constexpr int LINES = OUTPUT_BLOCKS * TEAM_TOKENS;
#pragma unroll
    for (int i = 0; i < ceil_div(LINES, TEAM_THREADS); i++) {
      const int line = i * TEAM_THREADS + thread();
      const int token = first_token + line / OUTPUT_BLOCKS, channel = first_channel + line % OUTPUT_BLOCKS * 64;
      if (line < LINES && token < problem.tokens && channel < output.channels)
        prefetch_to_l2(output.addend + i64(token) * output.channels + channel);
    }
  }

  DEVICE void share_scales(EpilogueStorage& storage, int barrier) const {
#pragma unroll
    for (int i = 0; i < ROWS_EACH; i++)
      if (const int row = i * TEAM_THREADS + thread(); row < 64 * BLOCKS)
        storage.channel_terms[row] = make_float2(scales[i], to_float(biases[i]));
    if constexpr (SOURCE != OWN_CODES) {
#pragma unroll
      for (int i = 0; i < TOKENS_EACH; i++)
        if (const int token = i * TEAM_THREADS + thread(); token < TEAM_TOKENS)
          storage.token_scales[token] = token_scales[i];
    }
    sync_named(barrier, TEAM_THREADS);
  }

  // The outputs of row_of(block, h) for this lane's two tokens of group j.
  static DEVICE float2 output_pair(const Sums& sums, const Terms& terms, const float* token_scales, int block, int h,
                                   int j) {
    const float2 token_scale = reinterpret_cast<const float2*>(token_scales)[4 * j + lane() % 4];
    auto dequantize = [&](int source) {
      const float2 term = terms[source][h];
      return make_float2(fmaf(float(sums[source][4 * j + 2 * h]) * token_scale.x, term.x, term.y),
                         fmaf(float(sums[source][4 * j + 2 * h + 1]) * token_scale.y, term.x, term.y));
    };
    const float2 value = dequantize(block);
    if constexpr (RELU && LAYOUT != VECTOR_ROWS)
      return make_float2(max_keeping_nan(value.x, 0), max_keeping_nan(value.y, 0));
    if constexpr (!GATED) return value;
    const float2 gate = dequantize(block + OUTPUT_BLOCKS);
    return make_float2(value.x * activate<GATE>(gate.x), value.y * activate<GATE>(gate.y));
  }

  // Turns [16 channels, 16 tokens] of one warp into rows of tokens. pairs[2j + h] is output_pair(h, j).
  static DEVICE void transpose_into(u16 (&chunk)[CHUNK_TOKENS][TEAM_CHANNELS + 8], int block, const u32 (&pairs)[4]) {
    const int column = 64 * block + 16 * (thread() / 32);
#if __CUDA_ARCH__ == 900
    store_matrices_transposed(shared_address(&chunk[lane() / 16 * 8 + lane() % 8][column + (lane() & 8)]), pairs);
#else
#pragma unroll
    for (int i = 0; i < 4; i++)
      *reinterpret_cast<u32*>(&chunk[i / 2 * 8 + lane() / 4][column + i % 2 * 8 + lane() % 4 * 2]) =
          transposed(pairs[i]);
#endif
  }

  // Goes through shared memory, 16 tokens at a time, so that each warp writes whole lines of the output.
  DEVICE void write_vectors(const Sums& sums, const Terms& terms, const float* token_scales, EpilogueStorage& storage,
                            int barrier) const {
    constexpr int THREADS_ACROSS = TEAM_CHANNELS / VECTOR;
    constexpr int TOKENS_AT_ONCE = TEAM_THREADS / THREADS_ACROSS;
    constexpr int STORES = CHUNK_TOKENS / TOKENS_AT_ONCE;
    const int column = thread() % THREADS_ACROSS * VECTOR, row = thread() / THREADS_ACROSS;
    const int channel = first_channel + column;
    // This thread writes the tokens first_token + row + n, for each multiple n of TOKENS_AT_ONCE below `limit`.
    const int limit = channel < output.channels ? min(TEAM_TOKENS, problem.tokens - first_token) - row : 0;
    const i64 start = i64(first_token + row) * output.channels + channel;

    constexpr int CHUNKS = ceil_div(TEAM_TOKENS, CHUNK_TOKENS);
    uint4 addends[CHUNKS][STORES];
    auto fetch_addends = [&](int chunk) {
#pragma unroll
      for (int i = 0; i < STORES; i++)
        if (const int n = chunk * CHUNK_TOKENS + i * TOKENS_AT_ONCE; ADDEND && chunk < CHUNKS)
          addends[chunk][i] =
              n < limit ? *reinterpret_cast<const uint4*>(output.addend + start + i64(n) * output.channels) : uint4{};
    };

    SharedRow shared;
    fetch_addends(0);
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
#pragma unroll
      for (int block = 0; block < OUTPUT_BLOCKS; block++) {
        u32 pairs[4] = {};
#pragma unroll
        for (int i = 0; i < 4; i++)
          if (const int j = 2 * chunk + i / 2; j < TEAM_TOKENS / 8) {
            const float2 pair = output_pair(sums, terms, token_scales, block, i % 2, j);
            pairs[i] = pack_pair<Element>(pair.x, pair.y);
          }
        transpose_into(storage.chunks[chunk % 2], block, pairs);
      }
      // The sums that have just been converted leave registers for two more chunks.
      fetch_addends(2 * chunk + 1);
      fetch_addends(2 * chunk + 2);
      sync_named(barrier, TEAM_THREADS);
#pragma unroll
      for (int i = 0; i < STORES; i++) {
        const int n = chunk * CHUNK_TOKENS + i * TOKENS_AT_ONCE;
        uint4 vector = *reinterpret_cast<const uint4*>(&storage.chunks[chunk % 2][row + i * TOKENS_AT_ONCE][column]);
        if ((GAIN || SHIFT) && n < limit) shared.advance_to(output, first_token + row + n, channel);
        if constexpr (ADDEND) vector = multiply_add(vector, GAIN ? shared.values : ones(), addends[chunk][i]);
        if constexpr (SHIFT) vector = multiply_add(vector, ones(), shared.values);
        if constexpr (RELU) vector = {relu(vector.x), relu(vector.y), relu(vector.z), relu(vector.w)};
        uint4* const target = reinterpret_cast<uint4*>(output.data + start + i64(n) * output.channels);
        if (n >= limit) continue;
        if constexpr (STREAM_OUTPUT) __stcs(target, vector);
        else *target = vector;
      }
    }
  }

  // A thread's eight gains or shifts, which hold for the tokens before `end`.
  struct SharedRow {
    uint4 values = {};
    int end = 0;

    DEVICE void advance_to(const Output& output, int token, int channel) {
      if (token < end) return;
      const int sequence = u32(token) / u32(output.shared_span);
      values = *reinterpret_cast<const uint4*>(output.shared + sequence * output.shared_stride + channel);
      end = (sequence + 1) * output.shared_span;
    }
  };

  // A multiplication by these costs nothing, since Ampere has no BF16 addition anyway.
  static DEVICE uint4 ones() {
    constexpr u32 PAIR = is_same<Element, Half> ? 0x3c003c00 : 0x3f803f80;
    return {PAIR, PAIR, PAIR, PAIR};
  }

  static DEVICE uint4 multiply_add(uint4 a, uint4 b, uint4 c) {
    auto pair = [](u32 x, u32 y, u32 z) {
      u32 sum;
      if constexpr (is_same<Element, Half>) asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(x), "r"(y), "r"(z));
      else asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(x), "r"(y), "r"(z));
      return sum;
    };
    return make_uint4(pair(a.x, b.x, c.x), pair(a.y, b.y, c.y), pair(a.z, b.z, c.z), pair(a.w, b.w, c.w));
  }

  static DEVICE u32 relu(u32 pair) {
    if constexpr (is_same<Element, Half>) asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0));
    else asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(0));
    return pair;
  }

  // Straight from the registers. Lanes with neighbouring rows or tokens still fill whole sectors between them.
  DEVICE void write_elements(const Sums& sums, const Terms& terms, const float* token_scales) const {
    constexpr bool PIXEL_PAIRS = LAYOUT == PAIR_PLANES;
    const i64 channel_stride = LAYOUT != ANY_ROWS ? problem.pixels : 1;
    auto address_of = [&](int token) {
      if constexpr (LAYOUT == ANY_ROWS) return output.data + i64(token) * output.channels;
      return output.data + i64(token / problem.pixels) * output.channels * problem.pixels + token % problem.pixels;
    };
#pragma unroll
    for (int j = 0; j < TEAM_TOKENS / 8; j++) {
      const int token = first_token + 8 * j + 2 * (lane() % 4);
      Element* const first = address_of(token);
      Element* const second = PIXEL_PAIRS ? first : address_of(token + 1);
#pragma unroll
      for (int i = 0; i < 2 * OUTPUT_BLOCKS; i++) {
        const int channel = first_channel + row_of(i / 2, i % 2);
        const float2 pair = output_pair(sums, terms, token_scales, i / 2, i % 2, j);
        const i64 offset = channel * channel_stride;
        const bool inside = channel < output.channels && token < problem.tokens;
        if constexpr (PIXEL_PAIRS) {
          if (inside) *reinterpret_cast<u32*>(first + offset) = pack_pair<Element>(pair.x, pair.y);
        } else {
          if (inside) first[offset] = from_float<Element>(pair.x);
          if (inside && token + 1 < problem.tokens) second[offset] = from_float<Element>(pair.y);
        }
      }
    }
  }
};
