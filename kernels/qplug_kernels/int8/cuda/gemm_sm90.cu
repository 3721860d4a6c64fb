// INT8 GEMM and implicit-GEMM convolution for Hopper, with dense or 2:4 weights.
//
// Blocks are persistent. One producer thread fills a ring of stages by TMA, and two teams (warpgroups) multiply
// from it with wgmma, in one of two ways:
//   together     both work on one tile, each on half of its channels. The larger tile asks least of L2.
//   ALTERNATING  each has a tile of its own, and they take turns on the tensor cores, so that one team's
//                epilogue runs under the other's main loop. That pays where K is short.
// The blocks of a cluster take neighbouring tiles, and each fetches a share of the operand that they have in
// common for all of them.
//
// Macros: SPARSE, SOURCE, ALTERNATING, CLUSTER_CHANNELS and CLUSTER_TOKENS (tiles in a cluster), BLOCK_THREADS,
// and those of epilogue.cuh and rows.cuh. generated.cuh has `multiply`, one wgmma of 64 rows by TEAM_TOKENS.
#include "sm90.cuh"
#include "generated.cuh"
#include "epilogue.cuh"

constexpr int CONSUMER_THREADS = 2 * TEAM_THREADS;
constexpr int TILE_TEAMS = ALTERNATING ? 1 : 2;
constexpr int TILE_ROWS = TILE_TEAMS * 64 * BLOCKS;
constexpr int TILE_CHANNELS = TILE_TEAMS * TEAM_CHANNELS;
constexpr int CLUSTER = CLUSTER_CHANNELS * CLUSTER_TOKENS;
// Large tiles need more registers than an even share, and only a whole producer warpgroup can give its up.
constexpr bool TRADE_REGISTERS = BLOCK_THREADS == 3 * WARPGROUP;

// A stage is 128 features deep: weights, then activations (unless they stay resident), then 2:4 positions.
constexpr int STAGE_FEATURES = 128;
constexpr int WEIGHT_ROW_BYTES = SPARSE ? 64 : 128;
constexpr int WEIGHT_BYTES = TILE_ROWS * WEIGHT_ROW_BYTES;
constexpr int TOKEN_BYTES = TEAM_TOKENS * STAGE_FEATURES;
constexpr int POSITIONS_OFFSET = WEIGHT_BYTES + (SOURCE == OWN_CODES ? 0 : TOKEN_BYTES);
constexpr int STAGE_BYTES = POSITIONS_OFFSET + (SPARSE ? TILE_ROWS * 16 : 0);
constexpr int MAX_STAGES = 24;
// The weights come in pieces: one for each block that shares them, or the values and the gates.
constexpr int PIECES = GATED ? 2 : CLUSTER_TOKENS;
constexpr int PIECE_ROWS = TILE_ROWS / PIECES;

// Named barriers; the last two are followed by the second team's.
constexpr int CONSUMERS_BARRIER = 1, TEAM_BARRIER = 2, TURN_BARRIER = 4;

struct Params {
  TensorMap weights[LAYERS];
  TensorMap positions[LAYERS];
  TensorMap codes;
  Problem problem;  // its tiles are whole clusters'
  int stages;
};

// Follows the stages and the resident codes, which need the alignment of the swizzle.
struct Storage {
  EpilogueStorage epilogue[2];
  float own_scales[TEAM_TOKENS];
  float scratch[CONSUMER_THREADS / 32];
  u64 full[MAX_STAGES];
  u64 empty[MAX_STAGES];
};

// A place in the ring of stages.
struct Cursor {
  const u32 ring, full_barriers, empty_barriers;
  const int stages;
  int stage = 0;
  u32 parity = 0;

  DEVICE u32 data() const { return ring + stage * STAGE_BYTES; }
  DEVICE u32 full() const { return full_barriers + 8 * stage; }
  DEVICE u32 empty() const { return empty_barriers + 8 * stage; }
  DEVICE void advance() {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
  DEVICE void skip(int count) {
    parity ^= (stage + count) / stages & 1;
    stage = (stage + count) % stages;
  }
};

// The tiles of this block, in order.
struct Schedule {
  const Problem& problem;
  const int first = blockIdx.x / CLUSTER, stride = gridDim.x / CLUSTER;
  const int end = problem.channel_tiles * problem.token_tiles;
  const int channel_rank = blockIdx.x % CLUSTER_CHANNELS, token_rank = blockIdx.x % CLUSTER / CLUSTER_CHANNELS;

