"""In training, a batch norm whose result is split along the channels writes each piece apart.

A convolution would copy its piece, in both passes, and the split would copy the gradients together.
"""

import operator
from dataclasses import replace
from typing import Any

from torch import fx

from ..graph.aliasing import allocates, readers
from ..graph.layouts import dense, is_like_channels_last, is_standard
from ..graph.nodes import sole_user
from ..graph.notes import dtype_of, facts_of, floats, layout_of, notes, shape_of
from ..graph.op_table import name_of
from .fusion import Fusion, Producer
from .plan import Plan

# Its call stays, but a cat may give it a destination.
_PIECE = Producer("", (), engines=(lambda *_: None,), writes_strided=True, records_into_out=True)


def splits_channels(node: fx.Node) -> bool:
    if name_of(node) not in ("chunk", "split") or not node.args or not floats(node.args[0]):
        return False
    dim = node.args[2] if len(node.args) > 2 else node.kwargs.get("dim", 0)
    return type(dim) is int and dim % len(shape_of(node.all_input_nodes[0])) == 1


def pieces_of(split: fx.Node) -> list[fx.Node]:
    """In their order, if the graph has them all. Dynamo leaves out those that nothing reads."""
    pieces: dict[Any, fx.Node] = {x.args[1]: x for x in split.users if x.target is operator.getitem}
    in_order = [pieces[i] for i in range(len(pieces)) if i in pieces and floats(pieces[i])]
    width = sum(shape_of(piece)[1] for piece in in_order)
    return in_order if width == shape_of(split.all_input_nodes[0])[1] else []


def fuse_splits(plan: Plan) -> None:
    for last, fusion in list(plan.fusions.items()):
        split, norm = sole_user(last), fusion.producer
        is_plain_norm = norm.name == "batch_norm" and len(fusion.maps()) == 1
        if not (is_plain_norm and norm.records_into_out and split and last.next is split):
            continue
        pieces = pieces_of(split) if splits_channels(split) else []
        if not (1 < len(pieces) == len(split.users) and _can_stand_alone(plan, last, pieces)):
            continue
        del plan.fusions[last]
        notes(split).records_gradients = notes(last).records_gradients
        plan.keep(replace(fusion, nodes=(*fusion.nodes, split)))
        for piece in pieces:
            _, strides = dense(shape_of(piece), is_like_channels_last(layout_of(last)))
            notes(piece).floats = facts_of(piece)._replace(strides=strides)
            plan.keep(Fusion((piece,), _PIECE, dtype=dtype_of(piece)))


def _can_stand_alone(plan: Plan, whole: fx.Node, pieces: list[fx.Node]) -> bool:
    """Whether nothing could tell that they are no views. Sizes of 1 leave a layout open."""
    widths = [shape_of(piece)[1] for piece in pieces]
    return (
        min(*widths, shape_of(whole)[2:].numel()) > 1
        and is_standard(layout_of(whole))
        and not any(notes(x).has_symbolic_width for x in (whole, *pieces))
        and not plan.aliasing.may_change_after(whole, whole)
        and all(allocates(user) for piece in pieces for user in readers(piece))
    )
