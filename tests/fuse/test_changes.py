"""Changes to a fused model, or to what its code reads, take effect as they do on the model."""

import copy
import dataclasses
import enum
import logging
import sys
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from fusing import C, Parts, assert_alike, batch_norm, for_dynamo, images, kernels_of, sums_in
from torch import nn

import torch_naryeltwise as ne

GAIN = 1.0
THIS_MODULE = sys.modules[__name__]
settings = types.ModuleType("settings")


@dataclasses.dataclass(slots=True)
class Limits:
    ceiling: float = 6.0


class Base(nn.Module):
    threshold = 0.1


class Model(Base):
    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.fc = nn.Conv2d(C, C, 1), batch_norm(), nn.Conv2d(C, C, 1)
        self.act, self.extra = nn.LeakyReLU(0.1), nn.ModuleList()
        self.register_buffer("offset", torch.randn(C, 1, 1))
        self.table, self.cfg = torch.ones(1), {"t": 0.5, "factors": [1.0]}
        self.options, self.limits, self.scale0 = types.SimpleNamespace(on=True), Limits(), [2.0]
        self.eval()

    def finish(self, y):
        return y.clamp(self.threshold, self.limits.ceiling)

    def forward(self, x):
        y = self.act(self.bn(self.conv(x)) + self.offset) * self.cfg["t"] * self.cfg["factors"][-1]
        y = y * GAIN * getattr(settings, "gain", 1.0) * getattr(self, f"scale{0}")[0] * self.table
        for layer in self.extra:
            y = layer(y)
        return self.finish(self.fc(y) if self.options.on else y)


def trained():
    torch.manual_seed(1)
    return Model().state_dict()


CHANGES = {
    "class attribute": lambda m, patch: patch.setattr(Base, "threshold", 0.3),
    "subclass attribute": lambda m, patch: patch.setattr(Model, "threshold", 0.3, raising=False),
    "method": lambda m, patch: patch.setattr(Model, "finish", lambda self, y: -y),
    "global": lambda m, patch: patch.setattr(THIS_MODULE, "GAIN", 2.0),
    "another module's global": lambda m, patch: patch.setattr(settings, "gain", 2.0, raising=False),
    "attribute": lambda m, _: setattr(m, "threshold", 0.3),
    "layer's attribute": lambda m, _: setattr(m.act, "negative_slope", 0.5),
    "eps": lambda m, _: setattr(m.bn, "eps", 1.0),
    "dict": lambda m, _: m.cfg.update(t=0.9),
    "list in a dict": lambda m, _: m.cfg["factors"].append(3.0),
    "namespace": lambda m, _: setattr(m.options, "on", False),
    "slot": lambda m, _: setattr(m.limits, "ceiling", 0.2),
    "computed name": lambda m, _: m.scale0.insert(0, 3.0),
    "submodule": lambda m, _: setattr(m, "fc", nn.Identity()),
    "appended submodule": lambda m, _: m.extra.append(nn.Tanh()),
    "submodule's forward": lambda m, _: setattr(m.act, "forward", torch.sin),
    "submodule's class": lambda m, _: setattr(m.act, "__class__", nn.Tanh),
    "buffer": lambda m, _: setattr(m, "offset", torch.ones(C, 1, 1)),
    "parameter": lambda m, _: setattr(m.conv, "bias", None),
    "plain tensor": lambda m, _: m.table.mul_(2),
    "write": lambda m, _: m.bn.weight.neg_(),
    "write through a view": lambda m, _: m.bn.running_mean[2:].zero_(),
    "new data": lambda m, _: setattr(m.bn.bias, "data", torch.ones(C)),
    "round trip through half": lambda m, _: m.to(torch.bfloat16).float(),
    "checkpoint": lambda m, _: m.load_state_dict(trained()),
    "assigned checkpoint": lambda m, _: m.load_state_dict(trained(), assign=True),
    "trained statistics": lambda m, _: (m.bn.train()(torch.ones(2, C, 2, 2)), m.bn.eval()),
}
# These need no new graph.
NEW_VALUES = {"plain tensor", "write", "write through a view", "new data", "checkpoint"}
NEW_VALUES |= {"trained statistics"}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", CHANGES)
def test_change(name, mode, monkeypatch):
    model, x = Model(), images()
    with mode():
        fused = copy.deepcopy(ne.fuse(model, (x,)))
        before = fused(x)
        for contender in (fused, model):
            CHANGES[name](contender, monkeypatch)
        assert ("has changed" in ne.explain(fused)) == (name not in NEW_VALUES)
        assert not torch.equal(fused(x), before)
        assert_alike(fused, model, x)
        assert "batch_norm" not in kernels_of(fused, x)


