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
from ..replay.captured_call import CapturedCall
from ..replay.memory import back_up, memory_of, put_back
from ..replay.replays import Replays, replay_device, saves_launches
from ..report import Report
from .advice import work_in
from .tracer.call import Call, is_being_captured
from .tracer.structures import unflatten
from .tracer.tracing import Trace, find_host_work, trace


@dataclass(frozen=True)
class Miss:
    """In place of a result: the graph has stopped, and has left no mark."""

    reason: str
    may_pass: bool = False  # Another call of the same sizes may go better.


NEEDS_GRADIENTS = Miss("a weight requires grad", may_pass=True)


class FusedGraph:
    """With a `gpu`, its calls are replayed there from CUDA graphs, unless it has `host_work`."""

    def __init__(
        self, traced: Trace, call: Call, is_root: bool, gpu: torch.device | None, host_work: str
    ) -> None:
        self.sizes = call.sizes  # of the call that was traced
        self.snapshot, self._grad_mode = traced.snapshot, traced.grad_mode
        self._weights, self._result = traced.weights, traced.result
        # A layer that is called as a whole has weights that are no inputs of the graph.
        self._tensors = traced.snapshot.tensors()
        self._host_work, self._is_asked_to_replay = host_work, gpu is not None
        target = Target.of(traced.graph, False, may_stop=True, has_unseen_readers=not is_root)
        self._program = Program(traced.graph, target, lambda graph, _: compile_graph(graph))
        version = self._program.version
        self._may_write_inputs = version.may_write_inputs
        self._replays: Replays | None = None
        if gpu and not host_work and saves_launches(version.graph, is_root):
            self._replays = Replays(call, self._weights, gpu, self._may_write_inputs)

    def suits(self, call: Call) -> bool:
        return self._grad_mode in (None, call.grad_mode)

    def run(self, call: Call) -> Any:
        """Any error is a miss. The model's own code then raises it, handles it, or has none."""
        if call.grad_mode and native.any_requires_grad(self._tensors):
            return NEEDS_GRADIENTS
        if self._may_write_inputs and self._is_given_a_weight(call):
            return Miss("it may write an input that is one of its weights", may_pass=True)
        inputs, backups = (*call.leaves, *self._weights), []
        try:
            if replay := self._replay_for(call, inputs):
                leaves = replay(call.leaves)
            else:
                backups = back_up(call.leaves) if self._may_write_inputs else []
                leaves = self._program(*inputs)
        except Exception as error:
            raise_if_interruption(error)
            put_back([(x, values) for x, values in backups if not torch.equal(x, values)])
            return Miss(str(error).partition("\n")[0], not isinstance(error, UncoveredCallError))
        return unflatten(self._result, leaves)

    def _is_given_a_weight(self, call: Call) -> bool:
        given = {memory_of(x) for x in call.leaves if isinstance(x, Tensor)}
        return not given.isdisjoint(map(memory_of, self._tensors))

    def _replay_for(self, call: Call, inputs: tuple[Any, ...]) -> CapturedCall | None:
        if self._replays is None or is_being_captured(call):
            return None
        version = self._program.current(inputs)
        return self._replays.find(call, version, native.hash_addresses(self._tensors))

    def describe_rewrites(self) -> Report:
        version, report = self._program.version, Report()
        report.extend(version.report, "")
        report.work = work_in(version.graph, self._is_asked_to_replay)
        return report

    def describe_replays(self) -> list[tuple[str, str, str]]:
        if self._replays:
            return [("", *self._replays.describe())]
        return [("", "0", self._host_work)] if self._host_work else []


def build_graph(
    module: nn.Module, forward: Callable[..., Any], call: Call, is_root: bool, cuda_graphs: bool
) -> FusedGraph:
    """Raises `Untraceable`."""
    gpu = replay_device(call.leaves) if cuda_graphs else None

    def build(device: torch.device) -> FusedGraph:
        # The trace finds writes by version counters, which inference tensors lack.
        with torch.inference_mode(False), torch.set_grad_enabled(call.grad_mode):
            with nullcontext() if device.type == "cpu" else device:
                traced = trace(module, forward, call)
                host_work = find_host_work(module, forward, call, gpu) if gpu else ""
            return FusedGraph(traced, call, is_root, gpu, host_work)

    return native.call_isolated(partial(build, torch.get_default_device()))  # type: ignore[no-any-return]
