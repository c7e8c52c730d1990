"""The functions written in C that a traced call may use. Any other might have an effect."""

import re
from collections import OrderedDict, defaultdict, deque
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .structures import ATOMS

CONTAINERS = (dict, list, set, deque, OrderedDict, defaultdict)

# fmt: off
_HARMLESS_FUNCTIONS = {
    "builtins": {
        "abs", "all", "any", "callable", "chr", "divmod", "format", "getattr", "hasattr",
        "isinstance", "issubclass", "iter", "len", "max", "min", "next", "ord", "pow", "repr",
        "round", "sorted", "sum",
    },
    "_functools": {"reduce"},
}
# A graph runs only where the first three are off, and a call's kind holds the next three.
_HARMLESS_IN_TORCH = {
    torch._C._is_tracing, torch._C._get_tracing_state, torch.is_grad_enabled,
    torch.is_autocast_enabled, torch.get_autocast_dtype, torch.get_default_dtype,
    torch._C._log_api_usage_once,
}
_READING_METHODS = {
    "get", "keys", "values", "items", "copy", "index", "count", "union", "intersection",
    "difference", "issubset", "issuperset", "isdisjoint", "__getitem__", "__contains__",
}
# fmt: on
_IMMUTABLE = (*ATOMS, tuple, frozenset, slice, np.ufunc, re.Pattern, re.Match)
_TENSOR_NAMESPACES = ("torch._C._nn", "torch._C._fft", "torch._C._linalg", "torch._C._special")


def is_tensor_call(function: Any) -> bool:
    """Whether the recorder should get to see the call."""
    return (
        isinstance(function.__self__, Tensor)
        or function.__module__ in _TENSOR_NAMESPACES
        or (function.__self__ is None and hasattr(torch._C._VariableFunctions, function.__name__))
    )


def is_harmless(function: Any) -> bool:
    """Whether it changes nothing, and its result depends on its arguments alone."""
    owner, name = function.__self__, function.__name__
    if function in _HARMLESS_IN_TORCH:
        return True
    if isinstance(owner, ModuleType):
        is_arithmetic = owner.__name__ in ("math", "_operator") and not name.endswith(
            ("setitem", "delitem", "call")
        )
        return is_arithmetic or name in _HARMLESS_FUNCTIONS.get(owner.__name__, ())
    if isinstance(owner, type):
        return name in ("__new__", "__class_getitem__", "fromkeys", "from_iterable")
    if isinstance(owner, CONTAINERS):
        return name in _READING_METHODS
    return owner is not None and issubclass(type(owner), _IMMUTABLE)
