"""What each release stored must open whole, and give the same answers."""

import ast
import copy
import io
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import stored_models
import torch
from stored_models import CONTENTS, EXPORTED, OurModules, build, example, stored, trained
from torch import nn

import torch_naryeltwise as ne
from torch_naryeltwise import migrate
from torch_naryeltwise.migrate import from_release_0_1

DATA = Path(__file__).parent / "data"
# Their keys would be the same for another computation.
UNCLEAR = {
    stored_models.AmbiguousFolds: "do not show which calls of a shared convolution were folded",
    stored_models.InfiniteScale: r"model\.graph\.fusedsum\.scale0 is not finite",
}
EVERY_MODEL = [(archive, make) for archive in CONTENTS for make in CONTENTS[archive]]
OWN_KEYS = [case for case in EVERY_MODEL if case[0] == "format2" or case[1] is OurModules]
FIRST_KEYS = [case for case in EVERY_MODEL if case not in OWN_KEYS and case[1] not in UNCLEAR]


def saved_again(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def assert_stored_answer(model, archive, make):
    x, expected = stored(archive, make, "answer.pt")
    with torch.no_grad():
        torch.testing.assert_close(model(x), expected)


def first_state_dict(make):
    return stored("format1", make, "state_dict.pt")


def filled(make, value):
    model = make().eval()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.fill_(value)
    return model


@pytest.mark.parametrize("archive", CONTENTS)
def test_every_stored_model_is_tested(archive):
    with zipfile.ZipFile(DATA / f"{archive}.zip") as files:
        folders = {name.partition("/")[0] for name in files.namelist()}
    assert folders == {make.__name__ for make in CONTENTS[archive]}


@pytest.mark.parametrize("archive, make", EVERY_MODEL)
def test_a_pickle(archive, make):
    model = stored(archive, make, "whole.pt")
    assert_stored_answer(model, archive, make)
    model.load_state_dict(stored(archive, make, "state_dict.pt"))
    for twin in (model, copy.deepcopy(model), saved_again(model), saved_again(saved_again(model))):
        assert_stored_answer(twin, archive, make)
        if archive == "format2" and make is not OurModules:
            assert " fused" in ne.explain(twin)


@pytest.mark.parametrize("archive, make", OWN_KEYS)
def test_a_state_dict_with_the_models_own_keys(archive, make):
    model, fresh = build(make, seed=1), saved_again(build(make, seed=2))
    model.load_state_dict(stored(archive, make, "state_dict.pt"))
    fresh.load_state_dict(saved_again(model.state_dict()))
    for twin in (model, fresh, copy.deepcopy(model), saved_again(model)):
        assert_stored_answer(twin, archive, make)
        assert type(twin) is type(make())


@pytest.mark.parametrize("archive, make", FIRST_KEYS)
def test_a_state_dict_of_the_first_release(archive, make):
    values = stored(archive, make, "state_dict.pt")
    model = from_release_0_1(make().eval(), (example(),), values)
    again = from_release_0_1(trained(make, seed=1), (example(),), saved_again(model.state_dict()))
    for twin in (model, again, copy.deepcopy(model), saved_again(model)):
        torch.testing.assert_close(twin.state_dict(), values, rtol=0, atol=0)
        assert_stored_answer(twin, archive, make)


@pytest.mark.parametrize("archive", ["format1", "format2"])
@pytest.mark.parametrize("make", EXPORTED)
def test_an_exported_program(archive, make):
    assert_stored_answer(stored(archive, make, "exported.pt2").module(), archive, make)


@pytest.mark.parametrize("make", [make for archive, make in FIRST_KEYS if archive == "format1"])
@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_neither_the_receivers_values_nor_the_keys_order_matter(make, value):
    values = dict(sorted(first_state_dict(make).items()))
    assert_stored_answer(from_release_0_1(filled(make, value), example(), values), "format1", make)


@pytest.mark.parametrize("make", [stored_models.Routed, stored_models.UntracedChild])
def test_the_arguments_stay_as_they_are(make):
    model, x, values = trained(make, seed=1), example(), first_state_dict(make)
    before = copy.deepcopy((model.state_dict(), x, values, torch.get_rng_state()))
    structure = str(model)
    migrated = from_release_0_1(model, (x,), values)
    migrated(x)
    for tensor in migrated.state_dict().values():
        tensor.zero_()
    after = model.state_dict(), x, values, torch.get_rng_state()
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert str(model) == structure and all(x.requires_grad for x in model.parameters())


def test_what_the_example_changes_is_undone():
    class Remembering(stored_models.UntracedRoot):
        def forward(self, x):
            self.last = x
            self.sizes.append(len(x))
            self.count += 1
            return super().forward(x)

    model = Remembering().eval()
    model.sizes, model.count = [], torch.zeros(())
    migrated = from_release_0_1(model, example(), first_state_dict(stored_models.UntracedRoot))
    assert (migrated.model.sizes, migrated.model.count) == ([], 0)
    assert not hasattr(migrated.model, "last")


def test_a_cache_of_the_receivers_weights_is_dropped():
    class Caching(stored_models.UntracedRoot):
        def train(self, mode=True):
            if mode:
                self.cached = None
            return super().train(mode)

        def forward(self, x):
            if self.cached is None:
                self.cached = self.head.bias.detach().sum()
            return super().forward(x) + self.cached

    make, model = stored_models.UntracedRoot, Caching().train().eval()
    values, (x, expected) = first_state_dict(make), stored("format1", make, "answer.pt")
    model(x)
    found = from_release_0_1(model, (x,), values)(x)
    torch.testing.assert_close(found, expected + values["model.head.bias"].sum())


def test_a_closure_uses_the_stored_weights():
    make = stored_models.UntracedRoot
    model = make().eval()
    model.register_forward_hook(lambda module, args, y: y + model.head.bias.sum())
    values, (x, expected) = first_state_dict(make), stored("format1", make, "answer.pt")
    found = from_release_0_1(model, (x,), values)(x)
    torch.testing.assert_close(found, expected + values["model.head.bias"].sum())


def test_under_inference_mode():
    make = stored_models.UntracedChild
    with torch.inference_mode():
        model = from_release_0_1(make().eval(), (example(),), first_state_dict(make))
    assert_stored_answer(model, "format1", make)


@pytest.mark.parametrize("make", [stored_models.EverySite, stored_models.SeResNet])
def test_the_result_has_the_models_device_and_type(make, device):
    model, values = make().eval().to(device, torch.double), first_state_dict(make)
    x, expected = stored("format1", make, "answer.pt")
    x = x.to(device, torch.double)
    found = from_release_0_1(model, (x,), values)(x)
    if make is stored_models.EverySite:
        found, expected = found["joined"], expected["joined"]
    assert (found.dtype, found.device) == (x.dtype, x.device)
    torch.testing.assert_close(found.to(expected), expected)


@pytest.mark.parametrize("make", UNCLEAR)
def test_keys_with_two_meanings_are_refused(make):
    with pytest.raises(ValueError, match=UNCLEAR[make]):
        from_release_0_1(make().eval(), (example(),), first_state_dict(make))


@pytest.mark.parametrize("make", [stored_models.SeResNet, stored_models.UntracedChild])
def test_each_missing_key_and_wrong_shape_is_refused(make):
    model, values = make().eval(), first_state_dict(make)
    for key in values:
        others = {name: value for name, value in values.items() if name != key}
        with pytest.raises(ValueError, match="the state dict does not fit this model"):
            from_release_0_1(model, (example(),), others)
        with pytest.raises(ValueError, match=f"{key} has another shape"):
            from_release_0_1(model, (example(),), {**others, key: values[key][None]})


def test_the_state_dict_of_another_model_is_refused():
    makes = stored_models.FUSED
    for make in makes:
        for values in [{}, *(first_state_dict(other) for other in makes if other is not make)]:
            if values.keys() != first_state_dict(make).keys():
                with pytest.raises(ValueError, match="the state dict does not fit this model"):
                    from_release_0_1(make().eval(), (example(),), values)


def test_an_example_that_does_not_fit():
    make = stored_models.UntracedRoot
    with pytest.raises(ValueError, match=r"the example does not reach model\.first"):
        from_release_0_1(make().eval(), (example() * 0,), first_state_dict(make))
    with pytest.raises(ValueError, match=r"the call with the example failed: .* channels"):
        from_release_0_1(make().eval(), (example()[:, :3],), first_state_dict(make))


def test_bad_arguments():
    make = stored_models.Residual
    model, x, values = make().eval(), example(), first_state_dict(make)
    for error, message, *arguments in [
        (TypeError, r"model must be an nn\.Module", make, (x,), values),
        (TypeError, "example_inputs must be a list or tuple", model, {"x": x}, values),
        (TypeError, "state_dict must be a dict", model, (x,), "weights.pt"),
        (ValueError, "all keys of release 0.1 start with", model, (x,), model.state_dict()),
        (ValueError, r"graph\.more has no place", model, (x,), values | {"model.graph.more": x}),
        (ValueError, "training mode", make(), (x,), values),
        (ValueError, "meta device", make().eval().to("meta"), (x,), values),
        (ValueError, "not a result of fuse", ne.fuse(model, (x,)), (x,), values),
    ]:
        with pytest.raises(error, match=f"from_release_0_1: .*{message}"):
            from_release_0_1(*arguments)


def test_a_graph_refuses_what_it_was_not_traced_for():
    model = stored("format1", stored_models.Residual, "whole.pt")
    with pytest.raises(TypeError, match=r"fused for \(a 4-D tensor\), but got \(a 3-D tensor\)"):
        model(example()[0])


def test_a_migrated_model_inside_a_fused_one():
    make = stored_models.SeResNet
    migrated = from_release_0_1(make().eval(), (example(),), first_state_dict(make))
    fused = ne.fuse(nn.Sequential(migrated, nn.Identity()).eval(), (example(),))
    assert_stored_answer(fused, "format1", make)


def test_other_threads_run_their_models_meanwhile(monkeypatch):
    make, x, answers, drawn = stored_models.Residual, example(), [], []
    other, forward, call = make().eval(), make.forward, nn.Module.__call__
    fused = ne.fuse(other, (x,))

    def serve():
        answers.append((other(x), fused(x), torch.is_autocast_enabled("cpu")))
        drawn.append(torch.rand(()).item())

    def forward_and_serve(self, x):
        if isinstance(x, torch.fx.Proxy):
            assert nn.Module.__call__ is not call
            pool.submit(serve).result()
        return forward(self, x)

    monkeypatch.setattr(make, "forward", forward_and_serve)
    model, values = make().eval(), first_state_dict(make)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(serve).result()
        migrated = from_release_0_1(model, (x,), values)
    assert len(answers) > 1 and torch.rand(()).item() not in drawn
    torch.testing.assert_close(answers, answers[:1] * len(answers))
    assert_stored_answer(migrated, "format1", make)


def test_it_is_imported_only_on_demand():
    script = f"""
import io, sys, zipfile, torch, torch_naryeltwise as ne
ne.fuse(torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.ReLU()).eval(), (torch.ones(1, 2),))
assert "torch_naryeltwise.migrate" not in sys.modules
pickle = zipfile.ZipFile({str(DATA / "format1.zip")!r}).read("Residual/whole.pt")
torch.load(io.BytesIO(pickle), weights_only=False)
assert "torch_naryeltwise.migrate.sites" in sys.modules
assert "torch_naryeltwise.migrate.rules" not in sys.modules
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_it_imports_nothing_of_fuse():
    files = Path(migrate.__file__).parent.rglob("*.py")
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    imports = [ast.unparse(x) for x in nodes if isinstance(x, (ast.Import, ast.ImportFrom))]
    assert imports and not [line for line in imports if "_fusion" in line]
