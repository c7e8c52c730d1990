// One launch of a backward kernel, with the tensors that it fills.
#pragma once

#include <ATen/ops/sum.h>

#include "autograd/backward_request.h"
#include "backends/huge_pages.h"
#include "backends/row_sums.h"

namespace ne {

template <class Plan>
class GradientPass {
 public:
  GradientPass(const BackwardRequest& request, at::ScalarType arithmetic)
      : operands(plan.geometry, request.layout.sizes, request.layout.strides, {},
                 request.grad.device()),
        grad_(request.grad) {
    plan.in_double = arithmetic == at::kDouble;
    plan.grad = operands.add(grad_);
  }

  Plan plan;
  OperandList operands;

  // Makes `tensor` receive a gradient. Its dimension 0 matches the result's first_dim.
  GradOutputId add_grad_output(const at::Tensor& tensor, int64_t first_dim,
                               int64_t width = TermPlan::kFullWidth) {
    const int operand = operands.add(tensor, first_dim).operand;
    // A term with one channel is narrow, not broadcast. A stride of 0 would ask for a sum along the
    // channels.
    if (width == 1) plan.geometry.operands[operand].strides[plan.geometry.channel_dim] = 1;
    prefer_huge_pages(tensor);
    plan.outputs.push_back({operand, width});
    tensors_.push_back(tensor);
    return static_cast<GradOutputId>(tensors_.size()) - 1;
  }

  // Fills the gradient outputs. Returns false if the device has no kernel for a plan of this size.
  bool run() {
    if (plan.outputs.empty()) return true;
    plan.geometry.simplify();
    const std::optional<PartialSums> partials =
        grad_.is_cpu() ? cpu::run_backward(plan) : cuda::run(plan, grad_);
    for (size_t i = 0; partials && i < plan.outputs.size(); ++i) {
      if ((*partials)[i].defined()) finish_sum(plan.outputs[i], (*partials)[i], tensors_[i]);
    }
    return partials.has_value();
  }

 private:
  // Adds up a kernel's partial sums into the gradient `tensor`.
  void finish_sum(const GradOutput& output, at::Tensor partials, const at::Tensor& tensor) const {
    const Geometry& geometry = plan.geometry;
    at::DimVector summed = {0}, sizes, strides;
    for (int d = geometry.rank - 1; d >= 0; --d) {
      const int64_t place = geometry.rank - d;
      if (plan.sums_along(output, d)) {
        summed.push_back(place);
        continue;
      }
      if (d == geometry.channel_dim && output.width < geometry.sizes[d]) {
        partials = partials.narrow(place, 0, output.width);
      }
      sizes.push_back(partials.size(place));
      strides.push_back(plan.operand_of(output).strides[d]);
    }
    at::Tensor target = tensor.as_strided(sizes, strides);
    if (std::optional<at::Tensor> matrix = as_rows(partials, summed);
        matrix && target.is_contiguous()) {
      sum_of_rows(*matrix, target.view(-1));
    } else if (target.scalar_type() == partials.scalar_type()) {
      at::sum_out(target, partials, summed);
    } else {
      target.copy_(partials.sum(summed));
    }
  }

  // The partial sums as a matrix whose rows are to be added up, if they are one.
  static std::optional<at::Tensor> as_rows(const at::Tensor& partials, at::IntArrayRef summed) {
    int64_t rows = 1;
    for (const int64_t d : summed) {
      if (partials.size(d) > 1 && c10::multiply_integers(partials.sizes().slice(0, d)) != rows)
        return std::nullopt;
      rows *= partials.size(d);
    }
    return partials.is_contiguous() ? std::optional(partials.view({rows, -1})) : std::nullopt;
  }

  const at::Tensor& grad_;
  std::vector<at::Tensor> tensors_;
};

}  // namespace ne