def test_a_variable_of_an_enclosing_function():
    gain, x = 1.0, images()
    model = Parts(lambda m, x: m.bn(x).relu() * gain)
    fused = ne.fuse(model, (x,))
    gain = 2.0
    assert_alike(fused, model, x)


def test_a_submodule_that_trains_for_a_while():
    model, x = Model(), images()
    fused = ne.fuse(model, (x,))
    fused.bn.train(), model.bn.train()
    assert_alike(fused, model, x)
    fused.eval(), model.eval()
    assert_alike(fused, model, x)
    assert "batch_norm" not in kernels_of(fused, x)


def test_an_untraceable_submodule_that_is_replaced():
    model, x = Model(), images()
    model.fc = Parts(lambda m, x: x * x.sum().item())
    fused = ne.fuse(model, (x,))
    fused.fc = model.fc = nn.Identity()
    assert_alike(fused, model, x)
    assert "batch_norm" not in kernels_of(fused, x)


def test_checkpoints_go_both_ways_whatever_the_values():
    model, x = Parts(lambda m, x: m.bn(m.a(x))), images()
    untrained = copy.deepcopy(model)
    nn.init.zeros_(untrained.bn.weight)
    fused = ne.fuse(untrained, (x,))
    fused.load_state_dict(model.state_dict())
    untrained.load_state_dict(fused.state_dict())
    assert_alike(fused, model, x)
    assert_alike(untrained, model, x)
    assert kernels_of(fused, x) == {"fused_sum": 1}


def test_other_weights_for_one_call():
    model, x = Model(), images()
    fused, weights = ne.fuse(model, (x,)), trained()
    found, expected = (torch.func.functional_call(m, weights, x) for m in (fused, model))
    torch.testing.assert_close(found, expected)
    assert_alike(fused, model, x)


def test_a_model_that_changes_before_each_call_stops_being_traced():
    model, x = Model(), images()
    fused = ne.fuse(model, (x,))
    for step in range(40):
        fused.threshold = model.threshold = step / 100
        assert_alike(fused, model, x)
    assert sums_in(fused, x) == 0 and "fused again too often" in ne.explain(fused)


def config_from(home):
    return type("Config", (), {"__module__": home})()


# Each has an object, and a function that reads its attribute `act`, which is a list.
HIDDEN_READS = {
    "a module named like logging": (config_from("logging_utils"), lambda cfg: len(cfg.act)),
    "a module named like typing": (config_from("typing_helpers"), lambda cfg: len(cfg.act)),
    "format": (config_from("model"), lambda cfg: len("{0.act}".format(cfg))),  # noqa: UP030, UP032
    "format_map": (config_from("model"), lambda cfg: len("{c.act}".format_map({"c": cfg}))),
    "repr": (types.SimpleNamespace(), lambda cfg: len(f"{cfg}")),
}


@pytest.mark.parametrize("name", HIDDEN_READS)
def test_a_setting_that_is_read_out_of_sight(name):
    config, read = HIDDEN_READS[name]
    config.act = ["relu"]
    model, x = Parts(lambda m, x: m.bn(x).relu() * read(m.config), config=config), images()
    fused = ne.fuse(model, (x,))
    for change in (lambda cfg: cfg.act.append("tanh"), lambda cfg: setattr(cfg, "act", [])):
        change(fused.config), change(model.config)
        assert_alike(fused, model, x)


class Shared(type):
    gain = 2


class Plain(metaclass=Shared):
    factor = 2


class Other:
    factor = 3


class Text(str):
    pass


def gain_of(*, gain=2):
    return gain


def match_gain(options):
    match options:
        case types.SimpleNamespace(gains=[gain]):
            return gain


