"""The `torch.compile` back end, which pyproject.toml registers as "naryeltwise".

Dynamo captures a graph and guards it. This rewrites the graph with `fuse`'s rules, and gives it
back as plain Python calls, which run under ordinary autograd.
"""

import copy
import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from ... import _ops, _routing
from ..analysis.op_table import add_to_first_channels
from ..report import Report
from ..rules import rewrite
from ..runtime.sites import Site
from .batching import batch_counters, batch_weight_casts
from .checkpoints import restore_checkpoints
from .gradient_joins import fuse_gradient_joins
from .notes import add_notes

_LOGGER = logging.getLogger("torch_naryeltwise")


def naryeltwise(
    module: fx.GraphModule, example_inputs: Sequence[Any], **settings: Any
) -> Callable[..., Any]:
    if settings:
        warnings.warn(f"the naryeltwise back end ignores {' and '.join(settings)}", stacklevel=2)
    report = Report()
    rewritten = _rewritten(module, report, weights=None)
    _LOGGER.info("%s", report)
    return rewritten


def _rewritten(
    module: fx.GraphModule, report: Report, weights: Sequence[bool] | None
) -> Callable[..., Any]:
    """For the body of a checkpoint, `weights` says which inputs are parameters or buffers."""
    graph = copy.deepcopy(module.graph)
    _restore_own_ops(graph)
    add_notes(graph, weights)
    restore_checkpoints(module, graph, lambda body, weights: _rewritten(body, report, weights))
    report.extend(rewrite(graph, has_unseen_readers=True, is_frozen=False).report, "")
    _disable_fallbacks(graph)
    fuse_gradient_joins(graph, report)
    # A checkpoint's second run may end early, and must then have counted only as far as it came.
    if weights is None:
        batch_counters(graph)
    batch_weight_casts(graph)
    return fx.GraphModule(module, graph).forward


def _restore_own_ops(graph: fx.Graph) -> None:
    """The wrappers give Dynamo their formulas, which only Inductor could fuse again."""
    for node in graph.nodes:
        if own := _routing.op_behind_formula(node.target, node.kwargs):
            node.target, node.kwargs = own


def _disable_fallbacks(graph: fx.Graph) -> None:
    """There is no other code to fall back on, and Dynamo's guards have checked the sizes."""
    for node in graph.nodes:
        if isinstance(node.target, Site):
            node.target.may_stop = False
        elif node.target is add_to_first_channels:
            node.target, node.args = _ops.shortcut, (list(node.args[:2]),)
