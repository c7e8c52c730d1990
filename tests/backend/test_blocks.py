"""Blocks whose depthwise convolutions, poolings, joins, splits and cats go to our kernels in
training. The reference is the same model in float64 on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from compiling import (
    assert_same_types,
    check_autocast,
    compiled_copy,
    logged_tables,
    sites_in,
    step,
)
from torch import nn
from torch.utils.checkpoint import checkpoint
from trained_blocks import NHWC, Block, C, assert_exact_step, maps, models_of

from torch_naryeltwise._fusion.dynamo import trained_layers

pytestmark = pytest.mark.usefixtures("gpu_rules", "exact_convolutions")


def residual(m, x):
    y = F.relu(m.bn(m.a(x)) + x)
    y = F.relu(m.bn2(m.b(y)) + y)
    return m.c(y) * y


def inverted_residual(m, x):
    y = m.bn(m.a(x)) + x
    return m.bn3(m.b(F.hardswish(m.bn2(m.depthwise(y))))) + y


def excited(m, x):
    y = F.silu(m.bn(m.strided(x)))
    return m.b(y * m.a(y.mean((2, 3), keepdim=True)).sigmoid())


def forked_mean(m, x):
    y = m.depthwise(x)
    return y * m.a(y.mean((2, 3), keepdim=True)).sigmoid()


def preactivation(m, x):
    y = m.a(x)
    return m.b(F.relu(m.bn(y))) + y


def diffusion(m, x):
    time = x[:, :, :1, :1].tanh()
    y = m.b(F.silu(m.gn(m.biased(x) + time))) + x
    return m.c(F.silu(m.gn(y))) + y


def convnext(m, x):
    x = x * 2
    y = m.linear(F.layer_norm(m.seven(x).permute(0, 2, 3, 1), (C,)))
    return y.permute(0, 3, 1, 2) + x


def cross_stage(m, x):
    first, second = F.silu(m.wide_bn(m.wide(x)), True).split(C, dim=1)
    inner = F.silu(m.bn(m.a(first))) + first
    return m.narrow(torch.cat([inner, second], 1))


def cross_stage_with_a_copy(m, x):
    first, second = m.wide_bn(m.wide(x)).split(C, dim=1)
    return m.wide_window(torch.cat([first, m.bn(m.a(second)).contiguous()], 1))


def yolo(m, x):
    parts = list(F.silu(m.wide_bn(m.wide(x))).chunk(2, 1))
    parts.append(parts[1] + F.silu(m.bn(m.a(parts[1]))))
    return m.narrower(torch.cat(parts, 1))


def dense(m, x):
    parts = [F.max_pool2d(x, 3, 2, 1)]
    parts.append(m.a(F.relu(m.bn(torch.cat(parts, 1)))))
    parts.append(m.narrow(F.relu(m.wide_bn(torch.cat(parts, 1)))))
    return F.avg_pool2d(m.narrower(F.relu(m.wider_bn(torch.cat(parts, 1)))), 2, 2, 0, True, False)


def inception(m, x):
    parts = F.relu(m.bn(m.a(x)) + x), F.avg_pool2d(x, 3, 1, 1), F.max_pool2d(x, 5, 1, 2)
    return m.narrower(torch.cat(parts, 1))


def returned_piece(m, x):
    whole = m.wide_bn(m.wide(x))
    first, second = whole.chunk(2, 1)
    return m.a(first) + second, first


def unused_piece(m, x):
    first, second = m.wide_bn(m.wide(x)).chunk(2, 1)
    return m.a(first) + m.b(second).detach()


# With the sites that each must have, among others.
BLOCKS = {
    "residual": (residual, {"batch_norm": 2, "joins": 2}),
    "inverted residual": (inverted_residual, {"convolution": 1, "joins": 1}),
    "squeeze and excite": (excited, {"convolution": 1, "joins": 1}),
    "forked mean": (forked_mean, {"convolution": 1}),
    "preactivation": (preactivation, {"joins": 1}),
    "diffusion": (diffusion, {"group_norm": 2, "joins": 1, "fused_sum": 0}),
    "bias before a batch norm": (lambda m, x: m.bn(m.biased(x)).relu(), {"fused_sum": 0}),
    "convnext": (convnext, {"convolution": 1}),
    "stem": (lambda m, x: m.bn(m.stem(x[:, :3]).tanh()), {}),
    "cross stage": (cross_stage, {"slices": 1, "joins": 1}),
    "cross stage with a copy": (cross_stage_with_a_copy, {"slices": 1}),
    "yolo": (yolo, {"slices": 1, "joins": 1}),
    "dense": (dense, {"a": 3, "joins": 2, "pooling": 2}),
    "inception": (inception, {"slices": 1, "pooling": 2}),
    "returned cat": (lambda m, x: torch.cat([m.bn(x), m.bn2(x)], 1), {"slices": 0}),
    "returned piece": (returned_piece, {"joins": 0}),
    "unused piece": (unused_piece, {"batch_norm": 1}),
}
blocks = pytest.mark.parametrize("name", BLOCKS)


@pytest.fixture(autouse=True)
def small_layers_too(monkeypatch):
    monkeypatch.setattr(trained_layers, "_FEWEST_SUMMED_ELEMENTS", 0)


@blocks
def test_block(name, device):
    function, sites = BLOCKS[name]
    (twin, exact), x = models_of(function, device), maps(device)
    with logged_tables() as tables:
        found = assert_exact_step(twin, exact, x)
    assert {site: sites_in(tables).get(site, 0) for site in sites} == sites, tables
    assert_same_types(found, step(Block(function).to(device, memory_format=NHWC), x))
    # These bring dynamic shapes, the other layout, and running statistics.
    assert_exact_step(twin, exact, maps(device, 2, 9))
    assert_exact_step(twin, exact, maps(device, 5, 4))
    assert_exact_step(twin, exact, x.contiguous())
    assert_exact_step(twin.eval(), exact.eval(), x)


@pytest.mark.parametrize("name", [name for name in BLOCKS if name != "inception"])
def test_block_under_autocast(name, device):
    """The reference is eager PyTorch, whose gradient of Inception's padded average may be wrong."""
    function, sites = BLOCKS[name]
    found = check_autocast(Block(function).to(device, memory_format=NHWC), maps(device, 4, 12))
    assert found.get("convolution", 0) >= sites.get("convolution", 0)


