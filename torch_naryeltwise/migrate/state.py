"""What a model holds beside its submodules, and how to undo what a call changes there."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from logging import Handler, Logger
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

_NO_RECORDS = (Tensor, ModuleType, Logger, Handler)
_MODULE_FIELDS = set(vars(nn.Module())) - {"_buffers"}


def holdings(owner: nn.Module) -> Iterator[Any]:
    """Each module's dict of attributes, and each tensor and mutable container below those."""
    yield from (tables := [vars(module) for module in owner.modules()])
    seen: set[int] = set()
    pending = [table[name] for table in tables for name in table.keys() - _MODULE_FIELDS]
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, (Tensor, dict, list, set, deque)):
            yield value
        if isinstance(value, (dict, list, set, deque, tuple)):
            pending += value.values() if isinstance(value, dict) else value
        # Records count, but not a logger, which leads to all the others.
        elif hasattr(value, "__dict__") and not (callable(value) or isinstance(value, _NO_RECORDS)):
            pending.append(vars(value))


@contextmanager
def restored_state(owner: nn.Module) -> Iterator[None]:
    held = list(holdings(owner))
    tensors = [(x, x.clone()) for x in held if isinstance(x, Tensor) and x.layout == torch.strided]
    containers = [(x, _contents(x)) for x in held if not isinstance(x, Tensor)]
    try:
        yield
    finally:
        for tensor, values in tensors:
            if not torch.equal(tensor, values):
                tensor.data = tensor.data.copy_(values) if tensor.shape == values.shape else values
        for container, before in containers:
            if [*map(id, _contents(container))] != [*map(id, before)]:
                container.clear()
                if isinstance(container, dict):
                    container.update(zip(before[::2], before[1::2], strict=True))
                else:
                    (container.update if isinstance(container, set) else container.extend)(before)


def _contents(container: Any) -> list[Any]:
    """A dict's keys and values alternate."""
    is_dict = isinstance(container, dict)
    return [part for item in container.items() for part in item] if is_dict else list(container)
