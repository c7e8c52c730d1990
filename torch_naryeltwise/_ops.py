"""The public functions. Each tries the native entry, which declines all but plain eager calls."""

from collections.abc import Sequence

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import _dispatch
from ._activations import ActivationLike, encode_activation
from ._extension import native
from ._terms import Term

native.bind(Term, encode_activation)


def eltwise(
    inputs: Sequence[Tensor | float],
    op: str = "sum",
    *,
    coeffs: Sequence[float] | Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Folds tensors and numbers with `op`, broadcasting them as NumPy does.

    Any number of inputs: sum (add), mean, prod (mul), max, min, sub, div.
    Two: pow, mod, fmod, prelu, equal, not_equal, greater, greater_equal, less, less_equal, and,
    or, xor, bitwise_and, bitwise_or, bitwise_xor, shift_left, shift_right. Three: where.

    `coeffs` weights a sum, with one number for each input or a tensor `[n]`.
    """
    result = None if is_dynamo_compiling() else native.eltwise(inputs, op, coeffs, out)
    return _dispatch.eltwise(inputs, op, coeffs, out) if result is None else result


def shortcut(
    inputs: Sequence[Tensor | Term],
    *,
    coeffs: Sequence[float] | Tensor | None = None,
    channels: str = "first",
    activation: ActivationLike = None,
    dim: int = 1,
    out: Tensor | None = None,
) -> Tensor:
    """Darknet's residual sum: output channel `c` sums the inputs that have a channel `c`.

    The result has the first input's width, or with `channels="max"` the widest one's. `coeffs` is
    one number for each input, or a tensor `[n]` or `[n, C]`. `activation` applies to the sum.
    """
    arguments = inputs, coeffs, channels, activation, dim, out
    result = None if is_dynamo_compiling() else native.shortcut(*arguments)
    return _dispatch.shortcut(*arguments) if result is None else result


def activation_sum(
    x: Tensor, residual: Tensor, activation: ActivationLike, *, out: Tensor | None = None
) -> Tensor:
    """`activation(x) + residual`, with broadcasting."""
    result = None if is_dynamo_compiling() else native.activation_sum(x, residual, activation, out)
    return _dispatch.activation_sum(x, residual, activation, out) if result is None else result


def activation_sum_(x: Tensor, residual: Tensor, activation: ActivationLike) -> Tensor:
    """Writes `activation(x) + residual` into `x`, rounded to its type, and returns `x`."""
    result = None if is_dynamo_compiling() else native.activation_sum_(x, residual, activation)
    return _dispatch.activation_sum_(x, residual, activation) if result is None else result


def fused_sum(
    inputs: Sequence[Tensor | Term],
    *,
    activation: ActivationLike = None,
    dim: int = 1,
    out: Tensor | None = None,
) -> Tensor:
    """`activation(sum of the inputs)`, with broadcasting. A `Term`'s vectors lie along `dim`.

    The end of a ResNet block is `fused_sum([Term(x, scale, bias), identity], activation="relu")`.
    """
    result = None if is_dynamo_compiling() else native.fused_sum(inputs, activation, dim, out)
    return _dispatch.fused_sum(inputs, activation, dim, out) if result is None else result


def normalize_bbox(
    x: Tensor,
    weight: Tensor | float | None = None,
    *,
    p: float = 2,
    eps: float = 1e-10,
    start_dim: int = 1,
    end_dim: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """SSD's normalisation: `weight * x / (sum(|x| ** p) + eps) ** (1 / p)`.

    The sum runs from `start_dim` to `end_dim`, both included, or over `start_dim` alone. `weight`
    has one element, one for each index of `start_dim`, or one for each summed element.
    """
    arguments = x, weight, p, eps, start_dim, end_dim, out
    result = None if is_dynamo_compiling() else native.normalize_bbox(*arguments)
    return _dispatch.normalize_bbox(*arguments) if result is None else result
