// One projection of the experts for any number of tokens. A block takes some channels of one group of `sort.cu`.
//
// Each warp has two bands, which are a gate's two sources or else neighbours. A stage brings it DEPTH slices of each,
// and gathers the SPLITS * DEPTH slices of the group's tokens that the block needs for those. With few tokens, blocks
// are small and many, so that some always wait for memory. With WGMMA, Hopper's warpgroups multiply.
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

// Weights go to registers at once, so they need one stage fewer under WGMMA.
constexpr int BAND_BYTES = DEPTH * Kind::SLOT_BYTES, WARP_BYTES = 2 * BAND_BYTES, WEIGHT_STAGES = AHEAD + 1;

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

// A stage takes this many 16-byte chunks of each token, and the threads copy this many tokens at once.
constexpr int CHUNKS = 8 * STAGE_SLICES, TOKENS_AT_ONCE = THREADS / CHUNKS, PASSES = ceil_div(TOKENS, TOKENS_AT_ONCE);
static_assert(THREADS % CHUNKS == 0 && TOKENS <= THREADS);

// A group's picks, and where their inputs start, in chunks.
struct Members {
  int picks[TOKENS];
  u32 starts[TOKENS];
};

// Starts to copy a stage. What lies past the end of a row loads as zeros, and rows past `count` stay as they are.
DEVICE void gather_stage(const Params& params, const Members& members, int count, int stage, u32 destination) {
  const u32 chunk = threadIdx.x % CHUNKS, first = threadIdx.x / CHUNKS, offset = (stage * CHUNKS + chunk) * 16;
  const u8* const source = kept(params.input + offset);
  destination = kept(destination + chunk / 8 * TOKENS * SLICE_BYTES + first * SLICE_BYTES);
  const int left = kept(count - first);
  // These are read first, since no load can pass a copy.
  u32 starts[PASSES];
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++) {
    const u32 token = first + pass * TOKENS_AT_ONCE;
    starts[pass] = members.starts[TOKENS % TOKENS_AT_ONCE ? min(token, TOKENS - 1) : token];
  }
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++) {
    const u32 ahead = pass * TOKENS_AT_ONCE, place = chunk % 8 ^ (first + ahead % 8) % 8;
    const u8* const row = kept(source + u64(starts[pass]) * 16);
    if (int(ahead) < left) copy_async(destination + place * 16 + ahead * SLICE_BYTES, row, offset < params.input_bytes);
  }
}

#if WGMMA
// Each band is unpacked while the one before it is multiplied, so two sets of registers take turns.
DEVICE void multiply_bands(Sums& sums, u32 slots, int slice, u32 rows, int) {
  const u64 tokens = matrix_descriptor<SLICE_BYTES>(rows);
#pragma unroll
  for (int band = 0; band < 2; band++) {
    u32 fragments[4][4];
    Kind::unpack(slots + band * BAND_BYTES, slice, fragments);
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
DEVICE void multiply_bands(Sums& sums, u32 slots, int slice, u32 rows, int count) {
  u32 fragments[2][4][4], tokens[2][4];
  if constexpr (TOKENS > 8)
    Kind::unpack(slots, slice, fragments[0]), Kind::unpack(slots + BAND_BYTES, slice, fragments[1]);
#pragma unroll
  for (int j = 0; j < TOKENS / 8; j++) {
    if (j && 8 * j >= count) break;
    load_tokens(tokens, rows + 8 * j * SLICE_BYTES);
#pragma unroll
    for (int band = 0; band < 2; band++) {
      auto& own = reinterpret_cast<Total(&)[4]>(sums[band][4 * j]);
      if constexpr (TOKENS > 8) multiply_fragments(own, fragments[band], tokens);
      else multiply_slot(own, slots + band * BAND_BYTES, slice, tokens);
    }
  }
}
#endif

// Adds up the splits in a fixed order. True in the warps that then have the sums.
DEVICE bool gather_splits(Sums& sums, u8* shared, int unit, int split) {
  static_assert((SPLITS - 1) * UNITS * TOKENS * 128 <= STAGE_BYTES + THREADS / 32 * WARP_BYTES,
                "the parts replace a stage");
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

// The compiler would turn an ordinary condition into a branch around all that leads up to the store.
DEVICE void store_if(bool wanted, Element* destination, u32 pair) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b32 [%0], %1;}" ::"l"(destination), "r"(pair),
               "r"(int(wanted)));
}

DEVICE void store_if(bool wanted, Element* destination, Element value) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b16 [%0], %1;}" ::"l"(destination), "h"(value.bits),
               "r"(int(wanted)));
}

