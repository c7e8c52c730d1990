"""A GPU's check of the weights' limits comes late, and yet no call may outrun it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from emulated_cuda import report_limits_late
from fusing import Parts, assert_same_answers, images

import torch_naryeltwise as ne
from torch_naryeltwise._fusion.graph.derivation import Derivation

pytestmark = pytest.mark.usefixtures("gpu_rules", "launched")
LARGE = 3e6  # As a mean, it is too large for the norm to become a scale and a bias.


@pytest.fixture(autouse=True)
def reviews(device, monkeypatch):
    """Gives a list, which grows whenever the host waits for all of the GPU's work."""
    torch.compiler.reset()
    report_limits_late(monkeypatch, device)
    calls, ask = [], Derivation.find_culprits
    monkeypatch.setattr(Derivation, "find_culprits", lambda *call: (calls.append(1), ask(*call))[1])
    return calls


@pytest.fixture
def x(device):
    return torch.full_like(images(device), LARGE)


def block(m, x):
    """It has enough kernels to be replayed."""
    return m.bn(x).relu().flip(1).sin().flip(2).cos().flip(3).sin().flip(1)


def model_with(mean, device, function=block):
    model = Parts(function).to(device)
    model.bn.running_mean.fill_(mean)
    return model


def compiled(model, mode=None):
    return torch.compile(model, backend="naryeltwise", mode=mode)


def write_unseen(device, *models):
    """The GPU is still busy when the next call comes."""
    if device == "cuda":
        torch.cuda._sleep(200_000_000)
    for model in models:
        model.bn.running_mean.data.fill_(LARGE)


FRONT_ENDS = {
    "replayed": lambda model, x: ne.fuse(model, (x,), cuda_graphs=True),
    "launched": lambda model, x: ne.fuse(model, (x,), cuda_graphs=False),
    "back end": lambda model, x: compiled(model, "reduce-overhead"),
}


@pytest.mark.parametrize("front_end", FRONT_ENDS)
@torch.no_grad()
def test_the_first_call_after_a_write_is_right(front_end, x, device, launched, reviews):
    model = model_with(0, device)
    fused = FRONT_ENDS[front_end](model, x)
    for _ in range(4):
        fused(x)
    assert not reviews and bool(launched) == (front_end != "launched")
    write_unseen(device, fused, model)
    assert_same_answers(fused, model, x)
    launched.clear(), reviews.clear()
    for _ in range(3):
        assert_same_answers(fused, model, x)
    assert not reviews and bool(launched) == (front_end != "launched")


@pytest.mark.parametrize("front_end", FRONT_ENDS)
@torch.no_grad()
def test_an_input_is_written_once(front_end, x, device):
    model = model_with(0, device, lambda m, x: block(m, x.add_(1)))
    fused = FRONT_ENDS[front_end](model, x.clone())
    for _ in range(4):
        fused(x.clone())
    write_unseen(device, fused, model)
    assert_same_answers(fused, model, x - 1)


@torch.no_grad()
def test_random_numbers_are_drawn_once(x, device):
    model = model_with(0, device, lambda m, x: F.dropout(block(m, x)))
    fused = compiled(model)
    fused(x)
    write_unseen(device, model)
    torch.manual_seed(1)
    found = fused(x)
    torch.manual_seed(1)
    expected = block(model.double(), x.double()) * F.dropout(torch.ones_like(x))
    torch.testing.assert_close(found, expected.float())


def test_other_memory_is_checked(x, device):
    model = model_with(0, device)
    fused = ne.fuse(model, (x,))
    for contender in (fused, model):
        contender.bn.running_mean.data = torch.full_like(model.bn.running_mean, LARGE)
    assert_same_answers(fused, model, x)


def test_each_model_of_a_shared_graph_is_checked(x, device):
    models = [model_with(mean, device) for mean in (LARGE, 0, LARGE)]
    with torch.no_grad():
        compiled(models[1])(x)
    for model in models * 2:
        assert_same_answers(compiled(model), model, x if model is not models[1] else x / LARGE)


@torch.no_grad()
def test_an_alarm_from_the_callers_own_graph_is_cleared_up(gpu, x, device):
    model, graph = model_with(0, device), torch.cuda.CUDAGraph()
    fused = ne.fuse(model, (x,))
    with torch.cuda.graph(graph):
        fused(x)
    write_unseen(device, fused)
    graph.replay()
    fused.bn.running_mean.data.zero_()
    assert_same_answers(fused, model, x / LARGE)


@pytest.mark.parametrize("function", [block, lambda m, x: block(m, x.mul_(1))])
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_the_wait_leaves_the_capture_of_another_thread_alone(gpu, cuda_graphs, function, device):
    model, x, graph = model_with(0, device, function), images(device), torch.cuda.CUDAGraph()
    fused, stream = ne.fuse(model, (x,), cuda_graphs=cuda_graphs), torch.cuda.Stream()

    def call():
        with torch.cuda.stream(stream):
            return fused(x)

    with ThreadPoolExecutor(1) as thread, torch.cuda.stream(torch.cuda.Stream()):
        # The allocator must have memory in its cache, since a capture forbids it to ask for more.
        thread.submit(lambda: [call() for _ in range(3)]).result()
        torch.cuda.synchronize()
        graph.capture_begin()
        doubled = 2 * x
        found = thread.submit(call).result()
        graph.capture_end()
        graph.replay()
    torch.cuda.synchronize()
    assert torch.equal(doubled, 2 * x) and "fell back" not in ne.explain(fused)
    torch.testing.assert_close(found.double(), model.double()(x.double()), rtol=1e-5, atol=1e-5)
