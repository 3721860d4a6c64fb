// One projection of the experts for any number of tokens. A block takes some channels of one group of `sort.cu`.
//
// Each warp has two bands, which are a gate's two sources or else neighbours, and keeps DEPTH slices of each on their
// way to its registers. The group's tokens are gathered into shared memory in stages of SPLITS * DEPTH slices. With few
// tokens, blocks are small and many, so that some always wait for memory. With WGMMA, Hopper's warpgroups multiply.
//
// If the kernel in front ran after the groups were sorted, EARLY fetches the first weights while that one still runs.
//
// Macros: UNITS warps along the channels, by SPLITS along K; TOKENS in a group; DEPTH; STAGES; RESIDENT blocks on a
// multiprocessor; WGMMA, for which generated.cuh has `multiply`; EARLY; those of bands.cuh.
#include "bands.cuh"
#if WGMMA
#include "sm90.cuh"
#include "generated.cuh"
#endif

constexpr int THREADS = 32 * UNITS * SPLITS;
constexpr int UNIT_CHANNELS = 2 / SOURCES * BAND;
constexpr int STAGE_SLICES = SPLITS * DEPTH, STAGE_BYTES = STAGE_SLICES * TOKENS * SLICE_BYTES;
// The stages that are on their way. A wgmma may still read the one before the present.
constexpr int AHEAD = STAGES - 1 - WGMMA;

// In each band, lane 4g + t holds sums[4j + 2h + e] for channel 2g + h and token 8j + 2t + e.
using Sums = Total[2][TOKENS / 2];

struct Params {
  Projection projection;
  const int4* groups;
  const int* order;
  const u8* input;            // [picks / picks_a_row, input_bytes]
  const float* token_scales;  // [picks], for a kind that rounds its inputs
  Element* output;            // [picks, outputs]
  int input_bytes, picks_a_row, channel_tiles;
};

// A group's picks, and where their inputs lie.
struct Members {
  int picks[TOKENS], rows[TOKENS];
};

// Starts to copy a stage. What lies past the end of a row loads as zeros, and rows past `count` stay as they are.
DEVICE void gather_stage(const Params& params, const Members& members, int count, int stage, u32 destination) {
  const int chunk = threadIdx.x % 8;
#pragma unroll
  for (int first = 0; first < STAGE_SLICES * TOKENS; first += THREADS / 8) {
    const u32 row = first + threadIdx.x / 8, token = row % TOKENS;
    const int offset = (stage * STAGE_SLICES + row / TOKENS) * SLICE_BYTES + chunk * 16;
    if (token < count && (STAGE_SLICES * TOKENS % (THREADS / 8) == 0 || row < STAGE_SLICES * TOKENS))
      copy_async(destination + row * SLICE_BYTES + (chunk ^ Kind::swizzle(token)) * 16,
                 params.input + i64(members.rows[token]) * params.input_bytes + offset, offset < params.input_bytes);
  }
}

#if WGMMA
// Each band is unpacked while the one before it is multiplied, so two sets of registers take turns.
DEVICE void multiply_bands(Sums& sums, const Kind::Slice (&slices)[2], u32 rows, int) {
  const u64 tokens = matrix_descriptor<SLICE_BYTES>(rows);
#pragma unroll
  for (int band = 0; band < 2; band++) {
    u32 fragments[4][4];
    Kind::unpack(slices[band], fragments);
#pragma unroll
    for (int i = 0; i < 4; i++) pin_registers(fragments[i]);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; i++) multiply(sums[band], fragments[i], tokens + 2 * i, true);
    wgmma_commit();
    wgmma_wait<1>();
  }
}
#else
DEVICE void multiply_bands(Sums& sums, const Kind::Slice (&slices)[2], u32 rows, int count) {
  u32 fragments[2][4][4], tokens[2][4];
  Kind::unpack(slices[0], fragments[0]), Kind::unpack(slices[1], fragments[1]);
#pragma unroll
  for (int j = 0; j < TOKENS / 8; j++) {
    if (j && 8 * j >= count) break;
    Kind::load_tokens(tokens, rows + 8 * j * SLICE_BYTES, true);
#pragma unroll
    for (int band = 0; band < 2; band++)
      multiply_slice(reinterpret_cast<Total(&)[4]>(sums[band][4 * j]), fragments[band], tokens);
  }
}
#endif

// Adds up the splits in a fixed order. True in the warps that then have the sums.
DEVICE bool gather_splits(Sums& sums, u8* shared, int unit, int split) {
  static_assert((SPLITS - 1) * UNITS <= STAGE_SLICES, "the parts take the place of a stage");
  auto* parts = reinterpret_cast<Total(*)[UNITS][TOKENS][32]>(shared);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < TOKENS; i++)
    if (split) parts[split - 1][unit][i][lane()] = sums[i % 2][i / 2];
  __syncthreads();
  if (split) return false;
