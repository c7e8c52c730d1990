// What `fuse` needs from C++: a quick test that a model is as it was when it was traced, and a
// call that leaves the thread as it found it.
#pragma once

#include <pybind11/pybind11.h>

namespace ne::python {

void define_snapshot(pybind11::module_& module);

}  // namespace ne::python
