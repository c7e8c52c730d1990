"""Biases, batch norms, scales, gates, activations and chains of adds become fused_sum or shortcut.

The graph is read from the top. Each node becomes a sum, and takes in the sums of its operands
where it is their only reader.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor, fx

from ..analysis.aliasing import is_read_only_by
from ..analysis.node_metadata import dtype_of, records_gradients, shape_of
from ..analysis.nodes import constant_of, is_sole_use, nodes_in
from ..analysis.op_table import Op, is_number, read
from .algebra import (
    LARGEST_LEARNED_BIAS,
    Constant,
    Sum,
    Term,
    has_usable_reciprocal,
    is_power_of_two,
    largest,
)
from .convolutions import constant_bias_of
from .fusion_plan import MOST_OPERANDS, FusionPlan
from .sum_sites import settle

Step = Callable[[Sum], Sum | None]

# Each step copies the sum so far, so a limit keeps the time in step with the model.
_MOST_NODES = 256
# For these PyTorch saves at most the result, which the next layer saves anyway.
_NEED_NO_INPUT = ("power", "tanh", "sigmoid", "leaky_relu")


def fuse_sums(plan: FusionPlan) -> None:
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
        settle(plan, total)


class _Sums:
    def __init__(self, plan: FusionPlan) -> None:
        self.plan = plan
        self.open: dict[fx.Node, Sum] = {}

    def extend(self, operand: fx.Node, user: fx.Node, step: Step) -> Any:
        """The step applied to as much of the operand's making as it can take in."""
        making = self._making_of(operand, user)
        total = making and step(making)
        if total and not (records_gradients(user) and _saves_more(total, user)):
            return total
        return step(Sum.of(operand))

    def biased(self, operand: fx.Node, user: fx.Node, bias: fx.Node) -> Sum | None:
        """None if the operand's making has no room for a bias, which is then one more term."""
        return (self._making_of(operand, user) or Sum.of(operand)).biased(bias)

    def _making_of(self, operand: fx.Node, user: fx.Node) -> Sum | None:
        if total := self.open.get(operand):
            has_room = len(total.terms) < MOST_OPERANDS and len(total.nodes) < _MOST_NODES
            can_postpone = self.plan.aliasing.can_postpone(total.operands(), operand, user)
            return total if has_room and can_postpone and is_sole_use(operand, user) else None
        bias = constant_bias_of(operand)
        if bias is None or not is_read_only_by(operand, user):
            return None
        if nodes_in((user.args, user.kwargs)).count(operand) > 1:
            return None
        term = Term(operand, bias=bias.double(), has_learned_bias=True)
        return Sum((term,), biased_convolutions=(operand,))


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


def _along_channels(vector: Tensor, rank: int) -> Tensor:
    return vector.view(-1, *[1] * (rank - 2))


def _constant(operand: Any) -> Constant | None:
    value = constant_of(operand)
    return value.double() if isinstance(value, Tensor) else value


def _activation(sums: _Sums, node: fx.Node, op: Op) -> Sum | None:
    total: Sum = sums.extend(op.operands[0], node, lambda s: s.activated(op.options["activation"]))
    return total


def folded_batch_norm(op: Op) -> tuple[Tensor, Tensor] | None:
    """Its scale and bias, if they are constant, and the mean is too small to cost digits."""
    if op.options["training"] or not is_number(op.options["eps"]):
        return None
    names = ("mean", "variance", "weight", "bias")
    values: dict[str, Any] = {
        name: _constant(op.options[name]) for name in names if op.options[name] is not None
    }
    if any(value is None for value in values.values()):
        return None
    scale = values.get("weight", 1.0) / (values["variance"] + op.options["eps"]).sqrt()
    centre = values["mean"] * scale
    if not largest(centre) <= LARGEST_LEARNED_BIAS:
        return None
    return scale, values.get("bias", 0.0) - centre


def _batch_norm(sums: _Sums, node: fx.Node, op: Op) -> Sum | None:
    (x,), rank = op.operands, len(shape_of(node))
    factors = folded_batch_norm(op)
    if factors is None:
        return None
    scale, bias = (_along_channels(factor, rank) for factor in factors)

    def normalize(total: Sum) -> Sum | None:
        term = total.lone_term()
        term = term and term.times(scale, may_rewrite=True)
        if term is None:
            return None
        merged = bias if term.bias is None else term.constant_bias() + bias
        return total.with_term(replace(term, bias=merged, has_learned_bias=True))

    total: Sum = sums.extend(x, node, normalize)
    return total


