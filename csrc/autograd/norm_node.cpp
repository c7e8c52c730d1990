// The node saves x or the sum, the parameters and the statistics. It saves the result only behind
// a final ReLU, and the residual only behind another final activation.
#include "autograd/norm_node.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/threshold_backward.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "autograd/needs_derivatives.h"
#include "autograd/saved_object.h"
#include "dispatch/evaluate.h"

namespace ne {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The call without its tensors, which go through autograd's saved variables.
struct NormMemory {
  Norm call;
  std::array<bool, Norm::kInputCount> is_given;
  bool sums_residual;
  c10::SmallVector<int64_t, 2> widths;  // of its pieces, if it is wired
};

// In the order of Norm::Input.
template <class Call>
auto inputs_of(Call& call) {
  return std::array{&call.x, &call.residual, &call.weight, &call.bias, &call.addend};
}

// Autograd saves these, and then each piece's result and statistics.
auto saved_of(Norm& call) {
  return std::array{&call.x,      &call.residual,     &call.weight,     &call.bias,
                    &call.addend, &call.running_mean, &call.running_var};
}

// Differentiates the formula, for higher derivatives, tracing and batched gradients.
ArgTensors backward_by_formula(Norm call, const Norm::Backward& request) {
  const bool creates_graph = c10::GradMode::is_enabled();
  at::Tensor grad =
      request.second_grad.defined() ? request.grad.add(request.second_grad) : request.grad;
  if (call.saves_out())
    grad = at::threshold_backward(grad, request.out, 0), call.sum_activation = {};
  if (call.uses_running && request.statistics.defined()) call.take_running_from(request.statistics);
  ArgTensors gradients(Norm::kInputCount);
  variable_list inputs;
  {
    const c10::AutoGradMode recording(true);
    const auto tensors = inputs_of(call);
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
  if (!request.grad.defined()) return {request.sum_grad, {}, {}, {}, {}};
  const bool has_kernel = (call.is_by_rows() || request.statistics.defined()) &&
                          is_plain(request.grad) && is_plain(request.sum_grad) &&
                          is_plain(request.second_grad) &&
                          std::all_of(saved.begin(), saved.end(), is_plain) &&
                          !call.device.is_meta() && request.grad.numel() > 0;
  if (!has_kernel) return backward_by_formula(call, request);
  const at::AutoDispatchBelowADInplaceOrView below;
  return call.is_by_rows() ? call.backward_by_rows(request) : call.backward_by_channels(request);
}

// `grads` are those of a wired norm's results, and `kept` has each piece's result and statistics.
ArgTensors find_wired_gradients(const Norm& call, at::IntArrayRef widths, Norm::Backward request,
                                const variable_list& grads, const variable_list& saved,
                                const at::Tensor* kept) {
  const size_t count = widths.size();
  const at::Tensor& direct = grads.back();
  const auto given =
      std::find_if(grads.begin(), grads.end() - 1, std::mem_fn(&at::Tensor::defined));
  if (given == grads.end() - 1) return {direct, {}, {}, {}, {}};
  const at::Tensor dx =
      count > 1 && request.wanted[Norm::kX] && is_plain(*given) && is_plain(call.x)
          ? allocate_for_kernel({call.out_layout<int64_t>(), call.x.scalar_type(), call.device})
          : at::Tensor();
  bool fills_dx = dx.defined();
  std::array<variable_list, Norm::kInputCount> found;
  for (size_t i = 0, first = 0; i < count; first += widths[i++]) {
    const auto part_of = [&](const at::Tensor& map) {
      return map.defined() && count > 1 ? map.narrow(1, first, widths[i]) : map;
    };
    const Norm piece = call.piece(first, widths[i]);
    request.grad = grads[i], request.second_grad = grads[count + i];
    if (!request.grad.defined()) std::swap(request.grad, request.second_grad);
    if (!request.grad.defined()) request.grad = given->new_zeros(piece.x.sizes());
    request.sum_grad = part_of(direct), request.dx = part_of(dx);
    request.out = kept[2 * i], request.statistics = kept[2 * i + 1];
    ArgTensors gradients = find_gradients(piece, request, saved);
    if (count == 1) return gradients;
    fills_dx &= gradients[Norm::kX].is_same(request.dx);
    for (int input = 0; input < Norm::kInputCount; ++input)
      found[input].push_back(gradients[input]);
  }
  ArgTensors gradients(Norm::kInputCount);
  for (const int input : {Norm::kX, Norm::kWeight, Norm::kBias}) {
    const bool is_map = input == Norm::kX;
    if (request.wanted[input])
      gradients[input] = is_map && fills_dx ? dx : at::cat(found[input], is_map ? 1 : 0);
  }
  return gradients;
}

using Pieces = c10::SmallVector<Norm::Results, 2>;

struct Forward {
  const Norm& call;
  at::IntArrayRef widths;  // none unless it is wired
  c10::function_ref<Pieces()> run;
};

}  // namespace

struct NormNode : torch::autograd::Function<NormNode> {
  static variable_list forward(AutogradContext* context, at::TensorList, const Forward* given) {
    const Pieces pieces = given->run();
    const at::Tensor& sum = pieces[0].sum;
    auto memory = std::make_unique<NormMemory>();
    Norm& call = memory->call = given->call;
    for (int i = 0; i < Norm::kInputCount; ++i) memory->is_given[i] = inputs_of(call)[i]->defined();
    memory->sums_residual =
        call.residual.defined() && call.residual.sym_sizes() != call.x.sym_sizes();
    memory->widths.assign(given->widths.begin(), given->widths.end());
    if (sum.defined()) call.x = sum;
    if (call.saves_out() || call.sum_activation.is_identity()) call.residual.reset();
    if (!call.uses_running || pieces[0].statistics.defined())
      call.running_mean.reset(), call.running_var.reset();
    variable_list saved, results;
    for (at::Tensor* tensor : saved_of(call)) saved.push_back(std::exchange(*tensor, at::Tensor()));
    for (const Norm::Results& piece : pieces) {
      saved.insert(saved.end(), {call.saves_out() ? piece.out : at::Tensor(), piece.statistics});
      results.push_back(piece.out);
    }
    context->save_for_backward(std::move(saved));
    save_object(context, std::move(memory));
    context->set_materialize_grads(false);
    if (sum.defined()) results.push_back(sum);
    if (given->widths.empty()) return results;
    // These share their memory and their count of writes, but are no views to autograd.
    for (const Norm::Results& piece : pieces) results.push_back(piece.out.tensor_data());
    results.push_back(given->call.x.tensor_data());
    return results;
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    const auto& memory = saved_object<NormMemory>(context);
    const variable_list saved = context->get_saved_variables();
    Norm call = memory.call;
    const at::Tensor* next = saved.data();
    for (at::Tensor* tensor : saved_of(call)) *tensor = *next++;
    const bool is_wired = !memory.widths.empty(), adds_first = !is_wired && grads.size() > 1;
    std::array<bool, Norm::kInputCount> wanted;
    for (int i = 0, input = 0; i < Norm::kInputCount; ++i) {
      wanted[i] = memory.is_given[i] && context->needs_input_grad(input++);
    }
    Norm::Backward request = {grads[0], adds_first ? grads[1] : at::Tensor(),
                              next[0],  next[1],
                              wanted,   memory.sums_residual};
    // The sum's gradient serves both of its terms.
    if (adds_first)
      request.wanted[Norm::kX] |= std::exchange(request.wanted[Norm::kResidual], false);
    ArgTensors gradients =
        is_wired ? find_wired_gradients(call, memory.widths, request, grads, saved, next)
                 : find_gradients(call, request, saved);
    if (adds_first) gradients[Norm::kResidual] = gradients[Norm::kX];

    variable_list of_inputs;
    for (int i = 0; i < Norm::kInputCount; ++i) {
      if (memory.is_given[i])
        of_inputs.push_back(wanted[i] ? std::move(gradients[i]) : at::Tensor());
    }
    of_inputs.emplace_back();  // for the Forward
    return of_inputs;
  }

