"""Joins the two gradients of a tensor in one pass, where one of them needs a pass of its own first.

The gradient of a mean over the pixels would be written out at full size, in NCHW, and then added.
That of autocast's copy for a convolution would be converted to float32, and then added. Here the
mean or the copy also hands the tensor on to its later readers, and so gets both gradients at once.
"""

import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.autograd import forward_ad

from ... import _ops
from ..._terms import Term
from ..graph.aliasing import Aliasing, readers
from ..graph.notes import HALF_TYPES, dtype_of, floats, notes, records_gradients, shape_of
from ..graph.op_table import averages_whole_maps, name_of, read
from ..report import Report


def fuse_gradient_joins(graph: fx.Graph, report: Report) -> None:
    aliasing = Aliasing(graph)
    forked: set[fx.Node] = set()
    for node in list(graph.nodes):
        x: Any = node.args[0] if node.args and records_gradients(node) else None
        if not (floats(node) and floats(x) and records_gradients(x)) or x not in aliasing.place:
            continue
        later = [y for y in readers(x) if aliasing.place.get(y, 0) > aliasing.place[node]]
        # Autograd refuses a write into what a custom function has handed on.
        if x in forked or aliasing.is_written_after(x, node) or aliasing.is_returned(x):
            continue
        is_rounded = dtype_of(x) == torch.float32 and dtype_of(node) in HALF_TYPES
        if averages_whole_maps(node) and dtype_of(node) == dtype_of(x):
            branch = _fork(node, x, later, mean_and_input, _averaging_of(node))
            node.replace_all_uses_with(branch)
            graph.erase_node(node)
        elif is_rounded and read(node, "conv", "linear") and any(map(records_gradients, later)):
            node.update_arg(0, _fork(node, x, later, copy_and_input, dtype_of(node)))
        else:
            continue
        forked.add(x)
        if later:
            where = notes(node).scope
            report.fused.append((where, f"gradient of {name_of(node)}, add", "fused_sum"))


def _averaging_of(node: fx.Node) -> str:
    """Only pooling gives its one pixel the strides of channels_last, which later calls follow."""
    if name_of(node) != "mean":
        return name_of(node)
    return "mean_keepdim" if len(shape_of(node)) > 2 else "mean"


def _fork(node: fx.Node, x: fx.Node, later: list[fx.Node], function: Any, setting: Any) -> fx.Node:
    graph = node.graph
    with graph.inserting_before(node):
        pair = graph.call_function(function, (x, setting))
        branch, same = (graph.call_function(operator.getitem, (pair, i)) for i in range(2))
    for reader in later:
        reader.replace_input_with(x, same)
    return branch


def is_plain_autograd() -> bool:
    """The custom functions have no rules for `torch.func` or for forward-mode AD."""
    return forward_ad._current_level < 0 and not torch._C._are_functorch_transforms_active()


def mean_and_input(x: Tensor, averaging: str) -> Any:
    return _Mean.apply(x, averaging) if is_plain_autograd() else (_mean(x, averaging), x)


def copy_and_input(x: Tensor, dtype: torch.dtype) -> Any:
    return _Copy.apply(x, dtype) if is_plain_autograd() else (x.to(dtype), x)


def _mean(x: Tensor, averaging: str) -> Tensor:
    if averaging.startswith("mean"):
        return x.mean(tuple(range(2, x.dim())), keepdim=averaging != "mean")
    pooled: Tensor = getattr(F, averaging)(x, 1)
    # Autograd would refuse later writes into a view.
    return pooled.clone() if pooled._is_view() else pooled


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, averaging: str) -> tuple[Tensor, Tensor]:
        context.shape = x.shape
        context.set_materialize_grads(False)
        return _mean(x, averaging), x

    @staticmethod
    def backward(context: Any, *grads: Any) -> tuple[Tensor | None, None]:
        (of_mean, direct), shape = grads, context.shape
        if of_mean is None:
            return direct, None
        if of_mean.dim() < len(shape):
            of_mean = of_mean.reshape(*shape[:2], *[1] * (len(shape) - 2))
        pixels = max(math.prod(shape[2:]), 1)
        if direct is None:
            return (of_mean / pixels).expand(shape), None
        return _ops.fused_sum([direct, Term(of_mean, coeff=1 / pixels)]), None


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        context.set_materialize_grads(False)
        return x.to(dtype), x

    @staticmethod
    def backward(context: Any, *grads: Any) -> tuple[Tensor | None, None]:
        given = [grad for grad in reversed(grads) if grad is not None]
        return _ops.fused_sum(given) if len(given) > 1 else next(iter(given), None), None
