// Computes an Expression with ATen's ops: the formula that serves wherever the kernels cannot.
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

#include "autograd/needs_derivatives.h"
#include "expression/activations.h"
#include "expression/eltwise_table.h"

namespace ne {
namespace {

class Reference {
 public:
  Reference(const Expression& expression, const Result<c10::SymInt>& result)
      : e_(expression), result_(result), rank_(result.layout.rank()) {}

  at::Tensor evaluate() const {
    std::vector<at::Tensor> terms;
    for (size_t t = 0; t < e_.terms.size(); ++t) terms.push_back(term(t));
    at::Tensor value = fold(terms);
    if (e_.post_scale != 1) value = value.mul(e_.post_scale);
    value = activation_reference(value, e_.activation);
    const bool is_input = value.is_same(e_.terms[0].x.tensor);
    return value.to(e_.dtype, /*non_blocking=*/false, /*copy=*/is_input);
  }

 private:
  at::Tensor input(const Value& x) const {
    const at::ScalarType type = is_comparison(e_.fold) ? e_.promoted : e_.arithmetic();
    if (x.tensor.defined()) return x.tensor.to(type);
    // scalar_tensor refuses a number beyond its type's range, which must become infinite.
    const bool narrows = x.number.isFloatingPoint() && e_.arithmetic() == at::kFloat;
    const at::Scalar number = narrows ? static_cast<float>(x.number.toDouble()) : x.number;
    return at::scalar_tensor(number, result_.options().dtype(e_.arithmetic())).to(type);
  }

  at::Tensor parameter(const at::Tensor& given) const {
    at::Tensor tensor = given.to(e_.arithmetic());
    if (given.dim() != 1) return tensor;
    for (int64_t d = e_.channel_dim(rank_) + 1; d < rank_; ++d) tensor = tensor.unsqueeze(-1);
    return tensor;
  }

  at::Tensor term(size_t t) const {
    const Term& term = e_.terms[t];
    at::Tensor value = input(term.x);
    if (term.scale.tensor.defined()) {
      value = value.mul(parameter(term.scale.tensor));
    } else if (term.scale.number.toDouble() != 1) {
      value = value.mul(term.scale.number);
    }
    if (term.bias.tensor.defined()) {
      value = value.add(parameter(term.bias.tensor));
    } else if (term.bias.number.toDouble() != 0) {
      value = value.add(term.bias.number);
    }
    value = activation_reference(value, term.activation);
    if (term.coeff != 1) value = value.mul(term.coeff);
    const at::Tensor weight = e_.coeffs.defined() ? e_.coeffs.select(0, t) : at::Tensor();
    if (e_.channels != Channels::kBroadcast) return fit_channels(value, weight);
    return weight.defined() ? value.mul(parameter(weight)) : value;
  }

  at::Tensor fit_channels(at::Tensor value, at::Tensor weight) const {
    const int64_t dim = e_.channel_dim(rank_);
    const c10::SymInt& width = result_.layout.sizes[dim];
    if (value.sym_size(dim) > width) value = value.slice_symint(dim, 0, width);
    if (weight.defined()) {
      if (weight.dim() == 1) weight = weight.slice_symint(0, 0, value.sym_size(dim));
      value = value.mul(parameter(weight));
    }
    if (value.sym_size(dim) == width) return value;
    Dims<c10::SymInt> padding(2 * (rank_ - dim), 0);
    padding.back() = width - value.sym_size(dim);
    return at::constant_pad_nd_symint(value, padding, 0);
  }

  at::Tensor fold(const std::vector<at::Tensor>& terms) const {
    at::Tensor value = terms[0];
    for (size_t t = 1; t < terms.size(); ++t) value = aten_op_of(e_.fold)(value, terms[t]);
    const bool selects = e_.fold == Fold::kMax || e_.fold == Fold::kMin;
    const bool has_many_ties = selects && terms.size() > 2;
    return has_many_ties && may_be_differentiated(value) ? share_evenly(value.detach(), terms)
                                                         : value;
  }

  // Returns `extreme` (the max or min) with a gradient that tied terms share evenly; a chain of
  // binary maxima would favour the last. Stacking the terms for amax would be simpler, but Inductor
  // does not fuse the stack away.
  static at::Tensor share_evenly(const at::Tensor& extreme, const std::vector<at::Tensor>& terms) {
    at::Tensor ties = at::zeros_like(extreme), mean = ties;
    for (const at::Tensor& term : terms) ties = ties.add(term.eq(extreme));
    const at::Tensor share = ties.clamp_min(1).reciprocal();
    for (const at::Tensor& term : terms)
      mean = mean.add(at::where(term.eq(extreme).logical_or(extreme.isnan()), term.mul(share), 0));
    return at::where(mean.isinf(), mean, extreme.add(mean.sub(mean.detach())));
  }

  const Expression& e_;
  const Result<c10::SymInt>& result_;
  const int64_t rank_;
};

}  // namespace

at::Tensor Expression::reference(const Result<c10::SymInt>& result) const {
  return in_aten ? eltwise_in_aten(*this, result.device) : Reference(*this, result).evaluate();
}

}  // namespace ne
