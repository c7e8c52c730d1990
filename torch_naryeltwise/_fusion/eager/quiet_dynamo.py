"""Keeps a compilation that the user has not asked for from showing, or from disturbing others."""

import logging
import os
import random
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

# Dynamo sets the generators back when it has compiled, so other threads would draw numbers twice.
_REWINDERS = (torch.random, "set_rng_state"), (torch.cuda, "set_rng_state"), (random, "setstate")
# An assert on a GPU would end the process's use of it, and traced NumPy gives other types.
_EXACT = {"rewrite_assert_with_torch_assert": False, "trace_numpy": False}
_LOCK = threading.RLock()
_is_orphaned = False


def _note_fork() -> None:
    """A thread that was compiling does not follow into a child process, and keeps Dynamo's lock."""
    global _is_orphaned
    _is_orphaned = not _LOCK.acquire(blocking=False)
    if not _is_orphaned:
        _LOCK.release()


os.register_at_fork(after_in_child=_note_fork)


@contextmanager
def quiet_dynamo() -> Iterator[None]:
    if _is_orphaned:
        raise RuntimeError("the process was forked while another thread compiled")
    thread = threading.get_ident()

    def is_from_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    with _LOCK, ExitStack() as undo, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"torch\.")
        undo.enter_context(torch._dynamo.config.patch(_EXACT))
        for handler in _handlers_of_pytorch():
            handler.addFilter(is_from_another_thread)
            undo.callback(handler.removeFilter, is_from_another_thread)
        for owner, name in _REWINDERS if threading.active_count() > 1 else ():
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, _except_on(thread, getattr(owner, name)))
        variable: Any = torch._dynamo.variables.TensorVariable
        undo.callback(setattr, variable, "call_method", variable.call_method)
        variable.call_method = _with_tensors_in_new_full(variable.call_method)
        yield


def _with_tensors_in_new_full(call_method: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo fails on a tensor as the value, which is how YOLO's head fills in its strides."""

    def call(self: Any, tracer: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name == "new_full" and len(args) == 2 and args[1].is_tensor():
            self = call_method(self, tracer, "new_empty", args[:1], kwargs)
            name, args, kwargs = "fill_", args[1:], {}
        return call_method(self, tracer, name, args, kwargs)

    return call


def _handlers_of_pytorch() -> set[logging.Handler]:
    names = [name for name in list(logging.root.manager.loggerDict) if name.startswith("torch.")]
    return {handler for name in ("torch", *names) for handler in logging.getLogger(name).handlers}


def _except_on(thread: int, function: Callable[..., None]) -> Callable[..., None]:
    def call(*args: Any, **kwargs: Any) -> None:
        if threading.get_ident() != thread:
            function(*args, **kwargs)

    return call
