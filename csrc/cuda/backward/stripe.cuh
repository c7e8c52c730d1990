// A thread's walk along its stripe, and its sums; backward.h has the picture.
#pragma once

#include "cuda/backward/step.cuh"

namespace ne::cuda {

// With kFewStreams, there are at most that many, and none is narrow.
template <class F, int kSlabs, int kFewStreams = 0>
class Stripe {
 public:
  NE_INLINE explicit Stripe(const WalkArgs<F>& walk)
      : walk_(walk), shelf_(walk.places), thread_(blockIdx.x * blockDim.x + threadIdx.x) {
    const uint32_t line = walk.by_inner.divide(thread_), outer = walk.by_stripes.divide(line);
    first_ = outer * walk.along * walk.inner + thread_ - line * walk.inner;
    start_ = exists() ? line - outer * walk.stripes : walk.along;
    order_streams(start_, 0);
    for (int i = 0; i < walk.slots * walk.vector_places; ++i) *shelf_.from(i).as<uint4>() = {};
    shelve_fixed_operands();
  }

  // Its streams are there only during the walk.
  NE_INLINE Step<F, kSlabs> first_step() const { return step_at(start_, 0); }

  template <class Body>
  NE_INLINE void walk(Body&& body) const {
    int side = 0;
#pragma unroll 1
    for (uint32_t along = start_; along < walk_.along; side = walk_.step_places - side) {
      const uint32_t next = along + kSlabs * walk_.stripes;
      order_streams(next, walk_.step_places - side);
      if constexpr (!F::kGeneral) Shelf::await_all_but(1);
      body(step_at(along, side));
      along = next;
    }
  }

  NE_INLINE void write_sums() const {
    for (int slot = 0; slot < walk_.slots; ++slot) write_sum(slot);
  }

 private:
  using Real = typename F::Real;

  NE_INLINE bool exists() const { return thread_ < walk_.threads; }

  NE_INLINE ShelfCursor<F, kSlabs> cursor_at(uint32_t along) const {
    uint32_t live = 0;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      live |= uint32_t{along + slab * walk_.stripes < walk_.along} << slab;
    }
    return {walk_.grid, (first_ + along * walk_.inner) * F::kWidth, live};
  }

  NE_INLINE Step<F, kSlabs> step_at(uint32_t along, int side) const {
    return {walk_, cursor_at(along), shelf_, shelf_.from(side)};
  }

  NE_INLINE void order_streams(uint32_t along, int side) const {
    if constexpr (!F::kGeneral) {
      const ShelfCursor<F, kSlabs> cursor = cursor_at(along);
      const Shelf shelf = shelf_.from(walk_.streams.first_place + side);
#pragma unroll(kFewStreams == 0 ? 1 : kFewStreams)
      for (int i = 0; i < (kFewStreams == 0 ? kMaxShelved : kFewStreams); ++i) {
        if (i >= walk_.streams.count) break;
        const auto& entry = walk_.streams.entries[i];
        const uint32_t mask = kFewStreams == 0 ? cursor.mask_of(entry.cover) : cursor.live();
        cursor.order_stream(shelf.from(i * kSlabs), entry.source, mask);
      }
      Shelf::end_batch();
    }
  }

  NE_INLINE void shelve_fixed_operands() const {
    if constexpr (!F::kGeneral) {
      const ShelfCursor<F, kSlabs> cursor = cursor_at(start_);
#pragma unroll 1
      for (int i = 0; i < walk_.fixed.count; ++i) {
        const auto& entry = walk_.fixed.entries[i];
        const Shelf shelf = shelf_.from(walk_.fixed.first_place + i * walk_.vector_places);
        const uint32_t mask = cursor.mask_of(entry.cover);
        if (walk_.lanes == 0) {
          Real values[F::kWidth];
          cursor.read_anyhow(values, entry.source, mask);
          shelf.put(values);
        } else {
          Real value[1][1];
          cursor.read_one_value(value, entry.source, mask);
          shelf.put(value[0]);
        }
      }
    }
  }

  NE_INLINE void write_sum(int slot) const {
    Real* const partials = walk_.partial_sums + size_t{walk_.partials} * slot;
    const Shelf shelf = shelf_.from(slot * walk_.vector_places);
    if (walk_.lanes == 0) {
      Real sums[F::kWidth];
      shelf.get(sums);
#pragma unroll
      for (int k = 0; k < F::kWidth; ++k) {
        if (exists()) partials[thread_ * F::kWidth + k] = sums[k];
      }
      return;
    }
    Real total = *shelf.as<Real>();
    for (int d = 1; d < walk_.lanes; d *= 2) total += __shfl_xor_sync(kAllLanes, total, d);
    if (exists() && thread_ % walk_.lanes == 0) partials[thread_ / walk_.lanes] = total;
  }

  const WalkArgs<F>& walk_;
  const Shelf shelf_;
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
