"""`(x * scale) * mask` becomes `x * (scale * mask)`, where drop-path follows a layer scale.

The product of the two small factors is then the one gate of a sum. A drawn mask holds 0 and the
inverse of a probability, so the other order cannot overflow.
"""

import operator
from typing import Any

import torch
from torch import fx

from ..graph.analysis import Analysis
from ..graph.nodes import add_call, condense
from ..graph.notes import TensorFacts, device_of, dtype_of, floats, notes, shape_of
from ..graph.op_table import name_of, read
from ..graph.patterns import call

_MASKED = call("mul", call("mul", "x", "scale"), "mask")


def merge_gates(analysis: Analysis) -> bool:
    """Says whether the graph has new nodes."""
    has_merged = False
    for found, calls in analysis.spellings(_MASKED, "mul"):
        x, scale, mask, last = found["x"], found["scale"], found["mask"], calls[-1]
        if not all(map(floats, (x, scale, mask))) or not _is_drawn(mask) or _is_drawn(scale):
            continue
        shape, dtype = torch.broadcast_shapes(shape_of(scale), shape_of(mask)), dtype_of(last)
        is_small = 4 * shape.numel() <= shape_of(x).numel()
        if is_small and dtype_of(mask) == dtype == torch.promote_types(dtype_of(scale), dtype):
            strides = torch.empty(shape, device="meta").stride()
            with last.graph.inserting_before(last):
                facts = TensorFacts(shape, strides, dtype, device_of(last))
                gate = add_call(last, facts, operator.mul, scale, mask)
            notes(gate).stays = "it makes one small gate of a scale and a mask"
            condense(calls, operator.mul, x, gate)
            has_merged = True
    return has_merged


def _is_drawn(mask: Any) -> bool:
    if division := read(mask, "div"):
        mask = division.operands[0]
    return isinstance(mask, fx.Node) and name_of(mask) == "bernoulli_"
