// The staged normalisation kernel; staged_norm_args.h shows its tiles.
#include <cuda_pipeline_primitives.h>

#include "cuda/cluster_mail.cuh"
#include "cuda/packet.cuh"
#include "cuda/scalar_lanes.cuh"
#include "cuda/staged_norm_args.h"
#include "cuda/tuning.h"
#include "math/norm.h"

namespace ne::cuda {
namespace {

template <class T>
class StagedThread {
 public:
  NE_INLINE explicit StagedThread(const StagedNormArgs& args) : args_(args) {
    const Extents& tensor = args.tensor;
    const int64_t sample = int64_t{blockIdx.x / args.splits} * args.tile_samples;
    split_ = blockIdx.x % args.splits;
    channels_ = min(args.tile_channels, tensor.channels - first_channel());
    sums_ = min(int64_t{args.tile_samples}, tensor.samples - sample) * tensor.pixels;
    start_ = (sample * tensor.channels + first_channel()) * tensor.pixels;
    shift_ = start_ % kWidth;

    const int second = args.by_first.divide(threadIdx.x);
    if (args.order == Order::kLanesFirst) {
      slot_ = second, lane_ = threadIdx.x - second * args.lanes;
    } else {
      lane_ = second, slot_ = threadIdx.x - second * args.slots;
    }
    if (args.order == Order::kEvenSlotsFirst)
      slot_ = slot_ / (2 * kWarp) * (2 * kWarp) + slot_ % kWarp * 2 + slot_ / kWarp % 2;
    if (lane_ >= args.lanes) slot_ = sums_;  // it only fills up the last warp
    items_ = (channels_ - lane_ + args.lanes - 1) / args.lanes;
  }

  NE_INLINE void run() {
    if (args_.splits > 1) ClusterMail::open(args_.splits * sums_ * sizeof(float));
    load();
    __syncthreads();
    visit_power_sum<float, false>(args_.p, [&](auto add) {
      if (args_.lanes == 1 && args_.splits == 1) {
        if (channels_ < kBatch) return normalize_short_sums(add);
        return each_sum([&](int j) { scale(j, inverse(sum(j, add))); });
      }
      float* const own_sums = floats(args_.sums_at) + lane_ * args_.sums_pitch;
      each_sum([&](int j) { own_sums[j] = sum(j, add); });
      turn_sums_into_factors();
      each_sum([&](int j) { scale(j, floats(args_.sums_at)[j]); });
    });
    __syncthreads();
    store();
  }

 private:
  using Order = StagedNormArgs::Order;
  static constexpr int kWidth = 16 / sizeof(T);
  static constexpr int kBatch = 4;

  static NE_INLINE float* floats(int at) {
    extern __shared__ uint4 stage[];
    return reinterpret_cast<float*>(stage) + at;
  }

  // The tile is as misaligned in shared memory as it is in the tensor.
  NE_INLINE T* tile() const { return reinterpret_cast<T*>(floats(0)) + shift_; }
  NE_INLINE int first_channel() const { return split_ * args_.tile_channels; }
  NE_INLINE float inverse(float sum) const {
    return inverse_norm<float, false>(sum, args_.p, args_.eps);
  }

  // Covers the tile with aligned vectors, and with single elements at its two ends.
  template <class MoveVector, class MoveElement>
  NE_INLINE void each_piece(MoveVector&& move_vector, MoveElement&& move_element) const {
    const int size = sums_ * channels_, head = -shift_ & (kWidth - 1), thread = threadIdx.x;
    const int vectors_size = max(size - head, 0) & -kWidth;
#pragma unroll 4
    for (int at = thread * kWidth; at < vectors_size; at += blockDim.x * kWidth)
      move_vector(head + at);
    if (const int at = thread < head ? thread : thread + vectors_size; at < size) move_element(at);
  }

  NE_INLINE void load() const {
    const T* const x = static_cast<const T*>(args_.x) + start_;
    each_piece([&](int at) { __pipeline_memcpy_async(tile() + at, x + at, 16); },
               [&](int at) { tile()[at] = x[at]; });
    __pipeline_commit();
#pragma unroll 1
    for (int c = threadIdx.x; c < (args_.weight_step ? channels_ : 1); c += blockDim.x) {
      const int at = first_channel() * args_.weight_step + c;
      floats(args_.weights_at)[c] = args_.weight == nullptr ? args_.weight_number
                                    : args_.weight_has_x_type
                                        ? widen(static_cast<const T*>(args_.weight)[at])
                                        : static_cast<const float*>(args_.weight)[at];
    }
    __pipeline_wait_prior(0);
  }

