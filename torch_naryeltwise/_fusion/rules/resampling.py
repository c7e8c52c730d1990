"""Nearest upsampling moves into the sum or the `cat` that reads it, or else becomes a copy."""

from collections.abc import Callable

from torch import fx

from ..analysis.node_metadata import device_of, dtype_of, floats, is_plain_value, shape_of
from ..analysis.nodes import calls_of, nodes_in
from ..analysis.op_table import Op, read
from ..report import Report
from ..runtime.resampling import upsample_in_reader, upsample_now
from ..runtime.sites import FusedSum
from .fusion_plan import FusionPlan

# PyTorch's CUDA kernels for upsampling and pooling move single elements. Its CPU kernels move
# vectors, and on maps that fit the cache they mostly take half of our time or less.
RESAMPLING_DEVICES = ("cuda",)


def upsample_in_sums(plan: FusionPlan) -> None:
    for last, fusion in plan.fusions.items():
        site = fusion.site
        if type(site) is not FusedSum or not site.has_natural_type or site.has_constant_maps():
            continue
        for index, x in enumerate(fusion.operands):
            if can_defer(plan, x) and shape_of(x) == shape_of(last):
                defer(plan, x)
                site.upsampled, fusion.is_faster = index, True
                break


def upsample_the_rest(plan: FusionPlan, report: Report) -> None:
    for node in plan.graph.nodes:
        op = _plain_upsampling(node)
        if op and plan.may_have_rows_of_channels(op.operands[0]):
            report.fused.append((node.meta.get("scope", ""), calls_of(node)[-1], "eltwise"))
            _retarget(node, upsample_now)


def can_defer(plan: FusionPlan, node: fx.Node) -> bool:
    """Whether the node is an upsampling that its one reader could do in its own pass."""
    op = _plain_upsampling(node)
    if op is None or not (plan.is_frozen and len(node.users) == 1):
        return False
    return not plan.aliasing.is_written_after(op.operands[0], node)


def _plain_upsampling(node: fx.Node) -> Op | None:
    op = read(node, "upsample")
    is_plain = op and all(map(is_plain_value, nodes_in(op.options["sizes"])))
    return op if op and is_plain and is_resampled_map(node, op.operands[0]) else None


def is_resampled_map(node: fx.Node, x: fx.Node) -> bool:
    return (
        all(map(floats, (node, x)))
        and (dtype_of(x), len(shape_of(x))) == (dtype_of(node), 4)
        and device_of(x).type in RESAMPLING_DEVICES
    )


def defer(plan: FusionPlan, node: fx.Node) -> None:
    _retarget(node, upsample_in_reader)
    plan.upsamplings.append(node)
    plan.borrowed.add(node)


def _retarget(node: fx.Node, function: Callable[..., object]) -> None:
    op = read(node)
    assert op is not None
    node.meta["calls"] = calls_of(node)
    node.target, node.kwargs = function, {}
    node.args = (*op.operands, *op.options["sizes"])
