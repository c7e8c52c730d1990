"""Makes a layer's bias a call of its own, which the sums can then take in.

cuDNN leaves the bias to a slow broadcasting add, and its gradient to one more pass. The CPU's
convolutions, and all linear layers, add it for free. But where an activation follows a linear
layer, that activation's backward pass can sum the bias's gradient.
"""

from typing import Any

from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from ..analysis.aliasing import is_read_only_by
from ..analysis.node_metadata import (
    TensorFacts,
    device_of,
    floats,
    layout_of,
    records_gradients,
    shape_of,
)
from ..analysis.nodes import add_call, is_sole_use
from ..analysis.op_table import name_of, read
from ..report import Report
from ..runtime.layouts import is_contiguous, is_like_channels_last
from ..runtime.sites import add_bias
from .convolutions import constant_bias_of, replace_parameters

BIAS_DEVICES = ("cuda",)


def split_biases(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        op = read(node, "conv", "linear")
        if op is None or not all(map(floats, (node, op.options["weight"], op.options["bias"]))):
            continue
        weight, bias = op.options["weight"], op.options["bias"]
        if "constant" in bias.meta or device_of(node).type not in BIAS_DEVICES:
            continue
        if op.kind == "conv" and not _has_bias_in_kernel(node, weight):
            _split(node, bias, len(shape_of(weight)) - 2)
        elif op.kind == "linear" and _shares_backward_pass(node, bias):
            _split(node, bias, 0)


def add_remaining_biases(graph: fx.Graph, report: Report) -> None:
    """For the constant biases that no sum has taken in, as after a folded batch norm."""
    for node in list(graph.nodes):
        conv, bias = read(node, "conv"), constant_bias_of(node)
        if conv is None or bias is None or device_of(node).type not in BIAS_DEVICES:
            continue
        is_one_pixel = shape_of(node)[1 - bias.dim() :].numel() == 1
        if not (is_one_pixel or _has_bias_in_kernel(node, conv.options["weight"])):
            with graph.inserting_after(node):
                _move_bias_into(add_bias, node, bias)
            report.fused.append((node.meta.get("scope", ""), "bias", "fused_sum"))


def permuted_convolution_with_bias(x: fx.Node, reader: fx.Node) -> fx.Node | None:
    """The convolution, if `x` is its result with the channels moved to the end, as in ConvNeXt,
    and only the reader sees its constant bias."""
    if name_of(x) != "permute" or x.kwargs or not is_sole_use(x, reader):
        return None
    conv, *dims = tree_leaves(x.args)
    bias = constant_bias_of(conv)
    # A 3-D convolution of one sample has four dimensions too.
    if bias is None or bias.dim() != 3 or device_of(conv).type not in BIAS_DEVICES:
        return None
    has_rows = dims == [0, 2, 3, 1] and is_contiguous(layout_of(x))
    return conv if has_rows and is_read_only_by(conv, x) else None


def _has_bias_in_kernel(conv: fx.Node, weight: fx.Node) -> bool:
    """PyTorch's own kernel for a depthwise convolution in NCHW adds the bias itself."""
    return shape_of(weight)[1] == 1 and not is_like_channels_last(layout_of(conv))


def _shares_backward_pass(linear: fx.Node, bias: fx.Node) -> bool:
    activation = read(next(iter(linear.users), None), "activation")
    return (
        activation is not None
        and len(linear.users) == 1
        and activation.options["activation"].name in ("relu", "gelu", "gelu_tanh", "silu")
        and shape_of(bias) == shape_of(linear)[-1:]
        and records_gradients(linear)
        and records_gradients(bias)
    )


def _split(layer: fx.Node, bias: fx.Node, spatial_dims: int) -> None:
    ones = (1,) * spatial_dims
    with layer.graph.inserting_before(layer.next):
        if spatial_dims:
            own: TensorFacts = bias.meta["floats"]
            facts = own._replace(shape=own.shape + ones, strides=own.strides + ones)
            bias = add_call(layer, facts, "view", bias, -1, *ones)
        add = _move_bias_into("add_", layer, bias)
    add.meta.update(calls=["bias"], is_bias=True, records_gradients=records_gradients(layer))


def _move_bias_into(target: Any, layer: fx.Node, bias: fx.Node | Tensor) -> fx.Node:
    """A new call at the insertion point adds the bias, and the layer's readers read that call."""
    readers = list(layer.users)
    replace_parameters(layer, bias=None)
    add = add_call(layer, layer.meta["floats"], target, layer, bias)
    for reader in readers:
        reader.replace_input_with(layer, add)
    return add
