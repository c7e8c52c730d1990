"""A norm layer whose parent runs its own code goes straight to this package's op.

That reads the layer's attributes in each call, so it needs no graph and none of a graph's checks.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ... import _norms
from ..graph.layouts import contiguous, dense_like, in_layout, is_standard
from ..graph.notes import FLOATS
from ..ops.norms import group_norm_rule
from .tracer.patches import is_foreign, patch_among

Norm = Callable[[Any, Tensor], Tensor | None]


def _batch_norm(layer: Any, x: Tensor) -> Tensor | None:
    layer._check_input_dim(x)
    statistics = layer.running_mean, layer.running_var
    if not (_are_plain(x, *statistics) and is_standard(layout := (x.shape, x.stride()))):
        return None
    result = _norms.batch_norm(x, *statistics, layer.weight, layer.bias, False, 0.0, layer.eps)
    return in_layout(result, dense_like(layout))


def _group_norm(layer: Any, x: Tensor) -> Tensor:
    result = _norms.group_norm(x, layer.num_groups, layer.weight, layer.bias, layer.eps)
    return in_layout(result, group_norm_rule(x.device)((x.shape, x.stride())))


def _layer_norm(layer: Any, x: Tensor) -> Tensor:
    result = _norms.layer_norm(x, layer.normalized_shape, layer.weight, layer.bias, layer.eps)
    return result if x.is_contiguous() else in_layout(result, contiguous((x.shape, ())))


def _rms_norm(layer: Any, x: Tensor) -> Tensor | None:
    if not x.is_contiguous():
        return None
    return _norms.rms_norm(x, layer.normalized_shape, layer.weight, layer.eps)


# By exact type, since a subclass may compute anything.
LONE_NORMS: dict[type, Norm] = {
    **dict.fromkeys((nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d), _batch_norm),
    nn.GroupNorm: _group_norm,
    nn.LayerNorm: _layer_norm,
    nn.RMSNorm: _rms_norm,
}
_NAMES = {"batch_norm", "group_norm", "layer_norm", "rms_norm"}


def run_lone_norm(layer: nn.Module, x: Any) -> Tensor | None:
    """None if the layer's own code must run, which also raises any error that there is."""
    if patch_among(_NAMES) or is_foreign(type(layer).forward):
        return None
    parameters = [y for y in layer._parameters.values() if y is not None]
    is_plain = type(x) is Tensor and (x.is_cuda or x.is_cpu) and x.layout is torch.strided
    if not (is_plain and x.dtype in FLOATS and _are_plain(x, *parameters)) or x.is_nested:
        return None
    needs_gradients = torch.is_grad_enabled() and any([y.requires_grad for y in (x, *parameters)])
    if needs_gradients or torch._C._is_any_autocast_enabled() or not x.numel():
        return None
    try:
        return LONE_NORMS[type(layer)](layer, x)
    except (RuntimeError, ValueError, TypeError, IndexError):
        return None


def _are_plain(x: Tensor, *weights: Any) -> bool:
    return all([type(y) in (Tensor, nn.Parameter) and y.dtype == x.dtype for y in weights])
