"""Rewrites a graph of Dynamo's with the shared passes, and with those for training.

The result is plain Python calls, which run under ordinary autograd, or a replay of them.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._subclasses import FakeTensor

from ... import _routing
from ..._extension import native
from ..graph.analysis import Target
from ..graph.codegen import Function
from ..program import Program
from ..replay.workload import Workload
from ..report import Report, Row
from .batching import batch_counters, batch_weight_casts
from .checkpoints import restore_checkpoints
from .gradient_joins import fuse_gradient_joins
from .host_prelude import split_prelude
from .host_work import draws, find_host_work
from .norm_joins import join_gradients_in_norms
from .notes import add_notes, may_differentiate, note_inference, value_of
from .replaying import Replayed, Signature, has_effects, replay_device
from .trained_layers import use_own_layers

_MOST_FINGERPRINTS = 256


class Compiled:
    """`cuda_graphs` is as for `fuse`. Gradients and random draws are replayed only on request."""

    def __init__(
        self, module: fx.GraphModule, cuda_graphs: bool | None, has_unseen_readers: bool
    ) -> None:
        self.report, self._replayed = Report(), None
        graph, self.is_training = _noted_copy(module, weights=None)
        self.draws, self.has_effects = draws(module), has_effects(graph)
        may_replay = cuda_graphs or (cuda_graphs is None and not self.is_training)
        gpu = replay_device(graph) if may_replay or not self.is_training else None
        device = gpu if may_replay else None
        prelude = split_prelude(graph, device) if device else None
        host_work = find_host_work(module, graph, gpu) if gpu else None
        self.host_work = host_work if device else None
        signature = Signature(graph, device) if device and not host_work else None
        can_repeat = bool(gpu) and not (self.draws or self.has_effects or host_work)
        program = _rewritten(
            module, graph, self.is_training, self.report, has_unseen_readers, can_repeat
        )
        self.workload, function = Workload(program.version.graph), program.as_function()
        self._obstacle = self.host_work.reason if self.host_work else ""
        if device and signature:
            has_bodies = any(True for _ in module.children())
            if self.draws and not cuda_graphs:
                self._obstacle = 'it draws random numbers, and so needs mode="reduce-overhead"'
            elif not (has_bodies or self.workload.saves_launches()):
                self._obstacle = "it has too few kernels"
            else:
                options = self.is_training, bool(cuda_graphs), self.draws, can_repeat
                self._replayed = Replayed(program, self.workload, signature, device, *options)
                function = self._replayed
        self.function = _after(prelude, function) if prelude else function
        if not self.is_training:
            self.function = _while_weights_fit(module, self.function)

    def is_replayed(self) -> bool:
        return self._replayed is not None

    def describe_replays(self) -> list[Row]:
        if self._replayed:
            return [self._replayed.catalog.describe()]
        return [("", "0", self._obstacle)] if self._obstacle else []


def _after(prelude: Function, function: Function) -> Function:
    return lambda *inputs: function(*prelude(*inputs))


def _while_weights_fit(module: fx.GraphModule, function: Function) -> Function:
    """Dynamo in PyTorch 2.11 keeps its graph when a parameter is thawed, or gets another layout."""
    has_gradients = torch.is_grad_enabled()

    def facts_of(x: Tensor) -> tuple[Any, ...]:
        return x.dtype, x.stride(), has_gradients and x.requires_grad

    values = enumerate(map(value_of, module.graph.find_nodes(op="placeholder")))
    expected = {i: facts_of(x) for i, x in values if _is_plain_parameter(x)}
    fitting: set[int] = set()

    def run(*inputs: Any) -> Any:
        weights = tuple([inputs[i] for i in expected])
        if type(weights[0]) is FakeTensor:  # DDP's optimiser calls it while it compiles.
            return module.forward(*inputs)
        fingerprint = native.fingerprint(weights)
        if fingerprint not in fitting:
            if any(facts_of(inputs[i]) != facts for i, facts in expected.items()):
                return module.forward(*inputs)
            if len(fitting) > _MOST_FINGERPRINTS:
                fitting.clear()
            fitting.add(fingerprint)
        return function(*inputs)

    return run if expected else function


def _is_plain_parameter(x: Any) -> bool:
    is_plain = type(x) is FakeTensor and isinstance(x, nn.Parameter) and x.layout is torch.strided
    return is_plain and all(type(step) is int for step in x.stride())


def _noted_copy(module: fx.GraphModule, weights: Sequence[bool] | None) -> tuple[fx.Graph, bool]:
    """Also says if it records gradients. For the body of a checkpoint, `weights` says which inputs
    are parameters or buffers."""
    graph = copy.deepcopy(module.graph)
    for node in graph.nodes:
        node.meta.pop("notes", None)
        node.meta.pop("grapharg", None)  # Its weak reference would make `swap_tensors` refuse.
        # The wrappers give Dynamo their formulas, which only Inductor could fuse again.
        if own := _routing.op_behind_formula(node.target, node.kwargs):
            node.target, node.kwargs = own
    add_notes(graph, weights)
    records_gradients = weights is not None or may_differentiate(graph)
    if not records_gradients:
        note_inference(graph)
    return graph, records_gradients


def _rewritten(
    module: fx.GraphModule,
    graph: fx.Graph,
    records_gradients: bool,
    report: Report,
    has_unseen_readers: bool = True,
    can_repeat: bool = False,
    is_checkpointed: bool = False,
) -> Program:
    def rewrite_body(body: fx.GraphModule, weights: Sequence[bool]) -> Function:
        noted = _noted_copy(body, weights)
        return _rewritten(body, *noted, report, is_checkpointed=True).as_function()

    restore_checkpoints(module, graph, rewrite_body)
    # There is no other code to fall back on, and Dynamo's guards have checked the sizes.
    target = Target.of(
        graph, records_gradients, may_stop=False, has_unseen_readers=has_unseen_readers
    )

    def finish(graph: fx.Graph, own_report: Report) -> Function:
        if records_gradients:
            join_gradients_in_norms(graph, own_report)
            fuse_gradient_joins(graph, own_report)
            batch_weight_casts(graph, target)
            use_own_layers(graph, target, own_report)
        # A checkpoint's second run may end early, and must have counted only as far as it came.
        if not is_checkpointed:
            batch_counters(graph)
        return fx.GraphModule(module, graph).forward

    program = Program(graph, target, finish, can_repeat)
    report.extend(program.version.report, "")
    return program
