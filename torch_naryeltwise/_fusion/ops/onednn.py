"""On the CPU, a convolution in channels_last gets its weight packed ahead for oneDNN.

PyTorch would pack it in each call. This is the one derived value that outlasts a call, so each call
takes a checksum of the weight. That reads it once, where packing reads it and writes it.
"""

import math
import weakref
from functools import partial, update_wrapper
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ..._extension import native
from ..graph.analysis import Target
from ..graph.layers import geometry_of, is_stored_weight
from ..graph.layouts import Geometry, dense, in_layout, is_like_channels_last
from ..graph.notes import device_of, dtype_of, floats, layout_of, shape_of
from ..graph.op_table import read

# Below this many multiplications, calling oneDNN takes longer than PyTorch's own loop.
_LEAST_WORK = 2**18
# On two EPYC cores, packing fewer made MobileNetV3 and DenseNet up to 8% slower.
_FEWEST_WEIGHTS = 2**18
# Each weight's checksum and packed copy, by its memory and then by its view and its use. All graphs
# share them.
_PACKED: weakref.WeakKeyDictionary[Any, dict[Any, tuple[int, Tensor]]] = weakref.WeakKeyDictionary()
_mkldnn = torch.ops.mkldnn


def geometry_to_pack(node: fx.Node, target: Target) -> Geometry | None:
    """If the convolution would gain in channels_last."""
    op = read(node, "conv")
    if op is None or "groups" not in op.options or target.records_gradients:
        return None
    weight, bias, *_ = op.options.values()
    tensors = [node, *op.operands, weight, *filter(None, [bias])]
    if not all(floats(x) and dtype_of(x) == torch.float32 for x in tensors):
        return None
    gains = (
        native.cpu_instruction_set() != "DEFAULT"
        and torch.backends.mkldnn.is_available()
        and device_of(node).type == "cpu"
        and not target.is_on_gpu(node)
        and len(shape_of(node)) == len(shape_of(weight)) == 4
        and math.prod((*shape_of(node), *shape_of(weight)[1:])) >= _LEAST_WORK
        and min(shape_of(node)[2:]) > 1
        and is_stored_weight(weight)
    )
    return geometry_of(op) if gains else None


def would_copy_a_large_weight(node: fx.Node, target: Target) -> bool:
    """Whether it is a convolution on the CPU that should not be given channels_last for that."""
    op = read(node, "conv")
    if op is None or not floats(node) or target.is_on_gpu(node) or geometry_to_pack(node, target):
        return False
    shape = shape_of(op.options["weight"]) if floats(op.options["weight"]) else torch.Size()
    return shape.numel() >= _FEWEST_WEIGHTS and shape[2:].numel() > 1


def pack_weights(graph: fx.Graph, target: Target) -> None:
    for node in graph.nodes:
        op, geometry = read(node, "conv"), geometry_to_pack(node, target)
        is_large = op and geometry and shape_of(op.options["weight"]).numel() >= _FEWEST_WEIGHTS
        if op and geometry and is_large and is_like_channels_last(layout_of(node)):
            arguments = *op.operands, op.options["weight"], op.options["bias"]
            node.op, node.target, node.args, node.kwargs = (
                "call_function",
                update_wrapper(partial(packed_conv2d, geometry), packed_conv2d),
                arguments,
                {},
            )


def packed_conv2d(geometry: Geometry, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    stride, padding, dilation, groups = geometry
    is_turned = any(is_like_channels_last((y.shape, y.stride())) for y in (x, weight))
    # A counter of operations must see the convolution, and PyTorch has the message for a misfit.
    is_watched = torch._C._len_torch_dispatch_stack() or not torch._C._get_mkldnn_enabled()
    sizes = geometry.result_sizes(x.shape, weight.shape)
    # For a single row or column, PyTorch's strides depend on its back end.
    if is_watched or not (is_turned and sizes and min(sizes[2:]) > 1):
        return F.conv2d(x, weight, bias, *geometry)
    settings = padding, stride, dilation, groups
    packed = _packed(weight, settings, x.shape)
    bias = None if bias is None else bias.contiguous()
    result = _mkldnn._convolution_pointwise.default(x, packed, bias, *settings, "none", [], "")
    return in_layout(result, dense(result.shape, True))


def _packed(weight: Tensor, settings: tuple[Any, ...], sizes: torch.Size) -> Tensor:
    copies = _PACKED.setdefault(weight.untyped_storage(), {})
    key = weight.storage_offset(), weight.shape, weight.stride(), settings
    checksum = native.checksum(weight)
    known = copies.get(key)
    if known is not None and known[0] == checksum:
        return known[1]
    own = weight.detach().clone()  # Another thread may be writing the weight.
    packed: Tensor = _mkldnn._reorder_convolution_weight(own, *settings, list(sizes))
    copies[key] = native.checksum(own), packed
    return packed
