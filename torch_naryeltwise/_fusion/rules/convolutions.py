"""Gives one convolution node other weights. The model's own stay as they are."""

from torch import Tensor, fx

from ..analysis.nodes import add_constant


def replace_parameters(conv: fx.Node, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        value = None if tensor is None else add_constant(conv, tensor)
        position = ("input", "weight", "bias").index(name)
        if position < len(conv.args):
            conv.update_arg(position, value)
        else:
            conv.update_kwarg(name, value)
