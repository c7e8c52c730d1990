// What the depthwise kernels share. A thread takes a strip of a few channels and columns.
//
// On a large map it walks down its strip, and multiplies each input row with all that the row
// reaches, so nothing is loaded twice. On a small map it takes one row, and loads all at once.
#pragma once

#include "cuda/common/packet.cuh"
#include "cuda/convolution/convolution.h"
#include "cuda/convolution/tuning.h"

namespace ne::cuda {

// A thread's place. Its block has a group of channels, and is one of the parts that share those.
template <int kWidth>
struct DepthwiseThread {
  const uint32_t part;
  const int32_t first_channel, channels;  // of the block
  const uint32_t own_strip;
  const int32_t own_channel;
  const bool is_live;

  NE_INLINE explicit DepthwiseThread(const DepthwiseArgs& args)
      : part(args.by_groups.divide(blockIdx.x)),
        first_channel((blockIdx.x - part * args.groups) * args.vectors * kWidth),
        channels(min(int32_t(args.vectors) * kWidth, args.plan.channels - first_channel)),
        own_strip(args.by_vectors.divide(threadIdx.x)),
        own_channel((threadIdx.x - own_strip * args.vectors) * kWidth),
        is_live(own_strip < args.strips && own_channel < channels) {}

  NE_INLINE int32_t channel() const { return first_channel + own_channel; }
};

// The block turns its weights in shared memory, so that each tap's channels lie side by side.
template <class T, int kTaps, int kWidth>
class DepthwiseWeights {
 public:
  struct alignas(4 * kWidth) Tap {
    float of[kWidth];
  };

  NE_INLINE DepthwiseWeights(const DepthwiseArgs& args, const DepthwiseThread<kWidth>& thread)
      : pitch_((args.vectors + 1) * kWidth) {
    extern __shared__ float4 depthwise_weights[];
    float* const turned = reinterpret_cast<float*>(depthwise_weights);
    const bool is_wide = sizeof(T) == 2 && args.plan.has_float32_weight;
    is_wide ? turn<float>(args.plan, thread, turned) : turn<T>(args.plan, thread, turned);
    __syncthreads();
    own_ = turned + (thread.is_live ? thread.own_channel : 0);
  }

  NE_INLINE Tap operator()(int tap) const {
    return *reinterpret_cast<const Tap*>(own_ + tap * pitch_);
  }

 private:
  template <class Stored>
  NE_INLINE void turn(const ConvolutionPlan& plan, const DepthwiseThread<kWidth>& thread,
                      float* turned) const {
    constexpr int kCount = 16 / sizeof(Stored), kFilterBytes = kTaps * sizeof(Stored);
    const uint4* const given =
        reinterpret_cast<const uint4*>(plan.weight + int64_t{thread.first_channel} * kFilterBytes);
    const int32_t step = plan.is_transposed ? -pitch_ : pitch_;
    if (plan.is_transposed) turned += (kTaps - 1) * pitch_;
#pragma unroll 2
    for (int32_t i = threadIdx.x; i < thread.channels * kFilterBytes / 16; i += blockDim.x) {
      float values[kCount];
      unpack<Stored>(values, packet_of(given[i]));
      const int32_t channel = i * kCount / kTaps, tap = i * kCount % kTaps;
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        const bool is_next = tap + k >= kTaps;
        turned[(tap + k - is_next * kTaps) * step + channel + is_next] = values[k];
      }
    }
  }

  const int32_t pitch_;
  const float* own_;
};

// One strip of a sample. A step takes kStride rows of the input, and a row of the result takes
// kSteps steps.
template <class T, int kSize, int kStride, int kWidth, int kColumns>
class DepthwiseStrip {
 public:
  static constexpr int kSteps = (kSize + kStride - 1) / kStride, kTaps = kSize * kSize;
  static constexpr int kReach = (kColumns - 1) * kStride + kSize, kBytes = kWidth * sizeof(T);
  using Rows = Packet<kBytes>[kStride][kReach];
  // The rows of the result that a step reaches. The last is the oldest.
  using Results = float[kSteps][kColumns][kWidth];

