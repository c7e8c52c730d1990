"""Hands a module that the tracer has refused to Dynamo, which must take it as one graph.

Dynamo guards what the code reads, and repeats its effects on Python objects. A snapshot covers what
it leaves out: hooks, and in PyTorch 2.11 the types and layouts of weights. Calls only look compiled
code up. So compiling happens in one place, where it is counted and kept quiet.
"""

import inspect
import itertools
import re
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import Enum
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _pop_mode, _push_mode

from ..._extension import native
from ..dynamo.compiling import Compiled
from ..graph.guards import raise_if_interruption, require
from ..graph.op_table import name_of
from ..replay.conditions import has_function_modes
from ..report import Report
from .graph import NEEDS_GRADIENTS, Miss
from .plain_twins import PlainTwins
from .quiet_dynamo import quiet_dynamo
from .tracer.call import Call, is_being_captured
from .tracer.errors import describe_place
from .tracer.patches import patch_among, present_patches
from .tracer.reach import MODEL_RECORD
from .tracer.snapshot import Snapshot
from .tracer.tracing import alias_of
from .tracer.watcher import GLOBAL_HOOKS, has_hooks

# The second size makes Dynamo's graph serve most others. Each compilation takes seconds.
_MOST_COMPILATIONS, _MOST_RENEWALS = 6, 4
# No attempt starts after a model's failed ones have taken this long.
_MOST_FAILED_SECONDS = 2.5
_WATCHED = ("_forward_hooks", "_forward_pre_hooks", "_modules", "_parameters", "_buffers")
_IN_PLACE = re.compile(r"__i(add|sub|mul|and|x?or)__")
_NUMBERS = itertools.count()
_UNCOMPILED = Miss("Dynamo has no graph for it")


