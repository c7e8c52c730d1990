import itertools
import math
from functools import partial

import formulas
import pytest
import torch
from formulas import assert_matches
from views import LAYOUTS, randn

import torch_naryeltwise as ne

# Sums within a thread, a warp, a block and a cluster, and beyond that in two passes.
SHAPES = [
    (3, 3, 4, 4),
    (2, 24, 6, 6),
    (3, 21, 5, 7),
    (2, 512, 4, 4),
    (5, 300, 6, 10),
    (5, 96, 9, 9),
    (2, 1100, 2, 6),
    (2, 40000, 4),
]


def check(x, weight=None, **options):
    exact = formulas.normalize_bbox(x, weight, **options)
    result = ne.normalize_bbox(x, weight, **options)
    assert_matches(result, exact, x.dtype)
    if x.dtype == torch.float32:
        torch.testing.assert_close(result.double(), exact, rtol=1e-5, atol=1e-30, equal_nan=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("p", [1, 2, 1.5])
def test_over_channels_and_whole_samples(layout, p, device, dtype):
    for shape in SHAPES:
        x, weight = randn(shape, dtype, device, layout), randn(shape[1:2], device=device) * 20
        check(x, weight, p=p)
        check(x, weight, p=p, end_dim=-1)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "stepped"])
@pytest.mark.parametrize("first, last", list(itertools.combinations_with_replacement(range(4), 2)))
def test_every_range_with_every_form_of_weight(layout, first, last, device, dtype):
    x = randn((3, 8, 5, 16), dtype, device, layout)
    summed = x.shape[first : last + 1]
    weights = [None, 20, torch.tensor(3.0), randn((1, 1), device=device)]
    weights += [randn((summed[0],), kind, device) for kind in (torch.half, torch.double, torch.int)]
    weights += [randn(summed, dtype, device, "reversed"), randn(summed, device=device).flatten()]
    weights += [randn(summed, device=device, layout="misaligned")]
    for weight in weights:
        check(x, weight, start_dim=first - 4, end_dim=last, eps=0.25)


# Odd sizes, in tiles of many samples, of part of the channels, of part of the pixels, or of both.
ODD_SHAPES = [(2001, 3), (777, 38), (301, 85), (131, 255), (50, 777), (3, 30685), (2, 100_001)]
ODD_SHAPES += [(900, 5, 3), (3, 2048, 49), (2, 3, 9001), (2, 512, 361), (2, 99, 1001), (1, 700, 2)]
ODD_SHAPES += [(3, channels, 3721) for channels in (2, 4, 8, 9, 16, 17, 31, 32, 33, 255)]
ODD_SHAPES += [(3, 1024, pixels) for pixels in (7, 9, 50, 169, 249, 251, 361)]
ODD_SHAPES += [(3, 1001, 49), (1, 2048, 361), (1, 5001, 11), (3, 40, 998), (40, 64, 9)]
ODD_SHAPES += [(70, channels) for channels in (15, 16, 17, 31, 32, 33, 47, 63, 2047, 2048, 2049)]


@pytest.mark.parametrize("shape", ODD_SHAPES, ids=str)
def test_odd_sizes_write_all_of_the_result_and_no_more(shape, device, dtype):
    x, weight = randn(shape, dtype, device), randn(shape[1:2], dtype, device)
    check(x, 20.0, p=1)
    check(x, weight[:1].float())
    exact = formulas.normalize_bbox(x, weight)
    guarded = torch.full((x.numel() + 32,), 7, dtype=dtype, device=device)
    inside = guarded[16:-16].view(shape).copy_(x)
    assert_matches(ne.normalize_bbox(inside, weight, out=inside), exact, dtype)
    assert guarded[:16].eq(7).all() and guarded[-16:].eq(7).all()


@pytest.mark.parametrize("shape", [(3, 92416), (2, 3_000_001), (1, 8_000_000), (1, 500_000, 12)])
def test_long_sums_stay_accurate(shape, device):
    x = torch.rand(shape, device=device) + 1
    check(x)
    check(x, p=1)


@pytest.mark.parametrize("p", [0.1, 0.5, 1, 2, 3, 7.5])
def test_zeros_nan_and_infinity(p, device, dtype):
    rows = [[0, 0, 0], [0, -2, 0], [math.inf, 1, 0], [math.nan, 1, 0]]
    x = torch.tensor(rows, dtype=dtype, device=device)
    for eps in (1e-10, 1e-60 ** min(p, 1), 0):
        exact = formulas.normalize_bbox(x, p=p, eps=eps)
        assert_matches(ne.normalize_bbox(x, p=p, eps=eps), exact, dtype)
        by_formula = torch.vmap(partial(ne.normalize_bbox, p=p, eps=eps, start_dim=0))
        assert_matches(by_formula(x), exact, dtype)


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_one_bad_channel_spoils_its_own_pixel_alone(value, device, dtype):
    x = randn((90, 45), dtype, device)
    x[::2].diagonal().fill_(value)
    assert_matches(ne.normalize_bbox(x), formulas.normalize_bbox(x), dtype)


def test_empty_expanded_and_zero_d(device):
    for shape in [(0, 3), (3, 0), (2, 3, 0), (1, 1), (70, 1)]:
        check(randn(shape, device=device))
    check(randn((1, 40, 1), device=device).expand(3, 40, 9))
    check(randn((3, 1, 9), device=device).expand(3, 40, 9), end_dim=2)
    assert ne.normalize_bbox(torch.tensor(-4.0, device=device), 3, start_dim=0).item() == -3


def test_matches_torchs_normalize_and_keeps_the_layout(device):
    x = randn((2, 16, 3, 3), device=device, layout="channels_last")
    result = ne.normalize_bbox(x, eps=1e-12**2)
    assert_matches(result, torch.nn.functional.normalize(x.double()), torch.float32)
    assert result.stride() == x.stride()


@pytest.mark.parametrize("batch", [2, 5])
def test_results_repeat_whatever_the_number_of_threads(batch, device):
    x, threads = randn((batch, 300, 1000), device=device), torch.get_num_threads()
    results = [ne.normalize_bbox(x, end_dim=last) for last in (1, 2)]
    torch.set_num_threads(1)
    try:
        for last, result in zip((1, 2), results, strict=True):
            assert torch.equal(ne.normalize_bbox(x, end_dim=last), result)
            check(x, end_dim=last)
    finally:
        torch.set_num_threads(threads)


DIVISORS = {
    "outside": lambda total, p: total ** (1 / p) + 0.5,
    "floor": lambda total, p: total.clamp_min(0.5) ** (1 / p),
}


@pytest.mark.parametrize("form", DIVISORS)
@pytest.mark.parametrize("p", [1, 2, 3])
def test_other_places_for_eps(form, p, device, dtype):
    for shape, layout in itertools.product(
        SHAPES[:4], (torch.contiguous_format, torch.channels_last)
    ):
        x = (torch.randn(shape) / shape[1]).to(device, dtype, memory_format=layout).requires_grad_()
        weight = torch.randn(shape[1]).to(x).requires_grad_()
        found = torch.ops.torch_naryeltwise.normalize_bbox(x, weight, p, 0.5, eps_form=form)
        wide = x.double()
        divisor = DIVISORS[form](wide.abs().pow(p).sum(1, keepdim=True), p)
        exact = weight.double()[:, None, None] * wide / divisor
        assert_matches(found, exact, dtype)
        formulas.assert_same_gradients(found, exact, [x, weight])
    with pytest.raises(ValueError, match="unknown eps_form 'beside'"):
        torch.ops.torch_naryeltwise.normalize_bbox(x, eps_form="beside")
