// Takes a token's heads from the projections to the attention: their norms, the rotary embedding and the cache.
//
// Macros: ELEMENT; HEAD features, of which the first ROTARY are rotated (16 divides both); HEAD_NORM on Q and K;
// VALUE_NORM, which has no weight; GATED if a gate of HEAD features follows each query.
#pragma once
#include "vectors.cuh"

using Element = ELEMENT;

// The lanes that share a head, and the vectors that each has. What lies past HEAD is idle.
constexpr int HEAD_LANES = HEAD <= 32 ? 4 : HEAD <= 64 ? 8 : HEAD <= 128 ? 16 : 32;
constexpr int HEAD_VECTORS = ceil_div(HEAD, HEAD_LANES* VECTOR);

enum Role { QUERY, KEY, VALUE };

struct Heads {
  const Element* projections[3];   // by role: [batch * tokens, heads * HEAD]
  const Element* norm_weights[2];  // by role: [HEAD]
  const Element *cosines, *sines;  // [batch, slots, ROTARY]
  Element* caches[2];              // keys and values: [batch, kv_heads, capacity, HEAD], with slot s at s % capacity
  int strides[3];                  // by role, between the projections' rows
  float norm_epsilon, norm_offset;
  int query_heads, kv_heads, slots, capacity;
};

struct HeadPart {
  Vector<Element> vectors[HEAD_VECTORS];
};

DEVICE int head_column(int vector) { return (vector * HEAD_LANES + threadIdx.x % HEAD_LANES) * VECTOR; }

DEVICE const Element* projected(const Heads& heads, Role role, int row, int head) {
  return heads.projections[role] + i64(row) * heads.strides[role] + head * (GATED && role == QUERY ? 2 * HEAD : HEAD);
}

DEVICE Element* cached(const Heads& heads, Role role, int batch, int head, int place) {
  return heads.caches[role - KEY] + ((i64(batch) * heads.kv_heads + head) * heads.capacity + place) * HEAD;
}

// This lane's part of a head as attention reads it, or zeros unless `present`. Whole warps must call it.
DEVICE HeadPart prepare_head(const Heads& heads, Role role, const Element* source, int batch, int slot, bool present) {
  const bool has_weight = HEAD_NORM && role != VALUE;
  const Element* const weights = heads.norm_weights[role == KEY];
  // Feature i turns together with feature i + ROTARY / 2. Index 0 is for the lane's own, and 1 for their partners.
  Vector<Element> inputs[HEAD_VECTORS][2], scales[HEAD_VECTORS][2], cosines[HEAD_VECTORS], sines[HEAD_VECTORS];
  auto turns = [&](int v) { return present && role != VALUE && head_column(v) < ROTARY; };
  float squares = 0;
#pragma unroll
  for (int v = 0; v < HEAD_VECTORS; v++) {
    const int column = head_column(v), partner = column + (column < ROTARY / 2 ? ROTARY / 2 : -ROTARY / 2);
    const bool has_values = present && column < HEAD;
    const i64 angle = (i64(batch) * heads.slots + slot) * ROTARY + column;
    inputs[v][0] = load_vector<true>(source + column, has_values);
    inputs[v][1] = load_vector<true>(source + partner, turns(v));
    scales[v][0] = load_vector<true>(weights + column, has_values && has_weight);
    scales[v][1] = load_vector<true>(weights + partner, turns(v) && has_weight);
    cosines[v] = load_vector<true>(heads.cosines + angle, turns(v));
    sines[v] = load_vector<true>(heads.sines + angle, turns(v));
    squares += sum_of_squares(widened(inputs[v][0]));
  }
  float factor = 1;
  if constexpr (HEAD_NORM) {
    const float mean = reduce<HEAD_LANES, 32>(squares, nullptr, Sum{}) / HEAD;
    if (VALUE_NORM || role != VALUE) factor = rsqrtf(mean + heads.norm_epsilon);
  }
  auto scaled = [&](int v, int whose) {
    const Vector<float> values = widened(inputs[v][whose]);
    return HEAD_NORM ? normalized(values, factor, scales[v][whose], has_weight ? heads.norm_offset : 1) : values;
  };
  HeadPart part;
#pragma unroll
  for (int v = 0; v < HEAD_VECTORS; v++) {
    Vector<float> own = scaled(v, 0), other = scaled(v, 1);
    const float sign = head_column(v) < ROTARY / 2 ? -1 : 1;
#pragma unroll
    for (int i = 0; i < VECTOR; i++)
      if (turns(v))
        own.values[i] =
            own.values[i] * to_float(cosines[v].values[i]) + sign * other.values[i] * to_float(sines[v].values[i]);
    part.vectors[v] = narrowed<Element>(own);
  }
  return part;
}

DEVICE void store_head(Element* destination, const HeadPart& part) {
#pragma unroll
  for (int v = 0; v < HEAD_VECTORS; v++)
    if (head_column(v) < HEAD) *reinterpret_cast<Vector<Element>*>(destination + head_column(v)) = part.vectors[v];
}
