// The extension module _C. The Python wrappers call the dispatcher through it in eager mode, which
// costs a few microseconds less than torch.ops. An op's function returns None if the call needs
// torch.ops after all.
#include <c10/util/strides.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>

#include "autograd/layer_nodes.h"
#include "autograd/norm_node.h"
#include "backends/cpu.h"
#include "backends/cuda.h"
#include "cuda/common/direct.h"
#include "dispatch/layout.h"
#include "expression/eltwise_table.h"
#include "python/derivation.h"
#include "python/snapshot.h"
#include "python/unpack.h"

namespace ne::python {
namespace {

using py::handle;

template <class Handles, class... Args>
py::object call(const Handles& handles, Unpacker& unpack, handle out, const Args&... args) {
  const OptionalTensor out_tensor = unpack.optional_tensor(out);
  if (!unpack.ok) return py::none();
  at::Tensor result;
  {
    const py::gil_scoped_release released;
    if (out_tensor) {
      handles.out.call(args..., *out_tensor);
    } else {
      result = handles.functional.call(args...);
    }
  }
  if (out_tensor) return py::reinterpret_borrow<py::object>(out);
  return py::reinterpret_steal<py::object>(THPVariable_Wrap(std::move(result)));
}

py::object eltwise(handle inputs, handle op, handle coeffs, handle out) {
  static const EltwiseHandles handles("eltwise");
  Unpacker unpack("eltwise");
  const EltwiseInputs flat = unpack.eltwise_inputs(inputs);
  const Coeffs weights = unpack.coeffs(coeffs);
  std::optional<c10::ArrayRef<at::Scalar>> numbers;
  if (!flat.numbers.empty()) numbers = flat.numbers;
  return call(handles, unpack, out, flat.tensors, unpack.text(op), weights.numbers, weights.tensor,
              numbers, flat.positions);
}

py::object shortcut(handle inputs, handle coeffs, handle channels, handle activation, handle dim,
                    handle out) {
  static const ShortcutHandles handles("shortcut");
  Unpacker unpack("shortcut");
  const Terms terms = unpack.terms(inputs);
  const Coeffs weights = unpack.coeffs(coeffs);
  const NamedActivation named = unpack.activation(activation);
  return call(handles, unpack, out, terms.tensors, weights.numbers, weights.tensor,
              unpack.text(channels), named.name, named.parameters, unpack.integer(dim), terms.roles,
              terms.numbers, terms.activations, terms.parameters);
}

py::object fused_sum(handle inputs, handle activation, handle dim, handle out) {
  static const FusedSumHandles handles("fused_sum");
  Unpacker unpack("fused_sum");
  const Terms terms = unpack.terms(inputs);
  const NamedActivation named = unpack.activation(activation);
  return call(handles, unpack, out, terms.tensors, named.name, named.parameters,
              unpack.integer(dim), terms.roles, terms.numbers, terms.activations, terms.parameters);
}

py::object activation_sum(handle x, handle residual, handle activation, handle out) {
  static const ActivationSumHandles handles("activation_sum");
  Unpacker unpack("activation_sum");
  const NamedActivation named = unpack.activation(activation);
  return call(handles, unpack, out, unpack.tensor(x), unpack.tensor(residual), named.name,
              named.parameters);
}

py::object activation_sum_(handle x, handle residual, handle activation) {
  static const auto op = find_op<InPlaceActivationSum>("activation_sum_");
  Unpacker unpack("activation_sum_");
  const at::Tensor target = unpack.tensor(x), addend = unpack.tensor(residual);
  const NamedActivation named = unpack.activation(activation);
  if (!unpack.ok) return py::none();
  {
    const py::gil_scoped_release released;
    op.call(target, addend, named.name, named.parameters);
  }
  return py::reinterpret_borrow<py::object>(x);
}

py::object normalize_bbox(handle x, handle weight, handle p, handle eps, handle start_dim,
                          handle end_dim, handle out) {
  static const LpNormHandles handles("normalize_bbox");
  Unpacker unpack("normalize_bbox");
  const bool is_number = !weight.is_none() && !Unpacker::is_tensor(weight);
  return call(handles, unpack, out, unpack.tensor(x),
              is_number ? OptionalTensor() : unpack.optional_tensor(weight), unpack.number(p),
              unpack.number(eps), unpack.integer(start_dim),
              end_dim.is_none() ? std::nullopt : std::optional(unpack.integer(end_dim)),
              is_number ? unpack.number(weight) : 1.0, /*eps_form=*/std::string_view("inside"));
}

template <class Signature, class... Args>
py::object call_norm(const char* name, const Unpacker& unpack, const Args&... args) {
  static const auto op = find_op<Signature>(name);
  if (!unpack.ok) return py::none();
  auto results = [&] {
    const py::gil_scoped_release released;
    return op.call(args...);
  }();
  const auto wrap = [](at::Tensor& tensor) {
    return py::reinterpret_steal<py::object>(THPVariable_Wrap(std::move(tensor)));
  };
  if constexpr (std::is_same_v<decltype(results), NormAndSum>) {
    return py::make_tuple(wrap(std::get<0>(results)), wrap(std::get<1>(results)));
  } else {
    return wrap(results);
  }
}

// With a Wiring, as a tuple of its members, this gives a list of tensors.
template <class Signature, auto describe, class... Args>
py::object call_channel_norm(const char* name, Unpacker& unpack, handle wires,
                             const Args&... args) {
  if (wires.is_none()) return call_norm<Signature>(name, unpack, args...);
  const auto [addend, widths, into] = wires.cast<std::tuple<handle, py::sequence, py::sequence>>();
  Wiring wiring = {unpack.optional_tensor(addend)};
  for (const handle width : widths) wiring.widths.push_back(unpack.integer(width));
  for (const handle place : into) wiring.into.push_back(unpack.optional_tensor(place));
  if (!unpack.ok) return py::none();
  return py::cast([&] {
    const py::gil_scoped_release released;
    return run_wired(describe(args...), wiring);
  }());
}

py::object batch_norm(handle x, handle mean, handle variance, handle weight, handle bias,
                      handle training, handle momentum, handle eps, handle activation,
                      handle residual, handle sum_activation, handle out_dtype, handle wiring) {
  Unpacker unpack("batch_norm");
  const NamedActivation inner = unpack.activation(activation),
                        outer = unpack.activation(sum_activation);
  return call_channel_norm<BatchNorm, describe_batch_norm>(
      "batch_norm", unpack, wiring, unpack.tensor(x), unpack.optional_tensor(mean),
      unpack.optional_tensor(variance), unpack.optional_tensor(weight),
      unpack.optional_tensor(bias), unpack.flag(training), unpack.number(momentum),
      unpack.number(eps), inner.name, unpack.optional_tensor(residual), outer.name,
      inner.parameters, outer.parameters, unpack.optional_type(out_dtype));
}

py::object group_norm(handle x, handle groups, handle weight, handle bias, handle eps,
                      handle activation, handle residual, handle sum_activation, handle out_dtype,
                      handle wiring) {
  Unpacker unpack("group_norm");
  const NamedActivation inner = unpack.activation(activation),
                        outer = unpack.activation(sum_activation);
  return call_channel_norm<GroupNorm, describe_group_norm>(
      "group_norm", unpack, wiring, unpack.tensor(x), unpack.integer(groups),
      unpack.optional_tensor(weight), unpack.optional_tensor(bias), unpack.number(eps), inner.name,
      unpack.optional_tensor(residual), outer.name, inner.parameters, outer.parameters,
      unpack.optional_type(out_dtype));
}

py::object layer_norm(handle x, handle shape, handle weight, handle bias, handle eps,
                      handle out_dtype) {
  Unpacker unpack("layer_norm");
  return call_norm<LayerNorm>("layer_norm", unpack, unpack.tensor(x), unpack.shape(shape),
                              unpack.optional_tensor(weight), unpack.optional_tensor(bias),
                              unpack.number(eps), unpack.optional_type(out_dtype));
}

py::object rms_norm(handle x, handle shape, handle weight, handle eps, handle out_dtype) {
  Unpacker unpack("rms_norm");
  return call_norm<RmsNorm>("rms_norm", unpack, unpack.tensor(x), unpack.shape(shape),
                            unpack.optional_tensor(weight), unpack.optional_number(eps),
                            unpack.optional_type(out_dtype));
}

py::object add_layer_norm(handle x, handle residual, handle shape, handle weight, handle bias,
                          handle eps, handle out_dtype) {
  Unpacker unpack("add_layer_norm");
  return call_norm<AddLayerNorm>("add_layer_norm", unpack, unpack.tensor(x),
                                 unpack.tensor(residual), unpack.shape(shape),
                                 unpack.optional_tensor(weight), unpack.optional_tensor(bias),
                                 unpack.number(eps), unpack.optional_type(out_dtype));
}

py::object add_rms_norm(handle x, handle residual, handle shape, handle weight, handle eps,
                        handle out_dtype) {
  Unpacker unpack("add_rms_norm");
  return call_norm<AddRmsNorm>("add_rms_norm", unpack, unpack.tensor(x), unpack.tensor(residual),
                               unpack.shape(shape), unpack.optional_tensor(weight),
                               unpack.optional_number(eps), unpack.optional_type(out_dtype));
}

void bind(py::object term_type, py::object encode_activation) {
  const auto name = [](const char* text) { return handle(PyUnicode_InternFromString(text)); };
  bindings = {term_type.release(), encode_activation.release(), name("x"),    name("scale"),
              name("bias"),        name("activation"),          name("coeff")};
}

py::dict activation_defaults() {
  py::dict table;
  for (const ActivationRow& row : activation_table()) {
    py::dict defaults;
    for (const auto& parameter : row.parameters) defaults[parameter.name] = parameter.fallback;
    table[py::cast(row.name)] = defaults;
    if (!row.alias.empty()) table[py::cast(row.alias)] = defaults;
  }
  return table;
}

std::string eltwise_op_name(std::string op) { return std::string(find_eltwise_op(op).name); }

using SizesAndStrides = std::pair<std::vector<int64_t>, std::vector<int64_t>>;

py::tuple to_python(const Layout<int64_t>& layout) {
  const auto write = [](const Dims<int64_t>& dims) {
    return py::tuple(py::cast(std::vector<int64_t>(dims.begin(), dims.end())));
  };
  return py::make_tuple(write(layout.sizes), write(layout.strides));
}

// The sizes and strides that PyTorch gives `a + b`, or None if the two do not broadcast.
py::object broadcast_layout(const SizesAndStrides& a, const SizesAndStrides& b) {
  const auto read = [](const SizesAndStrides& given) {
    return Layout<int64_t>{Dims<int64_t>(given.first), Dims<int64_t>(given.second)};
  };
  const std::optional<Layout<int64_t>> both = binary_layout(read(a), read(b));
  return both ? py::object(to_python(*both)) : py::none();
}

py::tuple standard_layout(const std::vector<int64_t>& sizes, bool is_channels_last) {
  Dims<int64_t> strides(c10::contiguous_strides(sizes));
  if (is_channels_last) {
    strides = Dims<int64_t>(sizes.size() == 4 ? c10::get_channels_last_strides_2d(sizes)
                                              : c10::get_channels_last_strides_3d(sizes));
  }
  return to_python({Dims<int64_t>(sizes), strides});
}

// As PyTorch judges it, which takes a tensor that could be either for contiguous.
bool is_like_channels_last(const SizesAndStrides& layout) {
  return c10::is_channels_last_strides_2d(layout.first, layout.second) ||
         c10::is_channels_last_strides_3d(layout.first, layout.second);
}

uint64_t checksum(const at::Tensor& x) {
  TORCH_CHECK(x.is_cpu() && x.scalar_type() == at::kFloat && x.is_non_overlapping_and_dense(),
              "a checksum needs a dense float32 tensor on the CPU");
  uint64_t result = 0;
  cpu::run(ChecksumPlan{static_cast<const uint32_t*>(x.const_data_ptr()), x.numel(), &result});
  return result;
}

// The ops use Python's METH_FASTCALL convention, since pybind11's would cost a tenth of a call.
template <auto function, size_t... I>
PyObject* call_fast(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == sizeof...(I), "expected ", sizeof...(I), " arguments, but got ", count);
  return function(arguments[I]...).release().ptr();
  END_HANDLE_TH_ERRORS
}

template <auto function, size_t... I>
PyMethodDef method(const char* name, std::index_sequence<I...>) {
  const auto erased = reinterpret_cast<void (*)()>(call_fast<function, I...>);
  return {name, reinterpret_cast<PyCFunction>(erased), METH_FASTCALL};
}

template <auto function>
PyMethodDef method(const char* name) {
  using Traits = c10::guts::infer_function_traits_t<decltype(function)>;
  return method<function>(name, std::make_index_sequence<Traits::number_of_parameters>());
}

}  // namespace

