// One projection of the experts for a very few tokens, where the time is mostly latency and so each launch counts.
//
// The first projection takes on the RMSNorm and the choice of experts, and a block has some bands of one pick. The
// second COMBINES: a block has some bands of all of a token's picks, and adds them to the residual. Each warp takes a
// share of K in each band, and streams it through a ring of its own with DEPTH slices.
//
// As in matvec.cuh, there is a block for each multiprocessor and it takes at most half of that, so it starts beside the
// kernel in front. The first projection lets the next kernel start only once the router has finished. The second can
// therefore choose the same experts, and fetch their weights, while the first still runs.
//
// Macros: SPLITS warps for each pick; the most BANDS of a block; DEPTH; FEATURES; COMBINES; RMS_NORM;
// ROTATES; those of bands.cuh and picks.cuh.
#include "bands.cuh"
#include "int8_codes.cuh"
#include "picks.cuh"

constexpr int ROWS = COMBINES ? PICKS : 1;
constexpr int ROW_THREADS = 32 * SPLITS, THREADS = ROWS * ROW_THREADS;
constexpr int WARP_SLICES = ceil_div(ceil_div(FEATURES, Kind::SLICE_FEATURES), SPLITS);
constexpr int PADDED_FEATURES = SPLITS * WARP_SLICES * Kind::SLICE_FEATURES;
constexpr int VECTORS = ceil_div(PADDED_FEATURES, VECTOR* ROW_THREADS);
// A thread has registers for the input scales of a short row, long before it needs them.
constexpr bool IS_SHORT = VECTORS <= 2;
// A pick's sums come in pairs of channels, which its threads share out.
constexpr int PAIRS = BANDS * SOURCES * BAND / 2, OWN_PAIRS = ceil_div(PAIRS, ROW_THREADS);
constexpr int BAND_OUTPUTS = BAND >> CLAMPED, OWN_OUTPUTS = ceil_div(BANDS * BAND_OUTPUTS, THREADS);

struct Params {
  Projection projection;
  Picks picks;
  const Element* input;        // [tokens, FEATURES], or with COMBINES [tokens * PICKS, FEATURES]
  const Element* norm_weight;  // [FEATURES]
  const Element* addend;       // like the output, or null
  Element* output;             // [tokens * PICKS, outputs], or with COMBINES [tokens, outputs]
  float norm_epsilon, norm_offset;
  int output_rows, row_blocks;  // blocks that share a row of the output
};

struct Storage {
  u8 rings[ROWS * SPLITS][DEPTH][SOURCES][Kind::SLOT_BYTES];
  u8 inputs[ROWS][SPLITS * WARP_SLICES * SLICE_BYTES];
  // By band, source and pair of channels. The first split's place then takes the pick's finished outputs.
  float2 sums[ROWS][SPLITS][PAIRS];
  float scratch[ROWS * SPLITS];
};

// The bands of a row of the output are dealt out among its blocks. A block past the last row gets none that exist, and
// goes through the motions so as to hold its multiprocessor.
struct Share {
  int row, first_band, stride;

  DEVICE explicit Share(const Params& params)
      : row(blockIdx.x / params.row_blocks), first_band(blockIdx.x % params.row_blocks), stride(params.row_blocks) {
    if (row >= params.output_rows) row = 0, first_band = ceil_div(params.projection.channels, BAND);
  }

  DEVICE int channel(int band) const { return (first_band + band * stride) * BAND; }
};

// The part of a token's row that one of ROW_THREADS threads holds.
template <class T>
struct RowPart {
  Vector<T> vectors[VECTORS];

  static DEVICE int column_of(int v) { return (v * ROW_THREADS + threadIdx.x % ROW_THREADS) * VECTOR; }

