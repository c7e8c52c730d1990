"""The `torch.compile` back end. pyproject.toml and pickles of compiled models name it here.

It rewrites a graph of Dynamo's with the shared passes, and with those for training. The result is
plain Python calls, which run under ordinary autograd.
"""

import copy
import logging
import warnings
from collections.abc import Sequence
from typing import Any

from torch import fx

from .. import _routing
from .dynamo.batching import batch_counters, batch_weight_casts
from .dynamo.checkpoints import restore_checkpoints
from .dynamo.gradient_joins import fuse_gradient_joins
from .dynamo.notes import add_notes, may_differentiate, note_inference
from .graph.analysis import Target
from .graph.codegen import Function
from .program import Program
from .report import Report

_LOGGER = logging.getLogger("torch_naryeltwise")


def naryeltwise(module: fx.GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Function:
    if settings:
        warnings.warn(f"the naryeltwise back end ignores {' and '.join(settings)}", stacklevel=2)
    report = Report()
    function = _compile(module, report, weights=None)
    _LOGGER.info("%s", report)
    return function


def _compile(module: fx.GraphModule, report: Report, weights: Sequence[bool] | None) -> Function:
    """For the body of a checkpoint, `weights` says which inputs are parameters or buffers."""
    graph = copy.deepcopy(module.graph)
    for node in graph.nodes:
        node.meta.pop("grapharg", None)  # Its weak reference would make `swap_tensors` refuse.
        # The wrappers give Dynamo their formulas, which only Inductor could fuse again.
        if own := _routing.op_behind_formula(node.target, node.kwargs):
            node.target, node.kwargs = own
    add_notes(graph, weights)
    is_checkpointed = weights is not None
    records_gradients = is_checkpointed or may_differentiate(graph)
    if not records_gradients:
        note_inference(graph)
    restore_checkpoints(module, graph, lambda body, weights: _compile(body, report, weights))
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
    return program if program.version.derivation else program.version.function
