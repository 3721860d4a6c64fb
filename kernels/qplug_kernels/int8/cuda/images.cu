// Quantizes a convolution's input with one scale for each image, optionally after GroupNorm and SiLU.
//
//   plain:       image_peaks -> write_images
//   GROUP_NORM:  channel_statistics -> group_terms -> write_images
//   and ROTATE:  channel_statistics -> group_terms -> image_peaks -> write_images
//
// The normalized tensor is never stored. Normalization is affine in each channel, so its peak follows from each
// channel's smallest and largest input, which the pass for the mean and variance finds as well. A rotation mixes
// the channels, and so needs a pass for the peak.
//
// Macros: ELEMENT; PLANAR for [images, channels, pixels] input, which is otherwise [images, pixels, channels];
// CHANNELS_ALIGNED if 8 divides the channels; SMOOTH; ROTATE; GROUP_NORM; SILU; ENCODE to write INT8 codes rather
// than elements.
#include "int8_codes.cuh"

using Element = ELEMENT;
// In planes the lanes that would rotate a block together lie in different warps.
static_assert(!(ROTATE && PLANAR));

// A block takes 64 channels of one slab of an image's pixels, 32 pixels at a time.
constexpr int THREADS = 256, BLOCK_CHANNELS = 64, PIXEL_LANES = 32;
// Loads that each thread keeps in flight.
constexpr int BATCH = 4;

// Sums are of the distance from the channel's first pixel, so that a large mean costs no precision.
struct alignas(16) Statistics {
  float sum, squares, lowest, highest;
};

struct Params {
  const Element* data;
  const float* input_scale;    // [channels]
  const Element* norm_weight;  // [channels]
  const Element* norm_bias;    // [channels]
  Statistics* statistics;      // [images, slabs, channels]
  float2* terms;               // [images, channels]: normalized = x * input + y
  float* peaks;                // [images, peak_count]
  float* scales;               // [images]
  void* output;                // [images, pixels, padded channels] codes, or [images, pixels, channels] elements
  float norm_epsilon;
  int pixels, channels, groups;
  int slabs, slab_pixels;
  int peak_count;
};

DEVICE i64 element_index(const Params& params, int image, int pixel, int channel) {
  if constexpr (PLANAR) return (i64(image) * params.channels + channel) * params.pixels + pixel;
  return (i64(image) * params.pixels + pixel) * params.channels + channel;
}

// This thread's eight channels and its pixels.
struct Share {
  const Params& params;
  const int block;
  const int channel_blocks = ceil_div(params.channels, BLOCK_CHANNELS);
  const int image = block / (channel_blocks * params.slabs), slab = block / channel_blocks % params.slabs;
  const int first_channel = block % channel_blocks * BLOCK_CHANNELS;
  // In planes a warp covers 16 channels by 16 pixels, which reads whole sectors. Otherwise it covers 64 by 4.
  const int vector = PLANAR ? threadIdx.x % 2 + threadIdx.x / 32 % 4 * 2 : threadIdx.x % 8;
  const int pixel_lane = PLANAR ? threadIdx.x % 32 / 2 + threadIdx.x / 128 * 16 : threadIdx.x / 8;
  const int channel = first_channel + vector * VECTOR;

  DEVICE Vector<Element> load(int pixel, bool present) const {
    const Element* source = params.data + element_index(params, image, pixel, channel);
    const int count = present ? params.channels - channel : 0;
    if constexpr (!PLANAR) return load_vector<CHANNELS_ALIGNED>(source, count);
    Vector<Element> loaded = {};
#pragma unroll
    for (int i = 0; i < VECTOR; i++)
      if (i < count) loaded.values[i] = source[i64(i) * params.pixels];
    return loaded;
  }

