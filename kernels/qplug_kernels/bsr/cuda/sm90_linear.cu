// output = input . weight^T + bias for a block-sparse weight, on Hopper.
//
// A persistent kernel. Two warps fetch activations by TMA, two fetch blocks, and WARPGROUPS warpgroups
// multiply. The tokens are wgmma's 64-row operand and a block is its other one, whose size is free: so one kernel
// serves every block size, and all warpgroups have the same work however uneven the block rows are.
//
// The bytes that come from L2 bound the speed, so as many as possible must be on their way. A step has from 1 to
// ROWS blocks, and stages sized for ROWS would be mostly empty. Blocks therefore have a ring of their own, of
// SLOTS blocks, beside the ring of STAGES activation tiles. One pair of barriers for each stage covers both.
//
// Macros: those of schedule.cuh, WARPGROUPS (1 or 2), SLOTS.
#include "schedule.cuh"
#include "sm90.cuh"
#include "generated.cuh"  // multiply(): sums[64 x BLOCK] += a[64 x 16] . b[BLOCK x 16]

constexpr int STAGE_BYTES = TOKENS * ROW_BYTES;
constexpr int SLOT_BYTES = BLOCK * ROW_BYTES;

constexpr int SLABS = TOKENS / (64 * WARPGROUPS);  // wgmma tiles of 64 tokens for each warpgroup
constexpr int CONSUMER_WARPS = 4 * WARPGROUPS;

// A warp stores its output in pieces of 16 tokens by DEPTH features, through a ring of its own.
constexpr int PIECE_BYTES = 16 * ROW_BYTES;
constexpr int STAGING_BYTES = 4096;
constexpr int PIECES = STAGING_BYTES / PIECE_BYTES;

static_assert(STAGES <= 32, "one lane watches each stage");
// A barrier's parity cannot tell laps apart, so a warp must never wait for a step later than its own last one.
static_assert(SLOTS >= 2 * ROWS, "a step and the one before it must fit together");

struct Params {
  TensorMap input;   // [tokens, K], in boxes of TOKENS x DEPTH
  TensorMap values;  // [blocks * BLOCK, BLOCK], in boxes of BLOCK x DEPTH
  TensorMap output;  // [tokens, N], in boxes of 16 x DEPTH
  Schedule schedule;
};

struct Shared {
  u8 activations[STAGES][STAGE_BYTES];
  u8 blocks[SLOTS][SLOT_BYTES];
  u8 staging[CONSUMER_WARPS][STAGING_BYTES];
  u64 full[STAGES];
  u64 empty[STAGES];
  u32 masks[STAGES];
};

DEVICE void store_matrices(u32 row_address, const u32 (&fragment)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
               "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3]) : "memory");
}

template <class Visit> DEVICE void for_each_tile(const Schedule& schedule, Visit visit) {
  for (u32 index = blockIdx.x; index < schedule.groups * schedule.panels; index += gridDim.x)
    visit(locate_tile(schedule, index));
}

// Calls visit(step, slice) with the whole warp, which reads 32 steps at a time.
template <class Visit> DEVICE void for_each_step(const Schedule& schedule, int group, Visit visit) {
  const int end = __ldg(schedule.step_offsets + group + 1);
  for (int first = __ldg(schedule.step_offsets + group); first < end; first += 32) {
    const u32 batch = __ldg(schedule.steps + min(first + int(threadIdx.x % 32), end - 1));
#pragma unroll 1
    for (int index = 0; index < min(32, end - first) * SLICES; index++)
      visit(__shfl_sync(ALL_LANES, batch, index / SLICES), index % SLICES);
  }
}

