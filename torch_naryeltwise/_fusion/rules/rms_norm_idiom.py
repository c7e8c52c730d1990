"""Finds the RMS norm that transformers spell out in arithmetic:

    wide = x.float()
    weight * (wide * (wide.pow(2).mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)

The conversions and the weight are optional.
"""

from typing import Any

import torch
from torch import fx

from ..analysis.node_metadata import dtype_of, floats, is_plain_value, shape_of
from ..analysis.nodes import is_sole_use
from ..analysis.op_table import Op, is_number, name_of, read
from .fusion_plan import FusionPlan


def read_rms_norm(plan: FusionPlan, root: fx.Node) -> tuple[list[fx.Node], Op] | None:
    """The nodes that spell it around this `rsqrt`, and the norm that they mean."""
    add = read(root.args[0], "add") if _is_call(root, "rsqrt") else None
    if add is None or add.in_place or add.options["alpha"] != 1:
        return None
    mean, eps = add.operands
    is_eps = is_plain_value(eps) if isinstance(eps, fx.Node) else is_number(eps) and eps > 0
    if not (is_eps and _is_mean_of_rows(mean)):
        return None
    square, scaled = mean.args[0], next(iter(root.users), root)
    product = read(scaled, "mul")
    if not (_is_call(square, "pow", 2) or _is_call(square, "square")):
        return None
    if product is None or product.in_place or not all(map(floats, (scaled, *product.operands))):
        return None
    wide, factor = square.args[0], product.operands[product.operands[0] is root]
    x = wide.args[0] if _is_conversion(wide) and dtype_of(wide) == torch.float32 else wide
    if factor not in (x, wide) or dtype_of(wide).itemsize < 4 or not shape_of(x):
        return None

    parts = [*([] if x is wide else [wide]), square, mean, root.all_input_nodes[0], root, scaled]
    weight = _take_conversion_and_weight(plan, parts, x)
    is_rms_norm = (
        all(user in parts for part in parts[:-1] for user in part.users)
        and not any(map(plan.is_taken, parts))
        and plan.sensitivity.may_round_once(parts[-1])
        and plan.aliasing.can_postpone([x, weight or x], parts[0], parts[-1])
    )
    options = {"weight": weight, "eps": eps}
    return (parts, Op("rms_norm_of_rows", (x,), options)) if is_rms_norm else None


def _take_conversion_and_weight(plan: FusionPlan, parts: list[fx.Node], x: fx.Node) -> Any:
    user = next(iter(parts[-1].users), parts[-1])
    if is_sole_use(parts[-1], user) and _is_conversion(user) and dtype_of(user) == dtype_of(x):
        parts.append(user)
        user = next(iter(user.users), user)
    product = plan.fusible(user, "mul") if is_sole_use(parts[-1], user) else None
    weight = product and product.operands[product.operands[0] is parts[-1]]
    # An input of the model could have another length in another call, and then broadcast.
    is_weight = floats(weight) and (weight.meta.get("is_weight") or "constant" in weight.meta)  # type: ignore[union-attr]
    if not is_weight or shape_of(weight) != shape_of(x)[-1:]:  # type: ignore[arg-type]
        return None
    parts.append(user)
    return weight


def _is_call(node: Any, name: str, *others: Any) -> bool:
    is_named = floats(node) is not None and node.op.startswith("call") and name_of(node) == name
    return is_named and not node.kwargs and node.args[1:] == others and bool(floats(node.args[0]))


def _is_mean_of_rows(node: Any) -> bool:
    if not floats(node) or name_of(node) != "mean" or not node.args:
        return False
    given = dict(zip(("dim", "keepdim"), node.args[1:], strict=False)) | dict(node.kwargs)
    return given.pop("dim", None) in (-1, (-1,), [-1]) and given == {"keepdim": True}


def _is_conversion(node: fx.Node) -> bool:
    if node.op != "call_method" or not floats(node):
        return False
    return _is_call(node, "float") or _is_call(node, "to", dtype_of(node))
