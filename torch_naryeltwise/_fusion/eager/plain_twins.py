"""A fused model's modules without their overrides, for Dynamo to read.

Dynamo would otherwise trace and guard each `FusedForward`, which takes twice as long. A twin shares
its module's weights and hooks. Other attributes are copied across whenever one side changes them.
"""

import gc
import threading
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from .compiled_models import unwrapped
from .tracer.reach import MODEL_RECORD, OWN_FORWARD
from .tracer.snapshot import Snapshot
from .tracer.structures import ATOMS

_ABSENT = object()
_MODULE_FIELDS = set(vars(nn.Module()))
_DEEPEST_SEARCH = 4


class PlainTwins:
    """It holds while no module gets other submodules, or another class."""

    def __init__(self, root: nn.Module) -> None:
        modules = [module for module in root.modules() if module is unwrapped(module)]
        twins = {id(module): object.__new__(type(module)) for module in modules}
        self._twin_of = {id(x): twins[id(unwrapped(x))] for x in root.modules()}
        self.root, self._lock = self._twin_of[id(root)], threading.Lock()
        self._originals, self._twins = Snapshot(), Snapshot()
        self._partners: dict[int, dict[str, Any]] = {}
        self._are_faithful = True
        for module in modules:
            own, copy = vars(module), vars(self._twin_of[id(module)])
            children = ((name, self._twin_of.get(id(x))) for name, x in module._modules.items())
            copy["_modules"] = type(module._modules)(children)
            self._partners |= {id(own): copy, id(copy): own}
            self._fill(copy, own)
            self._originals.add_container(own, "")
            self._twins.add_container(copy, "")

    def before_call(self) -> bool:
        """False if the code could tell a twin from its module, as by a list of layers."""
        while not self._originals.holds():
            with self._lock:
                for own, _ in self._originals.accept_first_change():
                    self._fill(copy := self._partners[id(own)], own)
                    self._twins.accept(copy)
        return self._are_faithful

    def _fill(self, copy: dict[str, Any], own: dict[str, Any]) -> None:
        plain = _without_overrides(own, copy is vars(self.root)) | {"_modules": copy["_modules"]}
        for name in plain.keys() - _MODULE_FIELDS:
            value = plain[name]
            if type(value) is MethodType and id(value.__self__) in self._twin_of:
                plain[name] = MethodType(value.__func__, self._twin_of[id(value.__self__)])
            elif self._reaches_a_module(value, _DEEPEST_SEARCH):
                self._are_faithful = False
        _copy_changes(plain, dict(copy), copy)

    def _reaches_a_module(self, value: Any, depth: int) -> bool:
        if id(value) in self._twin_of:
            return True
        if not depth or isinstance(value, (*ATOMS, Tensor, type, ModuleType)):
            return False
        # A function's globals would lead to all that there is.
        is_function = isinstance(value, FunctionType)
        parts = value.__closure__ or () if is_function else gc.get_referents(value)
        return any(self._reaches_a_module(part, depth - 1) for part in parts)

    def after_call(self) -> None:
        while not self._twins.holds():
            with self._lock:
                for copy, before in self._twins.accept_first_change():
                    _copy_changes(copy, before, self._partners[id(copy)])
            self.before_call()  # Otherwise a return to the old value would look like no change.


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
