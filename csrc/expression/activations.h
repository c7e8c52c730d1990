// The activations' names, parameters and formulas in ATen ops.
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>
#include <vector>

#include "math/activation.h"

namespace ne {

struct ActivationRow {
  struct Parameter {
    const char* name;
    double fallback;
  };

  std::string_view name, alias;
  ActivationKind kind;
  std::vector<Parameter> parameters;
  at::Tensor (*reference)(const at::Tensor& x, const double* parameters);
};

const std::vector<ActivationRow>& activation_table();
const ActivationRow& find_activation(const char* op, std::string_view name);

// Parameters that are left out take their defaults.
Activation parse_activation(const char* op, std::string_view name,
                            c10::ArrayRef<double> parameters);

at::Tensor activation_reference(const at::Tensor& x, const Activation& activation);

}  // namespace ne
