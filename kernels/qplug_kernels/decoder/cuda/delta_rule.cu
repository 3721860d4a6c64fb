// Gated DeltaNet between its projections: the causal convolution, the delta rule and the gated norm.
//
// A block has one value head of one sequence, and keeps its state in registers. It takes a chunk of tokens at a time,
// in three phases: warps prepare the queries, keys and values of a RUN of tokens each; all threads apply the rule to
// the tokens in order, with no barrier between them; and the warps that prepared the values write the outputs.
//
// A PROMPT starts from nothing. A step has one token, and reads the state and the history before the kernel in front
// has finished. Padding leaves the state as it is.
//
// Macros: ELEMENT; KEY_WIDTH and VALUE_WIDTH, which 4 divides, up to 128; TAPS of the convolution; LANES that share
// two columns of the state; WARPS, at least 3; RUN; PROMPT; LOG_RATE and STEP_BIAS, the types of those parameters.
#include "activations.cuh"
#include "vectors.cuh"

using Element = ELEMENT;

constexpr int CHUNK = PROMPT ? WARPS / 3 * RUN : 1;
constexpr int PIECES = KEY_WIDTH / 4 / LANES;
constexpr int WIDEST = KEY_WIDTH > VALUE_WIDTH ? KEY_WIDTH : VALUE_WIDTH;

enum Role { QUERY, KEY, VALUE };

struct Params {
  const Element* projected;  // [batch, tokens, channels]: all queries, all keys and all values
  const Element* gates;      // [batch, tokens, value_heads * VALUE_WIDTH], of the norm
  const Element* strengths;  // [batch, tokens, value_heads], whose sigmoid is how much of a correction is written
  const Element* steps;      // like the strengths; their softplus times the rate is how fast the state decays
  const Element* taps;       // [channels, TAPS]
  const LOG_RATE* log_rates;
  const STEP_BIAS* step_biases;
  const Element* norm_weight;  // [VALUE_WIDTH]
  const i64* slot;             // of a step's token
  const i64* padding;          // [batch]
  Element* history;            // [batch, TAPS, channels], with the input of slot s at s % TAPS
  float* state;                // [batch, value_heads, VALUE_WIDTH, KEY_WIDTH]
  Element* output;             // like the gates
  float norm_epsilon;
  int tokens, key_heads, value_heads;
};

struct Chunk {
  alignas(16) float vectors[CHUNK][3][WIDEST];  // by role
  alignas(16) float outputs[CHUNK][VALUE_WIDTH];
  float decays[CHUNK], strengths[CHUNK];
};

// Four neighbouring channels.
struct alignas(8) Four {
  Element values[4];
  DEVICE float operator[](int i) const { return to_float(values[i]); }
};

DEVICE Four load_four(const Element* source, bool exists) {
  return exists ? *reinterpret_cast<const Four*>(source) : Four{};
}

DEVICE float warp_sum(float value) { return reduce<32, 32>(value, nullptr, Sum{}); }

// The four channels of one role that a lane convolves.
class Convolution {
 public:
  DEVICE Convolution(const Params& params, Role role, int first_slot, int padding)
      : channels(2 * params.key_heads * KEY_WIDTH + params.value_heads * VALUE_WIDTH),
        first_slot(first_slot),
        padding(padding) {
    const int head = blockIdx.x, sharers = params.value_heads / params.key_heads, column = threadIdx.x % 32 * 4;
    const int channel = role * params.key_heads * KEY_WIDTH + column +
                        (role == VALUE ? head * VALUE_WIDTH : head / sharers * KEY_WIDTH);
    exists = column < (role == VALUE ? VALUE_WIDTH : KEY_WIDTH);
    is_owner = exists && (role == VALUE || head % sharers == 0);
    projected = params.projected + i64(blockIdx.y) * params.tokens * channels + channel;
    history = params.history + i64(blockIdx.y) * TAPS * channels + channel;
#pragma unroll
    for (int i = 0; i < TAPS; i++) taps[i] = load_four(params.taps + channel * TAPS + 4 * i, exists);
  }

  DEVICE Four input(int slot, bool is_wanted = true) const {
    const bool is_past = slot < first_slot;
    return load_four(is_past ? history + u32(slot) % TAPS * channels : projected + i64(slot - first_slot) * channels,
                     exists && is_wanted && slot >= padding);
  }

