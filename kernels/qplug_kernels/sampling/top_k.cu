// Draws a token from each row of scores after top-k, top-p and min-p, as transformers' filters and
// torch.multinomial would with the same noise.
//
// `group_maxima` reads the row once. Token t is in group t % GROUPS, since likely tokens tend to be neighbours.
// `draw` has one block for each row. No score below the k-th largest maximum is among the k largest, so it lists the
// others, of which there are little more than k, and finds the filters' edges in that list. Top-k keeps all that
// tie with the k-th, so the list has room for the whole row. Sums are of integers, and no order changes them.
//
// Macros: GROUPS, which is also the threads of `draw`; BLOCK_GROUPS and MAXIMA_THREADS; TOKEN_BITS.
#include "types.cuh"

struct Params {
  const float* scores;  // [rows, stride]
  const float* noise;   // [rows, vocabulary], exponential
  u32* maxima;          // [rows, GROUPS], as keys
  u64* list;            // [rows, vocabulary]
  i64* chosen;          // [rows]
  float* best;          // [rows]: the chosen token's weight over its noise, or zero if the scores are void
  int vocabulary, stride, top_k;
  float top_p, min_p;  // 1 and 0 keep everything
};

constexpr u32 SIGN = 0x80000000;
constexpr u64 TOKEN_MASK = (u64(1) << TOKEN_BITS) - 1;
// Each of the 32 warps tries one value of a digit.
constexpr int DIGIT_BITS = 5;
// The exponential of anything below minus this is zero in FP32.
constexpr float MAX_DISTANCE = 105;
// The weights of a whole row, each up to this, fit into 63 bits.
constexpr float MASS_UNIT = float(u64(1) << (63 - TOKEN_BITS));
static_assert(GROUPS == 32 << DIGIT_BITS && (32 + TOKEN_BITS) % DIGIT_BITS == 0);

// Keys are in the order of the scores, with NaN above all, and both zeros alike.
DEVICE u32 key_of(float score) {
  if (score != score) return ~0u;
  const u32 bits = score == 0 ? 0 : __float_as_uint(score);
  return bits & SIGN ? ~bits : bits | SIGN;
}

DEVICE float score_of(u32 key) { return __uint_as_float(key & SIGN ? key ^ SIGN : ~key); }

// An entry of the list is a key and then a token, so of two that tie the later is the larger, as top-p has it.
DEVICE float weight_of(u64 entry, float top) { return expf(score_of(u32(entry >> TOKEN_BITS)) - top); }

// Adds up `amount(entry)` over the entries from `edge` up. Each warp does so alone.
template <class Amount>
DEVICE u64 sum_from(const u64* list, int length, u64 edge, Amount amount) {
  u64 sum = 0;
  for (int i = threadIdx.x % 32; i < length; i += 32)
    if (const u64 entry = list[i]; entry >= edge) sum += amount(entry);
#pragma unroll
  for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
  return sum;
}

// The highest edge that is enough, or zero if none is. Every edge below one that is enough must be enough too.
template <class IsEnough>
DEVICE u64 highest_edge(IsEnough is_enough) {
  const u64 digit = threadIdx.x / 32;
  u64 edge = 0;
#pragma unroll 1
  for (int shift = 32 + TOKEN_BITS - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
    const bool passes = is_enough(edge | digit << shift);
    edge |= u64(__syncthreads_count(passes && digit > 0 && threadIdx.x % 32 == 0)) << shift;
  }
  return edge;
}

