// The node saves x or the sum, the parameters and the statistics. It saves the result only behind
// a final ReLU, and the residual only behind another final activation.
#include "autograd/norm_node.h"

#include <ATen/ops/threshold_backward.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "autograd/needs_derivatives.h"
#include "autograd/saved_object.h"

namespace ne {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The call without its tensors, which go through autograd's saved variables.
struct NormMemory {
  Norm call;
  std::array<bool, Norm::kInputCount> is_given;
  bool sums_residual;
};

// Differentiates the formula, for higher derivatives, tracing and batched gradients.
ArgTensors backward_by_formula(Norm call, const Norm::Backward& request) {
  const bool creates_graph = c10::GradMode::is_enabled();
  at::Tensor grad = request.grad;
  if (call.saves_out())
    grad = at::threshold_backward(grad, request.out, 0), call.sum_activation = {};
  if (call.uses_running && request.statistics.defined()) call.take_running_from(request.statistics);
  ArgTensors gradients(Norm::kInputCount);
  variable_list inputs;
  {
    const c10::AutoGradMode recording(true);
    at::Tensor* const tensors[] = {&call.x, &call.residual, &call.weight, &call.bias};
    for (int i = 0; i < Norm::kInputCount; ++i) {
      at::Tensor& tensor = *tensors[i];
      if (!request.wanted[i] || !tensor.defined()) continue;
      // One tensor may be passed as several arguments, so each gets an autograd node of its own.
      tensor = inputs.emplace_back(tensor.requires_grad() ? tensor.alias()
                                                          : tensor.detach().requires_grad_());
    }
    variable_list found;
    if (!inputs.empty())
      found = torch::autograd::grad({call.reference().out}, inputs, {grad}, creates_graph,
                                    creates_graph);
    auto next = found.begin();
    for (int i = 0; i < Norm::kInputCount; ++i) {
      // A residual that was not saved was simply added.
      if (request.wanted[i]) gradients[i] = tensors[i]->defined() ? *next++ : grad;
    }
  }
  if (request.sum_grad.defined() && request.wanted[Norm::kX])
    gradients[Norm::kX] = gradients[Norm::kX].add(request.sum_grad);
  return gradients;
}

ArgTensors find_gradients(const Norm& call, const Norm::Backward& request,
                          const variable_list& saved) {
  if (!request.grad.defined()) return {request.sum_grad, {}, {}, {}};
  const bool has_kernel = (call.is_by_rows() || request.statistics.defined()) &&
                          is_plain(request.grad) && is_plain(request.sum_grad) &&
                          std::all_of(saved.begin(), saved.end(), is_plain) &&
                          !call.device.is_meta() && request.grad.numel() > 0;
  if (!has_kernel) return backward_by_formula(call, request);
  const at::AutoDispatchBelowADInplaceOrView below;
  return call.is_by_rows() ? call.backward_by_rows(request) : call.backward_by_channels(request);
}

}  // namespace

struct NormNode : torch::autograd::Function<NormNode> {
  static variable_list forward(AutogradContext* context, at::TensorList, const Norm* given,
                               const c10::function_ref<Norm::Results()>* run) {
    const auto [out, sum, statistics] = (*run)();
    auto memory = std::make_unique<NormMemory>();
    Norm& call = memory->call = *given;
    memory->is_given = {true, call.residual.defined(), call.weight.defined(), call.bias.defined()};
    memory->sums_residual =
        call.residual.defined() && call.residual.sym_sizes() != call.x.sym_sizes();
    if (sum.defined()) call.x = sum;
    if (call.saves_out() || call.sum_activation.is_identity()) call.residual.reset();
    if (!call.uses_running || statistics.defined())
      call.running_mean.reset(), call.running_var.reset();
    const auto take = [](at::Tensor& tensor) { return std::exchange(tensor, at::Tensor()); };
    context->save_for_backward({take(call.x), take(call.residual), take(call.weight),
                                take(call.bias), take(call.running_mean), take(call.running_var),
                                call.saves_out() ? out : at::Tensor(), statistics});
    save_object(context, std::move(memory));
    context->set_materialize_grads(false);
    return sum.defined() ? variable_list{out, sum} : variable_list{out};
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    const auto& memory = saved_object<NormMemory>(context);
    const variable_list saved = context->get_saved_variables();
    Norm call = memory.call;
    std::tie(call.x, call.residual, call.weight, call.bias, call.running_mean, call.running_var) =
        std::tie(saved[0], saved[1], saved[2], saved[3], saved[4], saved[5]);
    const bool adds_first = grads.size() > 1;
    std::array<bool, Norm::kInputCount> wanted;
    for (int i = 0, input = 0; i < Norm::kInputCount; ++i) {
      wanted[i] = memory.is_given[i] && context->needs_input_grad(input++);
    }
    Norm::Backward request = {grads[0], adds_first ? grads[1] : at::Tensor(),
                              saved[6], saved[7],
                              wanted,   memory.sums_residual};
    // The sum's gradient serves both of its terms.
    if (adds_first)
      request.wanted[Norm::kX] |= std::exchange(request.wanted[Norm::kResidual], false);
    ArgTensors gradients = find_gradients(call, request, saved);
    if (adds_first) gradients[Norm::kResidual] = gradients[Norm::kX];

    variable_list of_inputs;
    for (int i = 0; i < Norm::kInputCount; ++i) {
      if (memory.is_given[i])
        of_inputs.push_back(wanted[i] ? std::move(gradients[i]) : at::Tensor());
    }
    of_inputs.resize(of_inputs.size() + 2);  // for `given` and `run`
    return of_inputs;
  }
};

Norm::Results record(const Norm& call, c10::function_ref<Norm::Results()> forward) {
  variable_list inputs;
  for (const at::Tensor* tensor : {&call.x, &call.residual, &call.weight, &call.bias}) {
    if (tensor->defined()) inputs.push_back(*tensor);
  }
  variable_list results = NormNode::apply(at::TensorList(inputs), &call, &std::as_const(forward));
  results.resize(2);
  return {std::move(results[0]), std::move(results[1])};
}

}  // namespace ne
