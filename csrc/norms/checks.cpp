// The checks and the layouts of batch, group, layer and RMS norm.
#include "expression/activations.h"
#include "norms/norms.h"

namespace ne {

void Norm::check_tensors(std::optional<at::ScalarType> wanted_dtype) {
  TORCH_CHECK_TYPE(x.defined(), op, ": x must be a tensor");
  TensorChecker checker(op);
  using Named = std::pair<const char*, const at::Tensor*>;
  for (const auto& [name, tensor] : {Named{"x", &x},
                                     {"residual", &residual},
                                     {"weight", &weight},
                                     {"bias", &bias},
                                     {"running_mean", &running_mean},
                                     {"running_var", &running_var}}) {
    if (!tensor->defined()) continue;
    checker.check(*tensor, {name});
    TORCH_CHECK_TYPE(tensor == &residual || tensor->is_floating_point(), op, ": ", name,
                     " must be a floating-point tensor, but has type ", tensor->scalar_type());
  }
  device = checker.device(), dtype = x.scalar_type();
  // As in PyTorch, a 0-D tensor counts as a number.
  if (residual.defined() && residual.dim() > 0)
    dtype = at::promoteTypes(dtype, residual.scalar_type());
  out_dtype = wanted_dtype.value_or(dtype);
  const bool is_narrow =
      out_dtype == at::kHalf || out_dtype == at::kBFloat16 || out_dtype == at::kFloat;
  TORCH_CHECK_TYPE(
      dtype == at::kDouble ? out_dtype == dtype : is_narrow, op, ": out_dtype is ", out_dtype,
      ", but must be float64 for float64 inputs, and otherwise float16, bfloat16 or float32");
  if (!residual.defined()) return;
  const c10::SymIntArrayRef sizes = x.sym_sizes(), others = residual.sym_sizes();
  const auto fits = [](const c10::SymInt& other, const c10::SymInt& size) {
    return other == size || other == 1;
  };
  TORCH_CHECK(others.size() <= sizes.size() &&
                  std::equal(others.rbegin(), others.rend(), sizes.rbegin(), fits),
              op, ": residual has shape ", others, ", which does not broadcast to the shape of x, ",
              sizes);
}

void Norm::check_channels() const {
  TORCH_CHECK(x.dim() >= 2, op, ": x must have at least 2 dimensions, but has shape ",
              x.sym_sizes());
  using Named = std::pair<const char*, const at::Tensor*>;
  for (const auto& [name, tensor] : {Named{"weight", &weight},
                                     {"bias", &bias},
                                     {"running_mean", &running_mean},
                                     {"running_var", &running_var}}) {
    TORCH_CHECK(!tensor->defined() || (tensor->dim() == 1 && tensor->sym_size(0) == x.sym_size(1)),
                op, ": ", name, " has shape ", tensor->sym_sizes(),
                ", but must have one element for each channel of x, whose shape is ",
                x.sym_sizes());
  }
}

void Norm::check_rows(c10::SymIntArrayRef shape) {
  row_dims = shape.size();
  TORCH_CHECK(row_dims > 0, op, ": normalized_shape must have at least one dimension");
  TORCH_CHECK(row_dims <= x.dim() && x.sym_sizes().slice(x.dim() - row_dims) == shape, op,
              ": normalized_shape is ", shape, ", but x has shape ", x.sym_sizes(),
              ", which does not end with it");
  for (const auto& [name, tensor] : {std::pair("weight", &weight), {"bias", &bias}}) {
    TORCH_CHECK(!tensor->defined() || tensor->sym_sizes() == shape, op, ": ", name, " has shape ",
                tensor->sym_sizes(), ", but normalized_shape is ", shape);
  }
}

void Norm::set_activations(std::string_view name, c10::ArrayRef<double> parameters,
                           std::string_view sum_name, c10::ArrayRef<double> sum_parameters) {
  activation = parse_activation(op, name, parameters);
  sum_activation = parse_activation(op, sum_name, sum_parameters);
  // Without a residual, a lone sum_activation can be the first one. The backward pass computes that
  // again from x, and so need not save the result.
  if (!residual.defined() && activation.is_identity()) std::swap(activation, sum_activation);
}

template <class Int>
Layout<Int> Norm::out_layout() const {
  const Layout<Int> given = Layout<Int>::of(x);
  Dims<int> order = row_major_order(given.rank());
  const bool channels_innermost =
      !is_by_rows() && x.suggest_memory_format() != at::MemoryFormat::Contiguous;
  if (channels_innermost) std::rotate(order.begin(), order.end() - 2, order.end() - 1);
  return dense_layout(given.sizes, order);
}

template <class Int>
Layout<Int> Norm::sum_layout() const {
  return *binary_layout(Layout<Int>::of(x), Layout<Int>::of(residual));
}

template Layout<int64_t> Norm::out_layout() const;
template Layout<c10::SymInt> Norm::out_layout() const;
template Layout<int64_t> Norm::sum_layout() const;
template Layout<c10::SymInt> Norm::sum_layout() const;

}  // namespace ne
