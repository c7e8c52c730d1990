"""Nearest upsampling as a strided view, which this package's ops read in their one pass.

Cut the larger map into blocks, one for each pixel of the smaller. A phase is one of the places in a
block, and upsampling gives each phase the same map. Only channels_last gains by this: in NCHW, a
phase's elements lie apart.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _ops
from ..graph.layouts import dense, has_rows_of_channels

# PyTorch finds each source pixel by a rounded product, which is exact for a power of two.
_FACTORS = (1, 2, 4, 8, 16, 32)


class Upsampled:
    """A nearest upsampling that is left to its reader. It has the layout of its result."""

    def __init__(self, source: Tensor, factors: tuple[int, int]) -> None:
        self.source, self.factors = source, factors
        batch, channels, height, width = source.shape
        self.shape = torch.Size((batch, channels, height * factors[0], width * factors[1]))

    def stride(self) -> tuple[int, ...]:
        return dense(self.shape, True)[1]

    def phases_of(self, x: Tensor) -> Tensor:
        if not x.dim():  # With dimensions, it would have a say in the result's type.
            return x
        batch, channel, row, column = x.expand(self.shape).stride()
        strides = row, column, batch, channel, row * self.factors[0], column * self.factors[1]
        return x.as_strided((*self.factors, *self.source.shape), strides)


def upsample_in_reader(x: Tensor, size: Any, scale_factor: Any) -> Upsampled | Tensor:
    """`F.interpolate` in the mode "nearest". It is carried out unless the reader can do that."""
    is_fast = has_rows_of_channels((x.shape, x.stride()))
    if is_fast and (factors := _whole_factors(x, size, scale_factor)):
        return Upsampled(x, factors)
    upsampled: Tensor = F.interpolate(x, size, scale_factor)
    return upsampled


def reading_upsampled(
    compute: Callable[..., Any], place: int, maps: int, dtype: torch.dtype, operands: Any, out: Any
) -> Any:
    """`compute(operands, out)`, where the operand at `place` may be an `Upsampled`."""
    x = operands[place]
    if not isinstance(x, Upsampled):
        return compute(operands, out)
    out = x.source.new_empty_strided(x.shape, x.stride(), dtype=dtype) if out is None else out
    source = x.source.expand(*x.factors, *x.source.shape)
    views = (source if y is x else x.phases_of(y) for y in operands[:maps])
    compute([*views, *operands[maps:]], x.phases_of(out))
    return out


def copy_map(operands: Sequence[Any], out: Tensor | None) -> Any:
    """Without `out`, a tensor stays where it is."""
    (x,) = operands
    if isinstance(x, Upsampled):
        return reading_upsampled(_copy_vectors, 0, 1, x.source.dtype, operands, out)
    if out is None:
        return x
    # On CUDA, `copy_` moves single elements into a slice.
    return _copy_vectors(operands, out) if x.is_cuda and x.dtype == out.dtype else out.copy_(x)


def _copy_vectors(operands: Sequence[Tensor], out: Tensor) -> Tensor:
    return _ops.eltwise(operands, out=out)


def _whole_factors(x: Tensor, size: Any, scale_factor: Any) -> tuple[int, int] | None:
    given = scale_factor if size is None else size
    pair = given if isinstance(given, (tuple, list)) else (given, given)
    if size is not None:
        pair = [new / old for new, old in zip(pair, x.shape[2:], strict=True)]
    rows, columns = pair
    return (int(rows), int(columns)) if rows in _FACTORS and columns in _FACTORS else None
