"""The `forward` of each module in a fused model."""

import copy
import inspect
import warnings
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from itertools import groupby
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling

from ..graph.modes import is_plain_autograd
from ..report import Report
from .cache import GraphCache, Refusal
from .graph import TOO_SMALL, FusedGraph, Miss, build_graph
from .lone_norms import LONE_NORMS, run_lone_norm
from .owner import Owner
from .tracer.call import Call
from .tracer.errors import Untraceable
from .tracer.layers import call_whole, is_called_whole
from .tracer.reach import MODEL_RECORD, OWN_FORWARD
from .tracer.watcher import current_watcher, has_hooks

_UNFIT = Miss("no graph takes this call")
# Asking costs a tenth of a small module's time. So one that has never had a graph asks less often.
_MOST_REFUSALS, _CALLS_BETWEEN_TRIES = 16, 64


class FusedForward:
    """Answers a call with a graph of the whole module, or else with the module's own code.

    In the second case each submodule does the same. So the outermost modules that can be traced are
    fused, and an inner one is traced only once something calls it directly.
    """

    # Its dict stays empty, since `functools.wraps` would copy that into a wrapper.
    __slots__ = ("__dict__", "__weakref__", "_is_norm", "_is_opaque", "_owner", "_refusals")
    __slots__ += ("_runs", "cache", "has_run_alone", "is_root")  # type: ignore[assignment]

    def __init__(self, module: nn.Module, is_root: bool) -> None:
        self.is_root, self.cache = is_root, GraphCache(is_root)
        self._is_opaque = is_called_whole(module)
        self._is_norm = type(module) in LONE_NORMS and not is_root
        self._refusals, self.has_run_alone = 0, False
        self._runs: _Runs | None = None
        self._owner = Owner(module, self._let_go)

    @property
    def module(self) -> nn.Module:
        return self._owner.get()

    def leave(self, attributes: dict[str, Any]) -> None:
        """Takes itself, and the other methods that overrides.py has bound to it, out of these."""
        for name, value in list(attributes.items()):
            is_override = type(value) is MethodType and value.__self__ is self
            if is_override or (name == "forward" and value is self):
                del attributes[name]

    def _let_go(self, attributes: dict[str, Any]) -> None:
        self.leave(attributes)
        # Its snapshots hold what the attributes were.
        self.cache, self._runs = GraphCache(self.is_root), None

    def drop_stale_graphs(self) -> None:
        for forward in (self, *(self._runs.fused if self._runs else ())):
            forward.cache.drop_stale_graphs()

    def own(self) -> Callable[..., Any]:
        module = self.module
        replaced = module.__dict__.get(OWN_FORWARD)
        return MethodType(type(module).forward, module) if replaced is None else replaced

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self._owner.get()
        # Compilers and exporters get the model's own code, which they know best how to treat.
        if is_dynamo_compiling():
            pass
        elif watcher := current_watcher():
            if self._is_opaque and watcher.unwatched is None:
                return call_whole(watcher, self, args, kwargs)
        elif is_compiling() or torch._C._is_tracing():
            pass
        elif module.training:
            _warn_of_training(module)
        elif self._is_norm:
            if (result := self._run_norm(module, args, kwargs)) is not None:
                return result
        elif self._refusals > _MOST_REFUSALS and self._refusals % _CALLS_BETWEEN_TRIES:
            self._refusals += 1
        elif not isinstance(result := self._answer(module, args, kwargs), Miss):
            return result
        # This is `own`, but Dynamo cannot trace the making of a method.
        replaced = getattr(module, OWN_FORWARD) if OWN_FORWARD in module.__dict__ else None
        if replaced is None:
            return type(module).forward(module, *args, **kwargs)
        return replaced(*args, **kwargs)

    def _answer(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = self._read_call(args, kwargs)
        result = self.cache.answer(call, module, self._build) if call else _UNFIT
        is_lasting = result is TOO_SMALL or (result is _UNFIT and self.cache.has_unfit_objects)
        if call and isinstance(refusal := result, Refusal):
            result, is_lasting = _UNFIT, refusal.is_lasting()
            if refusal.suits_dynamo():
                result = self.cache.dynamo.answer(call, module, args, kwargs)
            if isinstance(result, Miss) and (runs := self._runs_around(refusal)):
                return runs(*args, **kwargs)
        is_in_vain = is_lasting and isinstance(result, Miss) and not self.cache.has_served()
        self._refusals = self._refusals + 1 if is_in_vain else 0
        return result

    def _run_norm(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_plain = len(args) == 1 and not kwargs and type(module) in LONE_NORMS
        if not (is_plain and is_plain_autograd()) or OWN_FORWARD in module.__dict__:
            return None
        result = run_lone_norm(module, args[0])
        self.has_run_alone |= result is not None
        return result

    def _build(self, call: Call) -> FusedGraph:
        # The graphs of submodules may never be asked again, and must not keep replaced weights.
        for forward in filter(None, map(forward_of, self.module.modules())):
            forward.drop_stale_graphs()
        cuda_graphs = vars(self.module)[MODEL_RECORD].get("cuda_graphs")
        return build_graph(self.module, self.own(), call, self.is_root, cuda_graphs)

    def try_graph(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether a graph answers this call of the module. No other code of the model runs."""
        module = self.module
        is_direct = module.forward is self and type(module).__call__ is nn.Module.__call__
        is_direct &= not (has_hooks(module) or module.training)
        if is_direct and (call := self._read_call(args, kwargs)):
            return not isinstance(self.cache.answer(call, module, self._build), (Miss, Refusal))
        return False

    def _read_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        """None if no graph can take these arguments."""
        if self._is_opaque or not is_plain_autograd():
            return None
        try:
            return Call(args, kwargs)
        except Untraceable as error:
            self.cache.unfit_arguments = str(error)
            self.cache.has_unfit_objects = error.is_about_code
            return None

    def _runs_around(self, refusal: Refusal) -> "_Runs | None":
        module, child = self.module, refusal.child()
        if type(module) is not nn.Sequential or OWN_FORWARD in vars(module) or child is None:
            return None
        if self._runs is None or self._runs.made_for != [child, *module]:
            self._runs = _Runs(module, child)
        return self._runs

    def describe(self) -> tuple[Report, bool]:
        report, is_covered = self.cache.describe(self.module)
        if self.has_run_alone:
            name = type(self.module).__name__
            report.fused.append(("", name, "its op alone"))
            report.calls["norms", True] += 1
        if self.module.training and self.is_root:
            report.fallen_back.append(("", "its own code", "it is in training mode"))
        for run in self._runs.fused if self._runs and not is_covered else ():
            part, names = run.describe()[0], list(run.module._modules)
            part.replayed = [(f"{names[0]} to {names[-1]}", *row[1:]) for row in part.replayed]
            report.extend(part, "")
        return report, is_covered

    # To code that inspects it, it looks like the method that it replaces.

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.own())

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.own()

    def __getattr__(self, name: str) -> Any:
        if name in (*self.__slots__, "module"):
            raise AttributeError(name)
        return getattr(self.own(), name)

    def __reduce__(self) -> Any:
        """For a reference to the method alone. overrides.py stores the modules."""
        replaced = vars(self.module).get(OWN_FORWARD)
        return partial, (replaced,) if replaced else (type(self.module).forward, self.module)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FusedForward":
        twin = copy.deepcopy(self.module, memo)
        return forward_of(twin) or FusedForward(twin, self.is_root)


def forward_of(module: nn.Module) -> FusedForward | None:
    """That of a fused module, even if other code has since wrapped or replaced it."""
    forward = getattr(vars(module).get("__reduce_ex__"), "__self__", None)
    return forward if type(forward) is FusedForward and forward.module is module else None


def _warn_of_training(module: nn.Module) -> None:
    record = vars(module)[MODEL_RECORD]
    if not record.get("has_warned_of_training"):
        record["has_warned_of_training"] = True
        message = "fuse: in training mode the model's own code runs, and is not fused until eval()"
        warnings.warn(message, stacklevel=5)


class _Runs:
    """A Sequential that cannot be traced as a whole, with each run of plain layers fused alone."""

    def __init__(self, module: nn.Sequential, obstacle: nn.Module) -> None:
        self.made_for = [obstacle, *module]
        self._steps: list[Any] = []
        self.fused: list[FusedForward] = []

        def is_plain(item: tuple[str, Any]) -> bool:
            layer = item[1]
            return not (layer is obstacle or layer._modules or has_hooks(layer))

        for are_plain, group in groupby(module._modules.items(), is_plain):
            layers = OrderedDict(group)
            if are_plain and len(layers) > 1:
                run = nn.Sequential(layers)
                vars(run).update({MODEL_RECORD: vars(module)[MODEL_RECORD], "training": False})
                self.fused.append(FusedForward(run, is_root=False))  # It outlives `run`.
                self._steps.append(self.fused[-1])
            else:
                self._steps += layers.values()

    def __call__(self, input: Any) -> Any:
        for step in self._steps:
            input = step(input)
        return input
