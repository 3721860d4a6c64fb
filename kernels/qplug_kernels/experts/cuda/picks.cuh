// Which experts a token goes to, and with what weights: as given, or chosen here from its router's logits.
//
// Macros: ELEMENT; PICKS for each token; LOGITS, the experts that a router scores, or 0 if the picks are given;
// SHARED if the last pick is always the expert that follows those.
#pragma once
#include "vectors.cuh"

using Element = ELEMENT;

struct Picks {
  i64* experts;                  // [tokens, PICKS]; one that does not exist adds nothing
  float* weights;                // like the experts
  const Element* logits;         // [tokens, LOGITS]
  const Element* shared_logits;  // [tokens], whose sigmoid weighs the shared expert
  const Element* expert_scales;  // [LOGITS], or null
  float logit_scale;
  float gain;      // on every weight
  int normalizes;  // whether the softmax is over the picked experts alone
};

struct Pick {
  int expert;
  float weight;
};

// Past L1, since a kernel may read its picks before the one in front has finished.
DEVICE Element load_logit(const Element* address) { return {__ldcg(&address->bits)}; }

// Lane j of a warp gets the token's pick j.
DEVICE Pick pick_of_lane(const Picks& picks, int token) {
  const int lane = threadIdx.x % 32;
  if constexpr (LOGITS == 0) {
    const i64 index = i64(token) * PICKS + min(lane, PICKS - 1);
    return {int(__ldcg(picks.experts + index)), __ldcg(picks.weights + index)};
  } else {
    constexpr int CHOSEN = PICKS - SHARED, OWN = LOGITS ? ceil_div(LOGITS, 32) : 1;
    // A key sorts as its logit does. Its lower half is the expert, so that no two are equal and the first wins a tie.
    auto logit_of = [&](u32 key) {
      return to_float(Element{u16(key >> 16 ^ (key >> 31 ? 0x8000 : 0xffff))}) * picks.logit_scale;
    };
    const Element shared_logit = SHARED ? load_logit(picks.shared_logits + token) : Element{};
    u32 keys[OWN] = {};
#pragma unroll
    for (int i = 0; i < OWN; i++)
      if (const int expert = 32 * i + lane; expert < LOGITS) {
        const u32 bits = load_logit(picks.logits + i64(token) * LOGITS + expert).bits;
        keys[i] = (bits ^ (bits >> 15 ? 0xffff : 0x8000)) << 16 | (0xffff - expert);
      }
    u32 chosen = 0;
#pragma unroll
    for (int round = 0; round < CHOSEN; round++) {
      u32 best = 0;
#pragma unroll
      for (int i = 0; i < OWN; i++) best = max(best, keys[i]);
      best = __reduce_max_sync(ALL_LANES, best);
#pragma unroll
      for (int i = 0; i < OWN; i++) keys[i] = keys[i] == best ? 0 : keys[i];
      if (lane == round) chosen = best;
    }
    const int expert = lane < CHOSEN ? 0xffff - (chosen & 0xffff) : LOGITS;
    const float peak = logit_of(__shfl_sync(ALL_LANES, chosen, 0));
    float share = lane < CHOSEN ? __expf(logit_of(chosen) - peak) : 0, total = share;
#pragma unroll
    for (int i = 0; i < OWN; i++) total += keys[i] && !picks.normalizes ? __expf(logit_of(keys[i]) - peak) : 0;
    share = __fdividef(share, reduce<32, 32>(total, nullptr, Sum{}));
    if (picks.expert_scales && lane < CHOSEN) share *= to_float(picks.expert_scales[expert]);
    if (lane >= CHOSEN) share = __fdividef(1.0f, 1.0f + __expf(-to_float(shared_logit)));
    return {expert, share * picks.gain};
  }
}
