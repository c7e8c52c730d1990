"""Runs a rewritten Dynamo graph, from CUDA graphs where it can."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from ..._extension import native
from ..graph.aliasing import Aliasing, is_written_through_views
from ..graph.modes import is_plain_autograd
from ..graph.notes import notes, records_gradients
from ..graph.op_table import CHANNEL_NORMS, ROW_NORMS, read
from ..program import Program, Version
from ..replay import gpu as gpus
from ..replay.conditions import must_launch_singly
from ..replay.inference import InferenceReplays, Request, key_of
from ..replay.memory import share_memory
from ..replay.pools import Loan
from ..replay.training import Room, TrainingReplays
from ..replay.workload import Workload
from .batching import outputs_fed_by
from .host_work import is_host_number
from .notes import value_of

LOGGER = logging.getLogger("torch_naryeltwise")
# One graph serves every model of a class, and all blocks that are compiled one by one.
_MOST_MODELS = 64
_SAVING = ("conv", "linear", *CHANNEL_NORMS, *ROW_NORMS)  # a tensor for their backward pass


def replay_device(graph: fx.Graph) -> torch.device | None:
    inputs = map(value_of, graph.find_nodes(op="placeholder"))
    devices = (x.device for x in inputs if isinstance(x, Tensor))
    return next((x for x in devices if x.type in gpus.REPLAY_DEVICES), None)


class Signature:
    """What a replay must know of the inputs and results of a graph that is not rewritten yet."""

    def __init__(self, graph: fx.Graph, device: torch.device) -> None:
        inputs = graph.find_nodes(op="placeholder")
        on_host = [getattr(value_of(x), "device", device) != device for x in inputs]
        self.host_numbers = [i for i, x in enumerate(inputs) if on_host[i] and is_host_number(x)]
        self.weights = [i for i, x in enumerate(inputs) if _stays_in_place(x) and not on_host[i]]
        self.leaves = sorted({*range(len(inputs))} - {*self.weights, *self.host_numbers})
        self.may_write_leaves = any(is_written_through_views(inputs[i]) for i in self.leaves)
        results: Any = graph.output_node().args[0]
        fed = outputs_fed_by(graph)
        bits = {x: 1 << i for i, x in enumerate(graph.output_node().all_input_nodes)}
        everything = sum(bit for x, bit in bits.items() if records_gradients(x))
        self.inner = [
            i for i, x in enumerate(results) if x in bits and fed[x] & everything & ~bits[x]
        ]
        self.has_common_trunk = any(
            read(x, *_SAVING) and records_gradients(x) and fed[x] & everything == everything
            for x in graph.nodes
        )


def has_effects(graph: fx.Graph) -> bool:
    weights = (x for x in graph.find_nodes(op="placeholder") if notes(x).is_weight)
    return Aliasing(graph).may_write_inputs() or any(map(is_written_through_views, weights))


def _stays_in_place(node: fx.Node) -> bool:
    """No counter sees the update of a running statistic, so a copy's would be lost."""
    value = value_of(node)
    if not isinstance(value, Tensor):
        return False
    may_be_statistic = value.ndim == 1 and not value.requires_grad
    return notes(node).is_weight or (may_be_statistic and is_written_through_views(node))


class Replayed:
    def __init__(
        self,
        program: Program,
        workload: Workload,
        signature: Signature,
        device: torch.device,
        is_training: bool,
        is_requested: bool,
        draws: bool,
        can_repeat: bool,
    ) -> None:
        self._program, self._signature, self._gpu = program, signature, gpus.gpu_of(device)
        self._is_requested, self._can_repeat = is_requested, can_repeat
        self._replays: TrainingReplays | InferenceReplays
        if is_training:
            facts = signature.inner, signature.has_common_trunk
            self._replays = TrainingReplays(self._gpu, _MOST_MODELS, draws, *facts)
        else:
            self._replays = InferenceReplays(self._gpu, workload, is_requested, _MOST_MODELS, draws)
        self.catalog = self._replays.catalog
        self._room, self._logged = Room(self._gpu, self.catalog), self.catalog.describe()

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        signature, replays = self._signature, self._replays
        leaves = [inputs[i] for i in signature.leaves]
        weights = tuple([inputs[i] for i in signature.weights])
        if must_launch_singly(self._gpu.device) or (
            signature.may_write_leaves and share_memory(leaves, weights)
        ):
            return self._program(*inputs)  # type: ignore[no-any-return]
        version = self._program.current(inputs)
        sizes = tuple([(x.shape, x.stride()) if isinstance(x, Tensor) else x for x in leaves])
        numbers = [inputs[i].item() for i in signature.host_numbers]
        addresses = native.fingerprint(weights), self._program.revision
        function = partial(self._launch, version, inputs)
        request = Request(function, leaves, weights, addresses, key_of(sizes, numbers))
        if isinstance(replays, InferenceReplays):
            results = self._infer(replays, request, inputs)
        elif _is_ordinary_training() and not self._gpu.obstacle(is_requested=True):
            results = replays.call(request)
        else:
            results = self._program(*inputs)
        if LOGGER.isEnabledFor(logging.INFO):
            self._log()
        return tuple(results)

    def _launch(self, version: Version, inputs: Sequence[Any], weights: Any, *leaves: Any) -> Any:
        own, signature = list(inputs), self._signature
        for i, x in zip((*signature.weights, *signature.leaves), (*weights, *leaves), strict=True):
            own[i] = x
        return version.launch(*own)

    def _infer(self, replays: InferenceReplays, request: Request, inputs: Sequence[Any]) -> Any:
        """Validation between epochs takes its memory from the training steps."""
        pools, sizes, loan, pool = self._gpu.pools, request.key, Loan(), None
        if self._is_requested and pools.for_training:
            with self._gpu.lock:
                pool = pools.lend(loan)
            request.key = sizes, pool
        try:
            if (results := replays.replay(request, pool)) is not None:
                return results
            if pool:
                with self._gpu.lock:
                    loan.has_ended = True
                    self._room.make_for(sizes)
                    pool = pools.lend(loan := Loan())
                request.key = sizes, pool
            results = self._program(*inputs)
        except torch.OutOfMemoryError:
            loan.has_ended = True
            if not (gpus.free_memory() and self._can_repeat):
                raise
        else:
            if replays.consider(request, pool) and request.weights:
                replays.catalog.end_with(request.weights[0].untyped_storage(), request.addresses)
            return results
        return self._program(*inputs)

    def _log(self) -> None:
        if (row := self.catalog.describe()) != self._logged:
            self._logged = row
            LOGGER.info("%s replayed from CUDA graphs (%s)", *row[1:])


def _is_ordinary_training() -> bool:
    """Hooks for saved tensors, such as those of a checkpoint around the call, must see each one."""
    autograd: Any = torch._C._autograd
    return (
        torch.is_grad_enabled()
        and is_plain_autograd()
        and not torch.is_anomaly_enabled()
        and autograd._top_saved_tensors_default_hooks(False) is None
    )
