"""Pooling and the mean of whole maps go to this package's kernels, in channels_last on CUDA."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ..graph.guards import require
from ..graph.layouts import Layout, dense, is_like_channels_last
from ..graph.notes import shape_of
from ..graph.op_table import Op, averages_whole_maps, op_of, pair
from .fusion import Fusion, Producer
from .plan import Plan
from .sum_sites import STRIDED
from .upsampling import is_resampled_map

_private_ops = torch.ops.torch_naryeltwise


def fuse_pooling(plan: Plan) -> None:
    for node in plan.graph.nodes:
        op = plan.fusible(node, "max_pool", "average_pool", "adaptive_pool", "mean")
        is_map = op and is_resampled_map(plan, node, op.operands[0])
        is_fast = op and is_map and plan.may_have_rows_of_channels(op.operands[0])
        if op and is_fast and (producer := _producer(node, op)):
            plan.add(Fusion((node,), producer))


def _producer(node: fx.Node, op: Op) -> Producer | None:
    if averages_whole_maps(node):
        form = MeansForm.of(node)
        return Producer("pooling", op.operands, form.compute, layout_rule=form.layout)
    if "kernel_size" not in op.options:
        return None
    size, stride, padding, *flags = op.options.values()
    pairs: Any = [pair(size), pair(stride or size), pair(padding)]
    if not (all(pairs) and all(type(flag) is bool for flag in flags)):
        return None
    window = _Window(op.kind == "max_pool", *pairs, *flags)
    # It never works in place, since a window reads its neighbours' pixels.
    return Producer("pooling", op.operands, window.compute, layout_rule=window.layout, **STRIDED)


class _Window(NamedTuple):
    """The arguments of the op `_pool_windows`."""

    is_max: bool
    size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    ceil_mode: bool
    counts_padding: bool = False

    def places_along(self, axis: int, pixels: int) -> int:
        size, stride, padding = self.size[axis], self.stride[axis], self.padding[axis]
        last = (pixels + 2 * padding - size + self.ceil_mode * (stride - 1)) // stride
        # No window starts in the padding at the end.
        return last if last * stride >= pixels + padding else last + 1

    @lru_cache(1024)  # noqa: B019
    def layout(self, x: Layout) -> Layout:
        batch, channels, *sides = x[0]
        places = [self.places_along(axis, side) for axis, side in enumerate(sides)]
        require(min(channels, *sides, *places) > 0, "a pooling's input or result is empty")
        return dense((batch, channels, *places), is_like_channels_last(x))

    def compute(self, operands: Sequence[Tensor], out: Tensor | None) -> Tensor:
        (x,) = operands
        out = x.new_empty_strided(*self.layout((x.shape, x.stride()))) if out is None else out
        _private_ops._pool_windows.default(x, *self, out)
        return out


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
