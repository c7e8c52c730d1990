"""Convolutions and linear layers on this package's kernels, with the chains around them.

The CPU checks the rules, and the way on which a call goes where no kernel covers it."""

import copy
import random

import pytest
import timm
import torch
import torch.nn.functional as F
from convolutions import has_dense_kernels
from fusing import C, Parts, batch_norm, images, order_of
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import torch_naryeltwise as ne
from bench.models.zoo import randomize
from torch_naryeltwise._fusion.graph.layers import Layer
from torch_naryeltwise._fusion.ops import layer_site

NHWC = torch.channels_last
pytestmark = pytest.mark.usefixtures("gpu_rules")


@pytest.fixture
def answers(monkeypatch):
    """Whether a kernel took each call of a layer."""
    run, seen = layer_site.LayerCall.by_own_kernel, []

    def run_and_note(*arguments):
        seen.append((result := run(*arguments)) is not None)
        return result

    monkeypatch.setattr(layer_site.LayerCall, "by_own_kernel", run_and_note)
    return seen


def maps(device, *sizes, dtype=torch.half):
    return images(device, *sizes).to(dtype, memory_format=NHWC)


def model_of(function, device, dtype=torch.half):
    layers = {
        "depthwise": nn.Conv2d(C, C, 5, padding=2, groups=C),
        "wide_depthwise": nn.Conv2d(2 * C, 2 * C, 3, padding=1, groups=2 * C),
        "reduce": nn.Conv2d(2 * C, 3, 1),
        "expand": nn.Conv2d(3, 2 * C, 1),
        "project": nn.Conv2d(2 * C, C, 1),
        "wide": nn.Conv2d(C, 2 * C, 1),
        "join": nn.Conv2d(3 * C, C, 1),
        "unpadded": nn.Conv2d(C, C, 3, 2),
        "same": nn.Conv2d(C, C, 3, padding="same", dilation=2),
        "padded": nn.Conv2d(C, C, 1, padding=1),
        "grouped": nn.Conv2d(C, C, 1, groups=2),
        "multiplier": nn.Conv2d(C, 3 * C, 3, groups=C),
        "uneven": nn.Conv2d(C, C, (3, 5), (2, 1), (1, 8), (1, 4), C),
        "linear": nn.Linear(C, C),
        "second": nn.Linear(C, C),
        "norm": nn.LayerNorm(C),
        "wide_bn": batch_norm(3 * C),
    }
    return Parts(function, **layers).to(device, dtype, memory_format=NHWC)


def excited(m, x):
    y = F.silu(m.wide_depthwise(m.wide(x)))
    gate = m.expand(m.reduce(y.mean((2, 3), keepdim=True)).relu()).sigmoid()
    return m.bn2(m.project(y * gate)) + x


def excited_after_a_write(m, x):
    y = m.wide_depthwise(m.wide(x))
    y[:, 0] += 1
    return m.project(F.adaptive_avg_pool2d(y, 1)), y


def convnext_block(m, x):
    y = m.second(F.gelu(m.linear(m.norm(m.depthwise(x).permute(0, 2, 3, 1)))))
    return F.dropout(y, training=False).permute(0, 3, 1, 2) * m.gamma.view(-1, 1, 1) + x


def yolo_block(m, x):
    parts = list(F.silu(m.wide(x)).chunk(2, 1))
    parts.append(parts[1] + F.silu(m.bn(m.a(parts[1]))))
    return m.join(torch.cat(parts, 1))


def dense_block(m, x):
    parts = [m.a(x), m.b(x)]
    parts.append(m.c(parts[1]))
    return m.join(m.relu(m.wide_bn(torch.cat(parts, 1))))


def residual_read_later(m, x):
    r = m.a(x)
    return (m.b(x) + r).relu(), r


def input_written_in_between(m, x):
    y = m.bn(m.a(x))
    x.mul_(2)
    return y.relu()


def gate_written_in_between(m, x):
    gate = x[:, :, :1, :1].clone()
    y = x * gate
    gate += 1
    return m.biased(y), gate


