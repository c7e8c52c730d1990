"""What the tracer refuses goes to Dynamo, and keeps all of `fuse`'s contract."""

import copy
import gc
import io
import random
import re
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from fusing import (
    C,
    Parts,
    assert_same_answers,
    for_dynamo,
    images,
    kernels_of,
    sums_in,
    units,
    with_block,
)
from torch import nn

import torch_naryeltwise as ne
from torch_naryeltwise._fusion.eager import dynamo_graphs
from torch_naryeltwise._fusion.eager.tracer import tracing


class Guarded(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm, self.gain = units(), nn.GroupNorm(2, C), 1.0
        self.eval()

    def forward(self, x, shift=0):
        try:
            return F.silu(self.norm(self.body(x))) * self.gain + shift
        except KeyError:
            return x


@pytest.fixture
def compilations(monkeypatch):
    seen, compile_graph = [], dynamo_graphs.Compiled
    monkeypatch.setattr(
        dynamo_graphs, "Compiled", lambda *a, **k: (seen.append(None), compile_graph(*a, **k))[1]
    )
    return seen


def test_one_graph_serves_every_mode_and_live_weights(device, launched, compilations):
    model = Guarded().to(device)
    fused = ne.fuse(model, (images(device),))
    for mode in (torch.no_grad, torch.enable_grad, torch.inference_mode):
        for twin in (fused, model):
            twin.body[1].weight.data += 1
        with mode():
            x = images(device)
            found = fused(x)
        assert found.is_inference() == (mode is torch.inference_mode) and not found.requires_grad
        assert_same_answers(fused, model, x.clone())
    assert not {"batch_norm", "silu", "relu"} & kernels_of(fused, images(device)).keys()
    assert (len(compilations), len(launched)) == (1, 6)
    assert "1 traced by Dynamo" in ne.explain(fused) and "0 left\nactiv" in ne.explain(fused)


def test_changes_to_the_model(device, exact_convolutions):
    model, x, seen = Guarded().to(device), images(device), []
    fused = ne.fuse(model, (x,))
    hook = fused.body[2].register_forward_hook(lambda *call: seen.append(None))
    assert_same_answers(fused, model, x)
    hook.remove()
    assert_same_answers(fused, model, x)
    assert len(seen) == 1
    fused.gain = model.gain = 3.0
    fused.body[2], model.body[2] = nn.Tanh().eval(), nn.Tanh().eval()
    assert_same_answers(fused, model, x)
    torch.testing.assert_close(fused(x, shift=x), fused(x) + x)
    assert_same_answers(fused.double(), model, x.double(), 1e-12)
    assert "group_norm" in kernels_of(fused, x.double())
    with pytest.raises(RuntimeError, match="channels"):
        fused(x.double()[:, :3])
    fused.norm.weight.requires_grad_(True)
    fused(x.double()).sum().backward()
    assert fused.norm.weight.grad.abs().sum() > 0


# The threads' checks switch TF32 off and on out of turn, so the fixture must set it back.
@pytest.mark.usefixtures("exact_convolutions")
def test_many_sizes_and_threads_take_few_compilations(compilations):
    model = Guarded()
    fused = ne.fuse(model, (images(),))

    def work(batch):
        for side in range(2, 9):
            assert_same_answers(fused, model, images(batch=batch, side=side))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, (1, 2, 3)))
    assert 1 < len(compilations) <= 6


def test_copies_pickles_exports_and_the_end():
    model, x, file = Guarded(), images(), io.BytesIO()
    fused = ne.fuse(model, (x,))
    torch.save(fused, file), file.seek(0)
    for twin in (copy.deepcopy(fused), torch.load(file, weights_only=False)):
        assert_same_answers(twin, model, x)
        assert "traced by Dynamo" in ne.explain(twin)
    torch.testing.assert_close(torch.export.export(fused, (x,)).module()(x), model(x))
    memory = weakref.ref(fused.body[0].weight.untyped_storage())
    del fused
    gc.collect()
    assert memory() is None


