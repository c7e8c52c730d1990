"""Reads and replaces the weights of one convolution node. The model's own stay as they are."""

from typing import Any

import torch
from torch import Tensor, fx

from ..analysis.aliasing import readers
from ..analysis.node_metadata import dtype_of, floats, shape_of
from ..analysis.nodes import add_constant, constant_of
from ..analysis.op_table import read
from .algebra import largest

# For a weight's largest element, since autocast may convert it to float16.
_FLOAT16_SAFE = (2**-10, 2**15)
_FLOAT16_STEP, _FLOAT16_SMALLEST = 2**-10, 2**-24


def constant_bias_of(node: fx.Node) -> Tensor | None:
    """If the node is a convolution that has one. It is shaped to broadcast along the channels."""
    conv = read(node, "conv")
    bias: Tensor | None = constant_of(conv and conv.options["bias"])
    if conv is None or bias is None or not floats(node):
        return None
    # The weight's rank is that of a batch, though the call may have a single sample.
    return bias.view(-1, *[1] * (len(shape_of(conv.options["weight"])) - 2))


def folded(
    node: fx.Node, scale: Any, bias: Any, has_taken_bias: bool, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor] | None:
    """The weight and the float64 bias of a convolution that gives `node * scale + bias`.

    `has_taken_bias` says that `bias` holds the convolution's own. Either factor may be None.
    """
    conv = read(node, "conv")
    weight = constant_of(conv and conv.options["weight"])
    if conv is None or weight is None or conv.options["is_transposed"]:
        return None
    # Without a batch dimension, a batch norm would take the rows for channels.
    if len(shape_of(node)) != weight.dim() or not (has_taken_bias or conv.options["bias"] is None):
        return None
    channels = (weight.shape[0], *[1] * (weight.dim() - 2))
    factors = (1.0 if scale is None else scale, 0.0 if bias is None else bias)
    scale, bias = (torch.as_tensor(x, dtype=torch.double, device=weight.device) for x in factors)
    if not all(_lies_along_channels(x, channels) for x in (scale, bias)):
        return None
    scale, bias = (x.flatten().expand(channels[0]) for x in (scale, bias))
    exact = weight * scale.view(*channels, 1)
    smallest, limit = _FLOAT16_SAFE
    if not (smallest < largest(exact) < limit and largest(bias) < limit):
        return None
    if dtype_of(node) == torch.float16 and not _survives_float16(node, exact, scale, bias):
        return None
    return torch.empty_like(weight, dtype=dtype).copy_(exact), bias


def _survives_float16(conv: fx.Node, exact: Tensor, scale: Tensor, bias: Tensor) -> bool:
    """A channel with a small scale gets subnormal weights, which have few digits.

    That does no harm where the result's own rounding is as large, as in the nearly dead channels of
    trained networks. Only a batch norm's statistics tell how large that result is.
    """
    rows = exact.flatten(1)
    error = ((rows.half() - rows).norm(dim=1) / rows.norm(dim=1)).nan_to_num()
    norm = read(next(readers(conv)), "batch_norm")
    mean, variance = (constant_of(norm and norm.options[key]) for key in ("mean", "variance"))
    if mean is None or variance is None:
        return largest(error) <= _FLOAT16_STEP
    size = scale.abs() * (variance.double() + mean.double() ** 2).sqrt()
    rounding = _FLOAT16_STEP * torch.maximum(size, bias.abs()) + _FLOAT16_SMALLEST
    return bool((error * size <= rounding).all())


def _lies_along_channels(factor: Tensor, channels: tuple[int, ...]) -> bool:
    """A factor for each sample has as many elements where the batch is as large as the width."""
    is_vector = factor.numel() == channels[0] and factor.shape[-len(channels) :] == channels
    return factor.numel() == 1 or is_vector


def replace_parameters(conv: fx.Node, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        value = None if tensor is None else add_constant(conv, tensor)
        position = ("input", "weight", "bias").index(name)
        if position < len(conv.args):
            conv.update_arg(position, value)
        else:
            conv.update_kwarg(name, value)