# Each with the layers that a kernel takes, and the other sites.
BLOCKS = {
    "alone": (lambda m, x: m.bn(m.a(x).flip(2)).relu(), 1, 1),
    "add, then activation": (lambda m, x: F.silu(m.bn(m.a(x)) + x), 1, 0),
    "activation, then add": (lambda m, x: F.silu(m.bn(m.a(x))) + x, 1, 0),
    "two activations": (lambda m, x: (F.mish(m.biased(x)) + x).relu(), 1, 0),
    "projection": (lambda m, x: (m.bn(m.a(x)) + m.bn2(m.biased(x))).relu(), 2, 0),
    "three branches": (lambda m, x: m.bn(m.a(x)) + m.depthwise(x) + m.bn2(x), 2, 1),
    "difference": (lambda m, x: x - m.bn(m.a(x)), 1, 0),
    "halved sum": (lambda m, x: (m.bn(m.a(x)) + m.biased(x)) * 0.5, 2, 1),
    "broadcast residual": (lambda m, x: m.biased(x) + x[:, :, :1], 1, 1),
    "power": (lambda m, x: (m.biased(x) + x) * 0.3, 1, 1),
    "twice itself": (lambda m, x: (lambda y: y + y)(m.a(x)).relu(), 1, 1),
    "squeeze and excite": (excited, 5, 0),
    "means of a written map": (excited_after_a_write, 3, 1),
    "convnext": (convnext_block, 3, 1),
    "yolo": (yolo_block, 3, 1),
    "densenet": (dense_block, 4, 1),
    "one-sided padding": (lambda m, x: m.unpadded(F.pad(x, (0, 1, x.size(2) % 2, 1))), 1, 0),
    "padding behind a sum": (lambda m, x: m.unpadded(F.pad(m.bn(x).tanh(), (0, 1, 0, 1))), 1, 1),
    "cropping": (lambda m, x: m.unpadded(F.pad(x, (2, -1, 0, 1))), 1, 0),
    "padding by name": (lambda m, x: m.same(x).relu(), 1, 0),
    "padded 1x1": (lambda m, x: F.silu(m.padded(m.bn(x).relu())), 1, 1),
    "rows": (lambda m, x: (y := x.flatten(2).mT) + m.second(m.linear(y).relu()), 2, 0),
    "residual read later": (residual_read_later, 2, 0),
    "input written in between": (input_written_in_between, 1, 1),
    "gate written in between": (gate_written_in_between, 1, 1),
    "group norm before": (lambda m, x: m.project(F.group_norm(m.wide(x), 2).relu()), 2, 1),
    "two groups": (lambda m, x: F.silu(m.grouped(x)), 0, 1),
    "multiplier": (lambda m, x: F.silu(m.multiplier(x)), 0, 1),
    "unequal geometry": (lambda m, x: F.silu(m.uneven(x)), 0, 1),
    "odd width": (lambda m, x: F.silu(m.narrow_bn(m.narrow(x))), 0, 1),
}


def leaves(results):
    return results if isinstance(results, tuple) else (results,)


def assert_as_accurate(fused, model, x, tolerance=1.5):
    """As the model itself, whose rounding is that of each step."""
    inputs = x.clone(), x.clone(), x.to("cpu", torch.double, copy=True)
    with torch.no_grad():
        runs = zip((fused, model, copy.deepcopy(model).cpu().double()), inputs, strict=True)
        results = [(*leaves(run(given)), given) for run, given in runs]
    for found, own, exact in zip(*results, strict=True):
        assert (found.dtype, found.shape, order_of(found)) == (own.dtype, own.shape, order_of(own))
        floor = max(torch.finfo(own.dtype).eps, 2**-10) / 2 * exact.norm()
        assert (found.cpu() - exact).norm() <= tolerance * max((own.cpu() - exact).norm(), floor)


def sites_of(fused):
    (graph,) = fused.forward.cache._by_sizes.values()
    return [row[2] for row in graph.describe_rewrites().fused]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", BLOCKS)
def test_block(name, dtype, device, answers):
    function, layers, others = BLOCKS[name]
    model, x = model_of(function, device, dtype), maps(device, dtype=dtype)
    fused = ne.fuse(model, (x.clone(),), cuda_graphs=False)
    sites = [site.startswith("convolution") for site in sites_of(fused)]
    if has_dense_kernels(dtype, device):
        assert (sites.count(True), sites.count(False)) == (layers, others)
        assert answers[:layers] == [device != "cpu"] * layers
    wide = torch.randn(2, 6, 7, C + 1).to(device, dtype).permute(0, 3, 1, 2)
    for other in (x, maps(device, 1, 9, dtype=dtype), x.contiguous(), wide[:, 1:], x[:0]):
        assert_as_accurate(fused, model, other)
    with pytest.raises(RuntimeError):
        fused(wide)


@pytest.mark.parametrize("name", ["squeeze and excite", "convnext", "yolo", "one-sided padding"])
def test_block_through_the_back_end(name, device, answers):
    torch.compiler.reset()
    model = model_of(BLOCKS[name][0], device)
    compiled = torch.compile(model, backend="naryeltwise", dynamic=True)
    for x in (maps(device, 3), maps(device, 40, 9), maps(device, 1, 5)):
        assert_as_accurate(compiled, model, x)
    assert set(answers) == {device != "cpu"}


@pytest.mark.parametrize("name", ["mobilenetv3_small_050", "resnet10t", "tf_efficientnet_lite0"])
@pytest.mark.parametrize("form", ["float16", "as loaded", "autocast"])
def test_model(name, form, device, answers):
    x = torch.randn(2, 3, 64, 64)
    model, x = randomize(timm.create_model(name), x).to(device), x.to(device)
    if form == "float16":
        model, x = (part.to(torch.half, memory_format=NHWC) for part in (model, x))
    with torch.autocast(device, torch.bfloat16, enabled=form == "autocast"):
        fused = ne.fuse(model, (x,))
        for _ in range(3):  # The last is a replay.
            assert_as_accurate(fused, model, x, tolerance=2)
    if has_dense_kernels(x.dtype, device):
        assert len(answers) > 10 and set(answers) == {device != "cpu"}


