// Turns the tensors of a convolution or a linear layer into a plan.
#pragma once

#include "dispatch/registration.h"
#include "expression/activations.h"

namespace ne {

// Fills in the parts of a plan, and notes whether the kernels can take all of its tensors.
class ConvolutionPacker {
 public:
  ConvolutionPacker(const char* op, const at::Tensor& weight, const at::Tensor& out)
      : op_(op), weight_(weight), out_(out), is_linear_(weight.dim() == 2) {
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

  // All but the prologue and the epilogue. The padding is that before the map.
  ConvolutionPlan convolution(const at::Tensor& x, at::IntArrayRef stride, at::IntArrayRef padding,
                              at::IntArrayRef dilation) {
    const auto leading = [&](const at::Tensor& map) {
      return map.sizes().slice(0, is_linear_ ? map.dim() - 1 : 1);
    };
    TORCH_CHECK(x.dim() == out_.dim() && leading(x) == leading(out_), op_, ": x of shape ",
                x.sizes(), " cannot give out of shape ", out_.sizes());
    const int64_t channels = channels_of(x), size = x.element_size();
    const bool is_depthwise = !is_linear_ && channels > 1 && weight_.size(1) == 1;
    TORCH_CHECK(channels == weight_.size(is_depthwise ? 0 : 1), op_, ": x has ", channels,
                " channels, which do not fit a weight of shape ", weight_.sizes());
    ConvolutionPlan plan = {};
    plan.has_float32_weight = is_depthwise && weight_.scalar_type() == at::kFloat;
    plan.x = data(x, out_.scalar_type()),
    plan.weight = data(weight_, plan.has_float32_weight ? at::kFloat : out_.scalar_type());
    if (!suits) return {};

    // An int32 must hold every offset, even those of windows that lie in the padding.
    double span = 0;
    const auto bytes = [&](int64_t dim, double steps) {
      span += x.size(dim) > 1 ? steps * x.stride(dim) * size : 0;
      return int32_t(x.size(dim) > 1 ? x.stride(dim) * size : 0);
    };
    const auto axis = [&](int d) {
      TORCH_CHECK(stride.at(d) > 0 && dilation.at(d) > 0 && padding.at(d) >= 0, op_,
                  ": the stride and the dilation must be positive, and no padding negative");
      const double reach =
          (out_.size(2 + d) - 1.0) * stride[d] + (weight_.size(2 + d) - 1.0) * dilation[d];
      const double extent = std::max<double>(reach, x.size(2 + d)) + padding[d];
      suits &= std::max<double>({extent, 1.0 * stride[d], 1.0 * dilation[d]}) < 1 << 29;
      return ConvolutionAxis{int(weight_.size(2 + d)), int(stride[d]),     int(dilation[d]),
                             int(padding[d]),          int(x.size(2 + d)), int(out_.size(2 + d)),
                             bytes(2 + d, extent)};
    };
    plan.channel_stride = channels > 1 ? bytes(is_linear_ ? -1 : 1, channels) : size;
    if (is_linear_) {
      const int32_t rows = out_.numel() / weight_.size(0);
      const int64_t pitch = pitch_of(x);
      plan.samples = 1, plan.down = {1, 1, 1, 0, rows, rows, int32_t(pitch)};
      plan.across = {1, 1, 1, 0, 1, 1, 0}, span += 1.0 * pitch * rows;
    } else {
      plan.samples = x.size(0), plan.sample_stride = bytes(0, x.size(0) - 1);
      plan.down = axis(0), plan.across = axis(1);
    }
    plan.dtype = operand_at(out_).dtype, plan.channels = channels, plan.filters = weight_.size(0);
    plan.is_depthwise = is_depthwise;
    suits &= span <= INT32_MAX;
    return plan;
  }

 private:
  const char* const op_;
  const at::Tensor &weight_, &out_;
  const bool is_linear_;
};

}  // namespace ne
