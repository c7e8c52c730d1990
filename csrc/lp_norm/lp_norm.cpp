#include "lp_norm/lp_norm.h"

#include <ATen/ops/where.h>

#include <cfloat>

#include "backends/operands.h"

namespace ne {
namespace {

// Builds the geometry of x and out over the summed dimensions, or over the others.
Geometry geometry_of(const LpNorm& n, const at::Tensor& out, bool summed) {
  Geometry geometry;
  geometry.operands.reserve(3);
  geometry.operands.assign({operand_at(n.x), operand_at(out)});
  for (int64_t d = 0; d < n.x.dim(); ++d) {
    if ((n.start_dim <= d && d <= n.end_dim) != summed) continue;
    geometry.operands[LpNormPlan::kX].strides[geometry.rank] = n.x.stride(d);
    geometry.operands[LpNormPlan::kOut].strides[geometry.rank] = out.stride(d);
    geometry.sizes[geometry.rank++] = n.x.size(d);
  }
  return geometry;
}

void add_weight(Geometry& summed, const at::Tensor& dense_weight, const Dims<int64_t>& shape) {
  Operand& operand = summed.operands.emplace_back(operand_at(dense_weight));
  int64_t stride = 1;
  for (int d = summed.rank - 1; d >= 0; stride *= shape[d--]) {
    operand.strides[d] = shape[d] == 1 ? 0 : stride;
  }
}

// Computes |x|^p such that its derivative at zero is 0, where pow's would be infinite for p < 1.
at::Tensor magnitude_to_the(double p, const at::Tensor& x) {
  if (p == 2) return x.square();
  if (p == 1) return x.abs();
  const at::Tensor is_zero = x.eq(0);
  return at::where(is_zero, 0, at::where(is_zero, 1, x.abs()).pow(p));
}

at::Tensor divide_by_root(const at::Tensor& x, const at::Tensor& sum, double p, double eps,
                          EpsForm form) {
  if (form == EpsForm::kOutside)
    return divide_by_root(x, magnitude_to_the(1 / p, sum), 1, eps, EpsForm::kInside);
  const auto with_eps = [&](const at::Tensor& total) {
    return form == EpsForm::kFloor ? total.clamp_min(eps) : total.add(eps);
  };
  const bool is_float = x.scalar_type() == at::kFloat;
  if (eps == 0 || std::min(eps, std::pow(eps, 1 / p)) >= (is_float ? FLT_MIN : DBL_MIN)) {
    return x.div(with_eps(sum).pow(1 / p));
  }
  // The root of eps underflows, and zeros must still give zeros, as in the kernels.
  const at::Tensor inverse = with_eps(sum.to(at::kDouble)).pow(-1 / p);
  return x.mul(inverse.clamp_max(is_float ? FLT_MAX : DBL_MAX).to(x.scalar_type()));
}

}  // namespace

template <class Int>
Dims<Int> LpNorm::weight_shape() const {
  const auto summed = at::symint::sizes<Int>(x).slice(start_dim, end_dim + 1 - start_dim);
  const Int count = at::symint::numel<Int>(weight);
  Dims<Int> shape(summed.size(), Int(1));
  if (count == 1) return shape;
  if (!summed.empty() && count == summed[0]) return shape[0] = summed[0], shape;
  Int all = 1;
  for (const Int& size : summed) all *= size;
  TORCH_CHECK(count == all, op, ": weight has shape ", weight.sym_sizes(),
              ", but must have one element, one for each index of start_dim, or one for each "
              "element of the summed shape ",
              summed);
  return {summed.begin(), summed.end()};
}

template Dims<int64_t> LpNorm::weight_shape() const;

template <class Int>
Layout<Int> LpNorm::layout() const {
  if (weight.defined()) weight_shape<Int>();
  return unary_layout(Layout<Int>::of(x));
}

template Layout<int64_t> LpNorm::layout() const;
template Layout<c10::SymInt> LpNorm::layout() const;

void LpNorm::run(const at::Tensor& out) const {
  LpNormPlan plan{geometry_of(*this, out, false),
                  geometry_of(*this, out, true),
                  weight_number,
                  p,
                  eps,
                  eps_form};
  at::Tensor dense_weight;
  if (weight.defined() && is_host_number(weight, out.device())) {
    plan.weight_number = weight.item<double>();
  } else if (weight.defined()) {
    const bool is_readable = weight.scalar_type() == dtype || weight.scalar_type() == arithmetic();
    dense_weight = (is_readable ? weight : weight.to(arithmetic())).contiguous();
    add_weight(plan.summed, dense_weight, weight_shape<int64_t>());
  }
  plan.kept.simplify();
  plan.summed.simplify();
  launch(plan, out);
}

at::Tensor LpNorm::reference(const Result<c10::SymInt>&) const {
  const at::Tensor wide = x.to(arithmetic());
  Dims<int64_t> dims(end_dim + 1 - start_dim);
  std::iota(dims.begin(), dims.end(), start_dim);
  const at::Tensor sum = magnitude_to_the(p, wide).sum(at::IntArrayRef(dims), /*keepdim=*/true);
  const at::Tensor normalized = divide_by_root(wide, sum, p, eps, eps_form);
  if (!weight.defined()) {
    return (weight_number == 1 ? normalized : normalized.mul(weight_number)).to(dtype);
  }
  Dims<c10::SymInt> shape = weight_shape<c10::SymInt>();
  shape.resize(x.dim() - start_dim, 1);
  const at::Tensor factor = weight.to(arithmetic());
  return normalized.mul(weight.dim() == 0 ? factor : factor.reshape_symint(shape)).to(dtype);
}

}  // namespace ne
