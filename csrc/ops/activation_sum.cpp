// Defines the op activation_sum, activation(x) + residual, and activation_sum_, which writes that
// into x.
#include "dispatch/registration.h"
#include "expression/activations.h"
#include "expression/expression.h"

namespace ne {
namespace {

using at::Tensor;

Expression describe_as(const char* op, const Tensor& x, const Tensor& residual,
                       std::string_view activation, Numbers parameters) {
  TORCH_CHECK_TYPE(x.defined() && residual.defined(), op, ": x and residual must be tensors");
  Expression e(op);
  e.input_names = {"x", "residual"};
  e.terms.resize(2);
  e.terms[0].x.tensor = x;
  e.terms[0].activation = parse_activation(op, activation, parameters);
  e.terms[1].x.tensor = residual;
  e.promote_to_floating_point();
  return e;
}

Expression describe_activation_sum(const Tensor& x, const Tensor& residual,
                                   std::string_view activation, Numbers parameters) {
  return describe_as("activation_sum", x, residual, activation, parameters);
}

Expression describe_in_place(const Tensor& x, const Tensor& residual, std::string_view activation,
                             Numbers parameters) {
  Expression e = describe_as("activation_sum_", x, residual, activation, parameters);
  TORCH_CHECK_TYPE(x.is_floating_point(), e.op,
                   ": x must be floating-point to hold the result, "
                   "but has type ",
                   x.scalar_type());
  e.dtype = x.scalar_type();
  return e;
}

void real_in_place(const Tensor& x, const Tensor& residual, std::string_view activation,
                   Numbers parameters) {
  Expression e = describe_in_place(x, residual, activation, parameters);
  evaluate_into(e, x, "x");
}

void meta_in_place(const Tensor& x, const Tensor& residual, std::string_view activation,
                   Numbers parameters) {
  Expression e = describe_in_place(x, residual, activation, parameters);
  check_out(e.op, "x", x, infer<c10::SymInt>(e));
}

void formula_in_place(const Tensor& x, const Tensor& residual, std::string_view activation,
                      Numbers parameters) {
  meta_in_place(x, residual, activation, parameters);
  // The activation's derivative needs the values that are about to be overwritten.
  Expression e = describe_in_place(x.clone(), residual, activation, parameters);
  x.copy_(evaluate_reference(e));
}

void autograd_in_place(c10::DispatchKeySet keys, const Tensor& x, const Tensor& residual,
                       std::string_view activation, Numbers parameters) {
  const auto forward = [&] {
    static const auto handle = find_op<InPlaceActivationSum>("activation_sum_");
    const at::AutoDispatchBelowADInplaceOrView below;
    handle.redispatch(keys & c10::after_autograd_keyset, x, residual, activation, parameters);
  };
  if (!has_own_kernels(keys) || any_tensor(has_tangent, x, residual)) {
    return formula_in_place(x, residual, activation, parameters);
  }
  if (!any_tensor(needs_derivative, x, residual)) return forward();
  Expression e = describe_in_place(x, residual, activation, parameters);
  record(e, [&] { return forward(), x; }, /*in_place=*/true);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_naryeltwise, m) {
  Family<describe_activation_sum>::define(
      m, "activation_sum", "Tensor x, Tensor residual, str activation, *, float[] parameters=[]");
  define_op(m, "activation_sum_",
            "(Tensor(a!) x, Tensor residual, str activation, *, float[] parameters=[]) -> ()",
            TORCH_FN(real_in_place), TORCH_FN(meta_in_place), TORCH_FN(autograd_in_place),
            TORCH_FN(formula_in_place));
}

}  // namespace ne
