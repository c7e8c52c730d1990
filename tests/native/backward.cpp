// The fake kernel walks every thread's stripe, and notes the elements that it would visit.
#include "cuda/backward/args.h"
#include "harness.h"

namespace {

const ElementwiseGradientPlan* current_plan;

template <class F>
void check_stripes(const WalkArgs<F>& walk) {
  const Geometry& geometry = current_plan->geometry;
  SourceArgs<F> grad = walk.grad;
  if (grad.access == Access::kBufferedStream) grad = walk.streams.entries[0].source;
  std::vector<int> visits(geometry.numel());
  for (uint32_t thread = 0; thread < walk.threads; ++thread) {
    const uint32_t line = divide(walk.by_inner, thread), outer = divide(walk.by_stripes, line);
    const uint32_t first = outer * walk.along * walk.inner + thread - line * walk.inner;
    for (uint32_t along = line - outer * walk.stripes; along < walk.along; along += walk.stripes) {
      const uint32_t index = (first + along * walk.inner) * F::kWidth;
      for (int k = 0; k < F::kWidth; ++k) ++visits.at(index + k);
      const uintptr_t address = address_of(walk.grid, grad, index);
      CHECK(address == address_of(geometry, current_plan->grad.operand, index));
      CHECK(grad.access != Access::kStream || address % (F::kWidth * size_of(grad.dtype)) == 0);
    }
  }
  CHECK(std::count(visits.begin(), visits.end(), 1) == geometry.numel());
}

template <class F>
void inspect_gradient(const ElementwiseGradientArgs<F>& args) {
  const WalkArgs<F>& walk = args.walk;
  launched += " " + std::to_string(F::kWidth);
  CHECK(device.blocks * device.threads >= walk.threads);
  CHECK(walk.partials == (walk.lanes == 0 ? walk.threads * F::kWidth : walk.threads / walk.lanes));
  // The sums, the fixed operands and two steps of streams follow one another in a thread's buffer.
  CHECK(walk.fixed.first_cell == walk.accumulators * walk.vector_cells);
  CHECK(walk.streams.first_cell == walk.fixed.first_cell + walk.fixed.count * walk.vector_cells);
  CHECK(walk.cells == walk.streams.first_cell + 2 * walk.step_cells);
  CHECK(device.shared_bytes == device.threads * walk.cells * kCellBytes);
  check_stripes(walk);
}

// Launches the backward pass of a sum of scaled maps, with gradients for the maps and the scales.
std::string kernel_for_gradient(Maps maps, int terms, bool has_gates, bool has_views) {
  ElementwiseGradientPlan plan;
  const auto output = [&](Source source) {
    plan.outputs.push_back({source.operand});
    return static_cast<GradOutputId>(plan.outputs.size()) - 1;
  };
  const auto scale = [&] { return has_gates ? maps.gate() : maps.per_channel(); };
  maps.map();
  plan.grad = maps.map();
  while (terms--) {
    plan.terms.push_back({has_views ? maps.any_map() : maps.map(), scale()});
    plan.term_outputs.push_back({output(maps.map()), output(scale())});
  }
  plan.in_double = maps.dtype == DType::kFloat64;
  (plan.geometry = maps.geometry).simplify();
  current_plan = &plan;
  const int dim = dim_to_walk(plan);
  CHECK(!plan.is_summed(plan.outputs[1]) || plan.sums_along(plan.outputs[1], dim));
  const std::optional<Walk> walk = plan_walk(plan, dim);
  if (!walk) return "none";
  CHECK(launch_gradient(plan, *walk, nullptr, {}) == cudaSuccess);
  return launched;
}

}  // namespace

template <class F>
Kernel<ElementwiseGradientArgs<F>> GradientKernels<F>::elementwise(Fold, bool is_linear) {
  launched = is_linear ? "linear" : "sum";
  return fake_kernel<ElementwiseGradientArgs<F>, inspect_gradient<F>>();
}

template <class F>
Kernel<LpNormGradientArgs<F>> GradientKernels<F>::normalize() {
  return {nullptr};  // it shares the walk with the others
}

TEST(the_stripes_visit_each_element_once) {
  std::map<std::string, int> kernels;
  for (int draw = 0; draw < 3000; ++draw) {
    const Maps maps = draw_maps();
    ++kernels[kernel_for_gradient(maps, pick({1, 2, 4, 12, 32}), one_in(3), one_in(2))];
  }
  CHECK(kernels.size() == 4 && !kernels.count("none"));
}

TEST(a_gradient_beyond_one_launch_is_refused) {
  CHECK(kernel_for_gradient({2, 64, 8, 8, true, DType::kFloat16}, 2, false, false) == "linear 8");
  CHECK(kernel_for_gradient({2, 64, 8, 8, true, DType::kFloat16}, 33, false, false) == "none");
  CHECK(kernel_for_gradient({2048, 256, 56, 56, true, DType::kFloat16}, 1, false, false) == "none");
}
