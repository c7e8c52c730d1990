"""Convolutions that leave their bias, residual and ReLU to cuDNN. The CPU emulates its calls."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import torchvision
from fusing import C, Parts, assert_same_answers, batch_norm, images, order_of
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import torch_naryeltwise as ne
from bench.models.zoo import randomize
from torch_naryeltwise._fusion.ops import cudnn_site

NHWC = torch.channels_last


class Engine:
    """Counts cuDNN's fused calls, and may spoil them as some of its engines do."""

    def __init__(self, monkeypatch):
        self.calls, self.spoil = 0, lambda result, residual: result
        relu, add_relu = torch.cudnn_convolution_relu, torch.cudnn_convolution_add_relu

        def convolve(x, weight, residual, alpha, bias, *geometry):
            self.calls += 1
            if residual is None:
                result = relu(x, weight, bias, *geometry)
            else:
                result = add_relu(x, weight, residual, alpha, bias, *geometry)
            return self.spoil(result, residual)

        monkeypatch.setattr(torch, "cudnn_convolution_add_relu", convolve)
        monkeypatch.setattr(
            torch, "cudnn_convolution_relu", lambda x, w, *rest: convolve(x, w, None, 0, *rest)
        )

    def calls_of(self, model, x):
        """After a first call, which has the trials."""
        model(x.clone())
        self.calls = 0
        model(x.clone())
        return self.calls


@pytest.fixture
def engine(monkeypatch, gpu_rules, pytorch_layers):
    return Engine(monkeypatch)


def maps(device, *sizes):
    return images(device, *sizes).contiguous(memory_format=NHWC)


def model_of(function, device):
    convolutions = {
        "strided": nn.Conv2d(C, C, (3, 1), 2, (2, 0), 2),
        "grouped": nn.Conv2d(C, C, 3, padding=1, groups=2),
        "depthwise": nn.Conv2d(C, C, 3, padding=1, groups=C),
        "same": nn.Conv2d(C, C, 3, padding="same"),
    }
    return Parts(function, **convolutions).to(device, memory_format=NHWC)


def residual_block(m, x):
    y = m.bn2(m.b(m.relu(m.bn(m.a(x)))))
    y += x
    return m.relu(y)


def input_written_in_between(m, x):
    y = m.bn(m.a(x))
    x.mul_(2)
    return y.relu()


def shared_result(m, x):
    y = m.a(x)
    return m.bn(y).relu(), y


