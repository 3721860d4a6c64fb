// Rounds queries, keys and values for attend.cu. A block holds a tile of one head in its registers.
//
// It computes that tile from a formula, so the norm, the rotary embedding and the joining of text and image that come
// before attention take no pass of their own. generated.cuh has the three formulas.
//
// Macros: HEAD_WIDTH, and those of formula.cuh.
#include "formula.cuh"
#include "generated.cuh"
#include "rounded.cuh"

// Each thread holds VECTOR channels of ROWS tokens. Neighbouring lanes hold a token, as the rotation needs.
constexpr int TOKEN_GROUPS = BLOCK_THREADS / ROW_THREADS;
constexpr int ROWS = TILE / TOKEN_GROUPS;
constexpr float MIN_SPREAD_SHARE = 0.125f;

// A stretch of a tensor's tokens. Those of keys and values begin where a tile does.
struct Source {
  Inputs inputs;
  int heads, tokens;
  int first_token, all_tokens;
};

struct Params {
  Source queries, keys, values;
  Rounded rounded;
  int batch;
  float query_factor;  // makes a score an exponent of 2
};

using Share = float[ROWS][VECTOR];

DEVICE int own_token() { return threadIdx.x / ROW_THREADS * ROWS; }
DEVICE int own_channel() { return threadIdx.x % ROW_THREADS * VECTOR; }

template <auto COMPUTE, class Token>
DEVICE void compute_share(Share& share, const Source& source, int head, Token token_at) {
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    RowShare computed;
    const Row place{head / source.heads, token_at(own_token() + row), true, head % source.heads};
    COMPUTE(source.inputs, {}, place, nullptr, computed);
#pragma unroll
    for (int i = 0; i < VECTOR; i++) share[row][i] = computed.values[0][i];
  }
}

// The last token fills up the last tile.
template <auto COMPUTE>
DEVICE void compute_tile(Share& share, const Source& source, int head, int tile) {
  compute_share<COMPUTE>(share, source, head, [&](int token) { return min(tile * TILE + token, source.tokens - 1); });
}

// ---- Centers

template <auto COMPUTE>
DEVICE void compute_sample(Share& share, const Source& source) {
  compute_share<COMPUTE>(share, source, blockIdx.x, [&](int token) { return int(i64(token) * source.tokens / TILE); });
}

// Gives thread t the mean of channel t % HEAD_WIDTH over the tile.
DEVICE float channel_mean(const Share& share, float (&sums)[TOKEN_GROUPS][HEAD_WIDTH]) {
#pragma unroll
  for (int i = 0; i < VECTOR; i++) {
    float sum = 0;
#pragma unroll
    for (int row = 0; row < ROWS; row++) sum += share[row][i];
    sums[own_token() / ROWS][own_channel() + i] = sum;
  }
  __syncthreads();
  float total = 0;
#pragma unroll
  for (int group = 0; group < TOKEN_GROUPS; group++) total += sums[group][threadIdx.x % HEAD_WIDTH];
  __syncthreads();
  return total / TILE;
}

// The grid is [heads of keys, 2], for the keys and for the values.
extern "C" __global__ __launch_bounds__(BLOCK_THREADS) void find_centers(const __grid_constant__ Params params) {
  __shared__ float sums[TOKEN_GROUPS][HEAD_WIDTH], means[HEAD_WIDTH], scratch[BLOCK_THREADS / 32];
  allow_next_kernel();
  wait_for_previous_kernel();

  for (int block = threadIdx.x; block < MAX_BLOCKS; block += BLOCK_THREADS) params.rounded.handed_on[block] = 0;
  Centers& centers = params.rounded.centers[blockIdx.x];
  const bool is_of_keys = blockIdx.y == 0, writes = threadIdx.x < HEAD_WIDTH;
  Share share;
  if (is_of_keys) compute_sample<compute_keys>(share, params.keys);
  else compute_sample<compute_values>(share, params.values);
  const float mean = channel_mean(share, sums);
  if (writes) (is_of_keys ? centers.key_mean : centers.value_mean)[threadIdx.x] = means[threadIdx.x] = mean;
  if (is_of_keys) return;

  __syncthreads();
#pragma unroll
  for (int row = 0; row < ROWS; row++)
#pragma unroll
    for (int i = 0; i < VECTOR; i++) share[row][i] = fabsf(share[row][i] - means[own_channel() + i]);
  float spread = channel_mean(share, sums);
  spread = fmaxf(spread, reduce<HEAD_WIDTH, BLOCK_THREADS>(spread, scratch, Sum{}) * (MIN_SPREAD_SHARE / HEAD_WIDTH));
  if (writes) centers.value_spread[threadIdx.x] = spread > MIN_PEAK ? spread : 1.0f;
}

// ---- Codes

DEVICE float tile_peak(const Share& share, float* scratch) {
  float peak = MIN_PEAK;
#pragma unroll
  for (int row = 0; row < ROWS; row++)
#pragma unroll
    for (int i = 0; i < VECTOR; i++) peak = max_keeping_nan(peak, fabsf(share[row][i]));
  return reduce<BLOCK_THREADS, BLOCK_THREADS>(peak, scratch, Largest{});
}