@pytest.mark.parametrize("name", ["residual", "preactivation", "cross stage", "dense"])
def test_no_pass_joins_gradients_or_maps(name, gpu):
    (twin, _), x = models_of(BLOCKS[name][0], gpu), maps(gpu)
    grad = torch.randn_like(twin(x))
    with torch.profiler.profile(record_shapes=True) as profile:
        twin(x).backward(grad)
    calls = [(event.name, event.input_shapes) for event in profile.events()]
    adds = [x for x in calls if x[0] in ("aten::add", "aten::add_") and x[1][0][:1] == [3]]
    # The model's own add ends the second block, and two cats join the pieces' parameters.
    assert len(adds) == (name == "preactivation")
    assert sum(x[0] == "aten::cat" for x in calls) == 2 * (name == "cross stage")


@blocks
def test_double_backward(name, device):
    def penalty(model, x):
        x = x.clone().requires_grad_()
        y = model(x)
        loss = (y[0] if isinstance(y, tuple) else y).sin().sum()
        weights = [x, *model.parameters()]
        grads = torch.autograd.grad(loss, weights, create_graph=True, allow_unused=True)
        sum(grad.cos().sum() for grad in grads if grad is not None).backward()
        # A gradient of zeros and none at all are the same here.
        found = [torch.zeros_like(y) if y.grad is None else y.grad for y in weights]
        return torch.cat([y.flatten() for y in found]).cpu()

    (twin, exact), x = models_of(BLOCKS[name][0], device), maps(device)
    found, expected = penalty(twin, x), penalty(exact, x.cpu().double().contiguous())
    assert (found - expected).norm() < 2e-4 * expected.norm()


@blocks
def test_inside_a_checkpoint(name, device):
    def function(m, x):
        return checkpoint(BLOCKS[name][0], m, x, use_reentrant=False)

    assert_exact_step(*models_of(function, device), maps(device))


