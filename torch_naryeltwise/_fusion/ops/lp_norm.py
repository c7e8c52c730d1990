"""`weight * F.normalize(x)` and SSD's own spelling become normalize_bbox, each with its own eps."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from ..graph.nodes import sole_user
from ..graph.notes import shape_of
from ..graph.op_table import is_number
from .fusion import Fusion, Producer
from .plan import Plan

_normalize = torch.ops.torch_naryeltwise.normalize_bbox
_LARGEST_EPS = 1e18  # Its square fits float32.


def fuse_lp_norms(plan: Plan) -> None:
    for node in plan.graph.nodes:
        op = plan.fusible(node, "normalize", "unit_length")
        if op is None:
            continue
        if op.kind == "unit_length":
            weight, dim, eps, form = op.options.values()
            _add(plan, [node], op.operands[0], weight, 2, eps, dim, 1.0, form)
            continue
        (x,), (p, dim, eps) = op.operands, op.options.values()
        if not (p in (1, 2) and type(dim) is int and is_number(eps) and 0 <= eps < _LARGEST_EPS):
            plan.skips[node] = "it needs p of 1 or 2, one dim, and a fixed eps"
            continue
        nodes, weight, user = [node], 1.0, sole_user(node)
        product = plan.fusible(user, "mul")
        if user and product and plan.aliasing.can_postpone([x], node, user):
            factor = product.operands[product.operands[0] is node]
            if is_number(factor) or _lies_along(plan, factor, user, shape_of(x), dim):
                nodes, weight = [node, user], factor
        tensor, number = (None, weight) if is_number(weight) else (weight, 1.0)
        _add(plan, nodes, x, tensor, p, eps**p, dim, number, "floor")


def _add(plan: Plan, nodes: list[fx.Node], x: fx.Node, *arguments: Any) -> None:
    norm = Producer("normalize_bbox", (x,), _compute, arguments)
    plan.add(Fusion(tuple(nodes), replace(norm, writes_strided=True, may_overwrite=True)), [x])


def _lies_along(plan: Plan, weight: Any, reader: fx.Node, shape: torch.Size, dim: int) -> bool:
    vector, along = plan.vector(weight, reader), (dim % len(shape) - len(shape), shape[dim])
    fits = vector and (vector.axis, vector.length) in (along, (None, 1))
    return bool(vector and fits and len(vector.shape) <= len(shape))


def _compute(operands: Sequence[Any], out: Tensor | None) -> Any:
    *arguments, number, form = operands
    if out is None:
        return _normalize.default(*arguments, weight_number=number, eps_form=form)
    _normalize.out(*arguments, weight_number=number, eps_form=form, out=out)
    return out
