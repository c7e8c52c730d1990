"""Fused n-ary elementwise, shortcut, activation-sum and normalisation ops for PyTorch."""

from . import nn
from ._activations import Activation
from ._fusion import explain, fuse
from ._norms import add_layer_norm, add_rms_norm, batch_norm, group_norm, layer_norm, rms_norm
from ._ops import activation_sum, activation_sum_, eltwise, fused_sum, normalize_bbox, shortcut
from ._terms import Term

# The build reads this line without importing the package, so it must stay a literal.
__version__ = "0.3.0"

__all__ = [
    "Activation",
    "Term",
    "activation_sum",
    "activation_sum_",
    "add_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "eltwise",
    "explain",
    "fuse",
    "fused_sum",
    "group_norm",
    "layer_norm",
    "nn",
    "normalize_bbox",
    "rms_norm",
    "shortcut",
]
