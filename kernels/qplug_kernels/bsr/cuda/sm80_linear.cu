// output = input . weight^T + bias for a block-sparse weight, with cp.async and mma.sync: Ampere and later.
//
// One thread block computes one tile, and the hardware's scheduler evens out tiles of unequal length. The warps
// split the tokens, so each has the same work, and keeps its activations in registers for all blocks of a step.
// A stage holds DEPTH columns of a step: the activations, and a place for each row of the group.
//
// Macros: those of schedule.cuh, WARPS.
#include "schedule.cuh"
#include "sm80.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int SLABS = TOKENS / (16 * WARPS);  // mma tiles of 16 tokens for each warp
constexpr int VECTOR = 16 / sizeof(Element);
constexpr int ACROSS = DEPTH / VECTOR;  // 16-byte vectors in a row of a stage

// K and N are multiples of VECTOR.
struct Params {
  Schedule schedule;
  const Element* input;   // [tokens, K]
  const Element* values;  // [blocks, BLOCK, BLOCK]
  Element* output;        // [tokens, N]
  int tokens;
  int in_features;
  int out_features;
};

struct Stage {
  u8 activations[TOKENS * ROW_BYTES];
  u8 blocks[ROWS][BLOCK * ROW_BYTES];
};

// Calls visit(row, column) for this thread's share of the 16-byte vectors in HEIGHT rows of DEPTH elements.
template <int HEIGHT> DEVICE void for_each_vector(auto visit) {
  constexpr int COUNT = HEIGHT * ACROSS;
#pragma unroll
  for (int first = 0; first < COUNT; first += THREADS) {
    const int index = first + threadIdx.x;
    if (COUNT % THREADS == 0 || index < COUNT) visit(index / ACROSS, index % ACROSS * VECTOR);
  }
}

DEVICE u32 address_in(const u8* tile, int row, int column) {
  return shared_address(tile) + swizzled(row, column * sizeof(Element));
}

// `next_blocks` is where each row of the group has got to in the values.
DEVICE void fetch(Stage& stage, const Params& params, Tile tile, u32 step, int slice, int (&next_blocks)[ROWS]) {
  const int first_column = step_column(step) * BLOCK + slice * DEPTH;
  for_each_vector<TOKENS>([&](int row, int column) {
    const int token = tile.first_token + row, feature = first_column + column;
    const bool inside = token < params.tokens && feature < params.in_features;
    const Element* source = params.input + (inside ? i64(token) * params.in_features + feature : 0);
    copy_async(address_in(stage.activations, row, column), source, inside);
  });
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    if (!(step_mask(step) >> row & 1)) continue;
    const Element* block = params.values + i64(next_blocks[row]) * BLOCK * BLOCK + slice * DEPTH;
    for_each_vector<BLOCK>([&](int feature, int column) {
      copy_async(address_in(stage.blocks[row], feature, column), block + feature * BLOCK + column);
    });
    next_blocks[row] += slice == SLICES - 1;
  }
}

DEVICE void multiply(float (&sums)[ROWS][SLABS][BLOCK / 2], const Stage& stage, u32 mask) {
  const int lane = threadIdx.x % 32, first_token = threadIdx.x / 32 * SLABS * 16;
  u32 tokens[DEPTH / 16][SLABS][4];
#pragma unroll
  for (int k = 0; k < DEPTH / 16; k++)
#pragma unroll
    for (int slab = 0; slab < SLABS; slab++)
      load_matrices(tokens[k][slab],
                    address_in(stage.activations, first_token + slab * 16 + lane % 16, k * 16 + lane / 16 * 8));
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    if (!(mask >> row & 1)) continue;
#pragma unroll
    for (int k = 0; k < DEPTH / 16; k++)
#pragma unroll
      for (int feature = 0; feature < BLOCK; feature += 16) {
        u32 weights[4];
        load_matrices(weights,
                      address_in(stage.blocks[row], feature + lane / 16 * 8 + lane % 8, k * 16 + lane / 8 % 2 * 8));
#pragma unroll
        for (int slab = 0; slab < SLABS; slab++) {
          auto* quads = reinterpret_cast<float(*)[4]>(sums[row][slab] + feature / 2);
          mma_16bit<Element>(quads[0], tokens[k][slab], weights[0], weights[1]);
          mma_16bit<Element>(quads[1], tokens[k][slab], weights[2], weights[3]);
        }
      }
  }
}

// Writes 16 tokens by one block row. They pass through the warp's `staging`, so that each lane stores 16 bytes.
DEVICE void store(const float (&sums)[BLOCK / 2], const Params& params, u8* staging, int first_token,
                  int first_feature) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int slice = 0; slice < SLICES; slice++) {
    __syncwarp();
#pragma unroll
    for (int pair = 0; pair < DEPTH / 4; pair++) {
      const float* values = sums + slice * DEPTH / 2 + 2 * pair;
      const u32 offset = swizzled(lane / 4 + pair % 2 * 8, pair / 2 * 16 + lane % 4 * 4);
      *reinterpret_cast<u32*>(staging + offset) = pack_pair<Element>(values[0], values[1]);
    }
    __syncwarp();
#pragma unroll
    for (int first_row = 0; first_row < 16; first_row += 32 / ACROSS) {
      const int row = first_row + lane / ACROSS;
      const int token = first_token + row, feature = first_feature + slice * DEPTH + lane % ACROSS * VECTOR;
      if (token < params.tokens && feature < params.out_features)
        *reinterpret_cast<uint4*>(params.output + i64(token) * params.out_features + feature) =
            *reinterpret_cast<const uint4*>(staging + swizzled(row, lane % ACROSS * 16));
    }
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void bsr_linear(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) Stage stages[];
  const Schedule& schedule = params.schedule;
  const Tile tile = locate_tile(schedule, blockIdx.x);
  const int first_step = schedule.step_offsets[tile.group];
  const int slices = (schedule.step_offsets[tile.group + 1] - first_step) * SLICES;
  const auto step_at = [&](int index) {
    return index < slices ? __ldg(schedule.steps + first_step + index / SLICES) : 0;
  };

  int next_blocks[ROWS];
  float sums[ROWS][SLABS][BLOCK / 2];
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    next_blocks[row] = schedule.first_blocks[tile.group * ROWS + row];
#pragma unroll
    for (int slab = 0; slab < SLABS; slab++) start_at_bias(sums[row][slab], schedule, tile.group, row);
  }

  // The first STAGES - 1 rounds only fetch. Each round reads the next one's steps, to hide their latency.
  u32 step_to_fetch = step_at(0), step_to_multiply = 0;
#pragma unroll 1
  for (int ahead = 0; ahead < slices + STAGES - 1; ahead++) {
    const int index = ahead - (STAGES - 1);
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    if (ahead < slices) fetch(stages[ahead % STAGES], params, tile, step_to_fetch, ahead % SLICES, next_blocks);
    commit_copies();
    const u32 mask = step_mask(step_to_multiply);
    step_to_fetch = step_at(ahead + 1);
    step_to_multiply = step_at(max(index + 1, 0));
    if (index >= 0) multiply(sums, stages[index % STAGES], mask);
  }

  __syncthreads();
  const int warp = threadIdx.x / 32;
  u8* staging = stages[0].activations + warp * 16 * ROW_BYTES;
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    const int first_feature = schedule.rows[tile.group * ROWS + row] * BLOCK;
#pragma unroll
    for (int slab = 0; slab < SLABS; slab++)
      store(sums[row][slab], params, staging, tile.first_token + (warp * SLABS + slab) * 16, first_feature);
  }
}
