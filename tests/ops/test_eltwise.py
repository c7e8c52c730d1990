import functools
import itertools
import math
import operator

import numpy as np
import pytest
import torch
from formulas import BINARY, COMPARISONS, FOLDS, assert_matches
from views import LAYOUTS, randn

import torch_naryeltwise as ne

pytestmark = pytest.mark.kernels

SHAPES = [
    [(2, 16, 4, 6)],
    [(2, 16, 4, 6), (2, 16, 4, 6)],
    [(3, 5, 7, 7), (5, 1, 1)],
    [(3, 5, 1, 1), (3, 5, 7, 7)],
    [(2, 4, 84), (1, 84)],
    [(2, 3, 4, 5), (3, 1, 1), (1, 5)],
    [(2, 1, 4), (3, 4), (2, 3, 1), (1, 1, 4), ()],
    [(1031,)] * 6,
    [(3, 5, 2203), (5, 1), (3, 1, 2203)],  # Two threads part in the middle of a row.
    [(5, 1), (3, 5, 2203)],
    [(), ()],
    [(0, 3), (1, 3)],
]
PAIRS = [shapes for shapes in SHAPES if len(shapes) == 2]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.5, -3.0, math.inf, -math.inf, math.nan]
INTEGER_OPS = {
    **{name: FOLDS[name] for name in ("sum", "prod", "sub")},
    **BINARY,
    **COMPARISONS,
    "max": torch.maximum,
    "min": torch.minimum,
    "div": torch.true_divide,
    "mean": lambda a, b: (a.float() + b.float()) / 2,
    "and": torch.logical_and,
    "or": torch.logical_or,
    "xor": torch.logical_xor,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
}


def doubles(inputs):
    return [x.double() for x in inputs]


@pytest.mark.parametrize("op", FOLDS)
def test_folds(op, device, dtype):
    for shapes in SHAPES:
        inputs = [randn(shape, dtype, device) for shape in shapes]
        assert_matches(ne.eltwise(inputs, op), FOLDS[op](*doubles(inputs)), dtype)


@pytest.mark.parametrize("op", BINARY)
def test_binary_ops(op, device, dtype):
    for shapes in PAIRS:
        inputs = [randn(shape, dtype, device) for shape in shapes]
        assert_matches(ne.eltwise(inputs, op), BINARY[op](*doubles(inputs)), dtype)


@pytest.mark.parametrize("op", COMPARISONS)
def test_comparisons(op, device, dtype):
    for shapes in PAIRS:
        inputs = [randn(shape, dtype, device).round() for shape in shapes]
        assert_matches(ne.eltwise(inputs, op), COMPARISONS[op](*doubles(inputs)), torch.bool)


@pytest.mark.parametrize("op", [*FOLDS, *BINARY, *COMPARISONS])
def test_nan_and_infinity(op, device, dtype):
    a, b = torch.cartesian_prod(*[torch.tensor(SPECIAL, dtype=dtype, device=device)] * 2).unbind(1)
    exact = {**FOLDS, **BINARY, **COMPARISONS}[op](a.double(), b.double())
    assert_matches(ne.eltwise([a, b], op), exact, torch.bool if op in COMPARISONS else dtype)


@pytest.mark.parametrize("op", [*FOLDS, *BINARY])
def test_numbers_in_any_place(op, device, dtype):
    x, formula = randn((5, 9), dtype, device), {**FOLDS, **BINARY}[op]
    for number in (2, 0.5, -1.5, 3, True, np.float32(0.25), np.int64(4)):
        constant = torch.tensor(float(number), dtype=torch.float64, device=device)
        assert_matches(ne.eltwise([x, number], op), formula(x.double(), constant), dtype)
        assert_matches(ne.eltwise((number, x), op), formula(constant, x.double()), dtype)


@pytest.mark.parametrize("first, second", list(itertools.product(LAYOUTS, repeat=2)))
def test_layouts_give_pytorchs_values_and_strides(first, second, device):
    for shape in [(3, 8, 4, 6), (2, 5, 7, 7), (1, 8, 1, 5), (4, 8, 1, 1)]:
        a, b = randn(shape, torch.half, device, first), randn(shape, torch.half, device, second)
        result = ne.eltwise([a, b])
        assert_matches(result, a.double() + b.double(), torch.half)
        assert result.stride() == (a + b).stride()


def test_every_broadcast_of_sizes_one_and_three(device):
    shapes = [shape for rank in range(6) for shape in itertools.product((1, 3), repeat=rank)]
    for a, b in itertools.product([randn(shape, device=device) for shape in shapes], repeat=2):
        result, expected = ne.eltwise([a, b], "sub"), (a.double() - b.double()).float()
        assert torch.equal(result, expected)
        assert result.stride() == (a - b).stride()


@pytest.mark.parametrize("count", [3, 4, 5, 32, 33, 63, 64, 1024])
@pytest.mark.parametrize("op", ["sum", "mean", "max", "sub"])
def test_many_inputs_round_once(op, count, device, dtype):
    # Eighths add up exactly in float32, and not in the half types.
    inputs = list((randn((count, 3, 40), dtype, device) * 64).round() / 8)
    assert_matches(ne.eltwise(inputs, op), FOLDS[op](*doubles(inputs)), dtype)


