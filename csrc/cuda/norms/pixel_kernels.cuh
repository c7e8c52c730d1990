// The four passes of a batch norm in channels_last whose maps all have one type, as nearly all of a
// network's are. They compute what the column walk does, in a fraction of its instructions.
#pragma once

#include "cuda/common/early_launch.cuh"
#include "cuda/common/packet.cuh"
#include "cuda/common/scalar_lanes.cuh"
#include "cuda/norms/pixel_args.h"
#include "cuda/tuning.h"
#include "math/derivative.h"

namespace ne::cuda {

// A thread keeps one vector of channels, and has the loads of kRows of its pixels under way.
// With kUpwards it starts at the last pixels, which the pass before has left in the L2 cache.
template <class T, int kRows, bool kUpwards>
class PixelWalk {
 public:
  static constexpr int kWidth = 16 / sizeof(T);
  using Vector = float[kWidth];

  NE_INLINE explicit PixelWalk(const PixelArgs& args)
      : args_(args),
        tiling_(args.tiling),
        split_(args.by_tiles.divide(blockIdx.x)),
        first_vector_((blockIdx.x - split_ * tiling_.tiles) * tiling_.across),
        round_(tiling_.splits * tiling_.down) {
    const uint32_t down = args.by_across.divide(threadIdx.x);
    const uint32_t vector = first_vector_ + threadIdx.x - down * tiling_.across;
    vector_ = min(vector, tiling_.vectors - 1);
    const bool has_work = vector == vector_ && down < tiling_.down;
    row_ = has_work ? split_ * tiling_.down + down : tiling_.rows;
  }

  NE_INLINE uint32_t channel() const { return vector_ * kWidth; }
  NE_INLINE bool has(int turn) const { return row_ + turn * round_ < tiling_.rows; }

  // A turn counts the thread's rows from the first of this step.
  NE_INLINE void load(Packet<16>& packet, const PixelMap& map, int turn, uint32_t fill = 0) const {
    load_packet<16>(packet, address(map, turn), has(turn) && map.data != nullptr, fill);
  }

  NE_INLINE void load_second_grad(Packet<16>& packet, int turn) const {
    const PixelMap& map = args_.second_grad;
    const int64_t jump = args_.by_pixels.divide(pixel(turn)) * args_.sample_jump;
    load_packet<16>(packet, address(map, turn) + jump, has(turn) && map.data != nullptr,
                    kNegativeZeros<T>);
  }

  NE_INLINE void store(const Vector& values, int turn) const {
    store_vector<T>(address(args_.result, turn), values, args_.result.data != nullptr);
  }

  // load(slot, turn) fills a slot, and use(slot) empties it.
  template <class Load>
  NE_INLINE void start(Load&& load) const {
#pragma unroll
    for (int slot = 0; slot < kRows; ++slot) load(slot, slot);
  }

  template <class Load, class Use>
  NE_INLINE void each_row(Load&& load, Use&& use) {
#pragma unroll 1
    for (; has(0); row_ += kRows * round_) {
#pragma unroll
      for (int slot = 0; slot < kRows; ++slot) {
        if (slot == 0 || has(slot)) use(slot);
      }
#pragma unroll
      for (int slot = 0; slot < kRows; ++slot) load(slot, kRows + slot);
    }
  }

  // Adds up the threads' two sums for each channel, and writes the block's partial sums.
  template <class Real>
  NE_INLINE void write_sums(const Real (&first)[kWidth], const Real (&second)[kWidth]) const {
    struct alignas(2 * sizeof(Real)) Pair {
      Real first, second;
    };
    __shared__ Pair pairs[tuning::kPixelThreads * kWidth];
#pragma unroll
    for (int k = 0; k < kWidth; ++k) pairs[threadIdx.x * kWidth + k] = {first[k], second[k]};
    const uint32_t columns = tiling_.across * kWidth;
    const uint32_t teams = args_.by_across.divide(tuning::kPixelThreads / kWidth);
    const uint32_t team = args_.by_across.divide(threadIdx.x / kWidth);
    const auto total = [&](uint32_t end, uint32_t step) {
      Pair sum = {};
#pragma unroll 4
      for (uint32_t i = threadIdx.x; i < end * columns; i += step * columns)
        sum.first += pairs[i].first, sum.second += pairs[i].second;
      return sum;
    };
    __syncthreads();
    if (team < teams) pairs[threadIdx.x] = total(tiling_.down, teams);
    __syncthreads();
    const uint32_t own = first_vector_ * kWidth + threadIdx.x;
    if (team > 0 || own >= tiling_.vectors * kWidth) return;
    const Pair sum = total(teams, 1);
    args_.partials[own * tiling_.splits + split_] = {sum.first, sum.second};
  }

