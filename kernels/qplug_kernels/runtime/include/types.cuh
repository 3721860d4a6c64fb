// Number types and small helpers. Kernels include no CUDA header, so that NVRTC alone can compile them.
#pragma once

#define DEVICE __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i8 = signed char;
using i64 = long long;

struct Half {
  u16 bits;
};
struct BFloat16 {
  u16 bits;
};

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

constexpr u32 ALL_LANES = 0xffffffff;

__host__ __device__ constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }

DEVICE float to_float(float value) { return value; }
DEVICE float to_float(double value) { return float(value); }
DEVICE float to_float(BFloat16 value) { return __uint_as_float(u32(value.bits) << 16); }
DEVICE float to_float(Half value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

DEVICE float power_of_two(int exponent) { return __uint_as_float(127 + exponent << 23); }

// Rounds two floats to a 16-bit type, with `low` in the low half of the word.
template <class T>
DEVICE u32 pack_pair(float low, float high) {
  u32 pair;
  if constexpr (is_same<T, Half>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

template <class T>
DEVICE float2 unpack_pair(u32 pair) {
  return make_float2(to_float(T{u16(pair)}), to_float(T{u16(pair >> 16)}));
}

template <class T>
DEVICE T from_float(float value) {
  if constexpr (is_same<T, float>) return value;
  else return T{u16(pack_pair<T>(value, 0.0f))};
}

// The 32-bit address that PTX wants for shared memory.
DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

DEVICE u32 load_shared(u32 address) {
  u32 word;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

DEVICE void load_shared(u32 (&words)[1], u32 address) { words[0] = load_shared(address); }

DEVICE void load_shared(u32 (&words)[2], u32 address) {
  asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "r"(address) : "memory");
}

DEVICE void load_shared(u32 (&words)[4], u32 address) {
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

// Fetches a 128-byte line. Unlike a load, that is safe whatever the kernel in front still writes.
DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// For a pass between two kernels that go forward. It starts on what the first has left in L2, and ends on what the
// second wants first.
DEVICE int block_from_the_end() { return gridDim.x - 1 - blockIdx.x; }

// A barrier among `threads` threads of the block. Barrier 0 is __syncthreads()'s.
DEVICE void sync_named(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

DEVICE void arrive_named(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// For a kernel launched with `overlap`: returns once the kernel before it has finished and its writes show.
DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets a following kernel that was launched with `overlap` set itself up while this one runs.
DEVICE void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
