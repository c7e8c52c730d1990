// A backward kernel's reads and writes at a few consecutive vectors of a thread's stripe, which the
// cursor takes for slabs.
#pragma once

#include "cuda/elementwise_cursor.cuh"
#include "cuda/gradient_args.h"
#include "cuda/scalar_lanes.cuh"
#include "cuda/tuning.h"

namespace ne::cuda {

template <class F>
class Step : public Cursor<F, tuning::gradient_slabs(F::kWidth)> {
 public:
  static constexpr int kSlabs = tuning::gradient_slabs(F::kWidth);
  using Base = Cursor<F, kSlabs>;
  using Real = typename F::Real;
  using Tile = Real[kSlabs][F::kWidth];

  NE_INLINE Step(const WalkArgs<F>& walk, const Base& cursor, Shelf shelf, Shelf streams)
      : Base(cursor), walk_(walk), shelf_(shelf), streams_(streams) {}

  // Sets each element to f of the same element of the other tiles.
  template <class Function, class... Tiles>
  static NE_INLINE void map(Tile& to, Function&& f, const Tiles&... from) {
    each([&](int slab, int k) { to[slab][k] = f(from[slab][k]...); });
  }

  static NE_INLINE bool wants(const SinkArgs<F>& sink) { return sink.target.data != nullptr; }

  NE_INLINE void read(Tile& to, const SourceArgs<F>& source, uint32_t mask) const {
    each_value(source, mask, [&](int slab, int k, Real value) { to[slab][k] = value; });
  }

  // Sets each element to f(itself, the operand's element).
  template <class Function>
  NE_INLINE void combine(Tile& to, const SourceArgs<F>& source, uint32_t mask, Function f) const {
    each_value(source, mask, [&](int slab, int k, Real value) { to[slab][k] = f(to[slab][k], value); });
  }

  // Calls body(slab, k, the operand's element).
  template <class Body>
  NE_INLINE void each_value(const SourceArgs<F>& source, uint32_t mask, Body&& body) const {
    const auto with = [&](auto value_at) {
      each([&](int slab, int k) { body(slab, k, value_at(slab, k)); });
    };
    if constexpr (!F::kGeneral) {
      if (source.access == Access::kShelvedStream) {
        typename Base::Stream stream;
        Tile values;
        Base::take_input(stream, streams_.from(source.place));
        Base::convert(values, stream, source.dtype);
        return with([&](int slab, int k) { return values[slab][k]; });
      }
      if (source.access == Access::kShelvedVector) {
        Real values[F::kWidth];
        shelf_.from(source.place).get(values);
        return with([&](int, int k) { return values[k]; });
      }
      if (source.access == Access::kShelvedSplat) {
        return with([value = *shelf_.from(source.place).template as<Real>()](int, int) { return value; });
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
  template <class Body>
  static NE_INLINE void each(Body&& body) {
    each_element<kSlabs, F::kWidth>(body);
  }

  const WalkArgs<F>& walk_;
  const Shelf shelf_;
  const Shelf streams_;  // the shelf, moved on to this step's side
};

}  // namespace ne::cuda
