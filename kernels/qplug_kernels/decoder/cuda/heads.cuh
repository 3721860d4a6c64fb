// Takes a token's heads from the projections to the attention: the norms of Q and K, the rotary embedding and the
// cache.
//
// Macros: ELEMENT; HEAD features, of which the first ROTARY are rotated (16 divides both); HEAD_NORM.
#pragma once
#include "vectors.cuh"

using Element = ELEMENT;

// The lanes that share a head. Where 8 times this is more than HEAD, the last ones are idle.
constexpr int HEAD_LANES = HEAD <= 32 ? 4 : HEAD <= 64 ? 8 : HEAD <= 128 ? 16 : 32;

enum Role { QUERY, KEY, VALUE };

struct Heads {
  Element* projections[3];         // by role: [batch * tokens, heads * HEAD]
  const Element* norm_weights[2];  // by role: [HEAD]
  const Element *cosines, *sines;  // [batch, capacity, ROTARY]
  Element* caches[2];              // keys and values: [batch, kv_heads, capacity, HEAD]
  int strides[3];                  // by role, between the projections' rows
  float norm_epsilon, norm_offset;
  int query_heads, kv_heads, capacity;
};

DEVICE int head_column() { return threadIdx.x % HEAD_LANES * VECTOR; }

DEVICE Element* projected(const Heads& heads, Role role, int row, int head) {
  return heads.projections[role] + i64(row) * heads.strides[role] + head * HEAD;
}

DEVICE Element* cached(const Heads& heads, Role role, int batch, int head, int slot) {
  return heads.caches[role - KEY] + ((i64(batch) * heads.kv_heads + head) * heads.capacity + slot) * HEAD;
}

// This lane's part of a head as attention reads it, or zeros unless `present`. Whole warps must call it.
DEVICE Vector<Element> prepare_head(const Heads& heads, Role role, const Element* source, int batch, int slot,
                                    bool present) {
  const int column = head_column();
  const bool has_values = present && column < HEAD, turns = present && role != VALUE && column < ROTARY;
  const i64 angle = (i64(batch) * heads.capacity + slot) * ROTARY + column;
  Vector<float> own = widened(load_vector<true>(source + column, has_values));
  const Vector<Element> cosines = load_vector<true>(heads.cosines + angle, turns);
  const Vector<Element> sines = load_vector<true>(heads.sines + angle, turns);
  if constexpr (HEAD_NORM) {
    const Vector<Element> weight = load_vector<true>(heads.norm_weights[role == KEY] + column, has_values);
    const float mean = reduce<HEAD_LANES, 32>(sum_of_squares(own), nullptr, Sum{}) / HEAD;
    if (role != VALUE) own = normalized(own, rsqrtf(mean + heads.norm_epsilon), weight, heads.norm_offset);
  }
  // Feature i turns together with feature i + ROTARY / 2.
  const bool leads = column < ROTARY / 2;
  const int partner = (column + (leads ? ROTARY / 2 : -ROTARY / 2)) / VECTOR;
#pragma unroll
  for (int i = 0; i < VECTOR; i++) {
    const float other = __shfl_sync(ALL_LANES, own.values[i], partner, HEAD_LANES);
    if (turns)
      own.values[i] =
          own.values[i] * to_float(cosines.values[i]) + (leads ? -other : other) * to_float(sines.values[i]);
  }
  return narrowed<Element>(own);
}

DEVICE void store_head(Element* destination, const Vector<Element>& part) {
  if (head_column() < HEAD) *reinterpret_cast<Vector<Element>*>(destination + head_column()) = part;
}
