"""Finds all that the traced code can read, and puts it into a snapshot before that code runs.

Code reaches an object through names: those of its globals and of attributes. So the search starts
at the module, and goes on below an attribute once a function that has that name has been entered.
It may find more than the code really reads, but not less.
"""

import builtins
import enum
import functools
import gc
import logging
import operator
import re
import types
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .builtin_calls import CONTAINERS, HIDING_CALLERS, is_harmless, is_tensor_call
from .bytecode import Summary
from .errors import Patched, Unreadable
from .patches import patch_among
from .snapshot import Snapshot
from .structures import ATOMS, TENSORS

# The attributes in which a fused module keeps its first `forward`, and what its model shares.
OWN_FORWARD, MODEL_RECORD = "_unfused_forward", "_fusion_record"

_STATELESS: tuple[Any, ...] = (*ATOMS, slice, re.Pattern, np.dtype, np.ufunc, torch.finfo)
_STATELESS += (operator.itemgetter, types.NotImplementedType)
_STATELESS += tuple(kind for name, kind in vars(types).items() if name.endswith("DescriptorType"))
# NumPy's functions are pure, but for those of np.random, which are of another type.
_STATELESS += (type(np.prod),)
# The objects of these packages hold no setting of a model.
_IGNORED_HOMES = ("typing.", "typing_extensions.", "torch._ops.", "torch._VF.", "torch.fx.")
_IGNORED_HOMES += ("torch_naryeltwise._fusion.",)  # type: ignore[assignment]
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_MODULE_FIELDS = {*vars(nn.Module()), MODEL_RECORD}
_HEAP_TYPE = 1 << 9
_for_each_class: Callable[[Any], Callable[[type], bool]] = functools.lru_cache(1024)


