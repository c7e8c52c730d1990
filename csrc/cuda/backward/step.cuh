// A backward kernel's reads and writes at a few consecutive vectors of a thread's stripe, which the
// cursor takes for slabs.
#pragma once

#include "cuda/backward/backward.h"
#include "cuda/common/buffered_cursor.cuh"
#include "cuda/common/scalar_lanes.cuh"
#include "cuda/tuning.h"
#include "math/derivative.h"

namespace ne::cuda {

template <class F, int Slabs = tuning::gradient_slabs(F::kWidth)>
class Step : public ShelfCursor<F, Slabs> {
 public:
  static constexpr int kSlabs = Slabs;
  using Base = ShelfCursor<F, kSlabs>;
  using Real = typename F::Real;
  using Vector = Real[F::kWidth];
  using Tile = Real[kSlabs][F::kWidth];

  NE_INLINE Step(const WalkArgs<F>& walk, const Base& cursor, Shelf shelf, Shelf streams)
      : Base(cursor), walk_(walk), shelf_(shelf), streams_(streams) {}

  template <class Body>
  static NE_INLINE void each(Body&& body) {
    each_element<kSlabs, F::kWidth>(body);
  }

  // Sets each element to f of the same element of the other tiles.
  template <class Function, class... Tiles>
  static NE_INLINE void map(Tile& to, Function&& f, const Tiles&... from) {
    each([&](int slab, int k) { to[slab][k] = f(from[slab][k]...); });
  }

  static NE_INLINE bool wants(const SinkArgs<F>& sink) { return sink.target.data != nullptr; }

  NE_INLINE void read(Tile& to, const SourceArgs<F>& source, uint32_t mask) const {
    each_value(source, mask, [&](int slab, int k, Real value) { to[slab][k] = value; });
  }

  // The result's gradient, through the ReLU if the result of one is given.
  NE_INLINE void read_gated_gradient(Tile& grad, const SourceArgs<F>& relu_result) const {
    read(grad, walk_.grad, this->live());
    if (relu_result.access == Access::kNumber) return;
    combine(grad, relu_result, this->live(),
            [](Real g, Real y) { return math::relu_gradient(y, g); });
  }

  // For an operand that is fixed along the stripe.
  NE_INLINE void read_fixed(Vector& to, const SourceArgs<F>& source) const {
    if (source.access == Access::kShelvedVector) return shelf_.from(source.place).get(to);
    Real value = source.number;
    if (source.access == Access::kShelvedSplat)
      value = *shelf_.from(source.place).template as<Real>();
#pragma unroll
    for (Real& lane : to) lane = value;
  }

  NE_INLINE void take_stream(Tile& to, const SourceArgs<F>& source) const {
    Base::take_input(to, streams_.from(source.place), source.dtype);
  }

  // Sets each element to f(itself, the operand's element).
  template <class Function>
  NE_INLINE void combine(Tile& to, const SourceArgs<F>& source, uint32_t mask, Function f) const {
    each_value(source, mask,
               [&](int slab, int k, Real value) { to[slab][k] = f(to[slab][k], value); });
  }

  // Calls body(slab, k, the operand's element).
  template <class Body>
  NE_INLINE void each_value(const SourceArgs<F>& source, uint32_t mask, Body&& body) const {
    const auto with = [&](auto value_at) {
      each([&](int slab, int k) { body(slab, k, value_at(slab, k)); });
    };
    if constexpr (!F::kGeneral) {
      if (source.access == Access::kShelvedStream) {
        Tile values;
        take_stream(values, source);
        return with([&](int slab, int k) { return values[slab][k]; });
      }
      if (source.access == Access::kShelvedVector) {
        Real values[F::kWidth];
        shelf_.from(source.place).get(values);
        return with([&](int, int k) { return values[k]; });
      }
      if (source.access == Access::kShelvedSplat) {
        return with(
            [value = *shelf_.from(source.place).template as<Real>()](int, int) { return value; });
      }
    }
    Real values[kSlabs][1];
    this->read_one_value(values, source, mask);
    with([&](int slab, int) { return values[slab][0]; });
  }

  NE_INLINE void emit(const SinkArgs<F>& sink, const Tile& values, uint32_t mask) const {
    if (sink.place < 0) return this->write(sink.target, values, mask);
    Real sums[F::kWidth] = {};
    each([&](int slab, int k) {
      if (this->has(mask, slab)) sums[k] += values[slab][k];
    });
    add_to_sum(sink, sums);
  }

  NE_INLINE void add_to_sum(const SinkArgs<F>& sink, Vector& sums) const {
    const Shelf shelf = shelf_.from(sink.place);
    if (walk_.lanes == 0) {
      Real totals[F::kWidth];
      shelf.get(totals);
#pragma unroll
      for (int k = 0; k < F::kWidth; ++k) totals[k] += sums[k];
      shelf.put(totals);
    } else {
#pragma unroll
      for (int k = 1; k < F::kWidth; ++k) sums[0] += sums[k];
      *shelf.as<Real>() += sums[0];
    }
  }

 private:
  const WalkArgs<F>& walk_;
  const Shelf shelf_;
  const Shelf streams_;  // the shelf, moved on to this step's side
};

}  // namespace ne::cuda
