"""Training mode and gradients on a fused model are PyTorch's."""

import copy
import warnings
from functools import partial

import pytest
import torch
from fusing import C, Parts, assert_alike, assert_same_answers, images, sums_in, units, with_block
from torch import nn
from torch.autograd import forward_ad
from torch.optim import swa_utils
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torch_naryeltwise as ne

pytestmark = pytest.mark.usefixtures("exact_convolutions")


def assert_close(found, exact):
    torch.testing.assert_close(found, exact, rtol=1e-4, atol=1e-4, check_dtype=False)


def test_a_plain_call_records_nothing_and_is_fused(device):
    fused, x = ne.fuse(units().to(device), (images(device),)), images(device)
    assert not fused(x).requires_grad and not any(p.requires_grad for p in fused.parameters())
    assert sums_in(fused, x) == 3
    with torch.no_grad():
        assert sums_in(fused.requires_grad_(), x.requires_grad_()) == 3


def test_training_mode_runs_the_models_own_code_and_warns_once(device):
    model, batches = units().to(device), [images(device) + i for i in range(3)]
    fused, exact = ne.fuse(model, (batches[0],)), copy.deepcopy(model).double()
    with pytest.warns(UserWarning, match=r"is not fused until eval\(\)") as warned:
        assert_close(fused.train()(batches[0]), exact.train()(batches[0].double()))
        assert all(module.training for module in fused.modules())
        assert "it is in training mode" in ne.explain(fused)
        swa_utils.update_bn(batches, fused.eval())
    swa_utils.update_bn([x.double() for x in batches], exact.eval())
    assert len(warned) == 1 and warned[0].filename == __file__
    assert_close(fused.state_dict(), exact.state_dict())
    assert_same_answers(fused, exact, batches[0], 1e-4)
    assert sums_in(fused, batches[0]) == 3 and "fell back" not in ne.explain(fused)


@pytest.mark.filterwarnings("ignore:fuse")
@pytest.mark.parametrize("part", ["", "1"])
def test_monte_carlo_dropout(part):
    model, x = nn.Sequential(units(), nn.Dropout(), units()).eval(), images()
    fused, results = ne.fuse(model, (x,)), []
    for contender in (fused, model):
        torch.manual_seed(0)
        contender.get_submodule(part).train()
        results.append([contender(x) for _ in range(3)])
    assert_close(*results)
    assert not torch.allclose(*results[0][:2])


@pytest.mark.filterwarnings("ignore:fuse")
def test_a_fused_teacher_follows_its_parent():
    parent = nn.ModuleDict({"teacher": ne.fuse(units(), (images(),))}).train()
    assert parent["teacher"][1].training and not sums_in(parent["teacher"], images())
    assert sums_in(parent["teacher"].eval(), images()) == 3


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_a_perceptual_loss_has_its_gradient(cuda_graphs, device):
    model = units().to(device)
    fused = ne.fuse(model, (images(device),), cuda_graphs=cuda_graphs)
    x = images(device).requires_grad_()
    wide = x.detach().double().requires_grad_()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        (fused(x).sum() + x.sum()).backward()
    (model.double()(wide).sum() + wide.sum()).backward()
    assert_close(x.grad, wide.grad)


@pytest.mark.parametrize("name", ["a.weight", "block.0.1.bias", "gru.weight_ih_l0", "gain"])
def test_a_weight_that_requires_grad_gets_it(name):
    def function(m, x):
        return m.gru(m.block(m.a(x)).flatten(2).mT)[0] * m.gain

    model = with_block(function, gru=nn.GRU(C, C), gain=torch.ones(C))
    fused, exact, x = ne.fuse(model, (images(),)), copy.deepcopy(model).double(), images()
    ours, theirs = (
        (m.gain if name == "gain" else m.get_parameter(name)).requires_grad_()
        for m in (fused, exact)
    )
    for batch in [2, *range(1, 31)]:
        fused(images(batch=batch))
    fused(x).sum().backward(), exact(x.double()).sum().backward()
    assert_close(ours.grad, theirs.grad)
    with torch.no_grad():
        assert sums_in(fused, x) >= 1 and "too often" not in ne.explain(fused)


@pytest.mark.parametrize("through", ["fuse", "the back end"])
def test_a_selective_checkpoint_keeps_the_convolutions_results(through, device):
    model, x = units().to(device).requires_grad_(False), images(device)
    frozen = (
        ne.fuse(model, (x,)) if through == "fuse" else torch.compile(model, backend="naryeltwise")
    )
    keep = partial(create_selective_checkpoint_contexts, [torch.ops.aten.convolution.default])
    gain = torch.ones((), device=device, requires_grad=True)
    checkpoint(lambda x: frozen(x) * gain, x, use_reentrant=False, context_fn=keep).sum().backward()
    assert_close(gain.grad, copy.deepcopy(model).double()(x.double()).sum())


def test_forward_mode_gets_its_tangent():
    model, (x, tangent) = units(), torch.randn(2, 2, C, 5, 5)
    fused = ne.fuse(model, (x,))
    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(fused(forward_ad.make_dual(x, tangent))).tangent
    assert_close(found, torch.func.jvp(model.double(), (x.double(),), (tangent.double(),))[1])


def ask_for_the_mode(m, x):
    with torch.no_grad():
        inner = 3 if torch.is_grad_enabled() else 5
    return m.bn(x).relu() * (2 if torch.is_grad_enabled() else 1) + inner


def test_code_that_asks_whether_gradients_are_on():
    model, x = Parts(ask_for_the_mode), images()
    fused = ne.fuse(model, (x,))
    for is_on in (True, False, True, False):
        with torch.set_grad_enabled(is_on):
            assert_close(fused(x), model(x))
            assert sums_in(fused, x) >= 1 and torch.is_grad_enabled() == is_on


def test_a_tensor_that_the_call_makes_require_grad():
    model = Parts(lambda m, x: m.bn(x).relu() * torch.ones(1, requires_grad=True))
    fused = ne.fuse(model, (images(),))
    assert fused(images()).requires_grad
    assert_alike(fused, model, images())
