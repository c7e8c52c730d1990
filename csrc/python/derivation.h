// The part of _C that derives scales, biases and folded weights from a model's own tensors.
#pragma once

#include <pybind11/pybind11.h>

namespace ne::python {

void define_derivation(pybind11::module_& module);

}  // namespace ne::python
