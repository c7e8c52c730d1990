"""A convolution whose bias, residual and ReLU cuDNN applies as it writes the result.

Some of cuDNN's engines turn NaN into 0 there, and nothing says which one it will choose. So each
new problem is tried once on NaN and infinity, and goes to this package's own kernel if that fails.
"""

import threading
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .layouts import Layout, dense, is_like_channels_last
from .sites import FusedSum, Site

_MOST_VERDICTS = 256
# cuDNN chooses its engine by the operands' alignment too, up to this many bytes.
_ALIGNMENT = 32


class Geometry(NamedTuple):
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    groups: int


class _Verdicts(threading.local):
    """Each thread has its own choice of cuDNN's engines."""

    def __init__(self) -> None:
        self.by_problem: dict[Hashable, bool] = {}


class ConvolutionEpilogue(Site):
    """It takes the operands of `rest`, with the convolution's input at `place` for its result.

    The weight holds the sum's scale, and `bias` is the sum of its terms' biases.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor, geometry: Geometry, rest: FusedSum, place: int
    ) -> None:
        super().__init__()
        self.__name__ = "cuDNN's epilogue"
        self.weight, self.bias, self.geometry = weight, bias, geometry
        self.rest, self.place, self.dtype = rest, place, rest.dtype
        self._verdicts = _Verdicts()

    def __call__(self, *given: Tensor) -> Any:
        operands, x = list(given), given[self.place]
        if x.dtype != self.dtype:
            x = operands[self.place] = x.to(self.dtype)  # as autocast does
        residual = given[1 - self.place] if len(given) > 1 else None
        if self._suits(operands):
            return self._convolve(x, self.bias, residual)
        operands[self.place] = F.conv2d(x, self.weight, None, *self.geometry)
        return self.rest(*operands)

    def _convolve(self, x: Tensor, bias: Tensor, residual: Tensor | None, alpha: int = 1) -> Tensor:
        if residual is None:
            return torch.cudnn_convolution_relu(x, self.weight, bias, *self.geometry)
        return torch.cudnn_convolution_add_relu(
            x, self.weight, residual, alpha, bias, *self.geometry
        )

    def _suits(self, operands: list[Tensor]) -> bool:
        cudnn: Any = torch.backends.cudnn
        # The fused calls ignore the wish for determinism, and counters of operations miss them.
        if (
            not cudnn.enabled
            or cudnn.deterministic
            or torch.are_deterministic_algorithms_enabled()
            or torch._C._len_torch_dispatch_stack()
            or any(x.data_ptr() % _ALIGNMENT for x in operands)
        ):
            return False
        layouts = tuple([(x.shape, x.stride()) for x in operands])
        problem = layouts, cudnn.benchmark, cudnn.conv.fp32_precision
        verdicts = self._verdicts.by_problem
        if problem not in verdicts:
            if self.weight.is_cuda and torch.cuda.is_current_stream_capturing():
                return False  # The trial waits for the GPU, which a capture does not allow.
            if len(verdicts) >= _MOST_VERDICTS:
                verdicts.clear()
            result = self._result_layout(layouts)
            verdicts[problem] = bool(result and self._passes_trial(operands[self.place], result))
        return verdicts[problem]

    def _result_layout(self, layouts: tuple[Layout, ...]) -> Layout | None:
        """None unless cuDNN's result would have the sizes and the strides of the model's."""
        given, (width, group_width, *kernel) = layouts[self.place], self.weight.shape
        (batch, channels, *sides), (stride, padding, dilation, groups) = given[0], self.geometry
        places = [
            (sides[d] + 2 * padding[d] - dilation[d] * (kernel[d] - 1) - 1) // stride[d] + 1
            for d in (0, 1)
        ]
        result = dense(torch.Size((batch, width, *places)), True)
        is_plain = (
            channels == group_width * groups
            and min(*given[0], *places) > 0
            and max(torch.Size(x[0]).numel() for x in (given, result)) < 2**31
            and any(map(is_like_channels_last, (given, (self.weight.shape, self.weight.stride()))))
            and (len(layouts) == 1 or layouts[1 - self.place] == result)
        )
        return result if is_plain and self.rest.layout((result,) * len(layouts)) == result else None

    def _passes_trial(self, like: Tensor, result: Layout) -> bool:
        x, bias = torch.zeros_like(like), torch.ones_like(self.bias)
        bias[0], bias[1], bias[2] = torch.nan, torch.inf, -torch.inf
        residual = x.new_empty_strided(*result)
        try:
            if len(self.rest.terms) > 1:
                found = [self._convolve(x, bias, residual.zero_())]
            else:
                # Without a residual, PyTorch passes uninitialised memory as one, times 0.
                poisoned = self._convolve(x, bias, residual.fill_(torch.nan), alpha=0)
                found = [poisoned, self._convolve(x, bias, None)]
        except RuntimeError:  # cuDNN has no engine for it.
            return False
        # NaN equals nothing, so 2 stands in for it on both sides, and 3 for infinity.
        expected = bias.relu().nan_to_num(2, 3).view(-1, 1, 1)
        return all(
            (y.shape, y.stride()) == result and bool(y.nan_to_num_(2, 3).eq_(expected).all())
            for y in found
        )
