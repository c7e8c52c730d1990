// The elementwise kernel. It takes a tile through the formula one step at a time, each step a
// tight loop over L1-sized buffers, so that every switch stays outside the loops.
#include <ATen/Parallel.h>

#include "cpu/kernels.h"
#include "cpu/term_reader.h"

namespace ne::cpu::CPU_CAPABILITY {
namespace {

template <class Real, class Half>
class Evaluator {
 public:
  Evaluator(const ElementwisePlan& plan, const Tiles& tile)
      : plan_(plan), tile_(tile), reader_(plan.geometry, tile) {}

  void compute_tile() {
    const Block out = tile_.block(0);
    // Only the last step may write to the output, which can be one of the inputs.
    const Target running{result_.tile.data};
    const Target last = in_place<Real, Half>(out).value_or(running);
    const bool scales = plan_.post_scale != 1;
    const bool activates = !plan_.activation.is_identity();

    Values<Real> result;
    for (const TermPlan& term : plan_.terms) {
      const bool ends = &term == &plan_.terms.back() && !scales && !activates;
      result = fold_in(result, term, ends ? last : running);
    }
    if (scales) result = times(plan_.post_scale, result, activates ? running : last);
    result = activate(result, plan_.activation, last);
    if (result.data != last.data || result.index_mask == 0) times(1, result, last);
    if (last.data == running.data) write_block(out, result_.tile.data);
  }

 private:
  using V = Vec<Real>;
  using L = Lanes<V>;

  template <class F, class... Arguments>
  Values<Real> step(Target to, const F& f, Arguments... arguments) const {
    return map<Half>(tile_.size(), to, f, arguments...);
  }

  Values<Real> times(Real factor, Values<Real> x, Target to) const {
    return step(to, [factor = V(factor)](V a) { return a * factor; }, x);
  }

  Values<Real> activate(Values<Real> x, const Activation& activation, Target to) const {
    visit_activation<V>(narrowed<Real>(activation), [&](auto f) { x = step(to, f, x); });
    return x;
  }

  // The fold of `result`, which is null before the first term, with the term.
  Values<Real> fold_in(Values<Real> result, const TermPlan& term, Target to) {
    const Cover cover = reader_.cover_of(term);
    if (cover.is_empty()) return result;
    const bool is_first = result.data == nullptr;
    Room<Real>& room = is_first ? result_ : term_;
    const Target work{room.tile.data};
    V coeff(term.coeff);

    Values<Real> x = reader_.read(term.x, cover, room);
    if (term.is_affine()) {
      const Run<Real> scale = reader_.read_factor(term.scale, cover, first_factor_);
      const Run<Real> bias = reader_.read_factor(term.bias, cover, second_factor_);
      const bool is_final = cover.is_whole && term.weight.is_number() &&
                            term.activation.is_identity();
      if (is_final && !is_first) {
        const auto add = [=](V sum, V a, V s, V b) { return L::fma(L::fma(a, s, b), coeff, sum); };
        return step(to, add, result, x, scale, bias);
      }
      const auto affine = [](V a, V s, V b) { return L::fma(a, s, b); };
      x = step(is_final && term.coeff == 1 ? to : work, affine, x, scale, bias);
    }
    x = activate(x, term.activation, work);
    if (!term.weight.is_number()) {
      x = step(work, std::multiplies<V>(), x,
               reader_.read_factor(term.weight, cover, first_factor_));
    }
    if (is_first || !cover.is_whole) {
      if (term.coeff != 1 || (!cover.is_whole && x.data != work.data))
        x = times(term.coeff, x, work);
      // -0 is the identity of the sum.
      if (!cover.is_whole) reader_.fill_uncovered(room.tile.data, cover, Real(-0.0));
      if (is_first) return x;
      coeff = V(1);
    }
    if (plan_.fold == Fold::kSum) {
      return step(to, [=](V sum, V a) { return L::fma(a, coeff, sum); }, result, x);
    }
    visit_fold<V>(plan_.fold, [&](auto f) { result = step(to, f, result, x); });
    return result;
  }

  const ElementwisePlan& plan_;
  const Tiles& tile_;
  TermReader<Real, Half> reader_;
  Room<Real> result_, term_, first_factor_, second_factor_;
};

template <class Real>
void run_elementwise(const ElementwisePlan& plan) {
  const Tiles tiles(plan.geometry, tuning::kTile, /*several_rows=*/true);
  const int64_t grain = ceil_div(tuning::kGrain, tiles.full_size() * plan.terms.size());
  with_half_type<Real>(plan.geometry, [&](auto half) {
    at::parallel_for(0, tiles.count(), grain, [&](int64_t first, int64_t end) {
      Tiles tile = tiles;
      tile.seek(first);
      Evaluator<Real, decltype(half)> evaluator(plan, tile);
      for (int64_t i = first; i < end; ++i, tile.next()) evaluator.compute_tile();
    });
  });
}

}  // namespace

void run(const ElementwisePlan& plan) {
  plan.in_double ? run_elementwise<double>(plan) : run_elementwise<float>(plan);
}

}  // namespace ne::cpu::CPU_CAPABILITY
