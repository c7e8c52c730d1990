import formulas
import pytest
import torch
from calls import each_out_call, operands
from formulas import assert_matches, assert_same_gradients
from views import LAYOUTS, assert_guards_intact, guarded_out, randn

import torch_naryeltwise as ne

pytestmark = pytest.mark.kernels


@each_out_call
@pytest.mark.parametrize("layout", LAYOUTS)
def test_out_may_be_any_view(call, layout, device, dtype):
    for shape, inputs_layout in [
        ((3, 8, 4, 6), layout),
        ((3, 5, 7, 7), layout),
        ((2, 8, 4, 4), "contiguous"),
    ]:
        inputs = operands(shape, dtype, device, inputs_layout)
        out = guarded_out(inputs[0], layout)
        assert call(ne, *inputs, out=out) is out
        assert_matches(out, call(formulas, *inputs), dtype)
        assert_guards_intact(out)


@each_out_call
@pytest.mark.parametrize("layout", ["contiguous", "channels_last_slice", "misaligned"])
def test_out_may_be_an_input(call, layout, device, dtype):
    for shape in [(3, 16, 9, 8), (3, 7, 5, 5), (2, 3, 101, 99)]:
        x, y, vector = operands(shape, dtype, device, layout)
        exact = call(formulas, x, y, vector)
        assert_matches(call(ne, x, y, vector, out=x), exact, dtype)


@pytest.mark.parametrize("count", [2, 3, 40])
def test_out_may_be_the_last_of_the_inputs(count, device):
    inputs = [randn((4, 512), device=device) for _ in range(count)]
    exact = sum(x.double() for x in inputs) / count
    assert_matches(ne.eltwise(inputs, "mean", out=inputs[-1]), exact, torch.float32)


@each_out_call
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_inputs_may_be_other_slices_of_the_buffer(call, layout, device):
    x, out, y = randn((2, 24, 5, 5), device=device, layout=layout).chunk(3, dim=1)
    inputs = x.clone(), y.clone(), randn((8,), device=device)
    assert_matches(call(ne, x, y, inputs[2], out=out), call(formulas, *inputs), torch.float32)
    assert torch.equal(x, inputs[0]) and torch.equal(y, inputs[1])


@pytest.mark.parametrize(
    "view", [lambda a: a[:, :1], lambda a: a[:1].expand(64, 64), lambda a: a[:, 5]]
)
def test_an_undecided_overlap_reads_the_input_first(view, device):
    a = randn((64, 64), device=device)
    exact = formulas.activation_sum(a, view(a), "relu")
    assert_matches(ne.activation_sum_(a, view(a), "relu"), exact, torch.float32)


def test_overlapping_slices_read_the_input_first(device):
    buffer = randn((50, 40), device=device)
    exact = buffer[:, :-1].double() * 2
    assert_matches(ne.eltwise([buffer[:, :-1], 2], "mul", out=buffer[:, 1:]), exact, torch.float32)


def test_out_may_be_the_coeffs_or_the_weight(device):
    a, b, coeffs = randn((3, 2), device=device)
    exact = coeffs[0] * a.double() + coeffs[1] * b.double()
    assert_matches(ne.eltwise([a, b], coeffs=coeffs, out=coeffs), exact, torch.float32)
    exact = formulas.normalize_bbox(a, b, start_dim=0)
    assert_matches(ne.normalize_bbox(a, b, start_dim=0, out=b), exact, torch.float32)


@pytest.mark.parametrize(
    "view", [lambda a: a.t(), lambda a: a[0], lambda a: a.view(torch.int32)[1]]
)
def test_a_certain_overlap_is_refused(view, device):
    a = randn((8, 8), device=device)
    before = a.clone()
    with pytest.raises(RuntimeError, match="x overlaps residual"):
        ne.activation_sum_(a, view(a), "relu")
    assert torch.equal(a, before)


def test_memory_shared_between_storages_is_seen():
    array = torch.arange(9.0).numpy()
    with pytest.raises(RuntimeError, match="overlaps"):
        ne.eltwise([torch.from_numpy(array[:-1]), 1], out=torch.from_numpy(array[1:]))


def test_integer_and_bool_results(device):
    a, b = torch.randint(9, (2, 4, 8, 6), device=device)
    assert torch.equal(ne.eltwise([a.clone(), b], "sub", out=(out := b.clone())), a - b)
    for layout in LAYOUTS:
        out = guarded_out(a.bool(), layout)
        x, y = (LAYOUTS[layout](t.half()) for t in (a, b))
        assert torch.equal(ne.eltwise([x, y], "less", out=out), a < b)
        assert_guards_intact(out)


def negated_view(x):
    return torch.complex(x, x).conj().imag


@each_out_call
def test_negated_views(call, device):
    x, y, vector = operands((2, 4, 3), torch.float32, device)
    negated = [*map(negated_view, (x, y, vector, x))]
    exact = call(formulas, -x, -y, -vector)
    assert_matches(call(ne, *negated[:3]), exact, torch.float32)
    assert_matches(call(ne, *negated[:3], out=negated[3]).resolve_neg(), exact, torch.float32)


@each_out_call
def test_gradients_through_negated_views(call, device):
    leaves = [x.requires_grad_() for x in operands(device=device)]
    result, grad = call(ne, *map(negated_view, leaves)), negated_view(leaves[0].detach())
    assert_same_gradients(result, call(formulas, *(-x for x in leaves)), leaves, grad)


def test_in_place_on_a_negated_view(device):
    x, y, _ = operands(device=device)
    view = negated_view(x)
    ne.activation_sum_(view, y, "relu")
    assert_matches(view.resolve_neg(), (-x).double().relu() + y, torch.float32)


@pytest.mark.parametrize(
    "write", [lambda y: ne.activation_sum_(y, y, "relu"), lambda y: ne.eltwise([y, 1], out=y)]
)
def test_autograd_sees_the_write(write, device):
    y = randn((3,), device=device).requires_grad_().exp()
    with torch.no_grad():
        write(y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_lazy_clone_is_not_written_through(device):
    x = torch.ones(5, device=device)
    twin = x._lazy_clone()
    assert ne.activation_sum_(x, x, "relu").tolist() == [2] * 5
    assert twin.tolist() == [1] * 5
