"""Takes nested arguments and results apart into a hashable structure and its leaves.

This runs for every call of a fused module. torch's pytree would take several times as long, and
would open containers whose types run code of their own.
"""

import dataclasses
import enum
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .errors import Unreadable

# Values that cannot change, and that hold nothing else.
ATOMS = (type(None), type(...), int, float, complex, str, bytes, range, np.generic)
ATOMS += (torch.dtype, torch.device, torch.layout, torch.memory_format)  # type: ignore[assignment]
TENSORS = (Tensor, nn.Parameter)

# A leaf's index; (None, type, value) for a fixed value; or (type, keys, items) for a container.
Structure = int | tuple[Any, Any, Any]


class Flattening:
    """`leaves` has the tensors, each once, and the numbers. All else is part of the structure."""

    def __init__(self) -> None:
        self.leaves: list[Any] = []
        self.containers: list[Any] = []
        self._indices: dict[int, int] = {}

    def flatten(self, value: Any) -> Structure:
        kind = type(value)
        if kind in TENSORS:
            index = self._indices.setdefault(id(value), len(self.leaves))
            if index == len(self.leaves):
                self.leaves.append(value)
            return index
        if kind is tuple or kind is list or kind is torch.Size or _is_named_tuple(value):
            keys, items = None, value
        elif kind is dict or (kind is OrderedDict and not vars(value)):
            keys, items = tuple(value), value.values()
            if not all(issubclass(type(key), ATOMS) for key in keys):
                raise Unreadable("it takes or gives a dict whose keys are objects")
        elif kind is int or kind is float or issubclass(kind, (torch.SymInt, torch.SymFloat)):
            self.leaves.append(value)
            return len(self.leaves) - 1
        elif isinstance(value, (*ATOMS, enum.Enum)):
            return None, kind, value
        elif _is_record(value):
            keys, items = tuple(vars(value)), vars(value).values()
        else:
            raise Unreadable(f"it takes or gives an object of type {kind.__name__}")
        self.containers.append(value)
        return kind, keys, tuple([self.flatten(item) for item in items])


def unflatten(structure: Structure, leaves: Sequence[Any]) -> Any:
    if isinstance(structure, int):
        return leaves[structure]
    kind, keys, parts = structure
    if kind is None:
        return parts
    items = [unflatten(part, leaves) for part in parts]
    if keys is None:
        return tuple.__new__(kind, items) if hasattr(kind, "_make") else kind(items)
    if issubclass(kind, dict):
        return kind(zip(keys, items, strict=True))
    record = object.__new__(kind)
    vars(record).update(zip(keys, items, strict=True))
    return record


def _is_named_tuple(value: object) -> bool:
    """Python's, or one of `torch.return_types`."""
    is_named = hasattr(type(value), "_make") or hasattr(type(value), "n_fields")
    return is_named and isinstance(value, tuple) and not getattr(value, "__dict__", None)


def _is_record(value: object) -> bool:
    """A dataclass that is no more than its `__dict__`."""
    bases = type(value).__mro__[:-1]
    are_plain = all(dataclasses.is_dataclass(x) and "__slots__" not in vars(x) for x in bases)
    return hasattr(value, "__dict__") and bool(bases) and are_plain
