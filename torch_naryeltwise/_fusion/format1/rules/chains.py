"""Chains of max, min or mul over three tensors or more become eltwise."""

from dataclasses import dataclass

from torch import fx

from ..draft import Draft, Fusion
from ..facts import shape_of
from ..nodes import is_sole_use, site_types
from ..sites import Eltwise
from ..spellings import is_number


@dataclass
class _Chain:
    kind: str
    operands: list[fx.Node]
    typed_by: list[fx.Node]
    nodes: list[fx.Node]


def fuse_chains(draft: Draft) -> None:
    chains: dict[fx.Node, _Chain] = {}

    def chain_of(operand: fx.Node, user: fx.Node, kind: str) -> _Chain:
        chain = chains.get(operand)
        if chain and chain.kind == kind and is_sole_use(operand, user):  # noqa: SIM102
            if draft.aliasing.can_postpone(chain.operands, operand, user):
                return chains.pop(operand)
        return _Chain(kind, [operand], [operand] if shape_of(operand) else [], [])

    for node in draft.graph.nodes:
        op = draft.fusible(node, "max", "min", "mul")
        # A constant factor costs less as the scale of a sum.
        if op is None or any(
            is_number(x) or (op.kind == "mul" and "constant" in x.meta) for x in op.operands
        ):
            continue
        left, right = (chain_of(operand, node, op.kind) for operand in op.operands)
        chains[node] = _Chain(
            op.kind,
            left.operands + right.operands,
            left.typed_by + ([] if op.in_place else right.typed_by),
            [*left.nodes, *right.nodes, node],
        )
    for chain in chains.values():
        if len(chain.operands) > 2:
            site = Eltwise(chain.kind, *site_types(tuple(chain.typed_by), chain.operands))
            draft.add(Fusion(site, chain.operands, chain.nodes))
