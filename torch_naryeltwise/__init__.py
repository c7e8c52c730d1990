"""Fused n-ary elementwise, shortcut, activation-sum and normalisation ops for PyTorch."""

from . import nn
from ._activations import Activation
from ._fusion import explain, fuse
from ._ops import activation_sum, activation_sum_, eltwise, fused_sum, normalize_bbox, shortcut
from ._terms import Term

__all__ = [
    "Activation",
    "Term",
    "activation_sum",
    "activation_sum_",
    "eltwise",
    "explain",
    "fuse",
    "fused_sum",
    "nn",
    "normalize_bbox",
    "shortcut",
]
