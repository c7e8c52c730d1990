"""The call of cuDNN's fused convolution, with the checks that decide whether it may be trusted.

Some of cuDNN's engines turn NaN into 0, and nothing says which one it will choose. So each new
problem is tried once on NaN and infinity, and goes to this package's own kernel if that fails.
"""

import math
import threading
from collections.abc import Hashable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..graph.guards import raise_if_interruption
from ..graph.layouts import Layout, dense, is_like_channels_last

_flags: Any = torch._C  # The properties of `torch.backends` take several times as long.
_MOST_VERDICTS = 256
# cuDNN chooses its engine by the operands' alignment too, up to this many bytes.
_ALIGNMENT = 32

# Where an engine's workspace does not fit the memory, PyTorch takes another from then on.
_shortages_of_memory = 0


def _count_shortage(*_: int) -> None:
    global _shortages_of_memory
    _shortages_of_memory += 1


@cache
def notices_new_engines(device_type: str) -> bool:
    """Only PyTorch's own allocator tells when it runs out."""
    is_watched = device_type == "cuda" and torch.cuda.get_allocator_backend() == "native"
    if is_watched:
        torch._C._cuda_attach_out_of_memory_observer(_count_shortage)  # type: ignore[attr-defined]
    return is_watched or device_type != "cuda"


class _Verdicts(threading.local):
    """Each thread has its own choice of cuDNN's engines."""

    def __init__(self) -> None:
        self.by_problem: dict[Hashable, bool] = {}


class CudnnSite:
    """It takes the input, the weight, any residual, and the bias. `rest` is the site that finishes
    a plain convolution instead."""

    __name__ = "cudnn_epilogue"

    def __init__(self, geometry: Any, rest: Any, dtype: torch.dtype) -> None:
        self._geometry, self._dtype, self._rest = geometry, dtype, rest
        self._verdicts = _Verdicts()

    def __call__(self, x: Tensor, weight: Tensor, *addends: Tensor) -> Any:
        if x.dtype != self._dtype:
            x = x.to(self._dtype)  # as autocast does
        shortages = _shortages_of_memory
        if self._suits(x, weight, *addends):
            result = self._convolve(x, weight, *addends)
            if shortages == _shortages_of_memory:
                return result
        return self._rest(F.conv2d(x, weight, None, *self._geometry), *addends)

    def _convolve(self, x: Tensor, weight: Tensor, *addends: Tensor, alpha: int = 1) -> Tensor:
        if len(addends) == 1:
            return torch.cudnn_convolution_relu(x, weight, addends[0], *self._geometry)
        residual, bias = addends
        return torch.cudnn_convolution_add_relu(x, weight, residual, alpha, bias, *self._geometry)

    def _suits(self, *operands: Tensor) -> bool:
        # The fused calls ignore the wish for determinism, and counters of operations miss them.
        if (
            not _flags._get_cudnn_enabled()
            or _flags._get_cudnn_deterministic()
            or _flags._get_deterministic_algorithms()
            or _flags._len_torch_dispatch_stack()
            or any([x.data_ptr() % _ALIGNMENT for x in operands])
        ):
            return False
        layouts = tuple([(x.shape, x.stride()) for x in operands[:-1]])
        precision = _flags._get_fp32_precision_getter("cuda", "conv")
        problem = layouts, _flags._get_cudnn_benchmark(), precision, _shortages_of_memory
        verdicts = self._verdicts.by_problem
        if (verdict := verdicts.get(problem)) is None:
            if operands[0].is_cuda and torch.cuda.is_current_stream_capturing():
                return False  # The trial waits for the GPU, which a capture does not allow.
            if len(verdicts) >= _MOST_VERDICTS:
                verdicts.clear()
            result = self._result_layout(*layouts)
            verdict = verdicts[problem] = bool(result and self._passes_trial(result, *operands))
        return verdict

    def _result_layout(self, x: Layout, weight: Layout, *residual: Layout) -> Layout | None:
        """None unless cuDNN's result would have the sizes and the strides of the model's."""
        sizes = self._geometry.result_sizes(x[0], weight[0])
        if sizes is None:
            return None
        result = dense(sizes, True)
        is_plain = (
            max(math.prod(sizes), math.prod(x[0])) < 2**31
            and any(map(is_like_channels_last, (x, weight)))
            and residual in ((), (result,))
        )
        return result if is_plain and self._rest.layout((result, *residual)) == result else None

    def _passes_trial(self, result: Layout, *operands: Tensor) -> bool:
        x, weight, bias = map(torch.zeros_like, (*operands[:2], operands[-1]))
        bias += 1
        bias[0], bias[1], bias[2] = torch.nan, torch.inf, -torch.inf
        # NaN equals nothing, so 2 stands in for it on both sides, and 3 for infinity.
        expected = bias.relu().nan_to_num(2, 3).view(-1, 1, 1)
        # Some engines for narrow groups multiply the neighbouring groups by zeros too.
        groups, residual = self._geometry.groups, x.new_empty_strided(*result)
        clean = len(bias) - len(bias) // groups if groups > 1 else len(bias)
        x[:, -1] = torch.nan if groups > 1 else 0
        try:
            if len(operands) > 3:
                found = [self._convolve(x, weight, residual.zero_(), bias)]
            else:
                # Without a residual, PyTorch passes uninitialised memory as one, times 0.
                poisoned = self._convolve(x, weight, residual.fill_(torch.nan), bias, alpha=0)
                found = [poisoned, self._convolve(x, weight, bias)]
        except RuntimeError as error:  # cuDNN has no engine for it.
            raise_if_interruption(error)
            return False
        lie_right = all((y.shape, y.stride()) == result for y in found)
        return lie_right and all(y.nan_to_num_(2, 3).eq_(expected)[:, :clean].all() for y in found)
