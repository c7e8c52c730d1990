// A first derivative of plain tensors comes from the backward kernels. Higher derivatives, tracing
// and batched gradients differentiate the reference formula instead.
#include "autograd/recording.h"

#include <ATen/ops/threshold_backward.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "autograd/needs_derivatives.h"
#include "autograd/saved_object.h"
#include "dispatch/evaluate.h"
#include "expression/expression.h"
#include "lp_norm/lp_norm.h"

namespace ne {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

template <class Call>
c10::SmallVector<at::Tensor*, 16> tensor_args_of(Call& call) {
  c10::SmallVector<at::Tensor*, 16> args;
  call.each_tensor_arg(
      [&](at::Tensor& tensor, const ArgumentName&, bool) { args.push_back(&tensor); });
  return args;
}

// What the backward node remembers: the call without its tensors. The tensors that are needed go
// through autograd's saved variables, so that version checks, hooks and checkpointing see them.
template <class Call>
struct Memory {
  explicit Memory(const Call& recorded) : call(recorded) {
    for (at::Tensor* arg : tensor_args_of(call)) {
      const at::Tensor tensor = std::move(*arg);
      *arg = at::Tensor();
      wanted.push_back(tensor.defined() && tensor.requires_grad());
      dtypes.push_back(tensor.defined() ? tensor.scalar_type() : at::ScalarType::Undefined);
      shapes.push_back(tensor.defined() ? Layout<c10::SymInt>::of(tensor).sizes
                                        : Dims<c10::SymInt>());
    }
  }

  bool is_filled(size_t arg) const { return dtypes[arg] != at::ScalarType::Undefined; }

  // Rebuilds the call, with make(index) for each tensor argument that was defined.
  template <class Make>
  Call restore(Make&& make) const {
    Call restored = call;
    const auto args = tensor_args_of(restored);
    for (size_t arg = 0; arg < args.size(); ++arg) {
      if (is_filled(arg)) *args[arg] = make(arg);
    }
    return restored;
  }

  Call call;
  ArgFlags wanted;
  c10::SmallVector<at::ScalarType, 16> dtypes;
  std::vector<Dims<c10::SymInt>> shapes;
  Layout<c10::SymInt> result_layout;
};

Dims<int64_t> concrete(const Dims<c10::SymInt>& values) {
  const at::IntArrayRef ints = C10_AS_INTARRAYREF_SLOW(values);
  return {ints.begin(), ints.end()};
}

// Returns the gradients, or nothing if the kernels cannot compute them. `saved` has an entry,
// defined or not, for each tensor argument, and then one for the result.
template <class Call>
std::optional<ArgTensors> by_kernel(const Memory<Call>& memory, const variable_list& saved,
                                    const at::Tensor& grad, const ArgFlags& wanted) {
  if (!is_plain(grad) || !std::all_of(saved.begin(), saved.end(), is_plain) || grad.numel() == 0) {
    return std::nullopt;
  }
  const at::AutoDispatchBelowADInplaceOrView below;
  const BackwardRequest request{
      grad.resolve_neg(),
      saved.back(),
      {concrete(memory.result_layout.sizes), concrete(memory.result_layout.strides)},
      wanted,
      memory.dtypes};
  const Call call = memory.restore([&](size_t arg) {
    if (saved[arg].defined()) return saved[arg].resolve_neg();
    // No wanted gradient depends on this argument's values, so any tensor of its shape will do.
    return request.grad.as_strided(concrete(memory.shapes[arg]),
                                   Dims<int64_t>(memory.shapes[arg].size(), 0));
  });
  return call.run_backward(request);
}

template <class Call>
ArgTensors by_formula(const Memory<Call>& memory, const variable_list& saved, at::Tensor grad,
                      const ArgFlags& wanted) {
  const bool creates_graph = c10::GradMode::is_enabled();
  if (memory.call.saves_result()) grad = at::threshold_backward(grad, saved.back(), 0);
  const c10::AutoGradMode recording(true);
  variable_list inputs;
  Call call = memory.restore([&](size_t arg) {
    at::Tensor tensor = saved[arg];
    if (!tensor.defined()) {
      tensor =
          at::zeros({}, grad.options().dtype(memory.dtypes[arg])).expand_symint(memory.shapes[arg]);
    }
    if (!wanted[arg]) return tensor;
    // One tensor may be passed as several arguments, so each gets an autograd node of its own.
    tensor = tensor.requires_grad() ? tensor.alias() : tensor.detach().requires_grad_();
    return inputs.emplace_back(tensor);
  });
  if constexpr (std::is_same_v<Call, Expression>) {
    if (call.saves_result()) call.activation = {};
  }
  const variable_list found =
      torch::autograd::grad({evaluate_reference(call)}, inputs, {grad}, creates_graph,
                            creates_graph, /*allow_unused=*/true);
  ArgTensors gradients(wanted.size());
  auto next = found.begin();
  for (size_t arg = 0; arg < wanted.size(); ++arg) {
    if (wanted[arg]) gradients[arg] = *next++;
  }
  return gradients;
}

template <class Call>
struct Recording {
  Call& call;
  c10::function_ref<at::Tensor()> forward;
  bool in_place;
  std::unique_ptr<Memory<Call>> memory;
  variable_list to_save;
};

}  // namespace

