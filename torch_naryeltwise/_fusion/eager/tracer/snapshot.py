"""The Python objects and tensors that a trace relied on, as they were then."""

import weakref
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from ...._extension import native

_ABSENT = object()


class Snapshot:
    """Each record opens with the object that it is about. csrc/python/snapshot.cpp reads them."""

    def __init__(self) -> None:
        self._mappings: list[tuple[Any, ...]] = []
        self._sequences: list[tuple[Any, ...]] = []
        self._entries: list[tuple[Any, ...]] = []
        self._attributes: list[tuple[Any, ...]] = []
        self._classes: list[tuple[Any, ...]] = []
        self._tensors: list[tuple[Any, ...]] = []
        self._keys: dict[tuple[int, ...], tuple[Any, ...]] = {}
        self._labels: dict[int, str] = {}
        self.names: set[Hashable] = set()  # that the code uses, for `patch_among`
        self._weights: tuple[Tensor, ...] | None = None
        # These are of the mappings and of the tensors, when they were last found unchanged.
        self._stamp: int | None = None
        self.fingerprint: int | None = None

    def add_container(self, container: Any, label: str) -> None:
        self._labels[id(container)] = label
        if isinstance(container, dict):
            keys, values = tuple(dict.keys(container)), tuple(dict.values(container))
            # Modules of one class share one tuple, which then stays in the cache.
            keys = self._keys.setdefault((*map(id, keys),), keys)
            self._mappings.append((container, keys, values))
            native.watch_dict(container)
            self._stamp = None
            # An OrderedDict keeps its order apart from the dict beneath it.
            if len(keys) < 2 or not isinstance(container, OrderedDict):
                return
        self._sequences.append((container, tuple(container)))

    def add_entry(self, namespace: dict[str, Any], name: str) -> None:
        value = namespace.get(name, _ABSENT)
        self._entries.append((namespace, name) if value is _ABSENT else (namespace, name, value))

    def add_attribute(self, owner: object, name: str) -> None:
        value = getattr(owner, name, _ABSENT)
        self._attributes.append((owner, name) if value is _ABSENT else (owner, name, value))

    def add_class(self, module: object) -> None:
        """The module may own this snapshot, which must then not keep it alive."""
        self._classes.append((weakref.ref(module), type(module)))

    def add_tensor(self, tensor: Tensor, label: str) -> None:
        """Its type, device and layout. Its values and its memory may change."""
        self._labels[id(tensor)] = label
        self._tensors.append((tensor, native.tensor_state(tensor)))
        self._weights = None

    def tensors(self) -> tuple[Tensor, ...]:
        if self._weights is None:
            self._weights = tuple(record[0] for record in self._tensors)
        return self._weights

    def holds(self) -> bool:
        return self._first_change() is None

    def change(self) -> str | None:
        """The name of something that has changed, if anything has."""
        record = self._first_change()
        if record is None:
            return None
        if len(record) > 1 and isinstance(record[1], str):
            return record[1].replace("cell_contents", "a variable of an enclosing function")
        label = self._labels.get(id(record[0]), "a module's class")
        if len(record) == 3 and not label:
            before, now = dict(zip(record[1], record[2], strict=True)), record[0]
            changed = (key for key in {**before, **now} if before.get(key) is not now.get(key))
            return str(next(changed, "an attribute"))
        return label

    def accept(self, mapping: dict[Any, Any]) -> None:
        """Takes its present contents as given."""
        record = mapping, tuple(mapping), tuple(mapping.values())
        self._mappings = [record if x[0] is mapping else x for x in self._mappings]

    def accept_first_change(self) -> list[tuple[dict[Any, Any], dict[Any, Any]]]:
        """For a snapshot of plain dicts alone. Gives that dict, if any, with its old contents."""
        record = self._first_change()
        if record is None:
            return []
        self.accept(record[0])
        return [(record[0], dict(zip(record[1], record[2], strict=True)))]

    def undo_changes(self, chosen: list[Any]) -> list[Any]:
        """Gives these containers their contents back, and says which of them had changed."""
        containers, changed = set(map(id, chosen)), []
        for record in self._mappings:
            if id(record[0]) in containers and native.first_change([record], *[[]] * 5):
                changed.append(record[0])
                record[0].clear()
                for key, value in zip(record[1], record[2], strict=True):
                    record[0][key] = value
        for record in self._sequences:
            container, items = record
            if id(container) in containers and native.first_change([], [record], *[[]] * 4):
                changed.append(container)
                if isinstance(container, OrderedDict):
                    for key in items:
                        container.move_to_end(key)
                else:
                    container.clear()
                    (container.update if isinstance(container, set) else container.extend)(items)
        return changed

    def _first_change(self) -> tuple[Any, ...] | None:
        stamp, fingerprint = native.stamp_of(self._mappings), native.fingerprint(self.tensors())
        mappings = [] if stamp == self._stamp else self._mappings
        tensors = [] if fingerprint == self.fingerprint else self._tensors
        others = self._sequences, self._entries, self._attributes, self._classes
        record = native.first_change(mappings, *others, tensors)
        if record is None:
            self._stamp, self.fingerprint = stamp, fingerprint
        return record
