// A Position knows which of a thread's elements exist, and where they lie in each operand.
#pragma once

#include "cuda/common/operand_args.h"
#include "cuda/common/packet.cuh"
#include "cuda/tuning.h"

namespace ne::cuda {

// A forward kernel's thread starts at this element.
template <class F>
NE_INLINE uint32_t first_index() {
  return (blockIdx.x * tuning::kElementwiseThreads + threadIdx.x) * F::kWidth;
}

// Unaligned formats keep or drop a warp as a whole, because a scatter needs all of its threads.
template <class F>
NE_INLINE bool has_work(const GridArgs<F>& grid, uint32_t index) {
  return index - (F::kUnaligned ? threadIdx.x % kWarp * F::kWidth : 0) < grid.slab_size;
}

// A mask selects some of a thread's elements, with kMaskBits bits for each slab and slab 0 lowest.
// The live mask has those that lie within the output. Offsets are in bytes, and point into slab 0.
template <class F, int kSlabs>
class Position {
 public:
  using Source = SourceArgs<F>;
  static constexpr int kWidth = F::kWidth;

  NE_INLINE Position(const GridArgs<F>& grid, uint32_t index)
      : Position(grid, index, live_at(grid, index)) {}

  NE_INLINE Position(const GridArgs<F>& grid, uint32_t index, uint32_t live)
      : grid_(grid), index_(index), live_(live) {
    hide_from_optimizer(live_);
    // The one vector that hangs over the output's end cannot use wide accesses.
    if constexpr (F::kUnaligned) has_tail_ = __popc(live_) % kWidth != 0;
    if constexpr (!F::kScalar) {
      row_ = grid.below[0].divide(index), plane_ = grid.below[1].divide(index);
      hide_from_optimizer(row_), hide_from_optimizer(plane_);
    }
  }

  NE_INLINE uint32_t index() const { return index_; }
  NE_INLINE uint32_t live() const { return live_; }

  // Returns the mask of the live elements that lie in a term's channel range.
  NE_INLINE uint32_t mask_of(const ChannelRange& channels) const {
    if (!channels.is_narrow) return live_;
    const int32_t period = grid_.channel_period, covered = channels.covered;
    if (period == 0) return mask_below(grid_, index_, covered);
    // Each period that the vector meets begins with `covered` elements.
    int32_t start = grid_.by_channel_period.divide(index_) * period - index_;
    uint32_t bits = lowest_bits(start + covered);
    while (F::kUnaligned && (start += period) < kWidth) {
      bits |= lowest_bits(start + covered) & ~lowest_bits(start);
    }
    constexpr uint32_t kEverySlab = ((uint64_t{1} << kSlabs * kMaskBits) - 1) / kWholeVector;
    return bits * kEverySlab & live_;
  }

  static NE_INLINE uint32_t has(uint32_t mask, int slab, int k = 0) {
    return mask & 1u << (slab * kMaskBits + (F::kUnaligned ? k : 0));
  }

  NE_INLINE bool is_stream(const Source& source) const { return access(source) == Access::kStream; }

  NE_INLINE uint32_t left_in_row() const { return (row_ + 1) * grid_.row_size - index_; }

  NE_INLINE uint32_t until_row_start() const {
    return left_in_row() == grid_.row_size ? 0 : left_in_row();
  }

  NE_INLINE uint32_t offset(const Source& source) const {
    if constexpr (F::kScalar) return offset_at(source, index_);
    return index_ * source.jumps[0] + row_ * source.jumps[1] + plane_ * source.jumps[2];
  }

  template <class Pointer>
  static NE_INLINE Pointer in_slab(Pointer first, const Source& source, uint32_t slab) {
    return first + uint64_t{slab} * source.slab_stride;
  }

  NE_INLINE void element_offsets(uint32_t (&offsets)[F::kWidth], const Source& source) const {
    // Without this, the compiler would keep every element's quotients in registers throughout.
    uint32_t index = index_;
    hide_from_optimizer(index);
    if (grid_.row_size >= kWidth) {
      const uint32_t step = source.jumps[0], left = left_in_row(), in_row = offset(source);
      const uint32_t in_next = offset_at(source, index + kWidth - 1) - (kWidth - 1) * step;
#pragma unroll
      for (int k = 0; k < kWidth; ++k) offsets[k] = (k < left ? in_row : in_next) + k * step;
    } else {
#pragma unroll
      for (int k = 0; k < kWidth; ++k) offsets[k] = offset_at(source, index + k);
    }
  }

  NE_INLINE uint32_t last_offset(const Source& source) const {
    return offset_at(source, index_ + kWidth - 1);
  }

  NE_INLINE Access access(const Source& source) const {
    return has_tail_ && source.access != Access::kNumber ? Access::kGather : source.access;
  }

  NE_INLINE uint32_t offset_at(const Source& source, uint32_t index) const {
    uint32_t bytes = index * source.jumps[0];
    const int rank = F::kScalar ? grid_.rank : F::kRank;
#pragma unroll(F::kScalar ? 1 : F::kRank)
    for (int d = 1; d < rank; ++d) bytes += grid_.below[d - 1].divide(index) * source.jumps[d];
    return bytes;
  }

  // Says whether the vector's elements all exist, and lie side by side in the operand.
  NE_INLINE bool is_run(const Source& source, uint32_t element_bytes) const {
    return source.jumps[0] == element_bytes && !has_tail_ &&
           (left_in_row() >= kWidth || (source.jumps[1] | source.jumps[2]) == 0);
  }

 private:
  static constexpr int kMaskBits = F::kUnaligned ? kWidth : 1;
  static constexpr uint32_t kWholeVector = (1u << kMaskBits) - 1;
  static_assert(kSlabs * kMaskBits <= 32);

  static NE_INLINE uint32_t lowest_bits(int32_t count) {
    return F::kUnaligned ? (1u << max(min(count, kMaskBits), 0)) - 1 : count > 0;
  }

  static NE_INLINE uint32_t mask_below(const GridArgs<F>& grid, int32_t index, int32_t end) {
    int32_t left = end - index;
    uint32_t mask = 0;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      mask |= lowest_bits(left) << slab * kMaskBits;
      left = max(left, 0) - grid.slab_step;
    }
    return mask;
  }

  static NE_INLINE uint32_t live_at(const GridArgs<F>& grid, uint32_t index) {
    if (F::kUnaligned && index >= grid.slab_size) return 0;
    return mask_below(grid, index - grid.below[1].divide(index) * grid.sample_share, grid.cut_run);
  }

  const GridArgs<F>& grid_;
  const uint32_t index_;
  uint32_t live_;
  uint32_t row_ = 0, plane_ = 0;  // those of the vector's first element
  bool has_tail_ = false;
};

}  // namespace ne::cuda
