"""Biases, batch norms, scales, gates, activations and chains of adds become fused_sum or shortcut.

The graph is read from the top. Each node becomes a sum, and takes in the sums of its operands
where it is their only reader.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import fx

from ..graph.nodes import is_sole_use
from ..graph.notes import dtype_of, is_steady, notes, records_gradients, shape_of
from ..graph.op_table import MOST_OPERANDS, Op, is_number, read
from ..graph.vectors import Factor, Vector
from .algebra import Sum, Term, is_power_of_two
from .plan import Plan
from .sum_sites import add_sum

Step = Callable[[Sum], Sum | None]

# Each step copies the sum so far, so a limit keeps the time in step with the model.
_MOST_NODES = 256
# For these PyTorch saves at most the result, which the next layer saves anyway.
_NEED_NO_INPUT = ("power", "tanh", "sigmoid", "leaky_relu")


def fuse_sums(plan: Plan) -> None:
    sums = _Sums(plan)
    for node in plan.graph.nodes:
        op = plan.fusible(node, *_RULES)
        total = op and _RULES[op.kind](sums, node, op)
        if op and total:
            for operand in op.operands:
                if isinstance(operand, fx.Node) and operand in total.nodes:
                    del sums.open[operand]
            sums.open[node] = replace(total, nodes=(*total.nodes, node))
    for total in sums.open.values():
        add_sum(plan, total)


class _Sums:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.open: dict[fx.Node, Sum] = {}

    def extend(self, operand: fx.Node, user: fx.Node, step: Step) -> Any:
        """The step applied to as much of the operand's making as it can take in."""
        making = self.making_of(operand, user)
        total = self._if_trusted(making and step(making), user)
        if total and not (records_gradients(user) and _saves_more(total, user)):
            return total
        return self._if_trusted(step(Sum.of(operand)), user)

    def _if_trusted(self, total: Sum | None, user: fx.Node) -> Sum | None:
        if total and user.name in self.plan.doubted and any(term.limits for term in total.terms):
            self.plan.skips[user] = "its weights are too large or too small to be multiplied out"
            return None
        return total

    def making_of(self, operand: fx.Node, user: fx.Node) -> Sum | None:
        total = self.open.get(operand)
        if total is None or total.slopes:
            return None
        if len(total.terms) >= MOST_OPERANDS or len(total.nodes) >= _MOST_NODES:
            return None
        can_postpone = self.plan.aliasing.can_postpone(total.operands(), operand, user)
        return total if can_postpone and is_sole_use(operand, user) else None

    def factor(self, operand: Any, x: Any, user: fx.Node) -> Factor | None:
        """The operand as a scale or a bias for `x`, if it is a number or a vector of weights."""
        if is_number(operand):
            return float(operand)
        vector = None if is_number(x) else self.plan.vector(operand, user)
        return vector if vector and len(vector.shape) <= len(shape_of(x)) else None


def _saves_more(total: Sum, node: fx.Node) -> bool:
    """Whether its backward pass would hold more memory than that of the model's calls.

    Behind a ReLU the op saves its result, and behind any other activation its terms.
    """
    shape = shape_of(node)
    is_one_pixel = len(shape) > 2 and math.prod(shape[2:]) == 1
    if total.activation is None or total.activation.name == "relu" or is_one_pixel:
        return False
    # The model saves the input of an activation or of a learned scale too.
    extra = sum(
        isinstance(term.x, fx.Node)
        and shape_of(term.x).numel() * 8 > shape.numel()
        and term.activation is None
        and not (isinstance(term.scale, fx.Node) and records_gradients(term.scale))
        for term in total.terms
    )
    return extra > (0 if total.activation.name in _NEED_NO_INPUT else 1)


def _activation(sums: _Sums, node: fx.Node, op: Op) -> Any:
    return sums.extend(op.operands[0], node, lambda s: s.activated(op.options["activation"]))


def _prelu(sums: _Sums, node: fx.Node, op: Op) -> Any:
    slopes, shape = sums.plan.vector(op.options["weight"], node), shape_of(node)
    if slopes is None or len(shape) < 2 or len(slopes.shape) > 1:
        return None
    total = sums.extend(op.operands[0], node, lambda s: s.with_prelu(slopes))
    along_channels = all(x.axis in (None, 1 - len(shape)) for x in total.terms[0].vectors())
    is_whole = shape_of(total.terms[0].x) == shape
    return total if along_channels and is_whole else Sum.of(op.operands[0]).with_prelu(slopes)


def batch_norm_vectors(plan: Plan, node: fx.Node, op: Op) -> dict[str, Vector] | None:
    """Those that it has, laid along the channels, if the norm is only a scale and a bias."""
    if op.options["training"] or not is_number(op.options["eps"]) or node.name in plan.doubted:
        return None
    shape, vectors = (shape_of(node)[1], *[1] * (len(shape_of(node)) - 2)), {}
    for name in ("running_mean", "running_var", "weight", "bias"):
        if vector := plan.vector(op.options[name], node):
            vectors[name] = replace(vector, shape=shape)
        elif op.options[name] is not None:
            return None
    return vectors


