// The launches of normalize_bbox's backward pass; plan/gradient_plan.h has the formulas.
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include <cfloat>

#include "autograd/gradient_pass.h"
#include "lp_norm/lp_norm.h"

namespace ne {

ArgFlags LpNorm::needed_for(const ArgFlags& wanted) const { return {true, wanted[0]}; }

std::optional<ArgTensors> LpNorm::run_backward(const BackwardRequest& request) const {
  using Pass = GradientPass<LpNormGradientPlan>;
  const bool wants_x = request.wanted[0], wants_weight = request.wanted[1];
  const at::TensorOptions real = x.options().dtype(arithmetic());
  const Dims<int64_t> shape = weight.defined() ? weight_shape<int64_t>() : Dims<int64_t>();
  const at::Tensor shaped_weight =
      weight.defined() && weight.dim() > 0 ? weight.reshape(shape) : weight;
  const auto add_inputs = [&](Pass& pass) {
    pass.plan.p = p;
    pass.plan.x = pass.operands.add(x);
    pass.plan.weight =
        weight.defined() ? pass.operands.add(shaped_weight, start_dim) : Source{weight_number};
  };

  Dims<int64_t> kept_sizes = request.layout.sizes;
  std::fill(kept_sizes.begin() + start_dim, kept_sizes.begin() + end_dim + 1, 1);
  const Layout<int64_t> kept = dense_layout(kept_sizes, order_of(request.layout.strides));
  const auto for_each_norm = [&] { return at::empty_strided(kept.sizes, kept.strides, real); };
  const at::Tensor total = for_each_norm(), pull = for_each_norm();
  Pass sums(request, arithmetic());
  add_inputs(sums);
  sums.plan.power_sum = sums.add_grad_output(total, 0);
  if (wants_x) sums.plan.dot = sums.add_grad_output(pull, 0);
  if (!sums.run()) return std::nullopt;

  // As in inverse_norm (math/lp_norm.h), double keeps the root accurate, and the clamp keeps zeros
  // from becoming NaN.
  at::Tensor base = total.to(at::kDouble, /*non_blocking=*/false, /*copy=*/true), inverse;
  if (eps_form == EpsForm::kOutside) {
    const at::Tensor root = base.pow(1 / p), divisor = root.add(eps);
    inverse = divisor.reciprocal().to(real);
    base = base.mul_(divisor).div_(root).masked_fill_(root.eq(0), 1);
  } else {
    eps_form == EpsForm::kFloor ? base.clamp_min_(eps) : base.add_(eps);
    inverse = base.pow(-1 / p).to(real);
  }
  if (eps > 0) inverse.clamp_max_(arithmetic() == at::kFloat ? FLT_MAX : DBL_MAX);
  ArgTensors gradients(2);
  Pass last(request, arithmetic());
  add_inputs(last);
  last.plan.inverse = last.operands.add(inverse);
  if (wants_x) {
    if (eps_form == EpsForm::kFloor) pull.masked_fill_(total.lt(eps), 0);
    last.plan.pull = last.operands.add(pull.div_(base));
    gradients[0] = at::empty_strided(request.layout.sizes, request.layout.strides, x.options());
    last.plan.dx = last.add_grad_output(gradients[0], 0);
  }
  if (wants_weight) {
    gradients[1] = at::empty(weight.sizes(), real);
    last.plan.dweight = last.add_grad_output(gradients[1].view(shape), start_dim);
  }
  return last.run() ? std::optional(std::move(gradients)) : std::nullopt;
}

}  // namespace ne