@pytest.mark.parametrize("count", [1, 2, 3, 40])
def test_coeffs(count, device, dtype):
    inputs = [randn((2, 8, 5), dtype, device) for _ in range(count)]
    coeffs = randn((count, 2), device=device)[:, 1] / count
    exact = sum(c * x for c, x in zip(coeffs.double(), doubles(inputs), strict=True))
    for given in (coeffs, coeffs.double(), coeffs.tolist(), coeffs.cpu().numpy()):
        assert_matches(ne.eltwise(inputs, coeffs=given), exact, dtype)


def test_mixed_types_promote_as_pytorch_does(device, dtype):
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    integers = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
    for other, shapes in itertools.product(
        floats + integers, [((4, 24),) * 2, ((9,), ()), ((), (9,))]
    ):
        a = randn(shapes[0], dtype, device)
        b = (randn(shapes[1], device=device).abs() * 9).to(other)
        promoted = torch.result_type(a, b)
        assert_matches(ne.eltwise([a, b], "mul"), a.double() * b.double(), promoted)
        assert_matches(ne.eltwise([b, a], "sub"), b.double() - a.double(), promoted)


def test_comparisons_round_to_the_promoted_type(device):
    half = torch.tensor([0.1, 2048, math.inf], dtype=torch.half, device=device)
    zero_d = [torch.tensor(0.1, device=where, dtype=torch.double) for where in ("cpu", device)]
    for other in (0.1, *zero_d):
        assert ne.eltwise([half, other], "equal").tolist() == [True, False, False]
    integers = torch.tensor([0, 2049, 70000], device=device)
    assert ne.eltwise([half, integers], "equal").tolist() == [False, True, True]
    assert ne.eltwise([half.float(), 0.1], "equal").tolist() == [False, False, False]


@pytest.mark.parametrize("op", INTEGER_OPS)
@pytest.mark.parametrize("types", [("uint8", "uint8"), ("int8", "int64"), ("int32", "bool")])
def test_integers_get_pytorchs_results(op, types, device):
    a = torch.randint(-100, 100, (4, 1, 5), device=device).to(getattr(torch, types[0]))
    b = torch.randint(1, 6, (3, 5), device=device).to(getattr(torch, types[1]))
    if op == "sub" and b.dtype == torch.bool:
        b = b.to(a.dtype)
    torch.testing.assert_close(ne.eltwise([a, b], op), INTEGER_OPS[op](a, b))
    three = torch.tensor(3, device=device)
    torch.testing.assert_close(ne.eltwise([a, 3], op), INTEGER_OPS[op](a, three))


def test_integer_folds_promote_all_inputs_at_once(device):
    small = torch.tensor([100], dtype=torch.int8, device=device)
    wide = torch.tensor([2**60 + 1], device=device)
    assert ne.eltwise([small, small, wide]).tolist() == [2**60 + 201]
    assert ne.eltwise([wide, small], coeffs=[2, -1]).tolist() == [2**61 - 98]
    assert_matches(ne.eltwise([small, 0.5, small], "mul"), small.double() ** 2 / 2, torch.float32)
    assert ne.eltwise([wide]).data_ptr() != wide.data_ptr()


def test_where_and_logic_on_floats(device, dtype):
    a, b = randn((4, 5), dtype, device), randn((5,), dtype, device).round()
    mask = randn((3, 1, 1), device=device) > 0
    for x, y in [(a, b), (a, 0), (1.5, b), (1, 2), (a, torch.tensor(2.0))]:
        torch.testing.assert_close(ne.eltwise([mask, x, y], "where"), torch.where(mask, x, y))
    assert torch.equal(ne.eltwise([a, b], "xor"), torch.logical_xor(a, b))


def test_rank_sixteen(device):
    inputs = [randn(shape * 8, device=device) for shape in [(2, 1), (1, 2), (2, 2)]]
    exact = functools.reduce(operator.add, doubles(inputs))
    assert_matches(ne.eltwise(inputs), exact, torch.float32)


def test_a_number_beyond_float32_is_infinite(device):
    x = torch.tensor([[1.0, -1.0]], device=device)
    for result in (
        ne.eltwise([x, 1e300], "mul"),
        torch.vmap(ne.nn.Eltwise("mul"), (0, None))(x, 1e300),
    ):
        assert result.tolist() == [[math.inf, -math.inf]]


def test_mod_is_exact_for_any_quotient(device):
    a, b = (randn((2, 4000)) * 10 ** (torch.rand(2, 4000) * 72 - 36)).to(device)
    for op, formula in [("mod", np.mod), ("fmod", np.fmod)]:
        exact = torch.from_numpy(formula(a.double().cpu().numpy(), b.double().cpu().numpy()))
        assert torch.equal(ne.eltwise([a, b], op).cpu(), exact.float())


def test_aliases_and_letter_case(device):
    a, b = randn((2, 7), device=device)
    assert_matches(ne.eltwise([a, b], "ADD"), a.double() + b.double(), torch.float32)
    assert_matches(ne.eltwise([a, b], "Mul"), a.double() * b.double(), torch.float32)


def test_adding_zero_gives_pytorchs_sign_of_zero(device, dtype):
    zeros = torch.full((64,), -0.0, dtype=dtype, device=device)
    for zero in (0.0, -0.0):
        assert torch.equal(ne.eltwise([zeros, zero]).signbit(), (zeros.double() + zero).signbit())
