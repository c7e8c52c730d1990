import copy
import pickle

import formulas
import pytest
import torch
import torch.nn.functional as F
from formulas import assert_matches, assert_same_gradients
from networks import twins
from views import randn

import torch_naryeltwise as ne

# (module, its formula of x and y, its state dict's shapes, part of how it prints)
MODULES = [
    (lambda: ne.nn.Eltwise("Max"), torch.maximum, {}, "Eltwise(op='Max')"),
    (lambda: ne.nn.Eltwise(coeffs=[2, -1]), lambda x, y: 2 * x - y, {}, "coeffs=[2, -1]"),
    (lambda: ne.nn.Eltwise(coeffs=torch.ones(2)), torch.add, {"coeffs": (2,)}, "tensor[2]"),
    (
        lambda: ne.nn.Shortcut(
            torch.nn.Parameter(torch.ones(2, 4)), activation=torch.nn.LeakyReLU(0.1)
        ),
        lambda x, y: F.leaky_relu(x + y, 0.1),
        {"coeffs": (2, 4)},
        "activation=Activation('leaky_relu', slope=0.1)",
    ),
    (lambda: ne.nn.ActivationSum("mish"), lambda x, y: F.mish(x) + y, {}, "inplace=False"),
    (lambda: ne.nn.WeightedSum(2), lambda x, y: (x + y) / 2.0001, {"weight": (2,)}, "num_inputs=2"),
    (
        lambda: ne.nn.WeightedSum(2, eps=0.5),
        lambda x, y: (x + y) / 2.5,
        {"weight": (2,)},
        "eps=0.5",
    ),
    (lambda: ne.nn.WeightedSum(2, 4, None), torch.add, {"weight": (2, 4)}, "num_channels=4"),
]


@pytest.mark.parametrize("make, formula, state, text", MODULES)
def test_modules_compute_print_pickle_and_trace(make, formula, state, text, device):
    module, (x, y) = make().to(device), randn((2, 3, 4, 5), device=device)
    assert text in repr(module)
    assert {name: value.shape for name, value in module.state_dict().items()} == state

    class Parent(torch.nn.Module):
        def forward(self, x, y):
            return self.child(x, y)

    parent = Parent()
    parent.child = module
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    copies = [pickle.loads(pickle.dumps(module)), copy.deepcopy(module)]
    for twin in [module, *copies, torch.fx.symbolic_trace(parent), compiled]:
        assert_matches(twin(x, y), formula(x.double(), y.double()), torch.float32)
    torch.compiler.reset()


@pytest.mark.parametrize("channels", [None, 4])
@pytest.mark.parametrize(
    "normalization, formula",
    [
        (None, lambda w: w),
        ("Softmax", lambda w: w.softmax(0)),
        ("relu", lambda w: w.relu() / (w.relu().sum(0) + 1e-4)),
    ],
)
def test_weighted_sum(channels, normalization, formula, device, dtype):
    module = ne.nn.WeightedSum(3, channels, normalization, "silu").to(device, dtype)
    module.weight.data.normal_()[0].abs_().add_(0.5)
    inputs = [randn((2, 4, 5), dtype, device).requires_grad_() for _ in range(3)]
    exact = formulas.shortcut(inputs, formula(module.weight.double()), activation="silu")
    assert_matches(module(*inputs), exact, dtype)
    assert_same_gradients(module(*inputs), exact, [*inputs, module.weight])


@pytest.mark.parametrize(
    "kind, formula",
    [
        (ne.nn.WeightedSum, lambda x, weight: x * weight / (weight + 1e-4)),
        (ne.nn.NormalizeBBox, formulas.normalize_bbox),
    ],
)
def test_a_weight_is_made_on_its_device_and_in_its_type(kind, formula, device, dtype):
    module, x = kind(1, device=device, dtype=dtype), randn((2, 4, 5), dtype, device)
    torch.testing.assert_close(module.weight, kind(1).weight.to(device, dtype), rtol=0, atol=0)
    exact = formula(x.requires_grad_().double(), module.weight.double())
    assert_matches(module(x), exact, dtype)
    assert_same_gradients(module(x), exact, [x, module.weight])
    assert kind(1, device="meta").weight.is_meta
    with pytest.raises(TypeError, match=rf"{kind.__name__}: dtype must be .* torch\.int64"):
        kind(1, dtype=torch.int64)


def test_a_pickle_without_eps_has_the_default():
    old, (x, y) = ne.nn.WeightedSum(2), randn((2, 3))
    del old.eps
    module = pickle.loads(pickle.dumps(old))
    assert_matches(module(x, y), (x.double() + y) / 2.0001, torch.float32)
    assert repr(module) == repr(ne.nn.WeightedSum(2))


def test_normalize_bbox_loads_an_l2norm_checkpoint(device):
    assert ne.nn.NormalizeBBox().weight.tolist() == [20]
    module, weight = ne.nn.NormalizeBBox(512).to(device), randn((512,), device=device)
    assert module.weight.tolist() == [20] * 512
    module.load_state_dict({"weight": weight})
    x = randn((2, 512, 3, 3), device=device)
    exact = weight[:, None, None] * F.normalize(x.double())
    assert_matches(pickle.loads(pickle.dumps(module))(x), exact, torch.float32)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: ne.nn.WeightedSum(0), "num_inputs must be at least 1"),
        (lambda: ne.nn.WeightedSum(2, normalization="l1"), "unknown normalization 'l1'"),
        (lambda: ne.nn.WeightedSum(2, eps=-1), "WeightedSum: eps must not be negative"),
        (lambda: ne.nn.WeightedSum(2)(torch.ones(1)), "expected 2 inputs, got 1"),
        (lambda: ne.nn.ActivationSum("selu"), "ActivationSum: unknown activation"),
        (lambda: ne.nn.Eltwise("median"), "unknown op 'median'; known are sum"),
        (lambda: ne.nn.Eltwise("MAX", [1, 2]), "Eltwise: coeffs goes with op 'sum' alone"),
        (lambda: ne.nn.Eltwise("Add", torch.ones(2, 3)), "Eltwise: coeffs must have rank 1,"),
        (lambda: ne.nn.Shortcut([]), "Shortcut: coeffs is empty"),
        (lambda: ne.nn.Shortcut(channels="min"), "Shortcut: unknown channels 'min'"),
        (lambda: ne.nn.NormalizeBBox(p=0), "NormalizeBBox: p must be positive"),
        (lambda: ne.nn.NormalizeBBox(eps=-1), "NormalizeBBox: eps must not be negative"),
        (lambda: ne.nn.NormalizeBBox(start_dim=2, end_dim=1), "start_dim=2 comes after end_dim=1"),
    ],
)
def test_bad_settings(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_an_activation_equals_its_alias():
    assert {ne.Activation("Swish"), ne.Activation("silu")} == {ne.Activation("silu")}
    assert ne.Activation("swish") != ne.Activation("mish")


def test_training_follows_the_plain_twins_loss_curve(device):
    curves = []
    for model in twins(device):
        torch.manual_seed(1)
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
        for _ in range(200):
            image = torch.randn(4, 3, 8, 8).to(model.norm.weight)
            target = image.repeat(1, 3, 1, 1)[:, :8].flip(1).tanh()
            optimizer.zero_grad()
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                loss = F.mse_loss(model(image), target)
                loss.backward()
            optimizer.step()
            losses.append(loss.item())
        curves.append(losses)
    assert curves[0] == pytest.approx(curves[1], rel=1e-3)
    assert curves[0][-1] < curves[0][0] / 5
