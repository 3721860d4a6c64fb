// Attention over INT8 codes for Hopper. It holds the scores of one tile of keys at a time, in registers.
//
// Blocks are persistent. One producer thread fills a ring with tiles of keys and values by TMA, and each team (a
// warpgroup) takes 64 queries through all of them. A tile's exponentials take as long as its two products, so the
// tensor cores are kept busy by the other teams. That leaves a team nothing to overlap, and its two sets of integer
// sums can share their registers, which is what makes room for a third team.
//
// Macros: ELEMENT, HEAD_WIDTH. generated.cuh has the wgmmas that start and add to the scores and the sums.
#include "sm90.cuh"
#include "generated.cuh"
#include "int8_codes.cuh"
#include "rounded.cuh"

constexpr int TEAMS = 3, STAGES = 4;
constexpr int TEAM_QUERIES = 64;
constexpr int BLOCK_QUERIES = TEAMS * TEAM_QUERIES;
constexpr int CONSUMER_THREADS = TEAMS * WARPGROUP;
constexpr int TILE_BYTES = TILE * HEAD_WIDTH;
// A wgmma sums over this many codes, and moves a descriptor on by 2.
constexpr int DEPTH = 32;
// The sums may stay in units of a peak that later ones exceed by 2 to this power, since FP32 has the range.
constexpr float MAX_EXCESS = 24;
constexpr float LOWEST = -3e38f;
// The bits of a sum of values are those of a denormal float, which needs no conversion and is 2^-149 times as large.
// Its factor makes up for a part of that, and the end of the job for the rest.
constexpr float FACTOR_GAIN = 0x1p64f, RESULT_GAIN = 0x1p85f;

struct Params {
  TensorMap queries, keys, values;
  Rounded rounded;
  ELEMENT* output;    // [batch, queries, heads, HEAD_WIDTH]
  float* unfinished;  // [blocks, floats of `Totals`, CONSUMER_THREADS]
  int batch, heads;
  int sharing;  // query heads for each head of keys
  int query_count, key_count;
};

template <int LENGTH>
struct Barriers {
  u64 full[LENGTH], empty[LENGTH];

  DEVICE void init() {
    for (int stage = 0; stage < LENGTH; stage++) {
      barrier_init(shared_address(full + stage), 1);
      barrier_init(shared_address(empty + stage), CONSUMER_THREADS / 32);
    }
  }
  // For the producer. It gives the barrier at which the copies must count their bytes.
  DEVICE u32 claim(Ring<LENGTH> ring, int bytes) {
    barrier_wait(shared_address(empty + ring.stage), ring.parity ^ 1);
    barrier_expect(shared_address(full + ring.stage), bytes);
    return shared_address(full + ring.stage);
  }
  DEVICE void wait(Ring<LENGTH> ring) { barrier_wait(shared_address(full + ring.stage), ring.parity); }
  DEVICE void release(Ring<LENGTH> ring) {
    if (threadIdx.x % 32 == 0) barrier_arrive(shared_address(empty + ring.stage));
  }
};

// The next job's queries arrive while this one's are in use.
struct Storage {
  u8 keys[STAGES][TILE_BYTES], values[STAGES][TILE_BYTES];
  u8 queries[2][BLOCK_QUERIES * HEAD_WIDTH];
  Barriers<STAGES> tile_barriers;
  Barriers<2> query_barriers;
};

// BLOCK_QUERIES of one head, against its tiles from `first_tile` to before `end_tile`.
struct Job {
  int head, first_query, first_tile, end_tile;
};

// A block's jobs. Those that run at the same time mostly share their keys, and so find them in L2.
//
// A last wave that is not full would leave most blocks idle. So its tiles and those of the wave before are dealt out
// evenly, and a block may go on with a job that the one before it began. Each block takes its share from the end, so
// that it begins such a job first and finishes one last.
struct Schedule {
  int tiles, jobs_per_head, whole_jobs;
  int next_whole = blockIdx.x;
  int share_begin, share_end;

  DEVICE Schedule(const Params& params)
      : tiles(ceil_div(params.key_count, TILE)), jobs_per_head(ceil_div(params.query_count, BLOCK_QUERIES)) {
    const int jobs = params.batch * params.heads * jobs_per_head, left_over = jobs % gridDim.x;
    const int shared_jobs = left_over ? left_over + gridDim.x : 0;
    whole_jobs = jobs - shared_jobs;
    share_begin = blockIdx.x * shared_jobs * tiles / gridDim.x;
    share_end = (blockIdx.x + 1) * shared_jobs * tiles / gridDim.x;
  }

