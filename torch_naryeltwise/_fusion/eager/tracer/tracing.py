"""Turns one call of a module into a graph, and a snapshot of all that the graph takes as given.

A trace runs the module's own code, and has no effect: it stops before anything that a graph would
lose, and undoes any write into the arguments. So it can happen in any call, on any thread.
"""

import gc
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, fx, nn

from ...graph.guards import raise_if_interruption
from ...graph.notes import is_plain_value, notes
from ...replay.memory import back_up, memory_of, put_back
from .call import Call
from .errors import Failed, Unreadable, Untraceable, describe_place
from .host_work import HostWorkCheck
from .reach import MODEL_RECORD, Reach
from .recorder import Recorder
from .snapshot import Snapshot
from .structures import Flattening, Structure, unflatten
from .watcher import GLOBAL_HOOKS, Watcher, refuse_foreign_module

Forward = Callable[..., Any]

# A replay must compare the values of weights that lie on the host.
_MOST_HOST_NUMBERS = 16
_LAST_KNOWN_PYTHON = 3, 13


@dataclass
class Trace:
    """The graph takes the call's leaves and then the weights, and gives the leaves of `result`."""

    graph: fx.Graph
    weights: tuple[Tensor, ...]
    result: Structure
    snapshot: Snapshot
    has_pinned_numbers: bool
    grad_mode: bool | None  # None unless the code has asked for it


def trace(module: nn.Module, forward: Forward, call: Call) -> Trace:
    """Must run under `native.call_isolated`."""
    if sys.version_info[:2] > _LAST_KNOWN_PYTHON:
        raise Unreadable("the tracer has not been tested on this Python's bytecode")
    refuse_foreign_module(module)
    exact = _trace_once(module, forward, call, is_symbolic=False, check=None)
    if not exact.has_pinned_numbers:
        return exact
    # A stand-in is not quite a number. Where the code can tell, the sizes stay pinned.
    try:
        general = _trace_once(module, forward, call, is_symbolic=True, check=None)
    except Untraceable:
        return exact
    return general if _outline(general) == _outline(exact) else exact


def find_host_work(module: nn.Module, forward: Forward, call: Call, gpu: torch.device) -> str:
    """Why no CUDA graph can hold the call. It raises instead if the module has fused parts, which
    may then be replayed. It traces again, since some calls go another way under the check."""
    try:
        if any(isinstance(leaf, Tensor) and leaf.device != gpu for leaf in call.leaves):
            raise Untraceable("it is given tensors on several devices, which no CUDA graph takes")
        traced = _trace_once(module, forward, call, is_symbolic=False, check=HostWorkCheck(gpu))
        if any(x.device != gpu and x.numel() > _MOST_HOST_NUMBERS for x in traced.weights):
            raise Untraceable("it has weights on several devices, which no CUDA graph takes")
    except Untraceable as refusal:
        if any(MODEL_RECORD in vars(part) for part in module.modules() if part is not module):
            raise
        return str(refusal)
    return ""


