// The unaligned NCHW kernel; unaligned_nchw_args.h shows its tiles.
#pragma once

#include "cuda/common/cluster_sum.cuh"
#include "cuda/common/scalar_lanes.cuh"
#include "cuda/common/shared_buffer.cuh"
#include "cuda/lp_norm/lp_norm_parts.cuh"
#include "cuda/lp_norm/unaligned_nchw_args.h"
#include "cuda/tuning.h"
#include "math/lp_norm.h"

namespace ne::cuda {

template <class T>
class UnalignedNchwThread {
 public:
  NE_INLINE explicit UnalignedNchwThread(const UnalignedNchwArgs& args)
      : args_(args), norm_(args.norm), buffer_(args.items) {
    const uint32_t cluster = args.by_splits.divide(blockIdx.x);
    const uint32_t sample = args.by_windows.divide(cluster);
    const int first_pixel = (cluster - sample * args.windows) * args.window;
    split_ = blockIdx.x - cluster * args.splits;
    pixels_ = min(args.window, norm_.pixels - first_pixel);
    const int64_t start =
        (int64_t{sample} * norm_.channels + first_channel()) * norm_.pixels + first_pixel;
    phase_ = start % kWidth;

    row_ = args.by_pitch.divide(threadIdx.x * kWidth);
    pixel_ = threadIdx.x * kWidth - start_of(row_);
    first_ = start + row_ * norm_.pixels + pixel_;
    items_ = row_ < args.rows && pixel_ < pixels_
                 ? args.by_rows.divide(channels() - row_ + args.rows - 1)
                 : 0;
  }

  NE_INLINE void run() {
    if (args_.splits > 1) ClusterSum<float>::open(args_.splits * pixels_);
    load();
    copy_weights<T>(shared_floats(args_.weights_at), norm_, first_channel(), channels());
    sum();
    __syncthreads();
    turn_sums_into_factors();
    __syncthreads();
    scale_and_store();
  }

 private:
  static constexpr int kWidth = 16 / sizeof(T);
  static constexpr uint32_t kWholeVector = (1u << kWidth) - 1;
  using Vector = float[kWidth];

  NE_INLINE float* sums() const { return shared_floats(args_.sums_at); }
  NE_INLINE float4* own_floats() const {
    return reinterpret_cast<float4*>(sums() + threadIdx.x * kWidth);
  }

  NE_INLINE int first_channel() const { return split_ * args_.rows * args_.items; }
  NE_INLINE int channels() const {
    return min(args_.rows * args_.items, norm_.channels - first_channel());
  }

  // Returns the index of a row's first pixel, if the threads' vectors are laid end to end.
  NE_INLINE int start_of(int row) const {
    const int phase = (phase_ + row * norm_.pixels) & (args_.rows_join ? 0 : kWidth - 1);
    return row * args_.pitch + phase;
  }

  // Returns a bit for each element of the thread's vectors that belongs to the tile.
  NE_INLINE uint32_t own_elements() const {
    const auto below = [&](int pixel) { return (1u << max(min(pixel - pixel_, kWidth), 0)) - 1; };
    return args_.rows_join ? kWholeVector : below(pixels_) & ~below(0);
  }

  NE_INLINE uint32_t item_step() const { return args_.rows * norm_.pixels; }

  // Whole vectors are loaded. Elements outside the window are summed too, but never used.
  NE_INLINE void load() const {
    const T* x = static_cast<const T*>(norm_.x) + first_;
    // The tensor's last vector may hang over its end.
    const int64_t left =
        norm_.samples * norm_.channels * norm_.pixels - first_ - int64_t{items_ - 1} * item_step();
    const int whole_items = items_ - (items_ > 0 && left < kWidth);
#pragma unroll 4
    for (int item = 0; item < whole_items; ++item, x += item_step())
      buffer_.from(item).template start_copy<16>(reinterpret_cast<const char*>(x));
    SharedBuffer::end_batch();
    if (whole_items < items_) {
#pragma unroll 1
      for (int k = 0; k < left; ++k) buffer_.from(whole_items).template as<T>()[k] = x[k];
    }
  }

  NE_INLINE void sum() const {
    Vector sums = {};
    SharedBuffer::await_all_but(0);
    visit_power_sum<float, false>(norm_.p, [&](auto add) {
#pragma unroll 4
      for (int item = 0; item < items_; ++item) {
        Vector values;
        unpack<T>(values, buffer_.from(item).packet());
#pragma unroll
        for (int k = 0; k < kWidth; ++k) sums[k] = add(sums[k], values[k]);
      }
    });
#pragma unroll
    for (int k = 0; k < kWidth; k += 4)
      own_floats()[k / 4] = {sums[k], sums[k + 1], sums[k + 2], sums[k + 3]};
  }