PYBIND11_MODULE(_C, m) {
  static PyMethodDef entries[] = {
      method<eltwise>("eltwise"),
      method<shortcut>("shortcut"),
      method<fused_sum>("fused_sum"),
      method<activation_sum>("activation_sum"),
      method<activation_sum_>("activation_sum_"),
      method<normalize_bbox>("normalize_bbox"),
      method<batch_norm>("batch_norm"),
      method<group_norm>("group_norm"),
      method<layer_norm>("layer_norm"),
      method<rms_norm>("rms_norm"),
      method<add_layer_norm>("add_layer_norm"),
      method<add_rms_norm>("add_rms_norm"),
      {},
  };
  if (PyModule_AddFunctions(m.ptr(), entries) != 0) throw py::error_already_set();
  m.def("bind", bind);
  m.def("activation_defaults", activation_defaults);
  m.def("cpu_instruction_set", cpu::instruction_set);
  m.def("eltwise_op_name", torch::wrap_pybind_function(eltwise_op_name));
  m.def("broadcast_layout", broadcast_layout);
  m.def("dense_layout", standard_layout);
  m.def("is_like_channels_last", is_like_channels_last);
  m.def("prefer_direct_kernels", [](bool wanted) { cuda::prefers_direct_kernels = wanted; });
  m.def("checksum", torch::wrap_pybind_function_no_gil(checksum));
  m.def("record_convolution", torch::wrap_pybind_function_no_gil(record_convolution));
  m.def("record_linear", torch::wrap_pybind_function_no_gil(record_linear));
  m.def("record_fork", torch::wrap_pybind_function_no_gil(record_fork));
  py::class_<cuda::Graph>(m, "CudaGraph", py::module_local())
      .def("replay", torch::wrap_pybind_function_no_gil(cuda::replay));
  py::class_<cuda::Event>(m, "CudaEvent", py::module_local())
      .def("synchronize", torch::wrap_pybind_function_no_gil(cuda::synchronize));
  m.def("record_event", torch::wrap_pybind_function(cuda::record_event));
  m.def("architecture_of", cuda::architecture_of);
  m.def("begin_capture", torch::wrap_pybind_function(cuda::begin_capture));
  m.def("end_capture", torch::wrap_pybind_function_no_gil(cuda::end_capture));
  define_derivation(m);
  define_snapshot(m);
}

}  // namespace ne::python