def odd_settings():
    """Functions that give 2, each with a change after which it gives 3."""
    plain, record, text, get = Plain(), Other(), Text("a"), getattr
    record.factor = text.gain = 2
    holder = types.SimpleNamespace(gains=[2])
    mode = enum.Enum("Mode", {"FAST": {"gain": 2}})
    return [
        (gain_of, lambda set: set(gain_of, "__code__", (lambda *, gain: 3).__code__)),
        (gain_of, lambda set: set(gain_of, "__kwdefaults__", {"gain": 3})),
        (lambda: plain.factor, lambda set: set(plain, "__class__", Other)),
        (lambda: record.factor, lambda set: set(record, "__dict__", {})),
        (lambda: Plain.gain, lambda set: set(Shared, "gain", 3)),
        (lambda: text.gain, lambda set: set(text, "gain", 3)),
        (lambda: mode.FAST.value["gain"], lambda _: mode.FAST.value.update(gain=3)),
        (lambda: match_gain(holder), lambda _: holder.gains.__setitem__(0, 3)),
        (lambda: get(holder, "GAINS".lower())[0], lambda _: holder.gains.__setitem__(0, 3)),
    ]


@pytest.mark.parametrize("index", range(len(odd_settings())))
def test_a_setting_in_an_odd_place(index, monkeypatch):
    read, change = odd_settings()[index]
    model, x = Parts(lambda m, x: m.bn(x).relu() * read()), images()
    fused = ne.fuse(model, (x,))
    assert read() == 2
    change(monkeypatch.setattr)
    assert read() == 3
    assert_alike(fused, model, x)


def test_the_level_of_a_logger(monkeypatch):
    logger = logging.getLogger("a model")
    model, x = Parts(lambda m, x: m.bn(x).relu() * (logger.level + 1)), images()
    fused = ne.fuse(model, (x,))
    monkeypatch.setattr(logger, "level", logging.ERROR)
    assert_alike(fused, model, x)


def plain(m, x):
    y = m.bn(m.a(x))
    return F.max_pool2d(F.relu(y + y.sigmoid()), 2) - torch.special.erf(y[..., :1, :1])


def doubled(function):
    return lambda *args, **kwargs: function(*args, **kwargs) * 2


PATCHES = [(F, "conv2d"), (F, "relu"), (torch, "relu"), (torch, "max_pool2d")]
PATCHES += [(torch.Tensor, "sigmoid"), (torch.Tensor, "__add__"), (nn.Module, "__call__")]


@pytest.mark.parametrize("function", [plain, for_dynamo(plain)])
def test_patches_of_pytorch_that_come_and_go(function):
    model, x = Parts(function), images()
    fused = ne.fuse(model, (x,))
    before, kernels = fused(x), kernels_of(fused, x)
    assert ("traced by Dynamo" in ne.explain(fused)) == (function is not plain)
    for owner, name in PATCHES * 4:  # A new graph for each would use up the module's credit.
        with mock.patch.object(owner, name, doubled(getattr(owner, name))):
            assert not torch.equal(fused(x), before)
            assert_alike(fused, model, x)
            assert f"{name} is patched" in ne.explain(fused)
        assert torch.equal(fused(x), before)
    with mock.patch.object(torch.Tensor, "cumsum", None):  # The model does not use it.
        assert kernels_of(fused, x) == kernels and "fused_sum" in kernels
    with mock.patch.object(torch.special, "erf", torch.sin):
        assert_alike(fused, model, x)


@pytest.mark.parametrize("function", [plain, for_dynamo(plain)])
@pytest.mark.parametrize("owner, name", [(torch, "relu"), (F, "conv2d"), (torch.Tensor, "sigmoid")])
def test_a_patch_that_is_in_place_during_fuse(function, owner, name):
    model, x, original = Parts(function), images(), getattr(owner, name)
    with mock.patch.object(owner, name, lambda *args: print(end="") or original(*args) * 2):
        fused = ne.fuse(model, (x,))
        assert_alike(fused, model, x)
    assert_alike(fused, model, x)
    assert "sigmoid" not in kernels_of(fused, x)


@pytest.mark.parametrize("owner, name", [(F, "layer_norm"), (nn.LayerNorm, "forward")])
def test_a_patch_reaches_a_norm_that_runs_alone(owner, name):
    model, x = Parts(lambda m, x: m.norm(x) * x.sum().item(), norm=nn.LayerNorm(7)), images()
    fused = ne.fuse(model, (x,))
    assert "its op alone" in ne.explain(fused)
    with mock.patch.object(owner, name, doubled(getattr(owner, name))):
        assert_alike(fused, model, x)


def test_a_loggers_handlers():
    logger, x = logging.Logger("of the model"), images()
    model = Parts(lambda m, x: m.bn(x).relu() + len(logger.handlers))
    fused = ne.fuse(model, (x,))
    logger.addHandler(logging.NullHandler())
    assert_alike(fused, model, x)
    assert "batch_norm" not in kernels_of(fused, x)
