"""The `forward` of each module in a fused model."""

import copy
import inspect
import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from itertools import groupby
from types import FrameType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.utils._pytree import tree_leaves

from ..capture.call import Call
from ..capture.errors import Untraceable
from ..capture.layers import call_whole, is_called_whole
from ..capture.reach import MODEL_RECORD, OWN_FORWARD
from ..capture.watcher import current_watcher, has_hooks
from ..report import Report
from .cache import GraphCache, Refusal
from .graph import FusedGraph, Miss, build_graph


class FusedForward:
    """Answers a call with a graph of the whole module, or else with the module's own code.

    In the second case each submodule does the same. So the outermost modules that can be traced are
    fused, and an inner one is traced only once something calls it directly.
    """

    def __init__(self, module: nn.Module, is_whole_model: bool) -> None:
        self.module, self.is_whole_model = module, is_whole_model
        self.cache = GraphCache(module, self._build)
        self._is_called_whole = is_called_whole(module)
        self._runs: _Runs | None = None

    def own(self) -> Callable[..., Any]:
        replaced = self.module.__dict__.get(OWN_FORWARD)
        return MethodType(type(self.module).forward, self.module) if replaced is None else replaced

    def _call_own(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Without `own`, since Dynamo cannot trace the making of a method."""
        replaced = (
            getattr(self.module, OWN_FORWARD) if OWN_FORWARD in self.module.__dict__ else None
        )
        if replaced is None:
            return type(self.module).forward(self.module, *args, **kwargs)
        return replaced(*args, **kwargs)

    def _build(self, call: Call) -> FusedGraph:
        cuda_graphs = vars(self.module)[MODEL_RECORD].get("cuda_graphs", False)
        return build_graph(self.module, self.own(), call, self.is_whole_model, cuda_graphs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Compilers and exporters get the model's own code, which they know best how to treat.
        if is_dynamo_compiling():
            if not self.is_whole_model:
                return self._call_own(args, kwargs)
            with torch.no_grad():
                return self._call_own(args, kwargs)
        if watcher := current_watcher():
            if self._is_called_whole and watcher.unwatched is None:
                return call_whole(watcher, self.module, args, kwargs)
        elif not (is_compiling() or torch._C._is_tracing()):
            if not torch.is_grad_enabled():
                return self._answer(args, kwargs)
            # Inside another fused call, only the model itself can have switched gradients on.
            if not _is_below_a_fused_call(sys._getframe(1)):
                self._warn_of_gradients(args, kwargs)
                # `no_grad` ends in Python code, where a KeyboardInterrupt would leave them off.
                try:
                    torch._C._set_grad_enabled(False)
                    return self._answer(args, kwargs)
                finally:
                    torch._C._set_grad_enabled(True)
        return self._call_own(args, kwargs)

    def _answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = self._read_call(args, kwargs)
        if call is not None:
            result = self.cache.answer(call)
            if not isinstance(result, (Miss, Refusal)):
                return result
            if isinstance(result, Refusal) and (runs := self._runs_around(result)):
                return runs(*args, **kwargs)
        return self._call_own(args, kwargs)

    def try_graph(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether a graph answers this call of the module. No other code of the model runs."""
        call = None if has_hooks(self.module) else self._read_call(args, kwargs)
        return call is not None and not isinstance(self.cache.answer(call), (Miss, Refusal))

    def _read_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        """None if no graph can take these arguments."""
        if self._is_called_whole or torch._C._are_functorch_transforms_active():
            return None
        try:
            return Call(args, kwargs)
        except Untraceable as error:
            self.cache.note_arguments(str(error))
            return None

    def _runs_around(self, refusal: Refusal) -> "_Runs | None":
        module = self.module
        if (
            type(module) is not nn.Sequential
            or OWN_FORWARD in vars(module)
            or refusal.child is None
        ):
            return None
        if self._runs is None or not self._runs.fit(module, refusal):
            self._runs = _Runs(module, refusal)
        return self._runs

    def _warn_of_gradients(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        record, inputs = self.module.__dict__[MODEL_RECORD], (*args, *kwargs.values())
        if not record.get("has_warned") and any(map(_requires_grad, inputs)):
            record["has_warned"] = True
            message = "fuse: an input requires grad, but a fused model records no gradients"
            warnings.warn(message, stacklevel=5)

    def describe(self) -> tuple[Report, bool]:
        report, is_covered = self.cache.describe()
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
        if name == "module":
            raise AttributeError(name)
        return getattr(self.own(), name)

    def __reduce__(self) -> Any:
        """For a reference to the method alone. overrides.py stores the modules."""
        replaced = vars(self.module).get(OWN_FORWARD)
        return partial, (replaced,) if replaced else (type(self.module).forward, self.module)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FusedForward":
        return FusedForward(copy.deepcopy(self.module, memo), self.is_whole_model)


class _Runs:
    """A Sequential that cannot be traced as a whole, with each run of plain layers fused alone."""

    def __init__(self, module: nn.Sequential, refusal: Refusal) -> None:
        self._refusal, self._layers = refusal, list(module)
        self._steps: list[Any] = []
        self.fused: list[FusedForward] = []

        def is_plain(item: tuple[str, Any]) -> bool:
            layer = item[1]
            return not (layer is refusal.child or layer._modules or has_hooks(layer))

        for are_plain, group in groupby(module._modules.items(), is_plain):
            layers = OrderedDict(group)
            if are_plain and len(layers) > 1:
                run = nn.Sequential(layers)
                vars(run)[MODEL_RECORD] = vars(module)[MODEL_RECORD]
                self.fused.append(FusedForward(run, is_whole_model=False))
                self._steps.append(self.fused[-1])
            else:
                self._steps += layers.values()

    def fit(self, module: nn.Sequential, refusal: Refusal) -> bool:
        return refusal.child is self._refusal.child and list(module) == self._layers

    def __call__(self, input: Any) -> Any:
        for step in self._steps:
            input = step(input)
        return input


def _requires_grad(value: object) -> bool:
    leaves = [value] if isinstance(value, Tensor) else tree_leaves(value)
    return any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves)


def _is_below_a_fused_call(frame: FrameType | None) -> bool:
    """The stack tells, where a flag could be left set by a KeyboardInterrupt."""
    code = FusedForward.__call__.__code__
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return frame is not None
