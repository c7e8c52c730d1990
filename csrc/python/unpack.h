// Reads the wrappers' arguments for the eager path. Whatever is not plainly valid, such as a
// tensor subclass or a wrong type, clears `ok`, and the wrapper then goes through torch.ops.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/TracerMode.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Size.h>
#include <torch/csrc/autograd/python_variable.h>

#include "dispatch/signatures.h"
#include "expression/activations.h"

namespace ne::python {

namespace py = pybind11;

using NumberList = c10::SmallVector<double, 12>;
using TensorVector = c10::SmallVector<at::Tensor, 8>;

// What the module needs from the package's Python side; never freed.
struct Bindings {
  py::handle term_type, encode_activation;
  py::handle x, scale, bias, activation, coeff;  // Term's field names
};

inline Bindings bindings;

struct NamedActivation {
  std::string name = "identity";
  NumberList parameters;
};

struct Coeffs {
  NumberList numbers;
  OptionalTensor tensor;
};

struct EltwiseInputs {
  TensorVector tensors;
  c10::SmallVector<at::Scalar, 2> numbers;
  c10::SmallVector<int64_t, 2> positions;
};

// Owns the lists that a FlatTerms (expression/terms.h) refers to.
struct Terms {
  TensorVector tensors;
  std::string roles, activations;
  NumberList numbers, parameters;
};

class Unpacker {
 public:
  explicit Unpacker(const char* op) : op_(op) {}

  bool ok = !at::impl::torch_function_mode_enabled() && !at::tracer::impl::is_dispatch_enabled();

  at::Tensor tensor(py::handle object) {
    return expect(is_tensor(object)) ? THPVariable_Unpack(object.ptr()) : at::Tensor();
  }

  OptionalTensor optional_tensor(py::handle object) {
    return object.is_none() ? OptionalTensor() : tensor(object);
  }

  int64_t integer(py::handle object) {
    if (!expect(PyLong_CheckExact(object.ptr()))) return 0;
    int overflow = 0;
    const int64_t value = PyLong_AsLongLongAndOverflow(object.ptr(), &overflow);
    expect(overflow == 0);
    return value;
  }

  double number(py::handle object) {
    return PyFloat_Check(object.ptr()) ? PyFloat_AS_DOUBLE(object.ptr()) : integer(object);
  }

  std::optional<double> optional_number(py::handle object) {
    return object.is_none() ? std::nullopt : std::optional(number(object));
  }

  OptionalType optional_type(py::handle object) {
    if (object.is_none() || !expect(THPDtype_Check(object.ptr()))) return std::nullopt;
    return reinterpret_cast<THPDtype*>(object.ptr())->scalar_type;
  }

  bool flag(py::handle object) {
    return expect(PyBool_Check(object.ptr())) && object.ptr() == Py_True;
  }

  // A shape is a sequence of sizes, or one size.
  c10::SmallVector<c10::SymInt, 4> shape(py::handle object) {
    if (PyLong_CheckExact(object.ptr())) return {integer(object)};
    c10::SmallVector<c10::SymInt, 4> sizes;
    for (PyObject* item : items(object)) sizes.emplace_back(integer(item));
    return sizes;
  }

  std::string_view text(py::handle object) {
    return expect(PyUnicode_CheckExact(object.ptr())) ? object.cast<std::string_view>() : "";
  }

  NamedActivation activation(py::handle object) {
    if (object.is_none() || !ok) return {};
    if (PyUnicode_CheckExact(object.ptr())) return {std::string(text(object)), {}};
    const py::tuple encoded = bindings.encode_activation(op_, object);
    return {std::string(text(encoded[0].ptr())), numbers(encoded[1].ptr())};
  }

  Coeffs coeffs(py::handle object) {
    if (object.is_none() || is_tensor(object)) return {{}, optional_tensor(object)};
    Coeffs coeffs{numbers(object), {}};
    expect(!coeffs.numbers.empty());
    return coeffs;
  }

  EltwiseInputs eltwise_inputs(py::handle object) {
    EltwiseInputs inputs;
    for (PyObject* item : items(object)) {
      if (is_tensor(item)) {
        inputs.tensors.push_back(tensor(item));
        continue;
      }
      inputs.positions.push_back(inputs.tensors.size() + inputs.numbers.size());
      inputs.numbers.push_back(PyFloat_Check(item) ? at::Scalar(number(item)) : integer(item));
    }
    return inputs;
  }

  Terms terms(py::handle object) {
    Terms terms;
    // Reading an activation can run Python code that changes the list, so hold on to its items.
    const c10::ArrayRef<PyObject*> borrowed = items(object);
    c10::SmallVector<py::object, 8> owned;
    for (PyObject* item : borrowed) owned.push_back(py::reinterpret_borrow<py::object>(item));
    for (const py::object& item : owned) add_term(terms, item);
    return terms;
  }

  static bool is_tensor(py::handle object) { return THPVariable_CheckExact(object.ptr()); }

 private:
  bool expect(bool condition) { return ok = ok && condition; }

  c10::ArrayRef<PyObject*> items(py::handle object) {
    PyObject* const sequence = object.ptr();
    if (!expect(PyList_CheckExact(sequence) || PyTuple_CheckExact(sequence) ||
                THPSize_Check(sequence)))
      return {};
    return {PySequence_Fast_ITEMS(sequence), size_t(PySequence_Fast_GET_SIZE(sequence))};
  }

  NumberList numbers(py::handle object) {
    NumberList numbers;
    for (PyObject* item : items(object)) numbers.push_back(number(item));
    return numbers;
  }

  void add_factor(Terms& terms, py::handle factor, char role, double neutral) {
    if (is_tensor(factor)) {
      terms.tensors.push_back(tensor(factor));
      terms.roles += role;
    }
    terms.numbers.push_back(factor.is_none() || is_tensor(factor) ? neutral : number(factor));
  }

  void add_term(Terms& terms, py::handle item) {
    const bool is_term = py::type::handle_of(item).is(bindings.term_type);
    if (!terms.roles.empty()) terms.activations += ',';
    terms.roles += 'x';
    if (!is_term) {
      terms.tensors.push_back(tensor(item));
      terms.numbers.append({1, 0, 1});
      terms.activations += "identity";
      return;
    }
    terms.tensors.push_back(tensor(py::getattr(item, bindings.x)));
    add_factor(terms, py::getattr(item, bindings.scale), 's', 1);
    add_factor(terms, py::getattr(item, bindings.bias), 'b', 0);
    terms.numbers.push_back(number(py::getattr(item, bindings.coeff)));
    const NamedActivation named = activation(py::getattr(item, bindings.activation));
    const ActivationRow& row = find_activation(op_, named.name);
    terms.activations += row.name;
    for (size_t i = 0; i < row.parameters.size(); ++i) {
      terms.parameters.push_back(i < named.parameters.size() ? named.parameters[i]
                                                             : row.parameters[i].fallback);
    }
  }

  const char* op_;
};

inline const at::Tensor& unpack_tensor(PyObject* object) {
  TORCH_CHECK_TYPE(THPVariable_Check(object), "expected a tensor");
  return THPVariable_Unpack(object);
}

}  // namespace ne::python