// The grid is [rows, GROUPS / BLOCK_GROUPS].
extern "C" __global__ __launch_bounds__(MAXIMA_THREADS) void group_maxima(const __grid_constant__ Params params) {
  __shared__ u32 maxima[BLOCK_GROUPS];
  if (threadIdx.x < BLOCK_GROUPS) maxima[threadIdx.x] = 0;
  __syncthreads();
  const float* scores = params.scores + i64(blockIdx.x) * params.stride;
  const int group = blockIdx.y * BLOCK_GROUPS + threadIdx.x % BLOCK_GROUPS;
  constexpr int STEP = MAXIMA_THREADS / BLOCK_GROUPS * GROUPS;
  u32 largest = 0;
#pragma unroll 4
  for (int token = threadIdx.x / BLOCK_GROUPS * GROUPS + group; token < params.vocabulary; token += STEP)
    largest = max(largest, key_of(scores[token]));
  atomicMax(&maxima[threadIdx.x % BLOCK_GROUPS], largest);
  __syncthreads();
  if (threadIdx.x < BLOCK_GROUPS) params.maxima[i64(blockIdx.x) * GROUPS + group] = maxima[threadIdx.x];
}

// The grid is [rows].
extern "C" __global__ __launch_bounds__(GROUPS) void draw(const __grid_constant__ Params params) {
  __shared__ u32 top_key;
  __shared__ int groups[GROUPS], group_count, list_length;
  __shared__ u64 winner;
  const i64 row = blockIdx.x;
  const float* scores = params.scores + row * params.stride;
  u64* list = params.list + row * params.vocabulary;
  if (threadIdx.x == 0) top_key = 0, group_count = 0, list_length = 0, winner = 0;

  const u32 maximum = params.maxima[row * GROUPS + threadIdx.x];
  u32 least = 0;
#pragma unroll 1
  for (u32 bit = SIGN; bit; bit /= 2)
    if (__syncthreads_count(maximum >= (least | bit)) >= params.top_k) least |= bit;
  if (maximum >= least) atomicMax(&top_key, maximum);
  __syncthreads();
  const float top = score_of(top_key);
  // Only a finite number gives zero here.
  if (top - top != 0) {
    if (threadIdx.x == 0) params.chosen[row] = 0, params.best[row] = 0;
    return;
  }

  // Tokens that a processor has ruled out all tie, and would fill the list for nothing.
  least = max(least, key_of(top - MAX_DISTANCE));
  if (maximum >= least) groups[atomicAdd(&group_count, 1)] = threadIdx.x;
  __syncthreads();
  const int count = group_count, places = count * ceil_div(params.vocabulary, GROUPS);
  for (int place = threadIdx.x; place < places; place += GROUPS) {
    const int token = place / count * GROUPS + groups[place % count];
    const u32 key = token < params.vocabulary ? key_of(scores[token]) : 0;
    if (key >= least) list[atomicAdd(&list_length, 1)] = u64(key) << TOKEN_BITS | token;
  }
  __syncthreads();

  const int length = list_length;
  const auto count_from = [&](u64 edge) { return sum_from(list, length, edge, [](u64) { return 1; }); };
  const auto mass_from = [&](u64 edge) {
    return float(sum_from(list, length, edge, [&](u64 entry) { return u64(weight_of(entry, top) * MASS_UNIT); }));
  };
  u64 edge = highest_edge([&](u64 each) { return count_from(each) >= params.top_k; }) & ~TOKEN_MASK;
  if (params.top_p < 1) {
    // A token stays while those before it hold less than this, and the first always does.
    const float budget = fmaxf(mass_from(edge) * params.top_p, 1);
    edge = highest_edge([&](u64 each) { return mass_from(each) >= budget; });
  }

  for (int i = threadIdx.x; i < length; i += GROUPS) {
    const u64 entry = list[i];
    const u32 token = entry & TOKEN_MASK;
    const float weight = weight_of(entry, top);
    if (entry < edge || weight < params.min_p) continue;
    // Of equal ratios the first token wins.
    atomicMax(&winner, u64(__float_as_uint(weight / params.noise[row * params.vocabulary + token])) << 32 | ~token);
  }
  __syncthreads();
  if (threadIdx.x == 0) params.chosen[row] = ~u32(winner), params.best[row] = __uint_as_float(u32(winner >> 32));
}
