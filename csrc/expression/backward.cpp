// What an Expression keeps for its backward pass, and the launch of that pass.
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/zeros.h>

#include "autograd/gradient_pass.h"
#include "expression/term_planner.h"

namespace ne {
namespace {

// The positions of a term's three tensor arguments, in the order of each_tensor_arg. The coeffs
// follow all terms, so back() of a list refers to them.
constexpr size_t kX = 0, kScale = 1, kBias = 2, kArgsPerTerm = 3;

class Backward {
 public:
  Backward(const Expression& expression, const BackwardRequest& request)
      : e_(expression),
        request_(request),
        pass_(request, e_.arithmetic()),
        planner_(e_, pass_.operands),
        gradients_(request.wanted.size()) {}

  std::optional<ArgTensors> run() {
    ElementwiseGradientPlan& plan = pass_.plan;
    plan.fold = e_.fold;
    plan.post_scale = e_.post_scale;
    if (e_.saves_result()) {
      plan.relu_result = pass_.operands.add(request_.result);
    } else {
      plan.activation = e_.activation;
    }
    if (request_.wanted.back())
      gradients_.back() = at::zeros(e_.coeffs.sizes(), options(gradients_.size() - 1));
    const ArgFlags needed = e_.needed_for(request_.wanted);
    for (size_t t = 0; t < e_.terms.size(); ++t) {
      const bool* needs = &needed[t * kArgsPerTerm];
      const size_t operand_count = plan.geometry.operands.size();
      const auto term = planner_.plan(t, needs[kX], needs[kScale], needs[kBias]);
      // A CUDA kernel loads every operand of the plan, so drop those of an unused term.
      if (term && !add_term(t, *term)) plan.geometry.operands.resize(operand_count);
    }
    if (!e_.saves_result()) hoist_activation(plan.terms, plan.post_scale, plan.activation);
    if (!pass_.run()) return std::nullopt;
    for (size_t arg = 0; arg < gradients_.size(); ++arg) {
      // The gradients that are still missing belong to terms with zero channels.
      if (request_.wanted[arg] && !gradients_[arg].defined()) {
        gradients_[arg] = at::zeros(tensor_in(arg).sizes(), options(arg));
      }
    }
    return std::move(gradients_);
  }

 private:
  const at::Tensor& tensor_in(size_t arg) const {
    const Term& term = e_.terms[arg / kArgsPerTerm];
    const size_t part = arg % kArgsPerTerm;
    return (part == kX ? term.x : part == kScale ? term.scale : term.bias).tensor;
  }

  // A float64 argument's gradient is made in the arithmetic's type, and every gradient on grad's
  // device. Autograd then converts it, and moves it for a 0-D CPU tensor.
  at::TensorOptions options(size_t arg) const {
    const at::ScalarType own = request_.dtypes[arg];
    return request_.grad.options().dtype(own == at::kDouble ? e_.arithmetic() : own);
  }

  // Adds the term and its gradient outputs to the plan. Returns false if the kernel does not need
  // the term.
  bool add_term(size_t t, const TermPlan& term) {
    const size_t first = t * kArgsPerTerm;
    TermGradOutputs outputs;
    if (request_.wanted[first] && !reuse_gradient(first, term))
      outputs.x = add_grad_output(first, term);
    if (request_.wanted[first + kScale]) outputs.scale = add_grad_output(first + kScale, term);
    if (request_.wanted[first + kBias]) outputs.bias = add_grad_output(first + kBias, term);
    if (request_.wanted.back()) {
      const at::Tensor row = gradients_.back().select(0, t);
      outputs.weight = pass_.add_grad_output(row, planner_.first_dim_of(row), term.width);
    }
    const bool has_grad_outputs =
        std::max({outputs.x, outputs.scale, outputs.bias, outputs.weight}) != kUnwanted;
    if (!has_grad_outputs && e_.fold == Fold::kSum && pass_.plan.activation.is_identity())
      return false;
    pass_.plan.terms.push_back(term);
    pass_.plan.term_outputs.push_back(outputs);
    return true;
  }