def _entry(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not is_dynamo_compiling():
        return _UNCOMPILED
    return module.forward(*args, **kwargs)


class _Refused(Exception):
    def __init__(self, reason: str, stack: str = "") -> None:
        super().__init__(reason)
        self.stack = stack


class _Ready(Exception):
    """Ends the call in which Dynamo has compiled, before any of its work."""


class _Caller(threading.local):
    """The lookup runs without these, so that one graph serves all. The graph gets them back."""

    is_compiling = False
    is_in_inference_mode = has_gradients_on = False
    dispatch_modes: tuple[Any, ...] = ()


_CALLER = _Caller()


@dataclass
class _Failures:
    """Of all the modules of one model. A copy of the model starts anew."""

    seconds: float = 0.0
    lines: set[tuple[str, int]] = field(default_factory=set)  # that led to what stopped Dynamo

    def __reduce__(self) -> Any:
        return tuple, ()

    def foretell(self, module: nn.Module) -> bool:
        code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
        lines = {(code.co_filename, line) for *_, line in code.co_lines()} if code else set()
        return self.seconds > _MOST_FAILED_SECONDS or not self.lines.isdisjoint(lines)


class DynamoGraphs:
    def __init__(self, is_root: bool) -> None:
        self._is_root, self._renewals = is_root, 0
        self._snapshot: Snapshot | None = None
        self._twins: PlainTwins | None = None
        self._layouts: list[Any] | None = None  # of the parameters
        self._graphs: list[Compiled] = []
        self._failures: dict[Hashable, str] = {}  # by the call's kind
        self._failed_under: dict[Hashable, str] = {}  # the patches that may be to blame
        self._asks_for_grad_mode = False
        self._names: set[Hashable] = set()  # that the traced code has used

    def answer(self, call: Call, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result, or a `Miss`."""
        if self._failed_under and self._failed_under != present_patches():
            self._failures, self._failed_under = {}, {}
        if has_function_modes() or (call.kind in self._failures and not self._graphs):
            return _UNCOMPILED
        if patch := patch_among(self._names):
            return Miss(patch)
        snapshot, twins = self._snapshot, self._twins
        if snapshot is None or twins is None or not snapshot.holds():
            snapshot, twins = self._renew(module)
        if snapshot is None or twins is None:
            return _UNCOMPILED
        if call.grad_mode and native.any_requires_grad(snapshot.tensors()):
            return NEEDS_GRADIENTS
        aliases = {id(x): _ordinary(x) for x in call.leaves if _is_inference_tensor(x)}
        if aliases:
            args = tuple([aliases.get(id(x), x) for x in args])
            kwargs = {name: aliases.get(id(x), x) for name, x in kwargs.items()}
        arguments = twins.root, args, kwargs
        if not twins.before_call():
            self._failures[call.kind] = (
                "an attribute refers to its modules, which Dynamo would miss"
            )
            return _UNCOMPILED
        result = self._look_up(call, *arguments)
        if result is _UNCOMPILED and self._may_compile(call, module):
            result = native.call_isolated(_isolated(self._compile, call, module, arguments))
            if result is None:
                result = self._look_up(call, *arguments)
        twins.after_call()
        given = (x for x in call.leaves if aliases.get(id(x), _UNCOMPILED) is result)
        return next(given, result) if aliases and result is not _UNCOMPILED else result

    def has_graphs(self) -> bool:
        return bool(self._graphs)

    def is_untried(self) -> bool:
        return self._layouts is None

    def drop_if_stale(self) -> None:
        if self._snapshot is not None and not self._snapshot.holds():
            self._snapshot = self._twins = None

    def _renew(self, module: nn.Module) -> tuple[Snapshot | None, PlainTwins | None]:
        """Nothing while the module cannot have a graph. It keeps the old ones, as a hook may go."""
        parts = [part for part in module.modules() if part is not module]
        if self._renewals > _MOST_RENEWALS or any(has_hooks(x) or x.training for x in parts):
            return None, None
        snapshot = Snapshot()
        tables = [vars(part)[name] for part in parts for name in _WATCHED]
        for table in (*tables, *(vars(module)[name] for name in _WATCHED[2:]), *GLOBAL_HOOKS):
            snapshot.add_container(table, "")
        for part in (module, *parts):
            snapshot.add_class(part)
        for tensor in itertools.chain(module.parameters(), module.buffers()):
            if tensor.layout is not torch.strided or type(tensor) not in (Tensor, nn.Parameter):
                self._renewals = _MOST_RENEWALS + 1
                return None, None
            snapshot.add_tensor(tensor, "")
        layouts = [(x.dtype, x.device, x.shape, x.stride()) for x in module.parameters()]
        if layouts != self._layouts:
            self._start_anew()
        self._twins, self._layouts, self._snapshot = PlainTwins(module), layouts, snapshot
        return snapshot, self._twins

    def _start_anew(self) -> None:
        # Dynamo keeps its graphs, its limit and its memory of sizes for each function's name. It
        # stores the graphs among the function's globals, which then end with it.
        code = _entry.__code__.replace(co_name=f"fused_forward_{next(_NUMBERS)}")
        self._entry = FunctionType(code, dict(globals()))
        self._run = torch._dynamo.run(self._entry)
        self._renewals += bool(self._graphs)
        self._graphs, self._compilations = [], 0

    def _look_up(self, call: Call, module: nn.Module, args: Any, kwargs: Any) -> Any:
        outer = _CALLER.is_in_inference_mode, _CALLER.has_gradients_on, _CALLER.dispatch_modes
        modes = tuple([_pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())])
        try:
            _CALLER.is_in_inference_mode = torch.is_inference_mode_enabled()
            _CALLER.has_gradients_on, _CALLER.dispatch_modes = call.grad_mode, modes
            with torch._C._InferenceMode(False):
                torch._C._set_grad_enabled(call.grad_mode and self._asks_for_grad_mode)
                return self._run(module, args, kwargs)
        except Exception as error:  # The graph has had no effect, so the module's own code can run.
            raise_if_interruption(error)
            return Miss(str(error))
        finally:
            _CALLER.is_in_inference_mode, _CALLER.has_gradients_on, _CALLER.dispatch_modes = outer
            for mode in reversed(modes):
                _push_mode(mode)

    def _may_compile(self, call: Call, module: nn.Module) -> bool:
        if call.kind in self._failures or is_being_captured(call):
            return False
        if self._compilations >= _MOST_COMPILATIONS:
            self._failures[call.kind] = f"Dynamo has compiled it {_MOST_COMPILATIONS} times"
        elif _failures_of(module).foretell(module) and (self._failures or not self._is_root):
            self._failures[call.kind] = ""
        return call.kind not in self._failures

    def _compile(self, call: Call, module: nn.Module, arguments: tuple[Any, ...]) -> Any:
        """None if there is now a graph."""
        start, count, owner = time.monotonic(), len(self._graphs), weakref.ref(self)
        self._compilations += 1
        self._cuda_graphs = vars(module)[MODEL_RECORD].get("cuda_graphs")

        def backend(graph: fx.GraphModule, example_inputs: Any) -> Callable[..., Any]:
            return owner()._rewrite(graph)  # type: ignore[union-attr]

        try:
            _CALLER.is_compiling = True
            with quiet_dynamo(), torch._C._InferenceMode(False):
                torch._C._set_grad_enabled(call.grad_mode and self._asks_for_grad_mode)
                result = torch.compile(self._entry, backend=backend, fullgraph=True)(*arguments)
            self._failures[call.kind] = "it has no tensor calls for Dynamo"
            return result
        except _Ready:
            return None
        except Exception as error:
            raise_if_interruption(error)
            reason, stack = _account_of(error)
            failures, places = _failures_of(module), re.findall(r'File "(.*)", line (\d+)', stack)
            failures.seconds += time.monotonic() - start
            self._failed_under = present_patches()
            if not self._failed_under:
                failures.lines.update((file, int(line)) for file, line in places)
            self._failures[call.kind] = f"{reason}{describe_place(places)}"
            del self._graphs[count:]
            return _UNCOMPILED
        finally:
            _CALLER.is_compiling = False

    def _rewrite(self, graph: fx.GraphModule) -> Callable[..., Any]:
        codes = torch._guards.TracingContext.get().traced_code
        self._names.update(name for code in codes for name in (code, *code.co_names))
        self._names.update(map(name_of, graph.graph.nodes))
        if patch := patch_among(self._names):
            raise _Refused(patch)
        compiled = Compiled(graph, self._cuda_graphs, has_unseen_readers=not self._is_root)
        tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
        if compiled.draws or tracer.output.random_calls:
            raise _Refused("it draws random numbers")
        if compiled.is_training or compiled.has_effects:
            raise _Refused("it records gradients, or may write an input or a weight")
        if compiled.host_work:  # Its submodules may then be replayed.
            raise _Refused(*compiled.host_work)
        if not (compiled.is_replayed() or compiled.report.fused):
            raise _Refused("it has nothing to fuse")
        if _would_mislead_dynamo(codes, tracer.output.side_effects.keepalive):
            raise _Refused(
                "it names a method such as __iadd__, or a string or number has attributes"
            )
        self._asks_for_grad_mode |= any(map(_may_depend_on_grad_mode, codes))
        self._graphs.append(compiled)
        return _with_the_callers_modes(compiled.function)

    def describe(self) -> tuple[Report, list[str]]:
        """With the reasons why Dynamo has failed."""
        report = Report()
        for graph in self._graphs[:1]:
            report.extend(graph.report, "")
            report.graphs["Dynamo"] += 1
        report.replayed += [row for graph in self._graphs for row in graph.describe_replays()]
        reasons = *self._failures.values(), patch_among(self._names) if self._names else ""
        return report, [reason for reason in dict.fromkeys(reasons) if reason]


def _would_mislead_dynamo(codes: list[CodeType], objects: list[Any]) -> bool:
    """PyTorch 2.11 loses the effect of `items.__iadd__(more)`, and its guards take any string or
    number for unchangeable."""
    constants = (x for x in objects if isinstance(x, (str, int, float)) and not isinstance(x, Enum))
    names = (name for code in codes for name in code.co_names)
    return any(getattr(x, "__dict__", None) for x in constants) or any(
        map(_IN_PLACE.fullmatch, names)
    )


def _may_depend_on_grad_mode(code: CodeType) -> bool:
    """Libraries ask for it to decide on checkpointing, which changes no value."""
    names = *code.co_names, *code.co_consts
    return "is_grad_enabled" in names and "gradient_checkpointing" not in names


def _with_the_callers_modes(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        if _CALLER.is_compiling:
            raise _Ready
        if _CALLER.has_gradients_on:
            needs_them = any([isinstance(x, Tensor) and x.requires_grad for x in inputs])
            require(not needs_them, NEEDS_GRADIENTS.reason)
        modes = _CALLER.dispatch_modes
        for mode in reversed(modes):
            _push_mode(mode)
        try:
            with torch._C._InferenceMode(_CALLER.is_in_inference_mode):
                torch._C._set_grad_enabled(False)
                return function(*inputs)
        finally:
            for _ in modes:
                _pop_mode()

    return run


def _isolated(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    """`call_isolated` also takes the default device away, which Dynamo must see."""
    device = torch.get_default_device()

    def run() -> Any:
        if device.type == "cpu":
            return function(*arguments)
        with device:
            return function(*arguments)

    return run


def _is_inference_tensor(value: Any) -> bool:
    return type(value) is Tensor and value.is_inference()


def _ordinary(x: Tensor) -> Any:
    """Dynamo would compile again for an inference tensor."""
    with torch._C._InferenceMode(False):
        return alias_of(x)


def _failures_of(module: nn.Module) -> _Failures:
    record = vars(module)[MODEL_RECORD]
    if not record.get("failures"):
        record["failures"] = _Failures()
    return record["failures"]  # type: ignore[no-any-return]


def _account_of(error: Exception) -> tuple[str, str]:
    """The reason, and the model's own frames as text."""
    cause = getattr(error, "inner_exception", error)
    if isinstance(cause, _Refused):
        return str(cause), cause.stack
    frames = "".join(traceback.format_list(getattr(error, "real_stack", None) or []))
    return f"Dynamo stops: {str(cause).strip().partition(chr(10))[0][:100]}", frames
