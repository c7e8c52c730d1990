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
  using Group = std::array<V, kGroupVectors>;

  // GCC keeps a group in registers only if no loop touches it, not even one that constructs it.
  template <int g = 0, class Body>
  static NE_INLINE void each(Body&& body) {
    body(std::integral_constant<int, g>());
    if constexpr (g + 1 < kGroupVectors) each<g + 1>(body);
  }

  template <size_t... g>
  static NE_INLINE Group filled(V value, std::index_sequence<g...>) {
    return {(void(g), value)...};
  }

  static NE_INLINE Group filled(V value) {
    return filled(value, std::make_index_sequence<kGroupVectors>());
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

  static NE_INLINE void read_affine(Group& values, const TermValues<Real>& term, int64_t i) {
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
  }

  static NE_INLINE void write(Target to, int64_t i, const Group& values) {
    to.is_half ? store(static_cast<Half*>(to.data) + i, values)
               : store(static_cast<Real*>(to.data) + i, values);
  }

  // Element `first` goes to the start of the target.
  void run_groups(int64_t first, int64_t end, Target to) const {
    const auto is_affine_only = [](const TermValues<Real>& term) {
      return term.activation.is_identity() && term.weight.data == nullptr;
    };
    const auto lean = [&](auto fold_in, auto finish) { run_lean(first, end, to, fold_in, finish); };
    const auto add = [](V sum, V x, V coeff) { return L::fma(x, coeff, sum); };
    const auto scale = [factor = V(post_scale)](V x) { return x * factor; };
    if (!is_nary(fold) || !std::all_of(terms, terms_end, is_affine_only))
      return run_any(first, end, to);
    if (activation.is_identity()) {
      if (fold == Fold::kSum) return lean(add, scale);
      return visit_nary_fold<V>(fold,
                                [&](auto f) { lean([=](V a, V b, V) { return f(a, b); }, scale); });
    }
    if (fold != Fold::kSum || post_scale != 1) return run_any(first, end, to);
    visit_activation<V>(activation, [&](auto f) { lean(add, f); });
  }

  // The commonest formulas have loops of their own, with few switches left inside.
  template <class FoldIn, class Finish>
  __attribute__((noinline, flatten)) void run_lean(int64_t first, int64_t end, Target to,
                                                   FoldIn fold_in, Finish finish) const {
    const TermValues<Real> lead = *terms, *const rest = terms + 1, *const rest_end = terms_end;
    for (int64_t i = first; i < end; i += kGroup<Real>) {
      Group result = filled(V(0)), values = filled(V(0));
      read_affine(result, lead, i);
      if (lead.coeff != 1) each([&](auto g) { result[g] = result[g] * V(lead.coeff); });
      for (const TermValues<Real>* term = rest; term != rest_end; ++term) {
        read_affine(values, *term, i);
        each([&](auto g) { result[g] = fold_in(result[g], values[g], V(term->coeff)); });
      }
      each([&](auto g) { result[g] = finish(result[g]); });
      write(to, i - first, result);
    }
  }

  __attribute__((noinline, flatten)) void run_any(int64_t first, int64_t end, Target to) const {
    const FormulaPass own = *this;  // which the stores cannot alias
    for (int64_t i = first; i < end; i += kGroup<Real>) {
      Group result = filled(V(-0.0)), values = filled(V(0));  // -0 is the identity of the sum
      const auto fold_with = [&](auto f) {
        each([&](auto g) { result[g] = f(result[g], values[g]); });
      };
      for (const TermValues<Real>* term = own.terms; term != own.terms_end; ++term) {
        read_affine(values, *term, i);
        activate(values, term->activation);
        if (term->weight.data != nullptr) {
          each([&](auto g) { values[g] = values[g] * vector_of(term->weight, i, g); });
        }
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
      write(to, i - first, result);
    }
  }
};

}  // namespace ne::cpu::CPU_CAPABILITY
