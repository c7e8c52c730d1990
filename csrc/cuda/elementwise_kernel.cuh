// The elementwise kernel. Types, activations and the fold are run-time switches, taken once for
// all of a thread's elements, so that a handful of instantiations serves every op.
#pragma once

#include "cuda/factors.cuh"
#include "cuda/tuning.h"

namespace ne::cuda {

template <class F, class S>
class ElementwiseThread {
 public:
  using Real = typename F::Real;
  using Args = ElementwiseArgs<F, S::kCapacity>;

  static constexpr int kPlaces = F::kGeneral ? 0 : S::kSlabs * S::kInFlight;

  NE_INLINE ElementwiseThread(const Args& args, uint32_t index)
      : args_(args), cursor_(args.grid, index) {}

  NE_INLINE void run() {
    // -0 is the identity of the sum.
    each([&](int slab, int k) { result_[slab][k] = Real(-0.0); });
    if constexpr (F::kGeneral) {
      fold_from_registers();
    } else {
      fold_from_shelf();
    }
    if (!kLoneTerm && args_.post_scale != 1) {
      each([&](int slab, int k) { result_[slab][k] *= args_.post_scale; });
    }
    activate(result_, args_.activation);
    if constexpr (F::kRagged) {
      if (cursor_.must_scatter(args_.out)) return cursor_.scatter(args_.out, result_, Shelf(kPlaces));
    }
    cursor_.write(args_.out, result_, cursor_.live());
  }

 private:
  using Place = Cursor<F, S::kSlabs>;
  using Vector = typename Place::Vector;
  using Stream = typename Place::Stream;
  using Tile = Vector[S::kSlabs];
  // Room for one term means a term with nothing after its scale and bias.
  static constexpr bool kLoneTerm = S::kCapacity == 1;

  template <class Body>
  static NE_INLINE void each(Body&& body) {
    each_element<S::kSlabs, F::kWidth>(body);
  }

  static NE_INLINE void activate(Tile& tile, const ActivationOf<Real>& activation) {
    if (activation.is_identity()) return;
    visit_activation<Real>(activation, [&](auto f) {
      each([&](int slab, int k) { tile[slab][k] = f(tile[slab][k]); });
    });
  }

  NE_INLINE uint32_t mask_of(int t) const {
    return kLoneTerm ? cursor_.live() : cursor_.mask_of(args_.terms[t].cover);
  }

  NE_INLINE bool has_term(int t) const { return t == 0 || (!kLoneTerm && t < args_.term_count); }

  // Single elements are too small for the shelf.
  NE_INLINE void fold_from_registers() {
#pragma unroll 1
    for (int first = 0; first < S::kCapacity && has_term(first); first += S::kInFlight) {
      Stream streams[S::kInFlight] = {};
#pragma unroll
      for (int i = 0, t = first; i < S::kInFlight; ++i, ++t) {
        if (has_term(t)) cursor_.start_input(streams[i], args_.terms[t].x, mask_of(t));
      }
#pragma unroll
      for (int i = 0, t = first; i < S::kInFlight; ++i, ++t) {
        if (has_term(t)) fold_in(t, [&](Stream& stream) { stream = streams[i]; });
      }
    }
  }

  // Loads into registers could not run ahead like this: a warp has so few scoreboards that its next
  // wait would drain them too.
  NE_INLINE void fold_from_shelf() {
    constexpr int kAhead = S::kInFlight - 1;
    const auto shelf_of = [shelf = Shelf(kPlaces)](uint32_t t) {
      return shelf.from(t % S::kInFlight * S::kSlabs);
    };
#pragma unroll(S::kCapacity == S::kInFlight ? 2 * S::kCapacity : 1)
    for (int t = -kAhead; t < S::kCapacity; ++t) {
      if (t > 0 && !has_term(t)) break;
      if (t + kAhead < S::kCapacity && has_term(t + kAhead)) {
        cursor_.start_input(shelf_of(t + kAhead), args_.terms[t + kAhead].x, mask_of(t + kAhead));
      }
      Shelf::end_batch();
      if (t < 0) continue;
      fold_in(t, [&](Stream& stream) {
        Shelf::await_all_but(kAhead);
        Place::take_input(stream, shelf_of(t));
      });
    }
  }

  template <class Await>
  NE_INLINE void fold_in(int t, Await&& await) {
    const TermArgs<F>& term = args_.terms[t];
    const uint32_t mask = mask_of(t);
    Tile own = {};
    Tile& values = kLoneTerm ? result_ : own;
    const bool is_stream = cursor_.is_stream(term.x);
    if (!is_stream) cursor_.read(values, term.x, mask);
    Factors<F, S::kSlabs> factors(cursor_, term, mask);
    if (is_stream) {
      Stream stream;
      await(stream);
      Place::convert(values, stream, term.x.dtype);
    }
    factors.apply(values);
    if constexpr (kLoneTerm) return;

    if (term.is_just_added) {
      return each([&](int slab, int k) { add_element(values, term, slab, k); });
    }
    activate(values, term.activation);
    if (args_.fold == Fold::kSum) {
      add(values, term, mask);
    } else if (t == 0) {
      each([&](int slab, int k) { result_[slab][k] = values[slab][k]; });
    } else {
      visit_fold<Real>(args_.fold, [&](auto f) {
        each([&](int slab, int k) { result_[slab][k] = f(result_[slab][k], values[slab][k]); });
      });
    }
  }

  NE_INLINE void add_element(const Tile& values, const TermArgs<F>& term, int slab, int k) {
    result_[slab][k] = Lanes<Real>::fma(values[slab][k], term.coeff, result_[slab][k]);
  }

  NE_INLINE void add(Tile& values, const TermArgs<F>& term, uint32_t mask) {
    if (term.weight.access != Access::kNumber) {
      Vector weight[1];
      cursor_.read(weight, term.weight, mask);
      each([&](int slab, int k) {
        if (slab > 0 && k == 0) cursor_.advance(weight, term.weight, mask, slab);
        values[slab][k] *= weight[0][k];
      });
    }
    if (term.cover.is_narrow) {
      each([&](int slab, int k) {
        if (Place::has(mask, slab, k)) add_element(values, term, slab, k);
      });
    } else {
      each([&](int slab, int k) { add_element(values, term, slab, k); });
    }
  }

  const Args& args_;
  const Place cursor_;
  Tile result_;
};

template <class F, class S>
__global__ void __launch_bounds__(tuning::kElementwiseThreads, S::kMinBlocks)
    elementwise_kernel(const __grid_constant__ ElementwiseArgs<F, S::kCapacity> args) {
  const uint32_t index = (blockIdx.x * tuning::kElementwiseThreads + threadIdx.x) * F::kWidth;
  // A scatter needs the whole warp.
  const uint32_t first = F::kRagged ? index - threadIdx.x % kWarp * F::kWidth : index;
  if (first < args.grid.slab_size) ElementwiseThread<F, S>(args, index).run();
}

}  // namespace ne::cuda
