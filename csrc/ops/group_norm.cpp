// Defines the op group_norm: sum_activation(activation(group norm of x) + residual).
#include "dispatch/registration.h"

namespace ne {

Norm describe_group_norm(const at::Tensor& x, int64_t num_groups, const OptionalTensor& weight,
                         const OptionalTensor& bias, double eps, std::string_view activation,
                         const OptionalTensor& residual, std::string_view sum_activation,
                         Numbers parameters, Numbers sum_parameters, OptionalType out_dtype) {
  const char* op = "group_norm";
  Norm call = {op, Norm::Kind::kGroup, x, given(residual), given(weight), given(bias)};
  call.eps = eps, call.groups = num_groups;
  call.check_tensors(out_dtype);
  call.check_channels();
  call.set_activations(activation, parameters, sum_activation, sum_parameters);
  TORCH_CHECK(num_groups > 0 && x.sym_size(1) % num_groups == 0, op, ": num_groups is ", num_groups,
              ", but must be positive and divide the channels of x, whose shape is ",
              x.sym_sizes());
  TORCH_CHECK_VALUE(x.sym_numel() != num_groups, op,
                    ": Expected more than 1 value per channel, but x has shape ", x.sym_sizes(),
                    " in ", num_groups, " groups");
  return call;
}

TORCH_LIBRARY_FRAGMENT(torch_naryeltwise, m) {
  Family<describe_group_norm>::define(
      m, "group_norm",
      "Tensor x, int num_groups, Tensor? weight=None, Tensor? bias=None, float eps=1e-05, "
      "str activation='identity', Tensor? residual=None, str sum_activation='identity', *, "
      "float[] parameters=[], float[] sum_parameters=[], ScalarType? out_dtype=None");
}

}  // namespace ne
