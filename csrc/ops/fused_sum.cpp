// Defines the op fused_sum: the activation of a sum whose terms may each have a scale, a bias and
// an activation.
#include "dispatch/registration.h"
#include "expression/activations.h"
#include "expression/terms.h"

namespace ne {
namespace {

Expression describe_fused_sum(at::TensorList inputs, std::string_view activation,
                              Numbers parameters, int64_t dim, std::string_view roles,
                              Numbers term_numbers, std::string_view term_activations,
                              Numbers term_parameters) {
  Expression e("fused_sum");
  read_terms(e, {inputs, roles, term_numbers, term_activations, term_parameters});
  e.activation = parse_activation(e.op, activation, parameters);
  e.dim = dim;
  e.promote_to_floating_point();
  return e;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_naryeltwise, m) {
  Family<describe_fused_sum>::define(
      m, "fused_sum",
      c10::str("Tensor[] inputs, str activation='identity', float[] parameters=[], int dim=1, *, ",
               kFlatTermsSchema));
}

}  // namespace ne
