"""Joins the two gradients of a tensor in one pass, where one of them needs a pass of its own first.

The gradient of a mean over the pixels would be written out at full size, in NCHW, and then added.
That of autocast's copy for a convolution would be converted to float32, and then added. Here the
mean or the copy also hands the tensor on to its later readers, and so gets both gradients at once.
"""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ..._extension import native
from ..graph.aliasing import Aliasing, readers
from ..graph.layouts import has_rows_of_channels
from ..graph.modes import are_plain, can_record
from ..graph.notes import (
    HALF_TYPES,
    Notes,
    dtype_of,
    facts_of,
    floats,
    notes,
    records_gradients,
    shape_of,
)
from ..graph.op_table import averages_whole_maps, name_of, read
from ..ops.pooling import MeansForm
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
        if averages_whole_maps(node) and dtype_of(node) == dtype_of(x):
            branch = _fork(node, x, later, mean_and_input, _averaging_of(node))
            node.replace_all_uses_with(branch)
            graph.erase_node(node)
        elif reads_rounded_copy(node, x) and any(map(records_gradients, later)):
            node.update_arg(0, _fork(node, x, later, copy_and_input, dtype_of(node)))
        else:
            continue
        forked.add(x)
        if later:
            where = notes(node).scope
            report.fused.append((where, f"gradient of {name_of(node)}, add", "fused_sum"))


def reads_rounded_copy(reader: fx.Node, x: fx.Node) -> bool:
    """Whether it is a layer for which autocast rounds `x` to a half type."""
    is_layer = read(reader, "conv", "linear") is not None and floats(reader) is not None
    return is_layer and dtype_of(x) == torch.float32 and dtype_of(reader) in HALF_TYPES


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
    facts = facts_of(x)._replace(dtype=setting) if function is copy_and_input else facts_of(node)
    for name, own in ((branch, facts), (same, facts_of(x))):
        name.meta["notes"] = Notes(own, records_gradients=True)
    for reader in later:
        reader.replace_input_with(x, same)
    return branch


def mean_and_input(x: Tensor, averaging: str) -> Any:
    if not can_record(x):
        return _mean(x, averaging), x
    values, is_map = x.detach(), x.is_cuda and x.dim() == 4 and x.numel() > 0
    if is_map and has_rows_of_channels((x.shape, x.stride())) and are_plain():
        form = MeansForm(2 if averaging == "mean" else 4, not averaging.startswith("mean"))
        return native.record_fork(x, form.compute([values], None))
    return native.record_fork(x, _mean(values, averaging))


def copy_and_input(x: Tensor, dtype: torch.dtype) -> Any:
    return native.record_fork(x, x.detach().to(dtype)) if can_record(x) else (x.to(dtype), x)


def _mean(x: Tensor, averaging: str) -> Any:
    if averaging.startswith("mean"):
        return x.mean(tuple(range(2, x.dim())), keepdim=averaging != "mean")
    return getattr(F, averaging)(x, 1)
