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
// Half a line of padding puts the two slices that one 128-byte run fills into different banks.
constexpr int SLICE_BYTES = POSITIONS_OFFSET + (SPARSE ? TILE_ROWS * 8 : 0) + 64;
constexpr int STAGE_BYTES = DEPTH * SLICE_BYTES;
// The epilogue takes over the ring.
static_assert(STAGES * STAGE_BYTES >= TEAMS * sizeof(EpilogueStorage));

constexpr int TEAM_BARRIER = 2;

struct Params {
  Problem problem;
  const i8* weights[LAYERS];
  const u64* positions[LAYERS];
  const i8* codes;
  int positions_strides[LAYERS];  // rows in each block of positions
};

// Where 16-byte chunk `chunk` of a row lies, swizzled so that ldmatrix finds 8 rows in 8 different bank groups.
template <int ROW_BYTES>
DEVICE u32 swizzled(int row, int chunk) {
  constexpr int CHUNKS = ROW_BYTES / 16;
  return row * ROW_BYTES + (chunk ^ row / (8 / CHUNKS) % CHUNKS) * 16;
}

// How the threads share the copying of ROWS rows of a stage. Each keeps to one column of chunks.
template <int ROWS, int ROW_BYTES>
struct CopyShare {
  static constexpr int SLICE_CHUNKS = ROW_BYTES / 16;
  static constexpr int ROWS_AT_ONCE = THREADS / (DEPTH * SLICE_CHUNKS);
  static constexpr int COUNT = ceil_div(ROWS, ROWS_AT_ONCE);

  static DEVICE int chunk() { return threadIdx.x % SLICE_CHUNKS; }
  static DEVICE int slice() { return threadIdx.x / SLICE_CHUNKS % DEPTH; }
  static DEVICE int row(int i) { return i * ROWS_AT_ONCE + threadIdx.x / (DEPTH * SLICE_CHUNKS); }
  static DEVICE bool has(int i) { return (i + 1) * ROWS_AT_ONCE <= ROWS || row(i) < ROWS; }
  static DEVICE u32 offset(int i) { return slice() * SLICE_BYTES + swizzled<ROW_BYTES>(row(i), chunk()); }
};

// Copies the stages of one tile in order. Weight rows past the edge repeat the last one, and are never written out.
// Slices past the end are zeros, so that the main loop needs no branch.
class Loader {
 public:
  DEVICE Loader(const Params& params, Corner corner)
      : params(params),
        slices(params.problem.taps * params.problem.tap_features / SLICE_FEATURES),
        corner(corner),
        feature(Tokens::slice() * SLICE_FEATURES) {
#pragma unroll
    for (int i = 0; i < Weights::COUNT; i++) weight_rows[i] = weight_row(Weights::row(i));
#pragma unroll
    for (int i = 0; i < Tokens::COUNT; i++) {
      tokens[i] = min(corner.token + Tokens::row(i), params.problem.tokens - 1);
      if constexpr (SOURCE == IMAGE_CODES) origins[i] = window_origin(params.problem, tokens[i]);
    }
  }

  DEVICE void copy_next(u32 stage) {
    const int slice = next_slice + Weights::slice();
    const u32 column = slice * WEIGHT_ROW_BYTES + Weights::chunk() * 16;
#pragma unroll
    for (int i = 0; i < Weights::COUNT; i++)
      if (Weights::has(i))
        copy_async(
            stage + Weights::offset(i),
            params.weights[layer_of(Weights::row(i))] + column + u64(weight_rows[i]) * u32(slices * WEIGHT_ROW_BYTES),
            slice < slices);
    if constexpr (SPARSE) copy_positions(stage + POSITIONS_OFFSET);
    if constexpr (SOURCE != OWN_CODES) copy_tokens(stage + WEIGHT_BYTES);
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
  u32 weight_rows[Weights::COUNT];
  int tokens[Tokens::COUNT];
  WindowOrigin origins[Tokens::COUNT];

  DEVICE int layer_of(int row) const { return GATED ? row >= TEAM_CHANNELS : corner.layer; }

  DEVICE int weight_row(int row) const {
    const Output& output = params.problem.outputs[layer_of(row)];
    return min(corner.channel + row % TEAM_CHANNELS, output.channels - 1) + (GATED ? output.first_row : 0);
  }

  DEVICE void copy_positions(u32 destination) const {
#pragma unroll
    for (int i = 0; i < ceil_div(DEPTH * TILE_ROWS, THREADS); i++) {
      const int row = (i * THREADS + threadIdx.x) % TILE_ROWS, slice = (i * THREADS + threadIdx.x) / TILE_ROWS;
      if ((i + 1) * THREADS <= DEPTH * TILE_ROWS || slice < DEPTH)
        copy_async<8>(destination + slice * SLICE_BYTES + row * 8,
                      params.positions[layer_of(row)] +
                          i64(next_slice + slice) * params.positions_strides[layer_of(row)] + weight_row(row),
                      next_slice + slice < slices);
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
      u32 row = tokens[i];
      // Reading the last token again for each row past the edge would queue all blocks on one line of L2.
      bool inside = next_slice + Tokens::slice() < slices && Tokens::row(i) < params.problem.tokens - corner.token;
      if constexpr (SOURCE == IMAGE_CODES) {
        const int y = origins[i].y + tap_y * window.dilation_y, x = origins[i].x + tap_x * window.dilation_x;
        inside = inside && u32(y) < window.height && u32(x) < window.width;
        row = inside ? (origins[i].image * window.height + y) * window.width + x : 0;
      }
      if (Tokens::has(i)) copy_async(destination + Tokens::offset(i), column + u64(row) * u32(tap_features), inside);
    }
    feature += DEPTH * SLICE_FEATURES;
  }
};

// A warp's operands for half of a slice. One half is loaded while the other is multiplied. Dense halves split
// the features; a 2:4 instruction spans the whole slice, so there they split the tokens.
struct Operands {
  static constexpr int GROUPS = TEAM_TOKENS / 8, LOADS = ceil_div(GROUPS, 2);
  u32 a[BLOCKS][4];
  u32 positions[BLOCKS];
  u32 b[LOADS][4];

