// Defines two private ops, with which fused graphs run convolutions and linear layers on CUDA; see
// plan/convolution_plan.h. They record no gradients. For a call that no kernel covers, they write
// nothing and say so. float32 means TF32 here, unless the convolution is depthwise.
#include <torch/library.h>

#include "dispatch/registration.h"
#include "expression/activations.h"

namespace ne {
namespace {

// Fills in the parts of a plan, and notes whether the kernels can take all of its tensors.
class ConvolutionPacker {
 public:
  ConvolutionPacker(const char* op, const at::Tensor& weight, const at::Tensor& out)
      : op_(op), out_(out), is_linear_(weight.dim() == 2) {
    TORCH_CHECK(is_linear_ ? out.dim() > 0 : weight.dim() == 4 && out.dim() == 4, op,
                ": the weight must be a matrix, or else it and out must have 4 dimensions");
    TORCH_CHECK(channels_of(out) == weight.size(0), op, ": out has ", channels_of(out),
                " channels for ", weight.size(0), " filters");
    const std::optional<DType> dtype = kernel_dtype(out.scalar_type());
    suits = out.is_cuda() && !is_rocm() && dtype && is_tuned(*dtype) &&
            weight.is_contiguous(is_linear_ ? at::MemoryFormat::Contiguous
                                            : at::MemoryFormat::ChannelsLast) &&
            weight.nbytes() <= INT32_MAX && out.numel() <= INT32_MAX;
  }

  bool suits;

  int64_t channels_of(const at::Tensor& map) const { return map.size(is_linear_ ? -1 : 1); }

  char* data(const at::Tensor& tensor, at::ScalarType dtype, int64_t alignment = 1) {
    suits = suits && tensor.scalar_type() == dtype && tensor.device() == out_.device() &&
            tensor.numel() > 0 && !tensor.is_neg() &&
            reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % alignment == 0;
    return suits ? operand_at(tensor).data : nullptr;
  }

  const float* vector(const OptionalTensor& given, int64_t length) {
    if (!given) return nullptr;
    TORCH_CHECK(given->dim() == 1 && given->size(0) == length, op_, ": a scale or a bias needs ",
                length, " elements, but has the shape ", given->sizes());
    suits = suits && given->is_contiguous();
    return reinterpret_cast<const float*>(data(*given, at::kFloat, 16));
  }

  // The bytes from one pixel to the next, if those are the same everywhere.
  int64_t pitch_of(const at::Tensor& map) {
    int64_t pitch = 0, pixels = 1;
    for (int64_t d = map.dim() - 1; d >= 0; --d) {
      if (d == (is_linear_ ? map.dim() - 1 : 1) || map.size(d) == 1) continue;
      if (pixels == 1) pitch = map.stride(d);
      suits = suits && map.stride(d) == pitch * pixels;
      pixels *= map.size(d);
    }
    return pitch * map.element_size();
  }

  PixelList pixels(const at::Tensor& map, int64_t alignment) {
    const int64_t pitch = pitch_of(map);
    suits = suits && map.sizes() == out_.sizes() && pitch <= INT32_MAX &&
            (channels_of(map) == 1 || map.stride(is_linear_ ? -1 : 1) == 1) &&
            (pitch | channels_of(map) * map.element_size()) % alignment == 0;
    return {data(map, out_.scalar_type(), alignment), int32_t(pitch)};
  }

  ActivationOf<float> activation(std::string_view name, Numbers parameters) {
    Activation found = parse_activation(op_, name, parameters);
    suits = suits && found.kind != ActivationKind::kPower;
    return narrowed<float>(found);
  }

  EpiloguePlan epilogue(const OptionalTensor& scale, const OptionalTensor& bias,
                        const OptionalTensor& residual, ActivationOf<float> first,
                        ActivationOf<float> second, int64_t alignment) {
    // The first activation is the faster one.
    if (!residual && first.is_identity()) std::swap(first, second);
    return {vector(scale, channels_of(out_)),
            vector(bias, channels_of(out_)),
            residual ? pixels(*residual, alignment) : PixelList{},
            pixels(out_, alignment),
            first,
            second};
  }

