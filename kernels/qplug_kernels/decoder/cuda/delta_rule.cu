// Gated DeltaNet between its projections: the causal convolution, the delta rule and the gated norm.
//
// A block has one value head of one sequence. Most of its warps keep the state in their registers, and apply the rule
// to a CHUNK of tokens in order, with no barrier between those. Meanwhile three more warps prepare the next chunk's
// queries, keys and values, and that of the keys also writes the outputs of the chunk before.
//
// A PROMPT starts from nothing. A step has one token, and reads the state and the history before the kernel in front
// has finished. Padding leaves the state as it is.
//
// Macros: ELEMENT; KEY_WIDTH and VALUE_WIDTH, which 4 divides, up to 128; TAPS of the convolution; LANES that share
// four columns of the state, in STATE_WARPS; CHUNK; PROMPT; LOG_RATE and STEP_BIAS, the types of those parameters.
#include "activations.cuh"
#include "sm80.cuh"
#include "vectors.cuh"

using Element = ELEMENT;

constexpr int STATE_THREADS = 32 * STATE_WARPS, THREADS = STATE_THREADS + 3 * 32;
constexpr int OWN_COLUMNS = 4;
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
  int batch, tokens, key_heads, value_heads;
};

DEVICE int own_sequence(const Params& params) { return blockIdx.x / params.value_heads; }
DEVICE int own_head(const Params& params) { return blockIdx.x % params.value_heads; }

struct Chunk {
  alignas(16) float vectors[CHUNK][3][WIDEST];  // by role
  alignas(16) float outputs[CHUNK][VALUE_WIDTH], gains[CHUNK][VALUE_WIDTH];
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

// The compiler would move an ordinary load down to its use, and so wait for memory twice.
DEVICE Element load_early(const Element* source) { return {*static_cast<const volatile u16*>(&source->bits)}; }

DEVICE float warp_sum(float value) { return reduce<32, 32>(value, nullptr, Sum{}); }

// The four channels of one role that a lane convolves.
class Convolution {
 public:
  DEVICE Convolution(const Params& params, Role role, int first_slot, int padding)
      : channels(2 * params.key_heads * KEY_WIDTH + params.value_heads * VALUE_WIDTH),
        first_slot(first_slot),
        padding(padding) {
    const int head = own_head(params), sharers = params.value_heads / params.key_heads, column = threadIdx.x % 32 * 4;
    const int channel = role * params.key_heads * KEY_WIDTH + column +
                        (role == VALUE ? head * VALUE_WIDTH : head / sharers * KEY_WIDTH);
    exists = column < (role == VALUE ? VALUE_WIDTH : KEY_WIDTH);
    is_owner = exists && (role == VALUE || head % sharers == 0);
    projected = params.projected + i64(own_sequence(params)) * params.tokens * channels + channel;
    history = params.history + i64(own_sequence(params)) * TAPS * channels + channel;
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

// A thread's part of some columns of the state: the keys' features 4 (LANES i + lane) and the three after each.
template <int COLUMNS>
class State {
 public:
  // The columns start at this one of the thread's own.
  DEVICE State(const Params& params, int first)
      : column(threadIdx.x / LANES * OWN_COLUMNS + first),
        exists(STATE_WARPS * 32 / LANES * OWN_COLUMNS == VALUE_WIDTH || column < VALUE_WIDTH) {
    const i64 row = i64(blockIdx.x) * VALUE_WIDTH + column;
    stored = reinterpret_cast<float4*>(params.state + row * KEY_WIDTH) + threadIdx.x % LANES;
  }

  // Starts to copy the pieces to every STATE_THREADS-th place from this one on.
  DEVICE void fetch(float4* places) const {
#pragma unroll
    for (int i = 0; i < COLUMNS * PIECES; i++)
      copy_async(shared_address(places + i * STATE_THREADS), stored + i * LANES, exists);
    commit_copies();
  }

  DEVICE void read(const float4* places) {
#pragma unroll
    for (int i = 0; i < COLUMNS * PIECES; i++) pieces[i / PIECES][i % PIECES] = places[i * STATE_THREADS];
  }

  DEVICE void apply(Chunk& chunk, int token) {
    auto vector = [&](Role role, int i) {
      return reinterpret_cast<const float4*>(chunk.vectors[token][role])[i * LANES + threadIdx.x % LANES];
    };
    const float decay = chunk.decays[token], strength = chunk.strengths[token];
    float sums[COLUMNS] = {}, corrections[COLUMNS];
#pragma unroll
    for (int i = 0; i < COLUMNS * PIECES; i++)
      add_dot(sums[i % COLUMNS], pieces[i % COLUMNS][i / COLUMNS], vector(KEY, i / COLUMNS));
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
      corrections[c] =
          (chunk.vectors[token][VALUE][(exists ? column : 0) + c] - decay * over_lanes(sums[c])) * strength;
      sums[c] = 0;
    }
#pragma unroll
    for (int i = 0; i < COLUMNS * PIECES; i++) {
      const float4 key = vector(KEY, i / COLUMNS);
      const float correction = corrections[i % COLUMNS];
      float4& piece = pieces[i % COLUMNS][i / COLUMNS];
      piece = {piece.x * decay + key.x * correction, piece.y * decay + key.y * correction,
               piece.z * decay + key.z * correction, piece.w * decay + key.w * correction};
      add_dot(sums[i % COLUMNS], piece, vector(QUERY, i / COLUMNS));
    }
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) sums[c] = over_lanes(sums[c]);
#pragma unroll
    for (int c = 0; c < COLUMNS; c++)
      if (exists && threadIdx.x % LANES == 0) chunk.outputs[token][column + c] = sums[c];
  }

