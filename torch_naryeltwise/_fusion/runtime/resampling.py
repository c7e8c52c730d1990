"""Nearest upsampling and pooling as strided views, which this package's ops read in their one pass.

Cut a map into blocks of 2x2 pixels. A phase is one of the four places in a block, and its pixels
make a map of half the size. Upsampling gives each phase the same map, and pooling folds the phases
into one. Only channels_last gains by this: in NCHW, a phase's elements lie apart.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _ops
from .layouts import dense, is_like_channels_last

# PyTorch finds each source pixel by a rounded product, which is exact for a power of two.
_FACTORS = (1, 2, 4, 8, 16, 32)
# Shorter rows of channels make no whole vectors.
_FEWEST_CHANNELS = 16
# All phases together have five dimensions, and CUDA's vector kernels take three. So a large map
# gets a launch for each phase. A small one is bound by its launches, and takes the scalar kernel.
FEWEST_PHASED_ELEMENTS, _MOST_PHASES = 2**22, 4


class Upsampled:
    """A nearest upsampling that is left to its reader. It has the layout of its result."""

    def __init__(self, source: Tensor, factors: tuple[int, int]) -> None:
        self.source, self.factors, self.device = source, factors, source.device
        batch, channels, height, width = source.shape
        self.shape = torch.Size((batch, channels, height * factors[0], width * factors[1]))
        self.is_phased = self.shape.numel() >= FEWEST_PHASED_ELEMENTS

    def stride(self) -> tuple[int, ...]:
        return dense(self.shape, True)[1]

    def read_by(
        self, compute: Callable[[list[Tensor], Tensor], Any], operands: Sequence[Any], out: Tensor
    ) -> Tensor:
        """Calls `compute(operands, out)` on views, in which the source stands for this object."""
        source = self.source.expand(*self.factors, *self.source.shape)
        *views, target = (source if x is self else self._phases_of(x) for x in (*operands, out))
        if not self.is_phased:
            compute(views, target)
            return out
        for row in range(self.factors[0]):
            for column in range(self.factors[1]):
                compute([x[row, column] if x.dim() else x for x in views], target[row, column])
        return out

    def _phases_of(self, x: Tensor) -> Tensor:
        if not x.dim():  # With dimensions, it would have a say in the result's type.
            return x
        batch, channel, row, column = x.expand(self.shape).stride()
        strides = row, column, batch, channel, row * self.factors[0], column * self.factors[1]
        return x.as_strided((*self.factors, *self.source.shape), strides)


def upsample_in_reader(x: Tensor, size: Any, scale_factor: Any) -> Upsampled | Tensor:
    """`F.interpolate` in the mode "nearest". It is carried out unless the reader can do that."""
    if has_rows_of_channels(x) and (factors := _whole_factors(x, size, scale_factor)):
        result = Upsampled(x, factors)
        if not result.is_phased or factors[0] * factors[1] <= _MOST_PHASES:
            return result
    upsampled: Tensor = F.interpolate(x, size, scale_factor)
    return upsampled


def _whole_factors(x: Tensor, size: Any, scale_factor: Any) -> tuple[int, int] | None:
    given = scale_factor if size is None else size
    pair = given if isinstance(given, (tuple, list)) else (given, given)
    if size is not None:
        pair = [new / old for new, old in zip(pair, x.shape[2:], strict=True)]
    rows, columns = pair
    return (int(rows), int(columns)) if rows in _FACTORS and columns in _FACTORS else None


def has_rows_of_channels(x: Tensor) -> bool:
    strides = x.stride()
    is_wide = x.shape[1] >= _FEWEST_CHANNELS and strides[1] == 1
    return is_wide and is_like_channels_last((x.shape, strides))


def pool_blocks(x: Tensor, fold: str, out: Tensor | None) -> Tensor:
    """The "max" or the "mean" of each 2x2 block."""
    if has_rows_of_channels(x) and x.shape[2] % 2 == x.shape[3] % 2 == 0:
        phases = [x[:, :, row::2, column::2] for row in (0, 1) for column in (0, 1)]
        return _ops.eltwise(phases, fold, out=out)
    pooled = F.max_pool2d(x, 2) if fold == "max" else F.avg_pool2d(x, 2)
    return pooled if out is None else out.copy_(pooled)
