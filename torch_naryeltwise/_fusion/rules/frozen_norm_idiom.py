"""Finds the frozen batch norm that detectors spell out in arithmetic:

    scale = weight * (running_var + eps).rsqrt()
    x * scale + (bias - running_mean * scale)

The vectors may be reshaped or converted at any step. Where they are constants, this arithmetic has
been folded before the rule looks for it. Where only `x` needs a gradient it is left to the sums,
which do not save `x` as a batch norm would.
"""

from typing import Any

from torch import fx

from ..analysis.node_metadata import floats, is_plain_value, records_gradients, shape_of
from ..analysis.op_table import Op, is_number, name_of, read
from .fusion_plan import FusionPlan

_RESHAPING = ("reshape", "view", "to")


def read_frozen_batch_norm(plan: FusionPlan, node: fx.Node) -> tuple[list[fx.Node], Op] | None:
    """The nodes that spell it, which end with this one, and the batch norm that they mean."""
    parts: list[fx.Node] = []

    def source(vector: Any) -> Any:
        while floats(vector) and vector.op == "call_method" and name_of(vector) in _RESHAPING:
            parts.append(vector)
            vector = vector.args[0]
        return vector

    def operands(value: Any, kind: str, alpha: int = 1) -> tuple[Any, ...]:
        op = read(value, kind)
        if op is None or op.in_place or op.options.get("alpha", 1) != alpha:
            return None, None
        parts.append(value)
        return op.operands

    product, shift = operands(node, "add")
    x, factor = operands(product, "mul")
    scale = source(factor)
    weight, root = operands(scale, "mul")
    if not (floats(root) and name_of(root) == "rsqrt" and len(root.args) == 1):
        return None
    parts.append(root)
    variance, eps = operands(root.args[0], "add")
    bias, centre = operands(source(shift), "add", alpha=-1)
    mean, same_scale = operands(centre, "mul")
    mean, variance, weight, bias = vectors = [source(v) for v in (mean, variance, weight, bias)]

    is_eps = is_plain_value(eps) if isinstance(eps, fx.Node) else is_number(eps) and eps >= 0
    if same_scale is not scale or not is_eps or not all(map(floats, (x, *vectors, *parts))):
        return None
    if len(shape_of(x)) < 2 or records_gradients(mean) or records_gradients(variance):
        return None
    if records_gradients(node) and not records_gradients(weight):
        return None
    width, rank = shape_of(x)[1], len(shape_of(x))
    along_channels = (1, width, *[1] * (rank - 2))
    parts = sorted(set(parts), key=plan.aliasing.place.__getitem__)
    is_frozen_norm = (
        all(shape_of(vector) == (width,) for vector in vectors)
        and all(shape_of(v) in (along_channels, along_channels[1:]) for v in (factor, shift))
        and all(user in parts for part in parts[:-1] for user in part.users)
        and not any(map(plan.is_taken, parts))
        and plan.fusible(node, "add")
        and plan.aliasing.can_postpone([x, *vectors], parts[0], node)
    )
    options = {"mean": mean, "variance": variance, "weight": weight, "bias": bias}
    norm = Op("batch_norm", (x,), {**options, "training": False, "momentum": 0.0, "eps": eps})
    return (parts, norm) if is_frozen_norm else None
