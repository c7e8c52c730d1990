"""Each rule of `fuse`: the same answers, from the expected kernels."""

import math
import operator

import pytest
import torch
import torch.nn.functional as F
from emulated_cuda import use_gpu_rules
from fusing import (
    C,
    Parts,
    assert_alike,
    assert_same_answers,
    batch_norm,
    fuse_and_check,
    images,
    kernels_of,
)
from torch import nn
from torchvision.ops import FrozenBatchNorm2d, StochasticDepth

import torch_naryeltwise as ne


def gate(x):
    return x.mean((2, 3), keepdim=True)


def block(m, x):
    out = m.bn(m.a(x))
    out += x
    return m.relu(out)


def add_to_slice(m, x):
    out = m.bn(m.a(x))
    out[:, 0:3] += m.narrow(x)
    return out.relu()


def assign_slice(m, x):
    out, y = m.a(x), m.narrow(x)
    out[:, : y.size(1), :, :] = y + out[:, : y.size(1), :, :]
    return out


def add_through_view(m, x):
    out = m.a(x)
    out[:, :3].add_(m.narrow(x))
    return out


def rejoin(m, x):
    out = m.bn(m.a(x))
    return torch.cat([out[:, :3] + m.narrow(x), out[:, 3:]], dim=1)


def pad_with_cat(m, x):
    y = m.narrow(x)
    return m.bn(x) + torch.cat((y, y.new_zeros(y.size(0), C - 3, y.size(2), y.size(3))), 1)


def pad_with_zeros(m, x):
    y = m.narrow(x)
    zeros = torch.zeros(y.size(0), C - 3, y.size(2), y.size(3), device=x.device)
    return m.a(x) + torch.cat((y, zeros), 1)


def self_gated(function):
    return lambda m, x: (lambda y: y * function(y))(m.bn(x))


def functional_batch_norm(m, x):
    return F.batch_norm(x, m.bn.running_mean, m.bn.running_var, bias=m.bn.bias).relu()


def standardized_conv(m, x):
    weight = m.a.weight - m.a.weight.mean((1, 2, 3), keepdim=True)
    return F.conv2d(x, weight * 0.5, m.gamma, padding=1).tanh()


def yolo_head(m, x):
    boxes, scores = m.a(x).flatten(2).split((3, 5), 1)
    return torch.cat([boxes * m.gamma[:3, None], scores.sigmoid()], 1)


