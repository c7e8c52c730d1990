"""The sizes and strides that the calls behind a site would give, worked out without running them.

A site is laxer than those calls: it broadcasts where batch norm or `+=` would refuse. So it follows
their rules here, and stops the graph where the model would fail or do something else.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..._extension import native
from .guards import UncoveredCallError, require
from .modes import are_plain

Layout = tuple[tuple[int, ...], tuple[int, ...]]
Rule = Callable[..., Layout]  # from the layouts of a call's inputs to that of its result

dense, is_like_channels_last = native.dense_layout, native.is_like_channels_last


class Step(NamedTuple):
    rule: Rule
    inputs: tuple[int | Layout, ...]  # a weight's layout, or an index into operands and steps
    in_place: bool
    widths: tuple[int, ...]  # the channels that each input must have, if that matters


class Geometry(NamedTuple):
    """The last arguments of a 2-D convolution."""

    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    groups: int

    def result_sizes(self, x: Sequence[int], weight: Sequence[int]) -> tuple[int, ...] | None:
        """None if the input does not fit the weight, or is empty."""
        (batch, channels, *sides), (filters, group_width, *window) = x, weight
        reach = [self.dilation[d] * (window[d] - 1) + 1 for d in (0, 1)]
        places = [(sides[d] + 2 * self.padding[d] - reach[d]) // self.stride[d] + 1 for d in (0, 1)]
        fits = channels == group_width * self.groups and min(*x, *places) > 0
        return (batch, filters, *places) if fits else None


def follow(steps: Sequence[Step], operands: Sequence[Layout]) -> Layout:
    values = list(operands)
    for rule, references, in_place, widths in steps:
        inputs = [values[x] if isinstance(x, int) else x for x in references]
        fits = not widths or widths == tuple(sizes[1] for sizes, _ in inputs)
        require(fits, f"it was traced with {widths} channels")
        result = rule(*inputs)
        if in_place and result[0] != inputs[0][0]:  # No other graph could answer either.
            raise RuntimeError(f"an in-place call on {inputs[0][0]} would give {result[0]}")
        values.append(inputs[0] if in_place else result)
    return values[-1]


def concatenated(parts: Sequence[Layout], dim: int) -> Layout:
    shapes = [list(sizes) for sizes, _ in parts]
    width = sum(shape.pop(dim) for shape in shapes)
    require(shapes[1:] == shapes[:-1], "the parts of a cat do not fit")
    sizes = list(parts[0][0])
    sizes[dim] = width
    return dense(tuple(sizes), all(map(is_like_channels_last, parts)))


def in_layout(result: Tensor, layout: Layout | None) -> Tensor:
    if layout is None or result.stride() == layout[1]:
        return result
    if same_order(layout, result.stride()):
        return result.as_strided(*layout)
    # The model's calls would follow another order than the op does.
    out = result.new_empty_strided(*layout)
    if result.requires_grad or not (result.is_cuda and are_plain(result)):
        return out.copy_(result)
    torch.ops.torch_naryeltwise._copy_turned.default(result, out)
    return out


def same_order(layout: Layout, strides: Sequence[int]) -> bool:
    """The stride of a dimension with one element says nothing about where the elements lie."""
    return all(size < 2 or a == b for size, a, b in zip(*layout, strides, strict=True))


def is_contiguous(layout: Layout) -> bool:
    return same_order(layout, dense(layout[0], False)[1])


def contiguous(layout: Layout) -> Layout:
    return dense(layout[0], False)


def dense_like(layout: Layout) -> Layout:
    """In the memory format that PyTorch takes the layout to have."""
    return dense(layout[0], is_like_channels_last(layout))


@lru_cache(1024)
def is_standard(layout: Layout) -> bool:
    """Whether it is dense, and either contiguous or channels_last."""
    return same_order(layout, dense_like(layout)[1])


def has_rows_of_channels(layout: Layout) -> bool:
    """Whether it is channels_last, with enough channels to make a few vectors."""
    return layout[0][1] >= 16 and layout[1][1] == 1 and is_like_channels_last(layout)


def has_bias_in_kernel(weight: Sequence[int], result: Layout) -> bool:
    """PyTorch's own CUDA kernel for a depthwise convolution in NCHW adds the bias itself."""
    return weight[1] == 1 and not is_like_channels_last(result)


def broadcast(first: Layout, second: Layout | None = None) -> Layout:
    result = native.broadcast_layout(first, second or first)
    if result is None:
        raise UncoveredCallError("two operands do not broadcast")
    return result


def _standard(layout: Layout) -> Layout:
    """Batch norm and `cat` know only two layouts, while a site keeps whichever it is given."""
    kept = broadcast(layout)
    require(same_order(kept, dense_like(layout)[1]), "the model's calls would change the layout")
    return kept


def shortcut(wide: Layout, narrow: Layout) -> Layout:
    """Where the two lie in different orders, each spelling of the residual follows another."""
    result, sizes = _standard(wide), wide[0]
    is_alike = is_contiguous(result) == is_contiguous(_standard(narrow))
    is_alike &= narrow[0] == (sizes[0], narrow[0][1], *sizes[2:])
    require(is_alike, "the parts of a residual differ in size or memory layout")
    # A map of one pixel lies in both orders, and its strides say which one later calls follow.
    require(len(sizes) < 4 or set(sizes[2:]) != {1}, "a residual's maps have a single pixel")
    return result


def _instance_norm(layout: Layout) -> Layout:
    require(math.prod(layout[0][2:]) != 1, "an instance norm's maps have a single pixel")
    return contiguous(layout)


def _rms_norm(layout: Layout) -> Layout:
    require(not is_like_channels_last(layout), "PyTorch's RMS norm may keep channels_last")
    return contiguous(layout)


def _keeps_contiguous(layout: Layout) -> Layout:
    require(is_contiguous(broadcast(layout)), "the model's calls would keep another layout")
    return contiguous(layout)


def is_kept_by_arithmetic(layout: Layout) -> bool:
    """Beside a dimension of one element, a weight's strides can decide the order of a product."""
    return is_contiguous(layout) or (is_standard(layout) and min(layout[0][1:], default=2) > 1)


def _spelled_norm(layout: Layout) -> Layout:
    kept = broadcast(layout)
    require(is_kept_by_arithmetic(kept), "the model's calls could give another layout")
    return kept


def _stack(first: Layout, second: Layout) -> Layout:
    require(first[0] == second[0], "the parts of a stack differ in size")
    return broadcast(first, second)


# Any other kind of call is elementwise.
RULES: dict[str, Rule] = {
    "batch_norm": _standard,
    "instance_norm": _instance_norm,
    "layer_norm": contiguous,
    "rms_norm": _rms_norm,
    "rms_norm_of_rows": _keeps_contiguous,
    "layer_norm_along": _spelled_norm,
    "unit_length": _spelled_norm,
    "shortcut": shortcut,
    "stack": _stack,
    "contiguous_stack": lambda *parts: contiguous(_stack(*parts)),
}
