// From a plan and its tiling to the normalisation kernel's arguments and launch.
#include <algorithm>

#include "cuda/norm/register_tile_kernel.cuh"

namespace ne::cuda {
namespace {

using Kernel = void (*)(RegisterTileArgs);

template <class T, int kWidth>
Kernel vector_kernel(const RegisterTiling& tiling) {
  constexpr int kBytes = kWidth * sizeof(T);
  if (!tiling.rows) return register_tile_kernel<T, kWidth, kWidth, tuning::column_groups(kBytes)>;
  if constexpr (kBytes == 16) {
    if (tiling.groups > 1) return register_tile_kernel<T, kWidth, 1, tuning::kShortRowGroups>;
  }
  return register_tile_kernel<T, kWidth, 1>;
}

template <class T>
Kernel kernel_for(const RegisterTiling& tiling) {
  if constexpr (sizeof(T) == 2) {
    if (tiling.width == 8) return vector_kernel<T, 8>(tiling);
  }
  if constexpr (sizeof(T) <= 4) {
    if (tiling.width == 4) return vector_kernel<T, 4>(tiling);
    static_assert(tuning::column_groups(sizeof(float)) == tuning::kShortRowGroups);
    if (tiling.groups > 1) return register_tile_kernel<T, 1, 1, tuning::kShortRowGroups>;
  }
  if (tiling.path == NormalizePath::kTuned) return register_tile_kernel<T, 1, 1>;
  if (tiling.path == NormalizePath::kAnyP)
    return register_tile_kernel<T, 1, 1, 1, NormalizePath::kAnyP>;
  return register_tile_kernel<T, 1, 1, 1, NormalizePath::kStrided>;
}

Kernel kernel_for(DType dtype, const RegisterTiling& tiling) {
  switch (dtype) {
    case DType::kFloat16:
      return kernel_for<__half>(tiling);
    case DType::kBFloat16:
      return kernel_for<__nv_bfloat16>(tiling);
    case DType::kFloat32:
      return kernel_for<float>(tiling);
    default:
      return kernel_for<double>(tiling);
  }
}

void pack_dims(NormalizeDims& dims, const Geometry& geometry) {
  dims.rank = geometry.rank;
  dims.count = geometry.numel();
  std::copy_n(geometry.sizes.begin(), geometry.rank, dims.sizes);
  for (size_t i = 0; i < geometry.operands.size(); ++i) {
    std::copy_n(geometry.operands[i].strides.begin(), geometry.rank, dims.strides[i]);
  }
}

void pack_weight(RegisterTileArgs& args, const NormalizePlan& plan, int along) {
  const Operand& weight = plan.summed.operands[NormalizePlan::kWeight];
  const int64_t row = plan.summed.sizes[0];
  args.weight = weight.data;
  args.weight_has_x_type = weight.dtype == plan.dtype();
  args.weight_jumps[0] = weight.strides[0];
  if (plan.summed.rank == 2 && row <= INT32_MAX) {
    args.weight_jumps[1] = weight.strides[1] - row * weight.strides[0];
    args.by_weight_row = Divider::by(row);
  }
  args.weight_in_vectors = plan.summed.uniform_dims(weight) == plan.summed.rank &&
                           (along == 1 || (weight.strides[0] == 1 &&
                                           reinterpret_cast<uintptr_t>(weight.data) % 16 == 0));
}

}  // namespace

cudaError_t launch_register_tile(const NormalizePlan& plan, const RegisterTiling& tiling,
                                 NormalizePass pass, void* sums, cudaStream_t stream) {
  RegisterTileArgs args = {};
  args.x = plan.kept.operands[NormalizePlan::kX].data;
  args.out = plan.kept.operands[NormalizePlan::kOut].data;
  args.sums = sums;
  args.weight_number = plan.weight_number;
  args.p = plan.p;
  args.eps = plan.eps;
  args.pass = pass;
  args.rows = tiling.rows;
  args.spans_warps = tiling.splits > 1 || tiling.lanes > (tiling.rows ? kWarp : 1);
  args.lanes_log2 = __builtin_ctz(tiling.lanes);
  args.slots_log2 = __builtin_ctz(tiling.slots);
  args.items = tiling.items;
  args.splits = tiling.splits;
  pack_dims(args.kept, plan.kept);
  pack_dims(args.summed, plan.summed);
  if (plan.has_weight_tensor()) pack_weight(args, plan, tiling.rows ? tiling.width : 1);

  const int64_t sums_in_tile = tiling.slots * tiling.groups * (tiling.rows ? 1 : tiling.width);
  const int64_t blocks = ceil_div(args.kept.count, sums_in_tile) * tiling.splits;
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  const int threads = tiling.lanes * tiling.slots, sum_bytes = std::max(size_of(plan.dtype()), 4);
  const int shared_rows = args.spans_warps ? 1 + tuning::kMaxClusterBlocks + threads / kWarp : 0;
  return launch_in_clusters(kernel_for(plan.dtype(), tiling), args, blocks, threads,
                            shared_rows * sums_in_tile * sum_bytes,
                            pass == NormalizePass::kWhole ? args.splits : 1, stream);
}

cudaError_t query_clusters(bool& has_clusters) {
  // The device alone does not tell: it may run PTX that was made for an older architecture.
  cudaFuncAttributes attributes = {};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, register_tile_kernel<float, 4, 1>);
  has_clusters = attributes.ptxVersion >= 90;
  return status;
}

}  // namespace ne::cuda