@pytest.mark.parametrize("seed", range(24))
def test_drawn_network(seed, device):
    """Blocks that keep their sizes, each on any earlier result."""
    draw, x = random.Random(seed), maps(device)
    model = model_of(None, device)
    results = {block: block(model, x.clone()) for block, _, _ in BLOCKS.values()}
    blocks = [block for block, y in results.items() if getattr(y, "shape", None) == x.shape]
    joins = (lambda y, z: y), torch.add, (lambda y, z: y.add_(z).relu_()), torch.maximum
    steps = [
        (draw.choice(blocks), draw.choice(joins), draw.random(), draw.random()) for _ in range(4)
    ]

    def network(m, x):
        values = [x]
        for block, join, source, other in steps:
            y = block(m, values[int(source**0.3 * len(values))])
            values.append(join(y, values[int(other * len(values))]))
        return torch.cat(values[1:], 1)

    model.function = network
    fused = ne.fuse(model, (x.clone(),))
    assert "convolution" in ne.explain(fused)
    for other in (x, x, x, maps(device, 1, 9), maps(device, 40)):
        assert_as_accurate(fused, model, other, tolerance=2)


def test_a_residual_may_come_to_broadcast_the_result(device):
    def function(m, x):
        return torch.cat([m.biased(x[:, :, 3:]) + x[:, :, 1:4], m.a(x[:, :, :3])], 1)

    model = model_of(function, device)
    assert_as_accurate(ne.fuse(model, (maps(device),)), model, maps(device, 2, 4))


def test_a_term_in_float32_is_not_rounded_under_autocast(device):
    def function(m, x):
        return m.a((m.biased(x) + m.shift) - (m.depthwise(x) + m.shift))

    model, x = model_of(function, device, torch.float32), maps(device, dtype=torch.float32)
    model.shift += 200
    with torch.autocast(device, torch.bfloat16):
        assert_as_accurate(ne.fuse(model, (x,)), model, x)


def test_weights_are_live(device):
    model, x = model_of(excited, device), maps(device)
    fused = ne.fuse(model, (x,))
    for _ in range(4):
        for own, other in zip(fused.parameters(), model.parameters(), strict=True):
            own.data.copy_(other.data.add_(torch.randn_like(other) / 8))
        assert_as_accurate(fused, model, x)


def test_float32_is_exact_once_tf32_is_switched_off(device, answers):
    model, x = model_of(yolo_block, device, torch.float32), maps(device, dtype=torch.float32)
    fused = ne.fuse(model, (x,))
    assert answers or not has_dense_kernels(x.dtype, device)
    fused(x), fused(x)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found = fused(x)
    torch.testing.assert_close(found.double(), model.double()(x.double()), rtol=1e-5, atol=1e-5)


def test_a_counter_sees_the_convolutions(device):
    model, x = model_of(excited, device), maps(device)
    counts = []
    for run in (ne.fuse(model, (x,)), model):
        with FlopCounterMode(display=False) as counter:
            run(x)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("example", [1, 32])
def test_each_size_gets_its_own_choice_of_kernels(example, device, answers, monkeypatch):
    monkeypatch.setattr(Layer, "is_faster", lambda layer, *_: layer.pixels < 400)
    model = model_of(BLOCKS["add, then activation"][0], device)
    fused = ne.fuse(model, (maps(device, example),), cuda_graphs=False)
    for batch, count in ((1, 1), (32, 0), (2, 1), (50, 0)):
        answers.clear()
        assert_as_accurate(fused, model, maps(device, batch))
        assert len(answers) == count


@pytest.mark.huge
@pytest.mark.parametrize("sizes", [(33, 64, 1024, 1024), (1, 8, 16400, 16400)])
@torch.no_grad()
def test_a_depthwise_map_of_over_two_billion_elements(gpu, sizes):
    channels = sizes[1]
    model = nn.Sequential(nn.Conv2d(channels, channels, 3, 1, 1, groups=channels), nn.ReLU())
    model = model.eval().to(gpu, torch.half, memory_format=NHWC)
    x = torch.empty(sizes, dtype=torch.half, device=gpu, memory_format=NHWC).normal_()
    fused = ne.fuse(model, (x[:2, :, :9, :9].contiguous(memory_format=NHWC),))
    last_rows = fused(x)[-1:, :, -3:].cpu().double()
    expected = copy.deepcopy(model).cpu().double()(x[-1:, :, -4:].cpu().double())[:, :, 1:]
    torch.testing.assert_close(last_rows, expected, atol=2e-3, rtol=2e-3)
