// Batch, group, layer and RMS norm in ATen's ops.
#include <ATen/ops/var_mean.h>

#include "expression/activations.h"
#include "norms/norms.h"

namespace ne {
namespace {

struct Moments {
  at::Tensor centered, mean, variance;
};

// Measuring from the first element keeps the digits of a small deviation around a large mean.
Moments moments_over(const at::Tensor& x, at::IntArrayRef dims) {
  at::Tensor origin = x.detach();
  for (const int64_t dim : dims) origin = origin.slice(dim, 0, 1);
  const at::Tensor distances = x.sub(origin);
  const auto [variance, rest] = at::var_mean(distances, dims, /*unbiased=*/false, /*keepdim=*/true);
  return {distances.sub(rest), origin.add(rest), variance};
}

Dims<int64_t> dims_from(int64_t first, int64_t rank) {
  Dims<int64_t> dims(rank - first);
  std::iota(dims.begin(), dims.end(), first);
  return dims;
}

at::Tensor along_channels(const at::Tensor& vector, const at::Tensor& x) {
  Dims<c10::SymInt> shape(x.dim() - 1, c10::SymInt(1));
  shape[0] = vector.sym_size(0);
  return vector.to(x.scalar_type()).reshape_symint(shape);
}

void move_towards(const at::Tensor& running, const at::Tensor& value, double momentum) {
  const at::Tensor old = running.to(at::promoteTypes(running.scalar_type(), value.scalar_type()));
  running.copy_(old.mul(1 - momentum).add(value.detach().flatten().mul(momentum)));
}

at::Tensor standardized(const Norm& call, const at::Tensor& x) {
  using Kind = Norm::Kind;
  const auto divided = [&](const at::Tensor& centered, const at::Tensor& variance) {
    return centered.mul(variance.add(call.eps).rsqrt());
  };
  if (x.sym_numel() == 0) return x.clone();
  if (call.uses_running)
    return divided(x.sub(along_channels(call.running_mean, x)),
                   along_channels(call.running_var, x));
  if (call.is_by_rows()) {
    const Dims<int64_t> dims = dims_from(x.dim() - call.row_dims, x.dim());
    if (call.kind == Kind::kRms)
      return divided(x, x.mul(x).mean(at::IntArrayRef(dims), /*keepdim=*/true));
    const Moments row = moments_over(x, dims);
    return divided(row.centered, row.variance);
  }
  if (call.kind == Kind::kGroup) {
    Dims<c10::SymInt> shape = Layout<c10::SymInt>::of(x).sizes;
    shape[1] = shape[1] / call.groups;
    shape.insert(shape.begin() + 1, c10::SymInt(call.groups));
    const Moments group = moments_over(x.reshape_symint(shape), dims_from(2, x.dim() + 1));
    return divided(group.centered, group.variance).reshape_symint(x.sym_sizes());
  }
  Dims<int64_t> dims = dims_from(1, x.dim());
  dims[0] = 0;
  const Moments batch = moments_over(x, dims);
  if (call.running_mean.defined()) {
    const c10::SymInt count = x.sym_numel() / x.sym_size(1);
    move_towards(call.running_mean, batch.mean, call.momentum);
    move_towards(call.running_var, batch.variance.mul(count).div(count - 1), call.momentum);
  }
  return divided(batch.centered, batch.variance);
}

}  // namespace

Norm::Results Norm::reference() const {
  const auto widened = [&](const at::Tensor& tensor) { return tensor.to(arithmetic()); };
  Results results;
  if (is_by_rows() && residual.defined()) results.sum = widened(x).add(widened(residual)).to(dtype);
  at::Tensor value = widened(results.sum.defined() ? results.sum : x);
  value = standardized(*this, addend.defined() ? value.add(widened(addend)) : value);
  const auto shaped = [&](const at::Tensor& parameter) {
    return is_by_rows() ? widened(parameter) : along_channels(parameter, value);
  };
  if (weight.defined()) value = value.mul(shaped(weight));
  if (bias.defined()) value = value.add(shaped(bias));
  value = activation_reference(value, activation);
  if (!is_by_rows() && residual.defined()) value = value.add(widened(residual));
  value = activation_reference(value, sum_activation).to(out_dtype);
  results.out = is_by_rows() || (x.dim() != 4 && x.dim() != 5) ? value.contiguous() : value;
  return results;
}

}  // namespace ne
