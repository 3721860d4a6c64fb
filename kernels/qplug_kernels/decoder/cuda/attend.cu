// Attention for one new token of each sequence, which also goes into the cache.
//
// A block takes up to 8 query heads that share a key head, so the cache is read once and never repeated. Those heads
// are the 8 columns of an mma, and 16 keys are its rows. The filled part of the cache is split among blocks and then
// among warps, each with a softmax of its own. The last block to finish joins them, unless JOINED_LATER leaves that to
// join_splits.cu. Since the cache's length is read from memory, one captured launch serves every step.
//
// The slot, the padding and the older keys are read before the kernel in front has finished, so that kernel must not
// write them.
//
// Macros: JOINED_LATER, and those of splits.cuh.
#include "sm80.cuh"
#include "splits.cuh"

constexpr int THREADS = 32 * WARPS;
// The 16 spare bytes put the rows in different banks.
constexpr int ROW = HEAD + VECTOR;

union alignas(16) WarpStorage {
  Element tiles[2][KEYS][ROW];  // keys and values
  Partial partials[QUERIES];
};

struct Storage {
  WarpStorage warps[WARPS];
  Element fresh[QUERIES + 2][ROW];  // the new token's queries, key and value
  Element gates[GATED ? QUERIES : 1][GATED ? HEAD : VECTOR];
};

// A warp's softmax. Lane 4g + t has queries 2t and 2t + 1; sums[s][2h + e] is feature 16s + 8h + g of query 2t + e.
class Softmax {
 public:
  DEVICE explicit Softmax(const Storage& storage) {
    const u32 row = shared_address(&storage.fresh[min(lane() / 4, QUERIES - 1)][lane() % 4 * 2]);
#pragma unroll
    for (int i = 0; i < HEAD / 8; i++) queries[i] = load_shared(row + 16 * i);
  }

  // `keys` and `values` are 16 rows that lie `stride` bytes apart, of which `count` exist. The others must be finite.
  DEVICE void add(u32 keys, u32 values, int stride, int count, float scale) {
    u32 fragment[4];
    float scores[4] = {};
#pragma unroll
    for (int s = 0; s < HEAD / 16; s++) {
      load_matrices(fragment, keys + lane() % 16 * stride + lane() / 16 * 16 + 32 * s);
      mma_16bit<Element>(scores, fragment, queries[2 * s], queries[2 * s + 1]);
    }
    float shrink[2];
#pragma unroll
    for (int e = 0; e < 2; e++) {
      float &low = scores[e], &high = scores[2 + e];
      low = lane() / 4 < count ? low * scale : LOWEST, high = lane() / 4 + 8 < count ? high * scale : LOWEST;
      const float peak = over_keys(fmaxf(peaks[e], fmaxf(low, high)), [](float a, float b) { return fmaxf(a, b); });
      low = exp2f(low - peak), high = exp2f(high - peak), shrink[e] = exp2f(peaks[e] - peak);
      peaks[e] = peak, totals[e] = totals[e] * shrink[e] + low + high;
    }
    // The weights come out with the keys as rows, and the next product wants those along its depth.
    const u32 first = transposed(pack_pair<Element>(scores[0], scores[1]));
    const u32 second = transposed(pack_pair<Element>(scores[2], scores[3]));
#pragma unroll
    for (int s = 0; s < HEAD / 16; s++) {
#pragma unroll
      for (int i = 0; i < 4; i++) sums[s][i] *= shrink[i % 2];
      load_matrices_transposed(fragment, values + (lane() / 16 * 8 + lane() % 8) * stride + (lane() & 8) * 2 + 32 * s);
      mma_16bit<Element>(sums[s], fragment, first, second);
    }
  }

  DEVICE void store(Partial (&partials)[QUERIES]) const {
#pragma unroll
    for (int e = 0; e < 2; e++) {
      const float total = over_keys(totals[e], Sum{});
      if (const int query = lane() % 4 * 2 + e; query < QUERIES) {
#pragma unroll
        for (int i = 0; i < HEAD / 8; i++) partials[query].values[8 * i + lane() / 4] = sums[i / 2][i % 2 * 2 + e];
        if (lane() < 4) partials[query].peak = peaks[e], partials[query].total = total;
      }
    }
  }

 private:
  u32 queries[HEAD / 8];
  float sums[HEAD / 16][4] = {}, peaks[2] = {LOWEST, LOWEST}, totals[2] = {};

  static DEVICE int lane() { return threadIdx.x % 32; }

  template <class Combine>
  static DEVICE float over_keys(float value, Combine combine) {
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2)
      value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
  }
};

// What a block works on. Those past the batch are idle.
struct Task {
  int split, run, batch, kv_head, first_query;

  DEVICE explicit Task(const Params& params)
      : split(blockIdx.x % params.splits),
        run(blockIdx.x / params.splits),
        batch(run / RUNS / params.heads.kv_heads),
        kv_head(run / RUNS % params.heads.kv_heads),
        first_query(run % RUNS * QUERIES) {}
};

// Starts to copy `count` keys and values. The rest of the tiles become zeros.
DEVICE void fetch_tiles(const Heads& heads, WarpStorage& storage, const Task& task, int slot, int count) {
  const int first = slot % heads.capacity;
#pragma unroll
  for (int i = 0; i < KEYS * HEAD / VECTOR / 32; i++) {
    const int offset = (32 * i + threadIdx.x % 32) * VECTOR, key = offset / HEAD;
    const int place = first + key < heads.capacity ? first + key : first + key - heads.capacity;
#pragma unroll
    for (int part = 0; part < 2; part++)
      copy_async(shared_address(&storage.tiles[part][key][offset % HEAD]),
                 cached(heads, Role(KEY + part), task.batch, task.kv_head, place) + offset % HEAD, key < count);
  }
  commit_copies();
}