def gelu_of_gpt2(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def factored_gelu(x, cubic=0.044715):
    return x * 0.5 * (1.0 + (0.79788456 * x * (1 + cubic * x * x)).tanh())


def gelu_by_erf(x):
    return x * (torch.erf(x / math.sqrt(2)) + 1) / 2


def weighted(combine):
    return lambda m, x: gate(F.silu(combine([m.a(x), m.b(x), x], m.gamma[:3].abs())))


def divided_last(xs, w):
    return (w[0] * xs[0] + w[1] * xs[1] + w[2] * xs[2]) / (w.sum() + 1e-4)


def stacked(xs, w):
    terms = [x * w[i] / (w.sum() + 1e-4) for i, x in enumerate(xs)]
    return torch.sum(torch.stack(terms, dim=-1), dim=-1)


def gated_halves(x):
    value, gate = x.chunk(2, 1)
    return value, F.gelu(gate)


def ssd_norm(m, x):
    x = torch.div(x, x.pow(2).sum(dim=1, keepdim=True).sqrt() + 0.5)
    return m.gamma.unsqueeze(0).unsqueeze(2).unsqueeze(3).expand_as(x) * x


def layer_norm_of_channels(m, x):
    mean = x.mean(1, keepdim=True)
    x = (x - mean) / torch.sqrt((x - mean).pow(2).mean(1, keepdim=True) + 0.1)
    return m.gamma[:, None, None] * x + m.bn.bias[:, None, None]


ONE_SUM, TWO_SUMS, SHORTCUT = {"fused_sum": 1}, {"fused_sum": 2}, {"shortcut": 1}
# Arithmetic on weights that is no formula of vectors runs as the model spells it.
RULES = {
    "bias": (lambda m, x: m.biased(x).relu(), ONE_SUM),
    "lone bias": (lambda m, x: m.biased(x), {}),
    "lone activation": (lambda m, x: m.a(x).relu(), {"relu": 1}),
    "bias and norm": (lambda m, x: m.bn(m.biased(x)), ONE_SUM),
    "norm and scale": (lambda m, x: m.bn(m.a(x)) * 0.5 + 1, ONE_SUM),
    "lone norm": (lambda m, x: m.bn(x), ONE_SUM),
    "two norms in a row": (lambda m, x: m.bn2(m.bn(x)), ONE_SUM),
    "functional norm": (functional_batch_norm, ONE_SUM),
    "residual block": (block, ONE_SUM),
    "branches": (lambda m, x: F.relu(m.bn(m.a(x)) + m.bn2(m.biased(x)) + m.bn(x)), ONE_SUM),
    "norm of a sum": (lambda m, x: m.bn(m.biased(x) + x).relu_(), TWO_SUMS),
    "activation, then add": (lambda m, x: F.mish(m.bn(x)) + x, ONE_SUM),
    "two activations": (lambda m, x: m.bn(x).mul(3).relu().sigmoid(), ONE_SUM),
    "three activations": (lambda m, x: m.bn(x).relu().tanh().sigmoid() * 2, TWO_SUMS),
    "norm after activation": (lambda m, x: m.bn(m.biased(x).relu()), TWO_SUMS),
    "signs": (lambda m, x: torch.sub(-m.a(x), m.biased(x), alpha=2).add(x, alpha=-3), ONE_SUM),
    "numbers": (lambda m, x: (1 - F.relu6(x + 2) / 6 - m.a(x)) * 2, ONE_SUM),
    "python's sum": (lambda m, x: sum([m.a(x), m.b(x), m.c(x)]) / 3, ONE_SUM),
    "layer scale": (lambda m, x: x + m.gamma.view(-1, 1, 1) * m.biased(x), ONE_SUM),
    "constants": (lambda m, x: (m.shift - x) / (m.shift.abs() + 1), ONE_SUM),
    "vector along the width": (lambda m, x: (x.transpose(1, 3) * m.gamma).relu(), ONE_SUM),
    "gate": (lambda m, x: (m.biased(gate(x)).sigmoid() * m.a(x) * 2 + x).relu(), TWO_SUMS),
    "gate in place": (lambda m, x: m.a(x).mul_(gate(x)).sub_(x), ONE_SUM),
    "one value twice": (lambda m, x: (lambda y: (y + y).relu())(m.biased(x)), ONE_SUM),
    "broadcast term": (lambda m, x: (m.bn(gate(x)) + x).relu(), ONE_SUM),
    "swish": (self_gated(torch.sigmoid), ONE_SUM),
    "hard swish": (self_gated(F.hardsigmoid), ONE_SUM),
    "hard swish by relu6": (self_gated(lambda y: F.relu6(y + 3.0, True) / 6), ONE_SUM),
    "hard swish, divided last": (lambda m, x: (lambda y: y * F.relu6(y + 3) / 6)(m.bn(x)), ONE_SUM),
    "hard gate": (lambda m, x: x * F.relu6(m.biased(gate(x)) + 3).div_(6), TWO_SUMS),
    "mish": (self_gated(lambda y: F.softplus(y).tanh()), ONE_SUM),
    "gelu of GPT-2": (lambda m, x: gelu_of_gpt2(m.bn(x)), ONE_SUM),
    "factored gelu": (lambda m, x: factored_gelu(m.biased(x)) + x, ONE_SUM),
    "gelu by erf": (lambda m, x: gelu_by_erf(m.bn(x)), ONE_SUM),
    "a slope for each channel": (lambda m, x: F.prelu(m.a(x), m.gamma), {"shortcut": 1}),
    "norm, then slopes": (lambda m, x: m.c(F.prelu(m.bn(m.biased(x)), m.gamma)), {"shortcut": 1}),
    "one slope": (lambda m, x: F.prelu(m.bn(x), m.gamma[:1]), {"shortcut": 1}),
    "geglu": (lambda m, x: operator.mul(*gated_halves(m.a(x))), {"_gated_unit": 1}),
    "ssd's norm": (ssd_norm, {"normalize_bbox": 1}),
    "ssd's norm, weight first": (
        lambda m, x: m.shift * x / (x.pow(2).sum(1, keepdim=True).sqrt() + 0.5),
        {"normalize_bbox": 1},
    ),
    "eps inside the root": (
        lambda m, x: x / ((x * x).sum(-1, keepdim=True) + 0.5).sqrt(),
        {"normalize_bbox": 1},
    ),
    "by Tensor.norm": (lambda m, x: x / (x.norm(dim=1, keepdim=True) + 0.5), {"normalize_bbox": 1}),
    "sam's layer norm": (layer_norm_of_channels, {"layer_norm": 1}),
    "even padding": (lambda m, x: m.bn(m.a(F.pad(x, (2, 2, 1, 1)))), ONE_SUM),
    "uneven padding": (
        lambda m, x: m.narrow(F.pad(F.silu(m.bn(x)), (0, x.shape[2] % 2, 1, 2), value=3.0)),
        {"fused_sum": 1, "fill": 1},
    ),
    "quick gelu": (lambda m, x: (y := m.a(x)) * torch.sigmoid(1.702 * y), ONE_SUM),
    "a factor of 1": (lambda m, x: F.dropout(m.a(x) / 1.0, 0.5, False), {}),
    "our own activation": (
        lambda m, x: ne.fused_sum([x], activation=ne.Activation("leaky_relu", slope=0.1)) * 2 + 1,
        {"fused_sum": 2},
    ),
    "lone mish": (lambda m, x: F.mish(m.a(x)), ONE_SUM),
    "weights divided first": (
        weighted(lambda xs, w: sum(w[i] / w.sum() * x for i, x in enumerate(xs))),
        ONE_SUM | {"abs": 1, "sum": 3},
    ),
    "weights divided last": (weighted(divided_last), ONE_SUM | {"abs": 1, "sum": 1}),
    "stack of weighted terms": (weighted(stacked), ONE_SUM | {"abs": 1, "sum": 3}),
    "weighted stack": (
        weighted(lambda xs, w: (torch.stack(xs, -1) * w.softmax(0)).sum(-1)),
        ONE_SUM | {"abs": 1, "_softmax": 1},
    ),
    "mean of a stack": (lambda m, x: gate(torch.stack([m.bn(x), m.a(x), x]).mean(0)), ONE_SUM),
    "dropout": (lambda m, x: F.dropout(m.bn(x), 0.5, m.training) + x, ONE_SUM),
    "standardized weight": (standardized_conv, ONE_SUM | {"sub": 1, "mul": 1}),
    "+= on a slice": (add_to_slice, SHORTCUT),
    "assigned slice": (assign_slice, SHORTCUT),
    "add_ on a slice": (add_through_view, SHORTCUT),
    "rejoined slices": (rejoin, SHORTCUT),
    "padding": (
        lambda m, x: F.relu(F.pad(m.narrow_bn(m.narrow(x)), (0, 0, 0, 0, 0, 5)) + m.bn(x) + x),
        SHORTCUT,
    ),
    "cat with zeros": (pad_with_cat, SHORTCUT),
    "cat with zeros of a fixed type": (pad_with_zeros, SHORTCUT),
    "norm of a shortcut": (lambda m, x: m.bn2(rejoin(m, x)), SHORTCUT | ONE_SUM),
    "gate beside a shortcut": (lambda m, x: rejoin(m, x) + gate(x), SHORTCUT | ONE_SUM),
    "padding in front": (
        lambda m, x: m.bn(x) + F.pad(m.narrow(x), (0, 0, 0, 0, 2, 3)),
        ONE_SUM | {"constant_pad_nd": 1},
    ),
    "max": (lambda m, x: torch.max(torch.maximum(m.a(x), x), m.b(x).max(m.shift)), {"eltwise": 1}),
    "min": (lambda m, x: m.a(x).minimum(x).min(gate(x)), {"eltwise": 1}),
    "max of min": (lambda m, x: m.a(x).minimum(x).maximum(m.b(x)), {"minimum": 1, "maximum": 1}),
    "mul": (lambda m, x: x * gate(x) * m.a(x), {"eltwise": 1}),
    "normalize": (lambda m, x: m.gamma.view(1, -1, 1, 1) * F.normalize(x), {"normalize_bbox": 1}),
    "normalize, p=1": (lambda m, x: F.normalize(x, 1, -1) * 20, {"normalize_bbox": 1}),
    "weight across the norm": (
        lambda m, x: F.normalize(x, dim=2) * m.shift,
        {"normalize_bbox": 1} | ONE_SUM,
    ),
    "yolo head": (yolo_head, TWO_SUMS),
    "cat of a ready part": (
        lambda m, x: torch.cat([x, m.bn(x).relu()], 1),
        ONE_SUM | {"copy": 1},
    ),
    "cat of every op": (
        lambda m, x: torch.cat([rejoin(m, x), F.normalize(x), x * gate(x) * x.mean()], dim=-2),
        SHORTCUT | {"normalize_bbox": 1, "eltwise": 1},
    ),
    "cat of one part twice": (
        lambda m, x: torch.cat([m.bn(x).relu()] * 2),
        ONE_SUM | {"cat": 1},
    ),
}


# cuDNN does not add a bias in its convolution's kernel, so on CUDA these have one more sum.
LEFT_WITH_A_BIAS = ("lone bias", "one value twice")


@pytest.mark.parametrize("has_gpu_rules", [False, True])
@pytest.mark.parametrize("name", RULES)
def test_rule(name, has_gpu_rules, device, monkeypatch):
    if has_gpu_rules:
        use_gpu_rules(monkeypatch, device)
    function, kernels = RULES[name]
    if (has_gpu_rules or device == "cuda") and name in LEFT_WITH_A_BIAS:
        kernels = {"fused_sum": kernels.get("fused_sum", 0) + 1}
    model = Parts(function)
    fused = fuse_and_check(model, device)
    x = images(device)
    if name != "yolo head":  # whose flatten copies channels_last
        x = x.to(memory_format=torch.channels_last)
    found = kernels_of(fused, x)
    found.pop("clone", None)
    if name == "cat of a ready part" and device == "cuda":
        found["copy"] = found.pop("eltwise")
    assert found == kernels
    with torch.autocast(device, torch.bfloat16), torch.no_grad():
        found, expected = fused(x), model(x)
    assert found.dtype == expected.dtype
    assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: factored_gelu(x, cubic=0.0447),
        lambda m, x: x * F.softplus(x, beta=2).tanh(),
        lambda m, x: torch.ops.aten.elu.default(m.bn(x), 1.5, 2.0),
        lambda m, x: 0.5 * x * (1 + torch.erf(m.a(x) * 0.5**0.5)),
        lambda m, x: (lambda t: 0.5 * x * (1 + t) + t)(torch.erf(x * 0.5**0.5)),
        lambda m, x: (1 + torch.erf(x.mul_(0.5**0.5))) * x * 0.5,
        lambda m, x: (torch.stack([x, m.a(x)], 1) * m.gamma[:2].view(2, 1, 1, 1)).sum(2),
        lambda m, x: torch.stack([x, m.a(x)]).sum(0, keepdim=True),
        lambda m, x: torch.stack([x.mean(), x.std()]).mean(0),
        lambda m, x: torch.stack([x * k for k in range(32)]).mean(0),
        lambda m, x: (lambda pair: x.relu_() + pair.sum(0))(torch.stack([x, m.a(x)])),
    ],
)
def test_near_misses_keep_their_meaning(function):
    fuse_and_check(Parts(function))