 private:
  const char* const op_;
  const at::Tensor& out_;
  const bool is_linear_;
};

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
  const bool is_linear = weight.dim() == 2;
  const auto leading = [&](const at::Tensor& map) {
    return map.sizes().slice(0, is_linear ? map.dim() - 1 : 1);
  };
  TORCH_CHECK(x.dim() == out.dim() && leading(x) == leading(out), "_convolve: x of shape ",
              x.sizes(), " cannot give out of shape ", out.sizes());
  const int64_t channels = packer.channels_of(x), size = x.element_size();
  const bool is_depthwise = !is_linear && channels > 1 && weight.size(1) == 1;
  TORCH_CHECK(channels == weight.size(is_depthwise ? 0 : 1), "_convolve: x has ", channels,
              " channels, which do not fit a weight of shape ", weight.sizes());
  ConvolutionPlan plan = {};
  plan.x = packer.data(x, out.scalar_type()), plan.weight = packer.data(weight, out.scalar_type());
  if (!packer.suits) return {};

  // An int32 must hold every offset, even those of windows that lie in the padding.
  double span = 0;
  const auto bytes = [&](int64_t dim, double steps) {
    span += x.size(dim) > 1 ? steps * x.stride(dim) * size : 0;
    return int32_t(x.size(dim) > 1 ? x.stride(dim) * size : 0);
  };
  bool is_pointwise = true;
  const auto axis = [&](int d) {
    TORCH_CHECK(stride.at(d) > 0 && dilation.at(d) > 0 && padding.at(d) >= 0,
                "_convolve: the stride and the dilation must be positive, and no padding negative");
    const double reach =
        (out.size(2 + d) - 1.0) * stride[d] + (weight.size(2 + d) - 1.0) * dilation[d];
    const double extent = std::max<double>(reach, x.size(2 + d)) + padding[d];
    packer.suits &= std::max<double>({extent, 1.0 * stride[d], 1.0 * dilation[d]}) < 1 << 29;
    is_pointwise &= weight.size(2 + d) == 1 && padding[d] == 0 && reach < x.size(2 + d);
    return ConvolutionAxis{int(weight.size(2 + d)), int(stride[d]),     int(dilation[d]),
                           int(padding[d]),         int(x.size(2 + d)), int(out.size(2 + d)),
                           bytes(2 + d, extent)};
  };
  plan.channel_stride = channels > 1 ? bytes(is_linear ? -1 : 1, channels) : size;
  if (is_linear) {
    const int32_t rows = out.numel() / weight.size(0);
    const int64_t pitch = packer.pitch_of(x);
    plan.samples = 1, plan.down = {1, 1, 1, 0, rows, rows, int32_t(pitch)};
    plan.across = {1, 1, 1, 0, 1, 1, 0}, span += 1.0 * pitch * rows;
  } else {
    plan.samples = x.size(0), plan.sample_stride = bytes(0, x.size(0) - 1);
    plan.down = axis(0), plan.across = axis(1);
  }
  plan.dtype = operand_at(out).dtype, plan.channels = channels, plan.filters = weight.size(0);
  plan.is_depthwise = is_depthwise, plan.weights_are_settled = weights_are_settled;
  plan.epilogue = packer.epilogue(scale, bias, residual, packer.activation(activation, parameters),
                                  packer.activation(sum_activation, sum_parameters), 16);

  TORCH_CHECK(bool(x_scale) == bool(x_bias) && !(gate && x_scale),
              "_convolve: x takes either a gate, or both a scale and a bias");
  plan.prologue = {gate ? packer.data(*gate, out.scalar_type(), 16) : nullptr,
                   packer.vector(x_scale, channels), packer.vector(x_bias, channels),
                   gate || x_scale};
  const bool gate_suits = !gate || (gate->sizes().equals({plan.samples, channels, 1, 1}) &&
                                    gate->is_contiguous() && gate->nbytes() <= INT32_MAX);
  if (!packer.suits || span > INT32_MAX || !gate_suits || (plan.prologue.exists && !is_pointwise))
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
}

}  // namespace ne