class Anchored(nn.Module):
    """It caches a grid for the last size, as YOLO's head does."""

    def __init__(self):
        super().__init__()
        self.body, self.shape, self.grid = units(), None, None
        self.register_buffer("stride", torch.tensor(8.0))
        self.eval()

    def forward(self, x):
        y = self.body(x)
        if self.shape != y.shape:
            steps = torch.arange(y.shape[3]).type_as(y)
            self.shape, self.grid = y.shape, steps * y.new_full(y.shape[3:], self.stride)
        return y + self.grid


def test_a_cache_that_changes_with_each_size(device, launched):
    model = Anchored().to(device)
    fused = ne.fuse(model, (images(device),))
    for side in [4, 5, 6, 7] * 3:
        assert_same_answers(fused, model, x := images(device, side=side))
        assert fused.shape == x.shape and fused.grid.tolist() == list(range(0, 8 * side + 1, 8))
    assert ne.explain(fused).startswith("graphs:      1 traced by Dynamo\n")


def test_tensors_that_the_host_sends(gpu, launched):
    def function(m, x):
        try:
            return m.block(m.block(m.block(x))) * torch.tensor(
                [m.step], device=x.device
            ) + torch.arange(7).to(x)
        finally:
            pass

    model = with_block(function, step=2).to(gpu)
    fused = ne.fuse(model, (images(gpu),))
    assert_same_answers(fused, model, images(gpu))
    assert len(launched) == 1 and "1 traced by Dynamo" in ne.explain(fused)


