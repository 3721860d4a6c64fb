// INT8 GEMM and implicit-GEMM convolution for Ampere and later, with dense or 2:4 weights.
//
// A block computes one tile. Its TEAMS teams share the weights and split the tokens, and all threads both copy
// (cp.async, STAGES deep) and multiply (mma.sync). A stage is DEPTH slices of 64 features: small tiles take
// several, so that they read the weights in long runs and meet at fewer barriers.
//
// Macros: SPARSE, SOURCE, TEAMS, STAGES, DEPTH, and those of epilogue.cuh and rows.cuh.
#include "sm80.cuh"
#include "epilogue.cuh"

constexpr int THREADS = TEAMS * TEAM_THREADS;
constexpr int TILE_ROWS = 64 * BLOCKS;
constexpr int TILE_TOKENS = TEAMS * TEAM_TOKENS;

// A slice holds weights, then activations (unless they stay resident), then 2:4 positions.
constexpr int SLICE_FEATURES = 64;
constexpr int WEIGHT_ROW_BYTES = SPARSE ? 32 : 64;
constexpr int WEIGHT_BYTES = TILE_ROWS * WEIGHT_ROW_BYTES;
constexpr int TOKEN_BYTES = TILE_TOKENS * SLICE_FEATURES;
constexpr int POSITIONS_OFFSET = WEIGHT_BYTES + (SOURCE == OWN_CODES ? 0 : TOKEN_BYTES);
constexpr int SLICE_BYTES = POSITIONS_OFFSET + (SPARSE ? TILE_ROWS * 8 : 0);
constexpr int STAGE_BYTES = DEPTH * SLICE_BYTES;
// The epilogue takes over the ring.
static_assert(STAGES * STAGE_BYTES >= TEAMS * sizeof(EpilogueStorage));

constexpr int TEAM_BARRIER = 2;

struct Params {
  Problem problem;
  const i8* weights[LAYERS];
  const u64* positions[LAYERS];
  const i8* codes;
  int positions_stride;  // rows in each block of positions
};

// Where 16-byte chunk `chunk` of a row lies, swizzled so that ldmatrix finds 8 rows in 8 different bank groups.
template <int ROW_BYTES> DEVICE u32 swizzled(int row, int chunk) {
  constexpr int CHUNKS = ROW_BYTES / 16;
  return row * ROW_BYTES + (chunk ^ row / (8 / CHUNKS) % CHUNKS) * 16;
}

// How the threads share the copying of ROWS rows of a stage. Each keeps to one column of chunks.
template <int ROWS, int ROW_BYTES> struct CopyShare {
  static constexpr int SLICE_CHUNKS = ROW_BYTES / 16;
  static constexpr int ROWS_AT_ONCE = THREADS / (DEPTH * SLICE_CHUNKS);
  static constexpr int COUNT = ceil_div(ROWS, ROWS_AT_ONCE);

  static DEVICE int chunk() { return threadIdx.x % SLICE_CHUNKS; }
  static DEVICE int slice() { return threadIdx.x / SLICE_CHUNKS % DEPTH; }
  static DEVICE int row(int i) { return i * ROWS_AT_ONCE + threadIdx.x / (DEPTH * SLICE_CHUNKS); }
  static DEVICE bool has(int i) { return (i + 1) * ROWS_AT_ONCE <= ROWS || row(i) < ROWS; }
  static DEVICE u32 offset(int i) { return slice() * SLICE_BYTES + swizzled<ROW_BYTES>(row(i), chunk()); }
};

// Copies the stages of one tile in order. Rows past an edge repeat the last one, and are never written out.
class Loader {
 public:
  DEVICE Loader(const Params& params, Corner corner)
      : params(params), slices(params.problem.taps * params.problem.tap_features / SLICE_FEATURES),
        corner(corner), feature(Tokens::slice() * SLICE_FEATURES) {
#pragma unroll
    for (int i = 0; i < Weights::COUNT; i++) weight_rows[i] = weight_row(Weights::row(i));
#pragma unroll
    for (int i = 0; i < Tokens::COUNT; i++) {
      tokens[i] = min(corner.token + Tokens::row(i), params.problem.tokens - 1);
      if constexpr (SOURCE == IMAGE_CODES) origins[i] = window_origin(params.problem, tokens[i]);
    }
  }

