#include "cuda/convolution/dense_shape.h"

namespace ne::cuda {

std::optional<ConvolutionTiling> choose_dense(const ConvolutionPlan& plan,
                                              const ConvolutionDevice& device) {
  const auto all = dense_tilings(plan, device);
  return all.empty() ? std::nullopt : std::optional(all[0]);
}

}  // namespace ne::cuda