  // Blocks that share a key head read the other places of the history, so the one that writes needs no barrier.
  DEVICE void remember(int slot, Four values) const {
    if (is_owner) *reinterpret_cast<Four*>(history + (slot + TAPS) % TAPS * channels) = values;
  }

  DEVICE float output(const Four* window, int i) const {
    float sum = 0;
#pragma unroll
    for (int tap = 0; tap < TAPS; tap++) sum += window[tap][i] * taps[(i * TAPS + tap) / 4][(i * TAPS + tap) % 4];
    return activate<SILU>(sum);
  }

 private:
  int channels, first_slot, padding;
  bool exists, is_owner;
  const Element* projected;
  Element* history;
  Four taps[TAPS];
};

// A thread's part of two columns of the state: the keys' features 4 (LANES i + lane) and the three after each.
class State {
 public:
  DEVICE explicit State(const Params& params)
      : exists(column() < VALUE_WIDTH),
        stored(reinterpret_cast<float4*>(params.state) + threadIdx.x % LANES +
               ((i64(blockIdx.y) * params.value_heads + blockIdx.x) * VALUE_WIDTH + column()) * (KEY_WIDTH / 4)) {
#pragma unroll
    for (int i = 0; i < 2 * PIECES; i++) pieces[i] = !PROMPT && exists ? __ldcs(stored + i * LANES) : float4{};
  }

  DEVICE void apply(Chunk& chunk, int token) {
    auto vector = [&](Role role, int i) {
      return reinterpret_cast<const float4*>(chunk.vectors[token][role])[i * LANES + threadIdx.x % LANES];
    };
    const float decay = chunk.decays[token], strength = chunk.strengths[token];
    float recalled[2] = {}, outputs[2] = {};
#pragma unroll
    for (int i = 0; i < 2 * PIECES; i++) add_dot(recalled[i % 2], piece(i), vector(KEY, i / 2));
    float corrections[2];
#pragma unroll
    for (int c = 0; c < 2; c++)
      corrections[c] =
          (chunk.vectors[token][VALUE][exists ? column() + c : 0] - decay * over_lanes(recalled[c])) * strength;
#pragma unroll
    for (int i = 0; i < 2 * PIECES; i++) {
      const float4 key = vector(KEY, i / 2), old = piece(i);
      const float correction = corrections[i % 2];
      piece(i) = {old.x * decay + key.x * correction, old.y * decay + key.y * correction,
                  old.z * decay + key.z * correction, old.w * decay + key.w * correction};
      add_dot(outputs[i % 2], piece(i), vector(QUERY, i / 2));
    }
    const float2 pair = {over_lanes(outputs[0]), over_lanes(outputs[1])};
    if (exists && threadIdx.x % LANES == 0) *reinterpret_cast<float2*>(&chunk.outputs[token][column()]) = pair;
  }

  DEVICE void store() const {
#pragma unroll
    for (int i = 0; i < 2 * PIECES; i++)
      if (exists) __stcs(stored + i * LANES, pieces[i]);
  }

 private:
  bool exists;
  float4* stored;
  float4 pieces[2 * PIECES];

  static DEVICE int column() { return threadIdx.x / LANES * 2; }
  // The two columns take turns, so that each piece of a key is read once.
  DEVICE float4& piece(int i) { return pieces[i % 2 * PIECES + i / 2]; }
  static DEVICE float over_lanes(float value) { return reduce<LANES, 32>(value, nullptr, Sum{}); }
  static DEVICE void add_dot(float& sum, float4 a, float4 b) {
    sum = fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, fmaf(a.w, b.w, sum))));
  }
};

// Queries and keys get a length of one, and queries are then scaled as attention's are.
DEVICE void prepare(Chunk& chunk, int token, Role role, const Convolution& convolution, const Four* window) {
  float values[4], squares = 0;
#pragma unroll
  for (int i = 0; i < 4; i++) values[i] = convolution.output(window, i), squares += values[i] * values[i];
  const float factor = role == VALUE ? 1 : rsqrtf((warp_sum(squares) + 1e-6f) * (role == QUERY ? KEY_WIDTH : 1));
  if (const int column = threadIdx.x % 32 * 4; column < WIDEST)
    *reinterpret_cast<float4*>(&chunk.vectors[token][role][column]) = {values[0] * factor, values[1] * factor,
                                                                       values[2] * factor, values[3] * factor};
}

