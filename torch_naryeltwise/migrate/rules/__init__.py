"""The rules of release 0.1, in the order of their use."""

from collections.abc import Collection

from torch import fx

from ..draft import Draft
from . import idioms, sites, sums, tidying


def simplify(graph: fx.Graph) -> None:
    tidying.drop_idle_calls(graph)
    tidying.follow_writes(graph)
    tidying.fold_constants(graph)
    idioms.recognize_hard_activations(graph)
    idioms.recognize_self_gating(graph)
    idioms.recognize_shortcuts(graph)


def apply_rules(graph: fx.Graph, kept: Collection[fx.Node], folded: Collection[fx.Node]) -> Draft:
    """No site takes the `kept` nodes. The `folded` convolutions take in the sums after them."""
    draft = Draft(graph, kept)
    sites.fuse_normalizations(draft)
    sites.fuse_chains(draft)
    for total in sums.Sums(draft).found.values():
        sites.settle_sum(draft, total, folded)
    sites.fuse_concatenations(draft)
    return draft
