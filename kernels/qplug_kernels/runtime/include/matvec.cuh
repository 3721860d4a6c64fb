// A few tokens times weights that are stored in any way, at the speed of memory. It takes on the RMSNorm before the
// product, and the gate or the addition after it. One token's residual can also take in what was waiting for it.
//
// A block has a run of bands and keeps the input in shared memory. The bands are cut into steps along K, of which each
// warp takes an equal, contiguous share and streams it through a ring of its own. So the main loop has no barrier, and
// the sums of a band that several warps share are added in a fixed order at the end.
//
// The rings are filled before the kernel in front has finished. A block takes at most half of a multiprocessor, so the
// memory keeps working on the next layer's weights while this layer waits for its input and writes its output.
//
// Macros: WARPS, STAGES, TOKENS (1, 2, 4 or 8; at least the real count), NORMALIZES, those of product.cuh, and
// those of residual.cuh if something waits.
// A Format has STEP_FEATURES and STEP_BYTES; Format(layer, channel, features).fetch(slot, step) starts the copies of a
// band's step; and Format::multiply(sums, slot, input, step) adds its product. If it SPREADS_SUMS, four lanes
// each have a part of one token's.
// An Input is made from the parameters before the kernel in front has finished. It has the type Total of the sums, and
// stage(params, staged, token_scales), which writes the tokens as the tensor cores take them. If it IS_SCALED, it also
// gives a factor on each token's sums.
#pragma once
#include "product.cuh"
#include "sm80.cuh"
#include "vectors.cuh"
#ifdef ADDENDS
#include "residual.cuh"
#endif

constexpr int THREADS = 32 * WARPS;

struct Params {
  Product product;
  const Element* norm_weight;  // [features]
  const float* input_scale;    // [features], or null
  float norm_epsilon, norm_offset;
  int runs;         // of 16 output channels, over all layers
  int input_bytes;  // between tokens in shared memory; whole steps, and 16 more to put them in different banks
#ifdef ADDENDS
  Pending pending;
#endif
};

// The tokens in 16 bits, times 2^LOG_GAIN.
#ifdef ADDENDS
template <int LOG_GAIN = 0>
struct PlainInput {
  using Total = float;
  static constexpr bool IS_SCALED = false;
  Residual residual;

  DEVICE explicit PlainInput(const Params& params)
      : residual({params.norm_weight, params.norm_epsilon, params.norm_offset}, params.pending,
                 params.product.features) {}

  // Every block works out the whole row, and the first one keeps the new residual.
  DEVICE void stage(const Params& params, u8* staged, float*) const {
    residual.normalized_row(params.product.input, 0, blockIdx.x == 0, power_of_two(LOG_GAIN))
        .store(reinterpret_cast<Element*>(staged), params.input_bytes / 2 - VECTOR);
  }
};
#else
template <int LOG_GAIN = 0>
struct PlainInput {
  using Total = float;
  static constexpr bool IS_SCALED = false;

  DEVICE explicit PlainInput(const Params&) {}

  static DEVICE void stage(const Params& params, u8* staged, float*);
};

// The threads that share a token each normalize what they copied, so only the sum of squares passes between them.
template <int LOG_GAIN>
DEVICE void PlainInput<LOG_GAIN>::stage(const Params& params, u8* staged, float*) {
  const float gain = power_of_two(LOG_GAIN);
  constexpr int TOKEN_THREADS = THREADS / TOKENS, AT_ONCE = 4;
  const int token = threadIdx.x / TOKEN_THREADS, first = threadIdx.x % TOKEN_THREADS;
  const int features = token < params.product.tokens ? params.product.features : 0,
            vectors = params.input_bytes / 16 - 1;
  const Element* source = params.product.input + i64(token) * features;
  auto* row = reinterpret_cast<Vector<Element>*>(staged + token * params.input_bytes);
  float squares = 0;
  for (int start = first; start < vectors; start += AT_ONCE * TOKEN_THREADS) {
    Vector<Element> loaded[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      const int column = (start + i * TOKEN_THREADS) * VECTOR;
      loaded[i] = load_vector<true>(source + column, features - column);
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++)
      if (const int vector = start + i * TOKEN_THREADS; vector < vectors) {
        row[vector] = LOG_GAIN && !NORMALIZES ? narrowed<Element>(scaled(widened(loaded[i]), gain)) : loaded[i];
        if constexpr (NORMALIZES) squares += sum_of_squares(widened(loaded[i]));
      }
  }
  if constexpr (NORMALIZES) {
    __shared__ float scratch[WARPS];
    auto weight_at = [&](int vector) {
      return load_vector<true>(params.norm_weight + vector * VECTOR, features - vector * VECTOR);
    };
    Vector<Element> weight = weight_at(first);
    const float mean = reduce<TOKEN_THREADS, THREADS>(squares, scratch, Sum{}) / params.product.features;
    const float factor = rsqrtf(mean + params.norm_epsilon) * gain;
    for (int vector = first; vector * VECTOR < features; vector += TOKEN_THREADS) {
      const Vector<Element> next = weight_at(vector + TOKEN_THREADS);
      row[vector] = narrowed<Element>(normalized(widened(row[vector]), factor, weight, params.norm_offset));
      weight = next;
    }
  }
}
#endif

// This block's part of the work. Its band b is source b % SOURCES of run first_run + b / SOURCES.
struct Share {
  int first_run, runs;
  int steps;       // in a band
  int warp_steps;  // in all

  DEVICE Share(const Params& params, int step_features)
      : first_run(i64(blockIdx.x) * params.runs / gridDim.x),
        runs(i64(blockIdx.x + 1) * params.runs / gridDim.x - first_run),
        steps(ceil_div(params.product.features, step_features)),
        warp_steps(ceil_div(runs * SOURCES * steps, WARPS)) {}
};

