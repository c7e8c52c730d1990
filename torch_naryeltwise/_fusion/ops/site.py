"""The callable that stands in a graph for a fusion. All that it needs of an op is `compute`."""

from collections.abc import Sequence
from typing import Any

import torch

from ..graph.guards import UncoveredCallError
from ..graph.layouts import Layout, follow, in_layout
from ..graph.notes import dtype_of
from .fusion import BufferPart, Call, Compute, Fusion, Lowering, Memory

_MOST_LAYOUTS = 64


class Site:
    """Its result has the type, the sizes and the strides that the replaced calls would give."""

    def __init__(self, fusion: Fusion, compute: Any, may_stop: bool) -> None:
        producer, maps, natural = fusion.producer, fusion.maps(), fusion.natural_type()
        self.__name__, self._keeps_own_layout = producer.name, producer.keeps_own_layout
        self._compute = compute
        self._may_stop = may_stop  # Otherwise a call that it does not cover gets the op's layout.
        self._steps, self._map_count = fusion.steps(), len(maps)
        self._layouts: dict[tuple[Layout, ...], Layout] = {}
        self._overwrites = fusion.destination is Memory.FIRST_MAP
        self._place = (
            fusion.destination.place if isinstance(fusion.destination, BufferPart) else None
        )
        self._converts_to = None if natural in (None, fusion.dtype) else fusion.dtype
        self._widened: dict[int, torch.dtype] = {}  # a map, so that the op has enough digits
        if natural and torch.promote_types(natural, fusion.dtype) != natural:
            x = fusion.typed_by()[0]
            self._widened[maps.index(x)] = torch.promote_types(dtype_of(x), fusion.dtype)

    def layout(self, maps: tuple[Layout, ...]) -> Layout | None:
        if len(self._layouts) >= _MOST_LAYOUTS:
            self._layouts.clear()
        try:
            return self._layouts.setdefault(maps, follow(self._steps, maps))
        except UncoveredCallError:
            if self._may_stop:
                raise
            return None

    def layout_for(self, maps: Sequence[Any]) -> Layout | None:
        given = tuple([(x.shape, x.stride()) for x in maps])
        return self._layouts.get(given) or self.layout(given)

    def __call__(self, *operands: Any) -> Any:
        given = tuple([(x.shape, x.stride()) for x in operands[: self._map_count]])
        layout = self._layouts.get(given) or self.layout(given)
        # A dispatch mode, such as a selective checkpoint's, may have kept the first map.
        if self._overwrites and given[0] == layout and not torch._C._len_torch_dispatch_stack():
            return self._compute(operands, operands[0])
        if self._place is not None:
            return operands[-1].fill(self._place, layout, self._compute, operands[:-1])
        if self._converts_to is None:
            result = self._compute(operands, None)
        else:
            wide = [x.to(t) if (t := self._widened.get(i)) else x for i, x in enumerate(operands)]
            result = self._compute(wide, None).to(self._converts_to)
        return result if self._keeps_own_layout else in_layout(result, layout)


def call_of_site(fusion: Fusion, lowering: Lowering, compute: Compute | None = None) -> Call:
    """An engine gives a `compute` of its own making."""
    name, arguments = fusion.producer.name, (*fusion.maps(), *fusion.producer.arguments)
    if isinstance(fusion.destination, BufferPart):
        name += f" into {fusion.destination.name}"
        arguments += (fusion.destination.buffer,)
    site = Site(fusion, compute or fusion.producer.compute, lowering.target.may_stop)
    return Call(name, site, arguments, fusion.nodes)