// The two warps of each kind take turns, because one alone is too slow for steps of small blocks.
DEVICE void fetch_activations(const Params& params, Shared& shared, bool my_turn) {
  Ring<STAGES> ring;
  for_each_tile(params.schedule, [&](Tile tile) {
    for_each_step(params.schedule, tile.group, [&](u32 step, int slice) {
      if (my_turn) {
        const u32 full = shared_address(&shared.full[ring.stage]);
        barrier_wait(shared_address(&shared.empty[ring.stage]), ring.parity ^ 1);
        if (elect_one()) {
          shared.masks[ring.stage] = step_mask(step);
          barrier_expect(full, STAGE_BYTES);
          tma_load(shared_address(shared.activations[ring.stage]), params.input,
                   step_column(step) * BLOCK + slice * DEPTH, tile.first_token, full);
        }
      }
      ring.advance();
      my_turn = !my_turn;
    });
  });
}

// Each lane has two jobs. Lane r walks along the group's row r, and lane s watches stage s: it remembers how many
// blocks had been fetched when that stage was last filled, and so knows when its slots are about to be reused.
DEVICE void fetch_blocks(const Params& params, Shared& shared, bool my_turn) {
  const int lane = threadIdx.x % 32;
  Ring<STAGES> ring;
  u32 fetched = 0, fetched_before_watched = 0, watched_parity = 1;
  for_each_tile(params.schedule, [&](Tile tile) {
    int block = lane < ROWS ? __ldg(params.schedule.first_blocks + tile.group * ROWS + lane) : 0;
    for_each_step(params.schedule, tile.group, [&](u32 step, int slice) {
      const u32 mask = step_mask(step), count = __popc(mask), has_block = mask >> lane & 1;
      if (my_turn) {
        const u32 slot = (fetched + __popc(mask & ((1u << lane) - 1))) % SLOTS;
        const bool reused = lane == ring.stage || fetched + count - fetched_before_watched > SLOTS;
        if (lane < STAGES && reused) barrier_wait(shared_address(&shared.empty[lane]), watched_parity);
        __syncwarp();
        const u32 full = shared_address(&shared.full[ring.stage]);
        if (lane == 0) barrier_expect(full, count * SLOT_BYTES);
        if (has_block) tma_load(shared_address(shared.blocks[slot]), params.values, slice * DEPTH, block * BLOCK, full);
      }
      if (lane == ring.stage) fetched_before_watched = fetched, watched_parity ^= 1;
      if (slice == SLICES - 1) block += has_block;
      fetched += count;
      ring.advance();
      my_turn = !my_turn;
    });
  });
}

// A position is the low word of a matrix descriptor, and counts 16 bytes. Stepping these, instead of making each
// descriptor from an address, shortens the chain of instructions before every wgmma.
DEVICE u32 position_of(const u8* tile) {
  return __shfl_sync(ALL_LANES, u32(matrix_descriptor<ROW_BYTES>(shared_address(tile))), 0);
}

DEVICE u64 descriptor(u32 position) { return matrix_descriptor<ROW_BYTES>(0) >> 32 << 32 | position; }

struct Consumer {
  const Params& params;
  Shared& shared;
  const int warp;
  const u32 first_tokens = position_of(shared.activations[0] + warp / 4 * SLABS * 64 * ROW_BYTES);
  const u32 first_slot = position_of(shared.blocks[0]);
  u32 slot = first_slot;
  Ring<STAGES> ring;
  u32 pieces_stored = 0;
  float sums[ROWS][SLABS][BLOCK / 2];

  DEVICE void run() {
    const Schedule& schedule = params.schedule;
    for_each_tile(schedule, [&](Tile tile) {
      const int steps = __ldg(schedule.step_offsets + tile.group + 1) - __ldg(schedule.step_offsets + tile.group);
      const int lane_row = __ldg(schedule.rows + tile.group * ROWS + min(threadIdx.x % 32, ROWS - 1));
      for_each_sums([&](int row, int slab) { start_at_bias(sums[row][slab], schedule, tile.group, row); });
      accumulate(steps * SLICES);
      for_each_sums([&](int row, int slab) {
        const int first_token = tile.first_token + (warp / 4 * SLABS + slab) * 64 + warp % 4 * 16;
        store(sums[row][slab], __shfl_sync(ALL_LANES, lane_row, row) * BLOCK, first_token);
      });
    });
    wait_for_store_reads<0>();
  }

