// Keeps a C++ object in an autograd node. Compiled autograd must hash all that a node has saved,
// which it cannot do for a capsule. So the object travels as the owner of a tensor's memory.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/custom_function.h>

#include <memory>

namespace ne {

template <class T>
void delete_saved_object(void* object) {
  delete static_cast<T*>(object);
}

template <class T>
void save_object(torch::autograd::AutogradContext* context, std::unique_ptr<T> owned) {
  T* const object = owned.release();
  c10::Storage storage({}, 1, c10::DataPtr(object, object, delete_saved_object<T>, at::kCPU));
  const at::Tensor holder = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKey::CPU, caffe2::TypeMeta::Make<uint8_t>());
  holder.unsafeGetTensorImpl()->set_sizes_contiguous({1});
  context->saved_data["object"] = holder;
}

template <class T>
const T& saved_object(torch::autograd::AutogradContext* context) {
  const c10::DataPtr& memory = context->saved_data["object"].toTensor().storage().data_ptr();
  const T* const object = memory.cast_context<T>(delete_saved_object<T>);
  TORCH_CHECK(object, "torch_naryeltwise: a backward pass was given a copy of what it had saved");
  return *object;
}

}  // namespace ne
