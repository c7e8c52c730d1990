"""On a GPU an NCHW model runs in channels_last, and no reader can tell. The CPU's cases use the
GPU's rules."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
from compiling import check_training
from fusing import C, Parts, assert_same_answers, images, order_of
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torch_naryeltwise as ne
from bench.models.zoo import randomize
from fuse.test_drawn import check as check_drawn_model
from torch_naryeltwise._fusion.ops import channels_last


@pytest.fixture(autouse=True)
def turning(gpu_rules, exact_convolutions, monkeypatch):
    """Also without TF32, so that the results can be compared closely."""
    monkeypatch.setattr(channels_last, "has_tensor_cores_for", lambda dtype: dtype.itemsize < 8)
    monkeypatch.setattr(channels_last, "_FEWEST_ELEMENTS_IN_TRAINING", 0)


class Layouts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("convolution", "avg_pool2d"):
            maps = [x for x in args[:2] if torch.is_tensor(x) and x.shape[2:].numel() > 1]
            self.seen += [x.is_contiguous(memory_format=torch.channels_last) for x in maps]
        return func(*args, **kwargs or {})


def trunk(m, x):
    return m.c(F.silu(m.b(m.relu(m.bn(m.a(x)) + x)))) + m.a(m.biased(x).tanh())


def through_a_view(m, x):
    y = trunk(m, x)
    y.flatten(2)[:, 0] += 1
    return m.a(y)


def onto_the_input(m, x):
    x += trunk(m, x)
    return m.b(x), x


def with_a_slice(m, x):
    y = trunk(m, x)
    return y, y[:, 2:], m.b(y)


ENDINGS = {
    "a map": trunk,
    "a map and its slice": with_a_slice,
    "a view": lambda m, x: trunk(m, x).view(len(x), -1),
    "a view that is read": lambda m, x: trunk(m, x).view(len(x), C, -1).softmax(1),
    "a write through a view": through_a_view,
    "a write into the input": onto_the_input,
    "a mean": lambda m, x: F.adaptive_avg_pool2d(trunk(m, x), 1),
    "rows": lambda m, x: (
        F.layer_norm(trunk(m, x).permute(0, 2, 3, 1), (C,)).permute(0, 3, 1, 2) + x
    ),
    "halves": lambda m, x: torch.cat([*trunk(m, x).chunk(2, 1)[::-1], x], 1),
    "an unknown call": lambda m, x: m.a(trunk(m, x).roll(1, 2)),
    "a comparison": lambda m, x: trunk(m, x) > 100,
    "a group norm": lambda m, x: m.a(F.group_norm(trunk(m, x), 2).relu_()),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_the_caller_gets_the_models_layouts(name, device):
    model = Parts(ENDINGS[name]).to(device)
    fused = ne.fuse(model, (images(device),))
    with Layouts() as layouts:
        fused(images(device))
    assert all(layouts.seen) and "fell back" not in ne.explain(fused)
    others = [images(device, 1, 1), images(device, 3, 9)[:, :, 1:]]
    others += [images(device).to(memory_format=torch.channels_last)] * ("view" not in name)
    for x in (images(device), *others):
        assert_same_answers(fused, model, x)
        found, expected = (tree_leaves(m(x.clone())) for m in (fused, model))
        assert list(map(order_of, found)) == list(map(order_of, expected))
    assert all(x.is_contiguous() for x in fused.state_dict().values())


@pytest.mark.parametrize("name", ["a map", "a view that is read", "rows", "halves", "a group norm"])
def test_training(name, device):
    check_training(Parts(ENDINGS[name]).to(device).train(), images(device), images(device, 3, 4))


def test_an_inputs_gradient_has_its_layout(device):
    model, x = Parts(trunk).to(device).train(), images(device).requires_grad_()
    model.compile(backend="naryeltwise")
    gradients = torch.autograd.grad(model(x).square().sum(), [x, model.b.weight])
    assert all(gradient.is_contiguous() for gradient in gradients)


def test_a_padded_average_that_trains_stays_in_nchw(device):
    model = Parts(lambda m, x: trunk(m, F.avg_pool2d(trunk(m, x), 3, 1, 1))).to(device).train()
    twin, x = copy.deepcopy(model), images(device)
    twin.compile(backend="naryeltwise")
    twin(x).square().sum().backward()
    model.cpu().double()(x.cpu().double()).square().sum().backward()
    found, expected = twin.b.weight.grad.cpu(), model.b.weight.grad
    assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(("channels", "window"), [(3, 7), (40, 3), (5, (1, 2))])
def test_weights_are_turned_in_the_derivation(channels, window, device, dtype):
    first = nn.Conv2d(channels, 16, window), nn.BatchNorm2d(16), nn.ReLU()
    layers = *first, nn.Conv2d(16, 16, 3), nn.SiLU(), nn.ConvTranspose2d(16, 8, 2), nn.Flatten()
    x = torch.randn(2, channels, 12, 11)
    model = randomize(nn.Sequential(*layers), x).to(device, dtype)
    x = x.to(device, dtype)
    fused, exact = ne.fuse(model, (x,)), copy.deepcopy(model).double()(x.double())
    assert (fused(x) - exact).norm() < 20 * torch.finfo(dtype).eps * exact.norm()


@pytest.mark.parametrize("name", ["resnet10t", "convnext_atto", "mobilevit_xxs", "ghostnet_050"])
def test_models(name, device):
    x = torch.randn(2, 3, 64, 64)
    model = randomize(timm.create_model(name, features_only=True), x).to(device)
    fused, x = ne.fuse(model, (x.to(device),)), x.to(device)
    assert_same_answers(fused, model, x, 1e-3)
    assert list(map(order_of, fused(x))) == list(map(order_of, model(x)))
    with Layouts() as layouts:
        fused(x)
    assert sum(layouts.seen) > 0.9 * len(layouts.seen)


def test_drawn_models(device, monkeypatch):
    monkeypatch.setattr(channels_last._Turning, "count_copies", lambda turning: -1)
    monkeypatch.setattr(channels_last, "_FEWEST_CHANNELS", 1)
    for seed in range(100):
        check_drawn_model(seed, device)