def _scaled(sums: _Sums, node: fx.Node, x: fx.Node, factor: Constant) -> Sum | None:
    may_rewrite = sums.plan.sensitivity.may_rewrite(node)
    total: Sum | None = sums.extend(x, node, lambda s: s.scaled(factor, may_rewrite))
    return total


def _mul(sums: _Sums, node: fx.Node, op: Op) -> Sum | None:
    for x, other in (op.operands, op.operands[::-1]):
        if (factor := _constant(other)) is not None:
            return _scaled(sums, node, x, factor)
    x, gate = op.operands
    return Sum.of(x, gate) if shape_of(x) == shape_of(node) else Sum.of(gate, x)


def _div(sums: _Sums, node: fx.Node, op: Op) -> Sum | None:
    x, other = op.operands
    divisor = _constant(other)
    if divisor is None or not has_usable_reciprocal(divisor):
        return None
    if not (is_power_of_two(divisor) or sums.plan.sensitivity.may_rewrite(node)):
        sums.plan.skips[node] = "a product with the reciprocal could change what later calls see"
        return None
    return _scaled(sums, node, x, 1 / divisor)


def _add(sums: _Sums, node: fx.Node, op: Op) -> Sum | None:
    (left, right), alpha = op.operands, float(op.options["alpha"])
    may_rewrite = sums.plan.sensitivity.may_rewrite(node)

    def signed(total: Sum) -> Any:
        scaled = total if alpha == 1 else total.scaled(alpha, may_rewrite)
        return scaled and scaled.as_terms()

    def plus_constant(total: Sum | None, constant: Any, factor: float) -> Sum | None:
        """As a bias where that is added last, and else as one more term."""
        offset: Any = _constant(constant)
        if total is None or total.is_shortcut:
            return None
        is_node = isinstance(constant, fx.Node)
        last = Term(constant, coeff=factor) if is_node else Term(offset * factor)
        return total.shifted(offset * factor, may_rewrite) or total.plus(Sum((last,)))

    total: Sum | None
    if constant_of(right) is not None:
        total = sums.extend(left, node, lambda s: plus_constant(s.as_terms(), right, alpha))
    elif not isinstance(left, fx.Node) and left == 0:  # Python's sum() starts with 0.
        total = sums.extend(right, node, signed)
    elif constant_of(left) is not None:
        total = sums.extend(right, node, lambda s: plus_constant(signed(s), left, 1.0))
    elif alpha == 1 and _is_bias(right, left, node) and (biased := sums.biased(left, node, right)):
        total = biased
    else:
        first: Sum = sums.extend(left, node, Sum.as_terms)
        second: Sum = sums.extend(right, node, signed)
        shape = shape_of(node)
        if shape_of(left) != shape_of(right) or not all(
            s.suits_shortcut(shape) for s in (first, second)
        ):
            first = Sum.of(left) if first.is_shortcut else first
            second = signed(Sum.of(right)) if second.is_shortcut else second
        total = first.plus(second if first.keeps_order_beside(second) else signed(Sum.of(right)))
    return total


def _is_bias(addend: fx.Node, x: fx.Node, node: fx.Node) -> bool:
    """A bias has no say in the result's type, and the term's activation can follow it."""
    is_small = shape_of(addend).numel() < shape_of(x).numel() or node.meta.get("is_bias")
    has_result_shape = shape_of(x) == shape_of(node) and dtype_of(x) == dtype_of(node)
    return bool(is_small) and has_result_shape and read(addend, "mul", "activation") is None


def _shortcut(sums: _Sums, node: fx.Node, op: Op) -> Sum | None:
    def part(operand: fx.Node) -> Sum:
        def as_input(total: Sum) -> Sum | None:
            return total.as_terms() if total.suits_shortcut(shape_of(operand)) else None

        total: Sum = sums.extend(operand, node, as_input)
        return total

    wide, narrow = map(part, op.operands)
    if not wide.keeps_order_beside(narrow):
        narrow = Sum.of(op.operands[1])
    return replace(wide.plus(narrow), is_shortcut=True)


_RULES: dict[str, Callable[[_Sums, fx.Node, Op], Sum | None]] = {
    "activation": _activation,
    "batch_norm": _batch_norm,
    "mul": _mul,
    "div": _div,
    "add": _add,
    "shortcut": _shortcut,
}