def test_a_stack_keeps_its_layout_and_its_refusal(device):
    model = Parts(lambda m, x: torch.stack([m.bn(x), x[:2]]).sum(0).relu()).to(device)
    fused = ne.fuse(model, (images(device),))
    x = images(device).to(memory_format=torch.channels_last)
    assert fused(x).stride() == model(x).stride()
    model = Parts(lambda m, x: torch.stack([m.bn(x), x[:1]]).sum(0)).to(device)
    with pytest.raises(RuntimeError, match="stack expects each tensor to be equal size"):
        ne.fuse(model, (images(device, 1),))(x)


def add_in_place(a, b):
    a += b
    return a


IN_PLACE = {
    "a sum": lambda m, x, y: add_in_place(x * 2, y).relu(),
    "a norm": lambda m, x, y: add_in_place(m.bn(x), y).relu(),
    "a convolution": lambda m, x, y: add_in_place(m.bn(m.biased(x)), y).relu(),
    "a group norm": lambda m, x, y: add_in_place(F.group_norm(x, 2), y),
    "a layer norm": lambda m, x, y: F.layer_norm(add_in_place(x.clone(), y).mT, [4]),
    "a slice": lambda m, x, y: add_in_place(m.bn(x)[:, :2], y[:, -2:]),
    "padding": lambda m, x, y: add_in_place(F.pad(x[:, :2], (0, 0, 0, 0, 0, C - 2)), y),
    "a part of a cat": lambda m, x, y: torch.cat([add_in_place(m.bn(x), y), x.tanh() + 1], 1),
    "an RMS norm": lambda m, x, y: (y.pow(2).mean(-1, keepdim=True) + 1e-3).rsqrt().mul_(y),
    "a chain": lambda m, x, y: (x * x).mul_(y),
    "an unused result": lambda m, x, y: (add_in_place(m.bn(x), y), x)[1],
}


