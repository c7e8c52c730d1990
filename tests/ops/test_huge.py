"""Indices and offsets beyond 32 bits."""

import pytest
import torch

import torch_naryeltwise as ne

pytestmark = pytest.mark.huge


def assert_all(tensor, value):
    assert [bound.item() for bound in tensor.aminmax()] == [value, value]


def test_a_broadcast_result(device):
    column = (torch.arange(65536, device=device) % 512).half().view(-1, 1)
    row = (torch.arange(32769, device=device) % 511).half().view(1, -1)
    assert_all(ne.eltwise([column, row]).sub_(column).sub_(row), 0)


@pytest.mark.parametrize("count", [2**31 - 1025, 2**31 - 2, 2**31 + 9])
def test_a_dense_input(count, device):
    x = torch.ones(count, dtype=torch.half, device=device)
    x[-1] = 3
    ne.activation_sum_(x, x, "relu")
    assert x[-1] == 6
    assert_all(x[:-1], 2)


def test_a_stride(device):
    x = torch.empty(2**31 + 8, dtype=torch.half, device=device).as_strided((2, 8), (2**31, 1))
    x.copy_(torch.tensor([[3.0], [4.0]]))
    assert ne.eltwise([x, x]).tolist() == [[6] * 8, [8] * 8]
    assert ne.shortcut([x, x[:1]], dim=0).tolist() == [[6] * 8, [4] * 8]
    assert ne.normalize_bbox(x, 5, start_dim=0, out=x).tolist() == [[3] * 8, [4] * 8]


def test_a_narrow_input(device):
    x = torch.ones(1, 3, 2**30, dtype=torch.half, device=device)
    ne.shortcut([x, torch.ones_like(x[:, :2])], out=x)
    assert_all(x[:, :2], 2)
    assert_all(x[:, 2], 1)


@pytest.mark.parametrize("shape", [(2**25 + 1, 64), (1, 46342**2), (33, 16, 2**22)])
def test_a_norm(shape, device):
    x = torch.ones(shape, dtype=torch.half, device=device)
    assert_all(ne.normalize_bbox(x, shape[1] ** 0.5, out=x), 1)


def test_a_gradient(device):
    x = torch.ones(2**21 + 1, 512, dtype=torch.half, device=device, requires_grad=True)
    scale = torch.full((512,), 2.0, device=device, requires_grad=True)
    ne.fused_sum([ne.Term(x, scale)]).backward(x.detach())
    assert_all(x.grad, 2)
    assert_all(scale.grad, 2**21 + 1)


@pytest.mark.parametrize("shape", [(2**19 + 1, 64, 64), (2**25 + 2, 64), (1, 1, 2**31 + 8)])
def test_norms_of_a_mean_and_a_variance(shape, device):
    x = torch.ones(shape, dtype=torch.half, device=device)
    flat = x.view(-1, 2) if len(shape) == 3 else x.view(-1, 2, 64)
    flat[:, 1] = 3
    norms = [lambda x: ne.batch_norm(x, None, None, training=True)]
    norms += [lambda x: ne.group_norm(x, 1), lambda x: ne.layer_norm(x, 64)] * (
        shape[1:] == (64, 64)
    )
    for norm in norms:
        result = norm(x.requires_grad_())
        (grad,) = torch.autograd.grad(result, x, x.detach())
        assert grad.abs_().max() < 1e-3
        assert_all(result.detach().add_(2).sub_(x.detach()), 0)
        del result, grad
