// The packed SpQR format as both kernels read it. packing.py describes the tensors.
#pragma once
#include "types.cuh"

// A tile is 16 rows by 16 columns, in 16 words of 64 bits: one word for each row's group of 16 weights.
constexpr int TILE = 16;
constexpr int CODE_BITS = 3;
constexpr u32 CODE_MASK = 7;
// Where a word's high half holds a byte of the tile's record. Rows 2k and 2k + 1 both carry byte k.
constexpr int RECORD_SHIFT = 22;

// ---- Arithmetic on two halves in a word. The explicit rounding keeps the assembler from fusing steps.

DEVICE u32 negate_halves(u32 a) {
  u32 result;
  asm("neg.f16x2 %0, %1;" : "=r"(result) : "r"(a));
  return result;
}

DEVICE u32 multiply_halves(u32 a, u32 b) {
  u32 result;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  return result;
}

DEVICE u32 multiply_add_halves(u32 a, u32 b, u32 c) {
  u32 result;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

DEVICE u32 low_half_twice(u32 pair) {
  u32 result;
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low};}" : "=r"(result) : "r"(pair));
  return result;
}

DEVICE u32 high_half_twice(u32 pair) {
  u32 result;
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high};}" : "=r"(result) : "r"(pair));
  return result;
}

// Two halves: 2^low and 2^high.
__host__ __device__ constexpr u32 powers_of_two(int low, int high) { return (15 + low) << 10 | (15 + high) << 26; }

// ---- Codes

// A half's lowest 11 bits count in steps of 2^-24, so a masked code is already a number. The largest power of
// two that a half can hold, 2^15, brings it to steps of 2^-CODE_SHIFT.
constexpr int CODE_SHIFT = 9;

// code / 2^CODE_SHIFT + addend, for the codes at bit LOW of the low half of `bits` and bit HIGH of the high one.
template <int LOW, int HIGH> DEVICE u32 small_codes_plus(u32 bits, u32 addends) {
  static_assert(LOW + CODE_BITS <= 11 && HIGH + CODE_BITS <= 11);
  const u32 masked = bits & (CODE_MASK << LOW | CODE_MASK << (16 + HIGH));
  return multiply_add_halves(masked, powers_of_two(15 - LOW, 15 - HIGH), addends);
}

// scale * (code - zero point) for two codes, rounded as the format prescribes.
template <int LOW, int HIGH> DEVICE u32 decode_codes(u32 bits, u32 scales, u32 zeros) {
  const u32 small_codes = small_codes_plus<LOW, HIGH>(bits, 0);
  const u32 centered = multiply_add_halves(small_codes, powers_of_two(CODE_SHIFT, CODE_SHIFT), negate_halves(zeros));
  return multiply_halves(centered, scales);
}

// The scales and zero points of two groups, as pairs of halves.
struct Grids { u32 scales, zeros; };

// `first` and `second` are the low halves of two words of one tile, and `record` is that tile's.
DEVICE Grids decode_grids(u32 first, u32 second, uint2 record) {
  const u32 codes = __byte_perm(first, second, 0x5410);
  return {decode_codes<0, 0>(codes, low_half_twice(record.x), low_half_twice(record.y)),
          decode_codes<CODE_BITS, CODE_BITS>(codes, high_half_twice(record.x), high_half_twice(record.y))};
}

// ---- Outliers

DEVICE int outlier_column(u32 entry) { return entry & 0xffff; }
DEVICE float outlier_value(u32 entry) { return to_float(Half{u16(entry >> 16)}); }

// A row's outliers are every ENTRY_STRIDE-th entry of a range: PTCSR interleaves the 16 rows of a band.
constexpr int ENTRY_STRIDE = PTCSR ? TILE : 1;

struct Entries {
  int next, end;
  DEVICE bool any() const { return next < end; }
  // Moves from the start of the range to a row's outlier number `index`.
  DEVICE void seek(int row, int index) { next += row % ENTRY_STRIDE + index * ENTRY_STRIDE; }
};

// The range that holds the outliers of a row.
DEVICE Entries entries_of(const int* row_offsets, int row) {
  const int* offsets = row_offsets + row / ENTRY_STRIDE;
  return {__ldg(offsets), __ldg(offsets + 1)};
}
