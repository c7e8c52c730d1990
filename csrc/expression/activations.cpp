#include "expression/activations.h"

#include <ATen/ops/elu.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/hardswish.h>
#include <ATen/ops/hardtanh.h>
#include <ATen/ops/leaky_relu.h>
#include <ATen/ops/mish.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/softplus.h>

#include "dispatch/checks.h"

namespace ne {

const std::vector<ActivationRow>& activation_table() {
  using Kind = ActivationKind;
  using X = const at::Tensor&;
  using P = const double*;
  // clang-format off
  static const std::vector<ActivationRow> table = {
      {"identity", "", Kind::kIdentity, {}, [](X x, P) { return x; }},
      {"relu", "", Kind::kRelu, {}, [](X x, P) { return x.relu(); }},
      {"relu6", "", Kind::kRelu6, {}, [](X x, P) { return at::hardtanh(x, 0, 6); }},
      {"tanh", "", Kind::kTanh, {}, [](X x, P) { return x.tanh(); }},
      {"sigmoid", "", Kind::kSigmoid, {}, [](X x, P) { return x.sigmoid(); }},
      {"silu", "swish", Kind::kSilu, {}, [](X x, P) { return at::silu(x); }},
      {"mish", "", Kind::kMish, {}, [](X x, P) { return at::mish(x); }},
      {"gelu", "", Kind::kGelu, {}, [](X x, P) { return at::gelu(x); }},
      {"gelu_tanh", "", Kind::kGeluTanh, {}, [](X x, P) { return at::gelu(x, "tanh"); }},
      {"hardswish", "", Kind::kHardswish, {}, [](X x, P) { return at::hardswish(x); }},
      {"hardsigmoid", "", Kind::kHardsigmoid, {}, [](X x, P) { return at::hardtanh(x.add(3), 0, 6).div(6); }},
      {"leaky_relu", "", Kind::kLeakyRelu, {{"slope", 0.01}},
       [](X x, P p) { return at::leaky_relu(x, p[0]); }},
      {"clipped_relu", "", Kind::kClippedRelu, {{"floor", 0}, {"ceiling", 6}},
       [](X x, P p) { return at::hardtanh(x, p[0], p[1]); }},
      {"elu", "", Kind::kElu, {{"alpha", 1}}, [](X x, P p) { return at::elu(x, p[0]); }},
      {"softplus", "", Kind::kSoftplus, {{"beta", 1}, {"threshold", 20}},
       [](X x, P p) { return at::softplus(x, p[0], p[1]); }},
      {"power", "", Kind::kPower, {{"exp", 1}, {"scale", 1}, {"shift", 0}},
       [](X x, P p) { return x.mul(p[1]).add(p[2]).pow(p[0]); }},
  };
  // clang-format on
  return table;
}

const ActivationRow& find_activation(const char* op, std::string_view name) {
  return find_by_name(activation_table(), name, op, "activation");
}

Activation parse_activation(const char* op, std::string_view name,
                            c10::ArrayRef<double> parameters) {
  const ActivationRow& row = find_activation(op, name);
  TORCH_CHECK_VALUE(parameters.size() <= row.parameters.size(), op, ": activation '", row.name,
                    "' has ", row.parameters.size(), " parameters, but got ", parameters);
  Activation activation{row.kind};
  double* const p = activation.parameters;
  for (size_t i = 0; i < row.parameters.size(); ++i) {
    p[i] = i < parameters.size() ? parameters[i] : row.parameters[i].fallback;
  }
  TORCH_CHECK_VALUE(row.kind != ActivationKind::kClippedRelu || p[0] <= p[1], op,
                    ": the floor of clipped_relu, ", p[0], ", is above its ceiling, ", p[1]);
  return activation;
}

at::Tensor activation_reference(const at::Tensor& x, const Activation& activation) {
  const auto& table = activation_table();
  const auto has_kind = [&](const ActivationRow& row) { return row.kind == activation.kind; };
  return std::find_if(table.begin(), table.end(), has_kind)->reference(x, activation.parameters);
}

}  // namespace ne
