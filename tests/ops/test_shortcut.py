import formulas
import pytest
import torch
from formulas import assert_matches
from views import LAYOUTS, randn

import torch_naryeltwise as ne

pytestmark = pytest.mark.kernels

WIDTHS = [(16,), (16, 8), (8, 16), (38, 27), (5, 1), (1, 5), (4, 5, 3), (0, 3), (8, 0, 24, 16, 3)]


def check(inputs, dtype, **options):
    assert_matches(ne.shortcut(inputs, **options), formulas.shortcut(inputs, **options), dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("channels", ["first", "max"])
def test_unequal_channels(layout, channels, device, dtype):
    for widths in WIDTHS:
        for batch, *rest in [(3, 4, 6), (5, 7, 7), (1, 5, 8), (1, 3, 3), (2,), (2, 600)]:
            inputs = [randn((batch, c, *rest), dtype, device, layout) for c in widths]
            check(inputs, dtype, channels=channels)


@pytest.mark.parametrize("widths", [(5, 2), (2, 5), (3, 5, 1), (1, 3, 5)])
@pytest.mark.parametrize("activation", [None, "relu"])
def test_unequal_channels_of_large_maps(widths, activation, device):
    inputs = [randn((3, c, 47, 49), device=device) for c in widths]
    check(inputs, torch.float32, channels="max", activation=activation)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("channels", ["first", "max"])
def test_terms_and_coeffs(layout, channels, device, dtype):
    for widths in WIDTHS:
        terms = [
            ne.Term(
                randn((3, c, 3, 8), dtype, device, layout),
                scale=randn((3, c, 1, 1), dtype, device),
                bias=randn((c,), device=device),
                activation="sigmoid",
                coeff=1.5,
            )
            for c in widths
        ]
        count, width = len(widths), widths[0] if channels == "first" else max(widths)
        matrix = randn((width, count), device=device).T
        for coeffs in (None, [0.5] * count, randn((count,), device=device), matrix):
            check(terms, dtype, channels=channels, coeffs=coeffs, activation="leaky_relu")


@pytest.mark.parametrize("dim", [0, 2, -1])
def test_other_dims(dim, device):
    inputs = [randn((width, 6, 8), device=device).movedim(0, dim) for width in (5, 3, 9)]
    check([x.contiguous() for x in inputs], torch.float32, dim=dim)
    check(inputs, torch.float32, dim=dim, channels="max")


def test_a_missing_channel_adds_nothing_even_with_an_infinite_coeff(device):
    x, y = torch.ones(1, 3, device=device), torch.ones(1, 1, device=device)
    for coeffs in ([1, float("inf")], torch.tensor([1, float("inf")], device=device)):
        result = ne.shortcut([x, ne.Term(y, bias=5)], coeffs=coeffs)
        assert result.tolist() == [[float("inf"), 1, 1]]


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("width", [8, 5])
@pytest.mark.parametrize("coeffs", [[1, 2], [1, -2], [1, 0], [1, -1, 1, 1]])
def test_a_missing_channel_keeps_a_negative_zero(layout, width, coeffs, device, dtype):
    zeros = randn((4, 16, 4, 4), dtype, device, layout).fill_(-0.0)
    narrow = [randn((4, width, 4, 4), dtype, device, layout)] * (len(coeffs) - 1)
    missing = ne.shortcut([zeros, *narrow], coeffs=coeffs)[:, width:]
    assert missing.eq(0).all() and missing.signbit().all()


def test_more_inputs_than_one_launch_takes(device):
    inputs = [randn((2, 1 + i, 5), torch.half, device) for i in range(40)]
    check(inputs, torch.half, channels="max", coeffs=randn((40, 40), device=device))


def test_channels_last_stays(device):
    wide, narrow = (randn((2, c, 4, 5), device=device, layout="channels_last") for c in (6, 3))
    assert ne.shortcut([wide, narrow]).stride() == wide.stride()
    assert ne.shortcut([narrow, wide]).stride() == narrow.stride()
    assert ne.shortcut([narrow[:, :1], wide], channels="MAX").stride() == wide.stride()
