// The norms' direct kernels.
#include "cuda/norms/direct_kernels.cuh"

namespace ne::cuda {

// Calls choose with a value of the maps' type, and one of the parameters'.
template <class Choose>
static auto with_types(DType dtype, DType parameter_dtype, Choose choose) {
  const auto with_half = [&](auto half) {
    return parameter_dtype == DType::kFloat32 ? choose(half, 0.0f) : choose(half, half);
  };
  if (dtype == DType::kFloat32) return choose(0.0f, 0.0f);
  return dtype == DType::kFloat16 ? with_half(__half{}) : with_half(__nv_bfloat16{});
}

Kernel<DirectRowArgs> direct_row_kernel_for(DType dtype, DType parameter_dtype) {
  return with_types(dtype, parameter_dtype, [](auto element, auto parameter) {
    return handle_of(direct_row_kernel<decltype(element), decltype(parameter)>);
  });
}

Kernel<DirectGroupArgs> direct_group_kernel_for(DType dtype, DType parameter_dtype, int width) {
  return with_types(dtype, parameter_dtype, [width](auto element, auto parameter) {
    using T = decltype(element);
    using P = decltype(parameter);
    if (width == 2) return handle_of(direct_group_kernel<T, P, 2>);
    if (width == 4) return handle_of(direct_group_kernel<T, P, 4>);
    return handle_of(direct_group_kernel<T, P, 16 / sizeof(T)>);
  });
}

}  // namespace ne::cuda
