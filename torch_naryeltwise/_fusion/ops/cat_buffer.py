"""The result of a `cat`, which is allocated before its parts, so that they are written into it.

The first part to be ready decides the buffer's sizes, from the widths that the parts had in the
example. A call whose parts turn out otherwise gets PyTorch's `cat`.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..graph import layouts
from ..graph.layouts import Layout, concatenated, dense, in_layout
from .fusion import Compute
from .upsampled import copy_map


@lru_cache(maxsize=1024)
def order_in_buffer(part: Layout, is_shared: bool) -> bool | None:
    """Whether the part is channels_last. If others than the cat read its slice, that must seem to
    have the same memory format, which sizes of 0 or 1 leave open. This then gives None."""
    sizes = part[0]
    if is_shared and (sizes[0] < 1 or sizes[1] < 2 or math.prod(sizes[2:]) < 2):
        return None
    return layouts.is_like_channels_last(part)


class CatBuffer:
    """Each call has its own. `starts` has each part's place along `dim`, and then the end."""

    _tensor: Tensor

    def __init__(self, dim: int, starts: tuple[int, ...], is_shared: bool, *kind: Any) -> None:
        self._dim, self._starts, self._is_shared = dim, starts, is_shared
        self._dtype, self._device = kind
        self._parts: dict[int, tuple[Tensor, Layout]] = {}  # with the layouts that the model's have
        self._frame: tuple[Any, ...] = ()
        self._all_fit = True

    def fill(self, index: int, layout: Any, compute: Compute, operands: Sequence[Any]) -> Tensor:
        """With a part that others may read too. Its layout is None if its site does not know it."""
        self._all_fit &= bool(layout) and (not self._is_shared or layouts.is_standard(layout))
        out = self._place_for(index, layout)
        part = in_layout(compute(operands, out), layout if out is None else None)
        self._parts[index] = part, layout or (part.shape, part.stride())
        return part

    def _place_for(self, index: int, part: Layout) -> Tensor | None:
        if not self._all_fit:
            return None
        sizes, order, dim = part[0], order_in_buffer(part, self._is_shared), self._dim
        start, end = self._starts[index : index + 2]
        frame = order, *sizes[:dim], *sizes[dim + 1 :]
        is_alike = order is not None and self._frame in ((), frame)
        self._all_fit = is_alike and sizes[dim] == end - start
        if self._all_fit and not self._frame:
            self._frame, whole = frame, (*sizes[:dim], self._starts[-1], *sizes[dim + 1 :])
            layout = dense(whole, bool(order))
            self._tensor = torch.empty_strided(*layout, dtype=self._dtype, device=self._device)
        return self._tensor.narrow(dim, start, end - start) if self._all_fit else None

    def join(self, run: range, missing: tuple[int, ...], *parts: Tensor) -> Tensor:
        """The cat of a run of parts. The given ones are not in the buffer yet."""
        for index, part in zip(missing, parts, strict=True):
            layout = part.shape, part.stride()
            self._parts[index] = copy_map([part], self._place_for(index, layout)), layout
        if not self._all_fit:
            tensors, own = zip(*(self._parts[index] for index in run), strict=True)
            return in_layout(torch.cat(tensors, self._dim), concatenated(own, self._dim))
        start, end = self._starts[run.start], self._starts[run.stop]
        is_whole = len(run) + 1 == len(self._starts)
        return self._tensor if is_whole else self._tensor.narrow(self._dim, start, end - start)
