// Rounds queries, keys and values for attend.cu. A block holds a tile of one head in its registers.
//
// Macros: ELEMENT, HEAD_WIDTH.
#include "int8_codes.cuh"
#include "rounded.cuh"

constexpr int THREADS = 2 * HEAD_WIDTH;
constexpr int ROW_THREADS = HEAD_WIDTH / VECTOR;
// Each thread holds VECTOR channels of VECTOR tokens.
constexpr int TOKEN_GROUPS = TILE / VECTOR;
constexpr float MIN_SPREAD_SHARE = 0.125f;

struct Source {
  const ELEMENT* data;
  i64 sample_stride, head_stride, token_stride;
  int heads, tokens;
};

struct Params {
  Source queries, keys, values;
  Rounded rounded;
  int batch;
  float query_factor;  // makes a score an exponent of 2
};

using Share = float[VECTOR][VECTOR];

// Where a thread's share of a tile begins.
struct Corner {
  int token, channel;
};

// Neighbouring lanes hold a row, as the rotation needs.
DEVICE Corner along_rows() {
  return {int(threadIdx.x) / ROW_THREADS * VECTOR, int(threadIdx.x) % ROW_THREADS * VECTOR};
}

// A warp holds 64 tokens of 32 channels, so that it reads 64 bytes of a token and writes 64 of a channel.
DEVICE Corner along_columns() {
  const int thread = threadIdx.x;
  return {(thread / HEAD_WIDTH * 8 + thread % 8) * VECTOR, thread % HEAD_WIDTH / 8 * VECTOR};
}

template <class Token>
DEVICE void load_share(Share& share, const Source& source, int head, Corner corner, Token token_at) {
  const ELEMENT* first =
      source.data + head / source.heads * source.sample_stride + head % source.heads * source.head_stride;
#pragma unroll
  for (int row = 0; row < VECTOR; row++) {
    const ELEMENT* address = first + token_at(corner.token + row) * source.token_stride + corner.channel;
    const Vector<float> loaded = widened(load_vector<true>(address, VECTOR));
#pragma unroll
    for (int i = 0; i < VECTOR; i++) share[row][i] = loaded.values[i];
  }
}

// The last token fills up the last tile.
DEVICE void load_tile(Share& share, const Source& source, int head, int tile, Corner corner) {
  load_share(share, source, head, corner, [&](int token) { return min(tile * TILE + token, source.tokens - 1); });
}

// ---- Centers

// Gives thread c, and thread HEAD_WIDTH + c, the mean of channel c over the tile.
DEVICE float channel_mean(const Share& share, Corner corner, float (&sums)[TOKEN_GROUPS][HEAD_WIDTH]) {
#pragma unroll
  for (int i = 0; i < VECTOR; i++) {
    float sum = 0;
#pragma unroll
    for (int row = 0; row < VECTOR; row++) sum += share[row][i];
    sums[corner.token / VECTOR][corner.channel + i] = sum;
  }
  __syncthreads();
  float total = 0;
#pragma unroll
  for (int group = 0; group < TOKEN_GROUPS; group++) total += sums[group][threadIdx.x % HEAD_WIDTH];
  __syncthreads();
  return total / TILE;
}

extern "C" __global__ __launch_bounds__(THREADS) void find_centers(const __grid_constant__ Params params) {
  __shared__ float sums[TOKEN_GROUPS][HEAD_WIDTH], means[HEAD_WIDTH], scratch[THREADS / 32];
  allow_next_kernel();
  wait_for_previous_kernel();

  const Corner corner = along_rows();
  auto sampled = [&](int token) { return int(i64(token) * params.keys.tokens / TILE); };
  Share keys, values;
  load_share(keys, params.keys, blockIdx.x, corner, sampled);
  load_share(values, params.values, blockIdx.x, corner, sampled);
  const float key_mean = channel_mean(keys, corner, sums), value_mean = channel_mean(values, corner, sums);

  if (threadIdx.x < HEAD_WIDTH) means[threadIdx.x] = value_mean;
  __syncthreads();
#pragma unroll
  for (int row = 0; row < VECTOR; row++)
#pragma unroll
    for (int i = 0; i < VECTOR; i++) values[row][i] = fabsf(values[row][i] - means[corner.channel + i]);
  float spread = channel_mean(values, corner, sums);
  spread = fmaxf(spread, reduce<HEAD_WIDTH, THREADS>(spread, scratch, Sum{}) * (MIN_SPREAD_SHARE / HEAD_WIDTH));

  if (threadIdx.x < HEAD_WIDTH) {
    Centers& centers = params.rounded.centers[blockIdx.x];
    centers.key_mean[threadIdx.x] = key_mean;
    centers.value_mean[threadIdx.x] = value_mean;
    centers.value_spread[threadIdx.x] = spread > MIN_PEAK ? spread : 1.0f;
  }
}