# Each with the number of convolutions that cuDNN may finish.
BLOCKS = {
    "relu alone": (lambda m, x: m.a(x).relu(), 1),
    "bias": (lambda m, x: m.biased(x).relu(), 1),
    "strided": (lambda m, x: m.bn(m.strided(x)).relu(), 1),
    "grouped": (lambda m, x: m.bn(m.grouped(x)).relu(), 1),
    "residual block": (residual_block, 2),
    "residual first": (lambda m, x: (x + m.bn(m.a(x))).relu(), 1),
    "projection": (lambda m, x: (m.bn(m.a(x)) + m.bn2(m.biased(x))).relu(), 1),
    "beside a depthwise one": (lambda m, x: (m.bn(m.depthwise(x)) + m.bn2(m.a(x))).relu(), 1),
    "scaled residual": (lambda m, x: (m.bn(m.a(x)) + m.bn2(x)).relu(), 0),
    "difference": (lambda m, x: (x - m.a(x)).relu(), 1),
    "twice itself": (lambda m, x: (lambda y: y + y)(m.a(x)).relu(), 0),
    "broadcast residual": (lambda m, x: (m.a(x) + x[:, :, :1]).relu(), 0),
    "depthwise": (lambda m, x: m.bn(m.depthwise(x)).relu(), 0),
    "odd width": (lambda m, x: m.narrow_bn(m.narrow(x)).relu(), 0),
    "padding by name": (lambda m, x: m.same(x).relu(), 1),
    "relu6": (lambda m, x: F.relu6(m.biased(x)), 0),
    "input written in between": (input_written_in_between, 0),
    "shared result": (shared_result, 0),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_block(name, device, engine):
    function, count = BLOCKS[name]
    model = model_of(function, device)
    fused = ne.fuse(model, (maps(device),))
    assert ne.explain(fused).count("cuDNN's epilogue\n") == count
    # A GPU's engine may fail its trial.
    assert engine.calls_of(fused, maps(device)) in (
        [count] if device == "cpu" else range(count + 1)
    )
    wide = torch.randn(2, 6, 7, C + 1, device=device).permute(0, 3, 1, 2)
    for x in (maps(device), maps(device, 1, 9), images(device), wide[:, 1:], maps(device, 0)):
        assert_same_answers(fused, model, x)
        if name != "shared result":
            assert order_of(fused(x.clone())) == order_of(model(x.clone()))
    with pytest.raises(RuntimeError, match="channels"):
        fused(wide)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda result, residual: result.nan_to_num(0, torch.inf),
        lambda result, residual: result.clamp(max=1e30),
        lambda result, residual: result if residual is None else result + 0 * residual,
        lambda result, residual: result.view(-1, 1009),
    ],
    ids=["loses NaN", "loses infinity", "reads what it should not", "fails"],
)
def test_a_faulty_engine_is_not_used(spoil, device, engine):
    engine.spoil = spoil
    model = model_of(lambda m, x: m.bn(m.biased(x)).relu(), device)
    fused = ne.fuse(model, (maps(device),))
    assert engine.calls_of(fused, maps(device)) == 0
    assert_same_answers(fused, model, maps(device))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("sizes", [(1, 256, 1024, 14), (4, 64, 64, 9), (33, 16, 8, 1)], ids=str)
def test_nan_and_infinity_are_kept(sizes, dtype, device, engine):
    batch, channels, width, side = sizes
    x = torch.rand(batch, channels, side, side).to(device, dtype, memory_format=NHWC)
    model = nn.Sequential(nn.Conv2d(channels, width, 1), batch_norm(width), nn.ReLU()).eval()
    nn.init.uniform_(model[0].weight, 0.01, 0.02)
    model.to(device, dtype, memory_format=NHWC)
    fused = ne.fuse(model, (x,))
    x[0, 1, 0, 0], x[-1, 2, -1, -1] = torch.nan, torch.inf
    found, expected = fused(x), copy.deepcopy(model).double()(x.double())
    assert torch.equal(found.isnan(), expected.isnan())
    assert torch.equal(found.isinf(), expected.isinf())


@pytest.mark.parametrize("spreads", [False, True])
@pytest.mark.parametrize(("channels", "groups"), [(8, 2), (128, 32)])
def test_nan_stays_in_its_group(channels, groups, spreads, device, engine):
    if spreads:
        engine.spoil = lambda result, residual: result + 0 * result[:, -1:]
    convolution = nn.Conv2d(channels, channels, 3, padding=1, groups=groups)
    model = nn.Sequential(convolution, nn.ReLU()).eval().to(device, torch.half, memory_format=NHWC)
    x = torch.randn(2, channels, 9, 9).to(device, torch.half, memory_format=NHWC)
    fused = ne.fuse(model, (x,))
    x[0, -1, 4, 4] = torch.nan
    assert not (fused(x).isnan() & ~model(x).isnan()).any()
    assert fused(x)[0, -1, 4, 4].isnan()


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Identity])
@pytest.mark.parametrize("scale", [1e-3, 1e-4])
def test_a_faint_channel_keeps_its_digits_in_float16(scale, activation, device, engine):
    x = torch.rand(4, 3, 16, 16) * 255
    norm = nn.BatchNorm2d(16, momentum=1)
    model = nn.Sequential(nn.Conv2d(3, 16, 7, bias=False), norm, activation())
    with torch.no_grad():
        norm.weight[3] = scale
        model(x)
        model, x = (part.to(device, torch.half, memory_format=NHWC) for part in (model.eval(), x))
        exact = copy.deepcopy(model).double()(x.double())[:, 3]
    assert (ne.fuse(model, (x,))(x)[:, 3] - exact).norm() < 2e-3 * exact.norm()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("autocasts", [False, True])