def test_a_failed_attempt_is_quiet_and_is_not_repeated(capfd, compilations, monkeypatch):
    class Branching(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            try:
                y = self.inner(x)
            finally:
                pass
            return y if y.sum().isfinite() else -y

    attempts, compile_it = [], torch.compile
    monkeypatch.setattr(torch, "compile", lambda *a, **k: attempts.append(1) or compile_it(*a, **k))
    model = Branching(Branching(Branching(units()))).eval()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        fused = ne.fuse(model, (images(),))
        assert_same_answers(fused, model, images(side=9))
    assert len(attempts) == 1 and not caught and capfd.readouterr() == ("", "")
    assert sums_in(fused, images()) == 3
    text = ne.explain(fused)
    assert re.search(r"Dynamo stops: .*test_dynamo.py:\d+", text) and "torch.where" in text


def test_other_threads_do_not_draw_the_same_numbers_twice():
    drawn, has_ended = [], threading.Event()

    def draw():
        while not has_ended.wait(0.002):
            drawn.append(torch.rand((), dtype=torch.double).item())

    model, x = Guarded(), images()
    (thread := threading.Thread(target=draw)).start()
    try:
        ne.fuse(model, (x,))
        count = len(drawn)
        while len(drawn) < count + 5:
            has_ended.wait(0.002)
    finally:
        has_ended.set(), thread.join()
    assert len(set(drawn)) == len(drawn)


def test_code_that_asks_for_the_grad_mode():
    def function(m, x):
        try:
            return m.block(x) * (2 if torch.is_grad_enabled() else 3)
        finally:
            pass

    model, x = with_block(function), images()
    fused = ne.fuse(model, (x,))
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            torch.testing.assert_close(fused(x), model(x))


def refused(function):
    return for_dynamo(lambda m, x: function(m, m.block(x)))


def with_an_assert(m, y):
    assert y.sum() < 1e6
    return y


BEYOND_DYNAMO = {
    "a list of layers": lambda m, y: y * (2 if m.bn in m.taps else 3),
    "python's random numbers": lambda m, y: y * random.random(),
    "an assert": with_an_assert,
    "numpy": lambda m, y: y * isinstance(np.prod(y.shape), np.int64),
}


@pytest.mark.parametrize("name", BEYOND_DYNAMO)
def test_what_dynamo_would_change_runs_as_it_is(name):
    model = with_block(refused(BEYOND_DYNAMO[name]))
    model.taps = [model.bn] * ("list" in name)
    fused, x = ne.fuse(model, (images(),)), images(batch=3)
    found, expected = ((random.seed(0), m(x))[1] for m in (fused, model))
    torch.testing.assert_close(found, expected)
    assert "traced by Dynamo" not in ne.explain(fused)


def test_a_counter_starts_where_the_models_does():
    def count(m, y):
        m.calls += 1
        return y + m.calls

    model, x = with_block(refused(count), calls=0), images()
    fused = ne.fuse(model, (x,))
    for calls in (1, 2, 3):
        torch.testing.assert_close(fused(x), model(x))
        assert fused.calls == calls


def test_an_attribute_that_requires_grad():
    fused = ne.fuse(with_block(refused(lambda m, y: y + m.prompt), prompt=torch.ones(1)), images())
    fused.prompt.requires_grad_()
    fused(x := images()).sum().backward()
    assert fused.prompt.grad.item() == x.numel()


def test_an_untested_python_goes_to_dynamo(monkeypatch):
    monkeypatch.setattr(tracing, "_LAST_KNOWN_PYTHON", (3, 0))
    fused = ne.fuse(model := Parts(lambda m, x: m.bn(x).relu()), (images(),))
    assert_same_answers(fused, model, images())
    assert "1 traced by Dynamo" in ne.explain(fused)


def compiled_in_place(model):
    model.compile()
    return model


def with_compiled_forward(model):
    model.forward = torch.compile(model.forward)
    return model


def with_compiled_part(model):
    model.block = torch.compile(model.block)
    return model


@pytest.mark.parametrize(
    "compiled", [torch.compile, compiled_in_place, with_compiled_forward, with_compiled_part]
)
def test_a_compiled_model_is_fused_as_its_own_code(compiled):
    plain = with_block(lambda m, x: m.bn(m.block(x)).relu())
    model = compiled(copy.deepcopy(plain))
    fused = ne.fuse(model, (images(),))
    assert type(fused) is type(model) and fused.state_dict().keys() == model.state_dict().keys()
    for twin in (fused, copy.deepcopy(fused)):
        assert_same_answers(twin, plain, images())
        assert kernels_of(twin, images()) == {"fused_sum": 2}
        assert "2 fused" in ne.explain(twin)


QUESTIONS = {
    "is_compiling": torch.compiler.is_compiling,
    "is_dynamo_compiling": torch.compiler.is_dynamo_compiling,
    "a library's helper": transformers.utils.is_torchdynamo_compiling,
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_model_is_not_told_that_it_is_being_compiled(name):
    ask = QUESTIONS[name]
    model, x = with_block(refused(lambda m, y: y * (2 if ask() else 3))), images()
    fused = ne.fuse(model, (x,))
    assert_same_answers(fused, model, x)
    assert "1 traced by Dynamo" in ne.explain(fused)
    torch.testing.assert_close(torch.compile(fused, backend="eager")(x), model(x) * 2 / 3)


def test_an_encoder_keeps_its_zeros_where_the_input_is_padded():
    def function(m, y):
        tokens = y.flatten(2).transpose(1, 2)
        return m.encoder(tokens, src_key_padding_mask=m.padding)

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(C, 2, 8, batch_first=True), 1)
    padding = torch.arange(42).expand(2, 42) > 30
    model, x = with_block(refused(function), encoder=encoder, padding=padding), images()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*nested tensors")
        torch.testing.assert_close(ne.fuse(model, (x,))(x), model(x))


def test_other_threads_are_not_told_of_a_compilation(monkeypatch):
    answers, compile_graph = [], dynamo_graphs.Compiled

    def ask_meanwhile(*args, **kwargs):
        with ThreadPoolExecutor(1) as pool:
            answers.append(pool.submit(torch.compiler.is_compiling).result())
        return compile_graph(*args, **kwargs)

    monkeypatch.setattr(dynamo_graphs, "Compiled", ask_meanwhile)
    ne.fuse(Guarded(), (images(),))
    assert answers == [False]
