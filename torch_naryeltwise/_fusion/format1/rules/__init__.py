"""The rules, in the order of their use. The first ones edit the graph; the others fill a draft."""

from torch import fx

from ..draft import Draft
from .activation_idioms import recognize_hard_activations, recognize_self_gating
from .chains import fuse_chains
from .concatenation import fuse_concatenations
from .constants import fold_constants
from .normalization import fuse_normalizations
from .shortcut_idioms import recognize_shortcuts
from .sums import fuse_sums
from .tidying import drop_idle_calls, follow_writes


def apply_rules(graph: fx.Graph) -> Draft:
    for edit in (
        drop_idle_calls,
        follow_writes,
        fold_constants,
        recognize_hard_activations,
        recognize_self_gating,
        recognize_shortcuts,
    ):
        edit(graph)
    draft = Draft(graph)
    for rule in (fuse_normalizations, fuse_chains, fuse_sums, fuse_concatenations):
        rule(draft)
    return draft