  DEVICE bool has_more() const { return next_whole < whole_jobs || share_end > share_begin; }

  DEVICE Job take() {
    int index = next_whole, first = 0, end = tiles;
    if (index < whole_jobs) {
      next_whole += gridDim.x;
    } else {
      const int shared_job = (share_end - 1) / tiles;
      index = whole_jobs + shared_job;
      first = max(share_begin - shared_job * tiles, 0), end = share_end - shared_job * tiles;
      share_end -= end - first;
    }
    return {index / jobs_per_head, index % jobs_per_head * BLOCK_QUERIES, first, end};
  }
};

DEVICE void produce(const Params& params, Storage& storage) {
  Ring<STAGES> ring;
  Ring<2> query_ring;
  for (Schedule schedule(params); schedule.has_more(); query_ring.advance()) {
    const Job job = schedule.take();
    // Past a head's last query come the next head's, or zeros. Their results are not stored.
    tma_load(shared_address(storage.queries[query_ring.stage]), params.queries, 0,
             job.head * params.query_count + job.first_query,
             storage.query_barriers.claim(query_ring, BLOCK_QUERIES * HEAD_WIDTH));
    const int earlier = job.head / params.sharing * schedule.tiles;
    for (int tile = earlier + job.first_tile; tile < earlier + job.end_tile; tile++, ring.advance()) {
      const u32 barrier = storage.tile_barriers.claim(ring, 2 * TILE_BYTES);
      tma_load(shared_address(storage.keys[ring.stage]), params.keys, 0, tile * TILE, barrier);
      tma_load(shared_address(storage.values[ring.stage]), params.values, 0, tile * HEAD_WIDTH, barrier);
    }
  }
}

// ---- Consumers. A thread has two rows, 8 apart, and sum i of a product belongs to row i / 2 % 2.

using Scores = int[TILE / 2];
// Four codes to a word. Word j of a step is of row j % 2, and of the step's keys from 16 (j / 2) + 4 (lane % 4) on.
using Weights = u32[TILE / DEPTH][4];

