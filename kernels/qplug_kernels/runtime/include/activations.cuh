// The functions that gate a feed-forward layer.
#pragma once
#include "types.cuh"

enum Gate { NO_GATE, GELU, GELU_TANH, SILU };

// x * Phi(x), with erfc from Abramowitz and Stegun 7.1.26 (error under 1.5e-7) at half of erff's cost.
DEVICE float gelu(float x) {
  const float t = __fdividef(1.0f, 1.0f + 0.2316419f * fabsf(x));
  const float series =
      t * (0.127414796f + t * (-0.142248368f + t * (0.7107068705f + t * (-0.7265760135f + t * 0.5307027145f))));
  const float tail = series * __expf(-0.5f * x * x);
  return x * (x > 0 ? 1.0f - tail : tail);
}

template <Gate WHICH>
DEVICE float activate(float x) {
  if constexpr (WHICH == GELU) return gelu(x);
  // Both others are x * sigmoid(y), since (1 + tanh(y / 2)) / 2 = sigmoid(y).
  const float y = WHICH == SILU ? x : x * (1.5957691216f + 0.0713548163f * x * x);
  return __fdividef(x, 1.0f + __expf(-y));
}

// At half the cost, and to within |x| / 3,000, for values that are about to become 8-bit codes.
template <Gate WHICH>
DEVICE float activate_roughly(float x) {
  // GELU's polynomial is a minimax fit, and turns back beyond this square, where tanh has long been 1.
  const float square = WHICH == GELU ? fminf(x * x, 50.0f) : x * x;
  const float slope = WHICH == SILU   ? 0.5f
                      : WHICH == GELU ? 0.7975078840f + square * (0.0370056465f - square * 0.0003515169f)
                                     : 0.7978845608f + square * 0.0356774081f;
  float tanh;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(x * slope));
  return fmaf(0.5f * x, tanh, 0.5f * x);
}
