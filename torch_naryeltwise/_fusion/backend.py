"""The `torch.compile` back end. pyproject.toml and pickles of compiled models name it here.

It rewrites a graph of Dynamo's with the shared passes, and with those for training. The result is
plain Python calls, which run under ordinary autograd.
"""

import copy
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn

from .. import _routing
from .._extension import native
from .dynamo.batching import batch_counters, batch_weight_casts
from .dynamo.checkpoints import restore_checkpoints
from .dynamo.gradient_joins import fuse_gradient_joins
from .dynamo.host_work import draws, host_work_in
from .dynamo.notes import add_notes, may_differentiate, note_inference, value_of
from .dynamo.replaying import LOGGER, Replayed, Signature, replay_device
from .graph.analysis import Target
from .graph.codegen import Function
from .program import Program
from .replay.workload import Workload
from .report import Report


def naryeltwise(module: fx.GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Function:
    is_requested = str(settings.get("mode")).lower() == "reduce-overhead"
    if ignored := [name for name in settings if name != "mode" or not is_requested]:
        warnings.warn(f"the naryeltwise back end ignores {' and '.join(ignored)}", stacklevel=2)
    report, (graph, is_training) = Report(), _noted_copy(module, weights=None)
    device = replay_device(graph) if is_requested or not is_training else None
    obstacle = host_work_in(module, device) if device else ""
    signature = Signature(graph, device) if device and not obstacle else None
    program = _rewritten(module, graph, is_training, report, is_checkpointed=False)
    may_draw, has_bodies = bool(signature) and draws(module), any(True for _ in module.children())
    if may_draw and not is_requested:
        obstacle = 'it draws random numbers, and so needs mode="reduce-overhead"'
    elif signature and not (has_bodies or Workload(program.version.graph).saves_launches()):
        obstacle = "it has too few kernels"
    report.replayed += [("", "0", obstacle)] if obstacle else []
    LOGGER.info("%s", report)
    function = program.as_function()
    if device and signature and not obstacle:
        options = {"is_training": is_training, "is_requested": is_requested, "draws": may_draw}
        function = Replayed(program, signature, device, **options).__call__
    return (
        function if is_training or not torch.is_grad_enabled() else _until_thawed(module, function)
    )


def _until_thawed(module: fx.GraphModule, function: Function) -> Function:
    """Dynamo in PyTorch 2.11 keeps its graph when a frozen parameter comes to require grad."""
    values = map(value_of, module.graph.find_nodes(op="placeholder"))
    frozen = [
        i for i, x in enumerate(values) if isinstance(x, nn.Parameter) and not x.requires_grad
    ]

    def run(*inputs: Any) -> Any:
        is_thawed = native.any_requires_grad(tuple([inputs[i] for i in frozen]))
        return module.forward(*inputs) if is_thawed else function(*inputs)

    return run if frozen else function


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
    is_checkpointed: bool,
) -> Program:
    def rewrite_body(body: fx.GraphModule, weights: Sequence[bool]) -> Function:
        return _rewritten(body, *_noted_copy(body, weights), report, True).as_function()

    restore_checkpoints(module, graph, rewrite_body)
    # There is no other code to fall back on, and Dynamo's guards have checked the sizes.
    target = Target.of(graph, records_gradients, may_stop=False, has_unseen_readers=True)

    def finish(graph: fx.Graph, own_report: Report) -> Function:
        if records_gradients:
            fuse_gradient_joins(graph, own_report)
            batch_weight_casts(graph, target)
        # A checkpoint's second run may end early, and must have counted only as far as it came.
        if not is_checkpointed:
            batch_counters(graph)
        return fx.GraphModule(module, graph).forward

    program = Program(graph, target, finish)
    report.extend(program.version.report, "")
    return program
