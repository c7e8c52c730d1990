"""Finds out which of PyTorch's functions and methods other code has replaced.

The rules know a call by its name, so no graph can stand for a patched one. A module that uses one
runs its own code meanwhile, and keeps its graphs, since most patches are soon undone.
"""

import gc
import operator
from collections.abc import Container, Hashable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ...._extension import native

_OPERATORS = [name.strip("_") for name in operator.__all__] + ["iter", "len", "bool"]
# Code uses these without naming them.
_UNNAMED = {f"__{side}{name}__" for name in _OPERATORS for side in ("", "r")}
_UNNAMED |= {"__call__", "_call_impl", "__getattr__", "__getattribute__"}
# Dynamo replaces these for good, and they compute nothing.
_IGNORED = {"__init__", "__setstate__"}
_ABSENT = object()


def is_foreign(value: Any) -> bool:
    """A wrapper may have copied a function's `__module__`, but has globals of its own."""
    is_python = type(value) is FunctionType
    home = value.__globals__.get("__name__") if is_python else type(value).__module__
    is_known = str(home).partition(".")[0] in ("torch", "builtins", "typing", "collections")
    return callable(value) and not (is_known or isinstance(value, type))


class _Namespace:
    def __init__(self, label: str, owner: Any, names: Container[str] | None = None) -> None:
        is_class = isinstance(owner, type)
        self.label = label
        self.table = gc.get_referents(vars(owner))[0] if is_class else vars(owner)
        bases = owner.__mro__[:0:-1] if is_class else ()
        self._inherited = {name: x for base in bases for name, x in vars(base).items()}
        self._first = {
            name: x
            for name, x in (self._inherited | self.table).items()
            if (names is None or name in names) and name not in _IGNORED
            if callable(x) or hasattr(type(x), "__get__")
        }
        native.watch_dict(self.table)

    def read(self, table: dict[str, Any]) -> list[tuple[str, Any, bool]]:
        """Each name, its value, and whether that is a patch, which may be older than `_first`."""
        now = self._inherited | table
        values = ((name, now.get(name, _ABSENT), first) for name, first in self._first.items())
        return [(n, x, is_foreign(x) or not (x is old or is_foreign(old))) for n, x, old in values]


_NAMESPACES = (
    _Namespace("torch", torch, {*dir(torch._C._VariableFunctions), *torch.functional.__all__}),
    _Namespace("F", nn.functional),
    _Namespace("torch._C._nn", torch._C._nn),
    _Namespace("Tensor", Tensor),
    _Namespace("nn.Module", nn.Module),
)
_WATCHED = [(namespace.table,) for namespace in _NAMESPACES]
# The tables' stamp, their records as in a snapshot, and the patches. Threads swap them as one.
_known: tuple[int | None, list[Any], dict[Hashable, str]] = None, [], {}


def present_patches() -> dict[Hashable, str]:
    """Each call of a model asks, so this looks at the tables only when their stamp has changed."""
    global _known
    stamp, records, patches = _known
    if (now := native.stamp_of(_WATCHED)) != stamp:
        if not records or native.first_change(records, *[[]] * 5):
            records, patches = _find_patches()
        _known = now, records, patches
    return patches


def patch_among(names: Container[Hashable]) -> str:
    """Says which patch, if any, affects code that uses these names."""
    for name, patch in present_patches().items():
        if name in names or name in _UNNAMED:
            return f"{patch} is patched"
    return ""


def _find_patches() -> tuple[list[Any], dict[Hashable, str]]:
    """Each patch is under its name and its code, and under the names of its callers in PyTorch."""
    records, patches, callers = [], dict[Hashable, str](), []
    for namespace in _NAMESPACES:
        table = namespace.table.copy()
        records.append((namespace.table, tuple(table), tuple(table.values())))
        for name, value, is_patch in namespace.read(table):
            is_python = type(value) is FunctionType
            if is_patch:
                keys = (name, value.__code__) if is_python else (name,)
                patches |= dict.fromkeys(keys, f"{namespace.label}.{name}")
            elif is_python:
                callers += [(name, callee) for callee in _callees_of(value)]
    while more := {a: patches[b] for a, b in callers if b in patches and a not in patches}:
        patches.update(more.items())
    return records, patches


def _callees_of(function: FunctionType) -> list[str]:
    """`F.max_pool2d` and others pass each call on to a function in their closure."""
    cells = (x for cell in function.__closure__ or () for x in gc.get_referents(cell))
    inner = [x for x in cells if type(x) is FunctionType]
    return [name for x in (function, *inner) for name in x.__code__.co_names]