class Reach:
    def __init__(self) -> None:
        self.snapshot = Snapshot()
        self.tensors: set[int] = set()
        self.containers: list[Any] = []  # that the code can write into
        self._storages: set[int] = set()
        self._seen: dict[int, object] = {}
        # An `Activation` and an enum are read by code that is not examined.
        self._names = {"forward", OWN_FORWARD, "parameters", "_value_"}
        self._has_computed_names = False
        self._behind_name: dict[str, list[object]] = defaultdict(list)
        self._behind_code: dict[int, list[Any]] = defaultdict(list)
        self._entered: set[int] = set()
        self._python_modules: list[ModuleType] = []
        self._pending: list[tuple[Any, str]] = []

    def __contains__(self, value: object) -> bool:
        return id(value) in self._seen

    def shares_memory(self, tensor: Tensor) -> bool:
        return tensor.layout is torch.strided and tensor.untyped_storage()._cdata in self._storages

    def add(self, value: object, label: str = "") -> None:
        self._pending.append((value, label))
        self._search()

    def use(self, *names: Hashable) -> None:
        self.snapshot.names.update(names)
        if patch := patch_among(self.snapshot.names):
            raise Patched(patch, self.snapshot.names)

    def enter(self, code: CodeType, summary: Summary, namespace: dict[str, Any]) -> None:
        """For a function that is about to run with these globals."""
        self.use(code, *summary.names)
        self._entered.add(id(code))
        for function in self._behind_code.pop(id(code), ()):
            self._open_function(function)
        for name in summary.globals:
            if name in namespace:
                self.snapshot.add_entry(namespace, name)
            self._pending.append((namespace.get(name, vars(builtins).get(name)), name))
        names = list(summary.names)
        is_generated = code.co_filename.startswith("<eval_with_key>")  # torch.fx spells names out.
        if {"getattr", "__getattribute__"} & {*code.co_names} and not is_generated:
            self._has_computed_names = True
            names += filter(self._is_named, self._behind_name)
        for name in names:
            self._pending += ((value, name) for value in self._behind_name.pop(name, ()))
            if name not in self._names:
                self._names.add(name)
                for module in self._python_modules:
                    self._open_global(module, name)
        self._search()

    def _search(self) -> None:
        while self._pending:
            value, label = self._pending.pop()
            if label not in ("", "getattr") and id(value) in HIDING_CALLERS:
                raise Unreadable(f"it uses {value.__name__}, which can act unseen")
            if id(value) not in self._seen and not _is_stateless(type(value)):
                self._seen[id(value)] = value
                self._open(value, label)

    def _open(self, value: Any, label: str) -> None:
        kind = type(value)
        if issubclass(kind, nn.Module):
            self._open_module(value)
        elif issubclass(kind, Tensor):
            self._open_tensor(value, label)
        elif kind in (FunctionType, MethodType):
            self._await_code(value, label)
        elif kind is BuiltinFunctionType:
            if isinstance(value.__self__, CONTAINERS):
                self._pending.append((value.__self__, label))
        elif issubclass(kind, type):
            self._open_class(value)
        elif issubclass(kind, ModuleType):
            self._python_modules.append(value)
            self._pending.append((kind, label))
            for name in self._names:
                self._open_global(value, name)
        elif kind in (staticmethod, classmethod):
            self._pending.append((value.__func__, label))
        elif issubclass(kind, property):
            self._pending.append((value.fget, label))
        elif kind is functools.partial and _shows_its_effects(value.func):
            self._pending += ((part, label) for part in (value.func, value.args, value.keywords))
        elif issubclass(kind, logging.Logger):  # A call into it stops the trace.
            for part in (vars(value), value.handlers, value.filters, *map(vars, value.handlers)):
                self.snapshot.add_container(part, "a logger")
            self._add_named("parent", value.parent)
        elif _is_transparent(kind):
            self._open_object(value, label)
        else:
            raise Unreadable(f"it may use {label}, a {kind.__name__} whose state is hidden")

    def _open_object(self, value: Any, label: str) -> None:
        if isinstance(value, CONTAINERS):
            self.containers.append(value)
            self.snapshot.add_container(value, label)
        if isinstance(value, (*CONTAINERS, tuple, frozenset)):
            items = [*value, *dict.values(value)] if isinstance(value, dict) else value
            self._pending += ((item, label) for item in items)
        if type(value).__flags__ & _HEAP_TYPE:
            self._pending.append((type(value), ""))
            for slot in ("__class__", *_slots_of(type(value))):
                self.snapshot.add_attribute(value, slot)
                self._add_named(slot, getattr(value, slot, None))
        if type(value).__dictoffset__:
            self.snapshot.add_attribute(value, "__dict__")
            self._open_attributes(vars(value))
        if isinstance(value, types.SimpleNamespace):  # Its repr and its == read these unnamed.
            nested = (x for x in vars(value).values() if isinstance(x, (*CONTAINERS, type(value))))
            self._pending += ((item, label) for item in nested)

    def _open_attributes(self, attributes: dict[str, Any]) -> None:
        self.snapshot.add_container(attributes, "")
        for name, value in attributes.items():
            self._add_named(name, value)

    def _open_module(self, module: nn.Module) -> None:
        attributes, snapshot = vars(module), self.snapshot
        snapshot.add_container(attributes, "")
        snapshot.add_class(module)
        self._pending.append((type(module), ""))
        for name in _REGISTRIES:
            snapshot.add_container(attributes[name], "")
            self._pending += ((value, key) for key, value in attributes[name].items())
        self._seen[id(module._modules)] = module._modules
        # Code that names one of these may also write into it.
        self._add_named("_parameters", module._parameters)
        self._add_named("_buffers", module._buffers)
        for name in attributes.keys() - _MODULE_FIELDS:
            self._add_named(name, attributes[name])

    def _open_tensor(self, tensor: Tensor, label: str) -> None:
        """Other kinds of tensors are left out, so that using one stops the trace."""
        if type(tensor) in TENSORS and tensor.layout is torch.strided and not tensor.is_nested:
            self.tensors.add(id(tensor))
            self._storages.add(tensor.untyped_storage()._cdata)
            self.snapshot.add_tensor(tensor, label)
            if vars(tensor):
                self._open_attributes(vars(tensor))

    def _open_class(self, kind: type) -> None:
        if kind.__flags__ & _HEAP_TYPE and kind not in (nn.Module, Tensor):
            (attributes,) = gc.get_referents(vars(kind))  # the dict behind the read-only view
            self.snapshot.add_container(attributes, f"an attribute of {kind.__name__}")
            self._pending += ((base, "") for base in (*kind.__bases__, type(kind)))
            for name, value in vars(kind).items():
                # Python calls special methods without their names.
                if isinstance(value, (FunctionType, staticmethod, classmethod, property)):
                    self._pending.append((value, name))
                else:
                    self._add_named(name, value)

    def _open_global(self, module: ModuleType, name: str) -> None:
        namespace = vars(module)
        is_torch = namespace["__name__"].partition(".")[0] == "torch"
        # PyTorch has many names by chance, but keeps its settings behind functions.
        kinds = FunctionType, BuiltinFunctionType, ModuleType, type
        if not is_torch or isinstance(namespace.get(name), kinds):
            self.snapshot.add_entry(namespace, name)
            self._pending.append((namespace.get(name), name))

    def _await_code(self, function: Any, label: str) -> None:
        # A method in Cython has code too, but never has a frame.
        if type(getattr(function, "__func__", function)) is not FunctionType:
            self._pending += [(function.__func__, label), (function.__self__, label)]
        elif id(function.__code__) in self._entered:
            self._open_function(function)
        else:
            self._behind_code[id(function.__code__)].append(function)
        if type(function) is FunctionType and vars(function):
            self._open_attributes(vars(function))

    def _open_function(self, function: Any) -> None:
        if isinstance(function, MethodType):
            self._pending += [(function.__func__, ""), (function.__self__, "a method's object")]
            return
        self.snapshot.add_attribute(function, "__code__")  # Notebooks reload code in place.
        for name in ("__defaults__", "__kwdefaults__"):
            self.snapshot.add_attribute(function, name)
            self._pending.append((getattr(function, name), "a default"))
        cells = function.__closure__ or ()
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            for value in contents_of(cell):
                self.snapshot.add_attribute(cell, "cell_contents")
                self._pending.append((value, name))

    def _add_named(self, name: str, value: object) -> None:
        if not _is_stateless(type(value)):
            if self._is_named(name):
                self._pending.append((value, name))
            else:
                self._behind_name[name].append(value)

    def _is_named(self, name: str) -> bool:
        is_ordinary = not (name.startswith("__") or name == "_abc_impl")
        return name in self._names or (self._has_computed_names and is_ordinary)


