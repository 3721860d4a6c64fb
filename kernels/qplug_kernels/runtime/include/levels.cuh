// Turns the codes of a tile into their levels, exactly and two at a time.
//
// A kind of levels has the BITS of a code, and decode(words, w, fragment). From a lane's words of a tile, that gives
// the lane's part of the A operand for the features from 16w on, as multiples of UNIT. A kind with a LOG_SHRINK also
// has decode_raw, which saves a step and gives (level + RAW_BIAS) / 2^LOG_SHRINK.
//
// The integer pipe runs at half rate and sets the pace, so each kind spends as few shifts and masks as it can.
#pragma once
#include "band.cuh"

constexpr bool IS_HALF = is_same<Element, Half>;
constexpr u32 MINUS_ZEROS = 0x80008000;

DEVICE u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  u32 result;
  if constexpr (IS_HALF) asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  else asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// (word & mask) | rest, in one instruction where the compiler would take two.
DEVICE u32 masked_into(u32 word, u32 mask, u32 rest) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(word), "r"(mask), "r"(rest));
  return result;
}

// Picks four bytes by the low nibbles of `selector`. One with its top bit set gives that byte's sign in every bit.
DEVICE u32 permuted(u32 low, u32 high, u32 selector) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

DEVICE u32 twice(u32 half) { return half * 0x10001; }

// A pair of a number that Element holds exactly. Unlike a conversion, the compiler can work this out.
DEVICE u32 constant_pair(float value) {
  const u32 bits = __float_as_uint(value);
  if (!IS_HALF || value == 0) return twice(bits >> 16);
  return twice((bits >> 16 & 0x8000) | ((bits & 0x7fffffff) >> 13) - ((127 - 15) << 10));
}

// Where an Element's low bits count up evenly. FP16 does so for 10 bits under the exponent of 1024. BF16 has only 7
// bits of mantissa, but its subnormals and the numbers just above them count up for 8, in steps of 2^-133.
struct Counting {
  static constexpr int ROOM = IS_HALF ? 10 : 8;
  static constexpr u32 EXPONENTS = IS_HALF ? 0x64006400 : 0;
  static constexpr float UNIT = IS_HALF ? 1 : 64;

  // The counts that start at bit `place` of each half, plus `lowest`.
  static DEVICE u32 levels(u32 pair, int place, int lowest) {
    const float step = (IS_HALF ? 1 : 0x1p127f) / (1 << place);
    return multiply_add_pairs(pair, constant_pair(step), constant_pair(IS_HALF ? lowest - 1024 * step : lowest / UNIT));
  }
};

// The integers from LOWEST on.
template <int WIDTH, int LOWEST>
struct Integers : Counting {
  static constexpr int BITS = WIDTH, LOG_SHRINK = 0, RAW_BIAS = 0;

  static DEVICE void decode(const u32 (&words)[BITS], int w, u32 (&fragment)[4]) {
    constexpr u32 MASK = (1 << BITS) - 1;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int word = (4 * w + i) * BITS / 16, place = (4 * w + i) * BITS % 16;
      if (place + BITS > 16) {
        const u32 low = 0xffff >> place, start = masked_into(words[word] >> place, twice(low), EXPONENTS);
        fragment[i] = levels(masked_into(words[(word + 1) % BITS] << 16 - place, twice(MASK ^ low), start), 0, LOWEST);
      } else {
        // Several codes share a shift.
        const int shift = place + BITS <= ROOM ? 0 : min(place, 8), rest = place - shift;
        fragment[i] = levels(masked_into(words[word] >> shift, twice(MASK << rest), EXPONENTS), rest, LOWEST);
      }
    }
  }
};

// Floats of 4 or 8 bits, whose codes are their own sign, exponent and mantissa. Those move to their places in an
// Element, which shrinks all of them alike, subnormals too.
template <int EXPONENT, int MANTISSA>
struct SmallFloats {
  static constexpr int BITS = 1 + EXPONENT + MANTISSA;
  static constexpr int LOG_SHRINK = (IS_HALF ? 16 : 128) - (1 << EXPONENT - 1), RAW_BIAS = 0;
  static constexpr float UNIT = 1;

  static DEVICE void decode_raw(const u32 (&words)[BITS], int w, u32 (&fragment)[4]) {
    constexpr int TARGET = (IS_HALF ? 10 : 7) - MANTISSA;
    constexpr u32 MAGNITUDES = ((1 << BITS - 1) - 1 << TARGET) * 0x10001;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const u32 word = words[(4 * w + i) * BITS / 16], place = (4 * w + i) * BITS % 16;
      if constexpr (TARGET + 2 * BITS <= 16) {
        // Two copies of the code do not overlap, so one product puts both the magnitude and the sign in place.
        const u32 code = word >> place / 8 * 8 & twice((1 << BITS) - 1 << place % 8);
        fragment[i] = code * ((1 << TARGET) + (1 << 16 - BITS) >> place % 8) & (MINUS_ZEROS | MAGNITUDES);
      } else {
        const u32 moved = place < TARGET ? word << TARGET - place : word >> place - TARGET;
        fragment[i] = masked_into(moved, MAGNITUDES, word << 16 - BITS - place & MINUS_ZEROS);
      }
    }
  }

  static DEVICE void decode(const u32 (&words)[BITS], int w, u32 (&fragment)[4]) {
    decode_raw(words, w, fragment);
#pragma unroll
    for (u32& pair : fragment) pair = multiply_add_pairs(pair, constant_pair(power_of_two(LOG_SHRINK)), MINUS_ZEROS);
  }
};

// Sixteen integers, eight at or below zero and then eight at or above it, given as bytes of their magnitudes.
//
// A permutation looks up four codes among eight bytes. For a code of the other eight it gives a byte's sign, which is
// zero since no magnitude reaches 128, so the two lookups need only be subtracted.
template <u32 BELOW_0, u32 BELOW_1, u32 ABOVE_0, u32 ABOVE_1>
struct Table : Counting {
  // A raw byte is a subnormal.
  static constexpr int BITS = 4, LOG_SHRINK = IS_HALF ? 24 : 133, RAW_BIAS = 128;

  static DEVICE void decode_raw(const u32 (&words)[BITS], int w, u32 (&fragment)[4]) {
    // An instruction holds only one constant, and the compiler would load the other anew for each. Adding a zero that
    // it cannot see keeps that one in a register.
    const u32 hidden_zero = threadIdx.z, below = BELOW_0 + hidden_zero, above = ABOVE_0 + hidden_zero;
#pragma unroll
    for (int u = 0; u < 2; u++) {
      const u32 codes = permuted(words[w], 0, u ? 0x31 : 0x20);
      const u32 bytes = permuted(above, ABOVE_1, codes ^ 0x8888) - permuted(below, BELOW_1, codes) + 0x80808080;
      fragment[2 * u + 1] = permuted(bytes, 0, 0x4341);
      // Unlike a mask, a product does not need the integer pipe.
      fragment[2 * u] = bytes + fragment[2 * u + 1] * (hidden_zero - 256);
    }
  }

  static DEVICE void decode(const u32 (&words)[BITS], int w, u32 (&fragment)[4]) {
    decode_raw(words, w, fragment);
#pragma unroll
    for (u32& pair : fragment) pair = levels(pair + EXPONENTS, 0, -RAW_BIAS);
  }
};