  DEVICE Corner corner(int index) const {
    const TileIndex tile = tile_at(problem, index);
    const TileIndex own = {tile.channel * CLUSTER_CHANNELS + channel_rank, tile.token * CLUSTER_TOKENS + token_rank};
    return corner_of<TILE_CHANNELS, TEAM_TOKENS>(problem, own);
  }
};

DEVICE int stages_in_tap(const Problem& problem) { return ceil_div(problem.tap_features, STAGE_FEATURES); }

DEVICE int piece_layer(Corner corner, int piece) { return GATED ? piece : corner.layer; }

DEVICE int piece_row(const Problem& problem, Corner corner, int piece) {
  return corner.channel + (GATED ? problem.outputs[piece].first_row : piece * PIECE_ROWS);
}

// ---- Producer

// Asks L2 for the first weights while the kernel before this one still runs. Unlike a load, that is safe
// whatever that kernel writes.
DEVICE void prefetch_weights(const Params& params, const Schedule& schedule) {
  const Corner corner = schedule.corner(schedule.first);
  const int count = min(params.stages, stages_in_tap(params.problem));
  for (int stage = threadIdx.x % 32; stage < count; stage += 32)
#pragma unroll
    for (int piece = 0; piece < PIECES; piece++) {
      const int row = piece_row(params.problem, corner, piece);
      tma_prefetch(params.weights[piece_layer(corner, piece)], stage * WEIGHT_ROW_BYTES, row);
      if constexpr (SPARSE) tma_prefetch(params.positions[piece_layer(corner, piece)], row, 2 * stage);
    }
}

DEVICE void load_weights(const Params& params, const Schedule& schedule, const Cursor& cursor, Corner corner,
                         int feature) {
#pragma unroll
  for (int piece = 0; piece < PIECES; piece++) {
    const int row = piece_row(params.problem, corner, piece), byte = SPARSE ? feature / 2 : feature;
    const u32 destination = cursor.data() + piece * PIECE_ROWS * WEIGHT_ROW_BYTES;
    const u32 positions = cursor.data() + POSITIONS_OFFSET + piece * PIECE_ROWS * 16;
    if constexpr (CLUSTER_TOKENS == 1) {
      tma_load(destination, params.weights[piece_layer(corner, piece)], byte, row, cursor.full());
      if constexpr (SPARSE)
        tma_load(positions, params.positions[piece_layer(corner, piece)], row, feature / 64, cursor.full());
    } else if (piece == schedule.token_rank) {
      const u16 sharers = (1 | 1 << CLUSTER_CHANNELS) << schedule.channel_rank;
      tma_multicast(destination, params.weights[piece_layer(corner, piece)], byte, row, cursor.full(), sharers);
      if constexpr (SPARSE)
        tma_multicast(positions, params.positions[piece_layer(corner, piece)], row, feature / 64, cursor.full(),
                      sharers);
    }
  }
}

DEVICE void produce(const Params& params, const Schedule& schedule, Cursor cursor) {
  constexpr int SHARE_TOKENS = TEAM_TOKENS / CLUSTER_CHANNELS;
  const Problem& problem = params.problem;
  const u16 sharers = ((1 << CLUSTER_CHANNELS) - 1) << schedule.token_rank * CLUSTER_CHANNELS;
  const u32 share_offset = WEIGHT_BYTES + schedule.channel_rank * SHARE_TOKENS * STAGE_FEATURES;

  for (int index = schedule.first; index < schedule.end; index += schedule.stride) {
    const Corner corner = schedule.corner(index);
    const int token = corner.token + schedule.channel_rank * SHARE_TOKENS;
    const WindowOrigin origin = SOURCE == IMAGE_CODES ? window_origin(problem, token) : WindowOrigin{};
    for (int tap = 0; tap < (SOURCE == IMAGE_CODES ? problem.taps : 1); tap++) {
      const u16 tap_x = SOURCE == IMAGE_CODES ? tap % problem.window.taps_x * problem.window.dilation_x : 0;
      const u16 tap_y = SOURCE == IMAGE_CODES ? tap / problem.window.taps_x * problem.window.dilation_y : 0;
      // A tap's last stage may run into the next tap's weights, but the activations there load as zeros.
      for (int feature = 0; feature < problem.tap_features; feature += STAGE_FEATURES, cursor.advance()) {
        barrier_wait(cursor.empty(), cursor.parity ^ 1);
        barrier_expect(cursor.full(), STAGE_BYTES);
        load_weights(params, schedule, cursor, corner, tap * problem.tap_features + feature);
        const u32 destination = cursor.data() + share_offset;
        if constexpr (SOURCE == IMAGE_CODES)
          tma_load_windows<(CLUSTER_CHANNELS > 1)>(destination, params.codes, feature, origin.x, origin.y, origin.image,
                                                   tap_x, tap_y, cursor.full(), sharers);
        else if constexpr (SOURCE == ROW_CODES && CLUSTER_CHANNELS > 1)
          tma_multicast(destination, params.codes, feature, token, cursor.full(), sharers);
        else if constexpr (SOURCE == ROW_CODES) tma_load(destination, params.codes, feature, token, cursor.full());
      }
    }
  }
  // The other blocks signal this one's barriers, so it has to outlive their last signal.
  if constexpr (CLUSTER > 1)
    for (int i = 0; i < params.stages; i++, cursor.advance()) barrier_wait(cursor.empty(), cursor.parity ^ 1);
}

// ---- Consumers

// Where a team's block of 64 weight rows begins in a stage.
DEVICE int block_row(int member, int block) {
  if constexpr (GATED) return block / OUTPUT_BLOCKS * PIECE_ROWS + member * TEAM_CHANNELS + block % OUTPUT_BLOCKS * 64;
  return member * TEAM_CHANNELS + block * 64;
}

// Each piece holds [2 halves of the stage][PIECE_ROWS][2 words]. Lane 4g + 2h + r takes word h of row g + 8r.
DEVICE u32 position_offset(int first_row) {
  const int lane = threadIdx.x % 32, row = first_row + threadIdx.x % TEAM_THREADS / 32 * 16 + lane % 2 * 8 + lane / 4;
  return POSITIONS_OFFSET + row / PIECE_ROWS * PIECE_ROWS * 16 + row % PIECE_ROWS * 8 + (lane & 2) * 2;
}

// Starts a stage's multiplications. On return those of all earlier stages have finished, while the last of
// this one keep the tensor cores busy.
DEVICE void multiply_stage(Sums& sums, u32 stage, u32 tokens, int member, bool accumulate) {
  const u64 b = matrix_descriptor<STAGE_FEATURES>(tokens);
  auto a = [&](int block) {
    return matrix_descriptor<WEIGHT_ROW_BYTES>(stage + block_row(member, block) * WEIGHT_ROW_BYTES);
  };
#if SPARSE
  // A running wgmma may still read its register of positions. With a group for each half of the stage, one
  // half's registers are loaded only while the other half runs.
#pragma unroll
  for (int half = 0; half < 2; half++) {
    u32 positions[BLOCKS];
#pragma unroll
    for (int block = 0; block < BLOCKS; block++)
      positions[block] =
          valid_positions(load_shared(stage + position_offset(block_row(member, block)) + half * PIECE_ROWS * 8));
    wgmma_fence();
#pragma unroll
    for (int block = 0; block < BLOCKS; block++)
      multiply(sums[block], a(block) + 2 * half, b + 4 * half, accumulate || half > 0, positions[block]);
    wgmma_commit();
    wgmma_wait<1>();
  }
#else
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < 4; step++)
#pragma unroll
    for (int block = 0; block < BLOCKS; block++)
      multiply(sums[block], a(block) + 2 * step, b + 2 * step, accumulate || step > 0);
  wgmma_commit();
  wgmma_wait<1>();
#endif
}

