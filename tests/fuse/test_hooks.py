"""Hooks and closures, from before `fuse` and from after."""

import copy
import functools
import types

import accelerate.hooks
import pytest
import torch
from fusing import (
    C,
    Parts,
    assert_alike,
    batch_norm,
    fuse_and_check,
    images,
    kernels_of,
    sums_in,
    units,
    with_block,
)
from torch import nn
from torchvision.models.feature_extraction import create_feature_extractor

import torch_naryeltwise as ne


@pytest.mark.parametrize("name", ["", "0", "0.0", "0.1", "0.2"])
def test_hooks_still_run_and_see_the_same(name):
    model = nn.Sequential(
        nn.Sequential(nn.Conv2d(C, C, 1), batch_norm(), nn.ReLU(True)), batch_norm()
    )
    seen = []
    hooked = model.eval().get_submodule(name)
    hooked.register_forward_pre_hook(lambda _, inputs: inputs[0] - 1)
    hooked.register_forward_hook(lambda _, inputs, output: seen.extend([*inputs, output]))
    fused = fuse_and_check(model)
    assert ("it has hooks" in ne.explain(fused)) == bool(name)
    x = images()
    seen.clear()
    fused(x), model(x)
    assert len(seen) == 4
    torch.testing.assert_close(seen[:2], seen[2:])


def test_a_replaced_forward_is_kept():
    model = Parts(lambda m, x: m.bn(m.a(x)).relu())
    model.bn.forward = torch.sin
    fuse_and_check(model)


class Listener:
    def __init__(self, model):
        self.model, self.outputs = model, []

    def __call__(self, module, inputs, output):
        self.outputs.append(output)

    def hear(self, module, inputs, output):
        self.outputs.append(output)


@pytest.mark.parametrize("hook_of", [lambda listener: listener, lambda listener: listener.hear])
def test_the_object_behind_a_hook_sees_the_calls(hook_of):
    model, x = with_block(lambda m, x: m.block(m.bn(x).relu())), images()
    listener = Listener(model)
    model.bn.register_forward_hook(hook_of(listener))
    fused = ne.fuse(model, (x,))
    listener.outputs.clear()
    assert sums_in(fused, x) == 1
    model(x)
    assert len(listener.outputs) == 2
    torch.testing.assert_close(*listener.outputs)


@pytest.mark.parametrize(
    "register",
    [
        lambda fused, hook: fused.bn.register_forward_hook(hook),
        lambda fused, hook: fused.bn.register_forward_pre_hook(hook),
        lambda fused, hook: nn.modules.module.register_module_forward_hook(hook),
        lambda fused, hook: nn.modules.module.register_module_forward_pre_hook(hook),
    ],
)
def test_a_hook_that_comes_and_goes(register):
    model, x, called = Parts(lambda m, x: m.bn(m.a(x)).relu()), images(), []
    fused = ne.fuse(model, (x,))
    with register(fused, lambda module, *_: called.append(module)):
        fused(x), fused(x)
        assert "it has hooks" in ne.explain(fused)
    assert called.count(fused.bn) == 2
    assert kernels_of(fused, x) == {"fused_sum": 1}
    assert_alike(fused, model, x)


def test_a_hook_that_the_call_registers():
    def function(m, x):
        seen = []
        handle = m.block[0][1].register_forward_hook(lambda *call: seen.append(call[2].clone()))
        m.block(x)
        handle.remove()
        return seen

    fused = fuse_and_check(with_block(function))
    assert not fused.block[0][1]._forward_hooks


def test_a_sequential_stays_fused_around_a_hook():
    def layers():
        return nn.Conv2d(C, C, 1), batch_norm(), nn.ReLU()

    model = nn.Sequential(*layers(), nn.MaxPool2d(1), *layers()).eval()
    model[3].register_forward_hook(lambda _, inputs, output: output * 2)
    fused = fuse_and_check(model)
    assert sums_in(fused, images()) == 2 and "2 fused" in ne.explain(fused)
    model[2] = fused[2] = nn.Tanh()
    assert_alike(fused, model, images())


