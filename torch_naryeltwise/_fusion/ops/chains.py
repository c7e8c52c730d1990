"""Chains of max, min or mul over three tensors or more become eltwise."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from ... import _ops
from ..graph.nodes import is_sole_use
from ..graph.op_table import MOST_OPERANDS, is_number
from .fusion import Fusion, Producer
from .plan import Plan
from .sum_sites import ELEMENTWISE


class _Chain(NamedTuple):
    kind: str
    operands: tuple[fx.Node, ...]
    nodes: tuple[fx.Node, ...] = ()


def fuse_chains(plan: Plan) -> None:
    chains: dict[fx.Node, _Chain] = {}

    def chain_of(operand: fx.Node, user: fx.Node, kind: str, room: int) -> _Chain:
        chain = chains.get(operand)
        fits = chain and chain.kind == kind and len(chain.operands) <= room
        can_join = chain and fits and plan.aliasing.can_postpone(chain.operands, operand, user)
        is_joined = can_join and is_sole_use(operand, user)
        return chains.pop(operand) if is_joined else _Chain(kind, (operand,))

    for node in plan.graph.nodes:
        op = plan.fusible(node, "max", "min", "mul")
        if op is None or any(map(is_number, op.operands)):
            continue
        if op.kind == "mul" and any(plan.vector(x, node) for x in op.operands):
            continue  # A vector of weights costs less as the scale of a sum.
        left = chain_of(op.operands[0], node, op.kind, MOST_OPERANDS - 1)
        # Regrouping two products could overflow where the model's order does not.
        room = 0 if op.kind == "mul" and left.nodes else MOST_OPERANDS - len(left.operands)
        right = chain_of(op.operands[1], node, op.kind, room)
        if right.nodes and not left.nodes:
            left, right = right, left
        nodes = (*left.nodes, *right.nodes, node)
        chains[node] = _Chain(op.kind, left.operands + right.operands, nodes)
    for kind, operands, nodes in chains.values():
        if len(operands) > 2:
            plan.add(Fusion(nodes, Producer("eltwise", operands, _compute, (kind,), **ELEMENTWISE)))


def _compute(operands: Sequence[Any], out: Tensor | None) -> Tensor:
    return _ops.eltwise(operands[:-1], operands[-1], out=out)
