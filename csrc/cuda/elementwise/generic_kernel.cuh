// The generic kernel chooses types, activations and the fold at run time, so a handful of
// instantiations serves every op. That is cheap because each branch serves many elements.
#pragma once

#include "cuda/common/buffered_cursor.cuh"
#include "cuda/common/early_launch.cuh"
#include "cuda/elementwise/generic_args.h"
#include "cuda/elementwise/generic_scale_bias.cuh"

namespace ne::cuda {

template <class F, class S>
class GenericThread {
 public:
  using Real = typename F::Real;
  using Args = GenericArgs<F, S::kCapacity>;

  static constexpr int kCells = kGenericCells<F, S>;

  NE_INLINE GenericThread(const Args& args, uint32_t index)
      : args_(args), cursor_(args.grid, index), buffer_(kCells) {}

  NE_INLINE void run() {
    if (!F::kScalar && args_.out_splits_sectors) cursor_.prefetch_split_sectors(args_.out);
    if constexpr (F::kScalar) {
      fold_from_registers();
    } else if constexpr (S::kInFlight == S::kCapacity) {
      fold_all_at_once();
    } else {
      fold_in_turns();
    }
    if (!kLoneTerm && args_.post_scale != 1) {
      each(result_, [&](Real& value, int, int) { value *= args_.post_scale; });
    }
    activate(result_, args_.activation);
    if constexpr (F::kUnaligned) {
      if (cursor_.must_scatter(args_.out)) return cursor_.scatter(args_.out, result_, buffer_);
    }
    cursor_.write(args_.out, result_, cursor_.live());
  }

 private:
  using OwnCursor = BufferedCursor<F, S::kSlabs>;
  using Vector = typename OwnCursor::Vector;
  using Tile = Vector[S::kSlabs];
  // A schedule for one term is only used where the result is activation(x * scale + bias).
  static constexpr bool kLoneTerm = S::kCapacity == 1;

  template <class Body>
  static NE_INLINE void each(Tile& values, Body&& body) {
    each_element<S::kSlabs, F::kWidth>([&](int s, int k) { body(values[s][k], s, k); });
  }

  static NE_INLINE void activate(Tile& values, const ActivationOf<Real>& activation) {
    if (activation.is_identity()) return;
    visit_activation<Real>(activation, [&](auto f) {
      each(values, [&](Real& value, int, int) { value = f(value); });
    });
  }

  NE_INLINE uint32_t mask_of(int t) const {
    return kLoneTerm ? cursor_.live() : cursor_.mask_of(args_.terms[t].channels);
  }

  NE_INLINE bool has_term(int t) const {
    return t == 0 || (t < S::kCapacity && t < args_.term_count);
  }

  // -0 is the identity of the sum.
  NE_INLINE void clear() {
    each(result_, [](Real& value, int, int) { value = Real(-0.0); });
  }

  // The scalar format loads into registers, because single elements are too small for the buffer.
  NE_INLINE void fold_from_registers() {
    clear();
#pragma unroll 1
    for (int first = 0; has_term(first); first += S::kInFlight) {
      typename OwnCursor::Stream streams[S::kInFlight] = {};
#pragma unroll
      for (int i = 0, t = first; i < S::kInFlight; ++i, ++t) {
        if (has_term(t)) cursor_.start_input(streams[i], args_.terms[t].x, mask_of(t));
      }
#pragma unroll
      for (int i = 0, t = first; i < S::kInFlight; ++i, ++t) {
        if (!has_term(t)) break;
        fold_in(t, [&](Tile& values) {
          cursor_.finish_input(values, streams[i], args_.terms[t].x, mask_of(t));
        });
      }
    }
  }

  NE_INLINE SharedBuffer buffer_of(uint32_t t) const {
    return buffer_.from(t % S::kInFlight * S::kSlabs);
  }

  NE_INLINE void start_input_copy(int t) const {
    if (has_term(t)) cursor_.start_input_copy(buffer_of(t), args_.terms[t], mask_of(t));
  }