  int32_t first_row, first_column, rows;  // of the result

  NE_INLINE DepthwiseStrip(const DepthwiseArgs& args, const DepthwiseThread<kWidth>& thread,
                           uint32_t sample, uint32_t index)
      : down_(args.down), across_(args.across) {
    const int32_t band = args.by_strips_across.divide(index);
    first_row = band * args.rows, first_column = (index - band * args.strips_across) * kColumns;
    rows = thread.is_live ? min(int32_t(args.rows), down_.out_size - first_row) : 0;
    top_ = first_row * kStride - down_.padding, left_ = first_column * kStride - across_.padding;
    corner_ = args.plan.x + int64_t{sample} * args.plan.sample_stride +
              int64_t{left_} * across_.x_stride + thread.channel() * sizeof(T);
    // The walk asks for a step more than it needs, and the window may end in mid-step.
    bottom_ = rows > 0 ? max(0, min(down_.x_size, top_ + (rows - 1) * kStride + kSize)) : 0;
  }

  // The steps before this one have only rows of padding, and so do those that are below the map.
  NE_INLINE int32_t first_step() const { return min(max(-top_, 0) / kStride, kSteps - 1); }
  NE_INLINE bool is_below_map(int32_t step) const {
    return top_ + step * kStride >= int32_t(bottom_);
  }

  NE_INLINE void load(int32_t step, Rows& x) const {
#pragma unroll
    for (int row = 0; row < kStride; ++row) {
      const int32_t y = top_ + step * kStride + row;
      const char* address = corner_ + int64_t{y} * down_.x_stride;
      asm("" : "+l"(address));  // Otherwise each load would add up its three parts.
      const uint32_t width = uint32_t(y) < bottom_ ? across_.x_size : 0;
#pragma unroll
      for (int column = 0; column < kReach; ++column, address += across_.x_stride)
        load_packet<kBytes>(x[row][column], address, uint32_t(left_ + column) < width);
    }
  }

  // Threads that share a sector each ask for another of its columns.
  NE_INLINE void prefetch(int32_t step, const DepthwiseThread<kWidth>& thread) const {
    const int32_t column = across_.padding + thread.own_channel / kWidth % (kColumns * kStride);
#pragma unroll
    for (int row = 0; row < kStride; ++row) {
      const int32_t y = top_ + step * kStride + row;
      if (uint32_t(y) < bottom_ && left_ + column < across_.x_size)
        prefetch_into_l2(corner_ + int64_t{y} * down_.x_stride +
                         int64_t{column} * across_.x_stride);
    }
  }

  // Each row grows older, and the new one starts at 0.
  static NE_INLINE void next_step(Results& results) {
#pragma unroll
    for (int age = kSteps - 1; age >= 0; --age) {
      each_element<kColumns, kWidth>(
          [&](int i, int k) { results[age][i][k] = age > 0 ? results[max(age - 1, 0)][i][k] : 0; });
    }
  }

  // Calls body(a vector of the input, age, column, tap) for each place in Results that it reaches.
  template <class Body>
  static NE_INLINE void each_product(const Rows& rows, Body&& body) {
    each_element<kStride, kReach>([&](int row, int column) {
      float x[kWidth];
      unpack<T>(x, rows[row][column]);
      each_element<kSteps, kColumns>([&](int age, int i) {
        const int down = age * kStride + row, across = column - i * kStride;
        if (down < kSize && across >= 0 && across < kSize) body(x, age, i, down * kSize + across);
      });
    });
  }

 private:
  const ConvolutionAxis &down_, &across_;
  const char* corner_;
  int32_t top_, left_;
  uint32_t bottom_;
};

template <int kWidth>
NE_INLINE void add_products(float (&sums)[kWidth], const float (&a)[kWidth],
                            const float (&b)[kWidth]) {
#pragma unroll
  for (int k = 0; k < kWidth; ++k) sums[k] = fmaf(a[k], b[k], sums[k]);
}

}  // namespace ne::cuda
