// Hopper's barriers, tensor copies (TMA), clusters and warpgroup matrix instructions.
#pragma once
#include "types.cuh"

constexpr int WARPGROUP = 128;

struct alignas(64) TensorMap {
  u8 opaque[128];
};

// True in one lane of a converged warp. Unlike a test of the lane, it tells the compiler that one thread runs
// what follows, which can then stay in uniform registers as TMA needs.
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// ---- Barriers in shared memory, 8 bytes each

DEVICE void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Makes new barriers visible to the copy engine and the cluster. A block or cluster barrier must follow.
DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives at the barrier with the same address in another block of the cluster.
DEVICE void barrier_arrive_in(u32 barrier, int block_rank) {
  asm volatile(
      "{.reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
      " mbarrier.arrive.shared::cluster.b64 _, [remote];}" ::"r"(barrier),
      "r"(block_rank)
      : "memory");
}

// Arrives, and makes the current phase also wait for `bytes` of tensor copies.
DEVICE void barrier_expect(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Waits for the phase with this parity to end. On a new barrier, parity 1 returns at once.
DEVICE void barrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{.reg .pred done; WAIT: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra WAIT;}" ::"r"(
          barrier),
      "r"(parity)
      : "memory");
}

// A position in a ring of pipeline stages, with the parity of the lap.
template <int LENGTH>
struct Ring {
  int stage = 0;
  u32 parity = 0;
  DEVICE void advance() {
    if (++stage == LENGTH) stage = 0, parity ^= 1;
  }
};

// ---- Tensor copies. Coordinates count elements, innermost first.

DEVICE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

DEVICE void tma_load(u32 destination, const TensorMap& map, int x, int y, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
          destination),
      "l"(&map), "r"(x), "r"(y), "r"(barrier)
      : "memory");
}

// Writes the same addresses, and signals the same barrier, in each block of the cluster that `blocks` masks.
DEVICE void tma_multicast(u32 destination, const TensorMap& map, int x, int y, u32 barrier, u16 blocks) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(destination),
      "l"(&map), "r"(x), "r"(y), "r"(barrier), "h"(blocks)
      : "memory");
}

// Fetches a box into L2 only.
DEVICE void tma_prefetch(const TensorMap& map, int x, int y) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(x), "r"(y) : "memory");
}

// Loads one tap of a run of convolution windows, the first of which has its corner at (image, y, x).
template <bool MULTICAST>
DEVICE void tma_load_windows(u32 destination, const TensorMap& map, int channel, int x, int y, int image, u16 tap_x,
                             u16 tap_y, u32 barrier, u16 blocks) {
#define QPLUG_IM2COL(SUFFIX, MASK)                                                                                    \
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes" SUFFIX            \
               " [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8}" MASK ";" ::"r"(destination),                           \
               "l"(&map), "r"(channel), "r"(x), "r"(y), "r"(image), "r"(barrier), "h"(tap_x), "h"(tap_y), "h"(blocks) \
               : "memory")
  if constexpr (MULTICAST) QPLUG_IM2COL(".multicast::cluster", ", %9");
  else QPLUG_IM2COL("", "");
#undef QPLUG_IM2COL
}

DEVICE void tma_store(const TensorMap& map, int x, int y, u32 source) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map), "r"(x),
               "r"(y), "r"(source)
               : "memory");
}

DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's committed stores still read shared memory.
template <int PENDING>
DEVICE void wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Orders this thread's ordinary writes to shared memory before reads by TMA or wgmma.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Stores four 8 x 8 matrices of 16-bit values, transposed. Lanes 8i to 8i + 7 give the row addresses of matrix i.
DEVICE void store_matrices_transposed(u32 row_address, const u32 (&fragment)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
               "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3])
               : "memory");
}

// ---- Clusters

DEVICE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Writes to the same address in the shared memory of another block of the cluster, and counts the bytes at its barrier.
DEVICE void store_in(u32 address, int block_rank, float4 values, u32 barrier) {
  asm volatile(
      "{.reg .b32 remote, counter; mapa.shared::cluster.u32 remote, %0, %1; mapa.shared::cluster.u32 counter, %6, %1;"
      " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [remote], {%2, %3, %4, %5}, [counter];}" ::
          "r"(address),
      "r"(block_rank), "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(barrier)
      : "memory");
}

// ---- Warpgroup matrix instructions. `wgmma_function` in Python writes the multiplications themselves.

template <int COUNT>
DEVICE void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Describes a K-major tile whose rows of ROW_BYTES (32, 64 or 128) are swizzled over that same span.
// Adding n to the descriptor moves it on by 16n bytes.
template <int ROW_BYTES>
DEVICE u64 matrix_descriptor(u32 address) {
  constexpr u64 swizzle = ROW_BYTES == 128 ? 1 : ROW_BYTES == 64 ? 2 : 3;
  constexpr u64 eight_row_stride = 8 * ROW_BYTES >> 4;
  return u64((address & 0x3ffff) >> 4) | 1ull << 16 | eight_row_stride << 32 | swizzle << 62;
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of the sums across a wgmma wait, which does not name them.
template <class Integer, int COUNT>
DEVICE void pin_registers(Integer (&sums)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+r"(sums[i])::"memory");
}

template <int COUNT>
DEVICE void pin_registers(float (&sums)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(sums[i])::"memory");
}