def _batch_norm(sums: _Sums, node: fx.Node, op: Op) -> Any:
    vectors = batch_norm_vectors(sums.plan, node, op)
    if vectors is None:
        return None
    scale = vectors.get("weight", 1.0) / (vectors["running_var"] + op.options["eps"]).root()
    factors = scale, vectors["running_mean"] * scale, vectors.get("bias", 0.0)

    def normalize(total: Sum) -> Sum | None:
        term = total.lone_term()
        return total.with_term(term and term.normalized(*factors))

    return sums.extend(op.operands[0], node, normalize)


def _mul(sums: _Sums, node: fx.Node, op: Op) -> Any:
    may_rewrite = sums.plan.sensitivity.may_rewrite(node)
    for x, other in (op.operands, op.operands[::-1]):
        if (factor := sums.factor(other, x, node)) is not None:
            return sums.extend(x, node, lambda s: s.scaled(factor, may_rewrite))
    x, gate = op.operands
    is_map = shape_of(x) == shape_of(node) and not is_steady(x)
    return Sum.of(x, gate) if is_map or is_steady(gate) else Sum.of(gate, x)


def _div(sums: _Sums, node: fx.Node, op: Op) -> Any:
    (x, other), may_rewrite = op.operands, sums.plan.sensitivity.may_rewrite(node)
    divisor = sums.factor(other, x, node)
    if divisor is None:
        return None
    if not (is_power_of_two(divisor) or may_rewrite):
        sums.plan.skips[node] = "a product with the reciprocal could change what later calls see"
        return None
    return sums.extend(x, node, lambda s: s.divided(divisor, may_rewrite))


def _add(sums: _Sums, node: fx.Node, op: Op) -> Any:
    (left, right), alpha = op.operands, float(op.options["alpha"])
    may_rewrite = sums.plan.sensitivity.may_rewrite(node)

    def signed(total: Sum) -> Any:
        scaled = total if alpha == 1 else total.scaled(alpha, may_rewrite)
        return scaled and scaled.as_terms()

    def plus_offset(total: Sum | None, operand: Any, offset: Any, sign: float) -> Sum | None:
        """As a bias where that is added last, and else as one more term."""
        if total is None or total.is_shortcut:
            return None
        last = Term(offset * sign) if is_number(operand) else Term(operand, coeff=sign)
        return total.shifted(offset * sign, may_rewrite) or total.plus(Sum((last,)))

    if (offset := sums.factor(right, left, node)) is not None:
        if notes(node).is_layer_bias:
            return Sum((Term(left, bias=offset, has_learned_bias=True),))
        return sums.extend(left, node, lambda s: plus_offset(s.as_terms(), right, offset, alpha))
    if is_number(left) and left == 0:  # Python's sum() starts with 0.
        return sums.extend(right, node, signed)
    if (offset := sums.factor(left, right, node)) is not None:
        return sums.extend(right, node, lambda s: plus_offset(signed(s), left, offset, 1.0))
    is_bias = alpha == 1 and _is_bias(right, left, node)
    if is_bias and (biased := (sums.making_of(left, node) or Sum.of(left)).biased(right)):
        return biased
    first, second = sums.extend(left, node, Sum.as_terms), sums.extend(right, node, signed)
    is_alike = shape_of(left) == shape_of(right)
    if not (is_alike and all(s.suits_shortcut(shape_of(node)) for s in (first, second))):
        first = Sum.of(left) if first.is_shortcut else first
        second = signed(Sum.of(right)) if second.is_shortcut else second
    return first.plus(second if first.keeps_order_beside(second) else signed(Sum.of(right)))


def _is_bias(addend: fx.Node, x: fx.Node, node: fx.Node) -> bool:
    """A bias has no say in the result's type, and the term's activation can follow it."""
    is_small = shape_of(addend).numel() < shape_of(x).numel() or notes(node).is_layer_bias
    has_result_shape = shape_of(x) == shape_of(node) and dtype_of(x) == dtype_of(node)
    return is_small and has_result_shape and read(addend, "mul", "activation") is None


def _shortcut(sums: _Sums, node: fx.Node, op: Op) -> Any:
    def part(operand: fx.Node) -> Any:
        def as_input(total: Sum) -> Sum | None:
            return total.as_terms() if total.suits_shortcut(shape_of(operand)) else None

        return sums.extend(operand, node, as_input)

    wide, narrow = map(part, op.operands)
    if not wide.keeps_order_beside(narrow):
        narrow = Sum.of(op.operands[1])
    return replace(wide.plus(narrow), is_shortcut=True)


_RULES: dict[str, Callable[[_Sums, fx.Node, Op], Sum | None]] = {
    "activation": _activation,
    "prelu": _prelu,
    "batch_norm": _batch_norm,
    "mul": _mul,
    "div": _div,
    "add": _add,
    "shortcut": _shortcut,
}
