// Defines the op normalize_bbox, which divides x by its p-norm over a range of dimensions.
#include <cmath>

#include "dispatch/registration.h"
#include "lp_norm/lp_norm.h"

namespace ne {
namespace {

EpsForm parse_eps_form(std::string_view name) {
  if (name == "inside") return EpsForm::kInside;
  if (name == "floor") return EpsForm::kFloor;
  TORCH_CHECK_VALUE(name == "outside", LpNorm::op, ": unknown eps_form '", name,
                    "'; known are inside, floor, outside");
  return EpsForm::kOutside;
}

LpNorm describe_normalize_bbox(const at::Tensor& x, const OptionalTensor& weight, double p,
                               double eps, int64_t start_dim, std::optional<int64_t> end_dim,
                               double weight_number, std::string_view eps_form) {
  const char* op = LpNorm::op;
  TORCH_CHECK_TYPE(x.defined() && x.is_floating_point(), op,
                   ": x must be a floating-point tensor, but has type ", x.scalar_type());
  TORCH_CHECK_VALUE(p > 0 && std::isfinite(p), op, ": p must be positive and finite, but is ", p);
  TORCH_CHECK_VALUE(eps >= 0, op, ": eps must not be negative, but is ", eps);
  TORCH_CHECK_VALUE(!weight || weight_number == 1, op, ": give weight or weight_number, not both");
  // As in PyTorch, a 0-D tensor takes dimension 0 or -1.
  const int64_t rank = std::max<int64_t>(x.dim(), 1);
  const int64_t first = checked_dim(op, "start_dim", start_dim, rank);
  const int64_t last = end_dim ? checked_dim(op, "end_dim", *end_dim, rank) : first;
  TORCH_CHECK_VALUE(first <= last, op, ": start_dim=", start_dim, " comes after end_dim=", *end_dim,
                    " in shape ", x.sym_sizes());
  return {x,
          weight.value_or(at::Tensor()),
          weight_number,
          p,
          eps,
          first,
          std::min(last, x.dim() - 1),
          x.scalar_type(),
          parse_eps_form(eps_form)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_naryeltwise, m) {
  Family<describe_normalize_bbox>::define(
      m, "normalize_bbox",
      "Tensor x, Tensor? weight=None, float p=2, float eps=1e-10, "
      "int start_dim=1, int? end_dim=None, *, float weight_number=1, str eps_form='inside'");
}

}  // namespace ne
