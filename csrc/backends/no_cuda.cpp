// A build without CUDA compiles this file instead of the CUDA back end.
#include "backends/cuda.h"

namespace ne::cuda {
namespace {

[[noreturn]] void refuse() {
  TORCH_CHECK(
      false,
      "torch_naryeltwise was built without its CUDA kernels, but got a CUDA tensor. Rebuild it "
      "from its source folder on this machine, without CUDA_HOME=none: "
      "pip install --force-reinstall --no-deps .");
}

}  // namespace

at::Tensor allocate(at::IntArrayRef, at::IntArrayRef, at::ScalarType, at::Device) { refuse(); }
void run(ElementwisePlan, const at::Tensor&) { refuse(); }
void run(const LpNormPlan&, const at::Tensor&) { refuse(); }
void run(const ChannelNormPlan&, ChannelPass, at::Device) { refuse(); }
at::Tensor run(const RowNormPlan&, at::Device) { refuse(); }
void run(const WindowPoolPlan&, at::Device) { refuse(); }
void run(const TransposePlan&, at::Device) { refuse(); }
void run(const DerivationPlan&, at::Device) { refuse(); }
int architecture_of(at::Device) { refuse(); }
Convolved try_to_run(const ConvolutionPlan&, bool, std::optional<int64_t>, at::Device) { refuse(); }
std::optional<at::Tensor> sum_taps(const ConvolutionPlan&, at::Device) { refuse(); }
void run(const SqueezePlan&, at::Device) { refuse(); }
uint8_t* next_host_flag(at::Device) { refuse(); }
Event record_event(at::Device) { refuse(); }
void synchronize(const Event&) { refuse(); }
void begin_capture(at::Device) { refuse(); }
Graph end_capture(at::Device) { refuse(); }
void replay(const Graph&) { refuse(); }
bool try_to_run(const ChannelNormPlan&, at::Device) { refuse(); }
bool try_to_run(const MapMeanPlan&, at::Device) { refuse(); }
std::optional<PartialSums> run(const ElementwiseGradientPlan&, const at::Tensor&) { refuse(); }
std::optional<PartialSums> run(const LpNormGradientPlan&, const at::Tensor&) { refuse(); }

}  // namespace ne::cuda
