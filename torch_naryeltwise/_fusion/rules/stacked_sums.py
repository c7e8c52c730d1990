"""`stack(parts, dim).sum(dim)`, as BiFPN spells its sums, becomes a chain of adds.

Constant weights along the new dimension, and a mean in place of the sum, become plain scales.
"""

import operator
from typing import Any

from torch import Tensor, fx

from ..analysis.node_metadata import dtype_of, floats, shape_of
from ..analysis.nodes import add_call, add_constant, calls_of, constant_of, is_sole_use, nodes_in
from ..analysis.op_table import add_stacked, name_of, read
from .fusion_plan import MOST_OPERANDS, FusionPlan

# The adds must all fit one kernel, which sums in float32 as the model's call does.
_MOST_PARTS = MOST_OPERANDS // 2


def recognize_stacked_sums(plan: FusionPlan) -> bool:
    """Says whether the graph has new nodes, of which the plan knows nothing."""
    found = []
    for stack in [node for node in plan.graph.nodes if name_of(node) == "stack" and floats(node)]:
        parts: Any = stack.args[0] if stack.args else None
        dim, nodes = _dim_of(stack, stack, default=0), [stack]
        if dim is None or not isinstance(parts, (list, tuple)):
            continue
        weights = _weights_after(stack, dim)
        while len(nodes) < 2 + (weights is not None) and len(nodes[-1].users) == 1:
            nodes += nodes[-1].users
        total = nodes[-1]
        if (
            name_of(total) in ("sum", "mean")
            and _dim_of(total, stack, default=None) == dim
            and 2 <= len(parts) <= _MOST_PARTS
            and all(map(floats, (total, *parts)))
            and len({(dtype_of(x), shape_of(x)) for x in (total, *parts)}) == 1
            and len(shape_of(total)) > 0
            and not any("constant" in x.meta for x in parts)
            and plan.sensitivity.may_rewrite(total)
            and plan.aliasing.can_postpone(parts, stack, total)
        ):
            found.append((nodes, weights))
    for nodes, weights in found:
        _replace(plan, nodes, weights)
    return bool(found)


def _dim_of(call: fx.Node, stack: fx.Node, default: int | None) -> int | None:
    """The call's one dimension, if it has no other option."""
    options = [*call.args[1:], *call.kwargs.values()] or [default]
    if len(options) > 1 or type(options[0]) is not int or set(call.kwargs) - {"dim", "axis"}:
        return None
    return options[0] % len(shape_of(stack))


def _weights_after(stack: fx.Node, dim: int) -> Tensor | None:
    user = next(iter(stack.users), stack)
    product, shape = read(user, "mul"), shape_of(stack)
    if product is None or not is_sole_use(stack, user):
        return None
    weights = constant_of(product.operands[product.operands[0] is stack])
    along_dim = (shape[dim], *[1] * (len(shape) - dim - 1))
    if not isinstance(weights, Tensor) or weights.dtype != dtype_of(stack):
        return None
    fits = weights.numel() == shape[dim] and weights.shape[-len(along_dim) :] == along_dim
    return weights.flatten() if fits else None


def _replace(plan: FusionPlan, nodes: list[fx.Node], weights: Tensor | None) -> None:
    total, parts = nodes[-1], nodes_in(nodes[0].args[0])
    # The model's sum is contiguous, whatever its parts are.
    is_contiguous = not plan.readers.take_any_layout(total)

    def add(like: fx.Node, function: Any, *arguments: Any) -> fx.Node:
        node = add_call(total, like.meta["floats"], function, *arguments)
        node.meta["calls"] = ["add" if function is add_stacked else name_of(node)]
        return node

    with plan.graph.inserting_before(total):
        if weights is not None:
            factors = [add_constant(total, weight) for weight in weights]
            parts = [add(x, operator.mul, x, k) for x, k in zip(parts, factors, strict=True)]
        result, like = parts[0], total if is_contiguous else parts[0]
        for part in parts[1:]:
            result = add(like, add_stacked, result, part, is_contiguous)
        if name_of(total) == "mean":
            result = add(like, operator.truediv, result, len(parts))
    result.meta["calls"] = [call for node in nodes for call in calls_of(node)]
    total.replace_all_uses_with(result)
    for node in reversed(nodes):
        plan.graph.erase_node(node)
