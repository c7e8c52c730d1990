"""Each rule in a training step through the back end: eager's results, from the expected ops."""

import pytest
import torch
import torch.nn.functional as F
from compiling import check_autocast, check_training, compiled_copy
from fuse.test_rules import RULES as INFERENCE_RULES
from fuse.test_rules import (
    block,
    frozen,
    gate,
    layer_norm_of_channels,
    pad_with_cat,
    rejoin,
    ssd_norm,
)
from fusing import C, Parts, batch_norm, fuse_and_check, images, kernels_of
from timm.layers import drop_path
from torch import nn
from torchvision.ops import stochastic_depth

import torch_naryeltwise as ne
from torch_naryeltwise._fusion import program

pytestmark = pytest.mark.usefixtures("gpu_rules")


def with_norms(function):
    parts = {"gn": nn.GroupNorm(2, C), "instance": nn.InstanceNorm2d(C, affine=True)}
    parts |= {"ln": nn.LayerNorm(C), "rms": nn.RMSNorm(C, 1e-6), "linear": nn.Linear(C, C)}
    for part in parts.values():
        for parameter in part.parameters():
            nn.init.normal_(parameter)
    untracked = batch_norm(track_running_stats=False)
    return Parts(function, frozen=frozen(), untracked=untracked, **parts)


def rows(x):
    return x.permute(0, 2, 3, 1).contiguous()


def transformer_block(norm):
    def function(m, x):
        stream = rows(x)
        stream = stream + F.linear(stream, m.linear.weight)
        return stream + m.linear(getattr(m, norm)(stream))

    return function


def sum_is_read_first(m, x):
    total = rows(x) + rows(m.a(x))
    return total.sin() * m.ln(total)


def into_the_identity(m, x):
    identity = m.b(x)
    identity += m.gn(m.a(x))
    return identity.relu_()


def llama_norm(m, x):
    x = m.linear(rows(x))
    wide = x.to(torch.float32) if x.dtype != torch.double else x
    wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
    return m.gamma * wide.to(x.dtype)


def overwritten_after_gelu(m, x):
    y = m.a(x)
    return y * 0.5 * (1 + torch.erf(y * 0.5**0.5)), y.relu_()


def bare_rms_norm(m, x):
    x = rows(x)
    return (x.square().mean(dim=-1, keepdim=True) + 1e-3).rsqrt() * x


