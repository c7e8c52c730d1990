// The launches of layer and RMS norm; plan/row_norm_plan.h has the formulas.
#include "backends/row_sums.h"
#include "norms/operands.h"

namespace ne {
namespace {

class RowLauncher {
 public:
  explicit RowLauncher(const Norm& call)
      : call_(call),
        tensors_(call),
        sizes_(call.x.sizes()),
        first_dim_(call.x.dim() - call.row_dims) {
    plan.length = c10::multiply_integers(sizes_.slice(first_dim_));
    plan.rows = call.x.numel() / plan.length;
    plan.subtracts_mean = call.kind == Norm::Kind::kLayer;
    plan.in_double = call.dtype == at::kDouble;
    plan.eps = call.eps;
    plan.weight = input(call.weight);
  }

  RowNormPlan plan = {};

  // A tensor is read where it lies if it is a matrix of rows. One whose rows are not runs, such as
  // a permuted NCHW map, is copied, which is faster than reading it element by element.
  RowOperand input(const at::Tensor& given) {
    if (!given.defined()) return {};
    const at::Tensor& tensor = tensors_.readable(given);
    const auto row = merged_stride(tensor, sizes_, 0, first_dim_);
    const auto column = merged_stride(tensor, sizes_, first_dim_, sizes_.size());
    if (row && column && *column <= 1) {
      const Operand operand = operand_at(tensor);
      return {operand.data, operand.dtype, plan.rows == 1 ? 0 : *row, *column};
    }
    const at::IntArrayRef shape =
        row == 0 && tensor.dim() <= call_.row_dims ? sizes_.slice(first_dim_) : sizes_;
    return input(tensors_.keep(tensor.expand(shape).contiguous()));
  }

  at::Tensor new_rows(at::ScalarType dtype) const {
    return tensors_.allocate(call_.out_layout<int64_t>(), dtype);
  }

  // Returns the partial sums of the parameters' gradients, if the plan has any.
  at::Tensor run() const {
    return call_.device.is_cpu() ? cpu::run_rows(plan) : cuda::run(plan, call_.device);
  }

 private:
  const Norm& call_;
  KernelTensors tensors_;
  const at::IntArrayRef sizes_;
  const int64_t first_dim_;
};

}  // namespace

Norm::Results Norm::run_by_rows() const {
  RowLauncher launcher(*this);
  RowNormPlan& plan = launcher.plan;
  Results results = {launcher.new_rows(out_dtype)};
  plan.x = launcher.input(x), plan.bias = launcher.input(bias),
  plan.out = launcher.input(results.out);
  if (!residual.defined()) return launcher.run(), results;

  results.sum = launcher.new_rows(dtype);
  plan.residual = launcher.input(residual), plan.sum = launcher.input(results.sum);
  launcher.run();
  // The sum gets the layout that PyTorch would give it.
  const Layout<int64_t> layout = sum_layout<int64_t>();
  if (results.sum.strides() != at::IntArrayRef(layout.strides))
    results.sum = allocate_for_kernel({layout, dtype, device}).copy_(results.sum);
  return results;
}

ArgTensors Norm::backward_by_rows(const Backward& request) const {
  RowLauncher launcher(*this);
  RowNormPlan& plan = launcher.plan;
  plan.x = launcher.input(x), plan.grad = launcher.input(request.grad),
  plan.sum_grad = launcher.input(request.sum_grad);
  plan.parameter_grads = request.wanted[kBias] ? 2 : request.wanted[kWeight];
  ArgTensors gradients(kInputCount);
  if (request.wanted[kX]) plan.dx = launcher.input(gradients[kX] = launcher.new_rows(dtype));
  const at::Tensor partials = launcher.run();
  if (plan.parameter_grads == 0) return gradients;
  const at::Tensor sums = sum_of_rows(partials.flatten(1)).view({plan.parameter_grads, -1});
  for (const int i : {kWeight, kBias}) {
    if (request.wanted[i])
      gradients[i] = sums[i - kWeight].view(x.sizes().slice(x.dim() - row_dims));
  }
  return gradients;
}

}  // namespace ne