  DEVICE void load(const T* row) {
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
  DEVICE float stage(u8* row, const RowPart<float>& factors, float* scratch) const {
    if constexpr (Kind::ROUNDS) {
      float values[VECTORS][VECTOR];
#pragma unroll
      for (int v = 0; v < VECTORS; v++)
#pragma unroll
        for (int i = 0; i < VECTOR; i++)
          values[v][i] = __fmul_rn(widened(vectors[v]).values[i], factors.vectors[v].values[i]);
      return round_row<ROW_THREADS, THREADS, true, false, ROTATES>(
          {nullptr, FEATURES, PADDED_FEATURES}, values, scratch, column_of,
          [&](int column, uint2 codes) { *reinterpret_cast<uint2*>(row + column) = codes; });
    } else {
#pragma unroll
      for (int v = 0; v < VECTORS; v++)
        if (column_of(v) < PADDED_FEATURES) *reinterpret_cast<Vector<Element>*>(row + 2 * column_of(v)) = vectors[v];
      return 1;
    }
  }
};

// A warp's way through its slices of each band.
class Stream {
 public:
  DEVICE Stream(const Params& params, const Share& share, const Weights* entry, Storage& storage, int warp)
      : projection(params.projection),
        share(share),
        weights{entry[0], entry[SOURCES - 1]},
        ring(shared_address(storage.rings[warp])),
        first_slice(warp % SPLITS * WARP_SLICES) {
    projection.features = FEATURES;
#pragma unroll
    for (int step = 0; step < DEPTH; step++) fetch(step, step / WARP_SLICES, step % WARP_SLICES);
  }

  DEVICE void multiply(const u8* input, float2* results) const {
    constexpr int UNROLLED = BANDS * WARP_SLICES <= DEPTH ? BANDS : 1;
    int slot = 0;
#pragma unroll UNROLLED
    for (int band = 0; band < BANDS; band++) {
      Total sums[SOURCES][4] = {};
#pragma unroll
      for (int slice = 0; slice < WARP_SLICES; slice++) {
        u32 tokens[2][4];
        load_tokens<true>(tokens, shared_address(input) + (first_slice + slice) * SLICE_BYTES);
        wait_for_copies<DEPTH - 1>();
        __syncwarp();
#pragma unroll
        for (int source = 0; source < SOURCES; source++)
          multiply_slot(sums[source], address_of(slot, source), first_slice + slice, tokens);
        __syncwarp();
        fetch(slot, band + (slice + DEPTH) / WARP_SLICES, (slice + DEPTH) % WARP_SLICES);
        slot = slot + 1 == DEPTH ? 0 : slot + 1;
      }
#pragma unroll
      for (int source = 0; source < SOURCES; source++)
        if (lane() % 4 == 0)
          results[(band * SOURCES + source) * BAND / 2 + lane() / 4] = {float(sums[source][0]), float(sums[source][2])};
    }
  }

 private:
  Projection projection;
  Share share;
  Weights weights[2];
  u32 ring;
  int first_slice;

  DEVICE u32 address_of(int slot, int source) const { return ring + (slot * SOURCES + source) * Kind::SLOT_BYTES; }

  DEVICE void fetch(int slot, int band, int slice) const {
#pragma unroll
    for (int source = 0; source < SOURCES; source++)
      if (band < BANDS)
        Kind(projection, weights[source], share.channel(band)).fetch<1>(address_of(slot, source), first_slice + slice);
    commit_copies();
  }
};

// One output of the block, whose addend is asked for long before the sums are ready.
struct Output {
  Element* destination = nullptr;
  Element addend = {};
  int index;

  Output() = default;

  DEVICE Output(const Params& params, const Share& share, int index) : index(index) {
    const int outputs = params.projection.channels >> CLAMPED;
    const int output = (share.channel(index / BAND_OUTPUTS) >> CLAMPED) + index % BAND_OUTPUTS;
    if (index >= BANDS * BAND_OUTPUTS || output >= outputs) return;
    destination = params.output + i64(share.row) * outputs + output;
    if (COMBINES && params.addend) addend = params.addend[i64(share.row) * outputs + output];
  }

