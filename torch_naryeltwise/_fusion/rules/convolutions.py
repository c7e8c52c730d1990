"""Reads and replaces the weights of one convolution node. The model's own stay as they are."""

from torch import Tensor, fx

from ..analysis.node_metadata import floats, shape_of
from ..analysis.nodes import add_constant, constant_of
from ..analysis.op_table import read


def constant_bias_of(node: fx.Node) -> Tensor | None:
    """If the node is a convolution that has one. It is shaped to broadcast along the channels."""
    conv = read(node, "conv")
    bias: Tensor | None = constant_of(conv and conv.options["bias"])
    if conv is None or bias is None or not floats(node):
        return None
    # The weight's rank is that of a batch, though the call may have a single sample.
    return bias.view(-1, *[1] * (len(shape_of(conv.options["weight"])) - 2))


def replace_parameters(conv: fx.Node, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        value = None if tensor is None else add_constant(conv, tensor)
        position = ("input", "weight", "bias").index(name)
        if position < len(conv.args):
            conv.update_arg(position, value)
        else:
            conv.update_kwarg(name, value)
