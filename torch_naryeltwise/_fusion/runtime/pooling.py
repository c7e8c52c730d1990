"""The sites of max and average pooling, and of the mean over whole maps."""

from typing import NamedTuple

import torch
from torch import Tensor

from .guards import UncoveredCallError
from .layouts import Layout, dense, is_like_channels_last
from .sites import Operands, Site

_private_ops = torch.ops.torch_naryeltwise


class Window(NamedTuple):
    """The arguments of the op `_pool_windows`."""

    is_max: bool
    size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    ceil_mode: bool
    counts_padding: bool

    def places_along(self, axis: int, pixels: int) -> int:
        size, stride, padding = self.size[axis], self.stride[axis], self.padding[axis]
        last = (pixels + 2 * padding - size + self.ceil_mode * (stride - 1)) // stride
        # No window starts in the padding at the end.
        return last if last * stride >= pixels + padding else last + 1


class WindowPool(Site):
    def __init__(self, window: Window) -> None:
        super().__init__()
        self.__name__ = "pooling"
        self.window = window

    def _work_out_layout(self, operands: tuple[Layout, ...]) -> Layout:
        batch, channels, *sides = operands[0][0]
        places = [self.window.places_along(axis, side) for axis, side in enumerate(sides)]
        if min(channels, *sides, *places) < 1:
            raise UncoveredCallError("a pooling's input or result is empty")
        return dense((batch, channels, *places), is_like_channels_last(operands[0]))

    def compute(self, operands: Operands, out: Tensor | None) -> Tensor:
        (x,) = operands
        if out is None:
            out = x.new_empty_strided(*self.layout(((x.shape, x.stride()),)))
        _private_ops._pool_windows.default(x, *self.window, out)
        return out

    def __call__(self, *operands: Tensor) -> Tensor:
        """Never in place, since a window reads its neighbours' pixels."""
        return self.compute(operands, None)


class MapMean(Site):
    """`spelling` is "adaptive" for a pooling to one pixel, "keepdim", or "flat"."""

    def __init__(self, spelling: str) -> None:
        super().__init__()
        self.__name__ = "pooling"
        self.spelling = spelling

    def _work_out_layout(self, operands: tuple[Layout, ...]) -> Layout:
        sizes = tuple(operands[0][0])
        if 0 in sizes:
            raise UncoveredCallError("a mean's input is empty")
        if self.spelling == "flat":
            return dense(sizes[:2], False)
        keeps_format = self.spelling == "adaptive" and is_like_channels_last(operands[0])
        return dense((*sizes[:2], 1, 1), keeps_format)

    def __call__(self, *operands: Tensor) -> Tensor:
        (x,) = operands
        layout = self.layout(((x.shape, x.stride()),))
        means: Tensor = _private_ops._mean_of_maps.default(x)
        return means.as_strided(*layout)
