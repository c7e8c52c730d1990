// Where a kernel cannot serve, as in a double backward pass, a node takes PyTorch's own ops.
#include "autograd/layer_nodes.h"

#include <ATen/ops/conv2d.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linear.h>
#include <torch/csrc/autograd/custom_function.h>

#include "autograd/needs_derivatives.h"
#include "autograd/saved_object.h"

namespace ne {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct Convolution {
  at::DimVector stride, padding, dilation;
  int64_t groups;
  bool has_bias;

  bool is_depthwise() const { return groups > 1; }
};

at::Tensor new_channels_last(const at::Tensor& like, at::IntArrayRef sizes) {
  return at::empty(sizes, like.options(), at::MemoryFormat::ChannelsLast);
}

bool kernels_can_differentiate(std::initializer_list<at::Tensor> tensors) {
  return std::all_of(tensors.begin(), tensors.end(), is_plain) && !is_under_transform();
}

// Gives nothing if no kernel covers the call.
OptionalTensor convolve_by_kernel(const at::Tensor& x, const at::Tensor& weight,
                                  const OptionalTensor& bias, const Convolution& layer,
                                  at::IntArrayRef sizes) {
  static const auto op = find_op<Convolve>("_convolve");
  if (!is_plain_data(x)) return std::nullopt;  // A dispatch mode must see PyTorch's convolution.
  const at::AutoDispatchBelowADInplaceOrView below;
  const at::Tensor out = new_channels_last(x, sizes);
  const auto [tiling, sums] =
      op.call(x, weight.contiguous(at::MemoryFormat::ChannelsLast), out, /*scale=*/{},
              bias ? OptionalTensor(bias->to(at::kFloat)) : std::nullopt, /*residual=*/{},
              "identity", {}, "identity", {}, /*weights_are_settled=*/false, layer.stride,
              layer.padding, layer.dilation, /*gate=*/{}, /*x_scale=*/{}, /*x_bias=*/{},
              /*leaves_sums=*/false, /*tiling=*/{});
  return tiling.empty() ? std::nullopt : OptionalTensor(out);
}

// Those of x, the weight and the bias. Each that no kernel has given is undefined.
std::array<at::Tensor, 3> depthwise_gradients(at::Tensor grad, const at::Tensor& x,
                                              const at::Tensor& weight, const Convolution& layer,
                                              std::array<bool, 3> wanted) {
  static const auto of_weights = find_op<DepthwiseWeightGradients>("_depthwise_weight_gradients");
  static const auto of_input = find_op<DepthwiseInputGradient>("_depthwise_input_gradient");
  const at::AutoDispatchBelowADInplaceOrView below;
  const at::IntArrayRef strides = grad.strides();
  if (strides[1] != 1 || std::count(strides.begin(), strides.end(), 0))
    grad = grad.contiguous(at::MemoryFormat::ChannelsLast);
  std::array<at::Tensor, 3> found;
  if (wanted[1] || wanted[2]) {
    if (const auto sums = of_weights.call(grad, weight, x, layer.stride, layer.padding)) {
      // The kernel takes only dense weights. DDP wants even the stride of their single channel.
      if (wanted[1]) found[1] = sums->as_strided(weight.sizes(), weight.strides());
      if (wanted[2]) found[2] = sums->slice(0, weight.numel());
    }
  }
  if (wanted[0]) {  // It comes last, so that its reader finds it in the cache.
    const at::Tensor dx = new_channels_last(x, x.sizes());
    if (of_input.call(grad, weight, dx, layer.stride, layer.padding)) found[0] = dx;
  }
  return found;
}

// `numbers` has each term's scale, bias and coeff.
at::Tensor weighted_sum(at::TensorList pair, Numbers numbers) {
  static const FusedSumHandles handles("fused_sum");
  return handles.functional.call(pair, "identity", {}, /*dim=*/1, "xx", numbers,
                                 "identity,identity", {});
}

}  // namespace

