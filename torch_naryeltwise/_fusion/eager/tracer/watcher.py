"""Follows the Python side of a trace, and stops it before anything that a graph would lose.

It is the thread's profile function, so Python tells it of each call before that call runs. Nothing
is patched, and other threads are not affected.
"""

import enum
import sys
import threading
from collections import defaultdict, deque
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn, no_grad
from torch.nn.modules import module as module_machinery

from ...._extension import native
from ...graph.guards import handles_a_signal
from .builtin_calls import CONTAINERS, is_harmless, is_tensor_call
from .bytecode import summarize
from .errors import Unreadable, Untraceable
from .reach import Reach
from .recorder import Recorder

GLOBAL_HOOKS = module_machinery._global_forward_hooks, module_machinery._global_forward_pre_hooks


class _Role(enum.Enum):
    EXAMINED = enum.auto()  # the model's code
    TRUSTED = enum.auto()  # known code, and all that it calls
    RELAY = enum.auto()  # known code that calls the model's
    MODULE_CALL = enum.auto()  # the relay that runs a module's hooks and its forward
    MODULE_SETUP = enum.auto()  # harmless on a module that the call itself has made


# These keep no state of a model. Their tensor calls still reach the recorder.
# fmt: off
_TRUSTED_MODULES = {
    "abc", "enum", "types", "typing", "numpy._core.fromnumeric",
    "torch._VF", "torch._jit_internal", "torch._ops", "torch._tensor",
    "torch.functional", "torch.nn.functional", "torch.overrides",
    "torch_naryeltwise._activations", "torch_naryeltwise._norms", "torch_naryeltwise._ops",
}
_TRUSTED_FUNCTIONS = {
    "torch._assert", "torch._check", "torch.cuda.is_available", "torch.compiler.is_compiling",
    "torch.compiler.is_dynamo_compiling", "torch.compiler.is_exporting",
    "torch.jit._trace.is_tracing", "torch.onnx.is_in_onnx_export",
    # An exported program's module calls these two.
    "torch.fx._pytree.tree_flatten_spec", "torch.utils._pytree.tree_unflatten",
}
# fmt: on
_TRUSTED_METHODS = (nn.Module.__getattr__, no_grad.__init__, no_grad.__enter__, no_grad.__exit__)
_ROLES = {
    nn.Module._wrapped_call_impl.__code__: _Role.RELAY,
    nn.Module._call_impl.__code__: _Role.MODULE_CALL,
    **{x.__code__: _Role.MODULE_SETUP for x in (nn.Module.__init__, nn.Module.__setattr__)},
    **{x.__code__: _Role.TRUSTED for x in _TRUSTED_METHODS},
}


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or any(GLOBAL_HOOKS))


