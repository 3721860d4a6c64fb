// Quantizes a convolution's input as the plain passes of images.cu do, but reads it only once. For Hopper.
//
// No code can be written before the whole image's peak is known. So a cluster of SLABS blocks takes an image, and
// each block holds its slab of the pixels in shared memory until the others have sent it their peaks.
//
// Macros: ELEMENT, of 16 bits; SLABS; SMOOTH; ROTATE.
#include "int8_codes.cuh"
#include "sm80.cuh"
#include "sm90.cuh"

using Element = ELEMENT;

constexpr int THREADS = 512;

struct Params {
  const Element* data;       // [images, pixels, channels], where 8 divides the channels
  const float* input_scale;  // [channels]
  float* scales;             // [images]
  i8* codes;                 // [images, pixels, padded_channels]
  int pixels, channels, padded_channels;
  int rounds;  // pixels that each thread takes
};

struct ClusterPeaks {
  float4 of_blocks[SLABS];  // in x, since `store_in` moves four values
  u64 arrived;
  float scratch[THREADS / 32];

  DEVICE void prepare() {
    if (threadIdx.x == 0) {
      barrier_init(shared_address(&arrived), 1);
      barrier_expect(shared_address(&arrived), sizeof(of_blocks));
      fence_barrier_init();
    }
    sync_cluster();
  }

  // The largest `peak` of all threads in the cluster.
  DEVICE float largest(float peak) {
    peak = reduce<THREADS, THREADS>(peak, scratch, Largest{});
    if (threadIdx.x < SLABS)
      store_in(shared_address(&of_blocks[cluster_rank()]), threadIdx.x, {peak}, shared_address(&arrived));
    barrier_wait(shared_address(&arrived), 0);
#pragma unroll
    for (int block = 0; block < SLABS; block++) peak = max_keeping_nan(peak, of_blocks[block].x);
    return peak;
  }
};

// For each of the eight values, one of the larger magnitude, or a NaN. The signs mean nothing.
DEVICE Vector<Element> larger_magnitudes(Vector<Element> a, const Vector<Element>& b) {
#pragma unroll
  for (int i = 0; i < VECTOR / 2; i++) {
    u32& pair = reinterpret_cast<u32*>(a.values)[i];
    const u32 other = reinterpret_cast<const u32*>(b.values)[i];
    if constexpr (is_same<Element, Half>) asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(other));
    else asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(other));
  }
  return a;
}

// Smooths and rotates a thread's channels. Whole warps call it.
DEVICE Vector<float> transformed(Vector<Element> loaded, const Vector<float>& factors) {
  Vector<float> vector = widened(loaded);
#pragma unroll
  for (int i = 0; i < VECTOR; i++)
    if constexpr (SMOOTH) vector.values[i] = __fmul_rn(vector.values[i], factors.values[i]);
  if constexpr (ROTATE) rotate_block(vector.values);
  return vector;
}

DEVICE float raise_peak(float peak, const Vector<float>& vector) {
#pragma unroll
  for (int i = 0; i < VECTOR; i++) peak = max_keeping_nan(peak, fabsf(vector.values[i]));
  return peak;
}

extern "C" __global__ __launch_bounds__(THREADS) void held_images(const __grid_constant__ Params params) {
  // A thread reads only what it has copied itself, so no barrier guards this.
  extern __shared__ Vector<Element> rounds[][THREADS];
  __shared__ ClusterPeaks peaks;
  auto held = [&](int round) -> Vector<Element>& { return rounds[round][threadIdx.x]; };

  // A thread keeps to eight channels. Those beyond a round's last whole pixel hold zeros.
  const int across = params.padded_channels / VECTOR, round_pixels = THREADS / across;
  const int channel = threadIdx.x % across * VECTOR, pixel_lane = threadIdx.x / across;
  const int image = block_from_the_end() / SLABS, slab = block_from_the_end() % SLABS;
  const int first_pixel = slab * params.rounds * round_pixels + pixel_lane;
  const int own_rounds = pixel_lane < round_pixels ? ceil_div(params.pixels - first_pixel, round_pixels) : 0;
  const i64 first_row = i64(image) * params.pixels + first_pixel;

  allow_next_kernel();
  wait_for_previous_kernel();
  const Element* source = params.data + first_row * params.channels + channel;
  for (int round = 0; round < params.rounds; round++, source += round_pixels * params.channels)
    copy_async(shared_address(&held(round)), source, round < own_rounds && channel < params.channels);
  commit_copies();
  Vector<float> factors = {};
  if constexpr (SMOOTH) factors = load_vector<true>(params.input_scale + channel, params.channels - channel);
  peaks.prepare();
  wait_for_copies<0>();

  float peak = MIN_PEAK;
  if constexpr (ROTATE) {
    for (int round = 0; round < params.rounds; round++) peak = raise_peak(peak, transformed(held(round), factors));
  } else {
    // Smoothing keeps the order of a channel's magnitudes, so only the largest needs it.
    Vector<Element> largest = {};
    for (int round = 0; round < params.rounds; round++) largest = larger_magnitudes(held(round), largest);
    peak = raise_peak(peak, transformed(largest, factors));
  }
  peak = peaks.largest(peak);
  if (threadIdx.x == 0 && slab == 0) params.scales[image] = peak / 127.0f;

  const float multiplier = 127.0f / peak;
  i8* target = params.codes + first_row * params.padded_channels + channel;
  for (int round = 0; round < params.rounds; round++, target += round_pixels * params.padded_channels) {
    const uint2 codes = encode(transformed(held(round), factors).values, multiplier);
    if (round < own_rounds) *reinterpret_cast<uint2*>(target) = codes;
  }
}
