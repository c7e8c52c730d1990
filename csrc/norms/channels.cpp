// The launches of batch and group norm; plan/channel_norm_plan.h has the formulas.
#include "norms/operands.h"

namespace ne {
namespace {

class ChannelLauncher {
 public:
  explicit ChannelLauncher(const Norm& call)
      : call_(call), tensors_(call), layout_(call.out_layout<int64_t>()) {
    plan.samples = layout_.sizes[0], plan.channels = layout_.sizes[1];
    plan.pixels = call.x.numel() / (plan.samples * plan.channels);
    plan.across_samples = call.kind == Norm::Kind::kBatch;
    plan.group_size = plan.across_samples ? 1 : plan.channels / call.groups;
    plan.uses_running = call.uses_running;
    plan.channels_innermost = plan.channels > 1 && layout_.strides[1] == 1;
    plan.in_double = call.dtype == at::kDouble;
    plan.eps = call.eps, plan.momentum = call.momentum;
    plan.activation = call.activation, plan.sum_activation = call.sum_activation;
    plan.x = input(call.x), plan.addend = input(call.addend), plan.residual = input(call.residual);
    plan.weight = vector(call.weight), plan.bias = vector(call.bias);
  }

  ChannelNormPlan plan = {};

  // A map is read where it lies, unless its pixels have no single stride, as in a crop, or it is
  // transposed against the result, which would leave the kernels without vectors.
  MapOperand input(const at::Tensor& given) {
    if (!given.defined()) return {};
    const at::Tensor& tensor = tensors_.readable(given);
    const std::optional<MapOperand> map = in_place(tensor);
    return map ? *map : input(tensors_.keep(new_map(tensor.scalar_type()).copy_(tensor)));
  }

  // Whether the kernels can move the map in the same vectors as x.
  bool lies_alike(const at::Tensor& tensor) const {
    const std::optional<MapOperand> map = in_place(tensor);
    if (!map || tensor.is_neg()) return false;
    if (!plan.channels_innermost) return map->pixel == 1;
    return map->channel == 1 && (map->pixel > 0 || plan.channels % 8 == 0);
  }

  // The wanted tensor, if the kernels can write it.
  at::Tensor output(const at::Tensor& wanted, at::ScalarType dtype) const {
    return wanted.defined() && lies_alike(wanted) ? wanted : new_map(dtype);
  }

  std::optional<MapOperand> in_place(const at::Tensor& tensor) const {
    const auto stride = [&](int first, int end) {
      return merged_stride(tensor, layout_.sizes, first, end);
    };
    const std::optional<int64_t> pixel = stride(2, layout_.rank());
    if (!pixel) return std::nullopt;
    const int64_t channel = *stride(1, 2);
    const auto [inner, outer] =
        plan.channels_innermost ? std::pair(channel, *pixel) : std::pair(*pixel, channel);
    if (inner > 1 && outer == 1 && plan.channels > 1 && plan.pixels > 1) return std::nullopt;
    const Operand operand = operand_at(tensor);
    return MapOperand{operand.data, operand.dtype, *stride(0, 1), channel, *pixel};
  }

  VectorOperand vector(const at::Tensor& given) {
    if (!given.defined()) return {};
    const at::Tensor& tensor = given.is_neg() ? tensors_.keep(given.resolve_neg()) : given;
    const Operand operand = operand_at(tensor);
    return {operand.data, operand.dtype, tensor.stride(0)};
  }

  at::Tensor new_map(at::ScalarType dtype) const { return tensors_.allocate(layout_, dtype); }
  at::Tensor new_table(int64_t size) const {
    return tensors_.allocate({{size}, {1}}, call_.arithmetic());
  }

  // The table holds the cells' affines, the groups' inverse deviations, and any cells' means.
  at::Tensor new_statistics() const {
    return new_table((4 + call_.addend.defined()) * plan.cells() + plan.groups());
  }
  void use_statistics(const at::Tensor& table) {
    plan.affines = operand_at(table).data;
    char* const behind = operand_at(table).data + 4 * plan.cells() * table.element_size();
    plan.inverse_deviations = behind,
    plan.cell_means = behind + plan.groups() * table.element_size();
  }

  void run(ChannelPass pass) const {
    ChannelNormPlan merged = plan;
    merge_samples(merged);
    call_.device.is_cpu() ? cpu::run(merged, pass) : cuda::run(merged, pass, call_.device);
  }

 private:
  // Batch norm does not tell samples from pixels, and the kernels prefer one long dimension.
  static void merge_samples(ChannelNormPlan& plan) {
    const auto maps = ChannelNormPlan::maps_of(plan);
    const auto merges = [&](const MapOperand* map) {
      return map->data == nullptr || plan.pixels == 1 || map->sample == plan.pixels * map->pixel;
    };
    if (!plan.across_samples || !std::all_of(maps.begin(), maps.end(), merges)) return;
    for (MapOperand* map : maps) map->pixel = plan.pixels == 1 ? map->sample : map->pixel;
    plan.pixels *= std::exchange(plan.samples, 1);
  }