// ---- Codes

DEVICE float tile_peak(const Share& share, float* scratch) {
  float peak = MIN_PEAK;
#pragma unroll
  for (int row = 0; row < VECTOR; row++)
#pragma unroll
    for (int i = 0; i < VECTOR; i++) peak = max_keeping_nan(peak, fabsf(share[row][i]));
  return reduce<THREADS, THREADS>(peak, scratch, Largest{});
}

DEVICE void round_queries(const Params& params, int head, int tile) {
  const Corner corner = along_rows();
  Share share;
  load_tile(share, params.queries, head, tile, corner);
#pragma unroll
  for (int row = 0; row < VECTOR; row++) {
    const int token = tile * TILE + corner.token + row;
    const i64 place = i64(head) * params.queries.tokens + token;
    const bool present = token < params.queries.tokens;
    float values[1][VECTOR];
#pragma unroll
    for (int i = 0; i < VECTOR; i++) values[0][i] = share[row][i] * params.query_factor;
    const float scale = round_row<ROW_THREADS, THREADS, true, false, true>(
        {nullptr, HEAD_WIDTH, HEAD_WIDTH}, values, nullptr, [&](int) { return corner.channel; },
        [&](int channel, uint2 codes) {
          if (present) *reinterpret_cast<uint2*>(params.rounded.queries + place * HEAD_WIDTH + channel) = codes;
        });
    if (present && corner.channel == 0) params.rounded.query_scales[place] = scale;
  }
}

// `place` numbers the tile among those of all heads.
DEVICE void round_keys(const Params& params, int head, int tile, i64 place, float* scratch) {
  const Corner corner = along_rows();
  Share share;
  load_tile(share, params.keys, head, tile, corner);
  const auto mean = load_vector<true>(params.rounded.centers[head].key_mean + corner.channel, VECTOR);
#pragma unroll
  for (int row = 0; row < VECTOR; row++) {
#pragma unroll
    for (int i = 0; i < VECTOR; i++) share[row][i] -= mean.values[i];
    rotate_block(share[row]);
  }
  const float peak = tile_peak(share, scratch), multiplier = 127.0f / peak;
  i8* codes = params.rounded.keys + place * TILE * HEAD_WIDTH + corner.channel;
#pragma unroll
  for (int row = 0; row < VECTOR; row++)
    *reinterpret_cast<uint2*>(codes + key_row(corner.token + row) * HEAD_WIDTH) = encode(share[row], multiplier);
  if (threadIdx.x == 0) params.rounded.tile_scales[place].key = peak / 127.0f;
}

DEVICE void round_values(const Params& params, int head, int tile, i64 place, float* scratch) {
  const Corner corner = along_columns();
  Share share, transposed;
  load_tile(share, params.values, head, tile, corner);
  const Centers& centers = params.rounded.centers[head];
  const auto mean = load_vector<true>(centers.value_mean + corner.channel, VECTOR);
  const auto spread = load_vector<true>(centers.value_spread + corner.channel, VECTOR);
#pragma unroll
  for (int i = 0; i < VECTOR; i++) {
    const float factor = 1.0f / spread.values[i];
#pragma unroll
    for (int row = 0; row < VECTOR; row++) transposed[i][row] = (share[row][i] - mean.values[i]) * factor;
  }
  const float peak = tile_peak(transposed, scratch), multiplier = 127.0f / peak;
  i8* codes = params.rounded.values + place * TILE * HEAD_WIDTH + corner.token;
#pragma unroll
  for (int i = 0; i < VECTOR; i++)
    *reinterpret_cast<uint2*>(codes + (corner.channel + i) * TILE) = encode(transposed[i], multiplier);
  if (threadIdx.x == 0) params.rounded.tile_scales[place].value = peak / 127.0f;
}

// The grid is [heads, tiles, 3], of the largest of the three tensors.
extern "C" __global__ __launch_bounds__(THREADS,
                                        512 / THREADS) void round_tiles(const __grid_constant__ Params params) {
  __shared__ float scratch[THREADS / 32];
  allow_next_kernel();
  wait_for_previous_kernel();

  const Source& source = blockIdx.z == 0 ? params.queries : params.keys;
  const int head = blockIdx.x, tile = blockIdx.y, tiles = ceil_div(source.tokens, TILE);
  if (head >= params.batch * source.heads || tile >= tiles) return;
  if (blockIdx.z == 0) round_queries(params, head, tile);
  else if (blockIdx.z == 1) round_keys(params, head, tile, i64(head) * tiles + tile, scratch);
  else round_values(params, head, tile, i64(head) * tiles + tile, scratch);
}
