"""Finds operations that models spell in several calls, and leaves one node for each."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import fx

from ... import _ops
from ..._activations import Activation
from ..aliasing import Aliasing, readers
from ..draft import calls_of, is_sole_use
from ..facts import floats, shape_of
from ..spellings import Op, name_of, read

# x * outer(inner(x))
_SELF_GATED: dict[tuple[Activation | str, ...], Callable[..., Any]] = {
    (Activation("sigmoid"),): F.silu,
    (Activation("hardsigmoid"),): F.hardswish,
    (Activation("tanh"), "softplus"): F.mish,
}
_ALL = slice(None)


def _condense(nodes: list[fx.Node], function: Callable[..., Any], argument: Any) -> None:
    """The last node becomes function(argument), and the others go."""
    last = nodes[-1]
    last.meta = {
        "scope": last.meta["scope"],
        "floats": last.meta["floats"],
        "calls": [call for node in nodes for call in calls_of(node)],
    }
    last.op, last.target, last.args, last.kwargs = "call_function", function, (argument,), {}
    for node in reversed(nodes[:-1]):
        last.graph.erase_node(node)


def recognize_activations(graph: fx.Graph) -> None:
    """`x * sigmoid(x)`, `x * hardsigmoid(x)` and `x * tanh(softplus(x))`."""
    aliasing = Aliasing(graph)
    for node in list(graph.nodes):
        product = read(node, "mul")
        if product is None or not floats(node):
            continue
        if product.in_place and not aliasing.is_private(product.operands[0], node):
            continue
        for x, gate in (product.operands, product.operands[::-1]):
            nodes, steps = [node], []
            while gate is not x and (step := read(gate, "activation", "softplus")):
                if step.in_place or not is_sole_use(gate, nodes[0]):
                    break
                nodes.insert(0, gate)
                steps.append(step.options.get("activation", step.kind))
                (gate,) = step.operands
            function = _SELF_GATED.get(tuple(steps))
            if gate is x and function and aliasing.can_postpone([x], nodes[0], node):
                _condense(nodes, function, x)
                break


def recognize_shortcuts(graph: fx.Graph) -> None:
    """The sum of a wide and a narrow tensor over the first channels."""
    aliasing = Aliasing(graph)
    for node in list(graph.nodes):
        add = read(node, "add")
        if add and add.options["alpha"] == 1 and all(map(floats, (node, *add.operands))):
            for first, second in (add.operands, add.operands[::-1]):
                if any(spelling(node, add, first, second, aliasing) for spelling in _SHORTCUTS):
                    break


def _padded(node: fx.Node, add: Op, wide: fx.Node, padded: fx.Node, aliasing: Aliasing) -> bool:
    """`wide + F.pad(narrow, channels)` and `wide + cat([narrow, zeros], 1)`."""
    padding = read(padded, "zero_pad", "cat")
    if padding is None or not is_sole_use(padded, node) or shape_of(padded) != shape_of(wide):
        return False
    narrow, *rest = padding.operands
    if padding.kind == "cat":
        is_padding = len(rest) == 1 and _is_unread_zeros(rest[0], padded)
    else:
        amounts = padding.options["pad"]
        is_padding = isinstance(amounts, (list, tuple)) and all(x == 0 for x in amounts[:-1])
    if not (
        is_padding and _is_narrower(narrow, wide) and aliasing.can_postpone([narrow], padded, node)
    ):
        return False
    if add.in_place and not aliasing.is_private(add.operands[0], node):
        return False
    _condense([*rest, padded, node], _ops.shortcut, [wide, narrow])
    node.meta["keeps_type"] = add.in_place and add.operands[0] is wide
    return True


def _rejoined(node: fx.Node, add: Op, head: fx.Node, narrow: fx.Node, aliasing: Aliasing) -> bool:
    """`cat([wide[:, :k] + narrow, wide[:, k:]], 1)`."""
    wide, cat = _head_of(head, node, narrow), next(iter(node.users), node)
    joined = read(cat, "cat")
    if wide is None or joined is None or add.in_place or not is_sole_use(node, cat):
        return False
    first, tail, *others = (*joined.operands, None)
    channels = _channels(tail)
    if first is not node or others != [None] or channels is None or channels.stop is not None:
        return False
    if tail.args[0] is not wide or not is_sole_use(tail, cat) or shape_of(cat) != shape_of(wide):
        return False
    if not aliasing.can_postpone([wide, narrow], node, cat):
        return False
    _condense([head, node, tail, cat], _ops.shortcut, [wide, narrow])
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
    later = [user for user in wide.users if aliasing.place[user] > aliasing.place[last]]
    if not is_assigned or aliasing.may_overlap(wide, narrow):
        return False
    if not aliasing.is_private(wide, *nodes, *later) or not aliasing.can_postpone(
        [narrow], node, last
    ):
        return False
    wide.replace_all_uses_with(last, later.__contains__)
    last.meta["floats"] = wide.meta["floats"]
    _condense(nodes, _ops.shortcut, [wide, narrow])
    last.meta["keeps_type"] = True
    return True


_SHORTCUTS = (_padded, _rejoined, _assigned)


def _is_unread_zeros(node: fx.Node, user: fx.Node) -> bool:
    is_call = isinstance(node, fx.Node) and node.op in ("call_function", "call_method")
    is_zeros = is_call and name_of(node) in ("zeros", "zeros_like", "new_zeros")
    return is_zeros and readers(node) == [user] and is_sole_use(node, user)


def _is_narrower(narrow: fx.Node, wide: fx.Node) -> bool:
    if not (floats(narrow) and floats(wide)) or "constant" in {*narrow.meta, *wide.meta}:
        return False
    few, many = shape_of(narrow), shape_of(wide)
    # A 1x1 map may be one that broadcasts at other sizes, which `shortcut` would refuse.
    is_one_pixel = len(few) > 2 and few[2:].numel() == 1
    return (
        len(few) == len(many) > 1
        and (few[0], few[2:]) == (many[0], many[2:])
        and few[1] < many[1]
        and not is_one_pixel
        and narrow.meta["floats"].dtype == wide.meta["floats"].dtype
    )


def _channels(node: Any) -> slice | None:
    """The `a:b` of `x[:, a:b]`, as on the example: a count of channels is the same at all sizes."""
    op = read(node, "getitem", "setitem")
    index = op and op.options["index"]
    if not isinstance(index, tuple) or len(index) < 2 or not isinstance(index[1], slice):
        return None
    if index[0] != _ALL or index[1].step or any(x not in (_ALL, ...) for x in index[2:]):
        return None
    start, stop = (
        x.meta.get("value", x) if isinstance(x, fx.Node) else x
        for x in (index[1].start, index[1].stop)
    )
    return slice(start or 0, stop)


def _head_of(head: fx.Node, user: fx.Node, narrow: fx.Node) -> fx.Node | None:
    """The `wide` of `head = wide[:, :k]`, where k is the width of `narrow`."""
    channels = _channels(head)
    if channels is None or channels.start != 0 or not is_sole_use(head, user):
        return None
    wide: Any = head.args[0]
    return wide if shape_of(head) == shape_of(narrow) and _is_narrower(narrow, wide) else None