  static variable_list run(const Forward& forward) {
    variable_list inputs;
    for (const at::Tensor* tensor : inputs_of(forward.call)) {
      if (tensor->defined()) inputs.push_back(*tensor);
    }
    return apply(at::TensorList(inputs), &forward);
  }
};

Norm::Results record(const Norm& call, c10::function_ref<Norm::Results()> forward) {
  variable_list results = NormNode::run({call, {}, [&] { return Pieces{forward()}; }});
  results.resize(2);
  return {std::move(results[0]), std::move(results[1])};
}

std::optional<std::vector<at::Tensor>> run_wired(Norm call, const Wiring& wiring) {
  call.addend = wiring.addend.value_or(at::Tensor());
  const auto needs_formula = [](const at::Tensor* tensor) {
    return !is_plain_data(*tensor) || has_tangent(*tensor) ||
           (tensor->defined() && tensor->is_neg());
  };
  const auto tensors = saved_of(call);
  if (std::any_of(tensors.begin(), tensors.end(), needs_formula) || is_under_transform() ||
      !runs_kernel(call, call.device) || call.x.numel() == 0)
    return std::nullopt;

  const at::IntArrayRef sizes = call.x.sizes(), widths = wiring.widths;
  const bool is_batch = call.kind == Norm::Kind::kBatch;
  if (const at::Tensor& addend = call.addend; addend.defined()) {
    TORCH_CHECK(addend.dim() == call.x.dim() && addend.size(1) == sizes[1] &&
                    addend.numel() == addend.size(0) * sizes[1] &&
                    (addend.size(0) == 1 || (!is_batch && addend.size(0) == sizes[0])) &&
                    addend.device() == call.device && !call.uses_running,
                call.op, ": it cannot take an addend of shape ", addend.sizes());
  }
  TORCH_CHECK(
      widths.size() == wiring.into.size() && c10::sum_integers(widths) == sizes[1] &&
          (widths.size() == 1 || (is_batch && !call.residual.defined() && !call.addend.defined())),
      call.op, ": it cannot be split into ", widths, " channels");
  const auto run = [&] {
    const at::AutoDispatchBelowADInplaceOrView below;
    Pieces pieces;
    for (size_t i = 0, first = 0; i < widths.size(); first += widths[i++]) {
      const Norm piece = call.piece(first, widths[i]);
      const at::Tensor into = wiring.into[i] ? wiring.into[i]->tensor_data() : at::Tensor();
      TORCH_CHECK(
          !into.defined() || (into.sizes() == piece.x.sizes() && into.device() == call.device &&
                              into.scalar_type() == call.out_dtype),
          call.op, ": a destination does not fit its result");
      pieces.push_back(piece.run_by_channels(into));
    }
    return pieces;
  };
  return NormNode::run({call, widths, run});
}

}  // namespace ne