DEVICE void round_queries(const Params& params, int head, int tile) {
  const Source& source = params.queries;
  Share share;
  compute_tile<compute_queries>(share, source, head, tile);
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    const int token = tile * TILE + own_token() + row;
    const i64 place = i64(head) * source.all_tokens + source.first_token + token;
    const bool present = token < source.tokens;
    float values[1][VECTOR];
#pragma unroll
    for (int i = 0; i < VECTOR; i++) values[0][i] = share[row][i] * params.query_factor;
    const float scale = round_row<ROW_THREADS, BLOCK_THREADS, true, false, true>(
        {nullptr, HEAD_WIDTH, HEAD_WIDTH}, values, nullptr, [](int) { return own_channel(); },
        [&](int channel, uint2 codes) {
          if (present) *reinterpret_cast<uint2*>(params.rounded.queries + place * HEAD_WIDTH + channel) = codes;
        });
    if (present && own_channel() == 0) params.rounded.query_scales[place] = scale;
  }
}

// `place` numbers the tile among those of all heads.
DEVICE void round_keys(const Params& params, int head, int tile, i64 place, float* scratch) {
  Share share;
  compute_tile<compute_keys>(share, params.keys, head, tile);
  const auto mean = load_vector<true>(params.rounded.centers[head].key_mean + own_channel(), VECTOR);
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
#pragma unroll
    for (int i = 0; i < VECTOR; i++) share[row][i] -= mean.values[i];
    rotate_block(share[row]);
  }
  const float peak = tile_peak(share, scratch), multiplier = 127.0f / peak;
  i8* codes = params.rounded.keys + place * TILE * HEAD_WIDTH + own_channel();
#pragma unroll
  for (int row = 0; row < ROWS; row++)
    *reinterpret_cast<uint2*>(codes + key_row(own_token() + row) * HEAD_WIDTH) = encode(share[row], multiplier);
  if (threadIdx.x == 0) params.rounded.tile_scales[place].key = peak / 127.0f;
}

// The codes are transposed through shared memory, in words of four tokens.
DEVICE void round_values(const Params& params, int head, int tile, i64 place, float* scratch) {
  constexpr int WORDS = TILE / 4;
  __shared__ __align__(8) u32 staged[HEAD_WIDTH][WORDS];
  // The lanes of a token would otherwise all write to one bank.
  auto word_at = [&](int channel, int word) { return &staged[channel][word ^ channel / VECTOR * 2]; };

  Share share;
  compute_tile<compute_values>(share, params.values, head, tile);
  const Centers& centers = params.rounded.centers[head];
  const auto mean = load_vector<true>(centers.value_mean + own_channel(), VECTOR);
  const auto spread = load_vector<true>(centers.value_spread + own_channel(), VECTOR);
#pragma unroll
  for (int i = 0; i < VECTOR; i++) {
    const float factor = __fdividef(1.0f, spread.values[i]);
#pragma unroll
    for (int row = 0; row < ROWS; row++) share[row][i] = (share[row][i] - mean.values[i]) * factor;
  }
  const float peak = tile_peak(share, scratch), multiplier = 127.0f / peak;
#pragma unroll
  for (int row = 0; row < ROWS; row += 4)
#pragma unroll
    for (int i = 0; i < VECTOR; i += 2) {
      float two_channels[VECTOR];
#pragma unroll
      for (int j = 0; j < VECTOR; j++) two_channels[j] = share[row + j % 4][i + j / 4];
      const uint2 codes = encode(two_channels, multiplier);
      *word_at(own_channel() + i, (own_token() + row) / 4) = codes.x ^ VALUE_OFFSET * 0x01010101u;
      *word_at(own_channel() + i + 1, (own_token() + row) / 4) = codes.y ^ VALUE_OFFSET * 0x01010101u;
    }
  __syncthreads();
  auto* pairs = reinterpret_cast<uint2*>(params.rounded.values + place * TILE * HEAD_WIDTH);
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    const int pair = row * BLOCK_THREADS + threadIdx.x;
    pairs[pair] = *reinterpret_cast<uint2*>(word_at(2 * pair / WORDS, 2 * pair % WORDS));
  }
  if (threadIdx.x == 0) params.rounded.tile_scales[place].value = peak / 127.0f;
}

// The grid is [heads, tiles, 3], of the largest of the three sources. The heads of a tile run together, and so find its
// rotary angles in L2.
extern "C" __global__ __launch_bounds__(BLOCK_THREADS,
                                        1024 / BLOCK_THREADS) void round_tiles(const __grid_constant__ Params params) {
  __shared__ float scratch[BLOCK_THREADS / 32];
  allow_next_kernel();
  wait_for_previous_kernel();

  const Source& source = blockIdx.z == 0 ? params.queries : blockIdx.z == 1 ? params.keys : params.values;
  const int head = blockIdx.x, tile = blockIdx.y;
  if (head >= params.batch * source.heads || tile * TILE >= source.tokens) return;
  const i64 place = i64(head) * ceil_div(source.all_tokens, TILE) + source.first_token / TILE + tile;
  if (blockIdx.z == 0) round_queries(params, head, tile);
  else if (blockIdx.z == 1) round_keys(params, head, tile, place, scratch);
  else round_values(params, head, tile, place, scratch);
}