class Extractor(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.bn, self.features = with_block(lambda m, x: m.block(x)), batch_norm(), {}
        self.body.block.register_forward_hook(lambda m, x, y: self.features.update(block=y))
        self.finish = lambda y, owner=self: owner.bn(y)

    def forward(self, x):
        self.body(x)
        return self.finish(self.features["block"])


def test_closures_follow_the_copy():
    model, x = Extractor().eval(), images()
    model(images())
    stored = model.features["block"]
    fused = ne.fuse(model, (images(),))
    assert kernels_of(fused, x)["fused_sum"] == 1
    assert model.features["block"] is stored
    expected = model(x)
    nn.init.zeros_(model.bn.weight)
    torch.testing.assert_close(fused(x), expected)


STORE = {}


def test_a_hook_that_reaches_the_original_through_a_global():
    model = with_block(lambda m, x: (m.block(x), m.store["y"])[1])
    model.store = STORE
    model.block.register_forward_hook(lambda m, x, y: STORE.update(y=y))
    STORE.update(y=None)
    with pytest.raises(ValueError, match=r"would change Parts\.store in the original"):
        ne.fuse(model, (images(),))
    assert STORE == {"y": None}


def test_a_hook_that_removes_itself_from_the_original():
    model = with_block(lambda m, x: m.block(x))
    handle = model.block.register_forward_hook(lambda *_: handle.remove())
    with pytest.raises(ValueError, match=r"would change Sequential\._forward_hooks"):
        ne.fuse(model, (images(),))
    assert model.block._forward_hooks


def decorated(function):
    return lambda x: function(x)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda block: decorated(decorated(block.forward)),
        lambda block: functools.partial(lambda x, k: block(x) * k, k=2),
        lambda block: types.MethodType(lambda self, x: block(x), nn.Identity()),
        lambda block: torch.compile(block.forward, backend="eager"),
    ],
)
def test_wrapped_closures_use_the_copys_weights(wrap):
    model, other = (with_block(lambda m, x: m.steps[0](x)) for _ in range(2))
    model.steps, other.steps = (wrap(model.block),), (wrap(other.block),)
    fused = ne.fuse(model, (images(),))
    fused.load_state_dict(other.state_dict())
    assert_alike(fused, other, images())


def test_a_feature_extractor_keeps_its_mode_hooks_and_attributes():
    model = create_feature_extractor(with_block(None).block, {"0.2": "top"}).eval()
    model.names = ["top"]
    model.register_forward_hook(lambda _, inputs, output: output["top"] * 2)
    fused = ne.fuse(Parts(lambda m, x: m.inner(x), inner=model), (images(),))
    assert_alike(fused, model, images())
    assert fused.inner.names == ["top"] and not any(m.training for m in fused.modules())
    assert_alike(ne.fuse(model, (images(),)), model, images())
    assert sums_in(fused, images()) == 1


def wrap_by_hand(model):
    model.old = model.forward
    model.forward = types.MethodType(lambda self, x: self.old(x) * 2, model)


class Doubling(accelerate.hooks.ModelHook):
    def post_forward(self, module, output):
        return output * 2


@pytest.mark.parametrize(
    "wrap", [wrap_by_hand, lambda model: accelerate.hooks.add_hook_to_module(model, Doubling())]
)
def test_a_wrapped_forward_is_copied_and_fused_again(wrap):
    model, x = units(), images()
    fused = ne.fuse(model, (x,))
    wrap(fused), wrap(model)
    for twin in (fused, copy.deepcopy(fused), ne.fuse(fused, (x,))):
        assert_alike(twin, model, x)
        assert sums_in(twin, x) == 3 and "3 fused" in ne.explain(twin)
    nn.init.zeros_(fused[0].weight)
    assert_alike(twin, model, x)
