// Asynchronous copies and warp-wide matrix instructions of Ampere and later.
#pragma once
#include "types.cuh"

// Copies BYTES (4, 8 or 16) from global to shared memory, or writes zeros and reads nothing if not `valid`.
template <int BYTES = 16>
DEVICE void copy_async(u32 destination, const void* source, bool valid = true) {
  const int read = valid ? BYTES : 0;
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source), "r"(read) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(destination), "l"(source), "r"(read), "n"(BYTES) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's committed groups are unfinished.
template <int PENDING>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Reads 16 bytes that are used once, without displacing anything in L1.
DEVICE uint4 load_streaming(const void* source) {
  uint4 words;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(source));
  return words;
}

// Loads four matrices of 8 rows by 16 bytes. Lanes 8i to 8i + 7 give the row addresses of matrix i.
DEVICE void load_matrices(u32 (&fragment)[4], u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(row_address)
               : "memory");
}

// The same, with each 8 x 8 matrix of 16-bit values transposed.
DEVICE void load_matrices_transposed(u32 (&fragment)[4], u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(row_address)
               : "memory");
}

// Transposes an 8 x 8 matrix of 16-bit values, of which lane 4g + t holds row g, columns 2t and 2t + 1.
DEVICE u32 transposed(u32 pair) {
  u32 result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(pair));
  return result;
}

// sums[16 x 8] += a[16 x 16] . b[8 x 16], for Half or BFloat16 operands.
template <class T>
DEVICE void mma_16bit(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define QPLUG_MMA(TYPE)                                                 \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE            \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (is_same<T, Half>) QPLUG_MMA("f16");
  else QPLUG_MMA("bf16");
#undef QPLUG_MMA
}

// sums[16 x 8] += a[16 x 32] . b[8 x 32].
DEVICE void mma_int8(int (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// sums[16 x 8] += a[16 x 64, 2:4 compressed] . b[8 x 64]. Lane 4g + 2h + r gives the positions of row g + 8r
// in columns 32h to 32h + 31.
DEVICE void mma_int8_sparse(int (&sums)[4], const u32 (&a)[4], const u32 (&b)[4], u32 positions) {
  asm("mma.sp::ordered_metadata.sync.aligned.m16n8k64.row.col.s32.s8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, 0;"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]), "r"(positions));
}
