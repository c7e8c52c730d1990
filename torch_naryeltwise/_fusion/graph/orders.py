"""The order in which a tensor's dimensions lie in memory, from the outermost to the innermost."""

from itertools import pairwise

from torch import Tensor
from torch.utils.hooks import unserializable_hook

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
    """Dense in that order. It copies only if it must, and gives the gradient the order of `x`."""
    result = in_layout(x, (x.shape, strides_in(order, x.shape)))
    if result.requires_grad and result is not x:
        own = order_of((x.shape, x.stride()))
        result.register_hook(unserializable_hook(lambda g: g if g is None else reorder(g, own)))
    return result


def has_clear_order(layout: Layout) -> bool:
    """Whether it is not channels_last, and has no side of one pixel, which could be either."""
    return (len(layout[0]) != 4 or min(layout[0][2:]) > 1) and not is_like_channels_last(layout)


def expect_order(x: Tensor, order: Order) -> None:
    sizes, strides = layout = x.shape, x.stride()
    steps = [strides[dim] for dim in order if sizes[dim] > 1 and strides[dim]]
    is_alike = all(a >= b for a, b in pairwise(steps)) and has_clear_order(layout)
    require(is_alike, "it was traced in another memory layout")
