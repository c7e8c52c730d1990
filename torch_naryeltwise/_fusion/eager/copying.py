"""A copy of a model that is independent of it, where `copy.deepcopy` alone is not or fails."""

import copy
import operator
from collections import OrderedDict
from collections.abc import Container, Iterator
from functools import partial, update_wrapper
from itertools import chain
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, fx, nn
from torch.utils.hooks import RemovableHandle

from ..graph.guards import raise_if_interruption
from .forward import FusedForward, forward_of
from .tracer.reach import contents_of

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_CLOSING_OVER = (FunctionType, MethodType, partial, tuple)
_MODULE_FIELDS = set(vars(nn.Module())) - {"_buffers"}


class ModelCopy:
    def __init__(self, model: nn.Module) -> None:
        self._original = model
        modules = list(model.modules())
        # deepcopy refuses a tensor with a history, such as the weight under weight_norm.
        computed = (x for x in _held_by(modules) if isinstance(x, Tensor) and not x.is_leaf)
        self._copies: dict[int, Any] = {id(x): x.detach().clone() for x in computed}
        # A hook belongs to whoever registered it, so it is not copied with the rest.
        self._hooks = [vars(module)[name] for module in modules for name in _HOOKS]
        # deepcopy would spend half of its time on each module's dozen empty tables.
        values = (value for module in modules for value in vars(module).values())
        empty = (x for x in values if type(x) is OrderedDict and not x)
        self._copies.update({id(table): OrderedDict() for table in chain(self._hooks, empty)})
        self.model: nn.Module = self._deep_copy(modules)
        for module in modules:
            if isinstance(module, fx.GraphModule):
                self._complete(module)
        self._callables: list[Any] = []
        self._functions: dict[FunctionType, FunctionType] = {}
        for table in filter(None, self._hooks):
            self._copies[id(table)].update({key: self._rebound_hook(x) for key, x in table.items()})
        self._rebind(_CLOSING_OVER)
        for parameter in self.model.parameters():
            parameter.requires_grad_(False).grad = None

    def pairs(self) -> list[tuple[Any, Any]]:
        """Each mutable part of the original, with its copy."""
        # deepcopy keeps the objects that it has copied alive in a list under this key.
        parts = chain(self._copies[id(self._copies)], self._hooks)
        return [(part, self._copies[id(part)]) for part in parts]

    def renew_iterators(self) -> None:
        """Copies them again, since nothing can turn back one that a call has advanced."""
        spent = [(x, twin) for x, twin in self.pairs() if _is_builtin_iterator(x)]
        for original, _ in spent:
            self._copies.pop(id(original), None)
        for original, twin in spent:
            self._copies[id(twin)] = copy.deepcopy(original, self._copies)
        if spent:
            self._functions.clear()
            self._rebind({*_CLOSING_OVER, *(type(twin) for _, twin in spent)})

    def may_reach_the_original(self) -> bool:
        """Whether the copy's code knows a part of the original from outside, as by a global."""
        classes = {base for module in self.model.modules() for base in type(module).__mro__}
        methods = (x for kind in classes - {nn.Module} for x in vars(kind).values())
        known = (x for owner in (*self._callables, *methods) for x in _known_to(owner))
        tables = (x.hooks_dict_ref() if isinstance(x, RemovableHandle) else x for x in known)
        return any(id(value) in self._copies for value in tables)

    def name_of(self, part: object) -> str:
        """For a part of the original."""
        for module in self._original.modules():
            for name, value in (*vars(module).items(), *module._buffers.items()):
                if value is part:
                    return f"{type(module).__name__}.{name}"
        return f"a {type(part).__name__}"

    def _deep_copy(self, modules: list[nn.Module]) -> Any:
        seeds = dict(self._copies)
        try:
            return copy.deepcopy(self._original, self._copies)
        except Exception as error:
            raise_if_interruption(error)
            culprit = _uncopyable_attribute(self._original, seeds | {id(m): m for m in modules})
            message = f"fuse: it copies the model, but cannot copy {culprit}: {error}"
            raise TypeError(message) from error

    def _complete(self, module: nn.Module) -> None:
        """A GraphModule copies itself without its mode, its hooks and its other attributes."""
        twin = self._copies[id(module)]
        twin.eval()
        lost = vars(module).keys() - (vars(twin).keys() - vars(nn.Module()).keys())
        vars(twin).update({name: copy.deepcopy(vars(module)[name], self._copies) for name in lost})

    def _rebind(self, kinds: Container[type]) -> None:
        """Among attributes and items. deepcopy leaves a lambda closed over the original's parts."""
        for _, part in self.pairs():
            places: Any = part if isinstance(part, (dict, list)) else getattr(part, "__dict__", {})
            items = places.items() if isinstance(places, dict) else enumerate(places)
            for key, value in [item for item in items if type(item[1]) in kinds]:
                if (rebound := self._rebound(value)) is not value:
                    places[key] = rebound

    def _rebound_hook(self, hook: Any) -> Any:
        owner = hook.__self__ if isinstance(hook, MethodType) else hook
        # An object that fills one of the model's own containers works for the model.
        held = getattr(owner, "__dict__", {}).values()
        if any(isinstance(x, (dict, list)) and id(x) in self._copies for x in held):
            copy.deepcopy(owner, self._copies)
        self._callables.append(self._rebound(hook))
        return self._callables[-1]

    def _rebound(self, value: Any) -> Any:
        """With the copy's parts in place of the original's. All else stays shared."""
        kind = type(value)
        if kind is FusedForward and id(value.module) in self._copies:
            return forward_of(self._copies[id(value.module)]) or value
        if kind not in _CLOSING_OVER:
            return self._copies.get(id(value), value)
        if kind is FunctionType:
            return self._rebound_function(value)
        if kind is MethodType:
            parts = value.__func__, value.__self__
            return value if (new := self._rebound(parts)) is parts else MethodType(*new)
        if kind is partial:
            given = value.func, value.args, tuple(value.keywords.items())
            new = self._rebound(given)
            return value if new is given else partial(new[0], *new[1], **dict(new[2]))
        items = tuple(map(self._rebound, value))
        return value if all(map(operator.is_, items, value)) else items

    def _rebound_function(self, function: FunctionType) -> FunctionType:
        if function in self._functions:
            return self._functions[function]
        self._functions[function] = function  # It may refer to itself.
        cells = tuple(map(self._rebound_cell, function.__closure__ or ()))
        own = function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
        defaults = self._rebound(own)
        if defaults is not own or not all(map(operator.is_, cells, function.__closure__ or ())):
            result = FunctionType(function.__code__, function.__globals__, None, defaults[0], cells)
            result.__kwdefaults__ = dict(defaults[1]) or None
            update_wrapper(result, function)
            del result.__wrapped__  # type: ignore[attr-defined]
            vars(result).update({name: self._rebound(x) for name, x in vars(function).items()})
            self._functions[function] = result
        self._callables.append(self._functions[function])
        return self._functions[function]

    def _rebound_cell(self, cell: CellType) -> CellType:
        for value in contents_of(cell):
            if (rebound := self._rebound(value)) is not value:
                return CellType(rebound)
        return cell


