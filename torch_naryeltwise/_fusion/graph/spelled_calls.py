"""The calls that stand for an idiom. Each runs as it is here wherever no site takes it."""

import torch
from torch import Tensor

from ... import _ops
from . import layouts
from .guards import expect


def add_to_first_channels(wide: Tensor, narrow: Tensor, widths: tuple[int, int] | None) -> Tensor:
    """A partial-channel residual. The widths are the example's, if the graph must check them."""
    if widths:
        expect((wide.size(1), narrow.size(1)), widths)
        layouts.shortcut((wide.shape, wide.stride()), (narrow.shape, narrow.stride()))
    return _ops.shortcut([wide, narrow])


def add_stacked(left: Tensor, right: Tensor, is_contiguous: bool) -> Tensor:
    """One step of a sum over a stack, whose parts do not broadcast."""
    expect(left.shape, right.shape)
    return (left + right).contiguous() if is_contiguous else left + right


def linear_to_channels(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.nn.functional.linear(x, weight, bias).permute(0, 3, 1, 2)


def frozen_batch_norm(
    x: Tensor, vectors: tuple[Tensor, ...], eps: float, dtype: torch.dtype
) -> Tensor:
    mean, variance, weight, bias = (v.view(-1, *[1] * (x.dim() - 2)) for v in vectors)
    scale = weight * (variance + eps).rsqrt()
    return (x * scale + (bias - mean * scale)).to(dtype)


def rms_norm_of_rows(x: Tensor, weight: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    result = wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    return (result if weight is None else weight * result).to(dtype)


def layer_norm_along(
    x: Tensor, dim: int, weight: Tensor | None, bias: Tensor | None, eps: float, dtype: torch.dtype
) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    centred = wide - wide.mean(dim, keepdim=True)
    result = centred / (centred.square().mean(dim, keepdim=True) + eps).sqrt()
    result = result if weight is None else weight * result
    return (result if bias is None else result + bias).to(dtype)


def scaled_to_unit_length(
    x: Tensor, weight: Tensor | None, dim: int, eps: float, eps_form: str, dtype: torch.dtype
) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    squares = wide.square().sum(dim, keepdim=True)
    result = wide / (squares.sqrt() + eps if eps_form == "outside" else (squares + eps).sqrt())
    return (result if weight is None else weight * result).to(dtype)
