// One projection of the experts for a very few tokens, where the time is mostly latency and so each launch counts.
//
// The first projection takes on the RMSNorm and the choice of experts, and a block has one band of one pick. The second
// COMBINES: a block has one band of all of a token's picks, and adds them to the residual. Each warp takes a share of
// K, and streams it through a ring of its own with DEPTH slices. The grid is [bands, picks or tokens].
//
// The first projection lets the next kernel start only once the router has finished. The second can therefore choose
// the same experts, and fetch their weights, while the first still runs.
//
// Macros: SPLITS warps for each pick; DEPTH; FEATURES; RESIDENT blocks on a multiprocessor; COMBINES; RMS_NORM;
// ROTATES; those of bands.cuh and picks.cuh.
#include "bands.cuh"
#include "int8_codes.cuh"
#include "picks.cuh"

constexpr int ROWS = COMBINES ? PICKS : 1;
constexpr int ROW_THREADS = 32 * SPLITS, THREADS = ROWS * ROW_THREADS;
constexpr int WARP_SLICES = ceil_div(ceil_div(FEATURES, Kind::SLICE_FEATURES), SPLITS);
constexpr int PADDED_FEATURES = SPLITS * WARP_SLICES * Kind::SLICE_FEATURES;
constexpr int ROW_BYTES = SPLITS * WARP_SLICES * SLICE_BYTES;
constexpr int VECTORS = ceil_div(PADDED_FEATURES, VECTOR* ROW_THREADS);

constexpr int SLOT_BYTES = SOURCES * Kind::SLOT_BYTES, RING_BYTES = DEPTH * SLOT_BYTES;

struct Params {
  Projection projection;
  Picks picks;
  const Element* input;        // [tokens, FEATURES], or with COMBINES [tokens * PICKS, FEATURES]
  const Element* norm_weight;  // [FEATURES]
  const Element* addend;       // like the output, or null
  Element* output;             // [tokens * PICKS, outputs], or with COMBINES [tokens, outputs]
  float norm_epsilon, norm_offset;
};

// The part of a token's row that one of ROW_THREADS threads holds.
struct RowPart {
  Vector<Element> vectors[VECTORS];

  static DEVICE int column_of(int v) { return (v * ROW_THREADS + threadIdx.x % ROW_THREADS) * VECTOR; }

  DEVICE void load(const Element* row) {
#pragma unroll
    for (int v = 0; v < VECTORS; v++) vectors[v] = load_vector<true>(row + column_of(v), FEATURES - column_of(v));
  }

  DEVICE void normalize(const RowPart& weight, float epsilon, float offset, float* scratch) {
    float squares = 0;
#pragma unroll
    for (int v = 0; v < VECTORS; v++) squares += sum_of_squares(widened(vectors[v]));
    const float factor = rsqrtf(reduce<ROW_THREADS, THREADS>(squares, scratch, Sum{}) / FEATURES + epsilon);
#pragma unroll
    for (int v = 0; v < VECTORS; v++)
      vectors[v] = narrowed<Element>(normalized(widened(vectors[v]), factor, weight.vectors[v], offset));
  }

  // Writes the row as the tensor cores take it, and returns its scale.
  DEVICE float stage(u8* row, const float* input_scale, float* scratch) const {
    if constexpr (Kind::ROUNDS) {
      float values[VECTORS][VECTOR];
#pragma unroll
      for (int v = 0; v < VECTORS; v++) reinterpret_cast<Vector<float>&>(values[v]) = widened(vectors[v]);
      return round_row<ROW_THREADS, THREADS, true, true, ROTATES>(
          {input_scale, FEATURES, PADDED_FEATURES}, values, scratch, column_of,
          [&](int column, uint2 codes) { *reinterpret_cast<uint2*>(row + column) = codes; });
    } else {
#pragma unroll
      for (int v = 0; v < VECTORS; v++)
        if (column_of(v) < PADDED_FEATURES) *reinterpret_cast<Vector<Element>*>(row + 2 * column_of(v)) = vectors[v];
      return 1;
    }
  }
};

