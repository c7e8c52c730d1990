"""The result of `fuse` as an ordinary module."""

import copy
import io
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from fusing import C, Parts, assert_same_answers, images, kernels_of

import torch_naryeltwise as ne


def every_rule(m, x):
    y = m.bn(m.a(x))
    y += m.bn2(m.biased(x))
    y = m.bn(m.b(m.relu(y)))
    y = m.bn2(m.c(y))
    y[:, :3] += m.narrow(x)
    top = torch.maximum(y, x).maximum(m.shift)
    x[:, :1] *= 1
    normalized = F.normalize(y) * m.gamma.view(-1, 1, 1)
    first = m.shift[:, : x.size(1) // C]
    return OrderedDict(joined=torch.cat([top, normalized], 1), rest=[y * first, None])


@pytest.fixture
def model(device):
    return Parts(every_rule).to(device)


@pytest.fixture
def fused(model, device):
    fused = ne.fuse(model, (images(device),))
    assert set(kernels_of(fused, images(device))) >= {"fused_sum", "shortcut", "eltwise"}
    return fused


def test_the_original_is_untouched_and_shares_nothing(model, device):
    state, text, x = copy.deepcopy(model.state_dict()), str(model), images(device)
    random_state = torch.get_rng_state()
    for tensor in ne.fuse(model, (x,)).state_dict().values():
        tensor.zero_()
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert str(model) == text and model.gamma.requires_grad
    assert torch.equal(torch.get_rng_state(), random_state)


def test_it_records_no_gradients_and_stays_in_eval_mode(fused, device):
    result = fused.train()(images(device).requires_grad_())
    assert type(result) is OrderedDict and not result["joined"].requires_grad
    assert not any(module.training for module in fused.modules())


def test_inference_mode(model, device):
    with torch.inference_mode():
        model = copy.deepcopy(model)
        fused = ne.fuse(model, (images(device),))
        assert_same_answers(fused, model, images(device))
    assert kernels_of(fused, images(device))["shortcut"] == 1


def test_it_moves_and_converts(device, dtype):
    model = Parts(every_rule)
    fused = ne.fuse(model, (images(),)).to(device, dtype, memory_format=torch.channels_last)
    x = images(device).to(dtype)
    assert fused(x)["joined"].dtype == dtype
    assert_same_answers(fused, model.to(device), x, max(20 * torch.finfo(dtype).eps, 2e-5))


def test_a_model_of_another_type(device, dtype):
    model, x = Parts(every_rule).to(device, dtype), images(device).to(dtype)
    fused = ne.fuse(model, (x,))
    assert kernels_of(fused, x)["shortcut"] == 1
    assert_same_answers(fused, model, x, max(20 * torch.finfo(dtype).eps, 1e-12))


def test_it_is_saved_whole_and_copied(fused, model, device):
    file = io.BytesIO()
    torch.save(fused, file)
    file.seek(0)
    for twin in (torch.load(file, weights_only=False), copy.deepcopy(fused)):
        assert_same_answers(twin, model, images(device, 3))
        assert kernels_of(twin, images(device)) == kernels_of(fused, images(device))
        assert ne.explain(twin) == ne.explain(fused)


def test_its_state_dict_fits_another_fusion_of_the_architecture(fused, model, device):
    other = ne.fuse(Parts(every_rule), (images(batch=1, side=4),)).to(device)
    other.load_state_dict(fused.state_dict())
    assert_same_answers(other, model, images(device))


def test_the_keys_that_stored_state_dicts_hold():
    fused = ne.fuse(Parts(lambda m, x: m.bn(m.b(m.bn(m.biased(x)).relu() + x))), (images(),))
    keys = ["biased.weight", "fusedsum.scale0", "fusedsum.bias0", "b.weight", "b.bias"]
    assert list(fused.state_dict()) == [f"model.graph.{key}" for key in keys]


def test_compile_and_export(fused, model, device):
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    assert_same_answers(compiled, model, images(device))
    exported = torch.export.export(fused, (images(device),)).module()
    assert_same_answers(exported, model, images(device))


def test_cuda_graphs(gpu):
    model, x = Parts(every_rule).to(gpu), images(gpu)
    fused, graph = ne.fuse(model, (x,)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fused(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(result, fused(x), rtol=0, atol=0)


class WithOptions(Parts):
    def forward(self, x, others, shift=None, negate=False):
        y = self.bn(x) + others[0] + (0 if shift is None else shift)
        return -y if negate else y


def test_several_arguments_and_keywords():
    model, x = WithOptions(None, out_channels=C), images()
    fused = ne.fuse(model, (x, [x], None, True))
    assert fused.out_channels == C
    y = images(batch=3)
    torch.testing.assert_close(fused(y, [-y], negate=True, shift=None), model(y, [-y], None, True))
    for arguments in [(y, [y]), (y, [y], None, False), (y, [y], y, True), (y[0], [y], None, True)]:
        with pytest.raises(TypeError, match=r"fused for the arguments \(a 4-D tensor, list, None"):
            fused(*arguments)


def test_other_kinds_of_arguments_are_refused():
    model = Parts(lambda m, x: m.bn(x["x"]) + (0 if x.get("shift") is None else x["shift"]))
    fused = ne.fuse(model, ({"x": images(), "shift": images()},))
    with pytest.raises(TypeError, match=r"but got \(\{shift: None, x: a 4-D tensor\}\)"):
        fused({"x": images(), "shift": None})
    with pytest.raises(TypeError, match=r"but got \(a 4-D tensor of torch\.uint8\)"):
        ne.fuse(Parts(lambda m, x: (x - 128) / 255 + x), (images(),))(images().byte())


def test_a_setting_reaches_the_model_or_is_refused():
    x = images()
    fused = ne.fuse(Parts(lambda m, x: m.bn(x) * m.gain * len(x), gain=1), (x,))
    fused.gain = 0
    assert not fused(x).any()
    with pytest.raises(AttributeError, match=r"Parts\.gain is fixed in a fused graph"):
        ne.fuse(Parts(lambda m, x: m.bn(x) * m.gain, gain=1), (x,)).gain = 0


def test_explain():
    def function(m, x):
        return m.bn(m.biased(x)).relu(), m.act(m.bn(m.a(x))), x.relu_()

    text = ne.explain(ne.fuse(Parts(function, act=torch.nn.ELU()), images()))
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert "(the model) bias, BatchNorm2d, relu fused_sum" in lines
    assert "(the model) BatchNorm2d a convolution's weights" in lines
    assert "act ELU this package has no such activation" in lines
    assert (
        "(the model) relu_ it writes in place, and that may be seen through another name" in lines
    )


def test_errors():
    model, x = Parts(every_rule), images()
    with pytest.raises(TypeError, match=r"fuse: model must be an nn\.Module, but got function"):
        ne.fuse(every_rule, (x,))
    with pytest.raises(TypeError, match="fuse: example_inputs must be a list or tuple"):
        ne.fuse(model, {"x": x})
    with pytest.raises(TypeError, match="explain: fused must be a result of fuse"):
        ne.explain(model)
    with pytest.raises(RuntimeError, match="channels"):
        ne.fuse(model, (x[:, :3],))
    with pytest.raises(ValueError, match="its submodule bn is in training mode"):
        ne.fuse(model.bn.train() and model, (x,))
    with pytest.raises(ValueError, match=r"the model is in training mode; call model\.eval"):
        ne.fuse(model.train(), (x,))
