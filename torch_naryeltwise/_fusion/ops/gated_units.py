"""`x * activation(gate)`, as in GEGLU and SwiGLU, becomes one kernel."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..graph.nodes import is_sole_use
from ..graph.notes import floats, shape_of
from ..graph.op_table import read
from .fusion import Fusion, Producer
from .plan import Plan
from .sum_sites import ELEMENTWISE

_gated_unit = torch.ops.torch_naryeltwise._gated_unit


def fuse_gated_units(plan: Plan) -> None:
    for node in [] if plan.target.records_gradients else plan.graph.nodes:
        product = read(node, "mul")
        for factor, x in (product.operands, product.operands[::-1]) if product else ():
            step = read(factor, "activation")
            if step is None or not all(map(floats, (node, x, gate := step.operands[0]))):
                continue
            # Behind arithmetic, a sum takes the activation for free.
            is_alone = not read(gate, "add", "mul", "batch_norm") and x is not gate
            if (
                is_alone
                and shape_of(gate) == shape_of(x) == shape_of(node)
                and is_sole_use(factor, node)
                and plan.aliasing.can_postpone([gate], factor, node)
                and plan.fusible(factor, "activation")
                and plan.fusible(node, "mul")
            ):
                activation = step.options["activation"]
                compute = partial(_compute, activation.name, [*activation.parameters.values()])
                plan.add(
                    Fusion(
                        (factor, node), Producer("gated unit", (gate, x), compute, **ELEMENTWISE)
                    )
                )


def _compute(
    name: str, parameters: list[float], operands: Sequence[Any], out: Tensor | None
) -> Any:
    if out is None:
        return _gated_unit.default(*operands, name, parameters=parameters)
    _gated_unit.out(*operands, name, parameters=parameters, out=out)
    return out