// Warp w leaves its sums for band b at index b + w, which no other pair has.
template <class Total>
using BandSums = Total[TOKENS][BAND];

// One output of a block. Its bias and addend are asked for long before the sums are ready.
struct Output {
  Element* destination = nullptr;
  int run, token, row;
  Finish finishes[SOURCES];
  Element addend;

  DEVICE Output(const Product& product, const Share& share, int index)
      : run(index / BAND / TOKENS), token(index / BAND % TOKENS), row(index % BAND) {
    const Place place = place_of<BAND>(product, share.first_run + run);
    const Layer& layer = product.layers[place.layer];
    const int channel = place.channel + row;
    if (run >= share.runs || token >= product.tokens || channel >= layer.channels) return;
    const i64 offset = i64(token) * layer.channels + channel;
    destination = layer.output + offset;
    addend = product.addend ? product.addend[offset] : Element{};
#pragma unroll
    for (int source = 0; source < SOURCES; source++)
      finishes[source] = Finish(product.layers[place.layer + source], channel);
  }

  template <class Input>
  DEVICE void write(const Share& share, const BandSums<typename Input::Total>* partials,
                    const float* token_scales) const {
    if (!destination) return;
    float totals[SOURCES];
#pragma unroll
    for (int source = 0; source < SOURCES; source++) {
      const int band = run * SOURCES + source, last_warp = ((band + 1) * share.steps - 1) / share.warp_steps;
      typename Input::Total sum = 0;
      for (int warp = band * share.steps / share.warp_steps; warp <= last_warp; warp++)
        sum += partials[band + warp][token][row];
      totals[source] = finishes[source](Input::IS_SCALED ? sum * token_scales[token] : sum);
    }
    const float result = SOURCES == 1 ? totals[0] : activate<GATE>(totals[0]) * totals[SOURCES - 1];
    *destination = from_float<Element>(result + to_float(addend));
  }
};

template <class Format, class Input>
DEVICE void run_matvec(const Params& params) {
  using Total = Input::Total;
  __shared__ float token_scales[TOKENS];
  constexpr int RING_BYTES = STAGES * Format::STEP_BYTES;
  extern __shared__ __align__(128) u8 shared[];
  allow_next_kernel();
  const Product& product = params.product;
  const Share share(params, Format::STEP_FEATURES);
  // Through a shuffle, so that the compiler knows it to be uniform.
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const int first = warp * share.warp_steps;
  const int count = min(share.warp_steps, share.runs * SOURCES * share.steps - first);
  const u32 ring = shared_address(shared) + warp * RING_BYTES;
  u8* const staged = shared + WARPS * RING_BYTES;
  auto* const partials = reinterpret_cast<BandSums<Total>*>(staged + TOKENS * params.input_bytes);

  auto open_band = [&](int band) {
    const Place place = place_of<BAND>(product, share.first_run + band / SOURCES);
    return Format(product.layers[place.layer + band % SOURCES], place.channel, product.features);
  };
  int band = first / share.steps, step = first % share.steps;
  int fetched_band = band, fetched_step = step, unfetched = count;
  Format source = open_band(band);
  auto fetch_next = [&](u32 slot) {
    if (unfetched-- > 0) {
      if (fetched_step == share.steps) source = open_band(++fetched_band), fetched_step = 0;
      source.fetch(slot, fetched_step++);
    }
    commit_copies();
  };
#pragma unroll
  for (int stage = 0; stage < STAGES; stage++) fetch_next(ring + stage * Format::STEP_BYTES);
  if (NORMALIZES && threadIdx.x * 64 < product.features) prefetch_to_l2(params.norm_weight + threadIdx.x * 64);
  if constexpr (Input::IS_SCALED)
    for (int column = threadIdx.x * VECTOR; params.input_scale && column < product.features; column += THREADS * VECTOR)
      prefetch_to_l2(params.input_scale + column);
  const Input tokens(params);

  wait_for_previous_kernel();
  const Output first_output(product, share, threadIdx.x);
  tokens.stage(params, staged, token_scales);
  __syncthreads();

  // Lanes 8i to 8i + 7 point at the tokens' features 8i and on. Sums for tokens that do not exist are dropped.
  const u32 input = shared_address(staged) + lane % TOKENS * params.input_bytes + lane / 8 * 16;
  Total sums[4] = {};
  struct alignas(8) Pair {
    Total first, second;
  };
  u32 slot = ring;
  for (int left = count; left > 0; left--) {
    wait_for_copies<STAGES - 1>();
    __syncwarp();
    Format::multiply(sums, slot, input, step);
    __syncwarp();
    fetch_next(slot);
    slot = slot + Format::STEP_BYTES == ring + RING_BYTES ? ring : slot + Format::STEP_BYTES;
    if (++step < share.steps && left > 1) continue;
    if constexpr (Format::SPREADS_SUMS)
      for (int i = 0; i < 4; i += 2) sums[i] = reduce<4, 32>(sums[i], nullptr, Sum{});
#pragma unroll
    for (int i = 0; i < 2; i++) {
      if (const int token = lane % 4 * 2 + i; token < TOKENS)
        reinterpret_cast<Pair&>(partials[band + warp][token][lane / 4 * 2]) = {sums[i], sums[2 + i]};
      sums[i] = sums[2 + i] = 0;
    }
    band++, step = 0;
  }
  __syncthreads();
  first_output.write<Input>(share, partials, token_scales);
  for (int index = THREADS + threadIdx.x; index < share.runs * TOKENS * BAND; index += THREADS)
    Output(product, share, index).write<Input>(share, partials, token_scales);
}
