// Defines the private ops with which fused graphs pool channels_last maps on CUDA, and sum the
// rows of a matrix. They record no gradients, and leave other devices, types and layouts to
// PyTorch.
#include <ATen/ops/avg_pool2d.h>
#include <ATen/ops/max_pool2d.h>
#include <ATen/ops/mean.h>
#include <torch/library.h>

#include "backends/row_sums.h"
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

// Returns nothing unless the kernels can take the maps. `winners` may be null.
std::optional<WindowPoolPlan> plan_windows(const char* op, const at::Tensor& x,
                                           const at::Tensor& out, const OptionalTensor& winners,
                                           bool is_max, at::IntArrayRef size,
                                           at::IntArrayRef stride, at::IntArrayRef padding,
                                           bool counts_padding) {
  TORCH_CHECK(x.dim() == 4 && out.dim() == 4 && x.sizes().slice(0, 2) == out.sizes().slice(0, 2) &&
                  x.dtype() == out.dtype() && x.device() == out.device(),
              op, ": the two maps may differ only in height and width");
  TORCH_CHECK(!winners || (is_max && winners->sizes() == out.sizes() &&
                           winners->scalar_type() == at::kByte && winners->device() == x.device()),
              op, ": winners must have a byte for each maximum");
  const auto source = pixels_of(x), target = pixels_of(out);
  if (!source || !target) return std::nullopt;
  const auto axis = [&](int d) {
    return WindowAxis{int(size.at(d)), int(stride.at(d)), int(padding.at(d)), int(x.size(2 + d)),
                      int(out.size(2 + d))};
  };
  WindowPoolPlan plan = {operand_at(x).dtype,
                         int(x.size(0)),
                         vectors_of(x),
                         *source,
                         *target,
                         axis(0),
                         axis(1),
                         is_max,
                         counts_padding};
  if (!winners) return plan;
  plan.winners = operand_at(*winners).data;
  const bool suits = size[0] * size[1] <= kLargestWindowWithWinners &&
                     winners->is_contiguous(at::MemoryFormat::ChannelsLast) &&
                     reinterpret_cast<uintptr_t>(plan.winners) % 8 == 0;
  return suits ? std::optional(plan) : std::nullopt;
}

// `out` has the result's sizes, and may be a slice of a concatenation's buffer. Says whether a
// kernel has run, and so has filled any `winners`.
bool pool_windows(const at::Tensor& x, bool is_max, at::IntArrayRef size, at::IntArrayRef stride,
                  at::IntArrayRef padding, bool ceil_mode, bool counts_padding,
                  const at::Tensor& out, const OptionalTensor& winners) {
  const auto plan =
      plan_windows("_pool_windows", x, out, winners, is_max, size, stride, padding, counts_padding);
  if (plan) return cuda::run(*plan, x.device()), true;
  if (!winners) {
    out.copy_(is_max ? at::max_pool2d(x, size, stride, padding, 1, ceil_mode)
                     : at::avg_pool2d(x, size, stride, padding, ceil_mode, counts_padding));
  }
  return false;
}

// Writes the input's gradient to `out`, and says whether a kernel could.
bool spread_over_windows(const at::Tensor& grad, bool is_max, at::IntArrayRef size,
                         at::IntArrayRef stride, at::IntArrayRef padding, bool, bool counts_padding,
                         const at::Tensor& out, const OptionalTensor& winners) {
  TORCH_CHECK(is_max == bool(winners), "_spread_over_windows: maxima need their winners");
  auto plan = plan_windows("_spread_over_windows", out, grad, winners, is_max, size, stride,
                           padding, counts_padding);
  if (plan) plan->is_backward = true, cuda::run(*plan, out.device());
  return plan.has_value();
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
  const std::string windows =
      "(Tensor x, bool is_max, int[2] size, int[2] stride, int[2] padding, bool ceil_mode, "
      "bool counts_padding, Tensor(a!) out, Tensor(b!)? winners=None) -> bool";
  m.def(("_pool_windows" + windows).c_str(), torch::dispatch(kAnyDevice, pool_windows));
  m.def(("_spread_over_windows" + windows).c_str(),
        torch::dispatch(kAnyDevice, spread_over_windows));
  m.def("_sum_of_rows(Tensor x) -> Tensor",
        torch::dispatch(kAnyDevice, [](const at::Tensor& x) { return sum_of_rows(x); }));
  m.def("_mean_of_maps(Tensor x) -> Tensor", torch::dispatch(kAnyDevice, mean_of_maps));
}

}  // namespace ne
