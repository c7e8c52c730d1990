// The variants of the register tile kernel.
#include "cuda/lp_norm/register_tile_kernel.cuh"

namespace ne::cuda {

namespace {

using Function = void (*)(RegisterTileArgs);

template <class T, int kWidth>
Function vector_kernel(const RegisterTiling& tiling) {
  constexpr int kBytes = kWidth * sizeof(T);
  if (!tiling.rows) return register_tile_kernel<T, kWidth, kWidth, tuning::column_groups(kBytes)>;
  if constexpr (kBytes == 16) {
    if (tiling.groups > 1) return register_tile_kernel<T, kWidth, 1, tuning::kShortRowGroups>;
  }
  return register_tile_kernel<T, kWidth, 1>;
}

template <class T>
Function kernel_for(const RegisterTiling& tiling) {
  if constexpr (sizeof(T) == 2) {
    if (tiling.width == 8) return vector_kernel<T, 8>(tiling);
  }
  if constexpr (sizeof(T) <= 4) {
    if (tiling.width == 4) return vector_kernel<T, 4>(tiling);
  }
  if (tiling.path == LpNormPath::kTuned) return register_tile_kernel<T, 1, 1>;
  if (tiling.path == LpNormPath::kAnyP) return register_tile_kernel<T, 1, 1, 1, LpNormPath::kAnyP>;
  return register_tile_kernel<T, 1, 1, 1, LpNormPath::kStrided>;
}

}  // namespace

Kernel<RegisterTileArgs> register_tile_kernel_for(DType dtype, const RegisterTiling& tiling) {
  if (dtype == DType::kFloat16) return handle_of(kernel_for<__half>(tiling));
  if (dtype == DType::kBFloat16) return handle_of(kernel_for<__nv_bfloat16>(tiling));
  if (dtype == DType::kFloat32) return handle_of(kernel_for<float>(tiling));
  return handle_of(kernel_for<double>(tiling));
}

}  // namespace ne::cuda
