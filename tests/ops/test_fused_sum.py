import formulas
import pytest
import torch
from formulas import ACTIVATIONS, assert_matches
from views import LAYOUTS, randn

import torch_naryeltwise as ne

pytestmark = pytest.mark.kernels

# Whole and broken vectors in either layout, rows shorter than a vector, and one sample.
SHAPES = [(4, 16, 4, 6), (5, 24, 7, 7), (3, 3, 9, 5), (1, 38, 8, 8), (9, 5, 1, 2), (2, 1100, 1, 3)]


def check(inputs, dtype, **options):
    assert_matches(ne.fused_sum(inputs, **options), formulas.fused_sum(inputs, **options), dtype)


def batch_norm(x, dtype=torch.float32):
    parameters = randn((2, x.shape[1]), dtype, x.device)
    return ne.Term(x, scale=parameters[0], bias=parameters[1])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("count", [1, 2, 3, 6])
def test_sums_of_batch_norms(layout, count, device, dtype):
    for shape in SHAPES:
        terms = [batch_norm(randn(shape, dtype, device, layout)) for _ in range(count)]
        check(terms, dtype, activation="relu")


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("residual", ["contiguous", "channels_last", "misaligned"])
def test_residuals_beside_parameters_of_the_inputs_type(layout, residual, device, dtype):
    for shape in [*SHAPES, (8, 21, 7, 7), (3, 16, 13, 13), (2, 3, 100, 90)]:
        x, y = randn(shape, dtype, device, layout), randn(shape, dtype, device, residual)
        gate = randn((*shape[:2], 1, 1), dtype, device)
        check([ne.Term(x, gate)], dtype)
        for term in (batch_norm(x, dtype), ne.Term(x, gate), ne.Term(x, bias=gate, coeff=-2)):
            check([term, y], dtype, activation="relu")
            check([y, term, y, term, x], dtype)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_gates_maps_and_numbers(layout, device, dtype):
    for n, c, h, w in SHAPES:
        x, y = (randn((n, c, h, w), dtype, device, layout) for _ in range(2))
        for shape in [(n, c, 1, 1), (n, 1, h, w), (h, w), (n, c, h, w), (), (1,)]:
            factor = randn(shape, dtype, device, layout)
            check([ne.Term(x, scale=factor)], dtype)
            check([ne.Term(x, scale=0.5, bias=factor, coeff=-2), y], dtype, activation="silu")
            check([y, ne.Term(x, factor, factor.float(), "relu"), ne.Term(y, bias=1)], dtype)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "channels_last_odd_slice"])
@pytest.mark.parametrize("shape", [(2, 300, 3, 11), (3, 33, 14, 14), (2, 16, 32, 64)], ids=str)
def test_many_short_rows_in_place(layout, shape, device, dtype):
    x, y = (randn(shape, dtype, device, layout) for _ in range(2))
    terms = [batch_norm(x), ne.Term(y, randn((*shape[:2], 1, 1), dtype, device), 2, coeff=-0.5)]
    exact = formulas.fused_sum(terms, activation="silu")
    assert_matches(ne.fused_sum(terms, activation="silu", out=y), exact, dtype)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "channels_last_odd_slice"])
@pytest.mark.parametrize("shape", [(2, 85, 7, 7), (3, 64, 8, 12)], ids=str)
@pytest.mark.parametrize("activation", ["identity", "relu"])
def test_few_terms_in_place(layout, shape, activation, device, dtype):
    kinds = {
        "plain": ne.Term,
        "norm": batch_norm,
        "weighted": lambda x: ne.Term(x, coeff=-0.5),
        "gated": lambda x: ne.Term(x, randn((*shape[:2], 1, 1), dtype, device)),
    }
    for names in [
        *("norm", "gated", "norm plain", "gated plain", "plain norm", "norm weighted"),
        *("norm plain gated", "norm weighted plain", "gated plain norm weighted"),
    ]:
        terms = [kinds[name](randn(shape, dtype, device, layout)) for name in names.split()]
        exact = formulas.fused_sum(terms, activation=activation)
        assert_matches(ne.fused_sum(terms, activation=activation, out=terms[-1].x), exact, dtype)


