"""Finds partial-channel and zero-padded residuals, and leaves one node for each.

The widths are the example's. Guards pin those that the model computes, and the site checks all.
"""

import operator
from typing import Any

from torch import fx

from ..analysis.aliasing import Aliasing, readers
from ..analysis.node_metadata import dtype_of, floats, is_plain_value, layout_of, shape_of
from ..analysis.nodes import add_value, condense, is_sole_use, pin_numbers, value_of
from ..analysis.op_table import Op, add_to_first_channels, name_of, read
from ..runtime import layouts
from ..runtime.guards import UncoveredCallError, expect
from .fusion_plan import FusionPlan

_ALL = slice(None)


def recognize_shortcuts(plan: FusionPlan) -> None:
    """The sum of a wide and a narrow tensor over the first channels."""
    for node in list(plan.graph.nodes):
        add = read(node, "add")
        if add and add.options == {"alpha": 1} and all(map(floats, (node, *add.operands))):
            for first, second in (add.operands, add.operands[::-1]):
                if any(
                    spelling(node, add, first, second, plan.aliasing) for spelling in _SHORTCUTS
                ):
                    break


def _padded(node: fx.Node, add: Op, wide: fx.Node, padded: fx.Node, aliasing: Aliasing) -> bool:
    """`wide + F.pad(narrow, channels)` and `wide + cat([narrow, zeros], 1)`."""
    padding = read(padded, "zero_pad", "cat")
    if padding is None or not is_sole_use(padded, node) or shape_of(padded) != shape_of(wide):
        return False
    narrow, *rest = padding.operands
    if padding.kind == "cat":
        is_padding = len(rest) == 1 and _size_of_zeros(rest[0], padded) is not None
    else:
        amounts = value_of(padding.options["pad"])
        is_padding = isinstance(amounts, (list, tuple)) and all(x == 0 for x in amounts[:-1])
    if not (is_padding and _is_narrower(narrow, wide) and dtype_of(node) == dtype_of(wide)):
        return False
    if not aliasing.can_postpone([narrow], padded, node):
        return False
    if add.in_place and not aliasing.is_private(add.operands[0], node):
        return False
    if rest:
        _guard_zeros(rest[0], narrow, padded)
    else:
        pin_numbers(padding.options["pad"])
    _condense([*rest, padded, node], wide, narrow)
    return True


def _rejoined(node: fx.Node, add: Op, head: fx.Node, narrow: fx.Node, aliasing: Aliasing) -> bool:
    """`cat([wide[:, :k] + narrow, wide[:, k:]], 1)`."""
    wide, cat = _head_of(head, node, narrow), next(iter(node.users), node)
    joined = read(cat, "cat")
    if wide is None or joined is None or add.in_place or not is_sole_use(node, cat):
        return False
    first, tail, *others = (*joined.operands, None)
    if first is not node or others != [None] or _channels(tail) != (shape_of(narrow)[1], None):
        return False
    if tail.args[0] is not wide or not is_sole_use(tail, cat) or shape_of(cat) != shape_of(wide):
        return False
    if not aliasing.can_postpone([wide, narrow], node, cat) or not _shares_mode(
        aliasing, [head, tail, cat]
    ):
        return False
    pin_numbers([head.args[1], tail.args[1]])
    _condense([head, node, tail, cat], wide, narrow)
    return True


def _assigned(node: fx.Node, add: Op, head: fx.Node, narrow: fx.Node, aliasing: Aliasing) -> bool:
    """`wide[:, :k] += narrow`, and the same by `=` or by `add_`."""
    wide, nodes = _head_of(head, node, narrow), [head, node, *node.users]
    if wide is None or (add.in_place and add.operands[0] is not head):
        return False
    last = nodes[-1]
    if last is node:
        is_assigned = add.in_place
    else:
        assignment = read(last, "setitem")
        is_assigned = (
            len(nodes) == 3
            and assignment is not None
            and assignment.operands == (wide, node)
            and _channels(last) == _channels(head)
        )
    if not is_assigned or aliasing.may_overlap(wide, narrow):
        return False
    later = [user for user in readers(wide) if aliasing.place[user] > aliasing.place[last]]
    if not aliasing.is_private(wide, *nodes, *later):
        return False
    if not aliasing.can_postpone([wide, narrow], node, last) or not _shares_mode(aliasing, nodes):
        return False
    pin_numbers([x.args[1] for x in nodes if x is not node])
    wide.replace_all_uses_with(last, later.__contains__)
    last.meta["floats"] = wide.meta["floats"]
    _condense(nodes, wide, narrow)
    return True


