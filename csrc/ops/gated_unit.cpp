// Defines the op _gated_unit, activation(gate) * x, by which fused models run GEGLU and its like.
#include "dispatch/registration.h"
#include "expression/activations.h"
#include "expression/expression.h"

namespace ne {
namespace {

Expression describe_gated_unit(const at::Tensor& gate, const at::Tensor& x,
                               std::string_view activation, Numbers parameters) {
  Expression e("_gated_unit");
  TORCH_CHECK_TYPE(gate.defined() && x.defined(), e.op, ": gate and x must be tensors");
  e.input_names = {"gate", "x"};
  e.fold = Fold::kProd;
  e.terms.resize(2);
  e.terms[0].x.tensor = gate;
  e.terms[0].activation = parse_activation(e.op, activation, parameters);
  e.terms[1].x.tensor = x;
  e.promote_to_floating_point();
  return e;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_naryeltwise, m) {
  Family<describe_gated_unit>::define(
      m, "_gated_unit", "Tensor gate, Tensor x, str activation, *, float[] parameters=[]");
}

}  // namespace ne