# The rules for these are the same with constant weights and with live ones.
NORM_RULES = {
    "group norm": (lambda m, x: m.b(F.silu(m.gn(m.a(x)))), {"group_norm": 1}),
    "group norm, add": (lambda m, x: (m.gn(m.a(x)) + x).relu(), {"group_norm": 1}),
    "add in place": (into_the_identity, {"group_norm": 1}),
    "broadcast residual": (lambda m, x: m.gn(x).tanh() + m.shift, {"group_norm": 1}),
    "instance norm": (lambda m, x: F.leaky_relu(m.instance(x), 0.2, True), {"group_norm": 1}),
    "batch statistics": (lambda m, x: F.mish(m.untracked(x)) + x, {"batch_norm": 1}),
    "layer norm": (lambda m, x: m.linear(m.ln(x.permute(0, 2, 3, 1))), {"layer_norm": 1}),
    "add, layer norm": (transformer_block("ln"), {"add_layer_norm": 1}),
    "add, RMS norm": (transformer_block("rms"), {"add_rms_norm": 1}),
    "spelled RMS norm": (llama_norm, {"rms_norm": 1}),
    "bare RMS norm": (bare_rms_norm, {"rms_norm": 1}),
    "post-norm": (lambda m, x: m.ln(rows(x) + rows(m.a(x))), {"add_layer_norm": 1}),
    "sum is read first": (sum_is_read_first, {"layer_norm": 1}),
}
BN, SUM = {"batch_norm": 1}, {"fused_sum": 1}
RULES = NORM_RULES | {
    "lone norm": (lambda m, x: m.bn(m.a(x)), BN),
    "ssd's norm": (lambda m, x: ssd_norm(m, m.a(x)), {"normalize_bbox": 1}),
    "sam's layer norm": (lambda m, x: layer_norm_of_channels(m, m.a(x)), {"layer_norm": 1}),
    "even padding": (lambda m, x: m.bn(m.a(F.pad(m.b(x), (1, 1)))), BN),
    "residual block": (block, BN),
    "activation, then add": (lambda m, x: x + F.silu(m.bn(m.a(x)), True), BN),
    "two norms meet": (lambda m, x: F.relu(m.bn(m.a(x)) + m.bn2(m.b(x))), {"batch_norm": 2}),
    "one norm twice": (lambda m, x: F.relu(m.bn(m.a(x)) + m.bn(m.b(x))), {"batch_norm": 2}),
    "swish": (lambda m, x: (lambda y: y * y.sigmoid())(m.bn(x)), BN),
    "frozen norm": (lambda m, x: m.b(F.relu(m.frozen(m.a(x)) + x)), {"fused_sum": 2}),
    "frozen stem": (lambda m, x: m.b(F.relu(m.frozen(x.detach()))) * x, BN),
    "bias": (lambda m, x: m.biased(x).relu_(), SUM),
    "bias of a linear layer": (lambda m, x: F.gelu(m.linear(rows(x))), SUM),
    "layer scale": (lambda m, x: x + m.gamma.view(-1, 1, 1) * m.a(x), SUM),
    "squeeze and excite": (
        lambda m, x: (lambda y: F.relu(y * m.biased(gate(y)).sigmoid() + x))(m.a(x)),
        {"fused_sum": 3},
    ),
    "pooled head": (lambda m, x: F.adaptive_avg_pool2d(m.bn(x), 1).flatten(1), BN),
    "rejoined slices": (rejoin, BN | {"shortcut": 1}),
    "cat with zeros": (pad_with_cat, BN | {"shortcut": 1}),
    "overwritten input of a spelled gelu": (overwritten_after_gelu, {}),
    "many layers": (lambda m, x: m.narrow(m.c(m.b(m.a(x)))), {}),
    "clamp passes a gradient at its bound": (lambda m, x: m.a(x).relu().clamp(min=0) + x, {}),
    "ties of max": (lambda m, x: x.maximum(x * 1).maximum(x.relu()), {}),
}


@pytest.mark.parametrize("name", RULES)
def test_rule(name, device):
    function, sites = RULES[name]
    model, x = with_norms(function).to(device).train(), images(device)
    assert check_training(model, x, x + 1) == sites
    model, x = (part.to(memory_format=torch.channels_last) for part in (model, x))
    assert check_autocast(model, x).keys() >= sites.keys() - {"shortcut"}
    check_training(model.eval(), x, images(device, 3, 4), dynamic=True)


@pytest.mark.parametrize("name", NORM_RULES)
def test_fuse_has_the_norm_rules_too(name, device):
    function, sites = NORM_RULES[name]
    model = with_norms(function)
    fused = fuse_and_check(model, device)
    found = kernels_of(fused, images(device))
    assert {op: found.get(op) for op in sites} == sites
    x = images(device).to(memory_format=torch.channels_last)
    with torch.autocast(device, torch.bfloat16), torch.no_grad():
        found, expected = fused(x), model(x)
    assert (found.dtype, found.stride()) == (expected.dtype, expected.stride())
    assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("name", INFERENCE_RULES)
