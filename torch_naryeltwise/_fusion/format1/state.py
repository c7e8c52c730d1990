"""What a model holds beside its submodules, and whether a call changes it."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from .library import is_library_module

_MODULE_FIELDS = set(vars(nn.Module())) - {"_buffers"}


def holdings(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Each tensor and mutable container below an attribute, with the attribute's name."""
    seen: set[int] = set()
    for name in vars(module).keys() - _MODULE_FIELDS:
        pending = [vars(module)[name]]
        while pending:
            value = pending.pop()
            if id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, (Tensor, dict, list, set, deque)):
                yield name, value
            if isinstance(value, (dict, list, set, deque, tuple)):
                pending += value.values() if isinstance(value, dict) else value
            elif _is_record(value):
                pending.append(vars(value))


def _is_record(value: object) -> bool:
    """Such as a dataclass or a namespace. A logger leads to all the others, which do change."""
    is_foreign = callable(value) or isinstance(value, (Tensor, ModuleType))
    return hasattr(value, "__dict__") and not is_foreign and type(value).__module__ != "logging"


@contextmanager
def restored_state(owner: nn.Module) -> Iterator[list[str]]:
    """Undoes what the block changes in `owner`. Gives a list that then names those attributes."""
    # Of PyTorch's own modules only the buffers count: weight_norm assigns a weight in each call.
    attributes = {m: dict(vars(m)) for m in owner.modules() if not is_library_module(m)}
    saved = [
        (f"{type(module).__name__}.{name}", value, _contents(value))
        for module in owner.modules()
        for name, value in holdings(module)
        if module in attributes or name == "_buffers"
    ]
    changed: list[str] = []
    assign = nn.Module.__setattr__

    # An assignment counts even if the value is the same, since it may differ for other inputs.
    def note_and_assign(module: nn.Module, name: str, value: Any) -> None:
        if module in attributes:
            changed.append(f"{type(module).__name__}.{name}")
        assign(module, name, value)

    try:
        with patch.object(nn.Module, "__setattr__", note_and_assign):
            yield changed
    finally:
        for module, before in attributes.items():
            _restore(vars(module), before)
        changed += [name for name, value, contents in saved if _restore(value, contents)]


def _contents(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _version(value), value.detach().clone()
    return dict(value) if isinstance(value, dict) else list(value)


def _restore(value: Any, contents: Any) -> bool:
    """Whether there was a change."""
    if isinstance(value, Tensor):
        return _restore_tensor(value, *contents)
    if _identities(value) == _identities(contents):
        return False
    value.clear()
    (value.update if isinstance(value, (dict, set)) else value.extend)(contents)
    return True


def _restore_tensor(tensor: Tensor, version: int, values: Tensor) -> bool:
    # A write through `.data` leaves the version as it was.
    if _version(tensor) == version and _has_values(tensor, values):
        return False
    tensor.data = values
    return True


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _has_values(tensor: Tensor, values: Tensor) -> bool:
    if tensor.layout != torch.strided or torch.equal(tensor, values):
        return True
    return tensor.shape == values.shape and torch.allclose(tensor, values, 0, 0, equal_nan=True)


def _identities(container: Any) -> list[int]:
    parts = (*container, *container.values()) if isinstance(container, dict) else container
    return [id(part) for part in parts]
