// Evaluates a whole formula in one pass over runs of values. A group of vectors stays in registers
// from load to store. The switches on the fold and the activations thus run once for several
// vectors, and the processor predicts them.
#pragma once

#include "cpu/common/map.h"
#include "math/fold.h"

// A lambda that is not inlined would force the vectors that it touches out of their registers.
#define NE_INLINED __attribute__((always_inline))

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
  Run<Real> center = {};  // if present, a norm's mean, which is taken from the first term's x

  // Even if `count` is less than a group, all runs and the target must be a whole group long.
  void run(int64_t count, Target to) const {
    const int64_t whole = std::max(count - count % kGroup<Real>, kGroup<Real>);
    if (whole >= count) return run_groups(0, whole, to);
    // The last group overlaps its neighbour, and the target may be an input, so it is computed just
    // before that neighbour. Computing it before all others would derail the hardware's prefetcher.
    Real last[kGroup<Real>];
    const int64_t first = count - kGroup<Real>, size = to.is_half ? sizeof(Half) : sizeof(Real);
    const int64_t neighbour = whole - kGroup<Real>;
    char* const start = static_cast<char*>(to.data);
    run_groups(0, neighbour, to);
    run_groups(first, count, {last, to.is_half});
    run_groups(neighbour, whole, {start + neighbour * size, to.is_half});
    std::memcpy(start + first * size, last, kGroup<Real> * size);
  }

 private:
  using V = Vec<Real>;
  using L = Lanes<V>;
  template <size_t kCount>
  using Vectors = std::array<V, kCount>;

  // GCC keeps vectors in registers only if no loop touches them, not even one that constructs them.
  template <size_t kCount, size_t g = 0, class Body>
  static NE_INLINE void each(Vectors<kCount>& vectors, Body&& body) {
    body(std::get<g>(vectors), std::integral_constant<size_t, g>());
    if constexpr (g + 1 < kCount) each<kCount, g + 1>(vectors, body);
  }

  template <size_t... g>
  static NE_INLINE Vectors<sizeof...(g)> negative_zeros(std::index_sequence<g...>) {
    return {(void(g), V(-0.0))...};
  }

  static NE_INLINE V vector_of(const Run<Real>& run, int64_t i, int g) {
    return V::loadu(run.data + (i & run.index_mask) + g * V::size());
  }

  // Sets each vector to f(itself, the term's x * scale + bias).
  template <size_t kCount, class Function>
  static NE_INLINE void read_term(Vectors<kCount>& to, const TermValues<Real>& term, int64_t i,
                                  Function f) {
    const auto read_from = [&](const auto* from) NE_INLINED {
      prefetch_ahead(from, kCount * V::size());
      const auto x = [&](int g) NE_INLINED { return load_vector<Real>(from + g * V::size()); };
      if (term.scale.data == nullptr)
        return each(to, [&](V& own, int g) NE_INLINED { own = f(own, x(g)); });
      each(to, [&](V& own, int g) NE_INLINED {
        own = f(own, L::fma(x(g), vector_of(term.scale, i, g), vector_of(term.bias, i, g)));
      });
    };
    if (term.x.is_half) return read_from(static_cast<const Half*>(term.x.data) + i);
    read_from(static_cast<const Real*>(term.x.data) + (i & term.x.index_mask));
  }

  // Sets each vector to the term's (x - center) * scale + bias.
  template <size_t kCount>
  static NE_INLINE void read_centered(Vectors<kCount>& to, const TermValues<Real>& term,
                                      const Run<Real>& center, int64_t i) {
    read_term(to, {term.x}, i, [](V, V x) { return x; });
    if (center.data != nullptr)
      each(to, [&](V& x, int g) NE_INLINED { x = x - vector_of(center, i, g); });
    if (term.scale.data == nullptr) return;
    each(to, [&](V& x, int g) NE_INLINED {
      x = L::fma(x, vector_of(term.scale, i, g), vector_of(term.bias, i, g));
    });
  }

  template <size_t kCount>
  static NE_INLINE void activate(Vectors<kCount>& values, const ActivationOf<Real>& activation) {
    if (activation.is_identity()) return;
    visit_activation<V>(activation, [&](auto f) NE_INLINED {
      each(values, [&](V& x, int) NE_INLINED { x = f(x); });
    });
  }

  template <size_t kCount>
  static NE_INLINE void write(Target target, int64_t i, Vectors<kCount>& values) {
    const auto write_to = [&](auto* to) NE_INLINED {
      using T = std::remove_pointer_t<decltype(to)>;
      prefetch_ahead(to, kCount * V::size());
      each(values, [&](V& x, auto g) NE_INLINED {
        if constexpr (std::is_same_v<T, Real>) {
          x.store(to + g * V::size());
        } else if constexpr (g % 2 == 0) {
          store_chunk(to + g * V::size(), x, std::get<g + 1>(values));
        }
      });
    };
    if (target.is_half) return write_to(static_cast<Half*>(target.data) + i);
    write_to(static_cast<Real*>(target.data) + i);
  }

  // Element `first` goes to the start of the target.
  void run_groups(int64_t first, int64_t end, Target to) const {
    // To keep the build short, the special loops exist only for float with vector conversions.
    if constexpr (!std::is_same_v<Half, Real>) {
      const auto is_affine_only = [](const TermValues<Real>& term) {
        return term.activation.is_identity() && term.weight.data == nullptr;
      };
      const auto affine = [&](auto fold_in, auto finish) {
        run_affine(first, end, to, terms_end, fold_in, finish);
      };
      const auto add = [](V sum, V x, V coeff) { return L::fma(x, coeff, sum); };
      const auto keep = [](V x) { return x; };
      const bool has_affine_terms = std::all_of(terms, terms_end, is_affine_only);
      if (has_affine_terms && activation.is_identity() && fold == Fold::kSum) {
        if (post_scale == 1) return affine(add, keep);
        return affine(add, [factor = V(post_scale)](V x) { return x * factor; });
      }
      if (has_affine_terms && activation.is_identity() && is_nary(fold)) {
        return visit_nary_fold<V>(
            fold, [&](auto f) { affine([=](V a, V b, V) { return f(a, b); }, keep); });
      }
      // The one activation is either that of the whole sum, or that of the first term.
      const bool activates_lead = !has_affine_terms && activation.is_identity() &&
                                  terms->weight.data == nullptr && terms->coeff == 1 &&
                                  std::all_of(terms + 1, terms_end, is_affine_only);
      const ActivationOf<Real>& only = activates_lead ? terms->activation : activation;
      if ((has_affine_terms || activates_lead) && fold == Fold::kSum && post_scale == 1 &&
          only.kind != ActivationKind::kPower) {
        return visit_activation<V, /*kWithPower=*/false>(only, [&](auto f) {
          run_affine(first, end, to, activates_lead ? terms + 1 : terms_end, add, f);
        });
      }
    }
    run_generic(first, end, to);
  }

  // The commonest formulas have loops of their own, with few switches left inside. The terms
  // from `late` on are folded in after `finish`.
  template <class FoldIn, class Finish>
  NE_LOOP void run_affine(int64_t first, int64_t end, Target to, const TermValues<Real>* late,
                          FoldIn fold_in, Finish finish) const {
    const TermValues<Real> lead = *terms, *const rest = terms + 1, *const rest_end = terms_end;
    const Run<Real> lead_center = center;
    const bool scales_lead = lead.coeff != 1;
    for (int64_t i = first; i < end; i += kGroup<Real>) {
      auto result = negative_zeros(std::make_index_sequence<kGroupVectors>());
      read_centered(result, lead, lead_center, i);
      if (scales_lead) each(result, [&](V& x, int) NE_INLINED { x = x * V(lead.coeff); });
      const auto fold_terms = [&](const TermValues<Real>* term, const auto* stop) NE_INLINED {
        for (; term != stop; ++term) {
          read_term(result, *term, i,
                    [&, coeff = V(term->coeff)](V a, V b) { return fold_in(a, b, coeff); });
        }
      };
      fold_terms(rest, late);
      each(result, [&](V& x, int) NE_INLINED { x = finish(x); });
      fold_terms(late, rest_end);
      write(to, i - first, result);
    }
  }

  // Handles any formula. A term needs registers of its own here, so this takes half a group at a
  // time.
  NE_LOOP void run_generic(int64_t first, int64_t end, Target to) const {
    constexpr auto kHalfGroup = std::make_index_sequence<kGroupVectors / 2>();
    const FormulaPass own = *this;  // the stores cannot alias a copy
    for (int64_t i = first; i < end; i += kGroup<Real> / 2) {
      auto result = negative_zeros(kHalfGroup), values = negative_zeros(kHalfGroup);
      const auto fold_with = [&](auto f) NE_INLINED {
        each(result, [&](V& x, auto g) NE_INLINED { x = f(x, std::get<g>(values)); });
      };
      for (const TermValues<Real>* term = own.terms; term != own.terms_end; ++term) {
        read_centered(values, *term, term == own.terms ? own.center : Run<Real>{}, i);
        activate(values, term->activation);
        if (term->weight.data != nullptr) {
          each(values, [&](V& x, int g) NE_INLINED { x = x * vector_of(term->weight, i, g); });
        }
        if (own.fold == Fold::kSum) {
          fold_with([coeff = V(term->coeff)](V sum, V x) { return L::fma(x, coeff, sum); });
        } else if (term == own.terms) {
          fold_with([](V, V x) { return x; });
        } else {
          visit_fold<V>(own.fold, fold_with);
        }
      }
      if (own.post_scale != 1)
        each(result, [&](V& x, int) NE_INLINED { x = x * V(own.post_scale); });
      activate(result, own.activation);
      write(to, i - first, result);
    }
  }
};

}  // namespace ne::cpu::CPU_CAPABILITY
