"""Models that do more than a list of tensor calls shows: branches, handlers and sizes."""

import collections
import contextlib
import enum

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fusing import (
    C,
    Parts,
    assert_alike,
    assert_same_answers,
    batch_norm,
    for_dynamo,
    fuse_and_check,
    images,
    kernels_of,
    sums_in,
    with_block,
)
from torch import nn

import torch_naryeltwise as ne


def branching(function):
    return lambda m, x: function(m, x) if x.sum() > 0 else -function(m, x)


@pytest.mark.parametrize(
    "function, sums",
    [
        (lambda m, x: m.block(x), 1),
        (lambda m, x: m.block(input=x) + m.block(input=x[:, :, :1]), 2),
        (lambda m, x: [block(x) for block in m.blocks][-1], 1),
        (lambda m, x: m.block[0](x) * len(m.block), 1),
        (lambda m, x: m.block(x) * (1 if type(m.block) is nn.Sequential else 2), 1),
        (lambda m, x: m.block.forward(x) + m.block[0][0](x), 1),
        (lambda m, x: m.block(x.to(next(m.block.parameters()).dtype)), 1),
    ],
)
def test_submodules_of_an_untraceable_model(function, sums):
    fused = fuse_and_check(with_block(branching(function)))
    assert sums_in(fused, images()) == sums
    assert "it reads a tensor's values" in ne.explain(fused)


class Mode(enum.Enum):
    A, B = range(2)


class Choosing(Parts):
    def forward(self, x, other):
        return self.function(self, self.bn(x).relu(), x, other)


def swallow(m, y, x, _):
    try:
        count = int(x.shape[0])
    except Exception:
        count = 1
    return y * count


def handle(m, y, x, skip):
    try:
        return y + skip
    except RuntimeError:
        return y + F.interpolate(skip, y.shape[2:])


def suppress(m, y, x, skip):
    with contextlib.suppress(RuntimeError):
        y = y + skip
    return y


X, LARGE = torch.linspace(-2, 2, 2 * C * 9).view(2, C, 3, 3), torch.ones(3, C, 4, 5)
CHANNELS_LAST = X.to(memory_format=torch.channels_last)
# Each has a function of (module, fusible part, x, other), and calls. The first is the example.
CHOICES = {
    "isinstance": (
        lambda m, y, x, skip: y + skip if isinstance(skip, torch.Tensor) else y,
        [(X, X * 0), (X, X), (X, None), (X, 2.0)],
    ),
    "is_tensor": (lambda m, y, x, skip: y + skip if torch.is_tensor(skip) else y, [(X, 0), (X, X)]),
    "enum": (lambda m, y, x, mode: y if mode is Mode.A else -y, [(X, Mode.A), (X, Mode.B)]),
    "same tensor": (lambda m, y, q, k: y if q is k else y + k, [(X, X), (X, X + 1)]),
    "another tensor": (lambda m, y, q, k: y if q is k else y + k, [(X, X + 1), (X, X)]),
    "type": (lambda m, y, x, z: y if z.dtype is torch.float16 else -y, [(X, X), (X, X.half())]),
    "result of contiguous": (
        lambda m, y, x, _: y if x.contiguous() is x else -y,
        [(CHANNELS_LAST, 0), (X, 0), (CHANNELS_LAST, 0)],
    ),
    "layout": (lambda m, y, x, _: y * x.stride(1), [(X, 0), (CHANNELS_LAST, 0)]),
    "untraced None": (
        lambda m, y, x, z: y if m.pick(z) is None else -y,
        [(X, X + 1), (X, X - 1)],
    ),
    "hashed size": (lambda m, y, x, _: y * {3: 2.0}.get(x.shape[-1], 1.0), [(LARGE, 0), (X, 0)]),
    "size in a set": (lambda m, y, x, _: y * (x.shape[2:] in {(3, 3)}), [(X, 0), (LARGE, 0)]),
    "size as text": (
        lambda m, y, x, _: y * len(f"{x.numel()}{x.shape[0] * 4}"),
        [(X, 0), (LARGE, 0)],
    ),
    "size as an index": (lambda m, y, x, _: y * [1, 2, 3, 4][x.size(0)], [(X, 0), (LARGE, 0)]),
    "size as a count": (lambda m, y, x, _: sum(y for _ in range(len(x))), [(X, 0), (LARGE, 0)]),
    "size in floats": (lambda m, y, x, _: y * (0.5 * x.size(3)) ** -0.5, [(X, 0), (LARGE, 0)]),
    "type of a size": (
        lambda m, y, x, _: y * (x.size(0) if type(x.size(0)) is int else 2),
        [(X, 0), (LARGE, 0)],
    ),
    "size from values": (lambda m, y, x, z: y * z[z > 0].numel(), [(X, X), (X, X - 1)]),
    "number of pieces": (lambda m, y, x, _: y + sum(x.split(1)), [(X, 0), (LARGE, 0)]),
    "rank after a squeeze": (
        lambda m, y, x, _: y * x[:, 0].squeeze().dim(),
        [(X, 0), (X[:1], 0)],
    ),
    "number": (lambda m, y, x, n: y * n if n > 1 else y + n, [(X, 2), (X, 3), (X, 1), (X, 0.5)]),
    "number as a rate": (lambda m, y, x, p: F.dropout(y, p), [(X, 0.0), (X, 1.0)]),
    "number that decides a rank": (lambda m, y, x, k: y * x.flatten(k).dim(), [(X, 2), (X, 1)]),
    "number as a weight's dimension": (lambda m, y, x, k: y * m.a.weight.size(k), [(X, 0), (X, 2)]),
    "shape for new": (lambda m, y, x, _: y * x.new(x.size()).fill_(1).sum(), [(X, 0), (LARGE, 0)]),
    "input among several results": (
        lambda m, y, x, z: (torch.broadcast_tensors(y, z)[0] * 2, y),
        [(X, X), (X[:1], X)],
    ),
    "swallowed error": (swallow, [(X[:1], 0), (X, 0)]),
    "handler": (handle, [(X, X), (X, X[..., :2])]),
    "handler in the example": (handle, [(X, X[..., :2]), (X, X)]),
    "handler in a context": (suppress, [(X, LARGE), (X, X), (X, LARGE)]),
}


