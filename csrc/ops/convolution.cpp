// Defines the private ops with which fused graphs run convolutions and linear layers on CUDA; see
// plan/convolution_plan.h. They record no gradients. For a call that no kernel covers, they write
// nothing and say so. float32 means TF32 here, unless the convolution is depthwise.
#include <torch/library.h>

#include "backends/row_sums.h"
#include "ops/convolution_packer.h"

namespace ne {
namespace {

// The padding is that before the map, and `out` has the result's sizes. Gives the tiling that has
// run, or nothing, and any partial sums. `tiling` picks one by its index, in place of the rule.
std::tuple<std::vector<int64_t>, OptionalTensor> convolve(
    const at::Tensor& x, const at::Tensor& weight, const at::Tensor& out,
    const OptionalTensor& scale, const OptionalTensor& bias, const OptionalTensor& residual,
    std::string_view activation, Numbers parameters, std::string_view sum_activation,
    Numbers sum_parameters, bool weights_are_settled, at::IntArrayRef stride,
    at::IntArrayRef padding, at::IntArrayRef dilation, const OptionalTensor& gate,
    const OptionalTensor& x_scale, const OptionalTensor& x_bias, bool leaves_sums,
    std::optional<int64_t> tiling) {
  ConvolutionPacker packer("_convolve", weight, out);
  ConvolutionPlan plan = packer.convolution(x, stride, padding, dilation);
  if (!packer.suits) return {};
  const int64_t channels = plan.channels;
  plan.weights_are_settled = weights_are_settled;
  plan.epilogue = packer.epilogue(scale, bias, residual, packer.activation(activation, parameters),
                                  packer.activation(sum_activation, sum_parameters), 16);

  TORCH_CHECK(bool(x_scale) == bool(x_bias) && !(gate && x_scale),
              "_convolve: x takes either a gate, or both a scale and a bias");
  plan.prologue = {gate ? packer.data(*gate, out.scalar_type(), 16) : nullptr,
                   packer.vector(x_scale, channels), packer.vector(x_bias, channels),
                   gate || x_scale};
  const bool gate_suits = !gate || (gate->sizes().equals({plan.samples, channels, 1, 1}) &&
                                    gate->is_contiguous() && gate->nbytes() <= INT32_MAX);
  const auto is_pointwise = [](const ConvolutionAxis& axis) {
    return axis.size == 1 && axis.padding == 0 && (axis.out_size - 1) * axis.stride < axis.x_size;
  };
  if (!packer.suits || !gate_suits ||
      (plan.prologue.exists && !(is_pointwise(plan.down) && is_pointwise(plan.across))))
    return {};
  auto [found, sums] = cuda::try_to_run(plan, leaves_sums, tiling, out.device());
  return {std::move(found), std::move(sums)};
}

// The same for the means of a map of so many pixels, whose partial sums _convolve has given.
bool squeeze(const at::Tensor& sums, const at::Tensor& weight, const at::Tensor& out,
             const OptionalTensor& scale, const OptionalTensor& bias,
             const OptionalTensor& residual, std::string_view activation, Numbers parameters,
             std::string_view sum_activation, Numbers sum_parameters, bool weights_are_settled,
             int64_t pixels) {
  ConvolutionPacker packer("_squeeze", weight, out);
  TORCH_CHECK(sums.dim() == 3 && weight.numel() == weight.size(0) * sums.size(2) &&
                  out.numel() == sums.size(0) * weight.size(0),
              "_squeeze: sums of shape ", sums.sizes(), " and a weight of shape ", weight.sizes(),
              " cannot give out of shape ", out.sizes());
  const int64_t channels = sums.size(2);
  SqueezePlan plan = {
      {}, int(sums.size(0)), int(sums.size(1)), int(channels), int(weight.size(0)), 1.0f / pixels};
  plan.sums = reinterpret_cast<const float*>(packer.data(sums, at::kFloat, 16));
  plan.weight = packer.data(weight, out.scalar_type(), 16);
  plan.weights_are_settled = weights_are_settled;
  plan.epilogue = packer.epilogue(scale, bias, residual, packer.activation(activation, parameters),
                                  packer.activation(sum_activation, sum_parameters), 1);
  if (!packer.suits || !sums.is_contiguous() || sums.numel() > INT32_MAX / 2 ||
      channels * out.element_size() % 16 != 0 || channels > kMostSqueezedChannels) {
    return false;
  }
  plan.dtype = operand_at(out).dtype;
  return cuda::run(plan, out.device()), true;
}

// These two take a depthwise convolution's gradient back. The first writes that of the input to
// `out`, and says whether a kernel could.
bool depthwise_input_gradient(const at::Tensor& grad, const at::Tensor& weight,
                              const at::Tensor& out, at::IntArrayRef stride,
                              at::IntArrayRef padding) {
  ConvolutionPacker packer("_depthwise_input_gradient", weight, out);
  // The gradient's rows are read one by one, whatever the stride.
  ConvolutionPlan plan = packer.convolution(grad, {1, 1}, padding, {1, 1});
  plan.is_transposed = true, plan.down.stride = stride.at(0), plan.across.stride = stride.at(1);
  plan.epilogue.out = packer.pixels(out, 16);
  return packer.suits && plan.is_depthwise && stride[0] > 0 &&
         !cuda::try_to_run(plan, false, std::nullopt, out.device()).tiling.empty();
}

// Gives the weight's gradient followed by the bias's, in float32, if a kernel can.
OptionalTensor depthwise_weight_gradients(const at::Tensor& grad, const at::Tensor& weight,
                                          const at::Tensor& x, at::IntArrayRef stride,
                                          at::IntArrayRef padding) {
  ConvolutionPacker packer("_depthwise_weight_gradients", weight, grad);
  ConvolutionPlan plan = packer.convolution(x, stride, padding, {1, 1});
  plan.epilogue.out = packer.pixels(grad, 16);
  if (!packer.suits || !plan.is_depthwise) return std::nullopt;
  // An infinity in a column that no window reaches must not meet the zeros beside the gradient.
  ConvolutionAxis& across = plan.across;
  const int32_t reach = (across.out_size - 1) * across.stride + across.size - across.padding;
  across.x_size = std::clamp(reach, 0, across.x_size);
  const OptionalTensor partials = cuda::sum_taps(plan, grad.device());
  return partials ? OptionalTensor(sum_of_rows(*partials)) : std::nullopt;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_naryeltwise, m) {
  constexpr auto kAnyDevice = c10::DispatchKey::CompositeExplicitAutograd;
  const std::string layer =
      "Tensor weight, Tensor(a!) out, Tensor? scale=None, Tensor? bias=None, Tensor? "
      "residual=None, "
      "str activation='identity', float[] parameters=[], str sum_activation='identity', "
      "float[] sum_parameters=[], bool weights_are_settled=False, ";
  m.def(("_convolve(Tensor x, " + layer +
         "int[2] stride=1, int[2] padding=0, int[2] dilation=1, Tensor? gate=None, "
         "Tensor? x_scale=None, Tensor? x_bias=None, bool leaves_sums=False, int? tiling=None) "
         "-> (int[], Tensor?)")
            .c_str(),
        torch::dispatch(kAnyDevice, convolve));
  m.def(("_squeeze(Tensor sums, " + layer + "int pixels=1) -> bool").c_str(),
        torch::dispatch(kAnyDevice, squeeze));
  m.def(
      "_depthwise_input_gradient(Tensor grad, Tensor weight, Tensor(a!) out, int[2] stride, "
      "int[2] padding) -> bool",
      torch::dispatch(kAnyDevice, depthwise_input_gradient));
  m.def(
      "_depthwise_weight_gradients(Tensor grad, Tensor weight, Tensor x, int[2] stride, "
      "int[2] padding) -> Tensor?",
      torch::dispatch(kAnyDevice, depthwise_weight_gradients));
}

}  // namespace ne
