// 16-bit tokens times packed weights on Hopper.
//
// One producer thread fills a ring of stages by TMA. Two warpgroups decode the weights in registers, and give them to
// wgmma as its A operand while the tokens stay in shared memory. A cluster serves one of two ends:
//   SPLIT    Few tokens give too few tiles to keep the memory busy, so its blocks each take a part of one tile's K.
//   SHARERS  Many tokens ask too much of L2, so its blocks take neighbouring tiles, and each fetches a share of the
//            tokens for all of them.
// Without SPLIT, blocks are persistent. The first weights are fetched before the kernel in front has finished.
//
// Macros: SPLIT, SHARERS; STAGES, each DEPTH slices of 64 features deep; RESIDENT blocks on a multiprocessor; those of
// tiling.cuh. generated.cuh has `multiply`, one wgmma of 64 rows by TOKENS.
#include "sm90.cuh"
#include "generated.cuh"
#include "tiling.cuh"

static_assert(WARPS == 8 && (SPLIT == 1 || SHARERS == 1));
constexpr int CLUSTER = SPLIT * SHARERS;
constexpr int CONSUMER_THREADS = 32 * WARPS;
// Large tiles need more registers than an even share, and only a whole producer warpgroup can give its up.
constexpr bool TRADE_REGISTERS = BLOCKS * TOKENS > 128;
constexpr int THREADS = CONSUMER_THREADS + (TRADE_REGISTERS ? WARPGROUP : 32);

constexpr int STAGE_FEATURES = DEPTH * TILE_FEATURES;
constexpr int INPUT_BYTES = TOKENS * 128;  // of a slice
constexpr int SCALE_BYTES = record_bytes(DEPTH);
constexpr int STAGE_BYTES = DEPTH * INPUT_BYTES + BLOCKS * WARPS * (DEPTH * TILE_BYTES + SCALE_BYTES);
// Slices are taken at least in pairs, so that two sets of weights get registers of their own.
constexpr int STAGES_AT_ONCE = DEPTH == 1 ? 2 : 1;
constexpr int OWN_WARPS = ceil_div(WARPS, SPLIT);
constexpr int SUM_VECTORS = BLOCKS * TOKENS / 8;

struct Params {
  TensorMap weights[MAX_LAYERS];
  TensorMap scales[MAX_LAYERS];
  TensorMap input;
  Product product;
  int channel_tiles, token_tiles;  // of whole clusters
  int steps;                       // of each block; whole pairs of slices, since what lies past the end loads as zeros
};

struct Storage {
  u8 inputs[STAGES][DEPTH][INPUT_BYTES];  // first, for the alignment of the swizzle
  u8 tiles[STAGES][BLOCKS][WARPS][DEPTH][TILE_BYTES];
  u8 scales[STAGES][BLOCKS][WARPS][SCALE_BYTES];
  u64 full[STAGES], empty[STAGES];
  // Block r of a cluster writes the outputs of warps r, r + SPLIT and so on, and gets their other parts here.
  u64 gathered[OWN_WARPS];
  alignas(16) float4 parts[OWN_WARPS][SPLIT > 1 ? SPLIT - 1 : 1][SUM_VECTORS][32];
};

DEVICE int first_step(const Params& params) { return blockIdx.x % SPLIT * params.steps; }

// Calls visit(tile, first token) for each tile of this block.
template <class Visit>
DEVICE void for_each_tile(const Params& params, Visit visit) {
  for (int index = blockIdx.x / CLUSTER; index < params.channel_tiles * params.token_tiles;
       index += gridDim.x / CLUSTER) {
    const Corner corner = corner_of(index, params.channel_tiles, params.token_tiles);
    visit(place_of<TILE_CHANNELS>(params.product, corner.channel_tile * SHARERS + blockIdx.x % SHARERS), corner.token);
  }
}

// ---- Producer