@pytest.mark.parametrize("name", CHOICES)
def test_a_call_that_goes_another_way_than_the_example(name):
    function, calls = CHOICES[name]
    model = Choosing(function, pick=Parts(lambda m, z: z if z.sum() > 0 else None))
    fused = ne.fuse(model, calls[0])
    for call in calls * 2:
        assert_alike(fused, model, *call)


def test_one_graph_serves_all_sizes():
    def function(m, x):
        batch, _, height, width = x.shape
        assert isinstance(batch, int) and height > 1
        y = m.bn(F.interpolate(x, (height * 2, width + 1))).relu()
        return (
            y.reshape(batch, -1) / width**0.5 + torch.zeros(batch, 1) + torch.arange(batch)[:, None]
        )

    model = Parts(function)
    fused = ne.fuse(model, (images(),))
    for side in range(2, 12):
        assert_same_answers(fused, model, images(batch=side, side=side))
    assert "fell back" not in ne.explain(fused)
    assert sums_in(fused, images()) >= 1


def test_a_model_that_pins_each_size_ends_in_its_own_code():
    model = with_block(lambda m, x: m.block(x).view(len(x), -1))
    fused = ne.fuse(model, (images(),))
    for batch in range(1, 12):
        assert_same_answers(fused, model, images(batch=batch))
        assert sums_in(fused, images(batch=batch)) == 1
    assert "each new size needs a graph of its own" in ne.explain(fused)


def test_numpys_constants_and_pure_functions_are_traced():
    def function(m, x):
        y = m.bn(m.a(x)) / np.sqrt(2) * np.pi + Mode.B.value
        return y.relu() / int(np.prod(x.shape[2:]))

    assert "batch_norm" not in kernels_of(fuse_and_check(Parts(function)), images())


def test_one_call_with_bad_values_costs_no_fusion():
    model = Parts(lambda m, tokens: (m.table(tokens) * 2 + 1).relu(), table=nn.Embedding(5, C))
    tokens = torch.arange(5)
    fused = ne.fuse(model, (tokens,))
    for given in (tokens, tokens[:3]):
        with pytest.raises(IndexError):
            fused(given + 9)
        assert sums_in(fused, given) == 1


def test_modules_and_tensors_that_the_call_makes():
    def function(m, x):
        with torch.no_grad():
            return nn.ReLU()(m.bn(x)) + torch.tensor([0.5], dtype=x.dtype)

    assert kernels_of(fuse_and_check(Parts(function)), images())["fused_sum"] == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.TransformerEncoderLayer(C, 2, 16, batch_first=True),
        lambda: nn.GRU(C, C, batch_first=True),
    ],
)
def test_pytorchs_larger_layers_keep_their_own_kernels(make, device):
    def function(m, x):
        return m.layer(m.bn(x).relu().flatten(2).mT.contiguous())

    model = Parts(function, layer=make()).requires_grad_(False)
    fused, x = fuse_and_check(model, device), images(device)
    with torch.no_grad():
        expected = kernels_of(model, x)
    del expected["batch_norm"], expected["relu"]
    assert kernels_of(fused, x) == expected | {"fused_sum": 1}


def test_submodules_with_the_names_of_keywords():
    layers = collections.OrderedDict({"in": batch_norm(), "class": nn.ReLU(), "1-2": nn.Tanh()})
    assert sums_in(fuse_and_check(nn.Sequential(layers).eval()), images()) == 1


def test_a_size_that_a_submodule_stores():
    def store(m, x):
        m.height = int(x.size(2))
        return m.block(x)

    model = Parts(lambda m, x: m.bn(m.inner(x)) * m.inner.height, inner=with_block(store))
    model(images())
    assert sums_in(fuse_and_check(model), images()) == 1


def test_a_list_that_the_caller_fills_for_its_submodule():
    def function(m, x):
        m.factors.append(x.size(2))
        return m.inner(x)

    inner = with_block(lambda m, x: m.block(x) * m.factors[-1])
    model = Parts(function, inner=inner, factors=[1])
    inner.factors = model.factors
    fused = ne.fuse(model, (images(),))
    assert_same_answers(fused, model, images(side=9))


def test_gradients_inside_the_model():
    def function(m, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(m.block(x).sum(), x)[0]

    fuse_and_check(with_block(function))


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


UNUSED_ARITHMETIC = {
    "floor division": lambda batch: 8 // (batch - 5),
    "division": lambda batch: 8 / (batch - 5) + 1,
    "remainder": lambda batch: 8 % (batch - 5),
    "power": lambda batch: abs(batch - 5) ** -0.5,
}


@pytest.mark.parametrize("is_for_dynamo", [False, True])
@pytest.mark.parametrize("name", UNUSED_ARITHMETIC)
def test_unused_arithmetic_on_sizes_keeps_its_error(name, is_for_dynamo):
    def function(m, x):
        y = m.bn(x)
        UNUSED_ARITHMETIC[name](x.shape[0])
        return y.relu()

    fused = fuse_and_check(Parts(for_dynamo(function) if is_for_dynamo else function))
    assert kernels_of(fused, images(batch=4)) == {"fused_sum": 1}
    with pytest.raises(ZeroDivisionError):
        fused(images(batch=5))