// One instruction, where exp2f spends three more on results below 2^-126.
DEVICE float exp2_roughly(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

template <class Number, class Combine>
DEVICE Number over_quad(Number value, Combine combine) {
  value = combine(value, __shfl_xor_sync(ALL_LANES, value, 1));
  return combine(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

DEVICE int top_score(const Scores& scores, int row) {
  int top = max(scores[2 * row], scores[2 * row + 1]);
#pragma unroll
  for (int i = 4 + 2 * row; i < TILE / 2; i += 4) top = max(top, max(scores[i], scores[i + 1]));
  return over_quad(top, [](int a, int b) { return max(a, b); });
}

// Gives a word whose low byte is 255 * 2^((score - top) * step), rounded. It uses no conversion instruction: a whole
// number below 2^23 that is added to 2^23 is that float's mantissa. The product of 2^23 and the step is exact, so the
// exponent is never above 0, however large the scores are.
DEVICE u32 weight_of(int score, int top, float step) {
  constexpr float SHIFT = 8388608.0f;
  const float shifted_distance = __int_as_float(__float_as_int(SHIFT) + top - score);
  return __float_as_uint(fmaf(exp2_roughly(fmaf(shifted_distance, -step, SHIFT * step)), 255.0f, SHIFT));
}

// Gives the exponent of 2 that a weight of 255 stands for.
DEVICE float round_weights(Weights& weights, const Scores& scores, int row, float step) {
  const int top = top_score(scores, row);
#pragma unroll
  for (int run = 0; run < TILE / 16; run++) {
    auto at = [&](int offset) { return weight_of(scores[8 * run + 2 * row + offset], top, step); };
    weights[run / 2][run % 2 * 2 + row] = low_bytes(at(0), at(1), at(4), at(5));
  }
  return __fmul_rn(float(top), step);
}

DEVICE void drop_weights_from(Weights& weights, int keys) {
#pragma unroll
  for (int run = 0; run < TILE / 16; run++) {
    const int kept = keys - 16 * run - int(threadIdx.x) % 4 * 4;
    const u32 mask = kept >= 4 ? ~0u : (1u << 8 * max(kept, 0)) - 1;
#pragma unroll
    for (int row = 0; row < 2; row++) weights[run / 2][run % 2 * 2 + row] &= mask;
  }
}

DEVICE u32 sum_of_weights(const Weights& weights, int row) {
  u32 sum = 0;
#pragma unroll
  for (int run = 0; run < TILE / 16; run++) sum = __dp4a(weights[run / 2][run % 2 * 2 + row], 0x01010101u, sum);
  return sum;
}

// A thread's part of the results so far, in units of 2^level.
struct Totals {
  float values[HEAD_WIDTH / 2] = {};
  float weights[2] = {};
  float offsets[2] = {};  // what a code of 1 in every value would have added
  float level[2] = {LOWEST, LOWEST};

  // After the first tile this seldom has work to do.
  DEVICE void make_room(const float (&peaks)[2]) {
    if (!__any_sync(ALL_LANES, peaks[0] > level[0] + MAX_EXCESS || peaks[1] > level[1] + MAX_EXCESS)) return;
#pragma unroll
    for (int row = 0; row < 2; row++) {
      const float raised = fmaxf(level[row], peaks[row]), factor = exp2_roughly(level[row] - raised);
      level[row] = raised;
      weights[row] *= factor, offsets[row] *= factor;
#pragma unroll
      for (int i = 2 * row; i < HEAD_WIDTH / 2; i += 4) values[i] *= factor, values[i + 1] *= factor;
    }
  }

  // The next block goes on from exactly these, so a result does not depend on where its job was cut.
  DEVICE void hand_on(const Params& params) {
    with_places(params, blockIdx.x, [](float& total, float* place) { __stcg(place, total); });
    __syncwarp();
    if (threadIdx.x % 32 == 0)
      asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(params.rounded.handed_on + blockIdx.x) : "memory");
  }

  DEVICE void take_over(const Params& params) {
    const u32* count = params.rounded.handed_on + blockIdx.x - 1;
    for (u32 warps = 0; warps < CONSUMER_THREADS / 32;)
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(warps) : "l"(count) : "memory");
    with_places(params, blockIdx.x - 1, [](float& total, float* place) { total = __ldcg(place); });
  }

 private:
  template <class Move>
  DEVICE void with_places(const Params& params, int block, Move move) {
    float* place = params.unfinished + block * (sizeof(Totals) / sizeof(float) * CONSUMER_THREADS) + threadIdx.x;
    auto move_next = [&](float& total) { move(total, place), place += CONSUMER_THREADS; };
#pragma unroll
    for (float& total : values) move_next(total);
#pragma unroll
    for (int row = 0; row < 2; row++) move_next(weights[row]), move_next(offsets[row]), move_next(level[row]);
  }
};

// `keys` counts those that are left, of which the tile has the first.
DEVICE void add_tile(Totals& totals, u32 queries, u32 key_codes, u32 value_codes, const float (&query_scales)[2],
                     TileScales scales, int keys) {
  const u64 a = matrix_descriptor<HEAD_WIDTH>(queries), b = matrix_descriptor<HEAD_WIDTH>(key_codes);
  Scores scores;
  wgmma_fence();
  start_scores(scores, a, b);
#pragma unroll
  for (int step = 1; step < HEAD_WIDTH / DEPTH; step++) add_to_scores(scores, a + 2 * step, b + 2 * step, true);
  wgmma_commit();
  wgmma_wait<0>();
  pin_registers(scores);

  Weights weights;
  float peaks[2];
#pragma unroll
  for (int row = 0; row < 2; row++) peaks[row] = round_weights(weights, scores, row, query_scales[row] * scales.key);
  if (keys < TILE) drop_weights_from(weights, keys);
  totals.make_room(peaks);
  float factors[2];
#pragma unroll
  for (int row = 0; row < 2; row++) {
    const float share = exp2_roughly(peaks[row] - totals.level[row]);
    const u32 sum = sum_of_weights(weights, row);
    factors[row] = share * (scales.value * FACTOR_GAIN);
    totals.weights[row] += share * float(sum);
    totals.offsets[row] += factors[row] * __uint_as_float(sum);
  }

  const u64 values = matrix_descriptor<TILE>(value_codes);
  int sums[HEAD_WIDTH / 2];
#pragma unroll
  for (int step = 0; step < TILE / DEPTH; step++) pin_registers(weights[step]);
  wgmma_fence();
  start_sums(sums, weights[0], values);
#pragma unroll
  for (int step = 1; step < TILE / DEPTH; step++) add_to_sums(sums, weights[step], values + 2 * step, true);
  wgmma_commit();
  wgmma_wait<0>();
  pin_registers(sums);
#pragma unroll
  for (int i = 0; i < HEAD_WIDTH / 2; i++)
    totals.values[i] = fmaf(__int_as_float(sums[i]), factors[i / 2 % 2], totals.values[i]);
}

// The thread's first row, within the head.
DEVICE int own_query(const Job& job) { return job.first_query + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }

DEVICE void write_results(const Params& params, const Job& job, const Totals& totals) {
  const Centers& centers = params.rounded.centers[job.head / params.sharing];
  float factors[2], offsets[2];
#pragma unroll
  for (int row = 0; row < 2; row++) {
    factors[row] = RESULT_GAIN / over_quad(totals.weights[row], Sum{});
    offsets[row] = VALUE_OFFSET * over_quad(totals.offsets[row], Sum{});
  }
  auto result = [&](int i) { return (totals.values[i] - offsets[i / 2 % 2]) * factors[i / 2 % 2]; };
  const int first_channel = threadIdx.x % 4 * 2;
  // All loads come before the first store, which each later one would otherwise have to wait for.
  u32 pairs[2][HEAD_WIDTH / 8];
#pragma unroll
  for (int i = 0; i < HEAD_WIDTH / 8; i++) {
    const float2 mean = *reinterpret_cast<const float2*>(centers.value_mean + first_channel + 8 * i);
    const float2 spread = *reinterpret_cast<const float2*>(centers.value_spread + first_channel + 8 * i);
#pragma unroll
    for (int row = 0; row < 2; row++)
      pairs[row][i] = pack_pair<ELEMENT>(result(4 * i + 2 * row) * spread.x + mean.x,
                                         result(4 * i + 2 * row + 1) * spread.y + mean.y);
  }
#pragma unroll
  for (int row = 0; row < 2; row++) {
    const int query = own_query(job) + 8 * row;
    if (query >= params.query_count) continue;
    const i64 token = i64(job.head / params.heads) * params.query_count + query;
    ELEMENT* output = params.output + (token * params.heads + job.head % params.heads) * HEAD_WIDTH + first_channel;
#pragma unroll
    for (int i = 0; i < HEAD_WIDTH / 8; i++) *reinterpret_cast<u32*>(output + 8 * i) = pairs[row][i];
  }
}

DEVICE void consume(const Params& params, Storage& storage) {
  // Through a shuffle, so that the compiler knows it to be uniform and keeps the descriptors in uniform registers.
  const int team = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
  Ring<STAGES> ring;
  Ring<2> query_ring;
  for (Schedule schedule(params); schedule.has_more(); query_ring.advance()) {
    const Job job = schedule.take();
    const float* head_scales = params.rounded.query_scales + i64(job.head) * params.query_count;
    const int last = params.query_count - 1;
    const float query_scales[2] = {head_scales[min(own_query(job), last)], head_scales[min(own_query(job) + 8, last)]};
    const u32 queries = shared_address(storage.queries[query_ring.stage]) + team * TEAM_QUERIES * HEAD_WIDTH;
    storage.query_barriers.wait(query_ring);

    Totals totals;
    if (job.first_tile > 0) totals.take_over(params);
    const TileScales* tile_scales = params.rounded.tile_scales + job.head / params.sharing * schedule.tiles;
    for (int tile = job.first_tile; tile < job.end_tile; tile++, ring.advance()) {
      const TileScales scales = tile_scales[tile];
      storage.tile_barriers.wait(ring);
      add_tile(totals, queries, shared_address(storage.keys[ring.stage]), shared_address(storage.values[ring.stage]),
               query_scales, scales, params.key_count - tile * TILE);
      storage.tile_barriers.release(ring);
    }
    storage.query_barriers.release(query_ring);
    if (job.end_tile < schedule.tiles) totals.hand_on(params);
    else write_results(params, job, totals);
  }
}

extern "C" __global__ __launch_bounds__(CONSUMER_THREADS + WARPGROUP,
                                        1) void attend_int8(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) u8 shared[];
  Storage& storage = *reinterpret_cast<Storage*>(shared);
  if (threadIdx.x == 0) {
    storage.tile_barriers.init();
    storage.query_barriers.init();
    fence_barrier_init();
  }
  __syncthreads();
  wait_for_previous_kernel();
  allow_next_kernel();

  // Together these counts must not exceed what the block started with, or a team would wait for ever.
  if (threadIdx.x >= CONSUMER_THREADS) {
    release_registers<32>();
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    if (warp == CONSUMER_THREADS / 32 && elect_one()) produce(params, storage);
  } else {
    claim_registers<160>();
    consume(params, storage);
  }
}
