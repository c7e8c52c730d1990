// A Step reads and writes a few consecutive vectors of a thread's stripe. It reuses the forward
// kernels' cursor by treating each of those vectors as a slab.
#pragma once

#include "cuda/backward/args.h"
#include "cuda/common/buffered_cursor.cuh"
#include "cuda/common/scalar_lanes.cuh"
#include "cuda/tuning.h"
#include "math/derivative.h"

namespace ne::cuda {

template <class F, int Slabs = tuning::gradient_slabs(F::kWidth)>
class Step : public BufferedCursor<F, Slabs> {
 public:
  static constexpr int kSlabs = Slabs;
  using Base = BufferedCursor<F, kSlabs>;
  using Real = typename F::Real;
  using Vector = Real[F::kWidth];
  using Tile = Real[kSlabs][F::kWidth];

  NE_INLINE Step(const WalkArgs<F>& walk, const Base& cursor, SharedBuffer buffer,
                 SharedBuffer streams)
      : Base(cursor), walk_(walk), buffer_(buffer), streams_(streams) {}

  template <class Body>
  static NE_INLINE void each(Body&& body) {
    each_element<kSlabs, F::kWidth>(body);
  }

  // Sets each element to f of the same element of the other tiles.
  template <class Function, class... Tiles>
  static NE_INLINE void map(Tile& to, Function&& f, const Tiles&... from) {
    each([&](int slab, int k) { to[slab][k] = f(from[slab][k]...); });
  }

  static NE_INLINE bool wants(const GradOutputArgs<F>& output) {
    return output.target.data != nullptr;
  }

  NE_INLINE void read(Tile& to, const SourceArgs<F>& source, uint32_t mask) const {
    each_value(source, mask, [&](int slab, int k, Real value) { to[slab][k] = value; });
  }

  // Reads the result's gradient, and applies the ReLU's derivative if a ReLU's result is given.
  NE_INLINE void read_gated_gradient(Tile& grad, const SourceArgs<F>& relu_result) const {
    read(grad, walk_.grad, this->live());
    if (relu_result.access == Access::kNumber) return;
    combine(grad, relu_result, this->live(),
            [](Real g, Real y) { return math::relu_gradient(y, g); });
  }

  // Reads a number, or an operand that is constant along the stripe.
  NE_INLINE void read_fixed(Vector& to, const SourceArgs<F>& source) const {
    if (source.access == Access::kBufferedVector) return buffer_.from(source.cell).get(to);
    Real value = source.number;
    if (source.access == Access::kBufferedSplat)
      value = *buffer_.from(source.cell).template as<Real>();
#pragma unroll
    for (Real& lane : to) lane = value;
  }

  NE_INLINE void take_stream(Tile& to, const SourceArgs<F>& source) const {
    Base::take_input(to, streams_.from(source.cell), source.dtype);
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
    if constexpr (!F::kScalar) {
      if (source.access == Access::kBufferedStream) {
        Tile values;
        take_stream(values, source);
        return with([&](int slab, int k) { return values[slab][k]; });
      }
      if (source.access == Access::kBufferedVector) {
        Real values[F::kWidth];
        buffer_.from(source.cell).get(values);
        return with([&](int, int k) { return values[k]; });
      }
      if (source.access == Access::kBufferedSplat) {
        return with(
            [value = *buffer_.from(source.cell).template as<Real>()](int, int) { return value; });
      }
    }
    Real values[kSlabs][1];
    this->read_one_value(values, source, mask);
    with([&](int slab, int) { return values[slab][0]; });
  }

  // Writes the values to a gradient output, or adds them to its accumulator if it is summed.
  NE_INLINE void emit(const GradOutputArgs<F>& output, const Tile& values, uint32_t mask) const {
    if (output.cell < 0) return this->write(output.target, values, mask);
    Real sums[F::kWidth] = {};
    each([&](int slab, int k) {
      if (this->has(mask, slab)) sums[k] += values[slab][k];
    });
    add_to_sum(output, sums);
  }

  NE_INLINE void add_to_sum(const GradOutputArgs<F>& output, Vector& sums) const {
    const SharedBuffer buffer = buffer_.from(output.cell);
    if (walk_.lanes == 0) {
      Real totals[F::kWidth];
      buffer.get(totals);
#pragma unroll
      for (int k = 0; k < F::kWidth; ++k) totals[k] += sums[k];
      buffer.put(totals);
    } else {
#pragma unroll
      for (int k = 1; k < F::kWidth; ++k) sums[0] += sums[k];
      *buffer.as<Real>() += sums[0];
    }
  }

 private:
  const WalkArgs<F>& walk_;
  const SharedBuffer buffer_;
  const SharedBuffer streams_;  // buffer_, shifted to the side that has this step's streams
};

}  // namespace ne::cuda