  DEVICE void store() const {
#pragma unroll
    for (int i = 0; i < COLUMNS * PIECES; i++)
      if (exists) __stcs(stored + i * LANES, pieces[i / PIECES][i % PIECES]);
  }

 private:
  int column;
  bool exists;
  float4* stored;
  float4 pieces[COLUMNS][PIECES] = {};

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

// Where a token's number for this block's head lies, in [batch, tokens, value_heads].
DEVICE i64 head_at(const Params& params, int token) {
  return (i64(own_sequence(params)) * params.tokens + token) * params.value_heads + own_head(params);
}

DEVICE void write_outputs(const Params& params, const Chunk& chunk, int start) {
  const int column = threadIdx.x % 32 * 4;
#pragma unroll
  for (int token = 0; token < CHUNK; token++) {
    float values[4], squares = 0;
#pragma unroll
    for (int i = 0; i < 4; i++)
      values[i] = column < VALUE_WIDTH ? chunk.outputs[token][column + i] : 0, squares += values[i] * values[i];
    const float factor = rsqrtf(warp_sum(squares) / VALUE_WIDTH + params.norm_epsilon);
    if (column >= VALUE_WIDTH || start + token >= params.tokens) continue;
#pragma unroll
    for (int i = 0; i < 4; i++) values[i] *= factor * chunk.gains[token][column + i];
    *reinterpret_cast<uint2*>(params.output + head_at(params, start + token) * VALUE_WIDTH + column) = {
        pack_pair<Element>(values[0], values[1]), pack_pair<Element>(values[2], values[3])};
  }
}

// Both kinds of warp come here once for each chunk, and once more at the end.
DEVICE void hand_over() { sync_named(0, THREADS); }

DEVICE void apply_prompt(const Params& params, Chunk (&chunks)[2], int count) {
  State<OWN_COLUMNS> state(params, 0);
  for (int index = 0; index < count; index++) {
    hand_over();
    for (int token = 0; token < min(CHUNK, params.tokens - index * CHUNK); token++)
      state.apply(chunks[index % 2], token);
  }
  hand_over();
  state.store();
}

// The state waits in shared memory and passes through the registers in halves. With so few of those, a block can start
// beside the kernel in front.
DEVICE void apply_step(const Params& params, Chunk& chunk) {
  extern __shared__ float4 waiting[];
  State<OWN_COLUMNS>(params, 0).fetch(waiting + threadIdx.x);
  wait_for_copies<0>();
  hand_over();
#pragma unroll
  for (int first = 0; first < OWN_COLUMNS; first += 2) {
    State<2> half(params, first);
    half.read(waiting + threadIdx.x + first * PIECES * STATE_THREADS);
    half.apply(chunk, 0);
    half.store();
  }
  hand_over();
}

DEVICE void serve_state(const Params& params, Chunk (&chunks)[2], int count, Role role) {
  const int lane = threadIdx.x % 32, column = 4 * lane;
  const bool has_gates = role == KEY && column < VALUE_WIDTH;
  if constexpr (PROMPT) wait_for_previous_kernel();
  const int first_slot = PROMPT ? 0 : *params.slot, padding = params.padding[own_sequence(params)];
  const Convolution convolution(params, role, first_slot, padding);
  const Four norm_weight = load_four(params.norm_weight + column, has_gates);
  const float rate = __expf(to_float(params.log_rates[own_head(params)])),
              step_bias = to_float(params.step_biases[own_head(params)]);
  Four window[TAPS - 1 + CHUNK];
#pragma unroll
  for (int i = 0; i < TAPS - 1; i++) window[CHUNK + i] = convolution.input(first_slot + i + 1 - TAPS);
  if constexpr (!PROMPT) wait_for_previous_kernel();

  for (int index = 0; index < count; index++) {
    Chunk& chunk = chunks[index % 2];
    const int start = index * CHUNK, left = params.tokens - start;
    Four gates[CHUNK];
#pragma unroll
    for (int i = 0; i < TAPS - 1; i++) window[i] = window[CHUNK + i];
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
      window[TAPS - 1 + i] = convolution.input(first_slot + start + i, i < left);
      gates[i] = load_four(params.gates + head_at(params, start + i) * VALUE_WIDTH + column, has_gates && i < left);
    }
    const i64 own = head_at(params, start + min(lane, min(CHUNK, left) - 1));
    const Element step = load_early(params.steps + own), strength = load_early(params.strengths + own);
    if (role == KEY && index >= 2) write_outputs(params, chunk, start - 2 * CHUNK);
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
      prepare(chunk, i, role, convolution, window + i);
#pragma unroll
      for (int j = 0; j < 4; j++)
        if (has_gates) chunk.gains[i][column + j] = norm_weight[j] * activate<SILU>(gates[i][j]);
    }
    if (role == QUERY && lane < CHUNK) {
      const float biased = to_float(step) + step_bias, softplus = biased > 20 ? biased : log1pf(__expf(biased));
      const bool is_padding = first_slot + start + lane < padding;
      chunk.decays[lane] = is_padding ? 1 : __expf(-rate * softplus);
      chunk.strengths[lane] = is_padding ? 0 : __fdividef(1, 1 + __expf(-to_float(strength)));
    }
    hand_over();
  }
  if constexpr (PROMPT)
    for (int slot = params.tokens - TAPS; slot < params.tokens; slot++)
      convolution.remember(slot, convolution.input(slot));
  else convolution.remember(first_slot, window[TAPS - 1]);
  hand_over();
  if (role == KEY)
    for (int index = max(0, count - 2); index < count; index++) write_outputs(params, chunks[index % 2], index * CHUNK);
}

extern "C" __global__ __launch_bounds__(THREADS,
                                        PROMPT ? 1 : 2) void delta_rule(const __grid_constant__ Params params) {
  __shared__ Chunk chunks[2];
  allow_next_kernel();
  // An idle block only holds its place.
  if (own_sequence(params) >= params.batch) return wait_for_previous_kernel();
  // Through a shuffle, so that the compiler knows it to be uniform.
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), count = PROMPT ? ceil_div(params.tokens, CHUNK) : 1;
  if (warp >= STATE_WARPS) serve_state(params, chunks, count, Role(warp - STATE_WARPS));
  else if (PROMPT) apply_prompt(params, chunks, count);
  else apply_step(params, chunks[0]);
}
