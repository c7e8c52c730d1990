// A Stripe takes a thread through its steps, and writes out its accumulators; see backward.h.
#pragma once

#include "cuda/backward/step.cuh"
#include "cuda/common/sums.cuh"

namespace ne::cuda {

// A nonzero kFewStreams promises at most that many streams, none of them from a narrow term. That
// lets the loop over them be unrolled.
template <class F, int kSlabs, int kFewStreams = 0>
class Stripe {
 public:
  NE_INLINE explicit Stripe(const WalkArgs<F>& walk)
      : walk_(walk), buffer_(walk.cells), thread_(blockIdx.x * blockDim.x + threadIdx.x) {
    const uint32_t line = walk.by_inner.divide(thread_), outer = walk.by_stripes.divide(line);
    first_ = outer * walk.along * walk.inner + thread_ - line * walk.inner;
    start_ = exists() ? line - outer * walk.stripes : walk.along;
    start_stream_copies(start_, 0);
    for (int i = 0; i < walk.accumulators * walk.vector_cells; ++i)
      *buffer_.from(i).as<uint4>() = {};
    buffer_fixed_operands();
  }

  // Use this step only for fixed operands and accumulators. Streams are valid only inside walk().
  NE_INLINE Step<F, kSlabs> first_step() const { return step_at(start_, 0); }

  // The streams' cells have two sides: body(step) reads one while copies fill the other.
  template <class Body>
  NE_INLINE void walk(Body&& body) const {
    int side = 0;
#pragma unroll 1
    for (uint32_t along = start_; along < walk_.along; side = walk_.step_cells - side) {
      const uint32_t next = along + kSlabs * walk_.stripes;
      start_stream_copies(next, walk_.step_cells - side);
      if constexpr (!F::kScalar) SharedBuffer::await_all_but(1);
      body(step_at(along, side));
      along = next;
    }
  }

  NE_INLINE void write_sums() const {
    for (int accumulator = 0; accumulator < walk_.accumulators; ++accumulator)
      write_sum(accumulator);
  }

 private:
  using Real = typename F::Real;

  NE_INLINE bool exists() const { return thread_ < walk_.threads; }

  NE_INLINE BufferedCursor<F, kSlabs> cursor_at(uint32_t along) const {
    uint32_t live = 0;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      live |= uint32_t{along + slab * walk_.stripes < walk_.along} << slab;
    }
    return {walk_.grid, (first_ + along * walk_.inner) * F::kWidth, live};
  }

  NE_INLINE Step<F, kSlabs> step_at(uint32_t along, int side) const {
    return {walk_, cursor_at(along), buffer_, buffer_.from(side)};
  }

  NE_INLINE void start_stream_copies(uint32_t along, int side) const {
    if constexpr (!F::kScalar) {
      const BufferedCursor<F, kSlabs> cursor = cursor_at(along);
      const SharedBuffer buffer = buffer_.from(walk_.streams.first_cell + side);
#pragma unroll(kFewStreams == 0 ? 1 : kFewStreams)
      for (int i = 0; i < (kFewStreams == 0 ? kMaxBuffered : kFewStreams); ++i) {
        if (i >= walk_.streams.count) break;
        const auto& entry = walk_.streams.entries[i];
        const uint32_t mask = kFewStreams == 0 ? cursor.mask_of(entry.channels) : cursor.live();
        cursor.start_stream_copy(buffer.from(i * kSlabs), entry.source, mask);
      }
      SharedBuffer::end_batch();
    }
  }

  NE_INLINE void buffer_fixed_operands() const {
    if constexpr (!F::kScalar) {
      const BufferedCursor<F, kSlabs> cursor = cursor_at(start_);
#pragma unroll 1
      for (int i = 0; i < walk_.fixed.count; ++i) {
        const auto& entry = walk_.fixed.entries[i];
        const SharedBuffer buffer = buffer_.from(walk_.fixed.first_cell + i * walk_.vector_cells);
        const uint32_t mask = cursor.mask_of(entry.channels);
        if (walk_.lanes == 0) {
          Real values[F::kWidth];
          cursor.read_anyhow(values, entry.source, mask);
          buffer.put(values);
        } else {
          Real value[1][1];
          cursor.read_one_value(value, entry.source, mask);
          buffer.put(value[0]);
        }
      }
    }
  }

  NE_INLINE void write_sum(int accumulator) const {
    Real* const partials = walk_.partial_sums + size_t{walk_.partials} * accumulator;
    const SharedBuffer buffer = buffer_.from(accumulator * walk_.vector_cells);
    if (walk_.lanes == 0) {
      Real sums[F::kWidth];
      buffer.get(sums);
#pragma unroll
      for (int k = 0; k < F::kWidth; ++k) {
        if (exists()) partials[thread_ * F::kWidth + k] = sums[k];
      }
      return;
    }
    const Real total = sum_in_warp(*buffer.as<Real>(), walk_.lanes);
    if (exists() && thread_ % walk_.lanes == 0) partials[thread_ / walk_.lanes] = total;
  }

  const WalkArgs<F>& walk_;
  const SharedBuffer buffer_;
  const uint32_t thread_;
  uint32_t first_;  // the vector at index 0 of the walked dimension
  uint32_t start_;  // the stripe's first index
};

// Calls body(step) along this thread's stripe, and writes out its sums.
template <class S, class F, class Body>
NE_INLINE void walk_stripe(const WalkArgs<F>& walk, Body&& body) {
  const Stripe<F, S::kSlabs> stripe(walk);
  stripe.walk(body);
  stripe.write_sums();
}

}  // namespace ne::cuda
