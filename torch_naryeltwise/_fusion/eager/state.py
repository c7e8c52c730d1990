"""Undoes what a call on the example changes in a model, such as a counter or a cache."""

import pickle
import random
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .tracer.builtin_calls import CONTAINERS
from .tracer.snapshot import Snapshot

# Puts a part back as it was, and says whether it had changed.
Undo = Callable[[], bool]

_ALL = slice(None)


@contextmanager
def restored_state(pairs: list[tuple[Any, Any]]) -> Iterator[list[Any]]:
    """Each pair is a part to restore, and an equal one that stays as it is.

    Gives a list, which then holds the parts that had changed.
    """
    undos = [(part, undo) for part, twin in pairs if (undo := _undo_of(part, twin))]
    owners = {id(vars(x)): x for x, _ in pairs if isinstance(getattr(x, "__dict__", None), dict)}
    containers = [*(x for x, _ in pairs if isinstance(x, CONTAINERS)), *map(vars, owners.values())]
    snapshot, changed = Snapshot(), list[Any]()
    for container in containers:
        snapshot.add_container(container, "")
    try:
        yield changed
    finally:
        changed += [part for part, undo in undos if undo()]
        changed += [owners.get(id(x), x) for x in snapshot.undo_changes(containers)]


def _undo_of(part: Any, twin: Any) -> Undo | None:
    if isinstance(part, Tensor) and part.layout is torch.strided:
        return _for_tensor(part, twin)
    if isinstance(part, np.ndarray):
        return _for_value(part.tobytes, lambda _: np.copyto(part, twin))
    if isinstance(part, (bytearray, array)):
        return _for_value(partial(part.__getitem__, _ALL), partial(part.__setitem__, _ALL))
    if isinstance(part, (np.random.RandomState, np.random.BitGenerator)):
        numbers: Any = part
        return _for_value(
            lambda: pickle.dumps(numbers.__getstate__()),
            lambda state: numbers.__setstate__(pickle.loads(state)),
        )
    if isinstance(part, torch.Generator):
        state = part.get_state()
        return _for_value(lambda: part.get_state().tolist(), lambda _: part.set_state(state))
    return _for_value(part.getstate, part.setstate) if isinstance(part, random.Random) else None


def _for_value(read: Callable[[], Any], write: Callable[[Any], Any]) -> Undo:
    before = read()

    def undo() -> bool:
        has_changed = bool(read() != before)
        if has_changed:
            write(before)
        return has_changed

    return undo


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
