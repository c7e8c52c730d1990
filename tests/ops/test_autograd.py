"""Higher derivatives, torch.func, what is saved, autocast and checkpointing."""

import formulas
import pytest
import torch
from calls import each_call
from formulas import ACTIVATIONS, BINARY, FOLDS, assert_same_gradients
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint
from views import randn

import torch_naryeltwise as ne


def leaves(device, dtype=torch.double, shapes=((2, 4, 3), (2, 4, 3), (4,))):
    return tuple(randn(shape, dtype, device).requires_grad_() for shape in shapes)


def check_all_orders(function, inputs):
    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


@each_call
def test_gradcheck_of_each_family(call, device):
    check_all_orders(lambda *inputs: call(ne, *inputs), leaves(device))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_gradcheck_of_each_activation(name, device):
    activation = ACTIVATIONS[name][0]

    def function(x, y, scale):
        total = ne.fused_sum([ne.Term(x, scale), y], activation=activation)
        return ne.activation_sum_(total * 1, y, activation)

    check_all_orders(function, leaves(device, shapes=[(2, 3), (3,), (3,)]))


@pytest.mark.parametrize("op", [*FOLDS, *BINARY])
def test_gradcheck_of_each_op(op, device):
    inputs = leaves(device, shapes=[(2, 3), (3,), (2, 1)][: 3 if op in FOLDS else 2])
    check_all_orders(lambda x, *rest: ne.eltwise([x.abs() + 0.5, *rest], op), inputs)


def test_gradcheck_of_coeffs_and_where(device):
    def function(x, y, coeffs):
        total = ne.shortcut([y[:, :2], x], coeffs=coeffs, channels="max")
        return ne.eltwise([total > 0, ne.eltwise([total, x], coeffs=coeffs[:, 0]), 0.5], "where")

    check_all_orders(function, leaves(device, shapes=[(2, 3), (2, 3), (2, 3)]))


@pytest.mark.parametrize("activation, expected", [("mish", 0.64), ("silu", 0.5)])
def test_second_derivatives_at_zero(activation, expected, device):
    x = torch.zeros((), device=device, requires_grad=True)
    (slope,) = torch.autograd.grad(ne.activation_sum(x, x, activation), x, create_graph=True)
    assert torch.autograd.grad(slope, x)[0].item() == pytest.approx(expected)


@each_call
def test_torch_func(call, device):
    inputs = tuple(x.detach() for x in leaves(device))
    tangents = tuple(torch.randn_like(x) for x in inputs)
    batch = torch.stack([inputs[0], tangents[0]])

    def transforms(m):
        def function(*inputs):
            return call(m, *inputs)

        loss_grad = torch.func.grad(lambda *inputs: function(*inputs).square().sum(), (0, 1, 2))
        return (
            loss_grad(*inputs),
            torch.func.jvp(function, inputs, tangents),
            torch.func.vmap(function, (0, None, None))(batch, *inputs[1:]),
            torch.func.vmap(loss_grad, (0, None, None))(batch, *inputs[1:]),
        )

    torch.testing.assert_close(transforms(ne), transforms(formulas))


def test_torch_func_in_place(device):
    x, y, _ = (t.detach() for t in leaves(device))
    ours = torch.func.grad(lambda x, y: ne.activation_sum_(x * 1, y, "mish").sum())
    theirs = torch.func.grad(lambda x, y: formulas.activation_sum(x, y, "mish").sum())
    torch.testing.assert_close(torch.func.vmap(ours)(x, y), theirs(x, y))


# Of x, y and the vector v, which need gradients, a constant c, the result r, and statistics s.
SAVED = [
    (lambda x, y, v, c: ne.eltwise([x, y, c], coeffs=[1, 2, 3]), ""),
    (lambda x, y, v, c: ne.eltwise([x, y], "mean"), ""),
    (lambda x, y, v, c: ne.eltwise([x, c], "mul"), "c"),
    (lambda x, y, v, c: ne.shortcut([x, y]), ""),
    (lambda x, y, v, c: ne.activation_sum(x, y, "mish"), "x"),
    (lambda x, y, v, c: ne.activation_sum(c, y, "mish"), ""),
    (lambda x, y, v, c: ne.fused_sum([ne.Term(x, bias=v), y], activation="relu"), "r"),
    (lambda x, y, v, c: ne.fused_sum([ne.Term(x, v), y], activation="relu"), "xvr"),
    (lambda x, y, v, c: ne.fused_sum([x, y], activation="silu"), "xy"),
    (lambda x, y, v, c: ne.normalize_bbox(x, v), "xv"),
    (lambda x, y, v, c: ne.batch_norm(x, None, None, v, None, True, activation="relu"), "xvs"),
    (lambda x, y, v, c: ne.group_norm(x, 2, activation="silu", residual=y), "xs"),
    (lambda x, y, v, c: ne.group_norm(x, 2, sum_activation="relu"), "xs"),
    (lambda x, y, v, c: ne.group_norm(x, 2, residual=y, sum_activation="relu"), "xrs"),
    (lambda x, y, v, c: ne.group_norm(x, 2, residual=y, sum_activation="silu"), "xys"),
    (lambda x, y, v, c: ne.layer_norm(x, 3), "x"),
    (lambda x, y, v, c: ne.add_rms_norm(x, y, 3)[1], "r"),
]


@pytest.mark.parametrize("call, expected", SAVED)
def test_only_what_is_needed_is_saved(call, expected, device):
    inputs, saved = (*leaves(device), randn((2, 4, 3), device=device)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        result = call(*inputs)
    names = {t.data_ptr(): name for t, name in zip([*inputs, result], "xyvcr", strict=True)}
    assert "".join(names.get(t.data_ptr(), "s" if t.dim() == 1 else "?") for t in saved) == expected


def test_a_changed_input_is_noticed(device):
    x, y, _ = leaves(device)
    result = ne.activation_sum(x, y, "silu")
    with torch.no_grad():
        x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@each_call
def test_autocast_with_float32_parameters(call, device):
    x, y, vector, matrix = leaves(device, torch.float32, [(2, 8, 8), (2, 8, 8), (8,), (8, 8)])
    with torch.autocast(device, torch.bfloat16):
        inputs = x @ matrix, y @ matrix, vector
        result = call(ne, *inputs)
    assert result.dtype == torch.bfloat16
    assert_same_gradients(result, call(formulas, *inputs), inputs[::2])


@each_call
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(call, reentrant, device):
    inputs = leaves(device)
    checkpoint(lambda *inputs: call(ne, *inputs), *inputs, use_reentrant=reentrant).sum().backward()
    expected = torch.autograd.grad(call(formulas, *inputs).sum(), inputs, allow_unused=True)
    torch.testing.assert_close(tuple(x.grad for x in inputs), expected)
