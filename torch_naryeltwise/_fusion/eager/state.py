"""Undoes what a call on the example changes in a model, such as a counter or a cache."""

import pickle
import random
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# Puts a part back as it was, and says whether it had changed.
Undo = Callable[[], bool]

_ALL = slice(None)


@contextmanager
def restored_state(pairs: Iterable[tuple[Any, Any]]) -> Iterator[list[Any]]:
    """Each pair is a part to restore, and an equal one that stays as it is.

    Gives a list, which then holds the parts that had changed.
    """
    undos = [(part, undo) for part, twin in pairs for undo in _undos_of(part, twin)]
    changed: list[Any] = []
    try:
        yield changed
    finally:
        changed += [part for part, undo in undos if undo()]


def _undos_of(part: Any, twin: Any) -> Iterator[Undo]:
    if isinstance(part, Tensor):
        if part.layout is torch.strided:
            yield _for_tensor(part, twin)
    elif isinstance(part, (dict, list, set, deque)):
        yield _for_container(part)
    elif isinstance(part, np.ndarray):
        yield _for_value(part.tobytes, lambda _: np.copyto(part, twin))
    elif isinstance(part, (bytearray, array)):
        yield _for_value(partial(part.__getitem__, _ALL), partial(part.__setitem__, _ALL))
    elif isinstance(part, (np.random.RandomState, np.random.BitGenerator)):
        numbers: Any = part
        yield _for_value(
            lambda: pickle.dumps(numbers.__getstate__()),
            lambda state: numbers.__setstate__(pickle.loads(state)),
        )
    elif isinstance(part, random.Random):
        yield _for_value(part.getstate, part.setstate)
    elif isinstance(part, torch.Generator):
        state = part.get_state()
        yield _for_value(lambda: part.get_state().tolist(), lambda _: part.set_state(state))
    if isinstance(getattr(part, "__dict__", None), dict):
        yield _for_container(vars(part))


def _for_value(read: Callable[[], Any], write: Callable[[Any], Any]) -> Undo:
    before = read()

    def undo() -> bool:
        has_changed = bool(read() != before)
        if has_changed:
            write(before)
        return has_changed

    return undo


def _for_container(container: Any) -> Undo:
    contents = dict(container) if isinstance(container, dict) else list(container)

    def identities() -> list[int]:
        items = (*container, *container.values()) if isinstance(container, dict) else container
        return [id(item) for item in items]

    def refill(_: object) -> None:
        container.clear()
        (container.update if isinstance(container, (dict, set)) else container.extend)(contents)

    return _for_value(identities, refill)


def _for_tensor(tensor: Tensor, twin: Tensor) -> Undo:
    # Parameters are too large to keep a third time. Other tensors are compared, since a write
    # through `.data` leaves the version as it was.
    is_parameter = isinstance(tensor, nn.Parameter)
    values = twin if is_parameter else tensor.detach().clone()
    version = 0 if tensor.is_inference() else tensor._version

    def undo() -> bool:
        is_unwritten = tensor.is_inference() or tensor._version == version
        if is_unwritten and (is_parameter or _are_equal(tensor, values)):
            return False
        tensor.data = values.detach().clone()
        return True

    return undo


def _are_equal(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a, b) or (a.shape == b.shape and torch.allclose(a, b, 0, 0, equal_nan=True))