DEVICE void write_output(const Params& params, const Chunk& chunk, int token, Four weight, Four gates, i64 offset) {
  const int column = threadIdx.x % 32 * 4;
  float values[4], squares = 0;
#pragma unroll
  for (int i = 0; i < 4; i++)
    values[i] = column < VALUE_WIDTH ? chunk.outputs[token][column + i] : 0, squares += values[i] * values[i];
  const float factor = rsqrtf(warp_sum(squares) / VALUE_WIDTH + params.norm_epsilon);
#pragma unroll
  for (int i = 0; i < 4; i++) values[i] *= factor * weight[i] * activate<SILU>(gates[i]);
  if (column < VALUE_WIDTH)
    *reinterpret_cast<uint2*>(params.output + offset) = {pack_pair<Element>(values[0], values[1]),
                                                         pack_pair<Element>(values[2], values[3])};
}

extern "C" __global__ __launch_bounds__(32 * WARPS,
                                        PROMPT ? 1 : 2) void delta_rule(const __grid_constant__ Params params) {
  __shared__ Chunk chunk;
  allow_next_kernel();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, own = warp / 3 * RUN, column = 4 * lane;
  const Role role = Role(warp % 3);
  const bool prepares = own < CHUNK, has_values = prepares && role == VALUE && column < VALUE_WIDTH;
  if constexpr (PROMPT) wait_for_previous_kernel();
  State state(params);
  const int first_slot = PROMPT ? 0 : *params.slot, padding = params.padding[blockIdx.y];
  const int tokens = PROMPT ? params.tokens : 1;
  const Convolution convolution(params, role, first_slot, padding);
  const Four norm_weight = load_four(params.norm_weight + column, has_values);
  const float rate = __expf(to_float(params.log_rates[blockIdx.x])),
              step_bias = to_float(params.step_biases[blockIdx.x]);
  auto head_at = [&](int token) { return (i64(blockIdx.y) * tokens + token) * params.value_heads + blockIdx.x; };

  for (int start = 0; start < tokens; start += CHUNK) {
    const int first = start + own, count = prepares ? tokens - first : 0;
    Four window[TAPS - 1 + RUN], gates[RUN];
#pragma unroll
    for (int i = 0; i < TAPS - 1; i++) window[i] = convolution.input(first_slot + first + i + 1 - TAPS, count > 0);
    if constexpr (!PROMPT) wait_for_previous_kernel();
#pragma unroll
    for (int i = 0; i < RUN; i++) {
      window[TAPS - 1 + i] = convolution.input(first_slot + first + i, i < count);
      gates[i] = load_four(params.gates + head_at(first + i) * VALUE_WIDTH + column, has_values && i < count);
    }
    // The last warp has the least to prepare.
    if (const int token = start + lane; warp == WARPS - 1 && lane < CHUNK && token < tokens) {
      const float step = to_float(params.steps[head_at(token)]) + step_bias;
      const float strength = 1 / (1 + __expf(-to_float(params.strengths[head_at(token)])));
      const bool is_padding = first_slot + token < padding;
      chunk.decays[lane] = is_padding ? 1 : __expf(-rate * (step > 20 ? step : log1pf(__expf(step))));
      chunk.strengths[lane] = is_padding ? 0 : strength;
    }
#pragma unroll
    for (int i = 0; i < RUN; i++)
      if (i < count) prepare(chunk, own + i, role, convolution, window + i);
    if (!PROMPT && prepares) convolution.remember(first_slot, window[TAPS - 1]);
    __syncthreads();
    for (int token = 0; token < min(CHUNK, tokens - start); token++) state.apply(chunk, token);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < RUN; i++)
      if (role == VALUE && i < count)
        write_output(params, chunk, own + i, norm_weight, gates[i], head_at(first + i) * VALUE_WIDTH + column);
  }
  state.store();
  if (PROMPT && warp < 3)
    for (int slot = tokens - TAPS; slot < tokens; slot++) convolution.remember(slot, convolution.input(slot));
}