@_for_each_class
def _is_stateless(kind: type) -> bool:
    home = "" if issubclass(kind, nn.Module) else kind.__module__
    if issubclass(kind, (str, int, float)) and kind.__dictoffset__:
        return issubclass(kind, enum.Enum)
    is_annotation = home == "types" and kind.__name__ in ("GenericAlias", "UnionType")
    return issubclass(kind, _STATELESS) or is_annotation or f"{home}.".startswith(_IGNORED_HOMES)


def contents_of(cell: CellType) -> Iterator[Any]:
    """Its one value, or nothing if it is empty."""
    with suppress(ValueError):
        yield cell.cell_contents


def _shows_its_effects(function: object) -> bool:
    """A builtin that `partial` calls is hidden from the watcher."""
    is_builtin = isinstance(function, BuiltinFunctionType)
    return not is_builtin or is_tensor_call(function) or is_harmless(function)


@_for_each_class
def _is_transparent(kind: type) -> bool:
    """Whether an instance has no state beyond its items and attributes."""
    known = (object, types.SimpleNamespace, tuple, frozenset, torch.Size, *CONTAINERS)

    def is_written_in_python(base: type) -> bool:
        wrappers = (x for x in vars(base).values() if isinstance(x, types.WrapperDescriptorType))
        has_c_methods = any(x.__objclass__ is base for x in wrappers)
        has_c_state = isinstance(vars(base).get("__new__"), BuiltinFunctionType)
        return bool(base.__flags__ & _HEAP_TYPE) and not (has_c_methods or has_c_state)

    return all(base in known or is_written_in_python(base) for base in kind.__mro__)


def _slots_of(kind: type) -> list[str]:
    members = (x for base in kind.__mro__ if "__slots__" in vars(base) for x in vars(base).items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]
