"""Drops calls that change nothing, such as diffusers' division by an output factor of 1."""

from typing import Any

from torch import fx

from ..graph.aliasing import allocates
from ..graph.analysis import Analysis
from ..graph.layouts import dense, is_like_channels_last
from ..graph.nodes import is_sole_use
from ..graph.notes import dtype_of, facts_of, floats, layout_of, notes, shape_of
from ..graph.op_table import is_number, name_of, read


def drop_neutral_calls(analysis: Analysis) -> bool:
    """Says whether any has gone."""
    has_dropped = False
    for node in list(analysis.graph.nodes):
        x: Any = node.args[0] if node.args and floats(node) else None
        if floats(x) and _is_neutral(analysis, node, x):
            cats = [y for y in node.users if read(y, "cat") and name_of(node) == "contiguous"]
            node.replace_all_uses_with(x)
            for cat in cats:
                parts = map(layout_of, filter(floats, cat.all_input_nodes))
                _, strides = dense(shape_of(cat), all(map(is_like_channels_last, parts)))
                notes(cat).floats = facts_of(cat)._replace(strides=strides)
            analysis.graph.erase_node(node)
            has_dropped = True
    return has_dropped


def _is_neutral(analysis: Analysis, node: fx.Node, x: fx.Node) -> bool:
    if op := read(node, "mul", "div"):
        return is_number(op.operands[1]) and op.operands[1] == 1 and _can_stand_for(x, node)
    if name_of(node) == "contiguous" and is_like_channels_last(layout_of(x)):
        is_lasting = not analysis.aliasing.is_written_after(node, node)
        return is_lasting and all(_turns_back(user, node) for user in node.users)
    return read(node, "identity") is not None


def _turns_back(user: fx.Node, x: fx.Node) -> bool:
    """Whether it is a convolution that works in channels_last whatever the layout of `x`, or a cat
    that only such convolutions read."""
    if read(user, "cat"):
        return floats(user) is not None and all(_turns_back(y, user) for y in user.users)
    conv = read(user, "conv")
    weight: Any = conv and conv.operands == (x,) and conv.options["weight"]
    return bool(
        floats(weight) and notes(weight).is_weight and is_like_channels_last(layout_of(weight))
    )


def _can_stand_for(x: fx.Node, node: fx.Node) -> bool:
    """The product is a tensor of its own, so nothing else may have `x`."""
    is_alike = (dtype_of(x), layout_of(x)) == (dtype_of(node), layout_of(node))
    return is_alike and allocates(x) and is_sole_use(x, node)
