"""`weight * F.normalize(x)` becomes normalize_bbox."""

from torch import Tensor, fx

from ..draft import Draft, Fusion
from ..facts import shape_of
from ..nodes import constant_of, is_sole_use, site_types, type_sources
from ..sites import Normalize
from ..spellings import is_number


def fuse_normalizations(draft: Draft) -> None:
    for node in draft.graph.nodes:
        op = draft.fusible(node, "normalize")
        if op is None:
            continue
        (x,), p, dim, eps = op.operands, op.options["p"], op.options["dim"], op.options["eps"]
        if p not in (1, 2) or not isinstance(dim, int) or not (is_number(eps) and 0 <= eps < 1e-5):
            draft.skips[node] = "it needs p of 1 or 2, one dim, and an eps below 1e-5"
            continue
        nodes, weight, types = [node], 1.0, type_sources(x)
        user = next(iter(node.users), node)
        product = draft.fusible(user, "mul")
        if product and is_sole_use(node, user) and draft.aliasing.can_postpone([x], node, user):
            (factor,) = (operand for operand in product.operands if operand is not node)
            if _lies_along(constant_of(factor), x, dim):
                nodes, weight = [node, user], constant_of(factor)
                types += () if product.in_place else type_sources(factor)
        if isinstance(weight, Tensor):
            weight = weight.clone()
        draft.add(Fusion(Normalize(weight, p, eps**p, dim, *site_types(types, [x])), [x], nodes))


def _lies_along(weight: object, x: fx.Node, dim: int) -> bool:
    if not isinstance(weight, Tensor):
        return weight is not None
    shape = shape_of(x)
    from_end = dim % len(shape) - len(shape)
    along = weight.shape[from_end] if weight.dim() >= -from_end else 1
    return weight.dim() <= len(shape) and weight.numel() == along and along in (1, shape[dim])
