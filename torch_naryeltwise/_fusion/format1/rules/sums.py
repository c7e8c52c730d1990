"""Biases, batch norms, scales, gates, activations and trees of adds become fused_sum or shortcut.

The graph is read from the top. Each node becomes a sum, and takes in the sums of its operands
where it is their only reader.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from .. import convolutions
from ..algebra import Constant, Sum, Term
from ..aliasing import readers
from ..draft import Draft
from ..facts import floats, shape_of
from ..nodes import constant_of, is_sole_use, type_sources
from ..spellings import Op, name_of
from .sum_sites import settle

Step = Callable[[Sum], Sum | None]


def fuse_sums(draft: Draft) -> None:
    sums = _Sums(draft)
    for node in draft.graph.nodes:
        op = draft.fusible(node, *_RULES)
        total = op and _RULES[op.kind](sums, node, op)
        if total:
            for taken in total.nodes:
                sums.open.pop(taken, None)
            sums.open[node] = replace(total, nodes=(*total.nodes, node))
    for total in sums.open.values():
        settle(draft, total)


class _Sums:
    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.open: dict[fx.Node, Sum] = {}
        self.has_steady_ranks = all(name_of(node) != "squeeze" for node in draft.graph.nodes)

    def extend(self, operand: fx.Node, user: fx.Node, step: Step) -> Any:
        """The step applied to as much of the operand's making as it can take in."""
        making = self._making_of(operand, user)
        return (making and step(making)) or step(Sum.of(operand))

    def _making_of(self, operand: fx.Node, user: fx.Node) -> Sum | None:
        if total := self.open.get(operand):
            can_postpone = self.draft.aliasing.can_postpone(total.operands(), operand, user)
            return total if can_postpone and is_sole_use(operand, user) else None
        bias = convolutions.parameter(operand, "bias")
        if bias is None or readers(operand) != [user] or _has_twice(user, operand):
            return None
        term = Term(operand, bias=_along_channels(bias, convolutions.rank(operand)))
        return Sum((term,), (operand,), biased_convolutions=(operand,))


def _has_twice(user: fx.Node, operand: fx.Node) -> bool:
    return [*user.args, *user.kwargs.values()].count(operand) > 1


def _along_channels(vector: Tensor, rank: int) -> Tensor:
    return vector.double().view(-1, *[1] * (rank - 2))


def _constant(operand: Any) -> Constant | None:
    value = constant_of(operand)
    return value.double() if isinstance(value, Tensor) else value


def _promoted_by(total: Sum, op: Op, operand: Any) -> Sum:
    """In place, the result keeps the first operand's type."""
    if op.in_place and operand is not op.operands[0]:
        return total
    return replace(total, types=(() if op.in_place else total.types) + type_sources(operand))


def _activation(sums: _Sums, node: fx.Node, op: Op) -> Sum | None:
    total: Sum = sums.extend(op.operands[0], node, lambda s: s.activated(op.options["activation"]))
    return total


def _batch_norm(sums: _Sums, node: fx.Node, op: Op) -> Sum | None:
    (x,), rank = op.operands, len(shape_of(node))
    given = {name: value for name, value in op.options.items() if value is not None}
    values: dict[str, Any] = {name: _constant(value) for name, value in given.items()}
    if any(value is None for value in values.values()):
        sums.draft.skips[node] = "its statistics or parameters are computed in each call"
    elif x.meta["floats"].order != node.meta["floats"].order:
        sums.draft.skips[node] = "it changes the memory layout"
    elif rank < 4 and not sums.has_steady_ranks:
        sums.draft.skips[node] = "after a squeeze, its input's rank may depend on the sizes"
    else:
        scale = values.get("weight", 1.0) / (values["variance"] + values["eps"]).sqrt()
        bias = values.get("bias", 0.0) - values["mean"] * scale

        def normalize(total: Sum) -> Sum | None:
            scaled = total.scaled(_along_channels(scale, rank))
            return scaled and scaled.shifted(_along_channels(bias, rank))

        total: Sum = sums.extend(x, node, normalize)
        return total
    return None


def _mul(sums: _Sums, node: fx.Node, op: Op) -> Sum | None:
    for x, other in (op.operands, op.operands[::-1]):
        if (factor := _constant(other)) is not None:
            return _promoted_by(sums.extend(x, node, partial(Sum.scaled, factor=factor)), op, other)
    x, gate = op.operands
    if shape_of(x) != shape_of(node):
        x, gate = gate, x
    return _promoted_by(Sum.of(x, gate), op, gate)


def _div(sums: _Sums, node: fx.Node, op: Op) -> Sum | None:
    x, other = op.operands
    divisor = _constant(other)
    if divisor is None or (torch.as_tensor(divisor).abs() < 1e-30).any():
        return None
    return _promoted_by(sums.extend(x, node, lambda s: s.scaled(1 / divisor)), op, other)


def _add(sums: _Sums, node: fx.Node, op: Op) -> Sum | None:
    (left, right), alpha = op.operands, float(op.options["alpha"])

    def signed(total: Sum) -> Sum | None:
        return total.as_terms() if alpha == 1 else total.scaled(alpha)

    if (offset := _constant(right)) is not None:
        return _promoted_by(sums.extend(left, node, lambda s: s.shifted(alpha * offset)), op, right)
    if (start := _constant(left)) is not None:

        def subtract(total: Sum) -> Sum | None:
            # Python's sum() starts with 0.
            scaled = signed(total)
            return scaled if not floats(left) and start == 0 else scaled and scaled.shifted(start)

        total = sums.extend(right, node, subtract)
        return total and _promoted_by(total, op, left)

    first, second = sums.extend(left, node, Sum.as_terms), sums.extend(right, node, signed)
    shape = shape_of(node)
    if shape_of(left) != shape_of(right) or not all(
        s.suits_shortcut(shape) for s in (first, second)
    ):
        first = Sum.of(left) if first.is_shortcut else first
        second = signed(Sum.of(right)) if second.is_shortcut else second
    return first.plus(second, op.in_place)  # type: ignore[no-any-return]


def _shortcut(sums: _Sums, node: fx.Node, op: Op) -> Sum | None:
    def part(operand: fx.Node) -> Sum:
        def as_input(total: Sum) -> Sum | None:
            return total.as_terms() if total.suits_shortcut(shape_of(operand)) else None

        total: Sum = sums.extend(operand, node, as_input)
        return total

    wide, narrow = map(part, op.operands)
    narrow = replace(narrow, types=narrow.types + node.meta.get("padding_types", ()))
    return replace(wide.plus(narrow, node.meta.get("keeps_type", False)), is_shortcut=True)


_RULES: dict[str, Callable[[_Sums, fx.Node, Op], Sum | None]] = {
    "activation": _activation,
    "batch_norm": _batch_norm,
    "mul": _mul,
    "div": _div,
    "add": _add,
    "shortcut": _shortcut,
}
