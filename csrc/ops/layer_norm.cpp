// Defines the ops layer_norm and rms_norm, and their add_ forms, which add a residual first.
#include <cfloat>

#include "dispatch/registration.h"

namespace ne {
namespace {

using Shape = c10::SymIntArrayRef;

Norm describe_rows(Norm call, Shape shape, std::optional<double> eps, OptionalType out_dtype) {
  call.check_tensors(out_dtype);
  call.check_rows(shape);
  call.eps = eps.value_or(call.dtype == at::kDouble ? DBL_EPSILON : FLT_EPSILON);
  return call;
}

Norm describe_layer_norm(const at::Tensor& x, Shape shape, const OptionalTensor& weight,
                         const OptionalTensor& bias, double eps, OptionalType out_dtype) {
  return describe_rows({"layer_norm", Norm::Kind::kLayer, x, {}, given(weight), given(bias)}, shape,
                       eps, out_dtype);
}

Norm describe_rms_norm(const at::Tensor& x, Shape shape, const OptionalTensor& weight,
                       std::optional<double> eps, OptionalType out_dtype) {
  return describe_rows({"rms_norm", Norm::Kind::kRms, x, {}, given(weight)}, shape, eps, out_dtype);
}

Norm describe_add_layer_norm(const at::Tensor& x, const at::Tensor& residual, Shape shape,
                             const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                             OptionalType out_dtype) {
  TORCH_CHECK_TYPE(residual.defined(), "add_layer_norm: residual must be a tensor");
  return describe_rows(
      {"add_layer_norm", Norm::Kind::kLayer, x, residual, given(weight), given(bias)}, shape, eps,
      out_dtype);
}

Norm describe_add_rms_norm(const at::Tensor& x, const at::Tensor& residual, Shape shape,
                           const OptionalTensor& weight, std::optional<double> eps,
                           OptionalType out_dtype) {
  TORCH_CHECK_TYPE(residual.defined(), "add_rms_norm: residual must be a tensor");
  return describe_rows({"add_rms_norm", Norm::Kind::kRms, x, residual, given(weight)}, shape, eps,
                       out_dtype);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_naryeltwise, m) {
  const std::string type = ", *, ScalarType? out_dtype=None";
  const std::string layer =
      "SymInt[] normalized_shape, Tensor? weight=None, Tensor? bias=None, float eps=1e-05" + type;
  const std::string rms = "SymInt[] normalized_shape, Tensor? weight=None, float? eps=None" + type;
  Family<describe_layer_norm>::define(m, "layer_norm", "Tensor x, " + layer);
  Family<describe_rms_norm>::define(m, "rms_norm", "Tensor x, " + rms);
  Family<describe_add_layer_norm, NormAndSum>::define(m, "add_layer_norm",
                                                      "Tensor x, Tensor residual, " + layer);
  Family<describe_add_rms_norm, NormAndSum>::define(m, "add_rms_norm",
                                                    "Tensor x, Tensor residual, " + rms);
}

}  // namespace ne
