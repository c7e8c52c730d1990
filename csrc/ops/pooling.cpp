// Defines two private ops, with which fused graphs pool channels_last maps on CUDA. They record no
// gradients, and leave every other device, type and layout to PyTorch.
#include <ATen/ops/avg_pool2d.h>
#include <ATen/ops/max_pool2d.h>
#include <ATen/ops/mean.h>
#include <torch/library.h>

#include "dispatch/evaluate.h"

namespace ne {
namespace {

// Returns nothing unless the kernels can walk the map.
std::optional<PooledMap> pixels_of(const at::Tensor& map) {
  const std::optional<DType> dtype = kernel_dtype(map.scalar_type());
  if (!map.is_cuda() || is_rocm() || !dtype || !is_tuned(*dtype) || map.numel() == 0 ||
      map.numel() > INT32_MAX || map.stride(1) != 1) {
    return std::nullopt;
  }
  const auto bytes = [&](int dim) {
    return map.size(dim) == 1 ? 0 : map.stride(dim) * map.element_size();
  };
  const PooledMap pixels = {operand_at(map).data, {bytes(0), bytes(2), bytes(3)}};
  const int64_t all = reinterpret_cast<uintptr_t>(pixels.data) | map.size(1) * map.element_size() |
                      bytes(0) | bytes(2) | bytes(3);
  return all % 16 == 0 ? std::optional(pixels) : std::nullopt;
}

int32_t vectors_of(const at::Tensor& map) { return map.size(1) * map.element_size() / 16; }

// `out` has the result's sizes, and may be a slice of a concatenation's buffer.
void pool_windows(const at::Tensor& x, bool is_max, at::IntArrayRef size, at::IntArrayRef stride,
                  at::IntArrayRef padding, bool ceil_mode, bool counts_padding,
                  const at::Tensor& out) {
  TORCH_CHECK(x.dim() == 4 && out.dim() == 4 && x.sizes().slice(0, 2) == out.sizes().slice(0, 2) &&
                  x.dtype() == out.dtype() && x.device() == out.device(),
              "_pool_windows: x and out must be maps that differ only in height and width");
  const auto source = pixels_of(x), target = pixels_of(out);
  if (source && target) {
    const auto axis = [&](int d) {
      return WindowAxis{int(size.at(d)), int(stride.at(d)), int(padding.at(d)), int(x.size(2 + d)),
                        int(out.size(2 + d))};
    };
    return cuda::run(WindowPoolPlan{operand_at(x).dtype, int(x.size(0)), vectors_of(x), *source,
                                    *target, axis(0), axis(1), is_max, counts_padding},
                     x.device());
  }
  out.copy_(is_max ? at::max_pool2d(x, size, stride, padding, 1, ceil_mode)
                   : at::avg_pool2d(x, size, stride, padding, ceil_mode, counts_padding));
}

// Gives [samples, channels].
at::Tensor mean_of_maps(const at::Tensor& x) {
  TORCH_CHECK(x.dim() == 4, "_mean_of_maps: x must have 4 dimensions, but has ", x.dim());
  const std::optional<PooledMap> source = pixels_of(x);
  // The rows must follow one another without a gap.
  if (source && (x.size(2) == 1 || source->strides[1] == x.size(3) * source->strides[2])) {
    at::Tensor out = x.new_empty({x.size(0), x.size(1)});
    const MapMeanPlan plan = {operand_at(x).dtype,
                              int(x.size(0)),
                              vectors_of(x),
                              int(x.size(2) * x.size(3)),
                              {source->data, {source->strides[0], source->strides[2]}},
                              operand_at(out).data};
    if (cuda::try_to_run(plan, x.device())) return out;
  }
  return at::mean(x, {2, 3}).contiguous();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_naryeltwise, m) {
  constexpr auto kAnyDevice = c10::DispatchKey::CompositeExplicitAutograd;
  m.def(
      "_pool_windows(Tensor x, bool is_max, int[2] size, int[2] stride, int[2] padding, "
      "bool ceil_mode, bool counts_padding, Tensor(a!) out) -> ()",
      torch::dispatch(kAnyDevice, pool_windows));
  m.def("_mean_of_maps(Tensor x) -> Tensor", torch::dispatch(kAnyDevice, mean_of_maps));
}

}  // namespace ne