#pragma unroll
  for (int i = 0; i < (SPLITS - 1) * TOKENS; i++)
    sums[i % 2][i % TOKENS / 2] += parts[i / TOKENS][unit][i % TOKENS][lane()];
  return true;
}

// Straight from the registers: the eight lanes that share a token fill a whole 32-byte sector.
DEVICE void write_sums(const Params& params, const Members& members, int count, int unit_channel, const Sums& sums,
                       const Finish (&finishes)[2]) {
  const int channels = params.projection.channels, channel = unit_channel + lane() / 4 * 2;
#pragma unroll
  for (int i = 0; i < TOKENS / 4; i++) {
    const int token = i / 2 * 8 + lane() % 4 * 2 + i % 2, place = i / 2 * 4 + i % 2;
    if (token >= count) continue;
    const int pick = members.picks[token];
    const float scale = Kind::ROUNDS ? params.token_scales[pick] : 1;
    Element* const row = params.output + i64(pick) * (channels >> CLAMPED);
    auto finished = [&](int band) { return finishes[band](sums[band][place], sums[band][place + 2], scale); };
#pragma unroll
    for (int band = 0; band < 2 / SOURCES; band++) {
      const int column = channel + band * BAND;
      float2 pair = finished(band);
      if constexpr (SOURCES == 2) pair = {gated(pair.x, finished(1).x), gated(pair.y, finished(1).y)};
      if (column < channels && CLAMPED) row[column / 2] = from_float<Element>(gated(pair.x, pair.y));
      if (column < channels && !CLAMPED) *reinterpret_cast<u32*>(row + column) = pack_pair<Element>(pair.x, pair.y);
    }
  }
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT) void by_expert(const __grid_constant__ Params params) {
  // The stages come first, for the alignment of their swizzle.
  extern __shared__ __align__(1024) u8 shared[];
  const Projection& projection = params.projection;
  const int slice_count = ceil_div(projection.features, Kind::SLICE_FEATURES),
            stages = ceil_div(slice_count, STAGE_SLICES);
  Members& members = *reinterpret_cast<Members*>(shared + min(STAGES, stages) * STAGE_BYTES);
  // Through a shuffle, so that the compiler knows it to be uniform.
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), unit = warp % UNITS, split = warp / UNITS;
  if constexpr (!EARLY) wait_for_previous_kernel();
  allow_next_kernel();
  const int4 group = __ldcg(params.groups + blockIdx.x / params.channel_tiles);
  const int count = group.z, channel = (blockIdx.x % params.channel_tiles * UNITS + unit) * UNIT_CHANNELS;
  if (count == 0) return;

  const int pick = threadIdx.x < count ? __ldcg(params.order + group.y + threadIdx.x) : 0;
  const Weights &first = projection.table[group.x * SOURCES], &second = (&first)[SOURCES - 1];
  const int second_channel = channel + UNIT_CHANNELS - BAND;
  const Kind bands[2] = {{projection, first, channel}, {projection, second, second_channel}};
  Kind::Slice slices[DEPTH][2];
  auto fetch = [&](int slot, int stage) {
#pragma unroll
    for (int band = 0; band < 2; band++)
      slices[slot][band] = bands[band].load(stage * STAGE_SLICES + split * DEPTH + slot);
  };
#pragma unroll
  for (int slot = 0; slot < DEPTH; slot++) fetch(slot, 0);
  const Finish finishes[2] = {{projection, first, channel}, {projection, second, second_channel}};
  static_assert(TOKENS <= THREADS);
  if (threadIdx.x < TOKENS) members.picks[threadIdx.x] = pick, members.rows[threadIdx.x] = pick / params.picks_a_row;
  if constexpr (EARLY) wait_for_previous_kernel();
  __syncthreads();

  auto address_of = [&](int stage) { return shared_address(shared) + stage % STAGES * STAGE_BYTES; };
  auto gather = [&](int stage) {
    if (stage < stages) gather_stage(params, members, count, stage, address_of(stage));
    commit_copies();
  };
#pragma unroll
  for (int stage = 0; stage < AHEAD; stage++) gather(stage);
  Sums sums = {};
#if WGMMA
  pin_registers(sums[0]), pin_registers(sums[1]);
#endif
  for (int stage = 0; stage < stages; stage++) {
    wait_for_copies<AHEAD - 1>();
#if WGMMA
    fence_async_proxy();
#endif
    __syncthreads();
    gather(stage + AHEAD);
#pragma unroll
    for (int slot = 0; slot < DEPTH; slot++) {
      const int slice = split * DEPTH + slot;
      if (WGMMA || stage * STAGE_SLICES + slice < slice_count)
        multiply_bands(sums, slices[slot], address_of(stage) + slice * TOKENS * SLICE_BYTES, count);
      fetch(slot, stage + 1);
    }
  }
#if WGMMA
  wgmma_wait<0>();
  pin_registers(sums[0]), pin_registers(sums[1]);
#endif
  if (SPLITS == 1 || gather_splits(sums, shared, unit, split))
    write_sums(params, members, count, channel, sums, finishes);
}
