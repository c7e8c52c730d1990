// A snapshot records the Python state that a traced graph depends on, and a fused model checks it
// before every call. In Python that would take a fifth of the call's time at batch 1.
// _fusion/eager/tracer/snapshot.py makes the records: tuples, which the holds_* functions below
// test.
#include "python/snapshot.h"

#include <ATen/ThreadLocalState.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <cmath>

#include "python/unpack.h"

namespace ne::python {
namespace {

// Compares by identity, but numbers and strings by value, since callers do reassign equal ones.
bool is_same(PyObject* found, PyObject* expected) {
  if (found == expected) return true;
  if (found == nullptr || Py_TYPE(found) != Py_TYPE(expected)) return false;
  if (PyFloat_CheckExact(found)) {
    const double a = PyFloat_AS_DOUBLE(found), b = PyFloat_AS_DOUBLE(expected);
    return a == b && std::signbit(a) == std::signbit(b);
  }
  return (PyLong_CheckExact(found) || PyUnicode_CheckExact(found)) &&
         PyObject_RichCompareBool(found, expected, Py_EQ) == 1;
}

PyObject* field(PyObject* record, int index) { return PyTuple_GET_ITEM(record, index); }

// The record is (dict, its keys, its values).
bool holds_mapping(PyObject* record) {
  PyObject *const keys = field(record, 1), *const values = field(record, 2), *key, *value;
  if (PyDict_GET_SIZE(field(record, 0)) != PyTuple_GET_SIZE(keys)) return false;
  Py_ssize_t position = 0;
  for (int i = 0; i < PyTuple_GET_SIZE(keys); ++i) {
    PyDict_Next(field(record, 0), &position, &key, &value);
    if (!is_same(key, field(keys, i)) || !is_same(value, field(values, i))) return false;
  }
  return true;
}

// A model has a thousand dicts, so they are compared only when their stamp has changed. That
// happens at any change to one of them, and may happen at other times.
#if PY_VERSION_HEX >= 0x030C0000
uint64_t changes_to_watched_dicts = 0;

int count_change(PyDict_WatchEvent, PyObject*, PyObject*, PyObject*) {
  ++changes_to_watched_dicts;
  return 0;
}

void watch_dict(const py::dict& dict) {
  static const int watcher = PyDict_AddWatcher(count_change);
  if (watcher < 0 || PyDict_Watch(watcher, dict.ptr()) != 0) throw py::error_already_set();
}

uint64_t stamp_of(const py::list&) { return changes_to_watched_dicts; }
#else
void watch_dict(const py::dict&) {}

uint64_t stamp_of(const py::list& mappings) {
  uint64_t sum = 0;
  for (const py::handle record : mappings)
    sum += reinterpret_cast<PyDictObject*>(field(record.ptr(), 0))->ma_version_tag;
  return sum;
}
#endif

// The record is (iterable, its items).
bool holds_sequence(PyObject* record) {
  const py::tuple found(py::reinterpret_borrow<py::object>(field(record, 0)));
  PyObject* const expected = field(record, 1);
  bool holds = PyTuple_GET_SIZE(found.ptr()) == PyTuple_GET_SIZE(expected);
  for (int i = 0; holds && i < PyTuple_GET_SIZE(expected); ++i) {
    holds = is_same(field(found.ptr(), i), field(expected, i));
  }
  return holds;
}

// The record is (dict, key, value), or (dict, key) if the key must be absent.
bool holds_entry(PyObject* record) {
  PyObject* const found = PyDict_GetItem(field(record, 0), field(record, 1));
  return PyTuple_GET_SIZE(record) == 2 ? found == nullptr : is_same(found, field(record, 2));
}

// The record is (object, name, value), or (object, name) if the attribute must be absent.
bool holds_attribute(PyObject* record) {
  const py::object found = py::getattr(field(record, 0), field(record, 1), py::handle());
  return PyTuple_GET_SIZE(record) == 2 ? !found : is_same(found.ptr(), field(record, 2));
}

// What a graph takes as given of a weight. Its values and its address may change.
class TensorState {
 public:
  explicit TensorState(const at::Tensor& tensor)
      : keys_(tensor.key_set()),
        device_(tensor.device()),
        dtype_(tensor.dtype()),
        sizes_(tensor.sizes()),
        strides_(tensor.strides()) {}

  bool describes(const at::Tensor& tensor) const {
    return tensor.key_set() == keys_ && tensor.device() == device_ && tensor.dtype() == dtype_ &&
           tensor.sizes().equals(sizes_) && tensor.strides().equals(strides_);
  }

