// Defines the op batch_norm: sum_activation(activation(batch norm of x) + residual).
#include "dispatch/registration.h"

namespace ne {

Norm describe_batch_norm(const at::Tensor& x, const OptionalTensor& running_mean,
                         const OptionalTensor& running_var, const OptionalTensor& weight,
                         const OptionalTensor& bias, bool training, double momentum, double eps,
                         std::string_view activation, const OptionalTensor& residual,
                         std::string_view sum_activation, Numbers parameters,
                         Numbers sum_parameters, OptionalType out_dtype) {
  const char* op = "batch_norm";
  Norm call = {op,
               Norm::Kind::kBatch,
               x,
               given(residual),
               given(weight),
               given(bias),
               given(running_mean),
               given(running_var),
               eps,
               momentum,
               !training};
  call.check_tensors(out_dtype);
  call.check_channels();
  call.set_activations(activation, parameters, sum_activation, sum_parameters);
  const bool has_running = call.running_mean.defined();
  TORCH_CHECK_VALUE(has_running == call.running_var.defined(), op,
                    ": give both running_mean and running_var, or neither");
  TORCH_CHECK(training || has_running, op,
              ": running_mean and running_var must be given unless training is true");
  TORCH_CHECK(!needs_derivative(call.running_mean) && !needs_derivative(call.running_var), op,
              ": it is not differentiable with respect to running_mean and running_var, but one "
              "requires grad");
  TORCH_CHECK_VALUE(eps > 0 || (eps == 0 && !training), op,
                    ": eps must be positive, or 0 outside training, but is ", eps);
  if (!training) return call;
  TORCH_CHECK_VALUE(x.sym_numel() == 0 || x.sym_numel() != x.sym_size(1), op,
                    ": Expected more than 1 value per channel when training, but x has shape ",
                    x.sym_sizes());
  for (const at::Tensor* running : {&call.running_mean, &call.running_var}) {
    TORCH_CHECK(!has_running || running->sym_stride(0) != 0 || running->sym_size(0) <= 1, op,
                ": running_mean and running_var cannot be updated, since one is expanded");
  }
  return call;
}

TORCH_LIBRARY_FRAGMENT(torch_naryeltwise, m) {
  Family<describe_batch_norm>::define(
      m, "batch_norm",
      "Tensor x, Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor? weight=None, "
      "Tensor? bias=None, bool training=False, float momentum=0.1, float eps=1e-05, "
      "str activation='identity', Tensor? residual=None, str sum_activation='identity', *, "
      "float[] parameters=[], float[] sum_parameters=[], ScalarType? out_dtype=None");
}

}  // namespace ne
