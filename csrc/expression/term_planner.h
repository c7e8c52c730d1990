// Turns an Expression's terms into TermPlans, and adds their tensors to the plan's operands.
#pragma once

#include "backends/operands.h"
#include "expression/expression.h"

namespace ne {

class TermPlanner {
 public:
  TermPlanner(const Expression& expression, OperandList& operands)
      : e_(expression), operands_(operands), geometry_(operands.geometry()) {}

  int64_t channel_dim() const { return e_.channel_dim(geometry_.rank); }

  // The result's dimension that matches dimension 0 of a scale, bias or weight.
  int64_t first_dim_of(const at::Tensor& parameter) const {
    return parameter.dim() == 1 ? channel_dim() : geometry_.rank - parameter.dim();
  }

  // Plans term t, or returns nothing if it has zero channels. A part that is not needed keeps
  // TermPlan's default number, so the kernel does not read its tensor.
  std::optional<TermPlan> plan(size_t t, bool needs_x = true, bool needs_scale = true,
                               bool needs_bias = true) {
    const Term& term = e_.terms[t];
    TermPlan planned;
    if (e_.channels != Channels::kBroadcast) {
      const int64_t width = term.x.tensor.size(channel_dim());
      if (width == 0) return std::nullopt;
      if (width < geometry_.sizes[channel_dim()]) {
        planned.width = width;
        geometry_.channel_dim = channel_dim();
      }
    }
    if (needs_x) planned.x = is_comparison(e_.fold) ? add_compared(term.x) : add_input(term.x);
    if (needs_scale) planned.scale = add_parameter(term.scale);
    if (needs_bias) planned.bias = add_parameter(term.bias);
    planned.activation = term.activation;
    planned.coeff = term.coeff;
    if (e_.coeffs.defined()) planned.weight = add_weight(t);
    return planned;
  }

 private:
  Source add_input(const Value& value) {
    return value.tensor.defined() ? operands_.add(value.tensor) : Source{value.number.toDouble()};
  }

  Source add_parameter(const Value& value) {
    if (!value.tensor.defined()) return {value.number.toDouble()};
    return operands_.add(value.tensor, first_dim_of(value.tensor));
  }

  // A comparison sees its inputs rounded to the promoted type: float16 0.1 equals the number 0.1.
  Source add_compared(const Value& value) {
    if (e_.promoted == e_.arithmetic()) return add_input(value);
    if (value.tensor.defined())
      return operands_.add(rounded_.emplace_back(value.tensor.to(e_.promoted)));
    const float number = value.number.toDouble();
    return {e_.promoted == at::kHalf ? double(c10::Half(number)) : double(c10::BFloat16(number))};
  }

  // Adds row t of the coeffs by offsetting the address, which is cheaper than making a view.
  Source add_weight(size_t t) {
    Operand& operand = geometry_.operands.emplace_back(operand_at(e_.coeffs));
    operand.data += t * e_.coeffs.stride(0) * size_of(operand.dtype);
    if (e_.coeffs.dim() == 2) operand.strides[channel_dim()] = e_.coeffs.stride(1);
    return {0, static_cast<int>(geometry_.operands.size()) - 1};
  }

  const Expression& e_;
  OperandList& operands_;
  Geometry& geometry_;
  std::vector<at::Tensor> rounded_;
};

}  // namespace ne
