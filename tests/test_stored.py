"""What each release stored must open whole, and give the same answers."""

import copy
import io
import zipfile
from pathlib import Path

import pytest
import torch
from stored_models import EXPORTED, FUSED, OurModules, Residual, UntracedRoot, build
from torch import nn

import torch_naryeltwise as ne

ARCHIVES = {path.stem: path for path in sorted(Path(__file__).parent.glob("data/format?.zip"))}
MODELS = [*FUSED, OurModules]


def stored(archive, make, name):
    with zipfile.ZipFile(ARCHIVES[archive]) as files:
        file = io.BytesIO(files.read(f"{make.__name__}/{name}"))
    return torch.export.load(file) if name.endswith("pt2") else torch.load(file, weights_only=False)


def saved_again(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def assert_stored_answer(model, archive, make):
    x, expected = stored(archive, make, "answer.pt")
    with torch.no_grad():
        torch.testing.assert_close(model(x), expected)


@pytest.fixture(params=ARCHIVES)
def archive(request):
    return request.param


@pytest.mark.parametrize("make", MODELS)
def test_a_pickle(archive, make):
    model = stored(archive, make, "whole.pt")
    model.load_state_dict(stored(archive, make, "state_dict.pt"))
    for twin in (model, copy.deepcopy(model), saved_again(model)):
        assert_stored_answer(twin, archive, make)
        assert make is OurModules or " fused" in ne.explain(twin)


@pytest.mark.parametrize("make", MODELS)
def test_a_state_dict(archive, make):
    model, fresh = build(make, seed=1), saved_again(build(make, seed=2))
    model.load_state_dict(stored(archive, make, "state_dict.pt"))
    fresh.load_state_dict(saved_again(model.state_dict()))
    for twin in (model, fresh, copy.deepcopy(model), saved_again(model)):
        assert_stored_answer(twin, archive, make)
        assert type(twin) is type(make())


@pytest.mark.parametrize("make", EXPORTED)
def test_an_exported_program(archive, make):
    assert_stored_answer(stored(archive, make, "exported.pt2").module(), archive, make)


def test_a_first_state_dict_inside_another_module():
    holder, first = (
        nn.ModuleDict({"part": build(Residual, 1)}),
        stored("format1", Residual, "state_dict.pt"),
    )
    holder.load_state_dict({f"part.{key}": value for key, value in first.items()})
    assert_stored_answer(holder["part"], "format1", Residual)


def test_the_models_own_checkpoint_after_a_first_state_dict():
    model, other = build(UntracedRoot, seed=1), build(UntracedRoot, seed=2).double()
    model.load_state_dict(stored("format1", UntracedRoot, "state_dict.pt"))
    with pytest.raises(AttributeError):
        model.first(torch.ones(1))  # Its own parts would still have the earlier weights.
    model.double().load_state_dict(other.state_dict())
    x = stored("format1", UntracedRoot, "answer.pt")[0].double()
    torch.testing.assert_close((model(x), model.first(x)), (other(x), other.first(x)))


def test_a_first_state_dict_of_another_model():
    with pytest.raises(RuntimeError, match=r"from release 0\.1, and does not fit"):
        build(Residual, 1).load_state_dict(stored("format1", UntracedRoot, "state_dict.pt"), False)