@pytest.mark.parametrize("sizes", [(3, 8, 7), (8, 72, 1), (264, 520, 3)], ids=str)
def test_weights_of_each_type_and_size_are_folded(sizes, autocasts, dtype, device, engine):
    channels, width, side = sizes
    model = nn.Sequential(nn.Conv2d(channels, width, side), batch_norm(width), nn.ReLU()).eval()
    x = torch.randn(1, channels, 8, 8)
    model, x = (part.to(device, dtype, memory_format=NHWC) for part in (model, x))
    model[1].weight.data.abs_().add_(0.1)
    exact = copy.deepcopy(model).double()(x.double())
    with torch.autocast(device, torch.half, enabled=autocasts and dtype == torch.float32):
        fused = ne.fuse(model, (x,))
        found = fused(x)
    assert "cuDNN's epilogue" in ne.explain(fused)
    assert (found - exact).norm() < max(torch.finfo(found.dtype).eps, 1e-3) * exact.norm()


def test_a_dead_channel_does_not_cost_the_epilogue(device, engine):
    model = model_of(lambda m, x: m.bn(m.a(x)).relu(), device)
    with torch.no_grad():
        model.bn.weight[3], model.bn.bias[3] = 1e-6, -0.01
    assert "epilogue" in ne.explain(ne.fuse(model.half(), (maps(device).half(),)))


def test_settings_and_counters_get_the_plain_convolution(device, engine):
    model, x = model_of(residual_block, device), maps(device)
    fused = ne.fuse(model, (x,))
    for flags in ({"enabled": False}, {"enabled": True, "deterministic": True}):
        with torch.backends.cudnn.flags(**flags):
            assert engine.calls_of(fused, x) == 0
    with FlopCounterMode(display=False) as ours:
        fused(x)
    with FlopCounterMode(display=False) as theirs:
        model(x)
    assert ours.get_total_flops() == theirs.get_total_flops()


def test_an_engine_that_follows_a_shortage_of_memory_is_tried_too(device, engine):
    model, x = model_of(lambda m, x: m.bn(m.a(x)).relu(), device), maps(device)
    fused = ne.fuse(model, (x,))

    def run_out_and_lose_nan(result, residual):
        if device == "cpu":
            cudnn_site._count_shortage()
        else:
            with pytest.raises(torch.OutOfMemoryError):
                torch.empty(2**40, device=device)
        engine.spoil = lambda result, residual: result.nan_to_num(0, torch.inf)
        return engine.spoil(result, residual)

    engine.spoil, x[0, 0, 0, 0] = run_out_and_lose_nan, torch.nan
    for _ in range(2):
        assert torch.equal(fused(x).isnan(), model(x).isnan())


def test_each_thread_has_its_own_trials(device, engine):
    fused, x = ne.fuse(model_of(residual_block, device), (maps(device),)), maps(device)
    engine.spoil = lambda result, residual: result.nan_to_num(0, torch.inf)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(engine.calls_of, fused, x).result() == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocasts", [False, True])
def test_resnet_is_as_accurate_as_the_model(dtype, autocasts, device, engine):
    x = torch.randn(2, 3, 64, 64)
    model = randomize(torchvision.models.resnet18(), x).to(device, memory_format=NHWC)
    x = x.to(device, memory_format=NHWC)
    if not autocasts:
        model, x = model.to(dtype), x.to(dtype)
    with torch.no_grad():
        exact = copy.deepcopy(model).double()(x.double())
        with torch.autocast(device, dtype, enabled=autocasts):
            fused = ne.fuse(model, (x,), cuda_graphs=False)  # A replay would hide the calls.
            assert engine.calls_of(fused, x) == 17
            found, own = fused(x), model(x)
    assert found.dtype == own.dtype
    assert (found - exact).norm() < 1.5 * (own - exact).norm()
