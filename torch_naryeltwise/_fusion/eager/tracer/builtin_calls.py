"""The functions written in C that a traced call may use. Any other might have an effect."""

import functools
import itertools
import operator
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
# These call a function or read an attribute that they are given, and Python tells no one.
HIDING_CALLERS = set(map(id, [
    map, filter, defaultdict, functools.partial, functools.reduce, operator.methodcaller,
    itertools.accumulate, itertools.dropwhile, itertools.filterfalse, itertools.groupby,
    itertools.starmap, itertools.takewhile, operator.attrgetter, getattr,
]))
_HARMLESS_BUILTINS = {
    "abs", "all", "any", "callable", "chr", "divmod", "format", "getattr", "hasattr", "isinstance",
    "issubclass", "iter", "len", "max", "min", "next", "ord", "pow", "repr", "round", "sorted",
    "sum",
}
# A graph runs only where the first two are off, and only for the same answers of the next four.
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
_WRITING = re.compile(r"(set|del)item|call|i(add|concat|sub|mul|and|x?or)")
# As in "{0.name}". The name is in no function's code, so the snapshot would not follow it.
_FIELD_WITH_ATTRIBUTE = re.compile(r"\{[^{}:!]*\.")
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
        is_arithmetic = owner.__name__ in ("math", "_operator") and not _WRITING.fullmatch(name)
        return is_arithmetic or (owner.__name__ == "builtins" and name in _HARMLESS_BUILTINS)
    if isinstance(owner, str) and name.startswith("format"):
        return not _FIELD_WITH_ATTRIBUTE.search(owner)
    if isinstance(owner, type):
        return name in ("__new__", "__class_getitem__", "fromkeys", "from_iterable")
    if isinstance(owner, CONTAINERS):
        return name in _READING_METHODS
    return owner is not None and issubclass(type(owner), _IMMUTABLE)
