"""The sites that stand for `torch.cat`. Other sites write straight into slices of its result."""

import math
from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ... import _ops
from ..._terms import Term
from . import layouts
from .guards import UncoveredCallError
from .layouts import Layout
from .resampling import Upsampled
from .sites import Site, in_layout


def _copy_into(out: Tensor, part: Tensor | Upsampled, bias: Tensor | None = None) -> None:
    if isinstance(part, Upsampled):
        part.copy_to(out)
    elif bias is not None:
        _ops.fused_sum([Term(part, None, bias)], out=out)
    elif part.is_cuda and part.dtype == out.dtype:
        _ops.eltwise([part], out=out)  # On CUDA, `copy_` moves single elements into a slice.
    else:
        out.copy_(part)


class Concatenation(Site):
    """One `cat`, along any dimension. The sites that make its parts run only now.

    Each part is its site, or None for a ready tensor, and the slice of the operands that it takes.
    """

    def __init__(
        self, parts: list[tuple[Site | None, slice]], dim: int, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.__name__ = "slices of cat"
        self.parts, self.dim, self.dtype = parts, dim, dtype

    def _part_layouts(self, operands: tuple[Layout, ...]) -> list[Layout]:
        return [
            site.layout(operands[own]) if site else operands[own][0] for site, own in self.parts
        ]

    def _work_out_layout(self, operands: tuple[Layout, ...]) -> Layout:
        return layouts.concatenated(self._part_layouts(operands), self.dim)

    def __call__(self, *operands: Tensor) -> Tensor:
        given = tuple([(x.shape, x.stride()) for x in operands])
        layout, device = self.layout_for(given), operands[0].device
        if layout is None or (torch.is_grad_enabled() and any(x.requires_grad for x in operands)):
            parts = [
                site.compute(operands[own], None) if site else operands[own][0]
                for site, own in self.parts
            ]
            return in_layout(torch.cat(parts, self.dim), layout)
        order = layouts.memory_format_of(layout)
        result = torch.empty(layout[0], dtype=self.dtype, device=device, memory_format=order)
        widths = [sizes[self.dim] for sizes, _ in self._part_layouts(given)]
        for (site, own), out in zip(
            self.parts, result.split_with_sizes(widths, self.dim), strict=True
        ):
            if site is None:
                _copy_into(out, operands[own][0])
            else:
                site.compute(operands[own], out)
        return result


@lru_cache(maxsize=1024)
def format_in_buffer(part: Layout) -> torch.memory_format | None:
    """None where sizes of 0 or 1 leave open which memory format a slice would seem to have."""
    sizes = part[0]
    if sizes[0] < 1 or sizes[1] < 2 or math.prod(sizes[2:]) < 2:
        return None
    return layouts.memory_format_of(layouts.dense_like(part))


class CatBuffer:
    """The result of a `cat` along the channels, while one call of the graph fills it.

    The first part to be ready decides its other sizes and its memory format.
    """

    _tensor: Tensor

    def __init__(self, widths: tuple[int, ...], dtype: torch.dtype) -> None:
        self._widths, self._dtype = widths, dtype
        self._starts = [0, *accumulate(widths)]
        self._frame: tuple[Any, ...] | None = None

    def place_for(self, index: int, part: Layout, device: torch.device) -> Tensor:
        (batch, width, *sides), order = part[0], format_in_buffer(part)
        if self._frame is None and order is not None:
            self._frame, sizes = (batch, sides, order), (batch, self._starts[-1], *sides)
            self._tensor = torch.empty(sizes, dtype=self._dtype, device=device, memory_format=order)
        if self._frame != (batch, sides, order) or width != self._widths[index]:
            raise UncoveredCallError("the parts of a cat have other sizes or layouts")
        return self._tensor.narrow(1, self._starts[index], width)

    def parts(self, first: int, end: int) -> Tensor:
        if end - first == len(self._widths):
            return self._tensor
        return self._tensor.narrow(1, self._starts[first], self._starts[end] - self._starts[first])


class IntoBuffer(Site):
    """Runs a site where it stood, with its part of a `CatBuffer` as the result."""

    def __init__(self, site: Site, index: int) -> None:
        super().__init__()
        self.__name__ = f"{site.__name__} into a cat"
        self.site, self.index, self.dtype = site, index, site.dtype

    def _work_out_layout(self, operands: tuple[Layout, ...]) -> Layout:
        layout = self.site.layout(operands)
        if not layouts.is_standard(layout):
            raise UncoveredCallError("a part of a cat lies in an order of its own")
        return layout

    def __call__(self, *arguments: Any) -> Tensor:
        *operands, buffer = arguments
        layout = self.layout(tuple([(x.shape, x.stride()) for x in operands]))
        return self.site.compute(operands, buffer.place_for(self.index, layout, operands[0].device))


class FromBuffer(Site):
    """A `cat` as a run of a `CatBuffer`'s parts. Its operands are those that are not there yet.

    `missing` has their places, each with the bias that its convolution has left to the copy.
    """

    def __init__(self, run: range, missing: dict[int, Tensor | None], dtype: torch.dtype) -> None:
        super().__init__()
        self.__name__ = "a shared cat buffer"
        self.run, self.missing, self.dtype = run, missing, dtype

    def __call__(self, *arguments: Any) -> Tensor:
        buffer: CatBuffer = arguments[-1]
        for (index, bias), part in zip(self.missing.items(), arguments[:-1], strict=True):
            out = buffer.place_for(index, (part.shape, part.stride()), part.device)
            _copy_into(out, part, bias)
        return buffer.parts(self.run.start, self.run.stop)