  const Norm& call_;
  KernelTensors tensors_;
  const Layout<int64_t> layout_;
};

}  // namespace

Norm::Results Norm::run_by_channels(const at::Tensor& into) const {
  ChannelLauncher launcher(*this);
  ChannelNormPlan& plan = launcher.plan;
  Results results = {launcher.output(into, out_dtype), {}, launcher.new_statistics()};
  plan.out = launcher.input(results.out);
  launcher.use_statistics(results.statistics);
  if (running_mean.defined() && !uses_running) {
    running_mean.mutable_data_ptr(), running_var.mutable_data_ptr();  // ends copy-on-write sharing
  }
  plan.running_mean = launcher.vector(running_mean),
  plan.running_var = launcher.vector(running_var);
  if (device.is_cpu() || !cuda::try_to_run(plan, device)) {
    launcher.run(ChannelPass::kStatistics);
    launcher.run(ChannelPass::kNormalize);
  }
  if (into.defined() && !results.out.is_same(into)) results.out = into.copy_(results.out);
  return results;
}

Norm Norm::piece(int64_t first, int64_t channels) const {
  Norm part = *this;
  if (channels == x.size(1)) return part;
  part.x = x.narrow(1, first, channels);
  for (at::Tensor* vector : {&part.weight, &part.bias, &part.running_mean, &part.running_var}) {
    if (vector->defined()) *vector = vector->narrow(0, first, channels);
  }
  return part;
}

void Norm::take_running_from(const at::Tensor& statistics) {
  const int64_t affines = 4 * x.size(1);
  running_mean = statistics.slice(0, 0, affines, 4);
  running_var = statistics.slice(0, affines).pow(-2), eps = 0;
}

ArgTensors Norm::backward_by_channels(const Backward& request) const {
  ChannelLauncher launcher(*this);
  ChannelNormPlan& plan = launcher.plan;
  launcher.use_statistics(request.statistics);
  plan.out = launcher.input(request.out);
  // The CUDA kernels add the other gradients as they read. They have room for four maps.
  const auto can_add = [&](const at::Tensor& tensor) {
    return tensor.defined() && device.is_cuda() && launcher.lies_alike(tensor);
  };
  if (can_add(request.sum_grad)) plan.direct_dx = launcher.input(request.sum_grad);
  at::Tensor grad = request.grad;
  if (can_add(request.second_grad) && (!plan.direct_dx.data || sum_activation.is_identity())) {
    plan.second_grad = launcher.input(request.second_grad);
  } else if (request.second_grad.defined()) {
    grad = grad.add(request.second_grad);
  }
  // A gradient in another layout would cost both passes their vectors.
  at::Tensor own_grad;
  if (!launcher.lies_alike(grad)) own_grad = launcher.new_map(grad.scalar_type()).copy_(grad);
  plan.grad = launcher.input(own_grad.defined() ? own_grad : grad);

  ArgTensors gradients(kInputCount);
  if (request.wanted[kResidual] && sum_activation.is_identity() && !plan.second_grad.data) {
    gradients[kResidual] = grad;
  } else if (request.wanted[kResidual] && saves_out() && own_grad.defined() && dtype == out_dtype) {
    // The copy is ours to overwrite, which spares a buffer where a step holds the most memory: in
    // the last block, whose gradient comes from a pooling.
    gradients[kResidual] = own_grad, plan.dresidual = plan.grad;
  } else if (request.wanted[kResidual]) {
    // Autograd sums a broadcast residual's gradient, whose terms should not be rounded before that.
    gradients[kResidual] =
        launcher.new_map(request.sums_residual && !saves_out() ? arithmetic() : dtype);
    plan.dresidual = launcher.input(gradients[kResidual]);
  }

  at::Tensor slopes, shares;
  if (request.wanted[kWeight] || request.wanted[kBias] || !request.wanted[kX] || !uses_running) {
    slopes = launcher.new_table(2 * plan.cells());
    shares = launcher.new_table((2 + addend.defined()) * plan.cells());
    plan.slopes = slopes.data_ptr(), plan.parameter_grads = shares.data_ptr();
    launcher.run(ChannelPass::kGradientSums);
    // The residual's gradient is one tensor to read instead of several. A ReLU rounds nothing.
    if ((saves_out() || sum_activation.is_identity()) && plan.dresidual.data != nullptr &&
        (dtype == out_dtype || dtype == at::kFloat))
      plan.grad = plan.dresidual, plan.out = plan.second_grad = {}, plan.sum_activation = {};
    plan.dresidual = {};
  }
  if (request.wanted[kX]) {
    gradients[kX] = launcher.output(request.dx, x.scalar_type());
    plan.dx = launcher.input(gradients[kX]);
    launcher.run(ChannelPass::kInputGradient);
    if (request.sum_grad.defined() && !plan.direct_dx.data) gradients[kX].add_(request.sum_grad);
  }
  if (request.wanted[kAddend]) {
    at::DimVector sizes(addend.sizes());
    sizes[0] = plan.cells() / plan.channels;
    gradients[kAddend] = shares.slice(0, 2 * plan.cells()).view(sizes);
  }
  if (request.wanted[kWeight] || request.wanted[kBias]) {
    if (plan.cells() > plan.channels)
      shares = shares.view({-1, plan.samples, plan.channels}).sum(1);
    for (const int i : {kWeight, kBias}) {
      if (request.wanted[i])
        gradients[i] = shares.as_strided({plan.channels}, {1}, (i - kWeight) * plan.channels);
    }
  }
  return gradients;
}

}  // namespace ne
