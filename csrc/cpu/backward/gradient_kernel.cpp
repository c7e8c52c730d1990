// The steps of the chain rule for one tile, for the elementwise formula and for the Lp norm.
#include "cpu/backward/backward.h"
#include "cpu/common/activation_steps.h"
#include "cpu/kernels.h"
#include "math/derivative.h"
#include "math/lp_norm.h"

namespace ne::cpu::CPU_CAPABILITY {
namespace {

// The steps that both kernels share. Half types are converted as they are read.
template <class Real>
class TileSteps {
 public:
  using V = Vec<Real>;

  TileSteps(const Geometry& geometry, const Tiles& tile) : tile_(tile), reader_(geometry, tile) {}

  TermExtent whole() const { return reader_.extent_of(TermPlan{}); }

  template <class F, class... Arguments>
  Values<Real> step(Scratch<Real>& to, const F& f, Values<Real> first, Arguments... rest) const {
    return map<Real>(tile_.size(), {to.tile.data}, f, first, rest.as_run()...);
  }

  Values<Real> multiply(Scratch<Real>& to, Values<Real> a, const Source& b,
                        const TermExtent& extent) {
    if (b.is_number() && b.number == 1) return a;
    return step(to, std::multiplies<V>(), a, reader_.read(b, extent, factor_));
  }

 protected:
  const Tiles& tile_;
  TermReader<Real, Real> reader_;
  Scratch<Real> factor_;
};

template <class Real>
class ElementwiseGradient : TileSteps<Real> {
 public:
  ElementwiseGradient(const ElementwiseGradientPlan& plan, const Tiles& tile,
                      GradOutputWriter<Real>& outputs)
      : TileSteps<Real>(plan.geometry, tile),
        plan_(plan),
        outputs_(outputs),
        is_bfloat16_(has_bfloat16(plan.geometry)) {}

  void compute_tile() {
    Values<Real> grad = read_gradient();
    if (plan_.fold != Fold::kSum) return through_fold(grad);
    if (!plan_.activation.is_identity()) {
      grad = chain(grad_, grad, plan_.activation, sum_of_terms());
    }
    for (size_t t = 0; t < plan_.terms.size(); ++t) {
      through_term(plan_.terms[t], plan_.term_outputs[t], grad);
    }
  }

 private:
  using Steps = TileSteps<Real>;
  using V = Vec<Real>;
  using L = Lanes<V>;
  using Steps::factor_, Steps::multiply, Steps::reader_, Steps::step, Steps::whole;

  // The commonest steps read and write a half type where it lies, which saves a step for each.
  template <class Body>
  Values<Real> with_half(Body&& body) {
    Values<Real> result;
    with_half_type<Real>(is_bfloat16_, [&](auto half) { result = body(half); });
    return result;
  }

  Values<Real> read_gradient() {
    return with_half([&](auto half) {
      using Half = decltype(half);
      const int64_t count = this->tile_.size();
      const Values<Real> grad = reader_.template read<Half>(plan_.grad, whole(), grad_);
      if (!plan_.relu_result.is_number()) {
        const auto gate = [](V y, V g) { return math::relu_gradient(y, g); };
        const Values<Real> result =
            reader_.template read<Half>(plan_.relu_result, whole(), values_);
        return map<Half>(count, {grad_.tile.data}, gate, result, grad);
      }
      return grad.is_half ? map<Half>(count, {grad_.tile.data}, [](V g) { return g; }, grad) : grad;
    });
  }

  void emit_product(GradOutputId id, Values<Real> grad, const Source& factor,
                    const TermExtent& extent) {
    const std::optional<Block> block = extent.is_whole ? outputs_.block_of(id) : std::nullopt;
    const Values<Real> product = with_half([&](auto half) {
      using Half = decltype(half);
      const std::optional<Target> own = block ? in_place<Real, Half>(*block) : std::nullopt;
      return map<Half>(this->tile_.size(), own.value_or(Target{values_.tile.data}),
                       std::multiplies<V>(), reader_.template read<Half>(factor, extent, values_),
                       grad.as_run());
    });
    if (product.data == values_.tile.data) outputs_.emit(id, product, extent);
  }

  Values<Real> read_affine(const TermPlan& term, const TermExtent& extent) {
    const Values<Real> x = reader_.read(term.x, extent, values_);
    if (!term.is_affine()) return x;
    return step(
        values_, [](V a, V s, V b) { return L::fma(a, s, b); }, x,
        reader_.read(term.scale, extent, factor_), reader_.read(term.bias, extent, bias_));
  }

  Values<Real> read_activated(const TermPlan& term, const TermExtent& extent) {
    return activate(this->tile_.size(), values_.tile.data, term.activation,
                    read_affine(term, extent));
  }

  Values<Real> chain(Scratch<Real>& to, Values<Real> grad, const Activation& activation,
                     Values<Real> at) {
    return chain_rule(this->tile_.size(), to.tile.data, activation, at, grad);
  }

  Values<Real> sum_of_terms() {
    Values<Real> total = reader_.read(Source{-0.0}, whole(), other_);
    for (const TermPlan& term : plan_.terms) {
      const TermExtent extent = reader_.extent_of(term);
      if (extent.is_empty()) continue;
      Values<Real> x = multiply(values_, read_activated(term, extent), term.weight, extent);
      V coeff(term.coeff);
      if (!extent.is_whole) {
        x = step(values_, [=](V a) { return a * coeff; }, x);
        reader_.fill_uncovered(values_.tile.data, extent, Real(-0.0));
        coeff = V(1);
      }
      total = step(other_, [=](V sum, V a) { return L::fma(a, coeff, sum); }, total, x);
    }
    return total;
  }

