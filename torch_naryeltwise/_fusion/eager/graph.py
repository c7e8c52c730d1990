"""One traced and rewritten call of a module, ready to answer others of its kind."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._extension import native
from ..graph.analysis import Target
from ..graph.codegen import compile_graph
from ..graph.guards import UncoveredCallError, raise_if_interruption
from ..program import Program
from ..replay import gpu as gpus
from ..replay.conditions import must_launch_singly
from ..replay.inference import InferenceReplays, Request, key_of
from ..replay.memory import back_up, memory_of, put_back, share_memory
from ..replay.workload import Workload
from ..report import Report
from .advice import work_in
from .tracer.call import Call
from .tracer.structures import unflatten
from .tracer.tracing import Trace, find_host_work, trace


@dataclass(frozen=True)
class Miss:
    """In place of a result: the graph has stopped, and has left no mark."""

    reason: str
    may_pass: bool = False  # Another call of the same sizes may go better.


NEEDS_GRADIENTS = Miss("a weight requires grad", may_pass=True)
TOO_SMALL = Miss("its graph would save less than its checks cost")
# This is an estimate of the size from which a lone activation or bias pays for the graph's checks.
_FEWEST_BYTES_ALONE = 2**20


class FusedGraph:
    def __init__(self, traced: Trace, call: Call, is_root: bool) -> None:
        self.sizes = call.sizes  # of the call that was traced
        self.snapshot, self._grad_mode = traced.snapshot, traced.grad_mode
        self._weights, self._result = traced.weights, traced.result
        # A layer that is called as a whole has weights that are no inputs of the graph.
        self._tensors = traced.snapshot.tensors()
        target = Target.of(traced.graph, False, may_stop=True, has_unseen_readers=not is_root)
        self._program = Program(
            traced.graph, target, lambda graph, _: compile_graph(graph), can_repeat=True
        )
        self._may_write_inputs = self._program.version.may_write_inputs
        self._is_root, self.has_answered = is_root, False
        self._frozen_at: int | None = -1  # the weights' fingerprint when none required grad
        self._replays: InferenceReplays | None = None
        self.not_replayed = ""  # the reason, if it could have been

    def replay_on(self, gpu: gpus.Gpu, is_requested: bool) -> None:
        workload = Workload(self._program.version.graph)
        # On request the whole model is replayed in any case.
        if workload.saves_launches() or (is_requested and self._is_root and workload.launches):
            self._replays = InferenceReplays(gpu, workload, is_requested, 1)
            self._device = gpu.device
            # Kernels get these as numbers, which a capture fixes.
            self._host_weights = [x for x in self._weights if x.device != gpu.device]

    def is_worthwhile(self, call: Call) -> bool:
        """A graph's checks take as long as a few launches. It earns them by a replay, by the calls
        that it merges, by a norm, or by a faster pass over much memory."""
        report = self._program.version.report
        merges = any(", " in calls for _, calls, _ in report.fused)
        if self._replays or merges or report.calls["norms", True]:
            return True
        given = sum(x.nbytes for x in call.leaves if isinstance(x, Tensor))
        return bool(report.fused) and given >= _FEWEST_BYTES_ALONE

    def suits(self, call: Call) -> bool:
        return self._grad_mode in (None, call.grad_mode)

    def run(self, call: Call, may_repeat: bool = True) -> Any:
        """Any error is a miss. The model's own code then raises it, handles it, or has none."""
        if call.grad_mode and (fingerprint := self.snapshot.fingerprint) != self._frozen_at:
            if native.any_requires_grad(self._tensors):
                return NEEDS_GRADIENTS
            self._frozen_at = fingerprint
        if self._may_write_inputs and self._is_given_a_weight(call):
            return Miss("it may write an input that is one of its weights", may_pass=True)
        backups, replays = [], self._replays
        try:
            request = self._request(call) if replays else None
            leaves = replays.replay(request) if replays and request else None
            if leaves is None:
                backups = back_up(call.leaves) if self._may_write_inputs else []
                leaves = self._program(*call.leaves, *self._weights)
                if replays and request:
                    replays.consider(request)
        except Exception as error:
            raise_if_interruption(error)
            put_back([(x, values) for x, values in backups if not torch.equal(x, values)])
            is_short = isinstance(error, torch.OutOfMemoryError)
            miss = Miss(str(error).partition("\n")[0], not isinstance(error, UncoveredCallError))
        else:
            return unflatten(self._result, leaves)
        return self.run(call, False) if is_short and may_repeat and gpus.free_memory() else miss

    def _is_given_a_weight(self, call: Call) -> bool:
        given = {memory_of(x) for x in call.leaves if isinstance(x, Tensor)}
        return not given.isdisjoint(map(memory_of, self._tensors))

    def _request(self, call: Call) -> Request | None:
        """None if this call cannot be replayed."""
        # Copies of the inputs would share no memory, so a write into one would miss the other.
        if must_launch_singly(self._device) or (
            self._may_write_inputs and share_memory(call.leaves)
        ):
            return None
        weights = self._weights
        version = self._program.current(call.leaves, weights)
        numbers: list[Any] = [x for x in call.leaves if type(x) is float]
        numbers += [x.tolist() for x in self._host_weights]
        addresses = self.snapshot.fingerprint, self._program.revision
        key = key_of(call.sizes, numbers)
        return Request(
            lambda _, *leaves: version.launch(*leaves, *weights),
            call.leaves,
            self._tensors,
            addresses,
            key,
        )

    def describe_rewrites(self) -> Report:
        version, report = self._program.version, Report()
        report.extend(version.report, "")
        report.work = work_in(version.graph)
        report.graphs["fuse"] += 1
        return report

    def describe_replays(self) -> list[tuple[str, str, str]]:
        if self._replays:
            return [self._replays.catalog.describe()]
        return [("", "0", self.not_replayed)] if self.not_replayed else []


def build_graph(
    module: nn.Module,
    forward: Callable[..., Any],
    call: Call,
    is_root: bool,
    cuda_graphs: bool | None,
) -> FusedGraph:
    """Raises `Untraceable`."""
    devices = (x.device for x in call.leaves if isinstance(x, Tensor))
    place = next((x for x in devices if x.type in gpus.REPLAY_DEVICES), None)

    def build(device: torch.device) -> FusedGraph:
        gpu = gpus.gpu_of(place) if place and cuda_graphs is not False else None
        obstacle = gpu.lasting_obstacle(bool(cuda_graphs)) if gpu else ""
        # The trace finds writes by version counters, which inference tensors lack.
        with torch.inference_mode(False), torch.set_grad_enabled(call.grad_mode):
            with nullcontext() if device.type == "cpu" else device:
                traced = trace(module, forward, call)
                if gpu and not obstacle:
                    obstacle = find_host_work(module, forward, call, gpu.device)
            graph = FusedGraph(traced, call, is_root)
        if gpu and not obstacle:
            graph.replay_on(gpu, bool(cuda_graphs))
        graph.not_replayed = "cuda_graphs=False forbids it" if place and not gpu else obstacle
        return graph

    return native.call_isolated(partial(build, torch.get_default_device()))  # type: ignore[no-any-return]