// Straight from the registers: the eight lanes that share a token fill a whole 32-byte sector.
DEVICE void write_sums(const Params& params, const Members& members, int count, int unit_channel, const Sums& sums,
                       const Finish (&finishes)[2]) {
  const int channels = params.projection.channels, channel = unit_channel + lane() / 4 * 2;
#pragma unroll
  for (int i = 0; i < TOKENS / 4; i++) {
    const int token = i / 2 * 8 + lane() % 4 * 2 + i % 2, place = i / 2 * 4 + i % 2;
    // Only the stores depend on this, so that the arithmetic of several tokens can overlap.
    const int end = token < count ? channels : 0;
    const int pick = members.picks[token];
    const float scale = Kind::ROUNDS ? params.token_scales[pick] : 1;
    Element* const row = params.output + i64(pick) * (channels >> CLAMPED);
    auto finished = [&](int band) { return finishes[band](sums[band][place], sums[band][place + 2], scale); };
#pragma unroll
    for (int band = 0; band < 2 / SOURCES; band++) {
      const int column = channel + band * BAND;
      float2 pair = finished(band);
      if constexpr (SOURCES == 2) pair = {gated(pair.x, finished(1).x), gated(pair.y, finished(1).y)};
      if constexpr (CLAMPED) store_if(column < end, row + column / 2, from_float<Element>(gated(pair.x, pair.y)));
      else store_if(column < end, row + column, pack_pair<Element>(pair.x, pair.y));
    }
  }
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT) void by_expert(const __grid_constant__ Params params) {
  // The stages come first, for the alignment of their swizzle.
  extern __shared__ __align__(1024) u8 shared[];
  const Projection& projection = params.projection;
  const int slice_count = ceil_div(projection.features, Kind::SLICE_FEATURES),
            stages = ceil_div(slice_count, STAGE_SLICES);
  const u32 weight_ring = min(STAGES, stages) * STAGE_BYTES;
  Members& members =
      *reinterpret_cast<Members*>(shared + weight_ring + min(WEIGHT_STAGES, stages) * THREADS / 32 * WARP_BYTES);
  // Through a shuffle, so that the compiler knows it to be uniform.
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), unit = warp % UNITS, split = warp / UNITS;
  if constexpr (!EARLY) {
    prefetch_table(projection);
    wait_for_previous_kernel();
  }
  allow_next_kernel();
  const int4 group = __ldcg(params.groups + blockIdx.x / params.channel_tiles);
  const int count = group.z, channel = (blockIdx.x % params.channel_tiles * UNITS + unit) * UNIT_CHANNELS;
  if (count == 0) return;

  const int pick = threadIdx.x < count ? __ldcg(params.order + group.y + threadIdx.x) : 0;
  const Weights first = projection.table[group.x * SOURCES], second = projection.table[group.x * SOURCES + SOURCES - 1];
  const int second_channel = channel + UNIT_CHANNELS - BAND;
  const Kind bands[2] = {{projection, first, channel}, {projection, second, second_channel}};
  const u32 own_ring = kept(shared_address(shared) + weight_ring + warp * WARP_BYTES);
  auto slots_of = [&](u32 stage) { return own_ring + stage % WEIGHT_STAGES * (THREADS / 32 * WARP_BYTES); };
  auto fetch = [&](int stage) {
    if (stage >= stages) return;
#pragma unroll
    for (int band = 0; band < 2; band++)
      bands[band].fetch<DEPTH>(slots_of(stage) + band * BAND_BYTES, stage * STAGE_SLICES + split * DEPTH);
  };
#pragma unroll
  for (int stage = 0; stage < AHEAD; stage++) fetch(stage);
  const Finish finishes[2] = {{projection, first, channel + lane() / 4 * 2},
                              {projection, second, second_channel + lane() / 4 * 2}};
  if (threadIdx.x < TOKENS)
    members.picks[threadIdx.x] = pick,
    members.starts[threadIdx.x] = u32(pick) / params.picks_a_row * (params.input_bytes / 16);
  if constexpr (EARLY) wait_for_previous_kernel();
  __syncthreads();

  auto address_of = [&](u32 stage) { return shared_address(shared) + stage % STAGES * STAGE_BYTES; };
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
    if (!WGMMA) fetch(stage + AHEAD), gather(stage + AHEAD);
#pragma unroll
    for (int slot = 0; slot < DEPTH; slot++) {
      const int slice = split * DEPTH + slot;
      if (WGMMA || stage * STAGE_SLICES + slice < slice_count)
        multiply_bands(sums, slots_of(stage) + slot * Kind::SLOT_BYTES, stage * STAGE_SLICES + slice,
                       address_of(stage) + slice * TOKENS * SLICE_BYTES, count);
      // Here the tensor cores have work for the time that this takes.
      if (WGMMA && slot == 0) fetch(stage + AHEAD), gather(stage + AHEAD);
    }
  }
#if WGMMA
  wgmma_wait<0>();
  pin_registers(sums[0]), pin_registers(sums[1]);
#endif
  if (SPLITS == 1 || gather_splits(sums, shared, unit, split))
    write_sums(params, members, count, channel, sums, finishes);
}
