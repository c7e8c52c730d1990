"""The sizes and strides that the calls behind a site would give, worked out without running them.

A site is laxer than those calls: it broadcasts where batch norm or `+=` would refuse. So it follows
their rules here, and stops the graph where the model would fail or do something else.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..._extension import native
from .guards import UncoveredCallError

Layout = tuple[tuple[int, ...], tuple[int, ...]]


class Step(NamedTuple):
    kind: str  # a key of `_RULES`; any other is elementwise
    inputs: tuple[int | Layout, ...]  # a constant's layout, or an index into operands and steps
    in_place: bool
    widths: tuple[int, ...]  # the channels that each input must have, if that matters


def follow(steps: Sequence[Step], operands: Sequence[Layout]) -> Layout:
    values = list(operands)
    for kind, references, in_place, widths in steps:
        inputs = [values[x] if isinstance(x, int) else x for x in references]
        if widths and widths != tuple(sizes[1] for sizes, _ in inputs):
            raise UncoveredCallError(f"it was traced with {widths} channels")
        result = _RULES.get(kind, _broadcast)(*inputs)
        if in_place and result[0] != inputs[0][0]:
            raise UncoveredCallError("an operand is too large for an in-place call")
        values.append(inputs[0] if in_place else result)
    return values[-1]


def concatenated(parts: Sequence[Layout], dim: int) -> Layout:
    shapes = [list(sizes) for sizes, _ in parts]
    width = sum(shape.pop(dim) for shape in shapes)
    if shapes[1:] != shapes[:-1]:
        raise UncoveredCallError("the parts of a cat do not fit")
    sizes = list(parts[0][0])
    sizes[dim] = width
    return dense(tuple(sizes), all(map(is_like_channels_last, parts)))


def memory_format_of(dense: Layout) -> torch.memory_format:
    sizes, strides = dense
    if len(sizes) in (4, 5) and strides[1] < strides[-1]:
        return torch.channels_last if len(sizes) == 4 else torch.channels_last_3d
    return torch.contiguous_format


def same_order(layout: Layout, strides: Sequence[int]) -> bool:
    """The stride of a dimension with one element says nothing about where the elements lie."""
    return all(size < 2 or a == b for size, a, b in zip(*layout, strides, strict=True))


def is_contiguous(layout: Layout) -> bool:
    return same_order(layout, dense(layout[0], False)[1])


def dense_like(layout: Layout) -> Layout:
    """In the memory format that PyTorch takes the layout to have."""
    return dense(layout[0], is_like_channels_last(layout))


def is_standard(layout: Layout) -> bool:
    """Whether it is dense, and either contiguous or channels_last."""
    return same_order(layout, dense_like(layout)[1])


def has_rows_of_channels(layout: Layout) -> bool:
    """Whether it is channels_last, with enough channels to make a few vectors."""
    return layout[0][1] >= 16 and layout[1][1] == 1 and is_like_channels_last(layout)


def _broadcast(first: Layout, second: Layout | None = None) -> Layout:
    result = native.broadcast_layout(first, second or first)
    if result is None:
        raise UncoveredCallError("two operands do not broadcast")
    return result


def _standard(layout: Layout) -> Layout:
    """Batch norm and `cat` know only two layouts, while a site keeps whichever it is given."""
    kept = _broadcast(layout)
    if not same_order(kept, dense_like(layout)[1]):
        raise UncoveredCallError("the model's calls would change the memory layout")
    return kept


def shortcut(wide: Layout, narrow: Layout) -> Layout:
    """Where the two lie in different orders, each spelling of the residual follows another."""
    results = _standard(wide), _standard(narrow)
    are_contiguous = [is_contiguous(x) for x in results]
    if narrow[0] != (wide[0][0], narrow[0][1], *wide[0][2:]) or len(set(are_contiguous)) > 1:
        raise UncoveredCallError("the parts of a residual differ in size or memory layout")
    # A map of one pixel lies in both orders, and its strides say which one later calls follow.
    if len(wide[0]) > 3 and set(wide[0][2:]) == {1}:
        raise UncoveredCallError("a residual's maps have a single pixel")
    return results[0]


def _instance_norm(layout: Layout) -> Layout:
    if math.prod(layout[0][2:]) == 1:
        raise UncoveredCallError("an instance norm's maps have a single pixel")
    return dense(layout[0], False)


def _rms_norm(layout: Layout) -> Layout:
    if is_like_channels_last(layout):
        raise UncoveredCallError("PyTorch's RMS norm may keep channels_last")
    return dense(layout[0], False)


def _keeps_contiguous(layout: Layout) -> Layout:
    if not is_contiguous(_broadcast(layout)):
        raise UncoveredCallError("the model's calls would keep another memory layout")
    return dense(layout[0], False)


def _stack(first: Layout, second: Layout) -> Layout:
    if first[0] != second[0]:
        raise UncoveredCallError("the parts of a stack differ in size")
    return _broadcast(first, second)


_RULES: dict[str, Any] = {
    "batch_norm": _standard,
    "instance_norm": _instance_norm,
    "layer_norm": lambda layout: dense(layout[0], False),
    "rms_norm": _rms_norm,
    "keeps_contiguous": _keeps_contiguous,
    "keeps_format": dense_like,
    "gives_contiguous": lambda layout: dense(layout[0], False),
    "shortcut": shortcut,
    "stack": _stack,
    "contiguous_stack": lambda *parts: dense(_stack(*parts)[0], False),
}


def _inside_out(rank: int, is_channels_last: bool) -> list[int]:
    return [1, *range(rank - 1, 1, -1), 0] if is_channels_last else [*range(rank - 1, -1, -1)]


def dense(sizes: tuple[int, ...], is_channels_last: bool) -> Layout:
    strides, stride = [0] * len(sizes), 1
    for dim in _inside_out(len(sizes), is_channels_last):
        strides[dim] = stride
        stride *= max(sizes[dim], 1)
    return sizes, tuple(strides)


def is_like_channels_last(layout: Layout) -> bool:
    """As PyTorch judges it, which takes a tensor that could be either for contiguous."""
    sizes, strides = layout
    if len(sizes) not in (4, 5) or 0 in sizes or strides[1] == 0:
        return False
    span = 0
    for dim in _inside_out(len(sizes), True):
        if strides[dim] < span or (dim == 0 and span == strides[1]):
            return False
        span = strides[dim] * sizes[dim]
    return True
