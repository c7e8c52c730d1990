// The elementwise kernel. Types, activations and the fold are run-time switches, taken once for
// all of a thread's elements, so that a handful of instantiations serves every op.
#pragma once

#include "cuda/elementwise_cursor.cuh"
#include "cuda/scalar_lanes.cuh"
#include "cuda/tuning.h"

namespace ne::cuda {

template <class F, class S>
class ElementwiseThread {
 public:
  using Real = typename F::Real;
  using Args = ElementwiseArgs<F, S::kCapacity>;

  NE_INLINE ElementwiseThread(const Args& args, uint32_t index)
      : args_(args), cursor_(args.grid, index) {}

  NE_INLINE void run() {
    // -0 is the identity of the sum.
    each([&](int slab, int k) { result_[slab][k] = Real(-0.0); });
    if constexpr (S::kCapacity == S::kGroup) {
      fold_group(0);
    } else {
#pragma unroll 1
      for (int first = 0; first < args_.term_count; first += S::kGroup) fold_group(first);
    }
    if (!kLoneTerm && args_.post_scale != 1) {
      each([&](int slab, int k) { result_[slab][k] *= args_.post_scale; });
    }
    activate(result_, args_.activation);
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
#pragma unroll
    for (int slab = 0; slab < S::kSlabs; ++slab) {
#pragma unroll
      for (int k = 0; k < F::kWidth; ++k) body(slab, k);
    }
  }

  static NE_INLINE void activate(Tile& tile, const ActivationOf<Real>& activation) {
    if (activation.kind == ActivationKind::kIdentity) return;
    visit_activation<Real>(activation, [&](auto f) {
      each([&](int slab, int k) { tile[slab][k] = f(tile[slab][k]); });
    });
  }

  // Calls body(place in the group, term).
  template <class Body>
  NE_INLINE void each_in_group(int first, Body&& body) const {
#pragma unroll
    for (int g = 0; g < S::kGroup; ++g) {
      if (g == 0 || first + g < args_.term_count) body(g, first + g);
    }
  }

  // All of a group's loads are in flight before the first is used. Starting the next group's any
  // earlier was slower: a warp has so few scoreboards that its next wait drains them too.
  NE_INLINE void fold_group(int first) {
    Stream streams[S::kGroup] = {};
    uint32_t masks[S::kGroup] = {};
    each_in_group(first, [&](int g, int t) {
      masks[g] = kLoneTerm ? cursor_.live() : cursor_.mask_of(args_.terms[t]);
      cursor_.start_input(streams[g], args_.terms[t].x, masks[g]);
    });
    each_in_group(first, [&](int g, int t) { fold_in(t, streams[g], masks[g]); });
  }

  NE_INLINE void fold_in(int t, const Stream& stream, uint32_t mask) {
    const TermArgs<F>& term = args_.terms[t];
    Tile own;
    Tile& values = kLoneTerm ? result_ : own;
    cursor_.finish_input(values, stream, term.x, mask);
    scale_and_shift(values, term, mask);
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

  NE_INLINE void scale_and_shift(Tile& values, const TermArgs<F>& term, uint32_t mask) const {
    if (term.affine == Affine::kNone) return;
    const auto apply = [&](int slab, int k, Real scale, Real bias) {
      values[slab][k] = Lanes<Real>::fma(values[slab][k], scale, bias);
    };
    if (F::kGeneral || term.affine == Affine::kBySlab) {
      Real scale[S::kSlabs][1], bias[S::kSlabs][1];
      cursor_.read_one_value(scale, term.scale, mask);
      cursor_.read_one_value(bias, term.bias, mask);
      return each([&](int slab, int k) { apply(slab, k, scale[slab][0], bias[slab][0]); });
    }
    Vector scale[1], bias[1];
    cursor_.read(scale, term.scale, mask);
    cursor_.read(bias, term.bias, mask);
    if (term.affine == Affine::kByLane) {
      return each([&](int slab, int k) { apply(slab, k, scale[0][k], bias[0][k]); });
    }
    each([&](int slab, int k) {
      if (slab > 0 && k == 0) {
        cursor_.advance(scale, term.scale, mask, slab);
        cursor_.advance(bias, term.bias, mask, slab);
      }
      apply(slab, k, scale[0][k], bias[0][k]);
    });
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
    if (term.is_narrow) {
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
  if (index < args.grid.slab_size) ElementwiseThread<F, S>(args, index).run();
}

}  // namespace ne::cuda
