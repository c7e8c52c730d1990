"""What is fused, and what is not worth it, under a parent that runs its own code."""

import copy
import re

import pytest
import torch
from fusing import C, Parts, assert_same_answers, batch_norm, images, kernels_of, order_of, units
from torch import nn

import torch_naryeltwise as ne
from torch_naryeltwise._fusion.eager import forward


def with_own_code(part):
    return Parts(lambda m, x: m.part(x) if x.sum().isfinite() else x, part=part)


NORMS = {
    "batch_norm": batch_norm,
    "group_norm": lambda: nn.GroupNorm(2, C),
    "layer_norm": lambda: nn.LayerNorm(7),
    "rms_norm": lambda: nn.RMSNorm(7, 1e-3),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_lone_norm(name, device):
    model = with_own_code(NORMS[name]()).to(device)
    nn.init.normal_(model.part.weight)
    fused, x = ne.fuse(model, (images(device),)), images(device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        fused(x)
    assert f"torch_naryeltwise::{name}" in {event.name for event in profiler.events()}
    assert "norms:       1 in our kernels, 0 left" in ne.explain(fused)
    for y in (x.to(memory_format=torch.channels_last), x[:, :, ::2], x.transpose(0, 2)):
        assert_same_answers(fused, model, y)
        assert order_of(fused(y)) == order_of(model(y))
    assert fused(x.requires_grad_()).requires_grad
    with pytest.raises((RuntimeError, ValueError)):
        fused(x.detach()[:, :3, :, :3])


def test_a_graph_that_saves_nothing_is_not_used_and_is_seldom_asked_for(monkeypatch):
    model = with_own_code(nn.Sequential(nn.Conv2d(C, C, 1, bias=False), nn.Mish()))
    fused, asked, answer = ne.fuse(model, (images(),)), [], forward.FusedForward._answer
    assert "mish" in kernels_of(fused, images()) and "less than its checks" in ne.explain(fused)
    assert "mish" not in kernels_of(ne.fuse(model, (images(side=200),)), images(side=200))
    monkeypatch.setattr(
        forward.FusedForward, "_answer", lambda *call: asked.append(call[1]) or answer(*call)
    )
    for _ in range(200):
        fused(images())
    assert asked.count(fused.part) < 25


def test_explain_merges_rows_and_says_where_and_what_to_do():
    text = ne.explain(ne.fuse(with_own_code(nn.Sequential(*(units() for _ in "nnn"))), (images(),)))
    assert text.startswith(
        "graphs:      1 traced by fuse\n"
        "norms:       9 in our kernels, 0 left\n"
        "activations: 6 in our kernels, 0 left\n"
    )
    assert text.count("and 2 more") == 3 and "torch.where" in text
    assert re.search(r"reads a tensor's values \(fuse/test_own_code.py:16\)", text)


def test_explain_finds_a_copy_outside_the_tree_of_modules():
    class Facade(nn.Module):
        def __call__(self, x):
            self.runner = getattr(self, "runner", None) or Runner(copy.deepcopy(self.net))
            return self.runner.net(x)

    class Runner:
        def __init__(self, net):
            self.net = net

    model = Facade()
    model.net = units()
    fused = ne.fuse(model.eval(), (images(),))
    fused(images())
    assert "runner.net" in ne.explain(fused) and "3 fused" in ne.explain(fused)