// Without this, each would come from memory after the wait.
DEVICE void prefetch_constants(const Params& params, const Task& task, int slot) {
  const Heads& heads = params.heads;
  const int column = threadIdx.x * 64;
  if (HEAD_NORM && column < HEAD)
    prefetch_to_l2(heads.norm_weights[0] + column), prefetch_to_l2(heads.norm_weights[1] + column);
  if (SINKS && column < heads.query_heads) prefetch_to_l2(params.sinks + column);
  const i64 angle = (i64(task.batch) * heads.slots + slot) * ROTARY + column;
  if (column < ROTARY) prefetch_to_l2(heads.cosines + angle), prefetch_to_l2(heads.sines + angle);
}

DEVICE void prepare_token(const Heads& heads, Storage& storage, const Task& task, int slot) {
  const bool writes_cache = task.split == 0 && task.first_query == 0;
#pragma unroll
  for (int first = 0; first < QUERIES + 2; first += THREADS / HEAD_LANES) {
    const int row = first + threadIdx.x / HEAD_LANES;
    const Role role = row < QUERIES ? QUERY : row == QUERIES ? KEY : VALUE;
    const int head = role == QUERY ? task.kv_head * GROUP + min(task.first_query + row, GROUP - 1) : task.kv_head;
    const bool present = row < QUERIES + 2;
    const Element* const source = projected(heads, role, task.batch, head);
    HeadPart gates;
#pragma unroll
    for (int v = 0; v < HEAD_VECTORS; v++)
      gates.vectors[v] =
          load_vector<true>(source + HEAD + head_column(v), GATED && role == QUERY && head_column(v) < HEAD);
    const HeadPart part = prepare_head(heads, role, source, task.batch, slot, present);
    if (present) store_head(storage.fresh[row], part);
    if (GATED && role == QUERY) store_head(storage.gates[row], gates);
    if (present && role != QUERY && writes_cache)
      store_head(cached(heads, role, task.batch, head, slot % heads.capacity), part);
  }
  __syncthreads();
}

// True in the block that is the last of `splits` to call it, which then sees what the others wrote before their call.
DEVICE bool arrives_last(int* arrivals, int splits) {
  __syncthreads();
  int earlier = -1;
  if (threadIdx.x == 0) {
    asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;" : "=r"(earlier) : "l"(arrivals) : "memory");
    if (earlier == splits - 1) *arrivals = 0;
  }
  return __syncthreads_or(earlier == splits - 1);
}

extern "C" __global__ __launch_bounds__(THREADS, 2) void attend(const __grid_constant__ Params params) {
  extern __shared__ __align__(16) u8 shared[];
  Storage& storage = *reinterpret_cast<Storage*>(shared);
  allow_next_kernel();
  const Heads& heads = params.heads;
  const Task task(params);
  // An idle block holds its place until the others start work, so that the next kernel's blocks are spread evenly.
  if (task.batch >= params.batch) return wait_for_previous_kernel();
  const int warp = threadIdx.x / 32;
  const auto [slot, oldest, split_keys, splits] = Splits(params, task.batch);
  if (task.split >= splits) return wait_for_previous_kernel();
  const int end = min(slot, oldest + (task.split + 1) * split_keys);
  int next = oldest + task.split * split_keys + warp * KEYS;
  WarpStorage& own = storage.warps[warp];
  if (next < end) fetch_tiles(heads, own, task, next, end - next);
  prefetch_constants(params, task, slot);

  wait_for_previous_kernel();
  prepare_token(heads, storage, task, slot);
  Softmax softmax(storage);
  // The new token is a tile whose rows all are the same one.
  if (task.split == splits - 1 && warp == WARPS - 1)
    softmax.add(shared_address(storage.fresh[QUERIES]), shared_address(storage.fresh[QUERIES + 1]), 0, 1, params.scale);
  while (next < end) {
    wait_for_copies<0>();
    __syncwarp();
    softmax.add(shared_address(own.tiles[0]), shared_address(own.tiles[1]), 2 * ROW, end - next, params.scale);
    __syncwarp();
    if ((next += WARPS * KEYS) < end) fetch_tiles(heads, own, task, next, end - next);
  }
  softmax.store(own.partials);
  __syncthreads();

  const int features = min(QUERIES, GROUP - task.first_query) * HEAD;
  Partial* const partials = params.partials + i64(task.run) * params.splits * QUERIES;
  const int first_head = task.kv_head * GROUP + task.first_query;
  auto write = [&](int feature, const Piece& piece) {
    const int query = feature / HEAD;
    write_piece(params, task.batch, first_head + query, feature % HEAD, piece, storage.gates[GATED ? query : 0]);
  };
  for (int feature = 4 * threadIdx.x; feature < features; feature += 4 * THREADS) {
    const int query = feature / HEAD, column = feature % HEAD;
    const Piece piece =
        joined(WARPS, column, [&](int i) -> const Partial& { return storage.warps[i].partials[query]; });
    if (splits == 1) {
      write(feature, piece);
    } else {
      Partial& partial = partials[task.split * QUERIES + query];
      *reinterpret_cast<float4*>(partial.values + column) = piece.values;
      if (column == 0) partial.peak = piece.peak, partial.total = piece.total;
    }
  }
  if (JOINED_LATER || splits == 1 || !arrives_last(params.arrivals + task.run, splits)) return;
  for (int feature = 4 * threadIdx.x; feature < features; feature += 4 * THREADS)
    write(feature, joined(splits, feature % HEAD,
                          [&](int i) -> const Partial& { return partials[i * QUERIES + feature / HEAD]; }));
}
