"""The order in which a tensor's dimensions lie in memory, from the outermost to the innermost."""

from itertools import pairwise

from torch import Tensor

from .guards import require
from .layouts import Layout, dense, in_layout, is_like_channels_last

Order = tuple[int, ...]
CHANNELS_LAST: Order = (0, 2, 3, 1)


def order_of(layout: Layout) -> Order:
    sizes, strides = layout
    if len(sizes) == 4 and dense(sizes, True)[1] == strides != dense(sizes, False)[1]:
        return CHANNELS_LAST
    return tuple(sorted(range(len(sizes)), key=lambda dim: -strides[dim]))


def strides_in(order: Order, sizes: tuple[int, ...]) -> tuple[int, ...]:
    strides, step = [0] * len(sizes), 1
    for dim in reversed(order):
        strides[dim], step = step, step * max(sizes[dim], 1)
    return tuple(strides)


def reorder(x: Tensor, order: Order) -> Tensor:
    """Dense in that order. It copies only if it must."""
    return in_layout(x, (x.shape, strides_in(order, x.shape)))


def expect_order(x: Tensor, order: Order) -> bool:
    """For an order other than channels_last, which a tensor with a single channel may have too."""
    sizes, strides = x.shape, x.stride()
    steps = [strides[dim] for dim in order if sizes[dim] > 1 and strides[dim]]
    is_alike = all(a >= b for a, b in pairwise(steps)) and not is_like_channels_last(
        (sizes, strides)
    )
    require(is_alike, "it was traced in another memory layout")
    return True
