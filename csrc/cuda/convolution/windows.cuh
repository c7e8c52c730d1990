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

// Where the window of one pixel of the result starts. Beyond the last pixel it is in no map.
struct Window {
  int32_t offset, top, left, gate_offset;

  Window() = default;
  NE_INLINE Window(const DenseArgs& args, int32_t pixel) {
    const ConvolutionAxis &down = args.plan.down, &across = args.plan.across;
    const int32_t line = args.by_width.divide(pixel), sample = args.by_height.divide(line);
    top = (line - sample * down.out_size) * down.stride - down.padding;
    left = (pixel - line * across.out_size) * across.stride - across.padding;
    offset =
        uint32_t(sample) * args.plan.sample_stride + top * down.x_stride + left * across.x_stride;
    gate_offset = min(sample, args.plan.samples - 1) * args.channel_bytes;
    if (pixel >= args.pixels) top = down.x_size;
  }

  NE_INLINE bool has(const DenseArgs& args, const Tap& tap) const {
    return (uint32_t(top + tap.down) < uint32_t(args.plan.down.x_size)) &
           (uint32_t(left + tap.across) < uint32_t(args.plan.across.x_size));
  }

  NE_INLINE const char* address(const DenseArgs& args, const Tap& tap) const {
    return args.plan.x + uint32_t(offset + tap.offset);
  }
};

// The windows of a thread's pixels, which are `step` apart.
template <int kCount>
struct Windows {
  Window each[kCount];

  NE_INLINE Windows(const DenseArgs& args, int32_t first, int32_t step = 8) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) each[i] = Window(args, first + i * step);
  }
};

// What a ProloguePlan needs for the same 16 bytes of each of a thread's pixels.
template <class T, int kCount>
class Prologue {
 public:
  NE_INLINE void load(const DenseArgs& args, const Windows<kCount>& windows, int32_t byte) {
    const ProloguePlan& plan = args.plan.prologue;
    const bool exists = byte < args.channel_bytes;
    if (plan.gate != nullptr) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        load_packet<16>(factors_[i], plan.gate + uint32_t(windows.each[i].gate_offset + byte),
                        exists);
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

// A lane's share of kChunks chunks that are `step` bytes apart. It is found ahead of its loads.
template <class T, int kChunks, int kCount>
class Chunks {
 public:
  NE_INLINE Chunks(const DenseArgs& args, const Windows<kCount>& windows, int32_t byte,
                   int32_t step)
      : byte_(byte), step_(step) {
    each_element<kChunks, kCount>([&](int c, int i) {
      const Tap tap(args, byte + c * step);
      offsets_[c][i] = windows.each[i].has(args, tap) ? windows.each[i].offset + tap.offset : -1;
    });
  }

  // Keeps the arithmetic before the wait for the previous kernel, where it costs nothing.
  NE_INLINE void pin() {
    each_element<kChunks, kCount>([&](int c, int i) { hide_from_optimizer(offsets_[c][i]); });
  }

  // The padding reads as zeros.
  NE_INLINE void load(const DenseArgs& args, const Windows<kCount>& windows,
                      Fragment (&x)[kChunks][kCount]) const {
    each_element<kChunks, kCount>([&](int c, int i) {
      load_packet<16>(x[c][i], args.plan.x + offsets_[c][i], int32_t(offsets_[c][i]) >= 0);
    });
    if (!args.plan.prologue.exists) return;
    Prologue<T, kCount> prologues[kChunks];
#pragma unroll
    for (int c = 0; c < kChunks; ++c) prologues[c].load(args, windows, byte_ + c * step_);
#pragma unroll
    for (int c = 0; c < kChunks; ++c) prologues[c].apply(args, x[c]);
  }

 private:
  int32_t byte_, step_;
  uint32_t offsets_[kChunks][kCount];
};

// Filters beyond the last repeat it.
NE_INLINE const char* filter_at(const DenseArgs& args, int32_t filter) {
  return args.plan.weight + uint32_t(min(filter, args.plan.filters - 1) * args.filter_bytes);
}

}  // namespace ne::cuda
