"""The rewrite rules, in the order of their use. None of them names a model.

They take a torch.fx graph of plain calls, with the notes that analysis/node_metadata.py lists, and
know nothing of how it was captured. They fold only what is marked as constant, and their sites
record gradients where those are on, so a front end with live weights can use them too.
"""

from dataclasses import dataclass

from torch import fx

from ..report import Report
from .activation_idioms import recognize_hard_activations, recognize_self_gating
from .assembly import assemble
from .biases import split_biases
from .chains import fuse_chains
from .concatenation import fuse_concatenations
from .constants import drop_unused_numbers, fold_constants
from .fusion_plan import FusionPlan
from .gates import merge_gates
from .normalization import fuse_normalizations
from .norms import fuse_norms
from .shortcut_idioms import recognize_shortcuts
from .sums import fuse_sums


@dataclass
class Rewriting:
    report: Report
    may_write_inputs: bool


def rewrite(graph: fx.Graph, has_unseen_readers: bool = False) -> Rewriting:
    """Edits the graph. `has_unseen_readers` says that the model goes on with its results."""
    drop_unused_numbers(graph)
    fold_constants(graph)
    split_biases(graph)
    merge_gates(graph)
    plan = FusionPlan(graph, has_unseen_readers)
    for edit in (recognize_hard_activations, recognize_self_gating, recognize_shortcuts):
        edit(plan)
    plan.renew_analyses()
    for rule in (fuse_norms, fuse_normalizations, fuse_chains, fuse_sums, fuse_concatenations):
        rule(plan)
    report = assemble(plan)
    drop_unused_numbers(graph)
    return Rewriting(report, plan.aliasing.may_write_inputs())