DEVICE void load_weights(const Params& params, Storage& storage, int stage, Place tile, int step) {
  const u32 full = shared_address(&storage.full[stage]);
  barrier_expect(full, STAGE_BYTES);
#pragma unroll
  for (int block = 0; block < BLOCKS; block++) {
    const Place place = block_place(tile, block);
    const int band = place.channel / BAND;
    // Both maps count 8-byte words.
    tma_load(shared_address(storage.tiles[stage][block]), params.weights[place.layer], step * DEPTH * TILE_BYTES / 8,
             band, full);
    tma_load(shared_address(storage.scales[stage][block]), params.scales[place.layer], record_offset(step * DEPTH) / 8,
             band, full);
  }
}

DEVICE void load_input(const Params& params, Storage& storage, int stage, int token, int step) {
  const int rank = blockIdx.x % SHARERS;
  const u32 full = shared_address(&storage.full[stage]);
#pragma unroll
  for (int slice = 0; slice < DEPTH; slice++) {
    const u32 destination = shared_address(storage.inputs[stage][slice]) + rank * INPUT_BYTES / SHARERS;
    const int feature = step * STAGE_FEATURES + slice * TILE_FEATURES;
    if constexpr (SHARERS == 1) tma_load(destination, params.input, feature, token, full);
    else tma_multicast(destination, params.input, feature, token + rank * TOKENS / SHARERS, full, (1 << SHARERS) - 1);
  }
}

DEVICE void produce(const Params& params, Storage& storage) {
  Ring<STAGES> ring;
  int early = min(STAGES, params.steps);
  for_each_tile(params, [&](Place tile, int token) {
    for (int step = 0; step < early; step++) load_weights(params, storage, step, tile, first_step(params) + step);
    if (early) wait_for_previous_kernel();
    for (int step = 0; step < params.steps; step++, ring.advance()) {
      if (step >= early) {
        barrier_wait(shared_address(&storage.empty[ring.stage]), ring.parity ^ 1);
        load_weights(params, storage, ring.stage, tile, first_step(params) + step);
      }
      load_input(params, storage, ring.stage, token, first_step(params) + step);
    }
    early = 0;
  });
  // The other blocks signal this one's barriers, so it has to outlive their last signal.
  if constexpr (SHARERS > 1)
    for (int i = 0; i < STAGES; i++, ring.advance())
      barrier_wait(shared_address(&storage.empty[ring.stage]), ring.parity ^ 1);
}

// ---- Consumers

// Returns when the multiplications of the slice before have finished. Each block is decoded while the one before it
// runs, so two sets of registers take turns.
DEVICE void multiply_slice(Sums& sums, const Storage& storage, int stage, int step, int slice, int warp) {
  // Through a shuffle, so that the compiler keeps the descriptors in uniform registers.
  const u64 tokens = matrix_descriptor<128>(__shfl_sync(ALL_LANES, shared_address(storage.inputs[stage][slice]), 0));
#pragma unroll
  for (int block = 0; block < BLOCKS; block++) {
    u32 weights[4][4];
    decode_tile(shared_address(storage.tiles[stage][block][warp][slice]),
                shared_address(storage.scales[stage][block][warp]) + record_offset(slice), step * DEPTH + slice,
                weights);
#pragma unroll
    for (int word = 0; word < 4; word++) pin_registers(weights[word]);
    wgmma_fence();
#pragma unroll
    for (int word = 0; word < 4; word++) multiply(sums[block], weights[word], tokens + 2 * word, true);
    wgmma_commit();
    wgmma_wait<1>();
  }
}

// Every warp tells every block that may write to this stage next.
DEVICE void release(Storage& storage, int stage) {
  const int lane = threadIdx.x % 32;
  const u32 empty = shared_address(&storage.empty[stage]);
  if (SHARERS > 1 && lane < SHARERS) barrier_arrive_in(empty, lane);
  if (SHARERS == 1 && lane == 0) barrier_arrive(empty);
}

