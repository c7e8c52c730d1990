// Evaluates a whole formula in one pass over runs of values. A few vectors at a time stay in
// registers from load to store, and share the switches, which the processor predicts.
#pragma once

#include "cpu/map.h"
#include "math/fold.h"

namespace ne::cpu::CPU_CAPABILITY {

template <class Real>
struct TermValues {
  Values<Real> x;
  Run<Real> scale = {}, bias = {}, weight = {};  // each is absent if its data is null
  ActivationOf<Real> activation;
  Real coeff = 1;
};

template <class Real, class Half>
struct FormulaPass {
  const TermValues<Real>* terms;
  const TermValues<Real>* terms_end;
  Fold fold = Fold::kSum;
  Real post_scale = 1;
  ActivationOf<Real> activation;

  // Below kGroup elements, all runs and the target must have room for a whole group.
  void run(int64_t count, Target to) const {
    const int64_t whole = std::max(count - count % kGroup<Real>, kGroup<Real>);
    if (whole >= count) return run_groups(0, whole, to);
    // The last group overlaps its neighbour. It goes first, since the target may be an input.
    Real last[kGroup<Real>];
    const int64_t first = count - kGroup<Real>, size = to.is_half ? sizeof(Half) : sizeof(Real);
    run_groups(first, count, {last, to.is_half});
    run_groups(0, whole, to);
    std::memcpy(static_cast<char*>(to.data) + first * size, last, kGroup<Real> * size);
  }

 private:
  using V = Vec<Real>;
  using L = Lanes<V>;
  using Group = V[kGroupVectors];

  // GCC keeps a group in registers only if no loop touches it, not even one that constructs it.
  template <int g = 0, class Body>
  static NE_INLINE void each(Body&& body) {
    body(std::integral_constant<int, g>());
    if constexpr (g + 1 < kGroupVectors) each<g + 1>(body);
  }

  template <class T>
  static NE_INLINE void prefetch(const T* group) {
    constexpr int kLine = 64;
    const char* ahead = reinterpret_cast<const char*>(group) + tuning::kPrefetchBytes;
#pragma GCC unroll 8
    for (size_t line = 0; line < kGroup<Real> * sizeof(T); line += kLine)
      __builtin_prefetch(ahead + line);
  }

  template <class T>
  static NE_INLINE void load(Group& values, const T* from) {
    prefetch(from);
    each([&](auto g) { values[g] = load_vector<Real>(from + g * V::size()); });
  }

  template <class T>
  static NE_INLINE void store(T* to, const Group& values) {
    prefetch(to);
    each([&](auto g) {
      if constexpr (std::is_same_v<T, Real>) {
        values[g].store(to + g * V::size());
      } else if constexpr (g % 2 == 0) {
        at::vec::convert_from_float<T>(values[g], values[g + 1]).store(to + g * V::size());
      }
    });
  }

  static NE_INLINE V vector_of(const Run<Real>& run, int64_t i, int g) {
    return V::loadu(run.data + (i & run.index_mask) + g * V::size());
  }

  static NE_INLINE void activate(Group& values, const ActivationOf<Real>& activation) {
    if (activation.is_identity()) return;
    visit_activation<V>(activation,
                        [&](auto f) { each([&](auto g) { values[g] = f(values[g]); }); });
  }

  static NE_INLINE void evaluate(Group& values, const TermValues<Real>& term, int64_t i) {
    if (term.x.is_half) {
      load(values, static_cast<const Half*>(term.x.data) + i);
    } else {
      load(values, static_cast<const Real*>(term.x.data) + (i & term.x.index_mask));
    }
    if (term.scale.data != nullptr) {
      each([&](auto g) {
        values[g] = L::fma(values[g], vector_of(term.scale, i, g), vector_of(term.bias, i, g));
      });
    }
    activate(values, term.activation);
    if (term.weight.data != nullptr) {
      each([&](auto g) { values[g] = values[g] * vector_of(term.weight, i, g); });
    }
  }

  // Element `first` goes to the start of the target.
  __attribute__((noinline, flatten)) void run_groups(int64_t first, int64_t end, Target to) const {
    const FormulaPass own = *this;  // which the stores cannot alias
    for (int64_t i = first; i < end; i += kGroup<Real>) {
      const V identity(-0.0);  // of the sum
      Group result = {identity, identity, identity, identity};
      Group values = {identity, identity, identity, identity};
      const auto fold_with = [&](auto f) {
        each([&](auto g) { result[g] = f(result[g], values[g]); });
      };
      for (const TermValues<Real>* term = own.terms; term != own.terms_end; ++term) {
        evaluate(values, *term, i);
        if (own.fold == Fold::kSum) {
          fold_with([coeff = V(term->coeff)](V sum, V x) { return L::fma(x, coeff, sum); });
        } else if (term == own.terms) {
          fold_with([](V, V x) { return x; });
        } else {
          visit_fold<V>(own.fold, fold_with);
        }
      }
      if (own.post_scale != 1) each([&](auto g) { result[g] = result[g] * V(own.post_scale); });
      activate(result, own.activation);
      to.is_half ? store(static_cast<Half*>(to.data) + (i - first), result)
                 : store(static_cast<Real*>(to.data) + (i - first), result);
    }
  }
};

}  // namespace ne::cpu::CPU_CAPABILITY