  void through_term(const TermPlan& term, const TermGradOutputs& wanted, Values<Real> grad) {
    const TermExtent extent = reader_.extent_of(term);
    if (extent.is_empty()) return;
    grad = multiply(other_, grad, Source{term.coeff * plan_.post_scale}, extent);
    if (wanted.weight != kUnwanted)
      outputs_.emit(wanted.weight,
                    step(values_, std::multiplies<V>(), grad, read_activated(term, extent)),
                    extent);
    if (wanted.x == kUnwanted && wanted.scale == kUnwanted && wanted.bias == kUnwanted) return;
    if (!term.activation.is_identity()) {
      grad = chain(other_, grad, term.activation, read_affine(term, extent));
    }
    grad = multiply(other_, grad, term.weight, extent);
    if (wanted.bias != kUnwanted) outputs_.emit(wanted.bias, grad, extent);
    if (wanted.scale != kUnwanted) emit_product(wanted.scale, grad, term.x, extent);
    if (wanted.x != kUnwanted) emit_product(wanted.x, grad, term.scale, extent);
  }

  Values<Real> input(size_t t) { return reader_.read(plan_.terms[t].x, whole(), values_); }

  // Computes the fold with the skipped term replaced by 1. An index past the end skips none.
  Values<Real> fold_without(Scratch<Real>& to, size_t skipped) {
    Values<Real> result = reader_.read(skipped == 0 ? Source{1.0} : plan_.terms[0].x, whole(), to);
    for (size_t t = 1; t < plan_.terms.size(); ++t) {
      if (t == skipped) continue;
      visit_nary_fold<V>(plan_.fold,
                         [&](auto f) { result = this->step(to, f, result, this->input(t)); });
    }
    return result;
  }

  void through_fold(Values<Real> grad) {
    const Fold fold = plan_.fold;
    const size_t count = plan_.terms.size();
    const bool selects = fold == Fold::kMax || fold == Fold::kMin;
    const Values<Real> result = fold == Fold::kProd ? Values<Real>() : fold_without(other_, count);
    if (selects) {
      Values<Real> ties = reader_.read(Source{0.0}, whole(), bias_);
      const auto add_tie = [](V n, V a, V b) { return n + L::select(a == b, V(1), V(0)); };
      for (size_t t = 0; t < count; ++t) ties = step(bias_, add_tie, ties, input(t), result);
      grad = step(grad_, [](V g, V n) { return g / L::max(n, V(1)); }, grad, ties);
    }
    for (size_t t = 0; t < count; ++t) {
      if (plan_.term_outputs[t].x == kUnwanted) continue;
      Values<Real> dx;
      if (selects) {
        dx = step(
            values_, [](V a, V r, V g) { return if_extreme(a, r, g); }, input(t), result, grad);
      } else if (fold == Fold::kDiv && t > 0) {
        dx = step(values_, [](V a, V r, V g) { return g.neg() * (r / a); }, input(t), result, grad);
      } else {
        // Multiplying the other inputs is right even where this one is 0, unlike dividing the
        // result by it.
        dx = step(bias_, std::multiplies<V>(), fold_without(bias_, t), grad);
      }
      outputs_.emit(plan_.term_outputs[t].x, dx, whole());
    }
  }

  const ElementwiseGradientPlan& plan_;
  GradOutputWriter<Real>& outputs_;
  const bool is_bfloat16_;
  Scratch<Real> grad_, values_, bias_, other_;
};

template <class Real>
class LpNormGradient : TileSteps<Real> {
 public:
  LpNormGradient(const LpNormGradientPlan& plan, const Tiles& tile, GradOutputWriter<Real>& outputs)
      : TileSteps<Real>(plan.geometry, tile), plan_(plan), outputs_(outputs) {}

  void compute_tile() {
    const TermExtent all = this->whole();
    const auto read = [&](const Source& source, Scratch<Real>& scratch) {
      return this->reader_.read(source, all, scratch);
    };
    const auto emit = [&](GradOutputId id, const auto& f, auto... arguments) {
      if (id != kUnwanted) outputs_.emit(id, this->step(values_, f, arguments...), all);
    };
    const auto product = [](V g, V a, V factor) { return g * (a * factor); };
    const Values<Real> grad = read(plan_.grad, grad_), x = read(plan_.x, x_);
    const Values<Real> weight = read(plan_.weight, weight_),
                       inverse = read(plan_.inverse, inverse_);
    emit(plan_.dot, product, grad, x, weight);
    emit(plan_.dweight, product, grad, x, inverse);
    visit_power_sum<V>(Real(plan_.p), [&](auto add) {
      emit(plan_.power_sum, [=](V a) { return add(V(0), a); }, x);
    });
    visit_power_slope<V>(Real(plan_.p), [&](auto slope) {
      const auto dx = [=](V g, V a, V w, V pull, V by) { return by * (g * w - pull * slope(a)); };
      emit(plan_.dx, dx, grad, x, weight, read(plan_.pull, this->factor_), inverse);
    });
  }

 private:
  using V = Vec<Real>;

  const LpNormGradientPlan& plan_;
  GradOutputWriter<Real>& outputs_;
  Scratch<Real> grad_, x_, weight_, inverse_, values_;
};

}  // namespace

void run(const ElementwiseGradientPlan& plan, AllocateSums allocate) {
  run_gradient<ElementwiseGradient>(plan, allocate);
}

void run(const LpNormGradientPlan& plan, AllocateSums allocate) {
  run_gradient<LpNormGradient>(plan, allocate);
}

}  // namespace ne::cpu::CPU_CAPABILITY
