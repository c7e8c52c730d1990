"""A GPU's check of the weights' limits comes late, unless the host waits for it."""

import gc

import pytest
import torch
from emulated_cuda import report_limits_late
from fusing import Parts, assert_same_answers, images
from torch.multiprocessing.reductions import StorageWeakRef

import torch_naryeltwise as ne
from torch_naryeltwise._fusion.graph.derivation import Derivation

pytestmark = pytest.mark.usefixtures("gpu_rules")
LARGE = 3e6  # As a mean, it is too large for the norm to become a scale and a bias.


@pytest.fixture(autouse=True)
def waits(device, monkeypatch):
    torch.compiler.reset()
    report_limits_late(monkeypatch, device)
    calls, ask = [], Derivation.find_culprits
    monkeypatch.setattr(Derivation, "find_culprits", lambda *call: (calls.append(1), ask(*call))[1])
    return calls


@pytest.fixture
def x(device):
    return torch.full_like(images(device), LARGE)


def norm_and_relu(m, x):
    return m.bn(x).relu()


def model_with(mean, device):
    model = Parts(norm_and_relu).to(device)
    model.bn.running_mean.fill_(mean)
    return model


def compiled(model):
    return torch.compile(model, backend="naryeltwise")


@pytest.mark.parametrize("front_end", ["fuse", "back end"])
@pytest.mark.parametrize("earlier_writes", [0, 10])
def test_each_counted_write_is_checked_before_the_call(earlier_writes, front_end, x, device):
    model = model_with(0, device)
    fused = ne.fuse(model, (x,)) if front_end == "fuse" else compiled(model)
    for mean in (0, *range(earlier_writes), LARGE):
        for contender in (fused, model):
            contender.bn.running_mean.fill_(mean)
        assert_same_answers(fused, model, x)


def test_other_memory_is_checked_before_the_call(x, device):
    model = model_with(0, device)
    fused = ne.fuse(model, (x,))
    for contender in (fused, model):
        contender.bn.running_mean.data = torch.full_like(model.bn.running_mean, LARGE)
    assert_same_answers(fused, model, x)


def test_each_model_of_a_shared_graph_is_checked(x, device):
    for model in [model_with(mean, device) for mean in (0, LARGE)]:
        assert_same_answers(compiled(model), model, x)


def test_a_model_that_follows_a_deleted_one_is_checked(x, device):
    for mean in (0, 1, 2, LARGE):
        model = model_with(mean, device)
        assert_same_answers(compiled(model), model, x)
        storage = StorageWeakRef(model.bn.running_mean.untyped_storage())
        del model
        gc.collect()
        assert mean == 0 or storage.expired()  # Dynamo may keep the model that it compiled.
        del storage


def test_models_that_take_turns_wait_once_each(x, device, waits):
    models = [model_with(mean, device) for mean in (0, 1)]
    models[1].bn.running_mean.add_(1)
    for model in models * 5:
        assert_same_answers(compiled(model), model, x)
    assert len(waits) == 2


def test_another_model_does_not_swallow_an_alarm(x, device):
    written, other = (model_with(0, device) for _ in range(2))
    with torch.no_grad():
        compiled(written)(x), compiled(other)(x)
        written.bn.running_mean.data.fill_(LARGE)
        compiled(written)(x).cpu(), compiled(other)(x).cpu()
    assert_same_answers(compiled(written), written, x)
