"""All that is patched or silenced during a compilation that the user has not asked for.

It must not show, disturb other threads, or change what the model computes.
"""

import logging
import operator
import os
import random
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

# Dynamo sets the generators back when it has compiled, so other threads would draw numbers twice.
_REWINDERS = (torch.random, "set_rng_state"), (torch.cuda, "set_rng_state"), (random, "setstate")
# An assert on a GPU would end the process's use of it, and traced NumPy gives other types.
_EXACT = {"rewrite_assert_with_torch_assert": False, "trace_numpy": False}
_ASKS_IF_TRACED = re.compile(r"_?is_\w*(compiling|exporting|tracing)")
# Under Dynamo these only leave out warnings, checks and shortcuts, most of which it cannot trace.
# PyTorch's encoder is not among them, as its shortcut gives zeros where the input is padded.
_MAY_KNOW = re.compile(
    r"torch\.(?!nn\.modules\.transformer)|torch_naryeltwise\.|transformers\.(?!models\.)"
    r"|diffusers\.utils\.|kernels\.(_internals\.)?layer\."
)
# The position of the argument that may not be zero.
_DIVISORS = {operator.truediv: 1, operator.floordiv: 1, operator.mod: 1, operator.pow: 0}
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

    def wrap(owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
        undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, wrapper(getattr(owner, name)))

    with _LOCK, ExitStack() as undo, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"torch\.")
        undo.enter_context(torch._dynamo.config.patch(_EXACT))
        for handler in _handlers_of_pytorch():
            handler.addFilter(is_from_another_thread)
            undo.callback(handler.removeFilter, is_from_another_thread)
        for owner, name in _REWINDERS if threading.active_count() > 1 else ():
            wrap(owner, name, partial(_except_on, thread))
        variables = torch._dynamo.variables
        wrap(variables.TensorVariable, "call_method", _with_tensors_in_new_full)
        wrap(variables.TorchInGraphFunctionVariable, "call_function", partial(_as_if_eager, thread))
        wrap(torch._dynamo.output_graph.OutputGraph, "remove_unused_graphargs", _guarding_divisors)
        # It would make `is_compiling()` true for the models that other threads are running.
        if hasattr(torch.compiler, "_compile_session_context"):
            wrap(torch.compiler, "_compile_session_context", partial(_not_entered_on, thread))
        yield


def _as_if_eager(thread: int, call_function: Callable[..., Any]) -> Callable[..., Any]:
    """A model that asks whether it is being compiled must take the branch that it always takes."""

    def call(self: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(self.value, "__name__", "")
        if name in ("is_compiling", "is_dynamo_compiling", "is_exporting"):
            asker = tracer
            while _ASKS_IF_TRACED.fullmatch(asker.f_code.co_name):  # It only passes the answer on.
                asker = asker.parent
            home = asker.f_globals.get("__name__", "")
            if threading.get_ident() == thread and not _MAY_KNOW.match(home):
                return torch._dynamo.variables.ConstantVariable.create(False)
        return call_function(self, tracer, args, kwargs)

    return call


def _guarding_divisors(remove_unused: Callable[..., None]) -> Callable[..., None]:
    """Dynamo drops unused arithmetic on sizes, which would lose a division by zero."""

    def remove(output: Any) -> None:
        for node in output.graph.nodes:
            is_number = isinstance(node.meta.get("example_value"), (torch.SymInt, torch.SymFloat))
            if is_number and node.target in _DIVISORS:
                values: Any = torch.fx.map_arg(node.args, lambda x: x.meta["example_value"])
                divisor = values[_DIVISORS[node.target]]
                torch.fx.experimental.symbolic_shapes.guard_or_false(divisor == 0)
        remove_unused(output)

    return remove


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


def _not_entered_on(thread: int, context: Callable[[], Any]) -> Callable[[], Any]:
    return lambda: nullcontext() if threading.get_ident() == thread else context()
