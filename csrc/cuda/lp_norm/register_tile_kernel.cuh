// The register tile kernel; register_tile_args.h shows its tiles. Every sum is taken in a fixed
// order, so results are reproducible.
#pragma once

#include "cuda/common/cluster_sum.cuh"
#include "cuda/common/scalar_lanes.cuh"
#include "cuda/lp_norm/lp_norm_parts.cuh"
#include "cuda/lp_norm/register_tile_args.h"
#include "cuda/tuning.h"
#include "math/lp_norm.h"

namespace ne::cuda {

struct Offsets {
  int64_t of[3];  // x, out and the weight
};

NE_INLINE Offsets offsets_of(const LpNormDims& dims, uint64_t index) {
  Offsets offsets = {};
#pragma unroll 1
  for (int d = 0; d < dims.rank; ++d) {
    const uint64_t outer = d + 1 < dims.rank ? index / dims.sizes[d] : 0;
    const int64_t place = index - outer * dims.sizes[d];
#pragma unroll
    for (int i = 0; i < 3; ++i) offsets.of[i] += place * dims.strides[i][d];
    index = outer;
  }
  return offsets;
}

// A vector lies along the summed dimension if kSums is 1, and across kSums sums otherwise. A
// thread has its slot in each of the tile's kGroups groups.
template <class T, int kWidth, int kSums, int kGroups, LpNormPath kPath>
class RegisterTileThread {
 public:
  using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;

  NE_INLINE explicit RegisterTileThread(const RegisterTileArgs& args) : args_(args) {
    const int thread = threadIdx.x;
    const int lane = args.rows ? thread & (lanes() - 1) : thread >> args.slots_log2;
    slot_ = args.rows ? thread >> args.lanes_log2 : thread & (slots() - 1);
    split_ = blockIdx.x % args.splits;
    first_kept_ = (int64_t{blockIdx.x / args.splits} << args.slots_log2) * kOwnSums;
    first_ = ((Index(split_) * args.items << args.lanes_log2) + lane) * kAlong;

    const Index count = args.summed.count;
    const Index ahead =
        first_ < count ? (count - first_ + step() - 1) / kAlong >> args.lanes_log2 : 0;
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      items_[g] = kept_in(g, slot_) < args.kept.count ? min(Index(args.items), ahead) : 0;
    }
  }

  NE_INLINE void run() {
    if (in_cluster()) ClusterSum<Real>::open(args_.splits * slots() * kOwnSums);
    load();
    Real factors[kOwnSums] = {};
    if (args_.pass != LpNormPass::kApply) sum_items(factors);
    if (!args_.spans_warps) {
#pragma unroll
      for (Real& factor : factors) factor = inverse(factor);
    } else {
      share_across_warps(factors);
    }
    if (args_.pass != LpNormPass::kPartialSums) scale_and_store(factors);
  }

 private:
  static constexpr bool kAnyP = kPath != LpNormPath::kTuned;
  static constexpr bool kStrided = kPath == LpNormPath::kStrided;
  using Index = std::conditional_t<kStrided, uint64_t, uint32_t>;
  using Vector = Real[kWidth];
  static constexpr int kBytes = kWidth * sizeof(T);
  static constexpr int kItems =
      tuning::register_tile_items(kBytes, kPath == LpNormPath::kStrided) / kGroups;
  static constexpr int kOwnSums = kGroups * kSums;
  static constexpr int kAlong = kWidth / kSums;  // summed elements in a vector
  // Several items' weights are loaded at once, ahead of stores that might alias them.
  static constexpr int kAhead = kStrided ? 1 : kItems * kAlong < 8 ? kItems : 8 / kAlong;
  using Weights = Real[kAhead][kAlong];
  static constexpr int kX = LpNormPlan::kX, kOut = LpNormPlan::kOut, kWeight = LpNormPlan::kWeight;

  NE_INLINE int lanes() const { return 1 << args_.lanes_log2; }
  NE_INLINE int slots() const { return 1 << args_.slots_log2; }
  NE_INLINE Index step() const { return lanes() * kAlong; }
  NE_INLINE bool in_cluster() const { return args_.pass == LpNormPass::kWhole && args_.splits > 1; }