  DEVICE void copy_next(u32 stage) {
    if (const int slice = next_slice + Weights::slice(); slice < slices) {
      const i8* column = params.weights[corner.layer] + slice * WEIGHT_ROW_BYTES + Weights::chunk() * 16;
#pragma unroll
      for (int i = 0; i < Weights::COUNT; i++)
        if (Weights::has(i)) copy_async(stage + Weights::offset(i), column + i64(weight_rows[i]) * (slices * WEIGHT_ROW_BYTES));
    }
    if constexpr (SPARSE) copy_positions(stage + POSITIONS_OFFSET);
    if (SOURCE != OWN_CODES && next_slice + Tokens::slice() < slices) copy_tokens(stage + WEIGHT_BYTES);
    commit_copies();
    next_slice += DEPTH;
  }

  const Params& params;
  const int slices;

 private:
  using Weights = CopyShare<TILE_ROWS, WEIGHT_ROW_BYTES>;
  using Tokens = CopyShare<TILE_TOKENS, SLICE_FEATURES>;

  const Corner corner;
  int next_slice = 0;
  int feature, tap_x = 0, tap_y = 0;  // of this thread's next activations
  int weight_rows[Weights::COUNT];
  int tokens[Tokens::COUNT];
  WindowOrigin origins[Tokens::COUNT];

  DEVICE int weight_row(int row) const {
    const int channels = params.problem.channels;
    return min(corner.channel + row % TEAM_CHANNELS, channels - 1) + (GEGLU && row >= TEAM_CHANNELS ? channels : 0);
  }

  DEVICE void copy_positions(u32 destination) const {
#pragma unroll
    for (int i = 0; i < ceil_div(DEPTH * TILE_ROWS, THREADS); i++) {
      const int row = (i * THREADS + threadIdx.x) % TILE_ROWS, slice = (i * THREADS + threadIdx.x) / TILE_ROWS;
      if (slice < DEPTH && next_slice + slice < slices)
        copy_async<8>(destination + slice * SLICE_BYTES + row * 8,
                      params.positions[corner.layer] + i64(next_slice + slice) * params.positions_stride + weight_row(row));
    }
  }

  DEVICE void copy_tokens(u32 destination) {
    const Window& window = params.problem.window;
    const int tap_features = params.problem.tap_features;
    if constexpr (SOURCE == IMAGE_CODES)
      for (; feature >= tap_features; feature -= tap_features)
        if (++tap_x == window.taps_x) tap_x = 0, tap_y++;
    const i8* column = params.codes + feature + Tokens::chunk() * 16;
#pragma unroll
    for (int i = 0; i < Tokens::COUNT; i++) {
      int row = tokens[i];
      bool inside = true;
      if constexpr (SOURCE == IMAGE_CODES) {
        const int y = origins[i].y + tap_y * window.dilation_y, x = origins[i].x + tap_x * window.dilation_x;
        inside = u32(y) < window.height && u32(x) < window.width;
        row = inside ? (origins[i].image * window.height + y) * window.width + x : 0;
      }
      if (Tokens::has(i)) copy_async(destination + Tokens::offset(i), column + i64(row) * tap_features, inside);
    }
    feature += DEPTH * SLICE_FEATURES;
  }
};

