// Max and average pooling over windows, and their gradients.
#pragma once

#include "cuda/common/early_launch.cuh"
#include "cuda/common/packet.cuh"
#include "cuda/common/scalar_lanes.cuh"
#include "cuda/pooling/pooling.h"
#include "cuda/tuning.h"

namespace ne::cuda {

// The vector that a thread writes.
struct PooledPlace {
  uint32_t index, sample, vector;
  int row, column;

  NE_INLINE explicit PooledPlace(const WindowPoolArgs& args)
      : index(blockIdx.x * tuning::kElementwiseThreads + threadIdx.x) {
    const uint32_t pixel = args.by_vectors.divide(index), line = args.by_width.divide(pixel);
    sample = args.by_height.divide(line), vector = index - pixel * args.plan.vectors;
    row = line - sample * args.height, column = pixel - line * args.width;
  }

  NE_INLINE char* address_in(const PooledMap& map, int y, int x) const {
    return map.at(sample, y, x) + 16 * vector;
  }
};

// The pixels of one window along one axis, without its padding.
struct WindowSpan {
  int start, first, end, counted;  // A mean divides by the product of both axes' counts.

  NE_INLINE WindowSpan(int place, const WindowAxis& axis, bool counts_padding) {
    start = place * axis.stride - axis.padding;
    first = max(start, 0), end = min(start + axis.size, axis.x_size);
    counted = counts_padding ? min(axis.size, axis.x_size + axis.padding - start) : end - first;
  }
};

// A thread loads 3x3 pixels at a time, which is all of the usual windows.
template <class T, bool kIsMax, bool kNotesWinners = false>
__global__ void __launch_bounds__(tuning::kElementwiseThreads)
    window_pool_kernel(const __grid_constant__ WindowPoolArgs args) {
  constexpr int kWidth = 16 / sizeof(T), kSide = 3;
  constexpr uint32_t kNegativeInfinities = sizeof(T) == 4              ? 0xff800000
                                           : std::is_same_v<T, __half> ? 0xfc00fc00
                                                                       : 0xff80ff80;
  const WindowPoolPlan& plan = args.plan;
  const PooledPlace own(args);
  if (own.index >= args.threads) return;
  const WindowSpan rows(own.row, plan.down, plan.counts_padding);
  const WindowSpan columns(own.column, plan.across, plan.counts_padding);
  const auto place_of = [&](int y, int x) {
    return (y - rows.start) * plan.across.size + x - columns.start;
  };
  // Ties are broken by the order of the pixels, so a wider window is read row by row.
  const int tall = kNotesWinners && plan.across.size > kSide ? 1 : kSide;

  take_turn();
  float results[kWidth];
  uint32_t winners[kWidth];
  for (float& result : results) result = kIsMax ? -INFINITY : 0;
  for (uint32_t& winner : winners) winner = place_of(rows.first, columns.first);
#pragma unroll 1
  for (int top = rows.first; top < rows.end; top += tall) {
#pragma unroll 1
    for (int left = columns.first; left < columns.end; left += kSide) {
      const char* const corner = own.address_in(plan.x, top, left);
      Packet<16> packets[kSide][kSide];
      each_element<kSide, kSide>([&](int y, int x) {
        load_packet<16>(packets[y][x], corner + y * plan.x.strides[1] + x * plan.x.strides[2],
                        y < tall && top + y < rows.end && left + x < columns.end,
                        kIsMax ? kNegativeInfinities : 0);
      });
      each_element<kSide, kSide>([&](int y, int x) {
        float values[kWidth];
        unpack<T>(values, packets[y][x]);
        const uint32_t place = place_of(top + y, left + x);
#pragma unroll
        for (int k = 0; k < kWidth; ++k) {
          if (kNotesWinners && (values[k] > results[k] || isnan(values[k]))) winners[k] = place;
          results[k] = kIsMax ? Lanes<float>::max(results[k], values[k]) : results[k] + values[k];
        }
      });
    }
  }
  if constexpr (!kIsMax) {
    // With a reciprocal, the mean of 121 ones would be just below 1.
    for (float& result : results) result /= float(rows.counted) * columns.counted;
  }
  store_vector<T>(own.address_in(plan.out, own.row, own.column), results, true);
  if constexpr (kNotesWinners) {
    Packet<16> bytes = {};
    each_element<1, kWidth>([&](int, int k) { bytes.words[k / 4] += winners[k] << k % 4 * 8; });
    store_packet<kWidth>(plan.winners + uint64_t{own.index} * kWidth, bytes, true);
  }
}

// The windows that cover a pixel, along one axis.
struct CoveringWindows {
  int padded, first, end;

  NE_INLINE CoveringWindows(int place, const WindowAxis& axis, const Divider& by_stride)
      : padded(place + axis.padding),
        first(by_stride.divide(max(padded - axis.size + axis.stride, 0))),
        end(min(int(by_stride.divide(padded)) + 1, axis.out_size)) {}
};

// A thread gathers from the windows that cover its pixel, 2x2 at a time, so no sum needs atomics.
template <class T, bool kIsMax>
__global__ void __launch_bounds__(tuning::kElementwiseThreads)
    window_gradient_kernel(const __grid_constant__ WindowPoolArgs args) {
  constexpr int kWidth = 16 / sizeof(T), kSide = 2;
  const WindowPoolPlan& plan = args.plan;
  const WindowAxis &down = plan.down, &across = plan.across;
  const PooledPlace own(args);
  if (own.index >= args.threads) return;
  const CoveringWindows rows(own.row, down, args.by_stride_down);
  const CoveringWindows columns(own.column, across, args.by_stride_across);

  take_turn();
  float sums[kWidth] = {};
#pragma unroll 1
  for (int top = rows.first; top < rows.end; top += kSide) {
#pragma unroll 1
    for (int left = columns.first; left < columns.end; left += kSide) {
      const char* const corner = own.address_in(plan.out, top, left);
      const uint32_t pixel = (own.sample * down.out_size + top) * across.out_size + left;
      const auto exists = [&](int y, int x) {
        return top + y < rows.end && left + x < columns.end;
      };
      Packet<16> grads[kSide][kSide];
      Packet<kWidth> winners[kSide][kSide];
      each_element<kSide, kSide>([&](int y, int x) {
        load_packet<16>(grads[y][x], corner + y * plan.out.strides[1] + x * plan.out.strides[2],
                        exists(y, x));
        const uint32_t vector = (pixel + y * across.out_size + x) * plan.vectors + own.vector;
        if (kIsMax)
          load_packet<kWidth>(winners[y][x], plan.winners + vector * kWidth, exists(y, x));
      });
      each_element<kSide, kSide>([&](int y, int x) {
        if (!exists(y, x)) return;
        float values[kWidth];
        unpack<T>(values, grads[y][x]);
        if constexpr (kIsMax) {
          const uint32_t place = (rows.padded - (top + y) * down.stride) * across.size +
                                 columns.padded - (left + x) * across.stride;
          each_element<1, kWidth>([&](int, int k) {
            const uint32_t differences = winners[y][x].words[k / 4] ^ place * 0x01010101;
            if ((differences & 0xffu << k % 4 * 8) == 0) sums[k] += values[k];
          });
        } else {
          const float share =
              __frcp_rn(float(WindowSpan(top + y, down, plan.counts_padding).counted) *
                        WindowSpan(left + x, across, plan.counts_padding).counted);
          each_element<1, kWidth>([&](int, int k) { sums[k] = fmaf(values[k], share, sums[k]); });
        }
      });
    }
  }
  store_vector<T>(own.address_in(plan.x, own.row, own.column), sums, true);
}

}  // namespace ne::cuda
