"""`weight * F.normalize(x)` becomes normalize_bbox."""

from torch import Tensor, fx

from ..analysis.node_metadata import shape_of
from ..analysis.nodes import constant_of, is_sole_use
from ..analysis.op_table import is_number
from ..runtime.sites import Normalize
from .fusion_plan import Fusion, FusionPlan

# The op adds eps where `F.normalize` clamps by it, which shows for norms below a few thousand eps.
_LARGEST_EPS = 1e-12


def fuse_normalizations(plan: FusionPlan) -> None:
    for node in plan.graph.nodes:
        op = plan.fusible(node, "normalize")
        if op is None:
            continue
        (x,), p, dim, eps = op.operands, op.options["p"], op.options["dim"], op.options["eps"]
        if (
            p not in (1, 2)
            or type(dim) is not int
            or not (is_number(eps) and 0 <= eps <= _LARGEST_EPS)
        ):
            plan.skips[node] = (
                f"it needs p of 1 or 2, one dim, and an eps of at most {_LARGEST_EPS}"
            )
            continue
        nodes, weight = [node], 1.0
        user = next(iter(node.users), node)
        product = plan.fusible(user, "mul")
        if product and is_sole_use(node, user) and plan.aliasing.can_postpone([x], node, user):
            (factor,) = (operand for operand in product.operands if operand is not node)
            if _lies_along(constant_of(factor), x, dim):
                nodes, weight = [node, user], constant_of(factor)
        plan.add(Fusion(Normalize(weight, p, eps**p, dim), [x], nodes))


def _lies_along(weight: object, x: fx.Node, dim: int) -> bool:
    if not isinstance(weight, Tensor):
        return weight is not None
    shape = shape_of(x)
    from_end = dim % len(shape) - len(shape)
    along = weight.shape[from_end] if weight.dim() >= -from_end else 1
    return weight.dim() <= len(shape) and weight.numel() == along and along in (1, shape[dim])
