"""Drops calls that change nothing, such as diffusers' division by an output factor of 1."""

from torch import fx

from ..graph.aliasing import allocates
from ..graph.analysis import Analysis
from ..graph.nodes import is_sole_use
from ..graph.notes import dtype_of, floats, layout_of
from ..graph.op_table import is_number, read


def drop_neutral_calls(analysis: Analysis) -> bool:
    """Says whether any has gone."""
    has_dropped = False
    for node in list(analysis.graph.nodes):
        op = read(node, "identity", "mul", "div")
        if op and floats(node) and floats(x := op.operands[0]):
            is_one = op.kind != "identity" and is_number(op.operands[1]) and op.operands[1] == 1
            if op.kind == "identity" or (is_one and _can_stand_for(x, node)):
                node.replace_all_uses_with(x)
                analysis.graph.erase_node(node)
                has_dropped = True
    return has_dropped


def _can_stand_for(x: fx.Node, node: fx.Node) -> bool:
    """The product is a tensor of its own, so nothing else may have `x`."""
    is_alike = (dtype_of(x), layout_of(x)) == (dtype_of(node), layout_of(node))
    return is_alike and allocates(x) and is_sole_use(x, node)
