"""Makes one launch of many tiny ones: batch norms' counters, and autocast's copies of weights."""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, fx

from ..graph.analysis import Target
from ..graph.layers import trained_layer_of
from ..graph.modes import is_plain_autograd
from ..graph.nodes import add_call
from ..graph.notes import HALF_TYPES, dtype_of, facts_of, floats, notes, records_gradients
from ..graph.op_table import read

# A batch's gradients wait for its last one, which holds memory and delays DDP's buckets.
_MOST_ELEMENTS = 4 << 20
_FEWEST_WEIGHTS = 4  # A custom function costs the host about as much as three copies.


def batch_counters(graph: fx.Graph) -> None:
    steps: list[fx.Node] = []
    for node in graph.find_nodes(op="call_method", target="add_"):
        counter: Any = node.args[0]
        is_counter = notes(counter).is_weight and notes(counter).is_discrete
        is_step = node.args[1:] == (1,) and type(node.args[1]) is int and not node.kwargs
        if is_counter and is_step and len(counter.users) == 1 and not node.users:
            steps.append(node)
    if len(steps) > 1:
        with graph.inserting_before(steps[-1]):
            graph.call_function(torch._foreach_add_, ([step.args[0] for step in steps], 1))
        for step in steps:
            graph.erase_node(step)


def batch_weight_casts(graph: fx.Graph, target: Target) -> None:
    batches: dict[Any, list[tuple[fx.Node, fx.Node]]] = defaultdict(list)
    number, elements, fed = 0, 0, outputs_fed_by(graph)
    for node in graph.nodes:
        op = read(node, "conv", "linear") if floats(node) else None
        if notes(node).switches_mode:
            number, elements = number + 1, 0
        own = trained_layer_of(node, target) if op else None
        for weight in op.options.values() if op and not (own and own.is_depthwise()) else ():
            if _can_be_batched(weight, node) and target.is_on_gpu(weight):
                shape, _, _, device = facts_of(weight)
                elements += shape.numel()
                if elements > _MOST_ELEMENTS:
                    number, elements = number + 1, shape.numel()
                batches[dtype_of(node), device, fed[node], number].append((weight, node))
    for (dtype, *_), uses in batches.items():
        if len(uses) < _FEWEST_WEIGHTS:
            continue
        with graph.inserting_before(uses[0][1]):
            copies = graph.call_function(cast_all, (dtype, *(weight for weight, _ in uses)))
        for i, (weight, layer) in enumerate(uses):
            with graph.inserting_before(layer):
                facts = facts_of(weight)._replace(dtype=dtype)
                copy = add_call(layer, facts, operator.getitem, copies, i)
            notes(copy).records_gradients = True
            layer.replace_input_with(weight, copy)


def outputs_fed_by(graph: fx.Graph) -> dict[fx.Node, int]:
    """One bit for each output whose gradient reaches the node.

    A loss that uses any weight of a batch must use them all. Otherwise autograd would call the
    hooks of the others, with no gradient.
    """
    fed = dict.fromkeys(graph.nodes, 0)
    for i, result in enumerate(graph.output_node().all_input_nodes):
        fed[result] = 1 << i
    for node in reversed(graph.nodes):
        if records_gradients(node) or not (floats(node) or notes(node).is_discrete):
            for source in node.all_input_nodes:
                fed[source] |= fed[node]
    return fed


def _can_be_batched(weight: Any, layer: fx.Node) -> bool:
    return (
        floats(weight) is not None
        and notes(weight).is_weight
        and len(weight.users) == 1
        and records_gradients(weight)
        and records_gradients(layer)
        and dtype_of(weight) == torch.float32
        and dtype_of(layer) in HALF_TYPES
    )


def cast_all(dtype: torch.dtype, *tensors: Tensor) -> Any:
    if is_plain_autograd():
        return _CastAll.apply(dtype, *tensors)
    return [x.to(dtype) for x in tensors]


class _CastAll(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
        context.dtype = tensors[0].dtype
        context.set_materialize_grads(False)
        copies = [torch.empty_like(x, dtype=dtype) for x in tensors]
        torch._foreach_copy_(copies, tensors)
        return tuple(copies)

    @staticmethod
    def backward(context: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        given = [grad for grad in grads if grad is not None]
        copies = iter(cast_all(context.dtype, *given) if given else ())
        return None, *(None if grad is None else next(copies) for grad in grads)
