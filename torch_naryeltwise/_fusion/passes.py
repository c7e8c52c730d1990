"""The passes over a graph, in order. None of them names a model, or sees a weight's values.

They take a torch.fx graph of plain calls whose inputs include the weights, with the notes of
graph/notes.py, and know nothing of how it was captured.
"""

from torch import fx

from .graph.aliasing import Aliasing
from .graph.analysis import Analysis, Target
from .graph.derivation import Derivation
from .graph.nodes import drop_unused
from .graph.vectors import note_steady_calls
from .idioms.activations import find_activations
from .idioms.biases import split_biases, split_biases_of_own_layers
from .idioms.gates import merge_gates
from .idioms.masks import drop_open_masks
from .idioms.neutral import drop_neutral_calls
from .idioms.norms import find_norms
from .idioms.padding import merge_padding
from .idioms.shortcuts import find_shortcuts
from .idioms.stacks import expand_stacks
from .ops.cats import assign_cat_buffers
from .ops.chains import fuse_chains
from .ops.channels_last import choose_channels_last
from .ops.convolutions import attach_convolutions
from .ops.gated_units import fuse_gated_units
from .ops.layers import fuse_layers
from .ops.lowering import assign_overwrites, lower
from .ops.lp_norm import fuse_lp_norms
from .ops.norms import fuse_norms
from .ops.padding import assign_padded_buffers
from .ops.plan import Plan
from .ops.pooling import fuse_pooling
from .ops.splits import fuse_splits
from .ops.sums import fuse_sums
from .ops.upsampling import fuse_upsamplings
from .report import Report

# An idiom says if it has added or merged tensors, of which the analysis would know nothing.
_IDIOMS = (
    drop_neutral_calls,
    drop_open_masks,
    merge_gates,
    expand_stacks,
    find_activations,
    find_norms,
    find_shortcuts,
    merge_padding,
    split_biases_of_own_layers,
)
# A producer with an epilogue of its own comes before the sums, which take all that is left.
_PRODUCERS = (
    fuse_norms,
    fuse_splits,
    fuse_lp_norms,
    fuse_pooling,
    fuse_gated_units,
    fuse_chains,
    fuse_sums,
)
_ATTACHMENTS = (fuse_upsamplings, fuse_layers, attach_convolutions)
_DESTINATIONS = (assign_cat_buffers, assign_padded_buffers, assign_overwrites)


def rewrite(
    graph: fx.Graph, target: Target, doubted: frozenset[str]
) -> tuple[Report, Derivation, bool]:
    """Edits the graph, and also says whether it may write its inputs.

    The `doubted` calls get no rewriting that rests on a limit.
    """
    note_steady_calls(graph, Aliasing(graph))
    drop_unused(graph)
    choose_channels_last(graph, target)
    split_biases(graph, target)
    analysis = Analysis(graph, target)
    for idiom in _IDIOMS:
        if idiom(analysis):
            analysis = Analysis(graph, target)
    plan = Plan(graph, target, doubted)
    for rule in _PRODUCERS + _ATTACHMENTS + _DESTINATIONS:
        rule(plan)
    report, derivation = lower(plan)
    drop_unused(graph)
    return report, derivation, plan.aliasing.may_write_inputs()
