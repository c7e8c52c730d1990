"""The rewrite rules, in the order of their use. None of them names a model.

They take a torch.fx graph of plain calls, with the notes that analysis/node_metadata.py lists, and
know nothing of how it was captured. They fold only what is marked as constant, and their sites
record gradients where those are on, so a front end with live weights can use them too.
"""

from dataclasses import dataclass

from torch import fx

from ..report import Report
from .activation_idioms import (
    recognize_hard_activations,
    recognize_self_gating,
    recognize_single_slopes,
)
from .assembly import assemble
from .biases import add_remaining_biases, split_biases
from .cat_buffers import share_cat_buffers
from .chains import fuse_chains
from .concatenation import fuse_concatenations
from .constants import drop_unused_numbers, fold_constants
from .epilogues import fuse_epilogues
from .fusion_plan import FusionPlan
from .gates import merge_gates
from .gelu_idiom import recognize_gelu
from .normalization import fuse_normalizations
from .norms import fuse_norms
from .pooling import fuse_pooling
from .resampling import upsample_in_sums, upsample_the_rest
from .shortcut_idioms import recognize_shortcuts
from .stacked_sums import recognize_stacked_sums
from .sums import fuse_sums

_IDIOMS = (
    recognize_gelu,
    recognize_hard_activations,
    recognize_self_gating,
    recognize_single_slopes,
    recognize_shortcuts,
)
_RULES = (fuse_norms, fuse_normalizations, fuse_chains, fuse_sums)
_FROZEN_RULES = (fuse_pooling, upsample_in_sums, share_cat_buffers)


@dataclass
class Rewriting:
    report: Report
    may_write_inputs: bool


def rewrite(graph: fx.Graph, has_unseen_readers: bool, is_frozen: bool) -> Rewriting:
    """Edits the graph. `has_unseen_readers` says that the model goes on with its results.

    A frozen graph is one of `fuse`: it records no gradients, and may stop where a call differs.
    """
    drop_unused_numbers(graph)
    fold_constants(graph)
    split_biases(graph)
    merge_gates(graph)
    plan = FusionPlan(graph, has_unseen_readers, is_frozen)
    if is_frozen and recognize_stacked_sums(plan):
        plan = FusionPlan(graph, has_unseen_readers, is_frozen)
    for edit in _IDIOMS:
        edit(plan)
    plan.renew_analyses()
    for rule in _RULES + (_FROZEN_RULES if is_frozen else ()):
        rule(plan)
    fuse_concatenations(plan)
    if is_frozen:
        fuse_epilogues(plan)
    report = assemble(plan)
    if is_frozen:
        upsample_the_rest(plan, report)
        add_remaining_biases(graph, report)
    drop_unused_numbers(graph)
    return Rewriting(report, plan.aliasing.may_write_inputs())
