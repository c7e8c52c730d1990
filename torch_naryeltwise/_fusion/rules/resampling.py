"""Nearest upsampling moves into the sum or the `cat` that reads it. 2x2 pooling becomes eltwise."""

from torch import fx

from ..analysis.node_metadata import device_of, dtype_of, floats, is_plain_value, shape_of
from ..analysis.nodes import calls_of, nodes_in
from ..analysis.op_table import read
from ..runtime.resampling import upsample_in_reader
from ..runtime.sites import BlockPool, FusedSum
from .fusion_plan import Fusion, FusionPlan

# PyTorch's CUDA kernels for these move single elements. Its CPU kernels move vectors, and on maps
# that fit the cache they mostly take half of our time or less.
RESAMPLING_DEVICES = ("cuda",)


def fuse_pooling(plan: FusionPlan) -> None:
    for node in plan.graph.nodes:
        op = plan.fusible(node, "block_pool")
        if op and _is_resampled_map(node, op.operands[0]):
            plan.add(Fusion(BlockPool(op.options["fold"]), list(op.operands), [node]))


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


def can_defer(plan: FusionPlan, node: fx.Node) -> bool:
    """Whether the node is an upsampling that its one reader could do in its own pass."""
    op = read(node, "upsample")
    if op is None or not (plan.is_frozen and len(node.users) == 1):
        return False
    (x,) = op.operands
    return (
        _is_resampled_map(node, x)
        and all(map(is_plain_value, nodes_in(op.options["sizes"])))
        and not plan.aliasing.is_written_after(x, node)
    )


def _is_resampled_map(node: fx.Node, x: fx.Node) -> bool:
    return (
        all(map(floats, (node, x)))
        and (dtype_of(x), len(shape_of(x))) == (dtype_of(node), 4)
        and device_of(x).type in RESAMPLING_DEVICES
    )


def defer(plan: FusionPlan, node: fx.Node) -> None:
    op = read(node)
    assert op is not None
    node.meta["calls"] = calls_of(node)
    node.target, node.kwargs = upsample_in_reader, {}
    node.args = (*op.operands, *op.options["sizes"])
    plan.upsamplings.append(node)
    plan.borrowed.add(node)
