// The shared tile kernel; shared_tile_args.h shows its tiles.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/common/cluster_sum.cuh"
#include "cuda/common/scalar_lanes.cuh"
#include "cuda/lp_norm/lp_norm_parts.cuh"
#include "cuda/lp_norm/shared_tile_args.h"
#include "cuda/tuning.h"
#include "math/lp_norm.h"

namespace ne::cuda {

template <class T>
class SharedTileThread {
 public:
  NE_INLINE explicit SharedTileThread(const SharedTileArgs& args) : args_(args), norm_(args.norm) {
    const uint32_t cluster = blockIdx.x / args.splits;
    const int64_t sample = int64_t{cluster / args.windows} * args.tile_samples;
    const int first_pixel = cluster % args.windows * args.window;
    split_ = blockIdx.x % args.splits;
    channels_ = min(args.tile_channels, norm_.channels - first_channel());
    sums_ = min(int64_t{args.tile_samples}, norm_.samples - sample) *
            min(args.window, norm_.pixels - first_pixel);
    start_ = (sample * norm_.channels + first_channel()) * norm_.pixels + first_pixel;
    shift_ = start_ % kWidth;

    const int second = args.by_first.divide(threadIdx.x);
    if (args.order == Order::kLanesFirst) {
      slot_ = second, lane_ = threadIdx.x - second * args.lanes;
    } else {
      lane_ = second, slot_ = threadIdx.x - second * args.slots;
    }
    if (args.order == Order::kEvenSlotsFirst)
      slot_ = slot_ / (2 * kWarp) * (2 * kWarp) + slot_ % kWarp * 2 + slot_ / kWarp % 2;
    if (lane_ >= args.lanes) slot_ = sums_;  // This thread only pads the last warp.
    items_ = (channels_ - lane_ + args.lanes - 1) / args.lanes;
  }

  NE_INLINE void run() {
    if (args_.splits > 1) ClusterSum<float>::open(args_.splits * sums_);
    load();
    __syncthreads();
    visit_power_sum<float, false>(norm_.p, [&](auto add) {
      if (args_.lanes == 1 && args_.splits == 1) {
        if (channels_ <= 3) return normalize_short_sums<3>(add);
        if (channels_ <= 8) return normalize_short_sums<8>(add);
        if (channels_ <= kLongestShortSum) return normalize_short_sums<kLongestShortSum>(add);
        return each_sum([&](int j) { scale(j, inverse(sum(j, add))); });
      }
      float* const own_sums = shared_floats(args_.sums_at) + lane_ * args_.sums_pitch;
      each_sum([&](int j) { own_sums[j] = sum(j, add); });
      turn_sums_into_factors();
      each_sum([&](int j) { scale(j, shared_floats(args_.sums_at)[j]); });
    });
    __syncthreads();
    store();
  }

 private:
  using Order = SharedTileArgs::Order;
  static constexpr int kWidth = 16 / sizeof(T);
  static constexpr int kBatch = 4;

  // The tile is as misaligned in shared memory as it is in the tensor.
  NE_INLINE T* tile() const { return reinterpret_cast<T*>(shared_floats(0)) + shift_; }
  NE_INLINE int first_channel() const { return split_ * args_.tile_channels; }
  NE_INLINE float inverse(float sum) const {
    return inverse_norm<float, false>(sum, norm_.p, norm_.eps, norm_.eps_form);
  }

  // Moves each contiguous run of the tile in aligned vectors, and its two ends in single elements.
  // Both callbacks take an address in the tile and the matching address in the tensor.
  template <class Element, class MoveVector, class MoveElement>
  NE_INLINE void each_piece(Element* tensor, MoveVector&& move_vector,
                            MoveElement&& move_element) const {
    const int runs = args_.windows > 1 ? channels_ : 1, warps = blockDim.x / kWarp;
    const int size = args_.windows > 1 ? sums_ : sums_ * channels_;
    const auto head_of = [&](int run) { return -(shift_ + run * args_.pitch) & (kWidth - 1); };
    const auto body_of = [&](int run) { return max(size - head_of(run), 0) & -kWidth; };
    // If there are enough runs, each warp takes whole runs of its own.
    const bool by_warp = runs >= warps;
    const int thread = by_warp ? threadIdx.x % kWarp : threadIdx.x;
    const int threads = by_warp ? kWarp : blockDim.x;
#pragma unroll 1
    for (int run = by_warp ? threadIdx.x / kWarp : 0; run < runs; run += by_warp ? warps : 1) {
      T* const in_tile = tile() + run * args_.pitch + head_of(run);
      Element* const stored = tensor + start_ + run * norm_.pixels + head_of(run);
#pragma unroll 4
      for (int at = thread * kWidth; at < body_of(run); at += threads * kWidth)
        move_vector(in_tile + at, stored + at);
    }
    // Moving a single element makes a thread wait, so the runs' ends are spread over all threads.
#pragma unroll 1
    for (uint32_t end = threadIdx.x; end < runs * 2 * kWidth; end += blockDim.x) {
      const int run = end / (2 * kWidth), k = end % (2 * kWidth);
      if (const int at = k < head_of(run) ? k : k + body_of(run); at < size)
        move_element(tile() + run * args_.pitch + at, tensor + start_ + run * norm_.pixels + at);
    }
  }