class TwoInputs(Parts):
    def forward(self, x, y):
        return self.function(self, x, y)


@pytest.mark.parametrize("name", IN_PLACE)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_an_in_place_call_never_widens_its_target(name, layout, device, gpu_rules):
    model = TwoInputs(IN_PLACE[name]).to(device, memory_format=layout)
    narrow, wide = (torch.randn(4, C, 4, n).to(device, memory_format=layout) for n in (1, 2))
    for x in (narrow, wide):
        fused = ne.fuse(model, (x, narrow.clone() if name == "an RMS norm" else x.clone()))
        for _ in range(2):
            with pytest.raises(RuntimeError, match="doesn't match the broadcast shape"):
                fused(narrow, wide)
        assert_alike(fused, model, wide, narrow)


@pytest.mark.parametrize("sign, divisor", [(-1, 3e-7), (1, 3e-7), (-1, 1.1)])
def test_a_weighted_difference_is_not_multiplied_out(sign, divisor):
    weights = nn.Parameter(torch.tensor([1.0, sign, divisor]))
    model = Parts(lambda m, x: (m.w[0] * x + m.w[1] * x.flip(0)) / m.w[2], w=weights)
    x = torch.full((2, C, 3, 3), 123456.7)
    x[0] = x[0].nextafter(x[0] + 1) * -sign
    torch.testing.assert_close(ne.fuse(model, (x,))(x), model.double()(x.double()).float())


