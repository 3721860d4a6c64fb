// How a step of attention divides the cache among blocks, and how their results are joined.
//
// Macros: WARPS in a block of attend.cu; GROUP query heads for each key head, of which such a block takes a run of
// QUERIES; SINKS, a score for each head that has no value; those of heads.cuh.
#pragma once
#include "heads.cuh"

// A warp takes this many at a time.
constexpr int KEYS = 16;
constexpr int RUNS = ceil_div(GROUP, QUERIES);
// Finite, so that a softmax that saw no key can be joined like any other.
constexpr float LOWEST = -1e30f;

// One query's attention over some of the keys: the sums of weighted values and of weights, relative to the peak score.
struct alignas(16) Partial {
  float values[HEAD];
  float peak, total;
};

struct Params {
  Heads heads;
  const i64* slot;       // of the new token
  const i64* padding;    // [batch]: the slots before each sequence's first token
  const Element* sinks;  // [query_heads]
  Element* output;       // [batch, query_heads, HEAD]
  Partial* partials;     // [batch, kv_heads * RUNS, splits, QUERIES]
  int* arrivals;         // [batch, kv_heads * RUNS], zero between launches
  float scale;           // times log2(e)
  int window;            // the most tokens that a query sees, its own included
  int batch;
  int splits;  // the most, for each run of queries
};

// The older keys that a sequence's new token sees, from slot `oldest` on, in `count` splits of `keys` each.
struct Splits {
  int slot, oldest, keys, count;

  DEVICE Splits(const Params& params, int batch)
      : slot(*params.slot),
        oldest(max(int(params.padding[batch]), slot + 1 - params.window)),
        keys(KEYS * max(WARPS, ceil_div(slot - oldest, KEYS * params.splits))),
        count(max(1, ceil_div(slot - oldest, keys))) {}
};

// Four features of a Partial.
struct Piece {
  float4 values = {};
  float peak = LOWEST, total = 0;

  DEVICE void join(const Piece& other) {
    const float higher = fmaxf(peak, other.peak), own = exp2f(peak - higher), theirs = exp2f(other.peak - higher);
    values = {values.x * own + other.values.x * theirs, values.y * own + other.values.y * theirs,
              values.z * own + other.values.z * theirs, values.w * own + other.values.w * theirs};
    peak = higher, total = total * own + other.total * theirs;
  }
};

// Joins `count` partials, which `partial_at` gives. Several are read at once, since those of other blocks are far away.
template <int AT_ONCE = 8, class PartialAt>
DEVICE Piece joined(int count, int column, PartialAt partial_at) {
  Piece result;
  for (int first = 0; first < count; first += AT_ONCE) {
    Piece pieces[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++)
      if (first + i < count) {
        const Partial& partial = partial_at(first + i);
        pieces[i] = {*reinterpret_cast<const float4*>(partial.values + column), partial.peak, partial.total};
      }
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) result.join(pieces[i]);
  }
  return result;
}

// Writes four features of a query head, given a piece that has seen all keys. `gates` are that head's, if it is GATED.
DEVICE void write_piece(const Params& params, int batch, int head, int column, const Piece& piece,
                        const Element* gates) {
  constexpr float LOG2_E = 1.44269504f;
  const float sink = SINKS ? exp2f(to_float(params.sinks[head]) * LOG2_E - piece.peak) : 0;
  const float factor = 1.0f / (piece.total + sink);
  auto finished = [&](float value, int i) {
    if constexpr (!GATED) return value * factor;
    return __fdividef(value * factor, 1.0f + __expf(-to_float(gates[column + i])));
  };
  *reinterpret_cast<uint2*>(params.output + (i64(batch) * params.heads.query_heads + head) * HEAD + column) = {
      pack_pair<Element>(finished(piece.values.x, 0), finished(piece.values.y, 1)),
      pack_pair<Element>(finished(piece.values.z, 2), finished(piece.values.w, 3))};
}
