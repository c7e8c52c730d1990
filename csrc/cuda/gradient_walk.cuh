// A thread's walk along its stripe, and its sums; gradient_args.h has the picture.
#pragma once

#include "cuda/elementwise_cursor.cuh"
#include "cuda/gradient_args.h"
#include "cuda/scalar_lanes.cuh"
#include "cuda/tuning.h"

namespace ne::cuda {

// A few consecutive places of a stripe, which the cursor takes for slabs.
template <class F>
class Step : public Cursor<F, tuning::gradient_slabs(F::kWidth)> {
 public:
  static constexpr int kSlabs = tuning::gradient_slabs(F::kWidth);
  using Real = typename F::Real;
  using Tile = Real[kSlabs][F::kWidth];

  NE_INLINE Step(const WalkArgs<F>& walk, uint32_t index, uint32_t live)
      : Cursor<F, kSlabs>(walk.grid, index, live), walk_(walk) {}

  // Sets each element to f of the same element of the other tiles.
  template <class Function, class... Tiles>
  static NE_INLINE void map(Tile& to, Function&& f, const Tiles&... from) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
      for (int k = 0; k < F::kWidth; ++k) to[slab][k] = f(from[slab][k]...);
    }
  }

  static NE_INLINE bool wants(const SinkArgs<F>& sink) { return sink.target.data != nullptr; }

  // A thread's sums are in shared memory, because their number is known only at run time.
  static NE_INLINE Real& sum(int index) {
    extern __shared__ double shared[];
    return reinterpret_cast<Real*>(shared)[index * blockDim.x + threadIdx.x];
  }

  NE_INLINE void emit(const SinkArgs<F>& sink, const Tile& values, uint32_t mask) const {
    if (sink.slot < 0) return this->write(sink.target, values, mask);
    Real sums[F::kWidth] = {};
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
      for (int k = 0; k < F::kWidth; ++k) {
        if (this->has(mask, slab)) sums[k] += values[slab][k];
      }
    }
    if (walk_.lanes == 0) {
#pragma unroll
      for (int k = 0; k < F::kWidth; ++k) sum(sink.slot * F::kWidth + k) += sums[k];
    } else {
#pragma unroll
      for (int k = 1; k < F::kWidth; ++k) sums[0] += sums[k];
      sum(sink.slot) += sums[0];
    }
  }

 private:
  const WalkArgs<F>& walk_;
};

// Calls body(step) along this thread's stripe, and writes out its sums.
template <class F, class Body>
NE_INLINE void walk_stripe(const WalkArgs<F>& walk, Body&& body) {
  using S = Step<F>;
  const uint32_t thread = blockIdx.x * blockDim.x + threadIdx.x;
  const bool exists = thread < walk.threads;
  const int sums_per_slot = walk.lanes == 0 ? F::kWidth : 1;
  for (int i = 0; i < walk.slots * sums_per_slot; ++i) S::sum(i) = 0;

  const uint32_t line = walk.by_inner.divide(thread), outer = walk.by_stripes.divide(line);
  const uint32_t first = outer * walk.along * walk.inner + thread - line * walk.inner;
#pragma unroll 1
  for (uint32_t place = line - outer * walk.stripes; exists && place < walk.along;
       place += S::kSlabs * walk.stripes) {
    uint32_t live = 0;
#pragma unroll
    for (int slab = 0; slab < S::kSlabs; ++slab) {
      live |= uint32_t{place + slab * walk.stripes < walk.along} << slab;
    }
    body(S(walk, (first + place * walk.inner) * F::kWidth, live));
  }

  for (int slot = 0; slot < walk.slots; ++slot) {
    typename F::Real* const partials = walk.partial_sums + size_t{walk.partials} * slot;
    if (walk.lanes == 0) {
#pragma unroll
      for (int k = 0; k < F::kWidth; ++k) {
        if (exists) partials[thread * F::kWidth + k] = S::sum(slot * F::kWidth + k);
      }
      continue;
    }
    typename F::Real total = S::sum(slot);
    for (int d = 1; d < walk.lanes; d *= 2) total += __shfl_xor_sync(0xffffffff, total, d);
    if (exists && thread % walk.lanes == 0) partials[thread / walk.lanes] = total;
  }
}

}  // namespace ne::cuda