  NE_INLINE void load() const {
    each_piece(
        static_cast<const T*>(norm_.x),
        [](T* in_tile, const T* x) { __pipeline_memcpy_async(in_tile, x, 16); },
        [](T* in_tile, const T* x) { *in_tile = *x; });
    __pipeline_commit();
    copy_weights<T>(shared_floats(args_.weights_at), norm_, first_channel(),
                    norm_.weight_step ? channels_ : kLongestShortSum);
    __pipeline_wait_prior(0);
  }

  NE_INLINE void store() const {
    each_piece(
        static_cast<T*>(norm_.out),
        [](T* in_tile, T* out) {
          *reinterpret_cast<uint4*>(out) = *reinterpret_cast<uint4*>(in_tile);
        },
        [](T* in_tile, T* out) { *out = *in_tile; });
  }

  template <class Body>
  NE_INLINE void each_sum(Body&& body) const {
#pragma unroll 1
    for (int j = slot_; j < sums_; j += args_.slots) body(j);
  }

  NE_INLINE T* first_of_sum(int j) const {
    return tile() + j + args_.by_pixels.divide(j) * (channels_ - 1) * norm_.pixels;
  }

  // Handles a few channels, such as three colours, where loops would cost more than the arithmetic.
  template <int kMost, class Add>
  NE_INLINE void normalize_short_sums(Add add) const {
    const float* const weights = shared_floats(args_.weights_at);
    each_sum([&](int j) {
      T* const first = first_of_sum(j);
      float values[kMost] = {}, total = 0;
#pragma unroll
      for (int c = 0; c < kMost; ++c) {
        if (c < channels_) values[c] = widen(first[c * args_.pitch]);
        total = add(total, values[c]);
      }
      const float factor = inverse(total);
#pragma unroll
      for (int c = 0; c < kMost; ++c) {
        if (c < channels_) first[c * args_.pitch] = round_to<T>(values[c] * factor * weights[c]);
      }
    });
  }

  // Calls body(value, address) for the thread's elements of sum j, a batch of loads at a time.
  template <class Body>
  NE_INLINE void each_item(int j, Body&& body) const {
    const int step = args_.lanes * args_.pitch;
    T* place = first_of_sum(j) + lane_ * args_.pitch;
    const auto batch = [&](int count) {
      T values[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i < count) values[i] = place[i * step];
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i < count) body(widen(values[i]), place + i * step);
      }
    };
    int left = items_;
#pragma unroll 2
    for (; left >= kBatch; left -= kBatch, place += kBatch * step) batch(kBatch);
    batch(min(left, kBatch - 1));
  }

  template <class Add>
  NE_INLINE float sum(int j, Add add) const {
    float total = 0;
    each_item(j, [&](float x, T*) { total = add(total, x); });
    return total;
  }

  NE_INLINE void scale(int j, float factor) const {
    const float* weight = shared_floats(args_.weights_at) + lane_ * norm_.weight_step;
    each_item(j, [&](float x, T* place) {
      *place = round_to<T>(x * factor * *weight);
      weight += args_.lanes * norm_.weight_step;
    });
  }

  // Each factor, the inverse norm, overwrites the first lane's sum.
  NE_INLINE void turn_sums_into_factors() const {
    float* const sums = shared_floats(args_.sums_at);
    const ClusterSum<float> cluster = {shared_floats(args_.received_at), args_.sums_pitch,
                                       args_.splits, split_};
    const auto block_total = [&](int j) {
      return column_total(sums + j, args_.lanes, args_.sums_pitch);
    };
    __syncthreads();
    if (args_.splits > 1) cluster.exchange(sums_, block_total);
    for (int j = threadIdx.x; j < sums_; j += blockDim.x) {
      sums[j] = inverse(args_.splits > 1 ? cluster.total(j) : block_total(j));
    }
    __syncthreads();
  }

  const SharedTileArgs& args_;
  const DenseLpNorm& norm_;
  int64_t start_;  // the index of the tile's first element in the tensor
  int shift_, split_, channels_, sums_;
  int lane_, slot_, items_;
};

template <class T>
__global__ void __launch_bounds__(tuning::kSharedTileMaxThreads, tuning::kSharedTileMinBlocks)
    shared_tile_kernel(const __grid_constant__ SharedTileArgs args) {
  SharedTileThread<T>(args).run();
}

}  // namespace ne::cuda
