"""The site of a batch or group norm in training, which spares its neighbours their passes.

It takes in the small addends before it, and writes its result in pieces and into the buffers of
cats. It gives a list: the pieces, a second name for each, and a second name for its input. Autograd
brings the gradient of each name to the norm's own kernels, where it would otherwise add them first.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _norms
from ..._extension import native
from ..graph.layouts import Layout, dense, in_layout, is_like_channels_last
from .fusion import Fusion
from .site import Site


class Piece(NamedTuple):
    channels: int | None  # None for all
    place: int | None  # in a cat's buffer, which is then one of the last operands


class WiredNorm(Site):
    def __init__(
        self,
        fusion: Fusion,
        options: dict[str, Any],
        arguments_of: Callable[[Sequence[Any]], Sequence[Any]],
        pieces: Sequence[Piece],
    ) -> None:
        """`arguments_of(operands)` gives those of the public norm that follow `x`."""
        super().__init__(fusion, None, may_stop=False)
        self.pieces, self._options, self._arguments_of = pieces, options, arguments_of
        self._kernel, self._public = (getattr(x, self.__name__) for x in (native, _norms))
        self._addends = slice(1, len(fusion.producer.maps))
        self._has_residual = self._map_count > self._addends.stop
        self._buffer_count = sum(piece.place is not None for piece in pieces)

    def __call__(self, *operands: Any) -> list[Tensor]:
        layout = self.layout_for(operands[: self._map_count])
        if self._buffer_count or len(self.pieces) > 1:
            return self._run_in_pieces(operands, layout)
        names = self._run(operands, [operands[0].shape[1]], [None])
        self._lay_out(names, 0, layout)
        return names

    def _run_in_pieces(self, operands: Sequence[Any], whole: Layout | None) -> list[Tensor]:
        x, end = operands[0], len(operands) - self._buffer_count
        widths, layouts = [piece.channels or x.shape[1] for piece in self.pieces], [whole]
        if len(widths) > 1:
            is_channels_last = is_like_channels_last((x.shape, x.stride()))
            layouts = [dense((len(x), width, *x.shape[2:]), is_channels_last) for width in widths]
        given = iter(operands[end:])
        buffers = [None if piece.place is None else next(given) for piece in self.pieces]
        places = [
            buffer and buffer.place_for(piece.place, layout)
            for buffer, piece, layout in zip(buffers, self.pieces, layouts, strict=True)
        ]
        names = self._run(operands[:end], widths, places)
        for i, (buffer, layout) in enumerate(zip(buffers, layouts, strict=True)):
            if not (buffer and buffer.holds(names[i])):
                self._lay_out(names, i, layout)
            if buffer:
                buffer.keep(self.pieces[i].place, names[i], layout)
        return names

    def _lay_out(self, names: list[Tensor], piece: int, layout: Layout | None) -> None:
        laid_out = names[piece] if self._keeps_own_layout else in_layout(names[piece], layout)
        if laid_out is not names[piece]:
            names[piece] = names[len(self.pieces) + piece] = laid_out

    def _run(self, operands: Sequence[Any], widths: list[int], places: list[Any]) -> list[Tensor]:
        x, addends, cells = operands[0], operands[self._addends], None
        if addends:
            addend = reduce(torch.add, addends)
            cells = addend[(None,) * (x.dim() - addend.dim())]
        residual = operands[self._addends.stop] if self._has_residual else None
        arguments, options, wiring = (
            self._arguments_of(operands),
            self._options,
            (cells, widths, places),
        )
        epilogue = options["activation"], residual, options["sum_activation"], options["out_dtype"]
        names: list[Tensor] | None = self._kernel(x, *arguments, *epilogue, wiring)
        if names is None:
            total = x if cells is None else (x + cells).to(x.dtype)
            whole = self._public(total, *arguments, residual=residual, **options)
            names = [*(whole.split(widths, 1) if len(widths) > 1 else [whole])] * 2 + [x]
        return names