  // Calls visit(pixel, values) for each of this thread's pixels, after transform(values), which whole warps call.
  template <class Transform, class Visit>
  DEVICE void for_each_pixel(const Transform& transform, Visit visit) const {
    const int end = min(params.pixels, (slab + 1) * params.slab_pixels);
    for (int start = slab * params.slab_pixels; start < end; start += BATCH * PIXEL_LANES) {
      const int first = start + pixel_lane;
      Vector<Element> loaded[BATCH];
#pragma unroll
      for (int b = 0; b < BATCH; b++) loaded[b] = load(first + b * PIXEL_LANES, first + b * PIXEL_LANES < end);
#pragma unroll
      for (int b = 0; b < BATCH; b++) {
        if (start + b * PIXEL_LANES >= end) break;
        Vector<float> vector = widened(loaded[b]);
        transform(vector.values);
        if (first + b * PIXEL_LANES < end) visit(first + b * PIXEL_LANES, vector.values);
      }
    }
  }
};

DEVICE float activate(float x) { return SILU ? __fdividef(x, 1.0f + __expf(-x)) : x; }

// What happens to a thread's channels between loading and rounding them.
class Transform {
 public:
  DEVICE Transform(const Params& params, const Share& share) {
    if constexpr (SMOOTH)
      factors = load_vector<CHANNELS_ALIGNED>(params.input_scale + share.channel, params.channels - share.channel);
#pragma unroll
    for (int i = 0; i < VECTOR; i++)
      if (GROUP_NORM && share.channel + i < params.channels)
        terms[i] = params.terms[i64(share.image) * params.channels + share.channel + i];
  }

  DEVICE void operator()(float (&values)[VECTOR]) const {
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
      if constexpr (GROUP_NORM) values[i] = activate(fmaf(values[i], terms[i].x, terms[i].y));
      if constexpr (SMOOTH) values[i] = __fmul_rn(values[i], factors.values[i]);
    }
    if constexpr (ROTATE) rotate_block(values);
  }

 private:
  Vector<float> factors;
  float2 terms[VECTOR] = {};
};

// The largest magnitude of activate() between two points.
DEVICE float activation_peak(float a, float b) {
  constexpr float SILU_MINIMUM_AT = -1.2784645f;
  const float inner = fminf(fmaxf(SILU_MINIMUM_AT, fminf(a, b)), fmaxf(a, b));
  return max_keeping_nan(max_keeping_nan(fabsf(activate(a)), fabsf(activate(b))), fabsf(activate(inner)));
}

extern "C" __global__ __launch_bounds__(THREADS) void image_peaks(const __grid_constant__ Params params) {
  __shared__ float scratch[THREADS / 32];
  const Share share{params, block_from_the_end()};
  wait_for_previous_kernel();
  allow_next_kernel();
  float peak = 0;
  share.for_each_pixel(Transform(params, share), [&](int, const float(&values)[VECTOR]) {
#pragma unroll
    for (int i = 0; i < VECTOR; i++) peak = max_keeping_nan(peak, fabsf(values[i]));
  });
  peak = reduce<THREADS, THREADS>(peak, scratch, Largest{});
  if (threadIdx.x == 0) params.peaks[share.block] = peak;
}

DEVICE Statistics merge(Statistics a, Statistics b) {
  return {a.sum + b.sum, a.squares + b.squares, fminf(a.lowest, b.lowest), fmaxf(a.highest, b.highest)};
}

extern "C" __global__ __launch_bounds__(THREADS) void channel_statistics(const __grid_constant__ Params params) {
  // By channel within the vector first, so that neighbouring threads write neighbouring entries.
  __shared__ Statistics partial[PIXEL_LANES][BLOCK_CHANNELS];
  const Share share{params, block_from_the_end()};
  wait_for_previous_kernel();
  allow_next_kernel();
  const Vector<Element> origins = share.load(0, true);
  Statistics own[VECTOR];
#pragma unroll
  for (int i = 0; i < VECTOR; i++) own[i] = {0, 0, to_float(origins.values[i]), to_float(origins.values[i])};
  share.for_each_pixel([](float(&)[VECTOR]) {},
                       [&](int, const float(&values)[VECTOR]) {
#pragma unroll
                         for (int i = 0; i < VECTOR; i++) {
                           const float distance = values[i] - to_float(origins.values[i]);
                           own[i] = merge(own[i], {distance, distance * distance, values[i], values[i]});
                         }
                       });
#pragma unroll
  for (int i = 0; i < VECTOR; i++) partial[share.pixel_lane][i * VECTOR + share.vector] = own[i];
  __syncthreads();

  const int channel = share.first_channel + threadIdx.x % VECTOR * VECTOR + threadIdx.x / VECTOR;
  if (threadIdx.x < BLOCK_CHANNELS && channel < params.channels) {
    Statistics total = partial[0][threadIdx.x];
#pragma unroll
    for (int lane = 1; lane < PIXEL_LANES; lane++) total = merge(total, partial[lane][threadIdx.x]);
    params.statistics[(i64(share.image) * params.slabs + share.slab) * params.channels + channel] = total;
  }
}

