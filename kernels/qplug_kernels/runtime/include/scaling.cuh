// Reads a group's scale and offset from the records that `weight_only/scaling.py` describes.
//
// A kind of scale has read(record, field, entry), which gives those of a lane's two channels in FP32.
//
// Macros: SCALES, the kind; GROUP; SPAN, the features of a record; RECORD_BYTES; the byte at which each field starts,
// as SCALES_AT, and where a format has them, MINIMUMS_AT or ZERO_POINTS_AT.
#pragma once
#include "band.cuh"

constexpr int RECORD_GROUPS = SPAN / GROUP;

// The numbers of a lane's two channels, in the low 2 * BITS bits.
template <int BITS, int ENTRIES = RECORD_GROUPS>
DEVICE u32 pair_in(u32 field, u32 entry) {
  constexpr u32 PAIR_BITS = 2 * BITS, LANE_BITS = ENTRIES * PAIR_BITS;
  const u32 g = threadIdx.x % 32 / 4, bit = g * (LANE_BITS % 32) + entry * PAIR_BITS;
  auto word_of = [&](u32 bit) { return load_shared(field + (g * (LANE_BITS / 32) + bit / 32) * 4); };
  if constexpr (32 % PAIR_BITS == 0) return word_of(bit) >> bit % 32;
  else return __funnelshift_r(word_of(bit), word_of(bit + PAIR_BITS - 1), bit);
}

template <int BITS, bool SIGNED>
DEVICE float2 integer_pair(u32 pair) {
  auto at = [&](int place) {
    const u32 top = pair << 32 - BITS - place;
    return SIGNED ? float(int(top) >> 32 - BITS) : float(top >> 32 - BITS);
  };
  return {at(0), at(BITS)};
}

// `units` is where a kind that counts in a block's FP16 finds that.
struct Field {
  u32 address, units;
};

template <class T>
struct FloatScales {
  static DEVICE float2 read(Field field, u32 entry) {
    if constexpr (is_same<T, float>) {
      u32 words[2];
      load_shared(words, field.address + threadIdx.x % 32 / 4 * 8);
      return {__uint_as_float(words[0]), __uint_as_float(words[1])};
    } else return unpack_pair<T>(pair_in<16>(field.address, entry));
  }
};

struct PowersOfTwo {
  static DEVICE float2 read(Field field, u32 entry) {
    const u32 pair = pair_in<8>(field.address, entry);
    return {__uint_as_float(pair << 23 & 0x7f800000), __uint_as_float(pair << 15 & 0x7f800000)};
  }
};

struct E4m3Scales {
  static DEVICE float2 read(Field field, u32 entry) {
    const u32 pair = pair_in<8>(field.address, entry);
#if __CUDA_ARCH__ >= 890
    u32 halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(pair)));
    return unpack_pair<Half>(halves);
#else
    // No scale is negative, and FP16's exponent has a bias that is 8 greater.
    const float2 small = unpack_pair<Half>(__byte_perm(pair, 0, 0x4140) << 7);
    return {256 * small.x, 256 * small.y};
#endif
  }
};

template <int BITS, bool SIGNED>
struct IntegerScales {
  static DEVICE float2 read(Field field, u32 entry) {
    const float2 count = integer_pair<BITS, SIGNED>(pair_in<BITS>(field.address, entry));
    const float2 unit = unpack_pair<Half>(pair_in<16, 1>(field.units, 0));
    return {count.x * unit.x, count.y * unit.y};
  }
};

#if defined(MINIMUMS_AT) || defined(ZERO_POINTS_AT)
constexpr bool HAS_OFFSETS = true;
#else
constexpr bool HAS_OFFSETS = false;
#endif

// Of a lane's two channels. A weight is its level times the scale, plus the offset.
struct Group {
  float2 scale, offset = {-0.0f, -0.0f};

  // `records` is the address of the one that covers the feature `start`, and the group lies `distance` features on.
  DEVICE Group(u32 records, u32 start, u32 distance) {
    const u32 record = records + distance / SPAN * RECORD_BYTES, entry = (start + distance) / GROUP % RECORD_GROUPS;
    scale = SCALES::read({record + SCALES_AT, record}, entry);
#ifdef MINIMUMS_AT
    const float2 minimum = SCALES::read({record + MINIMUMS_AT, record + 2 * BAND}, entry);
    offset = {-minimum.x, -minimum.y};
#endif
#ifdef ZERO_POINTS_AT
    const float2 zero = integer_pair<8, false>(pair_in<8>(record + ZERO_POINTS_AT, entry));
    offset = {-(zero.x + LOWEST_LEVEL) * scale.x, -(zero.y + LOWEST_LEVEL) * scale.y};
#endif
  }
};
