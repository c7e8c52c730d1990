"""Finds activations and residuals that take several calls, and leaves one node for each."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from ... import Activation, shortcut
from ..aliasing import Aliasing, readers
from ..nodes import condense, floats, is_plain_value, is_sole_use, shape_of
from ..spellings import Op, name_of, read

_ALL = slice(None)
# x * outer(inner(x))
_SELF_GATED: dict[tuple[Activation | str, ...], Callable[..., Any]] = {
    (Activation("sigmoid"),): F.silu,
    (Activation("hardsigmoid"),): F.hardswish,
    (Activation("tanh"), "softplus"): F.mish,
}


def recognize_hard_activations(graph: fx.Graph) -> None:
    """`relu6(x + 3) / 6` and `x * relu6(x + 3) / 6`."""
    aliasing = Aliasing(graph)
    for node in list(graph.nodes):
        division = read(node, "div")
        if division is None or division.operands[1] != 6:
            continue
        top = division.operands[0]
        product: Any = read(top, "mul")
        is_product = product and not product.in_place
        spellings = [product.operands, product.operands[::-1]] if is_product else [(top, top)]
        for factor, clipped in spellings:
            clip = read(clipped, "activation")
            if clip is None or clip.options["activation"] != Activation("relu6"):
                continue
            add = read(clip.operands[0], "add")
            if add is None or add.in_place or (add.operands[1], add.options["alpha"]) != (3, 1):
                continue
            x, nodes = add.operands[0], [*dict.fromkeys([clip.operands[0], clipped, top, node])]
            is_chain = all(map(is_sole_use, nodes, nodes[1:])) and (not product or factor is x)
            if is_chain and floats(x) and aliasing.can_postpone([x], nodes[0], node):
                condense(nodes, F.hardswish if product else F.hardsigmoid, x)
                break


def recognize_self_gating(graph: fx.Graph) -> None:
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
                condense(nodes, function, x)
                break


def recognize_shortcuts(graph: fx.Graph) -> None:
    """The sum of a wide and a narrow tensor over the first channels."""
    aliasing = Aliasing(graph)
    for node in list(graph.nodes):
        add = read(node, "add")
        if add and add.options["alpha"] == 1 and all(map(floats, (node, *add.operands))):
            for first, second in (add.operands, add.operands[::-1]):
                match = node, add, first, second, aliasing
                if _padded(*match) or _rejoined(*match) or _assigned(*match):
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
    is_seen = add.in_place and not aliasing.is_private(add.operands[0], node)
    is_shortcut = is_padding and _is_narrower(narrow, wide) and not is_seen
    if not (is_shortcut and aliasing.can_postpone([narrow], padded, node)):
        return False
    # Under autocast, zeros of a fixed type promote the sum.
    fixed = [x for x in rest if not isinstance(x.kwargs.get("dtype"), fx.Node)]
    types = [x.meta["floats"] for x in fixed if x.target is torch.zeros]
    condense([*rest, padded, node], shortcut, [wide, narrow])
    node.meta.update(padding_types=types, keeps_type=add.in_place and add.operands[0] is wide)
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
    is_rest = tail.args[0] is wide and _is_same_size(slice(0, channels.start), _channels(head))
    is_whole = is_rest and is_sole_use(tail, cat) and shape_of(cat) == shape_of(wide)
    if not (is_whole and aliasing.can_postpone([wide, narrow], node, cat)):
        return False
    condense([head, node, tail, cat], shortcut, [wide, narrow])
    return True


def _assigned(node: fx.Node, add: Op, head: fx.Node, narrow: fx.Node, aliasing: Aliasing) -> bool:
    """`wide[:, :k] += narrow`, and the same by `=` or by `add_`."""
    wide, nodes = _head_of(head, node, narrow), [head, node, *node.users]
    if wide is None or (add.in_place and add.operands[0] is not head):
        return False
    last, is_assigned = nodes[-1], add.in_place
    if last is not node:
        assignment = read(last, "setitem") if len(nodes) == 3 else None
        is_assigned = assignment is not None and assignment.operands == (wide, node)
        is_assigned = is_assigned and _is_same_size(_channels(last), _channels(head))
    later = [user for user in wide.users if aliasing.place[user] > aliasing.place[last]]
    is_safe = not aliasing.may_overlap(wide, narrow) and aliasing.can_postpone([narrow], node, last)
    if not (is_assigned and is_safe and aliasing.is_private(wide, *nodes, *later)):
        return False
    wide.replace_all_uses_with(last, later.__contains__)
    last.meta["floats"] = wide.meta["floats"]
    condense(nodes, shortcut, [wide, narrow])
    last.meta["keeps_type"] = True
    return True


def _is_unread_zeros(node: fx.Node, user: fx.Node) -> bool:
    is_call = isinstance(node, fx.Node) and node.op in ("call_function", "call_method")
    is_zeros = is_call and name_of(node) in ("zeros", "zeros_like", "new_zeros")
    return is_zeros and readers(node) == [user] and is_sole_use(node, user)


def _is_narrower(narrow: fx.Node, wide: fx.Node) -> bool:
    if not (floats(narrow) and floats(wide)) or "constant" in {*narrow.meta, *wide.meta}:
        return False
    few, many = shape_of(narrow), shape_of(wide)
    if not (len(few) == len(many) > 1 and (few[0], few[2:]) == (many[0], many[2:])):
        return False
    has_channels = len(few) != 3 or _follows_a_convolution(narrow) or _follows_a_convolution(wide)
    has_one_type = narrow.meta["floats"].dtype == wide.meta["floats"].dtype
    return few[1] < many[1] and has_channels and has_one_type


def _follows_a_convolution(node: Any) -> bool:
    """Otherwise dimension 1 of three may be a sequence's length, which varies between calls."""
    while op := read(node, "activation", "add", "mul"):
        node = op.operands[0]
    return read(node, "conv", "batch_norm") is not None


def _is_same_size(a: Any, b: Any) -> bool:
    """In every call, and not only on the example."""
    if isinstance(a, slice) and isinstance(b, slice):
        return _is_same_size(a.start, b.start) and _is_same_size(a.stop, b.stop)
    if a is not b and all(isinstance(x, fx.Node) and is_plain_value(x) for x in (a, b)):
        is_same_call = (a.target, a.kwargs, len(a.args)) == (b.target, b.kwargs, len(b.args))
        return is_same_call and all(map(_is_same_size, a.args, b.args))
    return bool(a == b)


def _channels(node: Any) -> slice | None:
    """The `a:b` of `x[:, a:b]`."""
    op = read(node, "getitem", "setitem")
    index = op and op.options["index"]
    if not isinstance(index, tuple) or len(index) < 2 or not isinstance(index[1], slice):
        return None
    if index[0] != _ALL or index[1].step or any(x not in (_ALL, ...) for x in index[2:]):
        return None
    return slice(index[1].start or 0, index[1].stop)


def _head_of(head: fx.Node, user: fx.Node, narrow: fx.Node) -> fx.Node | None:
    """The `wide` of `head = wide[:, :k]`, where k is the width of `narrow`."""
    channels = _channels(head)
    if channels is None or channels.start != 0 or not is_sole_use(head, user):
        return None
    wide: Any = head.args[0]
    return wide if shape_of(head) == shape_of(narrow) and _is_narrower(narrow, wide) else None