// Adds up the cluster's parts of a warp's sums, in a fixed order. True in the block that then has them.
DEVICE bool gather_parts(Sums& sums, Storage& storage, int warp) {
  const int owner = warp % SPLIT, distance = (blockIdx.x + SPLIT - owner) % SPLIT, lane = threadIdx.x % 32;
  auto& parts = storage.parts[warp / SPLIT];
  auto sum = [&](int vector, int i) -> float& { return sums[vector / (TOKENS / 8)][vector % (TOKENS / 8) * 4 + i]; };
  const u32 gathered = shared_address(&storage.gathered[warp / SPLIT]);
  if (distance) {
#pragma unroll
    for (int v = 0; v < SUM_VECTORS; v++)
      store_in(shared_address(&parts[distance - 1][v][lane]), owner, {sum(v, 0), sum(v, 1), sum(v, 2), sum(v, 3)},
               gathered);
    return false;
  }
  if (lane == 0) barrier_expect(gathered, sizeof(parts));
  barrier_wait(gathered, 0);
  for (int other = 0; other < SPLIT - 1; other++)
#pragma unroll
    for (int v = 0; v < SUM_VECTORS; v++) {
      const float4 part = parts[other][v][lane];
      sum(v, 0) += part.x, sum(v, 1) += part.y, sum(v, 2) += part.z, sum(v, 3) += part.w;
    }
  return true;
}

DEVICE void consume(const Params& params, Storage& storage) {
  // Through a shuffle, so that the compiler knows it to be uniform.
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  Ring<STAGES> ring;
  wait_for_previous_kernel();
  for_each_tile(params, [&](Place tile, int token) {
    const Finishes finishes(params.product, tile, warp);
    Sums sums = {};
#pragma unroll
    for (int block = 0; block < BLOCKS; block++) pin_registers(sums[block]);
    int previous = 0;
    for (int step = 0; step < params.steps; step += STAGES_AT_ONCE)
#pragma unroll
      for (int i = 0; i < STAGES_AT_ONCE; i++, ring.advance()) {
        barrier_wait(shared_address(&storage.full[ring.stage]), ring.parity);
#pragma unroll
        for (int slice = 0; slice < DEPTH; slice++) {
          multiply_slice(sums, storage, ring.stage, first_step(params) + step + i, slice, warp);
          if (slice == 0 && step + i > 0) release(storage, previous);
        }
        previous = ring.stage;
      }
    wgmma_wait<0>();
    release(storage, previous);
#pragma unroll
    for (int block = 0; block < BLOCKS; block++) pin_registers(sums[block]);
    if (SPLIT == 1 || gather_parts(sums, storage, warp)) write_sums(params.product, tile, token, warp, sums, finishes);
  });
}

extern "C" __global__ __launch_bounds__(THREADS,
                                        RESIDENT) void packed_gemm_sm90(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) u8 shared[];
  Storage& storage = *reinterpret_cast<Storage*>(shared);
  allow_next_kernel();
  if (threadIdx.x < STAGES) {
    barrier_init(shared_address(&storage.full[threadIdx.x]), 1);
    barrier_init(shared_address(&storage.empty[threadIdx.x]), WARPS * SHARERS);
  }
  if (threadIdx.x < OWN_WARPS) barrier_init(shared_address(&storage.gathered[threadIdx.x]), 1);
  fence_barrier_init();
  if (threadIdx.x == CONSUMER_THREADS) prefetch_tensor_map(params.input);
  if constexpr (CLUSTER > 1) sync_cluster();
  else __syncthreads();

  if (threadIdx.x >= CONSUMER_THREADS) {
    if constexpr (TRADE_REGISTERS) release_registers<40>();
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    if (warp == WARPS && elect_one()) produce(params, storage);
  } else {
    if constexpr (TRADE_REGISTERS) claim_registers<232>();
    consume(params, storage);
  }
}