  // A pixel's factor, the inverse norm, overwrites its sum in every row.
  NE_INLINE void turn_sums_into_factors() const {
    const auto block_total = [&](int pixel) {
      float total = 0;
#pragma unroll 8
      for (int row = 0; row < args_.rows; ++row) total += sums()[start_of(row) + pixel];
      return total;
    };
    const ClusterSum<float> cluster = {shared_floats(args_.received_at), pixels_, args_.splits,
                                       split_};
    if (args_.splits > 1) cluster.exchange(pixels_, block_total);
#pragma unroll 1
    for (int pixel = threadIdx.x; pixel < pixels_; pixel += blockDim.x) {
      const float total = args_.splits > 1 ? cluster.total(pixel) : block_total(pixel);
      const float factor = inverse_norm<float, false>(total, norm_.p, norm_.eps, norm_.eps_form);
#pragma unroll 8
      for (int row = 0; row < args_.rows; ++row) sums()[start_of(row) + pixel] = factor;
    }
  }

  NE_INLINE void scale_and_store() const {
    Vector factors;
#pragma unroll
    for (int k = 0; k < kWidth; k += 4) {
      const float4 four = own_floats()[k / 4];
      factors[k] = four.x, factors[k + 1] = four.y, factors[k + 2] = four.z,
      factors[k + 3] = four.w;
    }
    const int left_in_row = pixels_ - pixel_;
    const uint32_t own = own_elements();
    const bool is_whole = own == kWholeVector;
    const float* weights = shared_floats(args_.weights_at + row_);
    T* out = static_cast<T*>(norm_.out) + first_;
#pragma unroll 2
    for (int item = 0; item < items_; ++item, weights += args_.rows, out += item_step()) {
      Vector values;
      unpack<T>(values, buffer_.from(item).packet());
      const float weight = weights[0], next_weight = weights[1];
#pragma unroll
      for (int k = 0; k < kWidth; ++k)
        values[k] = values[k] * factors[k] * (k == 0 || k < left_in_row ? weight : next_weight);
      const Packet<16> result = pack<T>(values);
      store_packet<16>(reinterpret_cast<char*>(out), result, is_whole);
      if (!is_whole) buffer_.from(item).put(result);
    }
    if (!is_whole) store_halves<kWidth>(own, 0);
  }

  // Writes the part of a vector that belongs to the tile, in the fewest aligned pieces. Each level
  // of the recursion halves the kCount elements from `first` on.
  template <int kCount>
  NE_INLINE void store_halves(uint32_t own, int first) const {
    constexpr int kHalf = kCount / 2, kBytes = kHalf * sizeof(T);
    constexpr uint32_t kAll = (1u << kHalf) - 1;
    using Piece =
        std::conditional_t<kBytes == 8, uint2, std::conditional_t<kBytes == 4, uint32_t, uint16_t>>;
    const uint32_t low = own >> first & kAll, high = own >> (first + kHalf) & kAll;
    if (low == kAll || high == kAll) {
      const int at = first + (low == kAll ? 0 : kHalf);
      own ^= kAll << at;
      T* out = static_cast<T*>(norm_.out) + first_ + at;
#pragma unroll 4
      for (int item = 0; item < items_; ++item, out += item_step())
        *reinterpret_cast<Piece*>(out) =
            *reinterpret_cast<Piece*>(buffer_.from(item).template as<T>() + at);
    }
    if constexpr (kHalf > 1)
      store_halves<kHalf>(own, first + (low == 0 || low == kAll ? kHalf : 0));
  }

  const UnalignedNchwArgs& args_;
  const DenseLpNorm& norm_;
  const SharedBuffer buffer_;
  int split_, pixels_, phase_;  // of the block
  int row_, items_;
  int pixel_;      // where the vector starts in the window; negative if it starts before it
  int64_t first_;  // where the first item starts in the tensor
};

template <class T>
__global__ void __launch_bounds__(tuning::kNchwMaxThreads, tuning::kNchwMinBlocks)
    unaligned_nchw_kernel(const __grid_constant__ UnalignedNchwArgs args) {
  UnalignedNchwThread<T>(args).run();
}

}  // namespace ne::cuda