_SHORTCUTS = (_padded, _rejoined, _assigned)


def _shares_mode(aliasing: Aliasing, nodes: list[fx.Node]) -> bool:
    """A slice that was taken under `no_grad` passes no gradient on."""
    return all(aliasing.can_postpone([], node, nodes[-1]) for node in nodes)


def _condense(nodes: list[fx.Node], wide: fx.Node, narrow: fx.Node) -> None:
    condense(nodes, add_to_first_channels, wide, narrow, (shape_of(wide)[1], shape_of(narrow)[1]))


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


def _guard_zeros(zeros: fx.Node, narrow: fx.Node, cat: fx.Node) -> None:
    """In every call they must fit beside `narrow`, and be as wide as in the example."""
    graph, sizes = zeros.graph, _size_of_zeros(zeros, cat)
    with graph.inserting_before(cat):
        if isinstance(sizes, fx.Node) and not is_plain_value(sizes):
            sizes = add_value(graph, getattr, sizes, "shape", value=shape_of(sizes))
        shape = add_value(graph, getattr, narrow, "shape", value=shape_of(narrow))
        wanted = [
            add_value(graph, operator.getitem, shape, d) for d in range(len(shape_of(narrow)))
        ]
        wanted[1] = shape_of(zeros)[1]  # type: ignore[call-overload]
        add_value(graph, expect, add_value(graph, tuple, sizes), tuple(wanted), value=True)


def _is_narrower(narrow: fx.Node, wide: fx.Node) -> bool:
    if not (floats(narrow) and floats(wide)):
        return False
    if {"constant", "has_symbolic_width"} & {*narrow.meta, *wide.meta}:
        return False
    few, many = shape_of(narrow), shape_of(wide)
    return (
        len(few) == len(many) > 1
        and 0 < few[1] < many[1]
        and (len(few) != 3 or _follows_a_convolution(narrow) or _follows_a_convolution(wide))
        and dtype_of(narrow) == dtype_of(wide)
        and _layouts_agree(wide, narrow)
    )


def _layouts_agree(wide: fx.Node, narrow: fx.Node) -> bool:
    try:
        layouts.shortcut(layout_of(wide), layout_of(narrow))
    except UncoveredCallError:
        return False
    return True


def _follows_a_convolution(node: Any) -> bool:
    """Otherwise dimension 1 of three may be a sequence's length, which varies between calls."""
    while op := read(node, "activation", "add", "mul"):
        node = op.operands[0]
    return read(node, "conv", "batch_norm") is not None


def _channels(node: Any) -> tuple[Any, Any] | None:
    """The `a` and `b` of `x[:, a:b]`, in the example."""
    op = read(node, "getitem", "setitem")
    index = op and op.options["index"]
    if not isinstance(index, tuple) or len(index) < 2 or not isinstance(index[1], slice):
        return None
    if index[0] != _ALL or index[1].step or any(x not in (_ALL, ...) for x in index[2:]):
        return None
    start, stop = value_of((index[1].start or 0, index[1].stop))
    return None if isinstance(start, fx.Node) or isinstance(stop, fx.Node) else (start, stop)


def _head_of(head: fx.Node, user: fx.Node, narrow: fx.Node) -> fx.Node | None:
    """The `wide` of `head = wide[:, :k]`, where k is the width of `narrow`."""
    channels = _channels(head)
    if channels is None or channels[0] != 0 or not is_sole_use(head, user):
        return None
    wide: Any = head.args[0]
    return wide if shape_of(head) == shape_of(narrow) and _is_narrower(narrow, wide) else None