  NE_INLINE void store() const {
    T* const out = static_cast<T*>(args_.out) + start_;
    each_piece(
        [&](int at) {
          *reinterpret_cast<uint4*>(out + at) = *reinterpret_cast<uint4*>(tile() + at);
        },
        [&](int at) { out[at] = tile()[at]; });
  }

  template <class Body>
  NE_INLINE void each_sum(Body&& body) const {
#pragma unroll 1
    for (int j = slot_; j < sums_; j += args_.slots) body(j);
  }

  NE_INLINE T* first_of_sum(int j) const {
    return tile() + j + args_.by_pixels.divide(j) * (channels_ - 1) * args_.tensor.pixels;
  }

  // Such as three colours, for which loops would cost more than the arithmetic.
  template <class Add>
  NE_INLINE void normalize_short_sums(Add add) const {
    float weights[kBatch - 1];
#pragma unroll
    for (int c = 0; c < kBatch - 1; ++c) {
      weights[c] = floats(args_.weights_at)[min(c, channels_ - 1) * args_.weight_step];
    }
    each_sum([&](int j) {
      T* const first = first_of_sum(j);
      float values[kBatch - 1] = {}, total = 0;
#pragma unroll
      for (int c = 0; c < kBatch - 1; ++c) {
        if (c < channels_) values[c] = widen(first[c * args_.tensor.pixels]);
        total = add(total, values[c]);
      }
      const float factor = inverse(total);
#pragma unroll
      for (int c = 0; c < kBatch - 1; ++c) {
        if (c < channels_)
          first[c * args_.tensor.pixels] = round_to<T>(values[c] * factor * weights[c]);
      }
    });
  }

  // Calls body(value, place) for the thread's elements of sum j, a batch of loads at a time.
  template <class Body>
  NE_INLINE void each_item(int j, Body&& body) const {
    const int step = args_.lanes * args_.tensor.pixels;
    T* place = first_of_sum(j) + lane_ * args_.tensor.pixels;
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
    const float* weight = floats(args_.weights_at) + lane_ * args_.weight_step;
    each_item(j, [&](float x, T* place) {
      *place = round_to<T>(x * factor * *weight);
      weight += args_.lanes * args_.weight_step;
    });
  }

  // The factors take the place of the first lane's sums.
  NE_INLINE void turn_sums_into_factors() const {
    float *const sums = floats(args_.sums_at), *const mail = floats(args_.mail_at);
    const auto total_of = [&](const float* rows, int count, int j) {
      float total = 0;
#pragma unroll 4
      for (int row = 0; row < count; ++row) total += rows[row * args_.sums_pitch + j];
      return total;
    };
    __syncthreads();
    if (args_.splits > 1) {
      ClusterMail::wait_until_open();
      for (int j = threadIdx.x; j < sums_; j += blockDim.x) {
        ClusterMail::send_to_all(&mail[split_ * args_.sums_pitch + j],
                                 total_of(sums, args_.lanes, j), args_.splits);
      }
      if (threadIdx.x < sums_) ClusterMail::wait_for_delivery();
    }
    for (int j = threadIdx.x; j < sums_; j += blockDim.x) {
      sums[j] = inverse(args_.splits > 1 ? total_of(mail, args_.splits, j)
                                         : total_of(sums, args_.lanes, j));
    }
    __syncthreads();
  }

  const StagedNormArgs& args_;
  int64_t start_;  // of the tile in the tensor
  int shift_, split_, channels_, sums_;
  int lane_, slot_, items_;
};

template <class T>
__global__ void __launch_bounds__(tuning::kStagedMaxThreads, tuning::kStagedMinBlocks)
    staged_norm_kernel(const __grid_constant__ StagedNormArgs args) {
  StagedThread<T>(args).run();
}

}  // namespace

cudaError_t launch_staged(const StagedNormLaunch& launch, cudaStream_t stream) {
  const auto kernel = launch.dtype == DType::kFloat32   ? staged_norm_kernel<float>
                      : launch.dtype == DType::kFloat16 ? staged_norm_kernel<__half>
                                                        : staged_norm_kernel<__nv_bfloat16>;
  if (launch.shared_bytes > kUsualSharedBytes) {
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kClusterSharedBytes);
  }
  return launch_in_clusters(kernel, launch.args, launch.blocks, launch.threads, launch.shared_bytes,
                            launch.args.splits, stream);
}

}  // namespace ne::cuda