@blocks
def test_with_saved_tensors_on_the_cpu(name, device):
    twin, exact = models_of(BLOCKS[name][0], device)
    assert_exact_step(twin, exact, maps(device), torch.autograd.graph.save_on_cpu)


@blocks
def test_replayed(name, device, launched):
    twin, exact = models_of(BLOCKS[name][0], device, mode="reduce-overhead")
    for _ in range(4):
        assert_exact_step(twin, exact, maps(device))
    assert launched or name in ("bias before a batch norm", "stem", "returned cat")  # too small


@pytest.mark.parametrize(
    "name", ["squeeze and excite", "forked mean", "convnext", "cross stage", "dense"]
)
def test_unusual_backward_passes(name, device):
    (twin, exact), x = models_of(BLOCKS[name][0], device), maps(device).requires_grad_()
    wide = x.detach().cpu().double().contiguous().requires_grad_()
    y, expected = twin(x), exact(wide)
    seeds = torch.randn(2, *y.shape)
    wanted = [torch.autograd.grad(expected, wide, seed.double(), True)[0] for seed in seeds]
    seeds = seeds.to(device)
    (batched,) = torch.autograd.grad(y, x, seeds, retain_graph=True, is_grads_batched=True)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        y.backward(seeds[0])
    for found, exact_one in zip((*batched, x.grad), (*wanted, wanted[0]), strict=True):
        assert (found.cpu() - exact_one).norm() < 2e-5 * exact_one.norm()


def test_compiled_autograd_captures_once_for_all_sizes(device):
    twin, _ = models_of(forked_mean, device, dynamic=True)
    counters = torch._dynamo.utils.counters["compiled_autograd"]
    before = counters["captures"]
    for side in (5, 8, 11):
        twin.zero_grad()
        loss = twin(maps(device, side=side)).sum()
        with torch._dynamo.compiled_autograd._enable(lambda graph: graph, dynamic=True):
            loss.backward()
    assert counters["captures"] == before + 1


def test_a_loss_that_leaves_a_norm_out_does_not_visit_it(device):
    def function(m, x):
        y = m.a(x)
        return m.b(m.bn(y)), m.c(y)

    (twin, _), calls = models_of(function, device), []
    twin.bn.weight.register_hook(calls.append)
    twin(maps(device))[1].sum().backward()
    assert not calls and twin.a.weight.grad is not None


def test_sizes_that_become_dynamic(device):
    def function(x, width, kernel):
        first, second = model.wide_bn(model.wide(x)).split([width, 2 * C - width], 1)
        blurred = F.conv2d(x, kernel, padding="same", groups=C)
        return first.sin().sum(1) + second.cos().sum(1), blurred

    torch.compiler.reset()
    model, x = Block(None).to(device, memory_format=NHWC), maps(device).requires_grad_()
    compiled = torch.compile(function, backend="naryeltwise")
    for width, side in [(8, 3), (12, 5), (20, 7)]:
        arguments = x, width, torch.randn(C, 1, side, side, device=device)
        torch.testing.assert_close(compiled(*arguments), function(*arguments), atol=1e-4, rtol=1e-4)


def test_a_pooling_passes_no_gradient_on_as_none(device):
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, grad: None)

    twin, _ = models_of(lambda m, x: F.max_pool2d(m.a(x), 2), device)
    Stop.apply(twin(maps(device))).sum().backward()
    assert twin.a.weight.grad is None


def test_the_replayed_gradient_of_a_conjugated_weight(device, launched):
    def function(m, x):
        spectrum = torch.fft.rfft2(m.c(m.b(m.a(x))))
        return m.bn(torch.fft.irfft2(spectrum * m.filter.conj())).tanh()

    model = Block(function).to(device)
    model.filter = nn.Parameter(torch.randn(3, C, 6, 4, dtype=torch.cfloat, device=device))
    twin = compiled_copy(model, mode="reduce-overhead")
    for _ in range(3):
        x = maps(device)
        found, expected = (step(each, x)["filter"] for each in (twin, model))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert len(launched) == 4
