"""Chains of max, min or mul over three tensors or more become eltwise."""

from dataclasses import dataclass

from torch import fx

from ..analysis.nodes import is_sole_use
from ..analysis.op_table import is_number
from ..runtime.sites import Eltwise
from .fusion_plan import MOST_OPERANDS, Fusion, FusionPlan


@dataclass
class _Chain:
    kind: str
    operands: list[fx.Node]
    nodes: list[fx.Node]


def fuse_chains(plan: FusionPlan) -> None:
    chains: dict[fx.Node, _Chain] = {}

    def chain_of(operand: fx.Node, user: fx.Node, kind: str, room: int) -> _Chain:
        chain = chains.get(operand)
        if (
            chain
            and chain.kind == kind
            and len(chain.operands) <= room
            and is_sole_use(operand, user)
            and plan.aliasing.can_postpone(chain.operands, operand, user)
        ):
            return chains.pop(operand)
        return _Chain(kind, [operand], [])

    for node in plan.graph.nodes:
        op = plan.fusible(node, "max", "min", "mul")
        # A constant factor costs less as the scale of a sum.
        if op is None or any(
            is_number(x) or (op.kind == "mul" and "constant" in x.meta) for x in op.operands
        ):
            continue
        left = chain_of(op.operands[0], node, op.kind, MOST_OPERANDS - 1)
        # Regrouping two products could overflow where the model's order does not.
        room = 0 if op.kind == "mul" and left.nodes else MOST_OPERANDS - len(left.operands)
        right = chain_of(op.operands[1], node, op.kind, room)
        if right.nodes and not left.nodes:
            left, right = right, left
        chains[node] = _Chain(
            op.kind, left.operands + right.operands, [*left.nodes, *right.nodes, node]
        )
    for chain in chains.values():
        if len(chain.operands) > 2:
            plan.add(Fusion(Eltwise(chain.kind), chain.operands, chain.nodes))
