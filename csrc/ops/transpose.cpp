// Defines a private op, with which fused graphs copy a map into another layout. It records no
// gradient, and leaves all but dense maps on CUDA to PyTorch.
#include <torch/library.h>

#include "dispatch/evaluate.h"

namespace ne {
namespace {

constexpr int64_t kShortestTransposedSide = 16;  // Most of a tile would be idle below it.

void copy_turned(const at::Tensor& x, const at::Tensor& out) {
  constexpr auto kChannelsLast = at::MemoryFormat::ChannelsLast;
  const bool is_alike = x.is_cuda() && !is_rocm() && x.dim() == 4 && x.sizes() == out.sizes() &&
                        x.options().type_equal(out.options()) && x.device() == out.device() &&
                        (x.element_size() == 2 || x.element_size() == 4) && !x.is_alias_of(out) &&
                        x.numel() > 0 && x.numel() <= INT32_MAX;
  const bool to_nchw = is_alike && x.is_contiguous(kChannelsLast) && out.is_contiguous();
  const bool from_nchw = is_alike && x.is_contiguous() && out.is_contiguous(kChannelsLast);
  if (to_nchw || from_nchw) {
    const int32_t channels = x.size(1), pixels = x.size(2) * x.size(3);
    if (std::min(channels, pixels) >= kShortestTransposedSide) {
      return cuda::run(TransposePlan{x.const_data_ptr(), out.mutable_data_ptr(), int(x.size(0)),
                                     to_nchw ? pixels : channels, to_nchw ? channels : pixels,
                                     int(x.element_size())},
                       x.device());
    }
  }
  out.copy_(x);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_naryeltwise, m) {
  m.def("_copy_turned(Tensor x, Tensor(a!) out) -> ()",
        torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, copy_turned));
}

}  // namespace ne
