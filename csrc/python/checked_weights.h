// Remembers which weights have passed the check of a derivation's limits, so that only new or
// written ones make a call wait for the GPU. One graph can serve many models, or many blocks.
#pragma once

#include <pybind11/pybind11.h>

namespace ne::python {

void define_checked_weights(pybind11::module_& module);

}  // namespace ne::python
