"""Chooses the site for a norm, a chain, a finished sum or a cat. Its tensors are loaded later."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..algebra import Sum, Term
from ..aliasing import readers
from ..draft import Draft, Fusion
from ..nodes import constant_of, floats, shape_of, site_types, type_sources
from ..sites import Concatenation, Eltwise, FusedSum, Normalize, Shortcut, TermLayout
from ..spellings import is_number, read


def fuse_normalizations(draft: Draft) -> None:
    """`weight * F.normalize(x)`."""
    for node in draft.graph.nodes:
        if (op := draft.fusible(node, "normalize")) is None:
            continue
        (x,), p, dim, eps = op.operands, op.options["p"], op.options["dim"], op.options["eps"]
        if p not in (1, 2) or not isinstance(dim, int) or not (is_number(eps) and 0 <= eps < 1e-5):
            continue
        nodes, weight, user = [node], 1.0, next(iter(node.users), node)
        product = draft.fusible(user, "mul")
        if product and draft.can_take_in(node, [x], user):
            (factor,) = (operand for operand in product.operands if operand is not node)
            if _lies_along(constant_of(factor), x, dim):
                nodes, weight = [node, user], constant_of(factor)
        own = torch.zeros_like(weight) if isinstance(weight, Tensor) else weight
        site = Normalize(site_types(nodes, [x]), weight=own, p=p, eps=eps**p, dim=dim)
        draft.add(Fusion(site, [x], nodes))


def _lies_along(weight: object, x: fx.Node, dim: int) -> bool:
    if not isinstance(weight, Tensor):
        return weight is not None
    shape = shape_of(x)
    from_end = dim % len(shape) - len(shape)
    along = weight.shape[from_end] if weight.dim() >= -from_end else 1
    return weight.dim() <= len(shape) and weight.numel() == along and along in (1, shape[dim])


def fuse_chains(draft: Draft) -> None:
    """Of max, min or mul over three tensors or more."""
    chains: dict[fx.Node, tuple[str, list[fx.Node], list[fx.Node]]] = {}  # kind, operands, nodes
    for node in draft.graph.nodes:
        op = draft.fusible(node, "max", "min", "mul")
        if op is None or any(map(is_number, op.operands)):
            continue
        if op.kind == "mul" and any("constant" in x.meta for x in op.operands):
            continue  # A constant factor is the scale of a sum.
        operands, nodes = list[fx.Node](), list[fx.Node]()
        for x in op.operands:
            kind, own, inner = chains.get(x, ("", [], []))
            if kind == op.kind and draft.can_take_in(x, own, node):
                del chains[x]
                operands, nodes = operands + own, nodes + inner
            else:
                operands.append(x)
        chains[node] = op.kind, operands, [*nodes, node]
    for kind, operands, nodes in chains.values():
        if len(operands) > 2:
            draft.add(Fusion(Eltwise(site_types(nodes, operands), fold=kind), operands, nodes))


def settle_sum(draft: Draft, total: Sum, folded: Collection[fx.Node]) -> None:
    """It becomes part of a convolution's weights, or a site."""
    if (weight := _weight_to_fold_into(total)) is not None:
        draft.foldable[conv := total.terms[0].x] = weight
        if conv in folded:
            draft.folds[conv] = total.nodes
            return
    node, operands = total.nodes[-1], total.operands()
    dtype = torch.promote_types(node.meta["floats"].dtype, torch.float32)
    constants: dict[str, Tensor] = {}

    def refer(factor: Any, name: str) -> Any:
        if isinstance(factor, Tensor):
            constants[name] = torch.zeros_like(factor, dtype=dtype)
            return name
        return operands.index(factor) if isinstance(factor, fx.Node) else factor

    def lay_out(i: int, term: Term) -> TermLayout:
        if term.is_affine() and term.scale is not None:
            term = term.times(1.0)
        scale, bias = refer(term.scale, f"scale{i}"), refer(term.bias, f"bias{i}")
        return TermLayout(operands.index(term.x), scale, bias, term.activation, term.coeff)

    terms = [lay_out(i, term) for i, term in enumerate(total.terms)]
    kind, types = Shortcut if total.is_shortcut else FusedSum, site_types(total.nodes, operands)
    site = kind(types, terms=terms, activation=total.activation, **constants)
    saves_calls = len(total.nodes) + len(total.biased) > 1 or "is_condensed" in node.meta
    broadcasts = bool(constants) or any(shape_of(x) != shape_of(node) for x in operands)
    draft.add(Fusion(site, operands, total.nodes, total.biased, saves_calls or broadcasts))


def _weight_to_fold_into(total: Sum) -> Any:
    """None if the graph rules a fold out. Otherwise the stored keys decide."""
    term, *others = total.terms
    conv = read(term.x, "conv")
    if conv is None or others or total.activation or not term.is_affine():
        return None
    has_other_bias = conv.options["bias"] is not None and not total.biased
    has_its_type = type_sources(total.nodes[-1], total.nodes) == [term.x]
    is_alone = has_its_type and readers(term.x) == [total.nodes[0]]
    return constant_of(conv.options["weight"]) if is_alone and not has_other_bias else None


def fuse_concatenations(draft: Draft) -> None:
    """A cat takes in its inputs' sites, if they make half of those and a quarter of its size."""
    for node in draft.graph.nodes:
        cat = read(node, "cat")
        if cat is None or not all(map(floats, (node, *cat.operands))):
            continue
        if any(len(shape_of(x)) != len(shape_of(node)) for x in cat.operands):
            continue  # cat ignores an empty vector.
        sites = {x: f for x in cat.operands if (f := draft.fusions.get(x)) and not read(x, "cat")}
        writers = {x: f for x, f in sites.items() if draft.can_take_in(x, f.operands, node)}
        written = sum(shape_of(x).numel() for x in writers)
        if len(cat.operands) > 2 * len(writers) or 4 * written < shape_of(node).numel():
            continue
        operands: list[fx.Node] = []
        parts: list[tuple[nn.Module | None, list[int]]] = []
        for x in cat.operands:
            site, own = (writers[x].module, writers[x].operands) if x in writers else (None, [x])
            parts.append((site, list(range(len(operands), len(operands) + len(own)))))
            operands += own
        fusions = [draft.fusions.pop(x) for x in writers]
        nodes = [*(replaced for fusion in fusions for replaced in fusion.nodes), node]
        biased = [conv for fusion in fusions for conv in fusion.biased]
        draft.add(Fusion(Concatenation(parts, cat.options["dim"]), operands, nodes, biased))