// Every warp tells every block of the cluster, since any of them may write to this stage next.
DEVICE void release(u32 empty_barrier) {
  const int lane = threadIdx.x % 32;
  if constexpr (CLUSTER > 1) {
    if (lane < CLUSTER) barrier_arrive_in(empty_barrier, lane);
  } else if (lane == 0) {
    barrier_arrive(empty_barrier);
  }
}

DEVICE void consume(const Params& params, const Schedule& schedule, Cursor cursor, Storage& storage, u32 own_codes) {
  const Problem& problem = params.problem;
  // Through a shuffle, so that the compiler knows it to be uniform and keeps the descriptors in uniform registers.
  const int team = __shfl_sync(ALL_LANES, threadIdx.x / TEAM_THREADS, 0);
  const int member = ALTERNATING ? 0 : team;
  const int depth = (SOURCE == IMAGE_CODES ? problem.taps : 1) * stages_in_tap(problem);

  if constexpr (SOURCE == OWN_CODES) {
    // The grid is a multiple of the token tiles, so all tiles of this block have the same tokens.
    auto swizzled = [&](int token, int column) {
      return own_codes + column / STAGE_FEATURES * TOKEN_BYTES + token * STAGE_FEATURES +
             (column % STAGE_FEATURES ^ token % 8 * 16);
    };
    quantize_tile<CONSUMER_THREADS, TEAM_TOKENS>(problem.rows, schedule.corner(schedule.first).token,
                                                 storage.own_scales, storage.scratch, swizzled);
    fence_async_proxy();
    sync_named(CONSUMERS_BARRIER, CONSUMER_THREADS);
  }

  const int first = schedule.first + (ALTERNATING ? team * schedule.stride : 0);
  for (int index = first; index < schedule.end; index += (ALTERNATING ? 2 : 1) * schedule.stride) {
    const Corner corner = schedule.corner(index);
    const Epilogue epilogue(problem, {corner.layer, corner.channel + member * TEAM_CHANNELS, corner.token});
    if (ALTERNATING && index != schedule.first) {
      cursor.skip(depth);
      // A barrier's parity tells only two laps apart, so a team may not look at its stages before its turn.
      sync_named(TURN_BARRIER + team, CONSUMER_THREADS);
    }

    // The first multiplication overwrites these. NVRTC 12.6 and 12.8 still serialize every wgmma unless they are set.
    Sums sums = {};
    u32 previous = 0;
    for (int step = 0; step < depth; step++, cursor.advance()) {
      barrier_wait(cursor.full(), cursor.parity);
      const u32 tokens = SOURCE == OWN_CODES ? own_codes + step * TOKEN_BYTES : cursor.data() + WEIGHT_BYTES;
      multiply_stage(sums, cursor.data(), tokens, member, step > 0);
      if (step > 0) release(previous);
      previous = cursor.empty();
    }
    if (ALTERNATING && index + schedule.stride < schedule.end)
      arrive_named(TURN_BARRIER + (team ^ 1), CONSUMER_THREADS);
    wgmma_wait<0>();
    release(previous);
#pragma unroll
    for (int block = 0; block < BLOCKS; block++) pin_registers(sums[block]);
    epilogue.write(sums, storage.epilogue[team], storage.own_scales, TEAM_BARRIER + team);
  }
}

