// Runs plans on the current CUDA stream of the output's device.
#pragma once

#include <ATen/core/Tensor.h>

#include "backends/partial_sums.h"
#include "plan/channel_norm_plan.h"
#include "plan/convolution_plan.h"
#include "plan/derivation_plan.h"
#include "plan/lp_norm_plan.h"
#include "plan/pooling_plan.h"
#include "plan/row_norm_plan.h"
#include "plan/transpose_plan.h"

namespace ne::cuda {

at::Tensor allocate(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype,
                    at::Device device);

void run(ElementwisePlan plan, const at::Tensor& out);
void run(const LpNormPlan& plan, const at::Tensor& out);
void run(const ChannelNormPlan& plan, ChannelPass pass, at::Device device);
// Returns partial sums of shape [parts, plan.parameter_grads, plan.length], if there are any.
at::Tensor run(const RowNormPlan& plan, at::Device device);
void run(const WindowPoolPlan& plan, at::Device device);
void run(const TransposePlan& plan, at::Device device);
void run(const DerivationPlan& plan, at::Device device);

// For which the kernels that the device runs were compiled, such as 90.
int architecture_of(at::Device device);

// The tiling's three numbers, or none if nothing was computed, and any partial sums of the result.
struct Convolved {
  std::vector<int64_t> tiling;
  std::optional<at::Tensor> sums;
};
Convolved try_to_run(const ConvolutionPlan& plan, bool leaves_sums,
                     std::optional<int64_t> tiling_index, at::Device device);
// Gives the partial sums of a depthwise convolution's gradients, if a kernel can; see
// DepthwiseArgs.
std::optional<at::Tensor> sum_taps(const ConvolutionPlan& plan, at::Device device);
void run(const SqueezePlan& plan, at::Device device);

// A byte that kernels can set, and that the host can read without waiting for them.
uint8_t* next_host_flag(at::Device device);

// A place in the device's current stream. Where a CUDA graph holds it, each replay renews it.
struct Event {
  std::shared_ptr<void> handle;
};
Event record_event(at::Device device);
void synchronize(const Event& event);

// A CUDA graph. All three functions work on the device's current stream.
struct Graph {
  std::shared_ptr<void> executable;
  at::Device device;
};
void begin_capture(at::Device device);
Graph end_capture(at::Device device);
void replay(const Graph& graph);

// These compute nothing and return false where another way is faster. The first does both forward
// passes in one launch.
bool try_to_run(const ChannelNormPlan& plan, at::Device device);
bool try_to_run(const MapMeanPlan& plan, at::Device device);

// These compute nothing and return nullopt if the plan is too large for one launch.
std::optional<PartialSums> run(const ElementwiseGradientPlan& plan, const at::Tensor& grad);
std::optional<PartialSums> run(const LpNormGradientPlan& plan, const at::Tensor& grad);

}  // namespace ne::cuda
