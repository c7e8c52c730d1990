"""`(x * scale) * mask` becomes `x * (scale * mask)`, where drop-path follows a layer scale.

The product of the two small factors is then the one gate of a sum. A drawn mask holds 0 and the
inverse of a probability, so the other order cannot overflow.
"""

import operator

import torch
from torch import fx

from ..analysis.aliasing import Aliasing
from ..analysis.node_metadata import TensorFacts, device_of, dtype_of, floats, shape_of
from ..analysis.nodes import add_call, calls_of, is_sole_use
from ..analysis.op_table import name_of, read


def merge_gates(graph: fx.Graph) -> None:
    masked = [node for node in graph.nodes if _is_masking(node)]
    aliasing = Aliasing(graph) if masked else None
    for node in masked:
        scaled, mask = node.all_input_nodes
        product = read(scaled, "mul")
        if product is None or product.in_place or not is_sole_use(scaled, node):
            continue
        if not all(map(floats, (scaled, *product.operands))) or scaled in masked:
            continue
        scale, x = sorted(product.operands, key=lambda factor: shape_of(factor).numel())
        shape = torch.broadcast_shapes(shape_of(scale), shape_of(mask))
        dtype, device = dtype_of(node), device_of(node)
        if (
            4 * shape.numel() <= shape_of(x).numel()
            and dtype_of(mask) == dtype == torch.promote_types(dtype_of(scale), dtype)
            and aliasing.can_postpone([x, scale], scaled, node)  # type: ignore[union-attr]
        ):
            strides = torch.empty(shape, device="meta").stride()
            with graph.inserting_before(node):
                facts = TensorFacts(shape, strides, dtype, device)
                gate = add_call(node, facts, operator.mul, scale, mask)
            gate.meta["stays"] = "it makes one small gate of a scale and a mask"
            node.meta["calls"] = calls_of(scaled) + calls_of(node)
            node.op, node.target, node.args = "call_function", operator.mul, (x, gate)
            node.kwargs = {}
            graph.erase_node(scaled)


def _is_masking(node: fx.Node) -> bool:
    op = read(node, "mul")
    if op is None or op.in_place or not all(map(floats, (node, *op.operands))):
        return False
    mask = op.operands[1]
    if division := read(mask, "div"):
        mask = division.operands[0]
    is_drawn = isinstance(mask, fx.Node) and name_of(mask) == "bernoulli_"
    return is_drawn and len(node.all_input_nodes) == 2