struct ConvolutionNode : torch::autograd::Function<ConvolutionNode> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& weight,
                            const OptionalTensor& bias, const Convolution* layer,
                            at::IntArrayRef sizes) {
    context->save_for_backward({x, weight});
    save_object(context, std::make_unique<Convolution>(*layer));
    context->set_materialize_grads(false);
    if (OptionalTensor out = convolve_by_kernel(x, weight, bias, *layer, sizes)) return *out;
    const at::ScalarType dtype = x.scalar_type();
    return at::conv2d(x, weight.to(dtype), bias ? OptionalTensor(bias->to(dtype)) : std::nullopt,
                      layer->stride, layer->padding, layer->dilation, layer->groups);
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    const at::Tensor& grad = grads[0];
    if (!grad.defined()) return variable_list(5);
    const variable_list saved = context->get_saved_variables();
    const at::Tensor &x = saved[0], &weight = saved[1];
    const auto& layer = saved_object<Convolution>(context);
    std::array<bool, 3> missing = {context->needs_input_grad(0), context->needs_input_grad(1),
                                   layer.has_bias && context->needs_input_grad(2)};
    std::array<at::Tensor, 3> found;
    if (layer.is_depthwise() && kernels_can_differentiate({grad, x, weight}))
      found = depthwise_gradients(grad, x, weight, layer, missing);
    for (int i = 0; i < 3; ++i) missing[i] &= !found[i].defined();
    if (missing[0] || missing[1] || missing[2]) {
      const auto [dx, dweight, dbias] =
          at::convolution_backward(grad, x, weight.to(x.scalar_type()), weight.sizes().slice(0, 1),
                                   layer.stride, layer.padding, layer.dilation,
                                   /*transposed=*/false, {0, 0}, layer.groups, missing);
      const std::array rest = {dx, dweight, dbias};
      for (int i = 0; i < 3; ++i) found[i] = missing[i] ? rest[i] : found[i];
    }
    return {found[0], found[1], found[2], {}, {}};
  }
};

// For a result that already holds the bias.
struct BiasNode : torch::autograd::Function<BiasNode> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& y, const at::Tensor&) {
    context->set_materialize_grads(false);
    return y.variable_data();  // Autograd would refuse later writes into the input itself.
  }

  static variable_list backward(AutogradContext*, variable_list grads) {
    static const auto sum_of_rows = find_op<at::Tensor(const at::Tensor&)>("_sum_of_rows");
    if (!grads[0].defined()) return variable_list(2);
    const at::Tensor grad = grads[0].contiguous();  // The layer would copy it too.
    const at::Tensor rows = grad.reshape({-1, grad.size(-1)});
    if (!kernels_can_differentiate({grad})) return {grad, rows.sum(0)};
    const at::AutoDispatchBelowADInplaceOrView below;
    return {grad, sum_of_rows.call(rows)};
  }
};

struct ForkNode : torch::autograd::Function<ForkNode> {
  static variable_list forward(AutogradContext* context, const at::Tensor& x,
                               const at::Tensor* branch) {
    save_object(context, std::make_unique<at::DimVector>(x.sizes()));
    context->set_materialize_grads(false);
    return {branch->variable_data(), x};  // Autograd would refuse later writes into a view.
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    at::Tensor &of_branch = grads[0], &direct = grads[1];
    if (!of_branch.defined()) return {direct, {}};
    const auto& sizes = saved_object<at::DimVector>(context);
    at::DimVector kept(of_branch.sizes());
    kept.resize(sizes.size(), 1);
    if (of_branch.dim() < int64_t(sizes.size())) of_branch = of_branch.reshape(kept);
    const int64_t pixels = std::max<int64_t>(
        c10::multiply_integers(sizes) / std::max<int64_t>(of_branch.numel(), 1), 1);
    if (!direct.defined()) return {of_branch.div(pixels).expand(sizes), {}};
    if (!is_plain_data(direct) || !is_plain_data(of_branch))
      return {direct.add(of_branch, 1.0 / pixels), {}};
    return {weighted_sum({direct, of_branch}, {1, 0, 1, 1, 0, 1.0 / pixels}), {}};
  }
};

at::Tensor record_convolution(const at::Tensor& x, const at::Tensor& weight,
                              const OptionalTensor& bias, at::IntArrayRef stride,
                              at::IntArrayRef padding, at::IntArrayRef dilation, int64_t groups,
                              at::IntArrayRef sizes, at::ScalarType dtype) {
  const Convolution layer = {at::DimVector(stride), at::DimVector(padding), at::DimVector(dilation),
                             groups, bias.has_value()};
  // The depthwise kernels read float32 weights too, so autocast's copy is not needed.
  const bool keeps_type = layer.is_depthwise() && weight.scalar_type() == at::kFloat;
  const at::Tensor own = keeps_type ? weight : weight.to(dtype);
  return ConvolutionNode::apply(x.to(dtype), own, bias, &layer, sizes);
}

at::Tensor record_linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
  return BiasNode::apply(at::linear(x, weight, bias.detach()), bias);
}

std::vector<at::Tensor> record_fork(const at::Tensor& x, const at::Tensor& branch) {
  return ForkNode::apply(x, &branch);
}

}  // namespace ne
