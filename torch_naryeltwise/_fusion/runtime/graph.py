"""One traced and rewritten call of a module, ready to answer others of its kind."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._extension import native
from ..advice import work_in
from ..capture.call import Call, distinct_elements, is_being_captured
from ..capture.errors import Untraceable
from ..capture.reach import MODEL_RECORD
from ..capture.structures import unflatten
from ..capture.tracing import Trace, refuse_host_work, trace
from ..replay.replays import Replays, replay_device, saves_launches
from ..rules import rewrite
from .codegen import compile_graph
from .guards import UncoveredCallError


class Miss:
    """In place of a result: the graph has stopped, and has left no mark."""

    def __init__(self, reason: str, is_error: bool = False) -> None:
        self.reason = reason
        self.is_error = is_error  # which other values of the same sizes may not raise


class FusedGraph:
    """With a `gpu`, its calls are replayed there from CUDA graphs, unless it has `host_work`."""

    def __init__(
        self,
        traced: Trace,
        call: Call,
        is_whole_model: bool,
        gpu: torch.device | None,
        host_work: str,
    ) -> None:
        self.sizes = call.sizes  # of the call that was traced
        rewriting = rewrite(traced.graph, has_unseen_readers=not is_whole_model, is_frozen=True)
        self.report, self.snapshot = rewriting.report, traced.snapshot
        self._may_write_inputs = rewriting.may_write_inputs
        self._function, self._result = compile_graph(traced.graph), traced.result
        self.report.work = work_in(traced.graph, uses_cuda_graphs=gpu is not None)
        self.replays: Replays | None = None
        if host_work:
            self.report.replayed.append(("", "0", host_work))
        elif gpu is not None and saves_launches(traced.graph, is_whole_model):
            self.replays = Replays(self._function, call, gpu, self._may_write_inputs)

    def run(self, call: Call) -> Any:
        """Any error is a miss. The model's own code then raises it, handles it, or has none."""
        replay = self.replays.find(call) if self.replays and not is_being_captured(call) else None
        backups = _back_up(call.leaves) if self._may_write_inputs and not replay else ()
        try:
            leaves = replay(call.leaves) if replay else self._function(*call.leaves)
        except Exception as error:
            for tensor, values in backups:
                if not torch.equal(tensor, values):
                    tensor.copy_(values)
            return Miss(str(error).partition("\n")[0], not isinstance(error, UncoveredCallError))
        return unflatten(self._result, leaves)


def build_graph(
    module: nn.Module,
    forward: Callable[..., Any],
    call: Call,
    is_whole_model: bool,
    cuda_graphs: bool,
) -> FusedGraph:
    """Raises `Untraceable`."""
    replayed_on = replay_device(call) if cuda_graphs else None

    def build(device: torch.device) -> FusedGraph:
        # The trace finds writes by version counters, which inference tensors lack.
        with torch.inference_mode(False), torch.no_grad():
            with nullcontext() if device.type == "cpu" else device:
                traced = trace(module, forward, call)
                host_work = _host_work(module, forward, call, replayed_on) if replayed_on else ""
            graph = FusedGraph(traced, call, is_whole_model, replayed_on, host_work)
        # Another stream may use the folded weights next.
        for gpu in {x.device for x in call.leaves if isinstance(x, Tensor) and x.is_cuda}:
            torch.cuda.current_stream(gpu).synchronize()
        return graph

    return native.call_isolated(partial(build, torch.get_default_device()))  # type: ignore[no-any-return]


def _host_work(
    module: nn.Module, forward: Callable[..., Any], call: Call, gpu: torch.device
) -> str:
    """Raises `Untraceable` instead if the module has parts, which may then be replayed."""
    try:
        refuse_host_work(module, forward, call, gpu)
    except Untraceable as refusal:
        if any(MODEL_RECORD in vars(part) for part in module.modules() if part is not module):
            raise
        return str(refusal)
    return ""


def _back_up(leaves: list[Any]) -> list[tuple[Tensor, Tensor]]:
    distinct = (distinct_elements(x) for x in leaves if isinstance(x, Tensor))
    return [(tensor, tensor.clone()) for tensor in distinct]
