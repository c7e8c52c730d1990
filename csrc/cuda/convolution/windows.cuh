// Finds the rows of a dense convolution's first matrix in the input map, and applies the prologue.
#pragma once

#include "cuda/convolution/warp_tile.cuh"

namespace ne::cuda {

// A place within a window, given by its byte in a filter. Beyond the filter it is in no map.
struct Tap {
  int32_t offset, down, across;

  NE_INLINE Tap(const DenseArgs& args, int32_t byte, int32_t channel_step = 1) {
    const ConvolutionPlan& plan = args.plan;
    const int32_t tap = args.by_channel_bytes.divide(byte), row = args.by_window_width.divide(tap);
    down = row * plan.down.dilation, across = (tap - row * plan.across.size) * plan.across.dilation;
    offset = down * plan.down.x_stride + across * plan.across.x_stride +
             (byte - tap * args.channel_bytes) * channel_step;
    if (byte >= args.filter_bytes) down = 1 << 30;
  }
};

// Where the window of one pixel of the result starts. Pixels beyond the last repeat it.
struct Window {
  int32_t offset, top, left;

  static NE_INLINE int32_t sample_of(const DenseArgs& args, int32_t pixel) {
    return args.by_height.divide(args.by_width.divide(min(pixel, args.pixels - 1)));
  }

  Window() = default;
  NE_INLINE Window(const DenseArgs& args, int32_t pixel) {
    const ConvolutionAxis &down = args.plan.down, &across = args.plan.across;
    pixel = min(pixel, args.pixels - 1);
    const int32_t line = args.by_width.divide(pixel), sample = args.by_height.divide(line);
    top = (line - sample * down.out_size) * down.stride - down.padding;
    left = (pixel - line * across.out_size) * across.stride - across.padding;
    offset = sample * args.plan.sample_stride + top * down.x_stride + left * across.x_stride;
  }

  NE_INLINE bool has(const DenseArgs& args, const Tap& tap) const {
    return (uint32_t(top + tap.down) < uint32_t(args.plan.down.x_size)) &
           (uint32_t(left + tap.across) < uint32_t(args.plan.across.x_size));
  }

  NE_INLINE const char* address(const DenseArgs& args, const Tap& tap) const {
    return args.plan.x + uint32_t(offset + tap.offset);
  }
};

// The windows of a thread's pixels, which are kStep apart.
template <int kCount, int kStep = 8>
struct Windows {
  Window each[kCount];

  NE_INLINE Windows(const DenseArgs& args, int32_t first) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) each[i] = Window(args, first + i * kStep);
  }

  // The padding reads as zeros.
  NE_INLINE void load(const DenseArgs& args, int32_t byte, Fragment (&x)[kCount]) const {
    const Tap tap(args, byte);
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      load_packet<16>(x[i], each[i].address(args, tap), each[i].has(args, tap));
  }
};

// What a ProloguePlan needs for the same 16 bytes of each of a thread's pixels.
template <class T, int kCount, int kStep = 8>
class Prologue {
 public:
  NE_INLINE void load(const DenseArgs& args, int32_t first_pixel, int32_t byte) {
    const ProloguePlan& plan = args.plan.prologue;
    const bool exists = byte < args.channel_bytes;
    if (plan.gate != nullptr) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int32_t sample = Window::sample_of(args, first_pixel + i * kStep);
        load_packet<16>(factors_[i], plan.gate + uint32_t(sample * args.channel_bytes + byte),
                        exists);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) {
        const float* const vector = (i % 2 ? plan.bias : plan.scale) + byte / sizeof(T) + i / 2 * 4;
        load_packet<16>(factors_[i], reinterpret_cast<const char*>(vector), exists);
      }
    }
  }

  NE_INLINE void apply(const DenseArgs& args, Fragment (&x)[kCount]) const {
    if (args.plan.prologue.gate != nullptr) {
      each_element<kCount, 4>([&](int i, int k) { multiply(x[i].words[k], factors_[i].words[k]); });
      return;
    }
#pragma unroll
    for (Fragment& fragment : x) {
      float values[kWidth];
      unpack<T>(values, fragment);
      each_element<kWidth / 4, 4>([&](int i, int k) {
        const float scale = __uint_as_float(factors_[2 * i].words[k]);
        const float bias = __uint_as_float(factors_[2 * i + 1].words[k]);
        values[4 * i + k] = math::Relu()(fmaf(values[4 * i + k], scale, bias));
      });
      fragment = pack<T>(values);
    }
  }

 private:
  static constexpr int kWidth = 16 / sizeof(T);

  static NE_INLINE void multiply(uint32_t& x, const uint32_t& gate) {
    if constexpr (std::is_same_v<T, float>) {
      x = __float_as_uint(__uint_as_float(x) * __uint_as_float(gate));
    } else {
      using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
      Pair& pair = reinterpret_cast<Pair&>(x);
      pair = __hmul2(pair, reinterpret_cast<const Pair&>(gate));
    }
  }

  // Each pixel's gates, or scales and biases in turn.
  Fragment factors_[kCount > kWidth / 2 ? kCount : kWidth / 2];
};

// Loads kChunks chunks that are `step` bytes apart into a lane's fragments, with their prologue.
template <class T, int kChunks, int kCount>
NE_INLINE void load_chunks(const DenseArgs& args, const Windows<kCount>& windows, int32_t pixel,
                           int32_t byte, int32_t step, Fragment (&x)[kChunks][kCount]) {
#pragma unroll
  for (int c = 0; c < kChunks; ++c) windows.load(args, byte + c * step, x[c]);
  if (!args.plan.prologue.exists) return;
  Prologue<T, kCount> prologues[kChunks];
#pragma unroll
  for (int c = 0; c < kChunks; ++c) prologues[c].load(args, pixel, byte + c * step);
#pragma unroll
  for (int c = 0; c < kChunks; ++c) prologues[c].apply(args, x[c]);
}

// Filters beyond the last repeat it.
NE_INLINE const char* filter_at(const DenseArgs& args, int32_t filter) {
  return args.plan.weight + uint32_t(min(filter, args.plan.filters - 1) * args.filter_bytes);
}

}  // namespace ne::cuda
