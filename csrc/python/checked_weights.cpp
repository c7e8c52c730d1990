#include "python/checked_weights.h"

#include <c10/util/hash.h>

#include <algorithm>
#include <unordered_map>

#include "python/unpack.h"

namespace ne::python {
namespace {

class CheckedWeights {
 public:
  bool contains(const py::tuple& weights) const {
    const auto [identity, writes] = stamp_of(weights);
    const auto found = entries_.find(identity);
    return found != entries_.end() && found->second.writes == writes;
  }

  void add(const py::tuple& weights) {
    const auto [identity, writes] = stamp_of(weights);
    const auto [entry, is_new] = entries_.try_emplace(identity);
    entry->second.writes = writes;
    if (!is_new) return;
    for (const py::handle weight : weights) {
      if (const c10::Storage& storage = storage_of(unpack_tensor(weight.ptr())))
        entry->second.storages.push_back(storage.getWeakStorageImpl());
    }
    forget_freed();
  }

  void clear() { entries_.clear(); }

 private:
  struct Entry {
    int64_t writes;
    // These hold no data. They keep a later model's storages from getting the same addresses.
    std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> storages;
  };

  // Unlike `storage()`, this takes a tensor that has none.
  static const c10::Storage& storage_of(const at::Tensor& tensor) {
    return tensor.unsafeGetTensorImpl()->unsafe_storage();
  }

  // A hash of which tensors they are, and the number of writes that PyTorch has counted.
  static std::pair<uint64_t, int64_t> stamp_of(const py::tuple& weights) {
    uint64_t identity = 0;
    int64_t writes = 0;
    for (const py::handle weight : weights) {
      const at::Tensor& tensor = unpack_tensor(weight.ptr());
      const auto address = uintptr_t(storage_of(tensor).unsafeGetStorageImpl());
      identity = c10::twang_mix64(identity ^ address) + tensor.storage_offset();
      writes += version_of(tensor);
    }
    return {identity, writes};
  }

  void forget_freed() {
    const auto is_freed = [](const auto& storage) { return storage.expired(); };
    for (auto entry = entries_.begin(); entry != entries_.end();) {
      const auto& storages = entry->second.storages;
      const bool is_gone = std::any_of(storages.begin(), storages.end(), is_freed);
      entry = is_gone ? entries_.erase(entry) : std::next(entry);
    }
  }

  std::unordered_map<uint64_t, Entry> entries_;
};

}  // namespace

void define_checked_weights(py::module_& module) {
  py::class_<CheckedWeights>(module, "CheckedWeights", py::module_local())
      .def(py::init())
      .def("__contains__", &CheckedWeights::contains)
      .def("add", &CheckedWeights::add)
      .def("clear", &CheckedWeights::clear);
}

}  // namespace ne::python