ACTIVATIONS = [nn.ReLU(True), nn.ReLU6(), nn.SiLU(True), nn.Mish(), nn.GELU(), nn.GELU("tanh")]
ACTIVATIONS += [nn.Hardswish(True), nn.Hardsigmoid(), nn.LeakyReLU(0.2, True), nn.Hardtanh(-2, 1)]
ACTIVATIONS += [nn.Tanh(), nn.Sigmoid(), F.relu, F.relu_, torch.relu_, F.relu6, F.silu, F.mish]
ACTIVATIONS += [F.gelu, F.hardswish, F.hardsigmoid, F.hardtanh, F.leaky_relu, torch.sigmoid_]
ACTIVATIONS += [nn.ELU(0.5, True), F.elu, F.elu_, nn.Softplus(2, 3), F.softplus]
ACTIVATIONS += [
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: F.leaky_relu(x, 0.3, inplace=True),
    lambda x: F.leaky_relu_(x, 0.3),
    lambda x: x.clamp(min=0),
    lambda x: torch.clamp(x, max=0.5),
    lambda x: x.clamp_(-1, 0.5),
    lambda x: x.tanh_(),
    lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_spelling_of_an_activation(activation):
    fused = fuse_and_check(Parts(lambda m, x: m.act(m.bn(x) * 3), act=activation))
    assert kernels_of(fused, images()) == ONE_SUM


def frozen():
    norm = FrozenBatchNorm2d(C)
    norm.load_state_dict(batch_norm().state_dict())
    return norm


@pytest.mark.parametrize(
    "make",
    [
        frozen,
        lambda: batch_norm(affine=False),
        lambda: batch_norm(kind=nn.SyncBatchNorm),
        lambda: nn.ConvTranspose2d(C, C, 1, groups=2),
        lambda: nn.Sequential(nn.ConvTranspose2d(C, C, 1), batch_norm()),
        lambda: nn.Sequential(
            batch_norm(), nn.Dropout(), nn.Identity(), StochasticDepth(0.5, "row")
        ),
    ],
)
def test_other_modules_before_an_add(make, device):
    fused = fuse_and_check(Parts(lambda m, x: m.part(x) + x, part=make()), device)
    assert kernels_of(fused, images(device)) == ONE_SUM


@pytest.mark.parametrize(
    "layer, kind, shape",
    [
        (nn.Linear(C, C), nn.BatchNorm1d, (C, C)),
        (nn.Conv1d(C, C, 1), nn.BatchNorm1d, (C, C, C)),
        (nn.Conv3d(C, C, 1), nn.BatchNorm3d, (2, C, 3, C, C)),
    ],
)
def test_other_ranks(layer, kind, shape):
    model = nn.Sequential(layer, batch_norm(kind=kind), nn.SiLU()).eval()
    x = torch.randn(shape)
    fused = ne.fuse(model, (x,)).to(memory_format=torch.channels_last_3d)
    assert kernels_of(fused, x)["fused_sum"] == 1
    torch.testing.assert_close(fused(x), model.double()(x.double()).float())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_cat_keeps_pytorchs_layout(layout, device):
    model = Parts(lambda m, x: torch.cat([m.bn(x), x[:, :3].sigmoid()], 1)).to(device)
    x = images(device).to(memory_format=layout)
    assert ne.fuse(model, (images(device),))(x).stride() == model(x).stride()


def normalized_pixels(y):
    return F.layer_norm(y.permute(0, 2, 3, 1), (C,))


@pytest.mark.parametrize(
    ("function", "is_taken"),
    [
        (lambda m, x: normalized_pixels(m.biased(x)), True),
        (lambda m, x: F.rms_norm(torch.permute(m.biased(x), [0, 2, 3, 1]), (C,), m.gamma), True),
        (lambda m, x: (lambda y: (normalized_pixels(y), y))(m.biased(x)), False),
    ],
)
def test_a_bias_before_a_norm_of_each_pixel(function, is_taken, device, gpu_rules, pytorch_layers):
    model = Parts(function).to(device, memory_format=torch.channels_last)
    fused = fuse_and_check(model, device)
    assert ("fused_sum" not in kernels_of(fused, images(device))) == is_taken


@pytest.mark.parametrize("p, eps", [(2, 1e-12), (1, 1e-12), (2, 0.3), (2, 1e-30), (1, 0.0)])
def test_normalize_at_every_norm(p, eps, device):
    model = Parts(lambda m, x: m.shift * F.normalize(x, p, eps=eps)).to(device)
    fused = ne.fuse(model, (images(device),))
    for size in (0, 1e-3, 0.3, 1, 1.2, 10, 1e3) if eps > 1e-20 else (1e-15, 1):
        for layout in (torch.contiguous_format, torch.channels_last):
            x = (
                F.normalize(images(device), p).to(memory_format=layout)
                * size
                * (eps if eps > 1e-20 else 1)
            )
            assert_same_answers(fused, model, x)
    assert kernels_of(fused, x) == {"normalize_bbox": 1}