  template <class Visit> DEVICE void for_each_sums(Visit visit) {
#pragma unroll
    for (int index = 0; index < ROWS * SLABS; index++) visit(index / SLABS, index % SLABS);
  }

  DEVICE void accumulate(int stages) {
    for_each_sums([&](int row, int slab) { pin_registers(sums[row][slab]); });
#pragma unroll 1
    for (int index = 0; index < stages; index++) {
      barrier_wait(shared_address(&shared.full[ring.stage]), ring.parity);
      multiply_stage();
      // Releasing a stage at once is worth more than overlapping it with the next: the rings hold few large steps.
      wgmma_wait<0>();
      if (elect_one()) barrier_arrive(shared_address(&shared.empty[ring.stage]));
      ring.advance();
    }
    for_each_sums([&](int row, int slab) { pin_registers(sums[row][slab]); });
  }

  DEVICE void multiply_stage() {
    const u32 mask = __shfl_sync(ALL_LANES, shared.masks[ring.stage], 0);
    const u32 tokens = first_tokens + ring.stage * (STAGE_BYTES / 16);
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      if (!(mask >> row & 1)) continue;
      // The assembler keeps wgmma asynchronous under a branch only within a fence and a commit of its own.
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < ROW_BYTES / 16; k += 2)
#pragma unroll
        for (int slab = 0; slab < SLABS; slab++)
          multiply(sums[row][slab], descriptor(tokens + slab * 64 * ROW_BYTES / 16 + k), descriptor(slot + k), true);
      wgmma_commit();
      slot = slot == first_slot + (SLOTS - 1) * (SLOT_BYTES / 16) ? first_slot : slot + SLOT_BYTES / 16;
    }
  }

  // TMA drops whatever lies past the last token or feature.
  DEVICE void store(const float (&values)[BLOCK / 2], int first_feature, int first_token) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int slice = 0; slice < SLICES; slice++) {
      const u32 staged = shared_address(shared.staging[warp]) + pieces_stored++ % PIECES * PIECE_BYTES;
      wait_for_store_reads<PIECES - 1>();
      __syncwarp();
#pragma unroll
      for (int feature = 0; feature < DEPTH; feature += 16) {
        const float* quad = values + (slice * DEPTH + feature) / 2;
        u32 fragment[4];
#pragma unroll
        for (int i = 0; i < 4; i++) fragment[i] = pack_pair<Element>(quad[2 * i], quad[2 * i + 1]);
        store_matrices(staged + swizzled(lane % 16, feature * sizeof(Element) + lane / 16 * 16), fragment);
      }
      fence_async_proxy();
      __syncwarp();
      if (elect_one()) {
        tma_store(params.output, first_feature + slice * DEPTH, first_token, staged);
        commit_stores();
      }
    }
  }
};

extern "C" __global__ __launch_bounds__((WARPGROUPS + 1) * WARPGROUP, 1) void bsr_linear(
    const __grid_constant__ Params params) {
  // The 128-byte swizzle repeats every 1,024 bytes.
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);

  if (threadIdx.x < STAGES) {
    barrier_init(shared_address(&shared.full[threadIdx.x]), 2);  // the activations' warp and the blocks'
    barrier_init(shared_address(&shared.empty[threadIdx.x]), CONSUMER_WARPS);
    fence_barrier_init();
  }
  __syncthreads();
  wait_for_previous_kernel();
  allow_next_kernel();

  if (warp >= CONSUMER_WARPS) {
    // With one consumer warpgroup, every thread can have all the registers that it needs from the start.
    if constexpr (WARPGROUPS > 1) release_registers<40>();
    if (warp < CONSUMER_WARPS + 2) fetch_activations(params, shared, warp % 2 == 0);
    else fetch_blocks(params, shared, warp % 2 == 0);
  } else {
    if constexpr (WARPGROUPS > 1) claim_registers<232>();
    Consumer{params, shared, warp}.run();
  }
}