class Watcher:
    def __init__(self, module: nn.Module, reach: Reach, recorder: Recorder) -> None:
        self.reach, self.recorder = reach, recorder
        self._stores_items = self._is_augmented = self.asks_for_grad_mode = False
        self.stack = [module]  # of the modules that are running
        # An interrupt can end a frame whose start was never reported, so returns are matched.
        self._module_frames: list[FrameType | None] = [None]
        self.paths = {id(child): path for path, child in module.named_modules()}
        self.unwatched: FrameType | None = None  # a frame whose events are of no interest
        self._roles: dict[int, _Role] = {}
        self._codes: list[CodeType] = []  # keeps their ids from being used again
        self._called: set[int] = set()
        self._calls_before: int | None = None
        self._thread = threading.get_ident()
        self._is_collecting = False
        self.line_of_obstacle: int | None = None  # if it was found before its function ran

    def note_collection_start(self, phase: str, _: object) -> None:
        """The garbage collector's finalizers and other callbacks are no part of the model."""
        if phase == "start" and threading.get_ident() == self._thread:
            self._is_collecting = True

    def note_collection_stop(self, phase: str, _: object) -> None:
        if phase == "stop" and threading.get_ident() == self._thread:
            self._is_collecting = False

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        if self.unwatched is not None:
            if frame is self.unwatched and event == "return":
                self.unwatched = None
        elif event == "call":
            self._enter(frame)
        elif event == "return":
            # After a failure the stack stays, and says where that was.
            if frame is self._module_frames[-1] and self.recorder.failure is None:
                self._module_frames.pop()
                self.stack.pop()
                self._set_scope()
        elif self._roles.get(id(frame.f_code)) is _Role.EXAMINED:
            if event == "c_call":
                self._call_builtin(argument)
            elif event == "c_return" and self._calls_before == self.recorder.calls:
                raise Untraceable(f"it calls {argument.__name__}, which cannot be recorded")

    def forget_frames(self) -> None:
        """After a failure they would make cycles, which hold the model."""
        self._module_frames, self.unwatched, self.recorder.failure = [None], None, None

    def silently_writable(self) -> list[Any]:
        """The containers that the code so far may have written with no event before it."""
        kinds = (defaultdict, *((list, set, deque) if self._is_augmented else ()))
        return [x for x in self.reach.containers if self._stores_items or isinstance(x, kinds)]

    def _enter(self, frame: FrameType) -> None:
        role = self._roles.get(id(frame.f_code))
        if self._is_collecting or (role is None and handles_a_signal(frame)):
            role = _Role.TRUSTED
        elif role is None:
            role = self._roles[id(frame.f_code)] = _role_of(frame)
            self._codes.append(frame.f_code)
            if role is _Role.EXAMINED:
                self._examine(frame)
        if role is _Role.EXAMINED:
            self._refuse_unseen_assignments(frame)
        elif role is _Role.MODULE_CALL:
            self._module_frames.append(frame)
            self._enter_module(frame.f_locals["self"])
        elif role is _Role.MODULE_SETUP and frame.f_locals["self"] in self.reach:
            name = frame.f_locals.get("name", "an attribute")
            raise Untraceable(f"it assigns {name}", (frame.f_locals["self"], name))
        elif role is _Role.TRUSTED or role is _Role.MODULE_SETUP:
            self.unwatched = frame

    def _examine(self, frame: FrameType) -> None:
        code, summary = frame.f_code, summarize(frame.f_code)
        if summary.obstacle:
            self.line_of_obstacle = summary.line
            raise Unreadable(f"{code.co_name} {summary.obstacle}")
        if summary.may_test_number_types and self.recorder.is_symbolic:
            raise Untraceable(f"{code.co_name} may tell a stand-in from a number")
        self._stores_items |= summary.stores_items
        self._is_augmented |= summary.is_augmented
        with torch._C.DisableTorchFunction():
            self.reach.enter(code, summary, frame.f_globals)

    def _refuse_unseen_assignments(self, frame: FrameType) -> None:
        """A module's `__setattr__` shows when one happens, so a filled cache does no harm."""
        code = frame.f_code
        if name := summarize(code).assigned_to_self:
            owner = frame.f_locals[code.co_varnames[0]]
            is_shown = getattr(type(owner), "__setattr__", None) is nn.Module.__setattr__
            is_being_made = code.co_name in ("__init__", "__post_init__")
            if not (is_shown if owner in self.reach else is_being_made):
                raise Unreadable(f"{code.co_name} may assign {name}")

    def _enter_module(self, module: nn.Module) -> None:
        self.stack.append(module)
        self._set_scope()
        self.refuse_hooks(module)
        refuse_foreign_module(module)

    def refuse_hooks(self, module: nn.Module) -> None:
        """Also those that come later. The traced module's own hooks run outside its graph."""
        if has_hooks(module):
            raise Untraceable("it has hooks")
        if id(module) not in self._called:
            self._called.add(id(module))
            self.reach.snapshot.add_container(module._forward_hooks, "a hook")
            self.reach.snapshot.add_container(module._forward_pre_hooks, "a hook")

    def _set_scope(self) -> None:
        module = self.stack[-1]
        is_layer = type(module).__module__.startswith("torch.nn.") and not module._modules
        path = self.paths.get(id(module), self.recorder.scope[0])
        self.recorder.scope = path, type(module) if is_layer else None

    def _call_builtin(self, function: Any) -> None:
        self._calls_before = None
        self.asks_for_grad_mode |= function is torch.is_grad_enabled
        owner = function.__self__
        if is_tensor_call(function):
            self._calls_before = self.recorder.calls
        elif isinstance(owner, CONTAINERS) and owner not in self.reach:
            return  # The call has made this container, and may do with it what it likes.
        elif not is_harmless(function):
            raise Unreadable(f"it calls {function.__name__}")


def current_watcher() -> Watcher | None:
    """That of the trace which this thread is in."""
    watcher = sys.getprofile()
    return watcher if type(watcher) is Watcher else None


def can_watch() -> bool:
    """Not inside a trace or a profile function, such as at a debugger's prompt."""
    events: list[str] = []

    def probe() -> None:
        sys.setprofile(lambda frame, event, argument: events.append(event))
        sys.setprofile(None)

    native.call_isolated(probe)
    return bool(events)


def refuse_foreign_module(module: nn.Module) -> None:
    """These run outside Python's sight, or are fused in another way."""
    home = type(module).__module__
    if isinstance(module, torch.jit.ScriptModule):
        raise Untraceable("it is TorchScript")
    if home.startswith(("torch_naryeltwise._fusion", "torch_naryeltwise.migrate")):
        raise Untraceable("it was fused by release 0.1")
    if home.startswith("torch._dynamo"):
        raise Unreadable("it is a wrapper of torch.compile")


def _role_of(frame: FrameType) -> _Role:
    home = frame.f_globals.get("__name__", "")
    if home in _TRUSTED_MODULES or f"{home}.{frame.f_code.co_name}" in _TRUSTED_FUNCTIONS:
        return _Role.TRUSTED
    if home == "torch._dynamo.mutation_guard":  # Once it has run, Dynamo wraps Module.__init__.
        return _Role.MODULE_SETUP if "self" in frame.f_locals else _Role.EXAMINED
    if str(home).startswith("torch_naryeltwise._fusion."):
        return _Role.RELAY if home.endswith(".forward") else _Role.TRUSTED
    return _ROLES.get(frame.f_code, _Role.EXAMINED)