  NE_INLINE int64_t kept_in(int group, int slot) const {
    return first_kept_ + ((group << args_.slots_log2) + slot) * kSums;
  }

  NE_INLINE Real inverse(Real sum) const {
    return inverse_norm<Real, kAnyP>(sum, args_.p, args_.eps, args_.eps_form);
  }

  // Calls body(item) for each item. It stops only at multiples of four, so body must mask the rest.
  template <class Body>
  NE_INLINE void each_item(Body&& body) const {
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      if (item % 4 == 0 && item > 0 && item >= args_.items) break;
      body(item);
    }
  }

  // Returns the offset of the thread's first item from the start of its sum, in elements.
  template <int kOperand>
  NE_INLINE int64_t first_offset() const {
    return kStrided ? 0 : first_ * args_.summed.strides[kOperand][0];
  }

  // Returns the distance from first_offset() to an item, in bytes.
  template <int kOperand, class Element = T>
  NE_INLINE uint64_t item_bytes(int item) const {
    if constexpr (kStrided) {
      return offsets_of(args_.summed, first_ + item * step()).of[kOperand] * sizeof(Element);
    } else {
      const uint32_t step_bytes = step() * args_.summed.strides[kOperand][0] * sizeof(Element);
      return uint64_t{step_bytes} * item;
    }
  }

  NE_INLINE void load() {
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      const Offsets base = offsets_of(args_.kept, kept_in(g, slot_));
      const char* x =
          static_cast<const char*>(args_.x) + (base.of[kX] + first_offset<kX>()) * sizeof(T);
      out_[g] = static_cast<char*>(args_.out) + (base.of[kOut] + first_offset<kOut>()) * sizeof(T);
      each_item([&](int item) {
        load_packet<kBytes>(tile_[item][g], x + item_bytes<kX>(item), item < items_[g]);
      });
    }
  }

  NE_INLINE void sum_items(Real (&sums)[kOwnSums]) {
    visit_power_sum<Real, kAnyP>(Real(args_.p), [&](auto add) {
      each_item([&](int item) {
        Vector values;
        each_element<kGroups, kWidth>([&](int g, int k) {
          if (k == 0) unpack<T>(values, tile_[item][g]);
          Real& sum = sums[g * kSums + k % kSums];
          sum = add(sum, values[k]);
        });
      });
    });
    sum_in_warp(sums, args_.rows ? min(lanes(), kWarp) : kWarp, args_.rows ? 1 : slots());
  }

  // Turns the warps' sums into factors, the inverse norms. A tile has at most 32 slots here.
  NE_INLINE void share_across_warps(Real (&values)[kOwnSums]) const {
    extern __shared__ double shared[];
    const int tile_sums = slots() * kOwnSums;
    Real* const factors = reinterpret_cast<Real*>(shared);
    Real* const warp_sums = factors + tile_sums;                          // [warps][tile_sums]
    Real* const block_sums = warp_sums + blockDim.x / kWarp * tile_sums;  // [blocks][tile_sums]
    Real* const totals = static_cast<Real*>(args_.sums);

    if (threadIdx.x % kWarp < slots()) {
#pragma unroll
      for (int k = 0; k < kOwnSums; ++k) {
        warp_sums[threadIdx.x / kWarp * tile_sums + k * slots() + slot_] = values[k];
      }
    }
    __syncthreads();
    if (in_cluster()) ClusterExchange::wait_until_open();
    const auto block_total = [&](int j) {
      return column_total(warp_sums + j, blockDim.x / kWarp, tile_sums);
    };
    // With ClusterSum::exchange, the compiler would copy the loop below, and spill registers.
    const ClusterSum<Real> cluster = {block_sums, tile_sums, args_.splits, int(split_)};
    for (int j = threadIdx.x; in_cluster() && j < tile_sums; j += blockDim.x)
      cluster.send(j, block_total(j));
    for (int j = threadIdx.x; j < tile_sums; j += blockDim.x) {
      const int own = j >> args_.slots_log2;
      const int64_t kept = kept_in(own / kSums, j & (slots() - 1)) + own % kSums;
      if (in_cluster()) ClusterExchange::wait_for_delivery();
      Real sum = in_cluster() ? cluster.total(j) : block_total(j);
      if (args_.pass != LpNormPass::kWhole && kept < args_.kept.count) {
        if (args_.pass == LpNormPass::kApply) sum = totals[kept];
        if (args_.pass == LpNormPass::kPartialSums) totals[split_ * args_.kept.count + kept] = sum;
      }
      factors[j] = inverse(sum);
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kOwnSums; ++k) values[k] = factors[k * slots() + slot_];
  }

  // Reads the weights of kAhead items, from the given one on.
  template <class W>
  NE_INLINE void read_weights_as(Weights& weights, int first) const {
    const char* const data = static_cast<const char*>(args_.weight);
    const auto is_wanted = [&](int i) { return first + i < items_[0]; };
    if (kStrided || args_.weight_in_vectors) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const uint64_t bytes =
            first_offset<kWeight>() * sizeof(W) + item_bytes<kWeight, W>(first + i);
        Packet<kAlong * sizeof(W)> packet;
        load_packet<kAlong * sizeof(W)>(packet, data + bytes, is_wanted(i));
        unpack<W>(weights[i], packet);
      }
      return;
    }
    Packet<sizeof(W)> packets[kAhead][kAlong];
    each_element<kAhead, kAlong>([&](int i, int k) {
      const uint32_t index = first_ + (first + i) * step() + k;
      const uint32_t offset =
          index * args_.weight_jumps[0] + args_.by_weight_row.divide(index) * args_.weight_jumps[1];
      load_packet<sizeof(W)>(packets[i][k], data + uint64_t{offset} * sizeof(W), is_wanted(i));
    });
    each_element<kAhead, kAlong>(
        [&](int i, int k) { weights[i][k] = first_of<W, Real>(packets[i][k]); });
  }

  NE_INLINE void read_weights(Weights& weights, int first) const {
    if (args_.weight == nullptr) return;
    if (!std::is_same_v<T, Real> && args_.weight_has_x_type)
      return read_weights_as<T>(weights, first);
    read_weights_as<Real>(weights, first);
  }

  NE_INLINE void scale_and_store(const Real (&factors)[kOwnSums]) {
    Weights weights;
    each_element<kAhead, kAlong>([&](int i, int k) { weights[i][k] = args_.weight_number; });
    each_item([&](int item) {
      if (item % kAhead == 0) read_weights(weights, item);
#pragma unroll
      for (int g = 0; g < kGroups; ++g) {
        // Converting again is cheaper than the registers that would keep the first conversion.
#pragma unroll
        for (uint32_t& word : tile_[item][g].words) hide_from_optimizer(word);
        Vector values;
        unpack<T>(values, tile_[item][g]);
#pragma unroll
        for (int k = 0; k < kWidth; ++k) {
          values[k] =
              values[k] * factors[g * kSums + k % kSums] * weights[item % kAhead][k % kAlong];
        }
        store_vector<T>(out_[g] + item_bytes<kOut>(item), values, item < items_[g]);
      }
    });
  }

  const RegisterTileArgs& args_;
  int slot_, items_[kGroups];
  uint32_t split_;
  int64_t first_kept_;  // the index of the tile's first sum
  Index first_;         // this thread's first summed element
  char* out_[kGroups];
  Packet<kBytes> tile_[kItems][kGroups];
};

template <class T, int kWidth, int kSums, int kGroups = 1, LpNormPath kPath = LpNormPath::kTuned>
__global__ void __launch_bounds__(tuning::kRegisterTileMaxThreads,
                                  kPath == LpNormPath::kTuned ? 2 : 1)
    register_tile_kernel(const __grid_constant__ RegisterTileArgs args) {
  RegisterTileThread<T, kWidth, kSums, kGroups, kPath>(args).run();
}

}  // namespace ne::cuda
