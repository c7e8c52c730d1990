"""Max and average pooling of channels_last maps, with their backward passes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..graph.guards import require
from ..graph.layouts import Layout, dense, is_like_channels_last
from ..graph.modes import are_plain, is_plain_backward

_pool = torch.ops.torch_naryeltwise._pool_windows.default
_spread = torch.ops.torch_naryeltwise._spread_over_windows.default


class Window(NamedTuple):
    """The arguments of the op `_pool_windows`."""

    is_max: bool
    size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    ceil_mode: bool
    counts_padding: bool = False

    def places_along(self, axis: int, pixels: int) -> int:
        size, stride, padding = self.size[axis], self.stride[axis], self.padding[axis]
        last = (pixels + 2 * padding - size + self.ceil_mode * (stride - 1)) // stride
        # No window starts in the padding at the end.
        return last if last * stride >= pixels + padding else last + 1

    @lru_cache(1024)  # noqa: B019
    def layout(self, x: Layout) -> Layout:
        batch, channels, *sides = x[0]
        places = [self.places_along(axis, side) for axis, side in enumerate(sides)]
        require(min(channels, *sides, *places) > 0, "a pooling's input or result is empty")
        return dense((batch, channels, *places), is_like_channels_last(x))

    def compute(self, operands: Sequence[Tensor], out: Tensor | None) -> Tensor:
        (x,) = operands
        out = self._new_result(x) if out is None else out
        _pool(x, *self, out)
        return out

    def compute_and_record(self, operands: Sequence[Tensor], out: Tensor | None) -> Any:
        (x,) = operands
        if are_plain(x):
            return _Pooling.apply(x, self, [self._new_result(x) if out is None else out])
        if self.is_max:
            return F.max_pool2d(x, *self[1:4], ceil_mode=self.ceil_mode)
        # PyTorch 2.11's gradient of a padded average is wrong in channels_last.
        return F.avg_pool2d(x.contiguous(), *self[1:])

    def _new_result(self, x: Tensor) -> Tensor:
        return x.new_empty_strided(*self.layout((x.shape, x.stride())))

    def pixels_of(self, winners: Tensor, width: int) -> Tensor:
        """From places in their windows to PyTorch's indices into the whole map."""
        top, left = (
            torch.arange(winners.shape[2 + d], device=winners.device) * self.stride[d]
            - self.padding[d]
            for d in (0, 1)
        )
        places = winners.long()
        return (top[:, None] + places // self.size[1]) * width + left + places % self.size[1]


class _Pooling(torch.autograd.Function):
    """It saves a byte for each maximum, and nothing else."""

    @staticmethod
    def forward(context: Any, x: Tensor, window: Window, destination: list[Tensor]) -> Tensor:
        (out,), winners = destination, None
        if window.is_max:
            winners = out.new_empty_strided(*dense(out.shape, True), dtype=torch.uint8)
        if not _pool(x, *window, out, winners) and window.is_max:
            maxima, winners = F.max_pool2d(x.contiguous(), *window[1:4], 1, window.ceil_mode, True)
            out.copy_(maxima)
        context.save_for_backward(winners)
        context.window, context.shape = window, x.shape
        context.set_materialize_grads(False)
        return out.data  # Autograd would refuse later writes into a view.

    @staticmethod
    def backward(context: Any, *grads: Any) -> tuple[Tensor | None, None, None]:
        (grad,), (winners,), window = grads, context.saved_tensors, context.window
        if grad is None:
            return None, None, None
        has_places = winners is not None and winners.dtype == torch.uint8
        if is_plain_backward(grad, winners) and has_places == window.is_max:
            dx = grad.new_empty_strided(*dense(context.shape, True))
            rows = (
                grad if grad.stride(1) == 1 else grad.contiguous(memory_format=torch.channels_last)
            )
            if _spread(rows, *window, dx, winners):
                return dx, None, None
        # These read only its sizes, and then work in NCHW, where both are right.
        x = torch.zeros((), dtype=grad.dtype, device=grad.device).expand(context.shape)
        aten, grad = torch.ops.aten, grad.contiguous()
        if not window.is_max:
            return aten.avg_pool2d_backward(grad, x, *window[1:], None), None, None
        pixels = window.pixels_of(winners, x.shape[3]) if has_places else winners
        options = *window[1:4], (1, 1), window.ceil_mode, pixels.contiguous()
        return aten.max_pool2d_with_indices_backward(grad, x, *options), None, None
