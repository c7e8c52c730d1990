// The type and shape rules of an Expression.
#include <ATen/native/TypeProperties.h>

#include "expression/expression.h"

namespace ne {
namespace {

template <class Int>
class LayoutRule {
 public:
  explicit LayoutRule(const Expression& expression) : e_(expression) {
    for (const Term& term : e_.terms) {
      if (term.x.tensor.defined()) rank_ = std::max(rank_, term.x.tensor.dim());
      for (const at::Tensor* parameter : {&term.scale.tensor, &term.bias.tensor}) {
        if (parameter->defined() && parameter->dim() > 1) rank_ = std::max(rank_, parameter->dim());
      }
    }
  }

  // Combines the terms' layouts from the left, as the equivalent chain of PyTorch ops would.
  Layout<Int> apply() const {
    const bool has_widths = e_.channels != Channels::kBroadcast;
    const Int width = has_widths ? checked_width() : Int(0);
    Layout<Int> result;
    for (size_t t = 0; t < e_.terms.size(); ++t) {
      Layout<Int> term = layout_of_term(t);
      if (has_widths) {
        Int& own_width = term.sizes[e_.channel_dim(rank_)];
        if (own_width != 1) own_width = width;
      }
      if (t == 0) {
        result = e_.terms.size() == 1 ? unary_layout(term) : std::move(term);
      } else if (t == 1 || term.sizes != result.sizes || term.strides != result.strides) {
        std::optional<Layout<Int>> both = binary_layout(result, term);
        TORCH_CHECK(both, e_.op, ": ", e_.name_of(t), " has shape ", term.shape(),
                    ", which does not broadcast with ", result.shape());
        result = std::move(*both);
      }
    }
    check_coeffs(width);
    return result;
  }

 private:
  Int checked_width() const {
    const auto first = at::symint::sizes<Int>(e_.terms[0].x.tensor);
    const size_t dim = e_.channel_dim(first.size());
    Int width = first[dim];
    for (size_t t = 1; t < e_.terms.size(); ++t) {
      const auto sizes = at::symint::sizes<Int>(e_.terms[t].x.tensor);
      bool agrees = sizes.size() == first.size();
      for (size_t d = 0; agrees && d < sizes.size(); ++d) agrees = d == dim || sizes[d] == first[d];
      TORCH_CHECK(agrees, e_.op, ": the inputs may differ only in dim ", dim, ", but ",
                  e_.name_of(0), " has shape ", first, " and ", e_.name_of(t), " has shape ",
                  sizes);
      if (e_.channels == Channels::kMax && sizes[dim] > width) width = sizes[dim];
    }
    return width;
  }

  Layout<Int> layout_of_term(size_t t) const {
    const Term& term = e_.terms[t];
    if (!term.x.tensor.defined()) return {};
    Layout<Int> layout = Layout<Int>::of(term.x.tensor);
    apply_parameter(layout, term.scale.tensor, e_.name_of(t).with("scale"));
    apply_parameter(layout, term.bias.tensor, e_.name_of(t).with("bias"));
    return layout;
  }

  void apply_parameter(Layout<Int>& layout, const at::Tensor& tensor,
                       const ArgumentName& name) const {
    if (!tensor.defined()) return;
    Layout<Int> parameter = Layout<Int>::of(tensor);
    const bool is_vector = parameter.rank() == 1;
    if (is_vector) {
      parameter.sizes.resize(rank_ - e_.channel_dim(rank_), Int(1));
      parameter.strides.resize(parameter.sizes.size(), Int(1));
    }
    std::optional<Layout<Int>> both = binary_layout(layout, parameter);
    const bool fits = both && (e_.channels == Channels::kBroadcast || both->sizes == layout.sizes);
    TORCH_CHECK(fits, e_.op, ": ", name, " has shape ", at::symint::sizes<Int>(tensor),
                ", which does not fit ", is_vector ? c10::str("dim ", e_.dim, " of ") : "",
                "that input's shape ", layout.shape());
    layout = std::move(*both);
  }

  void check_coeffs(const Int& width) const {
    if (!e_.coeffs.defined()) return;
    const auto sizes = at::symint::sizes<Int>(e_.coeffs);
    const int64_t count = e_.terms.size();
    const bool has_widths = e_.channels != Channels::kBroadcast;
    const bool has_rank =
        sizes.size() == 1 || (has_widths && sizes.size() == 2 && sizes[1] == width);
    TORCH_CHECK(has_rank && sizes[0] == count, e_.op, ": coeffs must have shape [", count, "]",
                has_widths ? c10::str(" or [", count, ", ", width, "]") : "", ", but has ", sizes);
  }

  const Expression& e_;
  int64_t rank_ = 0;
};

}  // namespace

template <class Int>
Layout<Int> Expression::layout() const {
  return LayoutRule<Int>(*this).apply();
}

template Layout<int64_t> Expression::layout() const;
template Layout<c10::SymInt> Expression::layout() const;

void Expression::promote() {
  at::native::ResultTypeState state;
  for (size_t t = 0; t < terms.size(); ++t) {
    const Value& x = terms[t].x;
    // Promotion would refuse an unsupported type too, but without naming the argument.
    if (x.tensor.defined()) TensorChecker(op).check(x.tensor, name_of(t));
    state = x.tensor.defined() ? at::native::update_result_type_state(x.tensor, state)
                               : at::native::update_result_type_state(x.number, state);
  }
  dtype = promoted = at::native::result_type(state);
}

void Expression::promote_to_floating_point() {
  promote();
  TORCH_CHECK_TYPE(at::isFloatingType(promoted), op,
                   ": at least one input must be floating-point, but together they are ", promoted);
}

}  // namespace ne