  // Inputs that are added as they are all have the same gradient, of_sum_. It is the incoming
  // gradient if nothing follows the sum, and is otherwise computed once, for sum_arg_. Returns true
  // if `arg` could share it.
  bool reuse_gradient(size_t arg, const TermPlan& term) {
    const at::Tensor& x = tensor_in(arg);
    const bool is_plain = e_.fold == Fold::kSum && !term.is_weighted() && term.scale.is_number() &&
                          term.scale.number == 1 && term.activation.is_identity() &&
                          request_.dtypes[arg] == e_.dtype;
    if (!is_plain || (!term.is_narrow() && x.sizes() != request_.grad.sizes())) return false;
    if (!of_sum_.defined() && e_.activation.is_identity() && e_.post_scale == 1)
      of_sum_ = request_.grad;
    if (!of_sum_.defined()) {
      if (!term.is_narrow()) sum_arg_ = arg;
      return false;
    }
    gradients_[arg] =
        term.is_narrow() ? of_sum_.narrow(planner_.channel_dim(), 0, term.width) : of_sum_;
    return true;
  }

  GradOutputId add_grad_output(size_t arg, const TermPlan& term) {
    const at::Tensor& tensor = tensor_in(arg);
    const int64_t rank = request_.layout.rank();
    const int64_t first_dim =
        arg % kArgsPerTerm == kX ? rank - tensor.dim() : planner_.first_dim_of(tensor);
    at::Tensor& gradient = gradients_[arg] = allocate_like(tensor, first_dim, options(arg));
    if (e_.channels != Channels::kBroadcast) {
      // Channels beyond the result's width had no effect, so their gradient is 0.
      const int64_t dim = planner_.channel_dim() - first_dim;
      const int64_t width = request_.layout.sizes[planner_.channel_dim()];
      if (dim >= 0 && dim < tensor.dim() && tensor.size(dim) > width)
        gradient.slice(dim, width).zero_();
    }
    if (arg == sum_arg_) of_sum_ = gradient;
    return pass_.add_grad_output(gradient, first_dim, term.width);
  }

  // Allocates a gradient in the result's memory order, which is the order that the kernel walks.
  at::Tensor allocate_like(const at::Tensor& tensor, int64_t first_dim,
                           at::TensorOptions options) const {
    const Dims<int> order =
        order_of(at::IntArrayRef(request_.layout.strides).slice(first_dim, tensor.dim()));
    const Layout<int64_t> layout = dense_layout(Layout<int64_t>::of(tensor).sizes, order);
    return at::empty_strided(layout.sizes, layout.strides, options);
  }

  const Expression& e_;
  const BackwardRequest& request_;
  GradientPass<ElementwiseGradientPlan> pass_;
  TermPlanner planner_;
  ArgTensors gradients_;
  at::Tensor of_sum_;
  std::optional<size_t> sum_arg_;
};

// Only inference uses it, so its gradients are left to the formula.
bool is_gated_unit(const Expression& e) {
  return e.fold == Fold::kProd && !e.terms[0].activation.is_identity();
}

}  // namespace

bool Expression::saves_result() const { return activation.kind == ActivationKind::kRelu; }

ArgFlags Expression::needed_for(const ArgFlags& wanted) const {
  const bool needs_sum = (!activation.is_identity() && !saves_result()) || is_gated_unit(*this);
  ArgFlags needed(wanted.size(), needs_sum || fold != Fold::kSum);
  const size_t wanted_count = std::count(wanted.begin(), wanted.end(), true);
  for (size_t t = 0, first = 0; !needs_sum && t < terms.size(); ++t, first += kArgsPerTerm) {
    if (fold == Fold::kProd) needed[first] = wanted_count > size_t{wanted[first]};
    if (fold != Fold::kSum) continue;
    const bool inside = wanted[first + kX] || wanted[first + kScale] || wanted[first + kBias];
    const bool needs_value = wanted.back() || (inside && !terms[t].activation.is_identity());
    needed[first + kX] = needs_value || wanted[first + kScale];
    needed[first + kScale] = needs_value || wanted[first + kX];
    needed[first + kBias] = needs_value;
    needed.back() |= inside;
  }
  return needed;
}

std::optional<ArgTensors> Expression::run_backward(const BackwardRequest& request) const {
  if (!is_nary(fold) || is_gated_unit(*this)) return std::nullopt;
  return Backward(*this, request).run();
}

}  // namespace ne