template <class Call>
struct Fused : torch::autograd::Function<Fused<Call>> {
  static at::Tensor forward(AutogradContext* context, at::TensorList, Recording<Call>* recording) {
    at::Tensor result = recording->forward();
    if (recording->in_place) context->mark_dirty({result});
    recording->memory->result_layout = Layout<c10::SymInt>::of(result);
    recording->to_save.push_back(recording->call.saves_result() ? result : at::Tensor());
    context->save_for_backward(std::move(recording->to_save));
    save_object(context, std::move(recording->memory));
    return result;
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    const auto& memory = saved_object<Memory<Call>>(context);
    const variable_list saved = context->get_saved_variables();
    ArgFlags wanted = memory.wanted;
    for (size_t arg = 0, input = 0; arg < wanted.size(); ++arg) {
      if (memory.is_filled(arg)) wanted[arg] &= context->needs_input_grad(input++);
    }
    std::optional<ArgTensors> gradients = by_kernel(memory, saved, grads[0], wanted);
    if (!gradients) gradients = by_formula(memory, saved, grads[0], wanted);

    variable_list of_inputs;
    for (size_t arg = 0; arg < wanted.size(); ++arg) {
      if (memory.is_filled(arg)) of_inputs.push_back(std::move((*gradients)[arg]));
    }
    of_inputs.emplace_back();  // for the recording
    return of_inputs;
  }
};

template <class Call>
at::Tensor record(Call& call, c10::function_ref<at::Tensor()> forward, bool in_place) {
  Recording<Call> recording{call, forward, in_place, std::make_unique<Memory<Call>>(call), {}};
  const ArgFlags needed = call.needed_for(recording.memory->wanted);
  variable_list inputs;
  const auto args = tensor_args_of(call);
  for (size_t arg = 0; arg < args.size(); ++arg) {
    if (args[arg]->defined()) inputs.push_back(*args[arg]);
    recording.to_save.push_back(needed[arg] ? *args[arg] : at::Tensor());
  }
  if (in_place) {
    torch::autograd::check_inplace(inputs[0], /*requires_grad=*/true);
    if (needed[0]) recording.to_save[0] = inputs[0].clone();
  }
  return Fused<Call>::apply(at::TensorList(inputs), &recording);
}

template at::Tensor record(Expression&, c10::function_ref<at::Tensor()>, bool);
template at::Tensor record(LpNorm&, c10::function_ref<at::Tensor()>, bool);

}  // namespace ne