def _trace_once(
    module: nn.Module, forward: Forward, call: Call, is_symbolic: bool, check: HostWorkCheck | None
) -> Trace:
    reach = Reach()
    recorder = Recorder(reach, is_symbolic, check)
    watcher = Watcher(module, reach, recorder)
    aliases = [alias_of(leaf) for leaf in call.leaves]
    backups = back_up(aliases)
    try:
        reach.add(module)
        for hooks in GLOBAL_HOOKS:
            reach.snapshot.add_container(hooks, "a global hook")
        inputs = [recorder.add_input(alias) for alias in aliases]
        arguments = unflatten(call.structure, inputs)
        before = Flattening()
        before.flatten(arguments)
        for container in before.containers:
            reach.add(type(container))
        args, kwargs = arguments if call.has_keywords else (arguments, {})
        result = _run_watched(watcher, forward, args, kwargs)

        if recorder.failure:
            raise recorder.failure
        if change := reach.snapshot.change():
            raise (Untraceable if watcher.silently_writable() else Failed)(f"it changes {change}")
        after, output = Flattening(), Flattening()
        if after.flatten(arguments) != call.structure or _ids(after.leaves) != _ids(inputs):
            raise Unreadable("it changes a list or a dict among its arguments")
        structure = output.flatten(result)
        given = set(_ids(before.containers))
        shared = (x for x in output.containers if id(x) in given or x in reach)
        if any(not isinstance(container, tuple) for container in shared):
            raise Unreadable("it gives a list or a dict that it has not made")
        if recorder.tagged_tensors():
            raise Untraceable("it sets an attribute of a tensor")
        recorder.graph.output(recorder.lower(tuple(output.leaves), [])[0])
        grad_mode = call.grad_mode if watcher.asks_for_grad_mode else None
        parts = tuple(recorder.weights), structure, reach.snapshot, recorder.has_pinned_numbers
        return Trace(recorder.graph, *parts, grad_mode)
    except (Untraceable, Exception) as error:
        if not isinstance(error, Untraceable):
            raise_if_interruption(error)
        raise _located(error, watcher) from None
    finally:
        watcher.forget_frames()
        put_back(backup for backup in backups if memory_of(backup[0]) in recorder.written)
        # `cache[key] = value` cannot be stopped, only undone. Other changes are another thread's.
        reach.snapshot.undo_changes(watcher.silently_writable())


def _run_watched(watcher: Watcher, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
    gc.callbacks.insert(0, watcher.note_collection_start)
    gc.callbacks.append(watcher.note_collection_stop)
    try:
        with watcher.recorder:
            sys.setprofile(watcher)
            try:
                result = forward(*args, **kwargs)
                # Python drops a profile function that raises, though the error may be ignored.
                if sys.getprofile() is not watcher:
                    raise Untraceable("it hides an effect in a finalizer or behind a handler")
                return result
            except KeyboardInterrupt as interrupt:
                # PyTorch takes the recorder off its stack inside a generator. If the traceback
                # kept that alive, it would put the recorder back long after the trace.
                sys.setprofile(None)
                traceback.clear_frames(interrupt.__traceback__)
                raise
            finally:
                sys.setprofile(None)
    finally:
        gc.callbacks.remove(watcher.note_collection_start)
        gc.callbacks.remove(watcher.note_collection_stop)


def _located(error: BaseException, watcher: Watcher) -> Untraceable:
    """As a refusal that says in which module it happened."""
    summary = f"the call raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
    refusal = error if isinstance(error, Untraceable) else Failed(summary)
    refusal.culprit, refusal.child = watcher.stack[-1], (*watcher.stack, None)[1]
    refusal.where = watcher.paths.get(id(refusal.culprit), "")
    frames = [
        (frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    models = takewhile(lambda frame: not frame[0].endswith("watcher.py"), frames)
    frames = list(models)[1:]
    if watcher.line_of_obstacle and frames:
        frames[-1] = frames[-1][0], watcher.line_of_obstacle
    refusal.place = describe_place(frames)
    return refusal


def _ids(values: list[Any]) -> list[int]:
    return [id(value) for value in values]


def alias_of(leaf: Any) -> Any:
    """It has a version counter, which the leaf may lack, and no history."""
    if not isinstance(leaf, Tensor):
        return leaf
    if not leaf.is_inference():
        return leaf.data
    view = leaf.untyped_storage(), leaf.storage_offset(), leaf.shape, leaf.stride()
    return torch.empty(0, dtype=leaf.dtype, device=leaf.device).set_(*view)


def _outline(traced: Trace) -> list[Any]:
    """The tensor calls, with each number's value in place of its node."""
    indices: dict[fx.Node, int] = {}

    def refer(node: fx.Node) -> Any:
        return notes(node).value if is_plain_value(node) else ("tensor", indices[node])

    outline: list[Any] = [traced.result, _ids(list(traced.weights))]
    for node in traced.graph.nodes:
        if not is_plain_value(node):
            indices[node] = len(indices)
            target = node.op if node.op == "placeholder" else node.target
            outline.append((target, repr(fx.map_arg((node.args, node.kwargs), refer))))
    return outline
