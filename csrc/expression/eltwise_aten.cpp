// The calls of eltwise that go to ATen's own kernels.
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>

#include "expression/eltwise_table.h"

namespace ne {
namespace {

// Makes a value a tensor on the device. A number is filled in there, since a copy would wait for
// the stream. It starts in its own type and is then converted, so that it wraps around or overflows
// as a Python number does in PyTorch.
at::Tensor as_tensor(const Value& value, at::ScalarType type, at::Device device) {
  if (value.tensor.defined() && value.tensor.device() == device) return value.tensor.to(type);
  if (value.tensor.defined() && value.tensor.requires_grad()) return value.tensor.to(device, type);
  const at::Scalar number = value.tensor.defined() ? value.tensor.item() : value.number;
  const at::ScalarType own_type =
      number.isFloatingPoint() && type != at::kDouble ? at::kFloat : number.type();
  return at::scalar_tensor(number, at::TensorOptions(own_type).device(device)).to(type);
}

}  // namespace

at::Tensor eltwise_in_aten(const Expression& e, at::Device device) {
  const EltwiseRow& row = *e.in_aten;
  const auto input = [&](size_t t, at::ScalarType type) {
    return as_tensor(e.terms[t].x, type, device);
  };
  if (row.group == EltwiseRow::Group::kWhere) {
    const auto choice = [&](size_t t) {
      const Value& x = e.terms[t].x;
      if (x.tensor.defined() || at::isFloatingType(e.promoted)) return input(t, e.promoted);
      // Like torch.where, this refuses an integer that the type cannot hold.
      return at::scalar_tensor(x.number, at::TensorOptions(e.promoted).device(device));
    };
    return at::where(input(0, at::kBool), choice(1), choice(2));
  }
  if (row.fold == Fold::kPow && !e.terms[1].x.tensor.defined()) {
    return input(0, e.promoted).pow(e.terms[1].x.number);  // refuses a negative exponent
  }
  at::Tensor value;
  for (size_t t = 0; t < e.terms.size(); ++t) {
    at::Tensor term = input(t, e.promoted);
    if (e.terms[t].coeff != 1) term = term.mul(static_cast<int64_t>(e.terms[t].coeff));
    if (e.coeffs.defined()) term = term.mul(e.coeffs.select(0, t).to(e.promoted));
    value = t == 0 ? term : row.aten_op(value, term);
  }
  return value.is_same(e.terms[0].x.tensor) ? value.clone() : value;
}

}  // namespace ne
