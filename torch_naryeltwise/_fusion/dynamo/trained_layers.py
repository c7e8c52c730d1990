"""Gives this package's kernels the slow parts of convolutions and linear layers in training.

Those are all three passes of a depthwise convolution, the forward pass of a stem, and the gradient
of a linear layer's bias. Their autograd nodes are in csrc/autograd/layer_nodes.cpp.
"""

from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ..._extension import native
from ..graph.analysis import Target
from ..graph.layers import has_tensor_cores_for, trained_layer_of
from ..graph.layouts import Geometry
from ..graph.modes import can_record
from ..graph.nodes import calls_of
from ..graph.notes import dtype_of, floats, notes, records_gradients, shape_of
from ..graph.op_table import op_of, read
from ..report import Report

_FEWEST_SUMMED_ELEMENTS = 1 << 20  # Below this, a custom function costs more than it saves.


def use_own_layers(graph: fx.Graph, target: Target, report: Report) -> None:
    for node in graph.nodes:
        if layer := trained_layer_of(node, target):
            op = op_of(node)
            tensors = *op.operands, op.options["weight"], op.options["bias"]
            # torch.fx takes a named tuple apart.
            call: Any = convolve, (*tensors, tuple(layer.geometry or ()), layer.dtype)
            report.fused.append((notes(node).scope, calls_of(node)[-1], "convolution"))
        elif _has_bias_to_sum(node, target):
            call = linear, (*op_of(node).operands, *op_of(node).options.values())
        else:
            continue
        node.op, (node.target, node.args), node.kwargs = "call_function", call, {}


def _has_bias_to_sum(node: fx.Node, target: Target) -> bool:
    bias: Any = op.options["bias"] if (op := read(node, "linear")) else None
    return (
        all(floats(x) and records_gradients(x) for x in (node, bias))
        and target.is_on_gpu(node)
        and dtype_of(node) != torch.double
        and shape_of(bias) == shape_of(node)[-1:]
        and shape_of(node).numel() >= _FEWEST_SUMMED_ELEMENTS
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return (native.record_linear if can_record(x, weight, bias) else F.linear)(x, weight, bias)


def convolve(x: Tensor, weight: Tensor, bias: Any, geometry: Any, dtype: torch.dtype) -> Tensor:
    is_depthwise = geometry[-1] > 1
    has_kernel = can_record(x, weight, bias) and (is_depthwise or has_tensor_cores_for(dtype))
    if has_kernel and (sizes := _result_sizes(geometry, x.shape, weight.shape)):
        return native.record_convolution(x, weight, bias, *geometry, sizes, dtype)
    return F.conv2d(x, weight, bias, *geometry)


@lru_cache(1024)
def _result_sizes(geometry: Any, x: torch.Size, weight: torch.Size) -> tuple[int, ...] | None:
    return Geometry(*geometry).result_sizes(x, weight)
