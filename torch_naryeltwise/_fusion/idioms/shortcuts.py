"""Finds partial-channel and zero-padded residuals, and leaves one node for each.

The widths are the example's. Guards pin those that the model computes, and the site checks all.
"""

import operator
from collections.abc import Sequence
from typing import Any

from torch import fx

from ..graph import layouts
from ..graph.aliasing import readers
from ..graph.analysis import Analysis
from ..graph.guards import UncoveredCallError, expect
from ..graph.nodes import add_check, add_value, condense, is_sole_use, pin_numbers, value_of
from ..graph.notes import dtype_of, floats, is_plain_value, is_steady, layout_of, notes, shape_of
from ..graph.op_table import name_of, op_of, read
from ..graph.patterns import Match, call, either, named
from ..graph.spelled_calls import add_to_first_channels

_ALL = slice(None)
_HEAD_SUM = call("add", named("head", call("getitem", "wide")), "narrow")
_PADDING = either(call("zero_pad", "narrow"), call("cat", "narrow", "zeros"))
# wide + F.pad(narrow, channels), and wide + cat([narrow, zeros], 1)
_PADDED = call("add", "wide", named("padded", _PADDING))
# cat([wide[:, :k] + narrow, wide[:, k:]], 1)
_REJOINED = call("cat", _HEAD_SUM, named("tail", call("getitem", "wide")))


def find_shortcuts(analysis: Analysis) -> None:
    def replace(calls: Sequence[fx.Node], found: dict[str, Any], *numbers: Any) -> None:
        pin_numbers(numbers)
        parts = found["wide"], found["narrow"]
        widths = tuple(shape_of(x)[1] for x in parts) if analysis.target.may_stop else None
        condense(calls, add_to_first_channels, *parts, widths)

    for found, calls in analysis.spellings(_PADDED, "add", may_write=True):
        padded, zeros = found["padded"], found.get("zeros")
        amounts = [] if zeros else op_of(padded).options["pad"]
        is_behind = isinstance(amounts, (list, tuple)) and not any(value_of(amounts)[:-1])
        if not (is_behind and _is_narrower(found) and _is_like(found["wide"], padded, calls[-1])):
            continue
        if zeros is None:
            replace(calls, found, amounts)
        elif (sizes := _size_of_zeros(zeros, padded)) is not None:
            _guard_zeros(zeros, sizes, found["narrow"], padded)
            replace([zeros, *calls], found)
    for found, calls in analysis.spellings(_REJOINED, "cat"):
        head, tail, wide = found["head"], found["tail"], found["wide"]
        is_split = _is_head(found) and _channels(tail) == (shape_of(head)[1], None)
        if is_split and _is_like(wide, calls[-1]):
            replace(calls, found, head.args[1], tail.args[1])
    for add in list(analysis.graph.nodes):
        for found, _ in _HEAD_SUM(add, Match({})):
            if nodes := _is_head(found) and _assignment(analysis, add, found):
                replace(nodes, found, *(x.args[1] for x in nodes if x is not add))
                break


def _assignment(analysis: Analysis, add: fx.Node, found: dict[str, Any]) -> list[fx.Node]:
    """The calls of `wide[:, :k] += narrow`, or of the same by `=` or by `add_`. The last of them
    takes over the later readers of `wide`."""
    head, wide, narrow, aliasing = found["head"], found["wide"], found["narrow"], analysis.aliasing
    nodes, op = [head, add, *add.users], op_of(add)
    last, assignment = nodes[-1], read(nodes[-1], "setitem")
    is_stored = assignment and assignment.operands == (wide, add) and len(nodes) == 3
    is_assigned = op.in_place if last is add else is_stored and _channels(last) == _channels(head)
    writes_other = op.in_place and op.operands[0] is not head
    if not is_assigned or not is_sole_use(head, add) or writes_other:
        return []
    later = [user for user in readers(wide) if aliasing.place[user] > aliasing.place[last]]
    if (
        aliasing.group(wide) is aliasing.group(narrow)
        or not aliasing.is_private(wide, *nodes, *later)
        or not aliasing.can_postpone([wide, narrow], add, last)
        or not aliasing.can_postpone([], head, last)  # A slice under `no_grad` passes no gradient.
    ):
        return []
    wide.replace_all_uses_with(last, later.__contains__)
    notes(last).floats = floats(wide)
    return nodes


def _is_like(wide: fx.Node, *others: fx.Node) -> bool:
    return all((shape_of(x), dtype_of(x)) == (shape_of(wide), dtype_of(wide)) for x in others)


def _size_of_zeros(node: Any, user: fx.Node) -> Any:
    """The sizes that the node is given, if it makes zeros for this user alone."""
    if not (floats(node) and is_sole_use(node, user)) or node.op == "placeholder":
        return None
    name = name_of(node)
    if name == "zeros_like":
        return node.all_input_nodes[0]
    sizes = node.args[1:] if name == "new_zeros" else node.args if name == "zeros" else None
    if sizes is not None and len(sizes) < 2:
        sizes = sizes[0] if sizes else node.kwargs["size"]
    return sizes


def _guard_zeros(zeros: fx.Node, sizes: Any, narrow: fx.Node, cat: fx.Node) -> None:
    """In every call they must fit beside `narrow`, and be as wide as in the example."""
    graph, rank = zeros.graph, len(shape_of(narrow))
    with graph.inserting_before(cat):
        if isinstance(sizes, fx.Node) and not is_plain_value(sizes):
            sizes = add_value(graph, getattr, sizes, "shape", value=shape_of(sizes))
        shape = add_value(graph, getattr, narrow, "shape", value=shape_of(narrow))
        wanted: list[Any] = [add_value(graph, operator.getitem, shape, d) for d in range(rank)]
        wanted[1] = shape_of(zeros)[1]
        add_check(graph, expect, add_value(graph, tuple, sizes), tuple(wanted))


def _is_narrower(found: dict[str, Any]) -> bool:
    wide, narrow = parts = found["wide"], found["narrow"]
    if not all(floats(x) and not (is_steady(x) or notes(x).has_symbolic_width) for x in parts):
        return False
    few, many = shape_of(narrow), shape_of(wide)
    if not (len(few) == len(many) > 1 and 0 < few[1] < many[1]):
        return False
    try:
        layouts.shortcut(layout_of(wide), layout_of(narrow))
    except UncoveredCallError:
        return False
    has_channels = len(few) != 3 or any(map(_follows_a_convolution, parts))
    return has_channels and dtype_of(narrow) == dtype_of(wide)


def _follows_a_convolution(node: Any) -> bool:
    """Otherwise dimension 1 of three may be a sequence's length, which varies between calls."""
    while op := read(node, "activation", "add", "mul"):
        node = op.operands[0]
    return read(node, "conv", "batch_norm") is not None


def _channels(node: Any) -> tuple[Any, Any] | None:
    """The `a` and `b` of `x[:, a:b]`, in the example."""
    index = op_of(node).options["index"]
    if not isinstance(index, tuple) or len(index) < 2 or not isinstance(index[1], slice):
        return None
    if index[0] != _ALL or index[1].step or any(x not in (_ALL, ...) for x in index[2:]):
        return None
    start, stop = value_of((index[1].start or 0, index[1].stop))
    return None if isinstance(start, fx.Node) or isinstance(stop, fx.Node) else (start, stop)


def _is_head(found: dict[str, Any]) -> bool:
    """Whether `head` is `wide[:, :k]`, where k is the width of `narrow`."""
    starts_at_zero = (_channels(found["head"]) or [None])[0] == 0
    return starts_at_zero and _is_narrower(found) and _is_like(found["narrow"], found["head"])