@pytest.mark.parametrize("length", [2048, 2049, 8400, 32768, 32769])
def test_long_rows(length, device, dtype):
    x = randn((2, 3, length), dtype, device)
    for shape in [(3,), (1, length), (2, 1, length)]:
        check([ne.Term(x, randn(shape, dtype, device), 0.5), x], dtype, activation="relu")


@pytest.mark.parametrize("shape", [(2, 16, 4, 4), (2, 21, 9, 9), (1, 85, 7, 19), (2, 130, 5, 7)])
@pytest.mark.parametrize(
    "layouts", [("contiguous", "channels_last_odd_slice"), ("channels_last", "odd_slice")]
)
def test_inputs_in_opposite_layouts(shape, layouts, device, dtype):
    x, y = (randn(shape, dtype, device, layout) for layout in layouts)
    counts = randn(shape, torch.int16, device, layouts[1])
    check([x, y], dtype, activation="relu")
    check([x, batch_norm(y), counts, y], dtype)


def test_a_lone_input_is_copied_unless_something_changes_it(device, dtype):
    x = randn((3, 5, 101, 99), dtype, device)
    result = ne.fused_sum([x])
    assert torch.equal(result, x) and result.data_ptr() != x.data_ptr()
    assert torch.equal(ne.fused_sum([result], out=result), x)
    for term in [ne.Term(x, 2), ne.Term(x, bias=1), ne.Term(x, 1, 0, "identity", 0.5)]:
        check([term], dtype)
    check([x], dtype, activation="relu")


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_before_and_after_the_sum(name, device, dtype):
    activation = ACTIVATIONS[name][0]
    x, y = randn((2, 3, 8, 5), dtype, device)
    check([ne.Term(x, 2, -1, activation, 0.5)], dtype, activation="tanh")
    check([ne.Term(x, activation="relu")], dtype, activation=activation)
    check([y, ne.Term(x, activation=activation), y], dtype, activation=activation)


@pytest.mark.parametrize("dim", [0, 1, 2, -1, -3])
def test_vectors_lie_along_dim_of_the_result(dim, device):
    x, row, vector = (randn(shape, device=device) for shape in [(4, 4, 4), (4,), (4,)])
    check([ne.Term(x, scale=vector), ne.Term(row, bias=vector)], torch.float32, dim=dim)


def test_dim_is_checked_only_for_a_vector(device):
    x = randn((5,), device=device)
    check([ne.Term(x, scale=2.0, bias=x.sum()), x], torch.float32, dim=7)


def test_a_gate_broadcasts_the_input(device):
    x, gate = randn((3, 1, 5), device=device), randn((2, 1, 4, 1), device=device)
    check([ne.Term(x, scale=gate, bias=randn((3,), device=device))], torch.float32)


def test_parameters_take_no_part_in_the_type(device):
    x = randn((4, 8, 6), torch.half, device)
    scale = randn((8,), torch.double, device)
    check([ne.Term(x, scale, scale.long()), x.long()], torch.half)
    check([ne.Term(x, scale.float()), x.float()], torch.float32)
    check([batch_norm(x), x.bfloat16()], torch.float32)


def test_a_cpu_scalar_counts_as_a_number(device):
    x, scalar = randn((4, 8), torch.half, device), torch.tensor(0.3)
    check([ne.Term(x, scale=scalar, bias=scalar), scalar], torch.half)
    check([x, ne.Term(scalar, scale=x)], torch.half)


def test_more_terms_than_one_launch_takes(device, dtype):
    terms = [batch_norm(randn((2, 5, 3), dtype, device) / 8) for _ in range(70)]
    check(terms, dtype, activation="tanh")


def test_layout_follows_the_chain_of_pytorch_ops(device):
    x = randn((2, 3, 4, 5), device=device, layout="channels_last")
    assert ne.fused_sum([batch_norm(x), x.contiguous()]).stride() == x.stride()
    assert ne.fused_sum([x[:1, :, :1, :1], batch_norm(x)]).stride() == x.stride()
    assert ne.fused_sum([batch_norm(x.contiguous()), x]).is_contiguous()
