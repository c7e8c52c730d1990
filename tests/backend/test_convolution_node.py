"""The autograd node of depthwise convolutions and stems, against float64 on the CPU."""

import itertools
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from emulated_kernels import emulated_kernels
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from torch_naryeltwise._fusion.dynamo.trained_layers import convolve

# The weight's sizes, and the stride, padding, dilation and groups.
LAYERS = {
    "depthwise": ((16, 1, 3, 3), ((1, 1), (1, 0), (1, 1), 16)),
    "strided": ((16, 1, 5, 5), ((2, 2), (1, 2), (1, 1), 16)),
    "stem": ((8, 3, 3, 5), ((2, 1), (0, 2), (1, 1), 1)),
}
GRADIENTS = {
    "channels_last": lambda y: torch.randn_like(y),
    "contiguous": lambda y: torch.randn_like(y).contiguous(),
    "of a sum": lambda y: y.new_ones(()).expand(y.shape),
    "of a mean": lambda y: torch.randn_like(y[..., :1, :1]).expand(y.shape),
}


@pytest.fixture
def calls(device, exact_convolutions):
    with emulated_kernels() if device == "cpu" else nullcontext() as counter:
        yield counter


def leaves_of(sizes, groups, wanted, device, dtype):
    """The values are exact in the type, so that only the sums round."""
    x = torch.randn(2, sizes[1] * groups, 9, 11).to(memory_format=torch.channels_last)
    values = [y.to(dtype).float() for y in (x, torch.randn(sizes), torch.randn(sizes[0]))]
    return [
        [y.to(*kind, copy=True).requires_grad_(w) for y, w in zip(values, wanted, strict=False)]
        for kind in ((device,), (torch.double,))
    ]


def assert_near(found, expected, dtype):
    tolerance = 2e-3 if dtype == torch.float16 else 2e-5
    assert (found.cpu() - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("gradient", GRADIENTS)
@pytest.mark.parametrize("layer", LAYERS)
def test_each_choice_of_gradients(layer, gradient, dtype, device, calls):
    sizes, geometry = LAYERS[layer]
    choices = [x for n in (2, 3) for x in itertools.product((False, True), repeat=n) if any(x)]
    for wanted in choices:
        own, exact = leaves_of(sizes, geometry[-1], wanted, device, dtype)
        y = convolve(*[*own, None][:3], geometry, dtype)
        expected = F.conv2d(*[*exact, None][:3], *geometry)
        grad = GRADIENTS[gradient](y)
        y.backward(grad), expected.backward(grad.cpu().double())
        assert y.dtype == dtype and y.is_contiguous(memory_format=torch.channels_last)
        assert_near(y, expected, dtype)
        assert [x.grad is not None for x in own] == list(wanted)
        for x, reference in itertools.compress(zip(own, exact, strict=True), wanted):
            assert_near(x.grad, reference.grad, dtype)
    if device == "cpu" and layer != "stem":
        assert calls == {
            "_convolve": len(choices),
            "_depthwise_input_gradient": sum(x[0] for x in choices),
            "_depthwise_weight_gradients": sum(any(x[1:]) for x in choices),
        }


def test_only_the_gradient_that_is_asked_for_is_computed(exact_convolutions):
    sizes, geometry = LAYERS["depthwise"]
    own, _ = leaves_of(sizes, 16, [True] * 3, "cpu", torch.float32)
    with emulated_kernels() as calls:
        torch.autograd.grad(convolve(*own, geometry, torch.float32).sum(), own[0])
    assert calls == {"_convolve": 1, "_depthwise_input_gradient": 1}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_the_weights_gradient_has_its_strides_as_ddp_expects(layout, device, calls):
    sizes, geometry = LAYERS["depthwise"]
    (x, weight), _ = leaves_of(sizes, 16, [False] * 2, device, torch.float32)
    weight = weight.to(memory_format=layout).requires_grad_()
    convolve(x, weight, None, geometry, torch.float32).sum().backward()
    assert weight.grad.stride() == weight.stride()


def test_a_counter_may_watch_only_the_second_run_of_a_checkpoint(device, calls):
    sizes, geometry = LAYERS["depthwise"]
    own, exact = leaves_of(sizes, 16, [True] * 3, device, torch.half)
    y = checkpoint(convolve, *own, geometry, torch.half, use_reentrant=False)
    with FlopCounterMode(display=False) as counter:
        y.sum().backward()
    F.conv2d(*exact, *geometry).sum().backward()
    assert counter.get_total_flops() > 0
    for x, reference in zip(own, exact, strict=True):
        assert_near(x.grad, reference.grad, torch.half)
