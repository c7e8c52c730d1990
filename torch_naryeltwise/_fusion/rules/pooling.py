"""Pooling and the mean of whole maps go to this package's kernels, in channels_last on CUDA."""

from ..runtime.pooling import MapMean, Window, WindowPool
from .fusion_plan import Fusion, FusionPlan
from .resampling import is_resampled_map


def fuse_pooling(plan: FusionPlan) -> None:
    for node in plan.graph.nodes:
        op = plan.fusible(node, "window_pool", "map_mean")
        if op is None or not is_resampled_map(node, x := op.operands[0]):
            continue
        if plan.may_have_rows_of_channels(x):
            is_mean = op.kind == "map_mean"
            site = MapMean(op.options["spelling"]) if is_mean else WindowPool(Window(**op.options))
            plan.add(Fusion(site, [x], [node]))