// `tokens` is the address of the team's first row of activations in this slice.
DEVICE void multiply_slice(Sums& sums, u32 slice, u32 tokens) {
  constexpr int STEPS = WEIGHT_ROW_BYTES / 32;
  const int lane = threadIdx.x % 32, warp_row = threadIdx.x % TEAM_THREADS / 32 * 16;
  u32 a[STEPS][BLOCKS][4], positions[BLOCKS];
#pragma unroll
  for (int step = 0; step < STEPS; step++)
#pragma unroll
    for (int block = 0; block < BLOCKS; block++) {
      const u32 block_offset = 64 * block * WEIGHT_ROW_BYTES;
      load_matrices(a[step][block], slice + block_offset + swizzled<WEIGHT_ROW_BYTES>(warp_row + lane % 16, 2 * step + lane / 16));
      if constexpr (SPARSE)
        positions[block] = load_shared(slice + POSITIONS_OFFSET + (64 * block + warp_row + lane % 2 * 8 + lane / 4) * 8 + (lane & 2) * 2);
    }
#pragma unroll
  for (int j = 0; j < TEAM_TOKENS / 8; j++) {
    u32 b[4];
    load_matrices(b, tokens + 8 * j * SLICE_FEATURES + swizzled<SLICE_FEATURES>(lane % 8, lane / 8));
#pragma unroll
    for (int step = 0; step < STEPS; step++)
#pragma unroll
      for (int block = 0; block < BLOCKS; block++) {
        auto& group = reinterpret_cast<int(&)[4]>(sums[block][4 * j]);
        if constexpr (SPARSE) mma_int8_sparse(group, a[step][block], b, positions[block]);
        else mma_int8(group, a[step][block], b[2 * step], b[2 * step + 1]);
      }
  }
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void gemm_sm80(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) u8 shared[];
  __shared__ __align__(8) float own_scales[TILE_TOKENS];
  __shared__ float scratch[THREADS / 32];
  const u32 ring = shared_address(shared), own_codes = ring + STAGES * STAGE_BYTES;
  const int team = threadIdx.x / TEAM_THREADS;
  const Corner corner = corner_of<TEAM_CHANNELS, TILE_TOKENS>(params.problem, tile_at(params.problem, blockIdx.x));
  Loader loader(params, corner);
  wait_for_previous_kernel();
  allow_next_kernel();

#pragma unroll 1
  for (int stage = 0; stage < STAGES - 1; stage++) loader.copy_next(ring + stage * STAGE_BYTES);
  const Epilogue epilogue(params.problem, {corner.layer, corner.channel, corner.token + team * TEAM_TOKENS});
  if constexpr (SOURCE == OWN_CODES)
    quantize_tile<THREADS, TILE_TOKENS>(params.problem.rows, corner.token, own_scales, scratch, [&](int token, int column) {
      return own_codes + column / SLICE_FEATURES * TOKEN_BYTES + swizzled<SLICE_FEATURES>(token, column / 16 % 4) + column % 16;
    });

  Sums sums = {};
  int reading = 0, writing = STAGES - 1;
  for (int first_slice = 0; first_slice < loader.slices; first_slice += DEPTH) {
    wait_for_copies<STAGES - 2>();
    // This stage has arrived for all threads, and all have left the one before, which can be filled again.
    __syncthreads();
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
      const u32 slice = ring + reading * STAGE_BYTES + i * SLICE_BYTES;
      const u32 tokens = SOURCE == OWN_CODES ? own_codes + (first_slice + i) * TOKEN_BYTES : slice + WEIGHT_BYTES;
      if (i == 0 || first_slice + i < loader.slices) multiply_slice(sums, slice, tokens + team * TEAM_TOKENS * SLICE_FEATURES);
      // After the first multiplications are under way, so that the tensor cores do not wait for the addresses.
      if (i == 0) loader.copy_next(ring + writing * STAGE_BYTES);
    }
    writing = reading;
    reading = reading + 1 == STAGES ? 0 : reading + 1;
  }
  __syncthreads();
  epilogue.write(sums, reinterpret_cast<EpilogueStorage*>(shared)[team], own_scales + team * TEAM_TOKENS, TEAM_BARRIER + team);
}
