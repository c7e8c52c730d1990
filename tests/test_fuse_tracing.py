"""Models that do more than a trace shows: hooks, branches and state."""

import collections
import types

import pytest
import torch
from fusing import C, Parts, assert_same_answers, batch_norm, fuse_and_check, images, kernels_of
from torch import nn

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
    assert "it has hooks" in ne.explain(fused)
    x = images()
    seen.clear()
    fused(x), model(x)
    assert len(seen) == 4
    torch.testing.assert_close(seen[:2], seen[2:])


def test_a_replaced_forward_is_kept():
    model = Parts(lambda m, x: m.bn(m.a(x)).relu())
    model.bn.forward = torch.sin
    fuse_and_check(model)


def with_block(function):
    block = nn.Sequential(nn.Conv2d(C, C, 1), batch_norm(), nn.ReLU())
    return Parts(function, block=nn.Sequential(block), blocks=nn.ModuleList([block]))


def branching(function):
    return lambda m, x: function(m, x) if x.size(0) > 1 else -function(m, x)


@pytest.mark.parametrize(
    "function, sums",
    [
        (lambda m, x: m.block(x), 1),
        (lambda m, x: m.block(input=x) + m.block(input=x[:, :, :1]), 2),
        (lambda m, x: [block(x) for block in m.blocks][-1], 1),
        (lambda m, x: m.block[0](x) * len(m.block), 1),
        (lambda m, x: m.block(x) if isinstance(m.block, nn.Sequential) else x, 1),
        (lambda m, x: m.block(x) * (1 if type(m.block) is nn.Sequential else 2), 0),
        (lambda m, x: m.block(x) + m.block[0][0](x), 0),
        (lambda m, x: m.block(x.to(next(m.block.parameters()).dtype)), 1),
    ],
)
def test_submodules_of_an_untraceable_model(function, sums):
    fused = fuse_and_check(with_block(branching(function)))
    assert kernels_of(fused, images()).get("fused_sum", 0) == sums
    assert "cannot trace" in ne.explain(fused)


def test_an_untraceable_submodule_leaves_the_rest_fused():
    inner = with_block(branching(lambda m, x: m.block(x)))
    fused = fuse_and_check(Parts(lambda m, x: (m.bn(m.inner(x)) + x).relu(), inner=inner))
    assert kernels_of(fused, images()) == {"fused_sum": 2}


def test_the_self_check_catches_a_trace_that_took_another_branch():
    model = with_block(lambda m, x: m.block(x) if isinstance(x, torch.Tensor) else m.bn(x))
    fused = ne.fuse(model, (images(),))
    assert "another answer" in ne.explain(fused)
    assert kernels_of(fused, images()) == {"fused_sum": 1}
    assert_same_answers(fused, model, images())


def count_in_a_buffer(m, x):
    m.shift += 1
    return m.block(x) + m.shift


def remember(m, x):
    m.last = m.block(x)
    return m.last + x


def count_through_data(m, x):
    m.shift.data.add_(1)
    return m.block(x) + m.shift


def count_in_an_attribute(m, x):
    m.calls = getattr(m, "calls", 0) + 1
    return m.block(x) * m.calls


def keep_history(m, x):
    m.notes.frames.append(m.block(x))
    return sum(m.notes.frames)


def assign_data(m, x):
    y = m.block(x)
    y.data = y.data * (2 if m.training else 3)
    return y


def ask_for_autocast(m, x):
    return m.block(x) * (2 if torch.is_autocast_enabled("cpu") else 1)


def ask_for_the_type(m, x):
    y = m.block(x)
    return y if y.dtype is torch.bfloat16 else -y


def add_noise(m, x):
    return m.block(x) + torch.rand(1)


def leave_autocast(m, x):
    y = m.block(x)
    with torch.autocast("cpu", enabled=False):
        return m.a(y.float())


@pytest.mark.parametrize(
    "function",
    [
        count_in_a_buffer,
        count_through_data,
        count_in_an_attribute,
        keep_history,
        remember,
        assign_data,
        ask_for_autocast,
        ask_for_the_type,
        add_noise,
        leave_autocast,
    ],
)
def test_what_a_trace_would_lose(function):
    model, x = with_block(function), images()
    model.notes = types.SimpleNamespace(frames=collections.deque(maxlen=4))
    fused = ne.fuse(model, (images(),))
    assert kernels_of(fused, x)["fused_sum"] == 1
    model(x)
    for seed in range(2):
        x, results = images(), []
        for contender in (fused, model):
            torch.manual_seed(seed)
            with torch.autocast("cpu", torch.bfloat16):
                results.append(contender(x))
        torch.testing.assert_close(*results, rtol=0.03, atol=0.03)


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


def test_a_size_that_a_submodule_stores():
    def store(m, x):
        m.height = int(x.size(2))
        return m.block(x)

    model = Parts(lambda m, x: m.bn(m.inner(x)) * m.inner.height, inner=with_block(store))
    model(images())
    assert kernels_of(fuse_and_check(model), images())["fused_sum"] == 1


def test_a_list_that_the_caller_fills_for_its_submodule():
    def function(m, x):
        m.factors.append(x.size(2))
        return m.inner(x)

    inner = with_block(lambda m, x: m.block(x) * m.factors[-1])
    model = Parts(function, inner=inner, factors=[1])
    inner.factors = model.factors
    fused = ne.fuse(model, (images(),))
    assert "another answer" in ne.explain(fused)
    assert_same_answers(fused, model, images(side=9))


def test_gradients_inside_the_model():
    def function(m, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(m.block(x).sum(), x)[0]

    assert kernels_of(fuse_and_check(with_block(function)), images())["fused_sum"] >= 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("is_root", [False, True])
def test_torchscript_is_left_alone(is_root):
    script = torch.jit.script(nn.Sequential(nn.Conv2d(C, C, 1), batch_norm()).eval())
    model = script if is_root else nn.Sequential(script, batch_norm(), nn.ReLU()).eval()
    x = images()
    torch.testing.assert_close(ne.fuse(model, (images(),))(x), model(x))


def test_a_sparse_result():
    model, x = Parts(lambda m, x: m.bn(x).relu().to_sparse()), images()
    torch.testing.assert_close(ne.fuse(model, (images(),))(x).to_dense(), model(x).to_dense())
