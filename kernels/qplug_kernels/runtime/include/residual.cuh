// A row of the residual takes in what was waiting for it, and is normalized. One block holds the row in registers.
//
// One or two ADDENDS may wait. Two get a norm each, and AFTER puts one more on their sum. The residual is then
// (input + addend_gain * that) * gain.
//
// Macros: ELEMENT; BLOCK_THREADS that hold VECTORS vectors each; ADDENDS; AFTER; GAIN, the type of the gain.
#pragma once
#include "vectors.cuh"

using Element = ELEMENT;

struct Norm {
  const Element* weight;  // [features]
  float epsilon, offset;
};

struct Pending {
  Norm after, first_norm, second_norm;
  const Element *first, *second;  // like the residual
  const GAIN* gain;               // [1], or null
  Element* sum;                   // the new residual
  float addend_gain;
};

// A thread's part of a row, with zeros past its end. Each operation rounds, as it does in the model.
struct Row {
  Vector<Element> vectors[VECTORS];
  int features;

  static DEVICE int column(int vector) { return (vector * BLOCK_THREADS + threadIdx.x) * VECTOR; }

  DEVICE Row(const Element* row, int features) : features(features) {
#pragma unroll
    for (int v = 0; v < VECTORS; v++) vectors[v] = load_vector<true>(row + column(v), features - column(v));
  }

  DEVICE void store(Element* row, int count) const {
#pragma unroll
    for (int v = 0; v < VECTORS; v++)
      if (column(v) < count) *reinterpret_cast<Vector<Element>*>(row + column(v)) = vectors[v];
  }

  DEVICE void add(const Row& other, float other_gain = 1, float gain = 1) {
#pragma unroll
    for (int v = 0; v < VECTORS; v++) {
      Vector<float> sum = widened(vectors[v]);
#pragma unroll
      for (int i = 0; i < VECTOR; i++)
        sum.values[i] = (sum.values[i] + other_gain * to_float(other.vectors[v].values[i])) * gain;
      vectors[v] = narrowed<Element>(sum);
    }
  }

  DEVICE void normalize(const Norm& norm, const Row& weight, float gain = 1) {
    __shared__ float scratch[BLOCK_THREADS / 32];
    float squares = 0;
#pragma unroll
    for (int v = 0; v < VECTORS; v++) squares += sum_of_squares(widened(vectors[v]));
    const float mean = reduce<BLOCK_THREADS, BLOCK_THREADS>(squares, scratch, Sum{}) / features;
    const float factor = rsqrtf(mean + norm.epsilon) * gain;
#pragma unroll
    for (int v = 0; v < VECTORS; v++)
      vectors[v] = narrowed<Element>(normalized(widened(vectors[v]), factor, weight.vectors[v], norm.offset));
  }
};

// Its constructor reads only the model's constants, so it may run before the kernel in front has finished. What is not
// used is not read.
class Residual {
 public:
  DEVICE Residual(const Norm& norm, const Pending& pending, int features)
      : norm(norm),
        pending(pending),
        weight(norm.weight, features),
        after(pending.after.weight, features),
        first_weight(pending.first_norm.weight, features),
        second_weight(pending.second_norm.weight, features),
        gain(pending.gain ? to_float(*pending.gain) : 1) {}

  // The norm, times `output_gain`, of the row that starts at `start`. If it `writes_sum`, the new residual is stored.
  DEVICE Row normalized_row(const Element* input, i64 start, bool writes_sum, float output_gain = 1) const {
    const int features = weight.features;
    Row row(input + start, features), first(pending.first + start, features), second(pending.second + start, features);
    if constexpr (ADDENDS == 2) {
      first.normalize(pending.first_norm, first_weight);
      second.normalize(pending.second_norm, second_weight);
      first.add(second);
    }
    if constexpr (AFTER) first.normalize(pending.after, after);
    if constexpr (ADDENDS > 0) {
      row.add(first, pending.addend_gain, gain);
      if (writes_sum) row.store(pending.sum + start, features);
    }
    row.normalize(norm, weight, output_gain);
    return row;
  }

 private:
  Norm norm;
  const Pending& pending;
  Row weight, after, first_weight, second_weight;
  float gain;
};