 private:
  NE_INLINE uint32_t pixel(int turn) const {
    const uint32_t row = row_ + turn * round_;
    return kUpwards ? tiling_.rows - 1 - row : row;
  }
  NE_INLINE char* address(const PixelMap& map, int turn) const {
    return map.data + 16 * vector_ + uint64_t{pixel(turn)} * map.pitch;
  }

  const PixelArgs& args_;
  const PixelTiling& tiling_;
  const uint32_t split_, first_vector_, round_;
  uint32_t vector_, row_;
};

// Calls body with the activation, whose kind is then a constant. So no loop has a switch inside.
template <ActivationKind... kKinds, class Body>
NE_INLINE void with_fixed_kind(KindList<kKinds...>, const ActivationOf<float>& given, Body&& body) {
  ((given.kind == kKinds && (body(ActivationOf<float>{kKinds, {given.parameters[0]}}), true)) ||
   ...);
}

// The sums are those of moments_kernel in channel_forward.cuh.
template <class T>
__global__ void __launch_bounds__(tuning::kPixelThreads, tuning::pixel_blocks(false))
    pixel_moments_kernel(const __grid_constant__ PixelArgs args) {
  constexpr int kRows = tuning::pixel_rows(1);
  using Walk = PixelWalk<T, kRows, false>;
  constexpr int kWidth = Walk::kWidth;
  Walk walk(args);
  Packet<16> x[kRows], origin;
  const auto load = [&](int slot, int turn) { walk.load(x[slot], args.x, turn); };
  take_turn();
  walk.start(load);
  load_packet<16>(origin, args.x.data + walk.channel() * sizeof(T), true);

  typename Walk::Vector values, pivots = {}, sums = {}, squares = {};
  int count = 0;
#pragma unroll
  for (int slot = 0; slot < kRows; ++slot) {
    unpack<T>(values, x[slot]), count += walk.has(slot);
    each_element<1, kWidth>([&](int, int k) { pivots[k] += values[k]; });
  }
  const float share = Lanes<float>::reciprocal(max(count, 1));
  for (float& pivot : pivots) pivot *= share;
  count = 0;
  walk.each_row(load, [&](int slot) {
    unpack<T>(values, x[slot]), ++count;
    each_element<1, kWidth>([&](int, int k) {
      const float distance = values[k] - pivots[k];
      sums[k] += distance, squares[k] = fmaf(distance, distance, squares[k]);
    });
  });
  double moved[2][kWidth];
  unpack<T>(values, origin);
  each_element<1, kWidth>([&](int, int k) {
    const double move = double(pivots[k]) - values[k];
    moved[0][k] = sums[k] + count * move, moved[1][k] = squares[k] + move * (sums[k] + moved[0][k]);
  });
  walk.write_sums(moved[0], moved[1]);
}

template <class T, bool kJoins>
__global__ void __launch_bounds__(tuning::kPixelThreads, tuning::pixel_blocks(false))
    pixel_norm_kernel(const __grid_constant__ PixelArgs args) {
  constexpr int kRows = tuning::pixel_rows(2);
  using Walk = PixelWalk<T, kRows - kJoins, true>;
  constexpr int kWidth = Walk::kWidth;
  Walk walk(args);
  Packet<16> x[kRows], residual[kRows];
  const auto load = [&](int slot, int turn) {
    walk.load(x[slot], args.x, turn);
    if (kJoins) walk.load(residual[slot], args.other, turn, kNegativeZeros<T>);
  };
  walk.start(load);
  take_turn();
  CellAffine<float> cells[kWidth];
  each_element<1, kWidth>([&](int, int k) { cells[k] = args.affines[walk.channel() + k]; });
  with_fixed_kind(PixelActivations(), args.activation, [&](const ActivationOf<float>& activation) {
    walk.each_row(load, [&](int slot) {
      typename Walk::Vector values, addends = {};
      unpack<T>(values, x[slot]);
      if (kJoins) unpack<T>(addends, residual[slot]);
      each_element<1, kWidth>([&](int, int k) {
        float& value = values[k];
        value = fmaf(value - cells[k].center, cells[k].scale, cells[k].shift);
        visit_activation<float, false>(activation, [&](auto f) { value = f(value); });
        if (kJoins) value += addends[k];
        if (kJoins && args.ends_in_relu) value = math::Relu()(value);
      });
      walk.store(values, slot);
    });
  });
}

template <class T, bool kWritesDx, bool kJoins>
__global__ void __launch_bounds__(tuning::kPixelThreads, tuning::pixel_blocks(true))
    pixel_gradient_kernel(const __grid_constant__ PixelArgs args) {
  constexpr int kRows = tuning::pixel_rows(kJoins ? 4 : 2);
  using Walk = PixelWalk<T, kRows, kWritesDx>;
  constexpr int kWidth = Walk::kWidth;
  Walk walk(args);
  Packet<16> x[kRows], grad[kRows], second_grad[kRows], other[kRows];
  const auto load = [&](int slot, int turn) {
    walk.load(x[slot], args.x, turn), walk.load(grad[slot], args.grad, turn);
    if constexpr (kJoins) {
      walk.load_second_grad(second_grad[slot], turn);
      // A result of 1 lets every gradient through the ReLU.
      walk.load(other[slot], args.other, turn, kWritesDx ? kNegativeZeros<T> : kOnes<T>);
    }
  };
  if (kWritesDx) walk.start(load);
  take_turn();
  if (!kWritesDx) walk.start(load);
  CellAffine<float> cells[kWidth];
  CellSlope<float> slopes[kWidth];
  each_element<1, kWidth>([&](int, int k) {
    cells[k] = args.affines[walk.channel() + k];
    if (kWritesDx) slopes[k] = args.slopes[walk.channel() + k];
  });

  typename Walk::Vector sums = {}, dots = {};
  with_fixed_kind(PixelActivations(), args.activation, [&](const ActivationOf<float>& activation) {
    walk.each_row(load, [&](int slot) {
      typename Walk::Vector values, grads, others = {};
      unpack<T>(values, x[slot]), unpack<T>(grads, grad[slot]);
      if constexpr (kJoins) {
        unpack<T>(others, second_grad[slot]);
        each_element<1, kWidth>([&](int, int k) { grads[k] += others[k]; });
        unpack<T>(others, other[slot]);
      }
      if constexpr (kJoins && !kWritesDx) {
        each_element<1, kWidth>(
            [&](int, int k) { grads[k] = math::relu_gradient(others[k], grads[k]); });
        walk.store(grads, slot);
      }
      each_element<1, kWidth>([&](int, int k) {
        const float centered = values[k] - cells[k].center;
        float& own = grads[k];
        visit_derivative<float>(activation, [&](auto f) {
          own = f(fmaf(centered, cells[k].scale, cells[k].shift), own);
        });
        if constexpr (kWritesDx) {
          own = fmaf(own, cells[k].scale, fmaf(centered, slopes[k].slope, slopes[k].offset));
          if (kJoins) own += others[k];
        } else {
          sums[k] += own, dots[k] = fmaf(own, centered, dots[k]);
        }
      });
      if (kWritesDx) walk.store(grads, slot);
    });
  });
  if constexpr (!kWritesDx) walk.write_sums(sums, dots);
}

}  // namespace ne::cuda