  DEVICE void write(const Storage& storage) const {
    if (!destination) return;
    auto total = [&](int source, int channel) {
      float sum = 0;
#pragma unroll
      for (int row = 0; row < ROWS; row++)
        sum += reinterpret_cast<const float*>(
            storage.sums[row][0])[(index / BAND_OUTPUTS * SOURCES + source) * BAND + channel];
      return sum;
    };
    const int i = index % BAND_OUTPUTS;
    const float result = CLAMPED        ? gated(total(0, 2 * i), total(0, 2 * i + 1))
                         : SOURCES == 2 ? gated(total(0, i), total(SOURCES - 1, i))
                                        : total(0, i);
    *destination = from_float<Element>(result + to_float(addend));
  }
};

extern "C" __global__ __launch_bounds__(512, 2) void by_token(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) u8 shared[];
  Storage& storage = *reinterpret_cast<Storage*>(shared);
  const Projection& projection = params.projection;
  const Share share(params);
  // Through a shuffle, so that the compiler knows it to be uniform.
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), row = warp / SPLITS;
  const int token = COMBINES ? share.row : share.row / PICKS, place = COMBINES ? row : share.row % PICKS;
  RowPart<Element> input, norm_weight;
  if constexpr (!COMBINES) {
    if constexpr (RMS_NORM) norm_weight.load(params.norm_weight);
    prefetch_table(projection);
    wait_for_previous_kernel();
    input.load(params.input + i64(token) * FEATURES);
  }
  allow_next_kernel();

  const Pick of_lane = pick_of_lane(params.picks, token);
  const u32 expert = __shfl_sync(ALL_LANES, of_lane.expert, place);
  const bool exists = expert < projection.experts;
  const Weights* entry = projection.table + (exists ? expert : 0) * SOURCES;
  // Asked for after the weights, these would wait behind all of them.
  RowPart<float> factors;
  if constexpr (Kind::ROUNDS && IS_SHORT) factors.load(entry->input_scale);
  const Stream stream(params, share, entry, storage, warp);
  auto pair_of = [](int i) -> int { return i * ROW_THREADS + threadIdx.x % ROW_THREADS; };
  Finish finishes[OWN_PAIRS];
#pragma unroll
  for (int i = 0; i < OWN_PAIRS; i++)
    if (const int pair = pair_of(i), part = pair / (BAND / 2); pair < PAIRS)
      finishes[i] = Finish(projection, entry[part % SOURCES], share.channel(part / SOURCES) + 2 * pair % BAND);
  const float pick_weight = COMBINES ? __shfl_sync(ALL_LANES, of_lane.weight, place) : 1;

  if constexpr (COMBINES) {
    wait_for_previous_kernel();
    input.load(params.input + (i64(token) * PICKS + place) * FEATURES);
  }
  Output outputs[OWN_OUTPUTS];
#pragma unroll
  for (int i = 0; i < OWN_OUTPUTS; i++) outputs[i] = Output(params, share, i * THREADS + threadIdx.x);
  if constexpr (RMS_NORM) input.normalize(norm_weight, params.norm_epsilon, params.norm_offset, storage.scratch);
  if constexpr (Kind::ROUNDS && !IS_SHORT) factors.load(entry->input_scale);
  const float token_scale = input.stage(storage.inputs[row], factors, storage.scratch);
  __syncthreads();
  stream.multiply(storage.inputs[row], storage.sums[row][warp % SPLITS]);
  __syncthreads();

#pragma unroll
  for (int i = 0; i < OWN_PAIRS; i++)
    if (const int pair = pair_of(i); pair < PAIRS) {
      float2 sum = {};
#pragma unroll
      for (int split = 0; split < SPLITS; split++)
        sum.x += storage.sums[row][split][pair].x, sum.y += storage.sums[row][split][pair].y;
      sum = finishes[i](sum.x, sum.y, token_scale);
      storage.sums[row][0][pair] = exists ? float2{sum.x * pick_weight, sum.y * pick_weight} : float2{};
    }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < OWN_OUTPUTS; i++) outputs[i].write(storage);
}
