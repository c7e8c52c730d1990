"""Each activation and its derivative on every finite value of the half types.

`pytest -rP` shows the worst errors.
"""

import math

import pytest
import torch
from formulas import ACTIVATIONS, assert_matches

import torch_naryeltwise as ne

pytestmark = pytest.mark.kernels

each_activation = pytest.mark.parametrize("name", ACTIVATIONS)


def all_finite(dtype, device):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    return values[values.isfinite()]


def worst_units(result, exact, smallest_unit):
    """In the last place of the result's type."""
    finite = exact.to(result.dtype).isfinite()
    assert_matches(result[~finite], exact[~finite], result.dtype)
    unit = 2 ** exact.abs().log2().floor() * torch.finfo(result.dtype).eps
    return ((result - exact).abs() / unit.clamp_min(smallest_unit))[finite].max().item()


@each_activation
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_within_one_unit_in_the_last_place(name, half, device):
    activation, formula = ACTIVATIONS[name]
    x = all_finite(half, device).requires_grad_()
    wide = x.detach().double().requires_grad_()
    result, exact = ne.fused_sum([x], activation=activation), formula(wide)
    result.backward(torch.ones_like(result))
    exact.sum().backward()
    # float16's smallest step. Below it the tails of the float64 formulas cancel too.
    step = 2.0**-24
    tiny = torch.finfo(half).tiny * torch.finfo(half).eps
    value = worst_units(result, exact, (step * wide.abs()).clamp(tiny, step))
    slope = worst_units(*(leaf.grad[~result.isinf()] for leaf in (x, wide)), step)
    print(f"worst: {device} {half} {name} value {value:.3f} derivative {slope:.3f}")
    # At x = -0.75 the two terms of gelu's derivative cancel, and three units are 2e-7.
    assert value <= 1 and slope <= (3 if name == "gelu" else 1)


@each_activation
def test_the_whole_range_with_nan_and_infinity(name, device, dtype):
    activation, formula = ACTIVATIONS[name]
    x = all_finite(torch.bfloat16, device)
    x = torch.cat([x[x.abs() < 1e38], x.new_tensor([math.inf, -math.inf, math.nan])]).to(dtype)
    assert_matches(ne.fused_sum([x], activation=activation), formula(x.double()), dtype)


@pytest.mark.parametrize("name, smallest, largest", [("elu", 1e-37, 20), ("softplus", 1e-3, 80)])
def test_small_results_keep_their_digits(name, smallest, largest, device):
    """The default tolerance would pass a 0 for these."""
    x = -torch.logspace(math.log10(smallest), math.log10(largest), 100_000, device=device)
    for dtype, rtol in [(torch.float, 1e-5), (torch.double, 1e-13)]:
        result = ne.fused_sum([x.to(dtype)], activation=name).double()
        torch.testing.assert_close(result, ACTIVATIONS[name][1](x.double()), rtol=rtol, atol=0)
