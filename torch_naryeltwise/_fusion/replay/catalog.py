"""The CUDA graphs of one function: which there are, and when another is due."""

import weakref
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

from ..graph.guards import raise_if_interruption
from ..report import Row

# None is ever given up for another, since a memory pool does not shrink when a graph goes.
MOST_REPLAYS = 16
# Sizes are captured when they come back this soon, so a sweep over sizes takes no places.
_RECENT_SIZES = 16
# A capture takes as long as a few calls. Each costs a credit, and replays earn credit back.
_MOST_CREDIT, _CREDIT_FOR_A_REPLAY = 64.0, 1 / 16


class _Family:
    """Those for one set of weights. A call that is not replayed has the reason in their place."""

    def __init__(self) -> None:
        self.captured: dict[Hashable, Any] = {}
        self.recent: deque[Hashable] = deque(maxlen=_RECENT_SIZES)


class Catalog:
    """A CUDA graph reads the weights where they lie, so new values need no new one. `addresses`
    stands for those places, and `key` for all else. Changes need the GPU's lock."""

    def __init__(self, most_models: int) -> None:
        self.credit = _MOST_CREDIT
        self._remarks: list[str] = []
        self._families: dict[Hashable, _Family] = {}
        self._most_models = most_models

    def find(self, addresses: Hashable, key: Hashable) -> Any:
        """The captured call, the reason why there will be none, or None."""
        found = self.entry(addresses, key)
        if found is None or type(found) is str:
            return found
        if found.is_dropped():
            return None
        self.credit = min(self.credit + _CREDIT_FOR_A_REPLAY, _MOST_CREDIT)
        return found

    def entry(self, addresses: Hashable, key: Hashable) -> Any:
        """The same, but also a captured call that has been dropped."""
        family = self._families.get(addresses)
        return family and family.captured.get(key)

    def is_due(self, addresses: Hashable, key: Hashable, sizes: Hashable) -> bool:
        """Notes that a call of these sizes has found no graph."""
        if addresses not in self._families and len(self._families) >= self._most_models:
            self.forget(next(iter(self._families)))
        family = self._families.setdefault(addresses, _Family())
        has_come_back = key in family.captured or sizes in family.recent
        if not has_come_back:
            family.recent.append(sizes)
        elif key not in family.captured and len(family.captured) >= MOST_REPLAYS:
            self.note("full, so further sizes are not replayed")
        elif self.credit < 1:
            self.credit += _CREDIT_FOR_A_REPLAY**2
            self.note("it has had to be captured again too often")
        else:
            return True
        return False

    def add(self, addresses: Hashable, key: Hashable, capture: Callable[[], Any]) -> Any:
        """`capture` may also give a reason not to. This gives the captured call, or None."""
        self.credit -= 1
        try:
            found = capture()
        except Exception as error:
            raise_if_interruption(error)
            found = f"a capture failed: {str(error).partition(chr(10))[0]}"
        self._families.setdefault(addresses, _Family()).captured[key] = found
        if type(found) is str:
            self.note(found)
            return None
        return found

    def end_with(self, owner: object, addresses: Hashable) -> None:
        """Dynamo keeps a function long after the model whose weights it has read."""
        weakref.finalize(owner, _forget, weakref.ref(self), addresses).atexit = False

    def discard(self, addresses: Hashable, key: Hashable) -> None:
        self._families[addresses].captured.pop(key)

    def forget(self, addresses: Hashable) -> None:
        self._families.pop(addresses, None)

    def clear(self) -> None:
        self._families = {}

    def note(self, remark: str) -> None:
        """Keeps the last few reasons why some call was not replayed."""
        if remark not in self._remarks:
            self._remarks = [*self._remarks, remark][-3:]

    def describe(self) -> Row:
        entries = [x for family in list(self._families.values()) for x in family.captured.values()]
        count = sum(type(x) is not str and not x.is_dropped() for x in entries)
        return "", str(count), "; ".join(self._remarks) or "-"


def _forget(reference: Callable[[], Catalog | None], addresses: Hashable) -> None:
    if catalog := reference():
        catalog.forget(addresses)
