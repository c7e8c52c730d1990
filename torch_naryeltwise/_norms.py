"""The public norms. Each tries the native entry, which declines all but plain eager calls."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import _dispatch
from ._activations import ActivationLike
from ._extension import native


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
    sum_activation: ActivationLike = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`sum_activation(activation(F.batch_norm(x, ...)) + residual)`.

    In training it updates the running statistics, as PyTorch does. The residual broadcasts to `x`.
    """
    norm = x, running_mean, running_var, weight, bias, training, momentum, eps
    arguments = *norm, activation, residual, sum_activation, out_dtype
    result = None if is_dynamo_compiling() else native.batch_norm(*arguments, None)
    return _dispatch.batch_norm(*arguments) if result is None else result


def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
    sum_activation: ActivationLike = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`sum_activation(activation(F.group_norm(x, ...)) + residual)`.

    With a group for each channel, this is instance norm. The residual broadcasts to `x`.
    """
    arguments = x, num_groups, weight, bias, eps, activation, residual, sum_activation, out_dtype
    result = None if is_dynamo_compiling() else native.group_norm(*arguments, None)
    return _dispatch.group_norm(*arguments) if result is None else result


def layer_norm(
    x: Tensor,
    normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`F.layer_norm`. Unless `out_dtype` says otherwise, the result has the type of `x`."""
    arguments = x, normalized_shape, weight, bias, eps, out_dtype
    result = None if is_dynamo_compiling() else native.layer_norm(*arguments)
    return _dispatch.layer_norm(*arguments) if result is None else result


def rms_norm(
    x: Tensor,
    normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`F.rms_norm`. The default `eps` is the machine epsilon of float32, or that of float64."""
    arguments = x, normalized_shape, weight, eps, out_dtype
    result = None if is_dynamo_compiling() else native.rms_norm(*arguments)
    return _dispatch.rms_norm(*arguments) if result is None else result


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `layer_norm(x + residual, ...)` and `x + residual`, in one pass."""
    arguments = x, residual, normalized_shape, weight, bias, eps, out_dtype
    result = None if is_dynamo_compiling() else native.add_layer_norm(*arguments)
    return _dispatch.add_layer_norm(*arguments) if result is None else result


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `rms_norm(x + residual, ...)` and `x + residual`, in one pass."""
    arguments = x, residual, normalized_shape, weight, eps, out_dtype
    result = None if is_dynamo_compiling() else native.add_rms_norm(*arguments)
    return _dispatch.add_rms_norm(*arguments) if result is None else result
