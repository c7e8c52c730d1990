"""The result of a `cat`, which is allocated before its parts, so that they are written into it.

The first part to be ready decides the buffer's sizes, from the widths that the parts had in the
example. A call whose parts turn out otherwise gets PyTorch's `cat`.
"""

import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ... import _ops
from ..graph import layouts
from ..graph.layouts import Layout, concatenated, dense, in_layout
from ..graph.modes import are_plain, is_plain_backward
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
        out = self.place_for(index, layout)
        part = compute(operands, out)
        is_placed = part is out or self.holds(part)
        return self.keep(index, part if is_placed else in_layout(part, layout), layout)

    def place_for(self, index: int, layout: Any) -> Tensor | None:
        """For a part that others may read too. Its layout is None if its site does not know it."""
        self._all_fit &= bool(layout) and (not self._is_shared or layouts.is_standard(layout))
        return self._place_for(index, layout)

    def holds(self, part: Tensor) -> bool:
        return bool(self._frame) and torch._C._is_alias_of(part, self._tensor)  # type: ignore[attr-defined]

    def keep(self, index: int, part: Tensor, layout: Layout | None) -> Tensor:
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
        return self._slice(start, end) if self._all_fit else None

    def _slice(self, start: int, end: int) -> Tensor:
        return self._tensor.narrow(self._dim, start, end - start)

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
        return self._tensor if is_whole else self._slice(start, end)


class TrainedCatBuffer(CatBuffer):
    """Each slice has its own count of writes, or autograd would take the write of one part for a
    change of the others, which it may have saved."""

    def __init__(self, *settings: Any) -> None:
        super().__init__(*settings)
        self._all_fit = are_plain()

    def keep(self, index: int, part: Tensor, layout: Layout | None) -> Tensor:
        self._all_fit = self._all_fit and are_plain(part) and self.holds(part)
        return part

    def _slice(self, start: int, end: int) -> Tensor:
        return super()._slice(start, end).data

    def join(self, run: range, missing: tuple[int, ...], *arguments: Any) -> Any:
        """The cat's own operands follow the missing parts. Last comes whether each of those needs
        its gradient dense."""
        *parts, are_dense = arguments
        operands = parts[len(missing) :]
        self._all_fit &= are_plain(*parts)
        for index, part in zip(missing, parts, strict=False):
            if (out := self._place_for(index, (part.shape, part.stride()))) is not None:
                copy_map([part.detach()], out)
        if not self._all_fit:
            return torch.cat(operands, self._dim)
        whole = self._slice(self._starts[run.start], self._starts[run.stop])
        return _Joined.apply([whole], self._dim, are_dense, *operands)


class _Joined(torch.autograd.Function):
    """A cat whose result is there already."""

    @staticmethod
    def forward(
        context: Any, result: list[Tensor], dim: int, are_dense: Any, *operands: Tensor
    ) -> Tensor:
        context.dim, context.are_dense = dim, are_dense
        context.widths = [x.shape[dim] for x in operands]
        context.set_materialize_grads(False)
        return result[0]

    @staticmethod
    def backward(context: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        (grad,), widths = grads, context.widths
        if grad is None:
            return (None,) * (3 + len(widths))
        slices = zip(grad.split(widths, context.dim), context.are_dense, strict=True)
        copy = _ops.eltwise if is_plain_backward(grad) else operator.itemgetter(0)
        return None, None, None, *(copy([x]) if is_dense else x for x, is_dense in slices)