extern "C" __global__ __launch_bounds__(BLOCK_THREADS, 1) void gemm_sm90(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) u8 shared[];
  const int own_offset = params.stages * STAGE_BYTES;
  const int own_bytes = SOURCE == OWN_CODES ? stages_in_tap(params.problem) * TOKEN_BYTES : 0;
  Storage& storage = *reinterpret_cast<Storage*>(shared + own_offset + own_bytes);
  const Cursor cursor{shared_address(shared), shared_address(storage.full), shared_address(storage.empty),
                      params.stages};
  const Schedule schedule{params.problem};

  if (threadIdx.x < params.stages) {
    barrier_init(cursor.full_barriers + 8 * threadIdx.x, 1);
    barrier_init(cursor.empty_barriers + 8 * threadIdx.x, 4 * TILE_TEAMS * CLUSTER);
    fence_barrier_init();
  }
  if (threadIdx.x / 32 == CONSUMER_THREADS / 32) {
    if constexpr (SOURCE != OWN_CODES) prefetch_tensor_map(params.codes);
    prefetch_weights(params, schedule);
  }
  if constexpr (CLUSTER > 1) sync_cluster();
  else __syncthreads();
  wait_for_previous_kernel();
  allow_next_kernel();

  if (threadIdx.x >= CONSUMER_THREADS) {
    if constexpr (TRADE_REGISTERS) release_registers<40>();
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    if (warp == CONSUMER_THREADS / 32 && elect_one()) produce(params, schedule, cursor);
  } else {
    if constexpr (TRADE_REGISTERS) claim_registers<232>();
    consume(params, schedule, cursor, storage, shared_address(shared) + own_offset);
  }
}