def test_the_patterns_of_fuse(name, device):
    model = Parts(INFERENCE_RULES[name][0]).to(device)
    # On CUDA, PyTorch's batch norm cannot give a bias a gradient unless it has a weight too.
    model.bn.bias.requires_grad_(name != "functional norm")
    check_training(model.train(), images(device, 3), is_random=name == "dropout")
    twin, x = compiled_copy(model.eval()), images(device).to(memory_format=torch.channels_last)
    with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        torch.testing.assert_close(
            twin(x), model.double()(x.double()).float(), rtol=2e-5, atol=2e-5
        )


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "drop", [lambda y: drop_path(y, 0.5, True), lambda y: stochastic_depth(y, 0.5, "row")]
)
def test_layer_scale_and_drop_path_share_the_add(drop, dynamic, device):
    model = Parts(lambda m, x: drop(m.a(x) * m.gamma.view(-1, 1, 1)) + x).to(device)
    x = images(device, 7)
    assert check_training(model, x, is_random=True, dynamic=dynamic) == SUM
    check_autocast(model, x)


def test_the_weights_of_an_unused_output_see_no_backward_pass(device):
    deep = nn.Sequential(*(nn.Conv2d(C, C, 1) for _ in range(4)))
    model = Parts(lambda m, x: (m.deep(x), m.a(m.b(x))), deep=deep).to(device)
    twin, calls = compiled_copy(model), []
    twin.a.weight.register_hook(calls.append)
    with torch.autocast(device, torch.bfloat16):
        used, _ = twin(images(device))
    used.sum().backward()
    assert not calls and twin.deep[0].weight.grad.dtype == torch.float32


def saved_bytes(model, x):
    storages = {}

    def note(tensor):
        if not isinstance(tensor, nn.Parameter):
            storages[tensor.data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(x)
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize(
    "function, share",
    [
        (lambda m, x: m.b(F.silu(m.bn(m.a(x)))), 0.8),
        (lambda m, x: m.c(F.silu(m.a(x) + m.b(x))), 1),
        (lambda m, x: m.c(F.leaky_relu(m.biased(x), 0.1, True)), 1),
        (lambda m, x: m.b(m.frozen(m.a(x)).relu()), 1),
        (lambda m, x: m.c((m.a(x) + m.b(x)) / 3), 1),
    ],
)
def test_no_more_is_saved_than_in_eager(function, share, device):
    model, x = with_norms(function).to(device).train(), images(device, 4, 32)
    assert saved_bytes(compiled_copy(model), x) <= share * saved_bytes(model, x)


@pytest.mark.parametrize("p", [1, 2])
def test_the_gradient_of_normalize_on_both_sides_of_eps(p, device):
    model = Parts(lambda m, x: F.normalize(x, p, eps=2.5 if p == 2 else 6.0)).to(device)
    assert check_training(model, images(device)) == {"normalize_bbox": 1}


def test_a_float32_linear_layer_leaves_its_bias_to_the_next_sum(device):
    fused = fuse_and_check(with_norms(lambda m, x: m.linear(rows(x)).relu() + rows(x)), device)
    assert "bias, relu, add" in ne.explain(fused)


@pytest.fixture
def rewritten(monkeypatch):
    """Gives a list of the graphs that the passes have edited."""
    graphs, rewrite = [], program.rewrite
    monkeypatch.setattr(program, "rewrite", lambda x, *rest: graphs.append(x) or rewrite(x, *rest))
    return graphs


@pytest.mark.parametrize(("offset", "is_open"), [(0, True), (-2, False)])
def test_an_attention_mask_that_hides_nothing_is_dropped(offset, is_open, device, rewritten):
    def function(m, x):
        mask = (torch.arange(6, device=x.device) + offset)[None, None, None, :] >= 0
        return F.scaled_dot_product_attention(x, x, m.a(x), attn_mask=mask.expand(2, -1, 6, 6))

    check_training(Parts(function).to(device), images(device))
    assert ("arange" not in str(rewritten[0])) == is_open


def test_no_copy_is_made_for_a_convolution_that_would_turn_it_back(device, rewritten):
    model = Parts(lambda m, x: m.b(m.a(x).contiguous()))
    model, x = (y.to(device, memory_format=torch.channels_last) for y in (model, images()))
    check_training(model, x)
    assert "contiguous" not in str(rewritten[0])