 private:
  c10::DispatchKeySet keys_;
  c10::Device device_;
  caffe2::TypeMeta dtype_;
  c10::DimVector sizes_, strides_;
};

py::capsule tensor_state(py::handle tensor) {
  return py::capsule(new TensorState(unpack_tensor(tensor.ptr())),
                     [](void* state) { delete static_cast<TensorState*>(state); });
}

// The record is (weak reference, the class of its object).
bool holds_class(PyObject* record) {
  PyObject* const found = reinterpret_cast<PyWeakReference*>(field(record, 0))->wr_object;
  return reinterpret_cast<PyObject*>(Py_TYPE(found)) == field(record, 1);
}

// The record is (tensor, its tensor_state).
bool holds_tensor(PyObject* record) {
  const auto* state = static_cast<TensorState*>(PyCapsule_GetPointer(field(record, 1), nullptr));
  return state->describes(THPVariable_Unpack(field(record, 0)));
}

// These three look at all of a model's weights in each call.

bool any_requires_grad(const py::tuple& tensors) {
  return std::any_of(tensors.begin(), tensors.end(),
                     [](py::handle tensor) { return unpack_tensor(tensor.ptr()).requires_grad(); });
}

// It changes with anything but their values.
uint64_t fingerprint(const py::tuple& tensors) {
  uint64_t hash = 0;
  for (const py::handle item : tensors) {
    const at::Tensor& tensor = unpack_tensor(item.ptr());
    uint64_t own = tensor.key_set().raw_repr();
    const auto mix = [&](uint64_t part) { own = own * 0x9E3779B97F4A7C15 + part; };
    mix(reinterpret_cast<uintptr_t>(tensor.const_data_ptr()));
    mix(static_cast<uint64_t>(tensor.scalar_type()) * 2 + tensor.requires_grad());
    for (const int64_t size : tensor.sizes()) mix(size);
    for (const int64_t stride : tensor.strides()) mix(stride);
    hash = c10::twang_mix64(hash ^ own);
  }
  return hash;
}

// The writes that PyTorch has counted. It counts none for an inference tensor.
int64_t sum_versions(const py::tuple& tensors) {
  int64_t sum = 0;
  for (const py::handle tensor : tensors) {
    const auto& counter = unpack_tensor(tensor.ptr()).unsafeGetTensorImpl()->version_counter();
    sum += counter.enabled() ? counter.current_version() : 0;
  }
  return sum;
}

// A large model's records outgrow the cache, and reaching one's data follows three pointers. So
// this prefetches in stages: a record far ahead, the fields of a nearer one, and the dict table of
// the nearest.
void prefetch_after(PyObject* records, Py_ssize_t current) {
  constexpr int kStep = 8, kLine = 64;
  const auto fetch = [](const void* start, int lines) {
    for (int i = 0; i < lines; ++i) __builtin_prefetch(static_cast<const char*>(start) + i * kLine);
  };
  if (current + 3 * kStep >= PyList_GET_SIZE(records)) return;
  fetch(PyList_GET_ITEM(records, current + 3 * kStep), 1);
  PyObject* const further = PyList_GET_ITEM(records, current + 2 * kStep);
  fetch(field(further, 0), 1);
  fetch(field(further, PyTuple_GET_SIZE(further) - 1), 4);
  PyObject* const owner = field(PyList_GET_ITEM(records, current + kStep), 0);
  if (PyDict_CheckExact(owner) && PyDict_GET_SIZE(owner) > 0) {
    const auto* dict = reinterpret_cast<PyDictObject*>(owner);
    fetch(dict->ma_values ? static_cast<void*>(dict->ma_values) : dict->ma_keys,
          2 + PyDict_GET_SIZE(owner) / 4);
  }
}

// The first record that no longer holds, or None. The records stay in Python's own lists, where the
// garbage collector sees them.
py::object first_change(const py::list& mappings, const py::list& sequences,
                        const py::list& entries, const py::list& attributes,
                        const py::list& classes, const py::list& tensors) {
  const std::pair<const py::list&, bool (*)(PyObject*)> kinds[] = {
      {mappings, holds_mapping},     {sequences, holds_sequence}, {entries, holds_entry},
      {attributes, holds_attribute}, {classes, holds_class},      {tensors, holds_tensor}};
  for (const auto& [records, holds] : kinds) {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(records.ptr()); ++i) {
      prefetch_after(records.ptr(), i);
      PyObject* const record = PyList_GET_ITEM(records.ptr(), i);
      if (!holds(record)) return py::reinterpret_borrow<py::object>(record);
    }
  }
  return py::none();
}

// Calls the function without the caller's tensor modes, and then gives the thread back its modes,
// its autograd and autocast settings and its profiler. A `finally` in Python could be cut short by
// a KeyboardInterrupt, and could not put back a profiler that is written in C.
py::object call_isolated(const py::function& function) {
  const at::ThreadLocalStateGuard restore_settings{at::ThreadLocalState()};
  c10::impl::TorchDispatchModeTLS::set_state({});
  at::impl::PythonTorchFunctionTLS::set_state({});
  const PyThreadState* const thread = PyThreadState_Get();
  const Py_tracefunc profiler = thread->c_profilefunc;
  const auto argument = py::reinterpret_borrow<py::object>(thread->c_profileobj);
  const auto restore_profiler =
      c10::make_scope_exit([&] { PyEval_SetProfile(profiler, argument.ptr()); });
  return function();
}

// Calls the function without events for the thread's profile function, which stays in its place.
// The events of the recorder's own code would take half of a trace's time.
py::object call_unwatched(const py::function& function, const py::args& arguments) {
  PyThreadState* const thread = PyThreadState_Get();
#if PY_VERSION_HEX >= 0x030B0000
  PyThreadState_EnterTracing(thread);
  const auto resume = c10::make_scope_exit([&] { PyThreadState_LeaveTracing(thread); });
#else
  ++thread->tracing;
  const auto resume = c10::make_scope_exit([&] { --thread->tracing; });
#endif
  return function(*arguments);
}

}  // namespace

void define_snapshot(py::module_& module) {
  module.def("tensor_state", tensor_state);
  module.def("watch_dict", watch_dict);
  module.def("stamp_of", stamp_of);
  module.def("first_change", first_change);
  module.def("any_requires_grad", any_requires_grad);
  module.def("fingerprint", fingerprint);
  module.def("sum_versions", sum_versions);
  module.def("call_isolated", call_isolated);
  module.def("call_unwatched", call_unwatched);
}

}  // namespace ne::python
