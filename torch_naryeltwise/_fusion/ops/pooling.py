"""Pooling and the mean of whole maps go to this package's kernels, in channels_last on CUDA."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ..graph.guards import require
from ..graph.layouts import Layout, dense, is_like_channels_last
from ..graph.notes import dtype_of, shape_of
from ..graph.op_table import Op, averages_whole_maps, op_of, pair
from .fusion import Fusion, Producer
from .plan import Plan
from .sum_sites import STRIDED
from .upsampling import is_resampled_map
from .windows import Window

_private_ops = torch.ops.torch_naryeltwise


def fuse_pooling(plan: Plan) -> None:
    producer_of = _trained_producer if plan.target.records_gradients else _producer
    for node in plan.graph.nodes:
        op = plan.fusible(node, "max_pool", "average_pool", "adaptive_pool", "mean")
        is_map = op and is_resampled_map(plan, node, op.operands[0])
        if op and is_map and (producer := producer_of(plan, node, op)):
            plan.add(Fusion((node,), producer))


def _producer(plan: Plan, node: fx.Node, op: Op) -> Producer | None:
    if not plan.may_have_rows_of_channels(op.operands[0]):
        return None
    if averages_whole_maps(node):
        form = MeansForm.of(node)
        return Producer("pooling", op.operands, form.compute, layout_rule=form.layout)
    window = _window_of(op)
    # It never works in place, since a window reads its neighbours' pixels.
    return window and Producer(
        "pooling", op.operands, window.compute, layout_rule=window.layout, **STRIDED
    )


def _trained_producer(plan: Plan, node: fx.Node, op: Op) -> Producer | None:
    """The means of whole maps are left to `dynamo/gradient_joins.py`."""
    window, (x,) = _window_of(op), op.operands
    if window is None:
        return None
    has_vectors = shape_of(x)[1] * dtype_of(x).itemsize % 16 == 0 and dtype_of(x) != torch.double
    is_faster = has_vectors and plan.may_have_rows_of_channels(x)
    # PyTorch 2.11's gradient of a padded average is wrong in channels_last.
    if not (is_faster or (not window.is_max and any(window.padding))):
        return None
    options: dict[str, Any] = {"layout_rule": window.layout, "records_into_out": True} | STRIDED
    return Producer("pooling", op.operands, window.compute_and_record, **options)


def _window_of(op: Op) -> Window | None:
    """If it is a pooling whose window is fixed."""
    if "kernel_size" not in op.options:
        return None
    size, stride, padding, *flags = op.options.values()
    pairs: Any = [pair(size), pair(stride or size), pair(padding)]
    if not (all(pairs) and all(type(flag) is bool for flag in flags)):
        return None
    return Window(op.kind == "max_pool", *pairs, *flags)


class MeansForm(NamedTuple):
    rank: int
    keeps_format: bool  # A pooling to one pixel keeps the memory format, and `mean` does not.

    @staticmethod
    def of(node: fx.Node) -> "MeansForm":
        return MeansForm(len(shape_of(node)), op_of(node).kind != "mean")

    @lru_cache(1024)  # noqa: B019
    def layout(self, x: Layout) -> Layout:
        require(0 not in x[0], "a mean's input is empty")
        return dense((*x[0][:2], 1, 1)[: self.rank], self.keeps_format and is_like_channels_last(x))

    def compute(self, operands: Sequence[Tensor], out: None) -> Any:
        (x,) = operands
        return _private_ops._mean_of_maps.default(x).as_strided(*self.layout((x.shape, x.stride())))