// One block for each group of each image, with a thread for each of its at most THREADS channels.
extern "C" __global__ __launch_bounds__(THREADS) void group_terms(const __grid_constant__ Params params) {
  __shared__ float scratch[THREADS / 32];
  const int width = params.channels / params.groups, image = blockIdx.x / params.groups;
  const bool present = threadIdx.x < width;
  const int channel = blockIdx.x % params.groups * width + min(int(threadIdx.x), width - 1);
  wait_for_previous_kernel();
  allow_next_kernel();

  const float origin = to_float(params.data[element_index(params, image, 0, channel)]);
  const float weight = to_float(params.norm_weight[channel]), bias = to_float(params.norm_bias[channel]);
  const float factor = SMOOTH ? params.input_scale[channel] : 1.0f;
  Statistics total = {0, 0, origin, origin};
#pragma unroll 8
  for (int slab = 0; slab < params.slabs; slab++)
    total = merge(total, params.statistics[(i64(image) * params.slabs + slab) * params.channels + channel]);

  const float shift = total.sum / params.pixels, channel_mean = origin + shift;
  const float mean = reduce<THREADS, THREADS>(present ? channel_mean : 0, scratch, Sum{}) / width;
  const float spread = total.squares / params.pixels - shift * shift + (channel_mean - mean) * (channel_mean - mean);
  const float variance = reduce<THREADS, THREADS>(present ? spread : 0, scratch, Sum{}) / width;
  const float slope = weight * rsqrtf(max_keeping_nan(variance, 0) + params.norm_epsilon), offset = bias - mean * slope;
  if (present) params.terms[i64(image) * params.channels + channel] = make_float2(slope, offset);

  const float reach = activation_peak(fmaf(total.lowest, slope, offset), fmaf(total.highest, slope, offset));
  const float peak = reduce<THREADS, THREADS>(fabsf(reach * factor), scratch, Largest{});
  if (threadIdx.x == 0) params.peaks[blockIdx.x] = peak;
}

extern "C" __global__ __launch_bounds__(THREADS) void write_images(const __grid_constant__ Params params) {
  static_assert(ENCODE || CHANNELS_ALIGNED);
  __shared__ float scratch[THREADS / 32];
  const Share share{params, int(blockIdx.x)};
  allow_next_kernel();
  wait_for_previous_kernel();

  const Transform transform(params, share);
  float peak = MIN_PEAK;
  if constexpr (ENCODE) {
    for (int i = threadIdx.x; i < params.peak_count; i += THREADS)
      peak = max_keeping_nan(peak, params.peaks[i64(share.image) * params.peak_count + i]);
    peak = reduce<THREADS, THREADS>(peak, scratch, Largest{});
    if (threadIdx.x == 0 && share.slab == 0 && share.first_channel == 0) params.scales[share.image] = peak / 127.0f;
  }

  const float multiplier = 127.0f / peak;
  share.for_each_pixel(transform, [&](int pixel, const float(&values)[VECTOR]) {
    const i64 row = i64(share.image) * params.pixels + pixel;
    if constexpr (ENCODE) {
      i8* codes = static_cast<i8*>(params.output) + row * (share.channel_blocks * BLOCK_CHANNELS) + share.channel;
      *reinterpret_cast<uint2*>(codes) = encode(values, multiplier);
    } else if (share.channel < params.channels) {
      Vector<Element> rounded;
#pragma unroll
      for (int i = 0; i < VECTOR; i++) rounded.values[i] = from_float<Element>(values[i]);
      *reinterpret_cast<Vector<Element>*>(static_cast<Element*>(params.output) + row * params.channels +
                                          share.channel) = rounded;
    }
  });
}