  // A gather waits for its loads, so start the asynchronous copies first to overlap the two.
  NE_INLINE void gather_input(int t) const {
    if constexpr (F::kUnaligned) cursor_.gather_input(buffer_of(t), args_.terms[t], mask_of(t));
  }

  template <int kLaterBatches>
  NE_INLINE void fold_from_buffer(int t) {
    fold_in(t, [&](Tile& values) {
      SharedBuffer::await_all_but(kLaterBatches);
      OwnCursor::take_input(values, buffer_of(t), args_.terms[t].x.dtype);
    });
  }

  NE_INLINE void fold_all_at_once() {
#pragma unroll
    for (int t = 0; t < S::kCapacity; ++t) start_input_copy(t);
    SharedBuffer::end_batch();
#pragma unroll 1
    for (int t = 0; has_term(t); ++t) gather_input(t);
    clear();
#pragma unroll
    for (int t = 0; t < S::kCapacity; ++t) {
      if (has_term(t)) fold_from_buffer<0>(t);
    }
  }

  // Folds one term while the next terms' inputs are copied to the buffer. Loads into registers
  // could not run ahead like this: a warp tracks them with so few counters (scoreboards) that
  // waiting for one input would also wait for the later ones.
  NE_INLINE void fold_in_turns() {
    constexpr int kAhead = S::kInFlight - 1;
#pragma unroll
    for (int t = 0; t < kAhead; ++t) start_input_copy(t), SharedBuffer::end_batch();
    clear();
#pragma unroll 1
    for (int t = 0; t < args_.term_count; ++t) {
      start_input_copy(t + kAhead), SharedBuffer::end_batch();
      gather_input(t);
      fold_from_buffer<kAhead>(t);
    }
  }

  // Folds term t into the result. fetch(values) must wait for the term's input and convert it.
  template <class Fetch>
  NE_INLINE void fold_in(int t, Fetch&& fetch) {
    const TermArgs<F>& term = args_.terms[t];
    const uint32_t mask = mask_of(t);
    GenericScaleBias<F, S::kSlabs> scale_bias(cursor_, term, mask);
    Tile own;
    Tile& values = kLoneTerm ? result_ : own;
    fetch(values);
    scale_bias.apply(values);
    if constexpr (kLoneTerm) return;

    const auto fold_with = [&](auto f) {
      each(result_, [&](Real& result, int s, int k) { result = f(result, values[s][k]); });
    };
    const auto add = [&](Real sum, Real value) { return Lanes<Real>::fma(value, term.coeff, sum); };
    if (term.is_only_added) return fold_with(add);
    activate(values, term.activation);
    if (args_.fold != Fold::kSum) {
      if (t == 0) return fold_with([](Real, Real value) { return value; });
      return visit_fold<Real>(args_.fold, fold_with);
    }
    if (term.weight.access != Access::kNumber) weigh(values, term.weight, mask);
    if (!term.channels.is_narrow) return fold_with(add);
    each(result_, [&](Real& sum, int s, int k) {
      if (OwnCursor::has(mask, s, k)) sum = add(sum, values[s][k]);
    });
  }

  NE_INLINE void weigh(Tile& values, const SourceArgs<F>& weight, uint32_t mask) const {
    Vector weights[1];
    each(values, [&](Real& value, int s, int k) {
      if (k == 0 && (s == 0 || weight.slab_stride != 0)) cursor_.read(weights, weight, mask, s);
      value *= weights[0][k];
    });
  }

  const Args& args_;
  const OwnCursor cursor_;
  const SharedBuffer buffer_;
  Tile result_;
};

template <class F, class S>
__global__ void __launch_bounds__(tuning::kElementwiseThreads, S::kMinBlocks)
    generic_kernel(const __grid_constant__ GenericArgs<F, S::kCapacity> args) {
  take_turn();
  if (const uint32_t index = first_index<F>(); has_work(args.grid, index))
    GenericThread<F, S>(args, index).run();
}

template <class F, class S>
Kernel<GenericArgs<F, S::kCapacity>> GenericVariant<F, S>::kernel() {
  return handle_of(generic_kernel<F, S>);
}

}  // namespace ne::cuda
