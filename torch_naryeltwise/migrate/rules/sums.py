"""Finds the sums that biases, batch norms, scales, gates, activations and trees of adds make.

Each node becomes a sum, and takes in the sums of its operands where it is their only reader.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import fx

from ..algebra import Sum, Term
from ..aliasing import readers
from ..draft import Draft
from ..nodes import constant_of, shape_of
from ..spellings import Op, name_of, read


class Sums:
    """The method with an operation's name gives the node's sum, or None."""

    def __init__(self, draft: Draft) -> None:
        self.draft, self.found = draft, dict[fx.Node, Sum]()
        self.has_steady_ranks = all(name_of(node) != "squeeze" for node in draft.graph.nodes)
        for node in draft.graph.nodes:
            op = draft.fusible(node, "activation", "batch_norm", "mul", "div", "add", "shortcut")
            if total := op and getattr(self, op.kind)(node, op):
                for taken in total.nodes:
                    self.found.pop(taken, None)
                self.found[node] = replace(total, nodes=(*total.nodes, node))

    def _extend(self, operand: fx.Node, user: fx.Node, step: Callable[[Sum], Sum | None]) -> Any:
        """The step applied to as much of the operand's making as it can take in."""
        making = self._making_of(operand, user)
        return (making and step(making)) or step(Sum((Term(operand),)))

    def _making_of(self, operand: fx.Node, user: fx.Node) -> Sum | None:
        if total := self.found.get(operand):
            return total if self.draft.can_take_in(operand, total.operands(), user) else None
        bias: Any = (conv := read(operand, "conv")) and constant_of(conv.options["bias"])
        is_used_twice = [*user.args, *user.kwargs.values()].count(operand) > 1
        if bias is None or readers(operand) != [user] or is_used_twice:
            return None
        sides = int(name_of(operand)[-2])  # as in Conv2d, since the example may have no batch
        return Sum((Term(operand, bias=bias.reshape(-1, *[1] * sides)),), biased=(operand,))

    def activation(self, node: fx.Node, op: Op) -> Any:
        inner = self._extend(op.operands[0], node, Sum.as_terms)
        return replace(inner, activation=op.options["activation"])

    def batch_norm(self, node: fx.Node, op: Op) -> Any:
        (x,), tensors, rank = op.operands, op.options["tensors"], len(shape_of(node))
        is_computed = any(y is not None and constant_of(y) is None for y in tensors)
        changes_layout = x.meta["floats"].order != node.meta["floats"].order
        if is_computed or changes_layout or (rank < 4 and not self.has_steady_ranks):
            return None
        vector = constant_of(tensors[1]).reshape(-1, *[1] * (rank - 2))
        return self._extend(x, node, lambda s: (new := s.scaled(vector)) and new.shifted(vector))

    def mul(self, node: fx.Node, op: Op) -> Any:
        for x, other in (op.operands, op.operands[::-1]):
            if (factor := constant_of(other)) is not None:
                return self._extend(x, node, partial(Sum.scaled, factor=factor))
        x, gate = op.operands
        return Sum((Term(x, gate) if shape_of(x) == shape_of(node) else Term(gate, x),))

    def div(self, node: fx.Node, op: Op) -> Any:
        x, divisor = op.operands[0], constant_of(op.operands[1])
        if divisor is None or (isinstance(divisor, float) and abs(divisor) < 1e-30):
            return None
        return self._extend(x, node, lambda s: s.scaled(1 / divisor))

    def add(self, node: fx.Node, op: Op) -> Any:
        (left, right), alpha = op.operands, float(op.options["alpha"])

        def signed(total: Sum) -> Sum | None:
            return total.as_terms() if alpha == 1 else total.scaled(alpha)

        if (offset := constant_of(right)) is not None:
            return self._extend(left, node, lambda s: s.shifted(alpha * offset))
        if left == 0:  # Python's sum() starts so.
            return self._extend(right, node, signed)
        if (start := constant_of(left)) is not None:
            return self._extend(right, node, lambda s: (new := signed(s)) and new.shifted(start))
        first, second = self._extend(left, node, Sum.as_terms), self._extend(right, node, signed)
        both_suit = all(total.suits_shortcut(shape_of(node)) for total in (first, second))
        if shape_of(left) != shape_of(right) or not both_suit:
            first = Sum((Term(left),)) if first.is_shortcut else first
            second = signed(Sum((Term(right),))) if second.is_shortcut else second
        return first.plus(second)

    def shortcut(self, node: fx.Node, op: Op) -> Any:
        def as_input(total: Sum, x: fx.Node) -> Sum | None:
            return total.as_terms() if total.suits_shortcut(shape_of(x)) else None

        wide, narrow = (self._extend(x, node, partial(as_input, x=x)) for x in op.operands)
        return replace(wide.plus(narrow), is_shortcut=True)
