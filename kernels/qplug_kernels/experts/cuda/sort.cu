// Sorts the picks by their experts, and cuts each expert's into groups. One block does it all.
//
// The order within an expert varies from run to run, but no output depends on it.
//
// Macros: BLOCK_THREADS, which are at least as many as the experts.
#include "types.cuh"

struct Params {
  const i64* experts;  // [picks]
  int* order;          // [picks], of which those for experts that exist are written
  int4* groups;        // [max_groups] of an expert, the first place in the order, and a count that is 0 past the last
  int picks, expert_count, group_size, max_groups;
};

// The sums over the threads before this one, and over all of them.
DEVICE int2 sums_before(int value, int* scratch) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int running = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2)
    if (const int earlier = __shfl_up_sync(ALL_LANES, running, distance); lane >= distance) running += earlier;
  if (lane == 31) scratch[warp] = running;
  __syncthreads();
  const int of_warp = lane < BLOCK_THREADS / 32 ? scratch[lane] : 0;
  return {running - value + __reduce_add_sync(ALL_LANES, lane < warp ? of_warp : 0),
          __reduce_add_sync(ALL_LANES, of_warp)};
}

template <class Visit>
DEVICE void for_each_pick(const Params& params, Visit visit) {
  // Atomics would keep the compiler from asking for the next pick early.
  constexpr int AT_ONCE = 8;
  for (int first = threadIdx.x; first < params.picks; first += AT_ONCE * BLOCK_THREADS) {
    u64 experts[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      const int pick = first + i * BLOCK_THREADS;
      experts[i] = pick < params.picks ? params.experts[pick] : -1;
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++)
      if (experts[i] < params.expert_count) visit(first + i * BLOCK_THREADS, int(experts[i]));
  }
}

extern "C" __global__ __launch_bounds__(BLOCK_THREADS) void sort(const __grid_constant__ Params params) {
  __shared__ int counters[BLOCK_THREADS], scratch[2][32];
  allow_next_kernel();
  counters[threadIdx.x] = 0;
  wait_for_previous_kernel();
  __syncthreads();
  for_each_pick(params, [&](int, int expert) { atomicAdd(counters + expert, 1); });
  __syncthreads();

  const int count = counters[threadIdx.x], size = params.group_size;
  const int first = counters[threadIdx.x] = sums_before(count, scratch[0]).x;
  const int2 groups = sums_before(ceil_div(count, size), scratch[1]);
  for (int i = 0; i * size < count; i++)
    params.groups[groups.x + i] = {int(threadIdx.x), first + i * size, min(size, count - i * size), 0};
  for (int i = groups.y + threadIdx.x; i < params.max_groups; i += BLOCK_THREADS) params.groups[i] = {};
  for_each_pick(params, [&](int pick, int expert) { params.order[atomicAdd(counters + expert, 1)] = pick; });
}