def _is_builtin_iterator(value: object) -> bool:
    return isinstance(value, Iterator) and not hasattr(value, "__dict__")


def _held_by(modules: list[nn.Module]) -> Iterator[Any]:
    """Their attributes, and what plain containers and records among those hold."""
    seen: set[int] = set()
    pending = [vars(m)[name] for m in modules for name in vars(m).keys() - _MODULE_FIELDS]
    while pending:
        value = pending.pop()
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (dict, list, tuple)):
            if len(value) and id(value) not in seen:
                seen.add(id(value))
                pending += value.values() if isinstance(value, dict) else value
        elif hasattr(value, "__dict__") and not (callable(value) or isinstance(value, ModuleType)):
            pending.append(vars(value))


def _known_to(owner: Any) -> Iterator[Any]:
    """What a function names, or what the object behind a hook holds."""
    if isinstance(owner, MethodType):
        yield from _known_to(owner.__func__)
        yield from getattr(owner.__self__, "__dict__", {}).values()
    elif isinstance(owner, partial):
        yield from _known_to(owner.func)
    elif isinstance(owner, FunctionType):
        yield from (owner.__globals__.get(name) for name in owner.__code__.co_names)
        yield from (value for cell in owner.__closure__ or () for value in contents_of(cell))
    elif callable(owner) and not isinstance(owner, type):
        yield from getattr(owner, "__dict__", {}).values()


def _uncopyable_attribute(model: nn.Module, shared: dict[int, Any]) -> str:
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            try:
                copy.deepcopy(value, shared)
            except Exception:
                return f"its attribute {f'{path}.{name}'.lstrip('.')}"
    return f"this {type(model).__name__}"