  // `tokens` is the address of the team's first row of activations in this slice.
  template <int HALF>
  DEVICE void load(u32 slice, u32 tokens, const Operands& other_half) {
    const int lane = threadIdx.x % 32, warp_row = threadIdx.x % TEAM_THREADS / 32 * 16;
#pragma unroll
    for (int block = 0; block < BLOCKS; block++) {
      if constexpr (SPARSE && HALF == 1) {
#pragma unroll
        for (int i = 0; i < 4; i++) a[block][i] = other_half.a[block][i];
        positions[block] = other_half.positions[block];
      } else {
        const u32 rows = slice + 64 * block * WEIGHT_ROW_BYTES;
        load_matrices(a[block], rows + swizzled<WEIGHT_ROW_BYTES>(warp_row + lane % 16, 2 * HALF + lane / 16));
        const int row = 64 * block + warp_row + lane % 2 * 8 + lane / 4;
        if constexpr (SPARSE)
          positions[block] = valid_positions(load_shared(slice + POSITIONS_OFFSET + row * 8 + (lane & 2) * 2));
      }
    }
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
      if constexpr (SPARSE) {
        if (const int group = HALF * LOADS + i; group < GROUPS)
          load_matrices(b[i], tokens + 8 * group * SLICE_FEATURES + swizzled<SLICE_FEATURES>(lane % 8, lane / 8));
      } else {
        const int row = lane % 8 + (2 * i + 1 < GROUPS ? lane / 16 * 8 : 0);
        load_matrices(b[i], tokens + 16 * i * SLICE_FEATURES + swizzled<SLICE_FEATURES>(row, 2 * HALF + lane / 8 % 2));
      }
    }
  }

  template <int HALF>
  DEVICE void multiply(Sums& sums) const {
#pragma unroll
    for (int i = 0; i < (SPARSE ? min(LOADS, GROUPS - HALF * LOADS) : GROUPS); i++)
#pragma unroll
      for (int block = 0; block < BLOCKS; block++) {
        auto& group = reinterpret_cast<int(&)[4]>(sums[block][4 * (SPARSE ? HALF * LOADS + i : i)]);
        if constexpr (SPARSE) mma_int8_sparse(group, a[block], b[i], positions[block]);
        else mma_int8(group, a[block], b[i / 2][i % 2 * 2], b[i / 2][i % 2 * 2 + 1]);
      }
  }
};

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
    quantize_tile<THREADS, TILE_TOKENS>(params.problem.rows, corner.token, own_scales, scratch,
                                        [&](int token, int column) {
                                          return own_codes + column / SLICE_FEATURES * TOKEN_BYTES +
                                                 swizzled<SLICE_FEATURES>(token, column / 16 % 4) + column % 16;
                                        });

  auto tokens_of = [&](u32 slice, int index) {
    const u32 tile =
        SOURCE == OWN_CODES ? own_codes + min(index, loader.slices - 1) * TOKEN_BYTES : slice + WEIGHT_BYTES;
    return tile + team * TEAM_TOKENS * SLICE_FEATURES;
  };
  Sums sums = {};
  // A slice's second half is multiplied only after the next barrier, which gives the tensor cores work
  // while that stage's first operands load. Before the first slice it is zeros.
  Operands first, second = {};
  for (u32& positions : second.positions) positions = valid_positions(0);
  u32 reading = ring, writing = ring + (STAGES - 1) * STAGE_BYTES;
#pragma unroll 1
  for (int first_slice = 0; first_slice < loader.slices; first_slice += DEPTH) {
    wait_for_copies<STAGES - 2>();
    // This stage has arrived for all threads, and all have read the one before, which can be filled again.
    __syncthreads();
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
      const u32 slice = reading + i * SLICE_BYTES, tokens = tokens_of(slice, first_slice + i);
      first.load<0>(slice, tokens, second);
      second.multiply<1>(sums);
      second.load<1>(slice, tokens, first);
      if (i == 0) loader.copy_next(writing);
      first.multiply<0>(sums);
    }
    writing = reading;
    reading = reading == ring + (STAGES - 1) * STAGE_BYTES ? ring : reading + STAGE_BYTES;
  }
  second.multiply<1>(sums);
  wait_for_copies<0>();
  __syncthreads();
  epilogue.write(sums, reinterpret_cast<EpilogueStorage*>(shared)[team], own_scales + team * TEAM_TOKENS,
                 TEAM_BARRIER + team);
}