// Each of a band's outputs is the sum of the warps' parts, through the gate if there is one.
DEVICE void write_band(const Params& params, const float (&parts)[THREADS / 32][SOURCES][BAND], i64 offset,
                       Element addend) {
  auto total = [&](int source, int channel) {
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < THREADS / 32; warp++) sum += parts[warp][source][channel];
    return sum;
  };
  const int i = threadIdx.x;
  const float result = CLAMPED        ? gated(total(0, 2 * i), total(0, 2 * i + 1))
                       : SOURCES == 2 ? gated(total(0, i), total(SOURCES - 1, i))
                                      : total(0, i);
  params.output[offset] = from_float<Element>(result + to_float(addend));
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT) void by_token(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) u8 shared[];
  __shared__ __align__(8) float parts[THREADS / 32][SOURCES][BAND], scratch[THREADS / 32];
  const Projection& projection = params.projection;
  // Through a shuffle, so that the compiler knows it to be uniform.
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), row = warp / SPLITS;
  const int token = COMBINES ? blockIdx.y : blockIdx.y / PICKS, place = COMBINES ? row : blockIdx.y % PICKS;
  const int channel = blockIdx.x * BAND, first_slice = warp % SPLITS * WARP_SLICES;
  RowPart input, norm_weight;
  if constexpr (!COMBINES) {
    if constexpr (RMS_NORM) norm_weight.load(params.norm_weight);
    if (const int first = 4 * (blockIdx.x * THREADS + threadIdx.x); first < projection.experts * SOURCES)
      prefetch_to_l2(projection.table + first);
    wait_for_previous_kernel();
    input.load(params.input + i64(token) * FEATURES);
  }
  allow_next_kernel();

  const Pick of_lane = pick_of_lane(params.picks, token);
  const u32 expert = __shfl_sync(ALL_LANES, of_lane.expert, place);
  const bool exists = expert < projection.experts;
  const Weights* entry = projection.table + (exists ? expert : 0) * SOURCES;
  const Weights weights[2] = {entry[0], entry[SOURCES - 1]};
  const Kind bands[2] = {{projection, weights[0], channel}, {projection, weights[1], channel}};
  const u32 ring = shared_address(shared) + warp * RING_BYTES;
  auto fetch = [&](int slot, int slice) {
#pragma unroll
    for (int source = 0; source < SOURCES; source++)
      if (slice < WARP_SLICES)
        bands[source].fetch<1>(ring + slot * SLOT_BYTES + source * Kind::SLOT_BYTES, first_slice + slice);
    commit_copies();
  };
#pragma unroll
  for (int slot = 0; slot < DEPTH; slot++) fetch(slot, slot);
  Finish finishes[SOURCES];
#pragma unroll
  for (int source = 0; source < SOURCES; source++) finishes[source] = Finish(projection, weights[source], channel);
  const float* input_scale = weights[0].input_scale;
  const float pick_weight = COMBINES ? __shfl_sync(ALL_LANES, of_lane.weight, place) : 1;

  if constexpr (COMBINES) {
    if (const int column = threadIdx.x % ROW_THREADS * 32; Kind::ROUNDS && column < FEATURES)
      prefetch_to_l2(input_scale + column);
    wait_for_previous_kernel();
    input.load(params.input + (i64(token) * PICKS + place) * FEATURES);
  }
  const int outputs = projection.channels >> CLAMPED, output = (channel >> CLAMPED) + threadIdx.x;
  const bool writes = threadIdx.x < BAND >> CLAMPED && output < outputs;
  const i64 offset = i64(blockIdx.y) * outputs + output;
  const Element addend = writes && params.addend ? params.addend[offset] : Element{};
  if constexpr (RMS_NORM) input.normalize(norm_weight, params.norm_epsilon, params.norm_offset, scratch);
  u8* const staged = shared + THREADS / 32 * RING_BYTES + row * ROW_BYTES;
  const float token_scale = input.stage(staged, input_scale, scratch);
  __syncthreads();

  Total sums[SOURCES][4] = {};
  const u32 first_input = shared_address(staged) + first_slice * SLICE_BYTES;
  for (int start = 0; start < WARP_SLICES; start += DEPTH)
#pragma unroll
    for (int slot = 0; slot < DEPTH; slot++) {
      if (WARP_SLICES % DEPTH && start + slot >= WARP_SLICES) break;
      u32 tokens[2][4];
      load_tokens<true>(tokens, first_input + (start + slot) * SLICE_BYTES);
      wait_for_copies<DEPTH - 1>();
      __syncwarp();
#pragma unroll
      for (int source = 0; source < SOURCES; source++)
        multiply_slot(sums[source], ring + slot * SLOT_BYTES + source * Kind::SLOT_BYTES, tokens);
      __syncwarp();
      fetch(slot, start + slot + DEPTH);
    }
#pragma unroll
  for (int source = 0; source < SOURCES; source++) {
    // Only the first of a pick's warps adds the bias.
    if (first_slice) finishes[source].biases = 0;
    const float2 part = finishes[source](sums[source][0], sums[source][2], token_scale);
    if (lane() % 4 == 0)
      *reinterpret_cast<float2*>(&parts[warp][source][lane() / 2]) =
          exists ? float2{part.x * pick_weight, part.y * pick_weight} : float2{};
  }
  __syncthreads();
  if (writes) write_band(params, parts, offset, addend);
}
