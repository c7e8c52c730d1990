"""A fused model's modules without their overrides, for Dynamo to read.

Dynamo would otherwise trace and guard each `FusedForward`, which takes twice as long. A twin shares
its module's weights and hooks. Other attributes are copied across whenever one side changes them.
"""

import threading
from typing import Any

from torch import nn

from .tracer.reach import MODEL_RECORD, OWN_FORWARD
from .tracer.snapshot import Snapshot

_ABSENT = object()


class PlainTwins:
    """It holds while no module gets other submodules."""

    def __init__(self, root: nn.Module) -> None:
        twins = {module: object.__new__(type(module)) for module in root.modules()}
        self.root, self._lock = twins[root], threading.Lock()
        self._originals, self._twins = Snapshot(), Snapshot()
        self._partners: dict[int, dict[str, Any]] = {}
        for module, twin in twins.items():
            own, copy = vars(module), vars(twin)
            children = type(module._modules)((k, twins.get(x)) for k, x in module._modules.items())  # type: ignore[arg-type]
            copy.update(_without_overrides(own, module is root), _modules=children)
            self._partners |= {id(own): copy, id(copy): own}
            self._originals.add_container(own, "")
            self._twins.add_container(copy, "")

    def before_call(self) -> None:
        while not self._originals.holds():
            with self._lock:
                for own, _ in self._originals.accept_first_change():
                    copy = self._partners[id(own)]
                    plain = _without_overrides(own, copy is vars(self.root))
                    _copy_changes(plain | {"_modules": copy["_modules"]}, dict(copy), copy)
                    self._twins.accept(copy)

    def after_call(self) -> None:
        while not self._twins.holds():
            with self._lock:
                for copy, before in self._twins.accept_first_change():
                    _copy_changes(copy, before, self._partners[id(copy)])


def _without_overrides(attributes: dict[str, Any], is_root: bool) -> dict[str, Any]:
    """A wrapper around the root's `forward` is running already."""
    plain = dict(attributes)
    if plain.pop(MODEL_RECORD, None) is not None and "__reduce_ex__" in plain:
        plain["__reduce_ex__"].__self__.leave(plain)
        if is_root:
            plain.pop("forward", None)
        if OWN_FORWARD in plain and "forward" in attributes:
            plain.setdefault("forward", plain.pop(OWN_FORWARD))
    return plain


def _copy_changes(now: dict[str, Any], before: dict[str, Any], target: dict[str, Any]) -> None:
    target.update({key: x for key, x in now.items() if before.get(key, _ABSENT) is not x})
    for key in before.keys() - now.keys():
        target.pop(key, None)
