// Turns an Expression into an ElementwisePlan, and runs it.
#include "ops/expression.h"
#include "ops/launch.h"

namespace ne {
namespace {

class Planner {
 public:
  Planner(const Expression& expression, const at::Tensor& out) : e_(expression), out_(out) {
    Geometry& geometry = plan_.geometry;
    geometry.rank = out.dim();
    std::copy_n(out.sizes().begin(), out.dim(), geometry.sizes.begin());
    geometry.operands.reserve(1 + 2 * e_.terms.size() + 2);
    add_operand(out, 0);
    plan_.terms.reserve(e_.terms.size());
    for (size_t t = 0; t < e_.terms.size(); ++t) add_term(t);
    plan_.fold = e_.fold;
    plan_.post_scale = e_.post_scale;
    plan_.activation = e_.activation;
    plan_.in_double = e_.arithmetic() == at::kDouble;
    plan_.simplify();
  }

  const ElementwisePlan& plan() const { return plan_; }

 private:
  int64_t channel_dim() const { return e_.channel_dim(out_.dim()); }

  // The tensor's first dimension lies along the result's first_dim.
  Source add_operand(const at::Tensor& tensor, int64_t first_dim) {
    if (is_host_number(tensor, out_)) return {tensor.item<double>()};
    Operand& operand = plan_.geometry.operands.emplace_back(operand_at(tensor));
    const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
    for (size_t d = 0; d < sizes.size(); ++d) {
      operand.strides[first_dim + d] = sizes[d] == 1 ? 0 : strides[d];
    }
    return last_operand();
  }

  Source last_operand() const { return {0, static_cast<int>(plan_.geometry.operands.size()) - 1}; }

  Source add_value(const Value& value, bool vectors_lie_along_dim) {
    const at::Tensor& tensor = value.tensor;
    if (!tensor.defined()) return {value.number.toDouble()};
    const bool is_vector = vectors_lie_along_dim && tensor.dim() == 1;
    return add_operand(tensor, is_vector ? channel_dim() : out_.dim() - tensor.dim());
  }

  // A comparison sees its inputs rounded to the promoted type: float16 0.1 equals the number 0.1.
  Source add_compared(const Value& value) {
    if (!value.tensor.defined()) {
      const double number = value.number.toDouble();
      if (e_.promoted == at::kHalf) return {c10::Half(number)};
      return {e_.promoted == at::kBFloat16 ? double(c10::BFloat16(number)) : number};
    }
    const bool read_as_promoted =
        e_.promoted == e_.arithmetic() || value.tensor.scalar_type() == e_.promoted;
    if (read_as_promoted) return add_value(value, false);
    return add_value({rounded_.emplace_back(value.tensor.to(e_.promoted)), {}}, false);
  }

  Source add_weight(size_t t) {
    Operand& operand = plan_.geometry.operands.emplace_back(operand_at(e_.coeffs));
    operand.data += t * e_.coeffs.stride(0) * size_of(operand.dtype);
    if (e_.coeffs.dim() == 2) operand.strides[channel_dim()] = e_.coeffs.stride(1);
    return last_operand();
  }

  void add_term(size_t t) {
    const Term& term = e_.terms[t];
    TermPlan planned;
    if (e_.channels != Channels::kBroadcast) {
      const int64_t width = term.x.tensor.size(channel_dim());
      if (width == 0) return;
      if (width < out_.size(channel_dim())) {
        planned.width = width;
        plan_.geometry.channel_dim = channel_dim();
      }
    }
    planned.x = is_comparison(e_.fold) ? add_compared(term.x) : add_value(term.x, false);
    planned.scale = add_value(term.scale, true);
    planned.bias = add_value(term.bias, true);
    planned.activation = term.activation;
    planned.coeff = term.coeff;
    if (e_.coeffs.defined()) planned.weight = add_weight(t);
    plan_.terms.push_back(planned);
  }

  const Expression& e_;
  const at::Tensor& out_;
  ElementwisePlan plan_;
  std::vector<at::Tensor> rounded_;
};

}  // namespace

void Expression::run(const at::Tensor& out) const { launch(Planner(*this, out).plan(), out); }

}  // namespace ne
