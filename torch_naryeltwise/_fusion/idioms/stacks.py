"""`stack(parts, dim).sum(dim)`, as BiFPN spells its sums, becomes a chain of adds.

Steady weights along the new dimension, and a mean in place of the sum, become plain scales.
"""

import operator
from typing import Any

import torch
from torch import fx

from ..graph.analysis import Analysis
from ..graph.nodes import add_call, calls_of, erase, is_sole_use
from ..graph.notes import dtype_of, facts_of, floats, is_steady, notes, shape_of
from ..graph.op_table import MOST_OPERANDS, name_of, op_of, read
from ..graph.patterns import call, either
from ..graph.readers import Readers
from ..graph.spelled_calls import add_stacked
from ..graph.vectors import vector_of

# The adds must all fit one kernel, which sums in float32 as the model's call does.
_MOST_PARTS = MOST_OPERANDS // 2
_WEIGHTED = either(call("mul", "stack", "weights"), "stack")
_REDUCED = either(*(call(kind, _WEIGHTED, keepdim=False) for kind in ("sum", "mean")))


def expand_stacks(analysis: Analysis) -> bool:
    """Says whether the graph has new nodes."""
    if analysis.target.records_gradients:
        return False
    spellings = analysis.spellings(_REDUCED, "sum", "mean")
    sums = [(found, calls) for found, calls in spellings if _is_sum(analysis, found, calls)]
    readers = Readers(analysis.graph) if sums else None
    for found, calls in sums:
        # The model's sum is contiguous, whatever its parts are.
        is_contiguous = not (readers and readers.take_any_layout(calls[-1]))
        _replace([found["stack"], *calls], found.get("weights"), is_contiguous)
    return bool(sums)


def _is_sum(analysis: Analysis, found: dict[str, Any], calls: tuple[fx.Node, ...]) -> bool:
    stack, weights, total = found["stack"], found.get("weights"), calls[-1]
    joined, reduction = read(stack, "stack"), read(total)
    if not (joined and reduction and all(map(floats, (stack, *joined.operands)))):
        return False
    parts, rank = joined.operands, len(shape_of(stack))
    dim = joined.options["dim"] % rank
    if weights is not None:
        vector = vector_of(weights)
        fits = vector and (vector.axis, len(vector.shape) <= rank) == (dim - rank, True)
        if not (fits and dtype_of(weights) == dtype_of(stack)):
            return False
    return (
        [x % rank for x in reduction.options["dims"]] == [dim]
        and 2 <= len(parts) <= _MOST_PARTS
        and len({(dtype_of(x), shape_of(x)) for x in (total, *parts)}) == 1
        and rank > 1
        and is_sole_use(stack, calls[0])
        and not any(map(is_steady, parts))
        and analysis.sensitivity.may_rewrite(total)
        and analysis.aliasing.can_postpone(parts, stack, total)
    )


def _replace(nodes: list[fx.Node], weights: fx.Node | None, is_contiguous: bool) -> None:
    total, parts = nodes[-1], list(op_of(nodes[0]).operands)

    def add(like: fx.Node, function: Any, *arguments: Any) -> fx.Node:
        node = add_call(total, facts_of(like), function, *arguments)
        notes(node).calls = ("add" if function is add_stacked else name_of(node),)
        return node

    with total.graph.inserting_before(total):
        if weights is not None:
            number = facts_of(weights)._replace(shape=torch.Size(), strides=())
            for i, x in enumerate(parts):
                index = tuple(i if size > 1 else 0 for size in shape_of(weights))
                factor = add_call(total, number, operator.getitem, weights, index)
                parts[i] = add(x, operator.mul, x, factor)
        result, like = parts[0], total if is_contiguous else parts[0]
        for part in parts[1:]:
            result = add(like, add_stacked, result, part, is_contiguous)
        if name_of(total) == "mean":
            result = add(like, operator.truediv, result, len(parts))
    notes(result).calls = calls_of(*nodes)
    total.replace_all_uses_with(result)
    erase(nodes)
