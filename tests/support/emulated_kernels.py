"""The convolution kernels of training on the CPU, where their node would otherwise not use them."""

from collections import Counter
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch.nn.grad import conv2d_input, conv2d_weight


def _has_dense_channels(*maps):
    return all(x.stride(1) == 1 and all(x.stride()) for x in maps)


def _convolve(x, weight, out, bias=None, stride=1, padding=0, dilation=1, **epilogue):
    assert epilogue.get("scale") is None and (bias is None or bias.dtype == torch.float32)
    assert _has_dense_channels(out) and weight.is_contiguous(memory_format=torch.channels_last)
    groups = x.shape[1] // weight.shape[1]
    out.copy_(F.conv2d(x.float(), weight.float(), bias, stride, padding, dilation, groups))
    return [0], None


def _depthwise_input_gradient(grad, weight, out, stride, padding):
    assert _has_dense_channels(grad, out)
    geometry = stride, padding, 1, len(weight)
    out.copy_(conv2d_input(out.shape, weight.float(), grad.float(), *geometry))
    return True


def _depthwise_weight_gradients(grad, weight, x, stride, padding):
    assert _has_dense_channels(grad)
    if not weight.is_contiguous(memory_format=torch.channels_last):
        return None
    taps = conv2d_weight(x.float(), weight.shape, grad.float(), stride, padding, 1, len(weight))
    return torch.cat([taps.flatten(), grad.float().sum((0, 2, 3))])


@contextmanager
def emulated_kernels():
    """Gives a counter of their calls."""
    calls = Counter()

    def implement(library, kernel):
        schema = getattr(torch.ops.torch_naryeltwise, kernel.__name__).default._schema

        def run(*arguments):
            calls[kernel.__name__] += 1
            with torch.autocast("cpu", enabled=False):
                return kernel(
                    **{x.name: y for x, y in zip(schema.arguments, arguments, strict=False)}
                )

        library.impl(kernel.__name__, run, "CPU")

    with torch.library._scoped_library("torch_naryeltwise", "IMPL") as library:
        for kernel in (_convolve, _depthwise_input_gradient, _depthwise_weight_gradients):
            implement(library, kernel)
        yield calls
