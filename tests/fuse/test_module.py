"""The result of `fuse` as an ordinary module."""

import copy
import dataclasses
import gc
import inspect
import io
import re
import threading
import weakref
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from fusing import (
    C,
    Parts,
    assert_alike,
    assert_same_answers,
    images,
    kernels_of,
    sums_in,
    with_block,
)
from torch import nn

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


def test_a_pickle_names_one_entry_point(fused, device):
    x, file = images(device), io.BytesIO()
    expected = fused(x.clone())
    torch.save(fused, file)
    assert set(re.findall(rb"torch_naryeltwise[\w.]*\n\w+", file.getvalue())) == {
        b"torch_naryeltwise._fusion\nrestore"
    }
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    assert ne.explain(loaded) == ne.explain(fused)
    torch.testing.assert_close(loaded(x), expected, rtol=0, atol=0)


class Network(Parts):
    """Its documentation."""

    def features(self, x):
        return self.block(x)

    def forward(self, x, others=(), *, shift=None, negate=False, gain=1.0):
        y = self.bn(self.features(x)) + sum(others) + (0 if shift is None else shift)
        return (-y if negate else y) * gain


@pytest.fixture
def network():
    return Network(None, block=with_block(None).block, out_channels=C)


def test_it_has_the_models_class_methods_signature_and_keys(network):
    x = images()
    fused = ne.fuse(network, (x,))
    assert [type(m) for m in fused.modules()] == [type(m) for m in network.modules()]
    assert str(fused) == str(network) and fused.out_channels == C
    assert inspect.signature(fused.forward) == inspect.signature(network.forward)
    assert fused.forward.__name__ == "forward" and fused.forward.__self__ is fused
    torch.testing.assert_close(fused.state_dict(), network.state_dict(), rtol=0, atol=0)
    assert kernels_of(fused.features, x) == {"fused_sum": 1}
    assert_alike(fused.features, network.features, x)


def test_other_arguments_than_the_examples(network):
    x, y = images(), images(batch=3)
    fused = ne.fuse(network, example_kwargs={"x": x, "others": [x], "negate": True})
    for args, kwargs in [
        ((y,), {}),
        ((y, [y, -y]), {"shift": y}),
        ((y, (y,)), {"shift": 2, "negate": True}),
        ((), {"gain": 0.5, "x": y}),
        ((), {"gain": 3.0, "x": x}),
        ((y,), {"shift": torch.ones(7, dtype=torch.long)}),
    ]:
        assert_alike(fused, network, *args, **kwargs)
        assert "batch_norm" not in kernels_of(fused, *args, **kwargs)
    with pytest.raises(TypeError, match="unexpected keyword argument 'other'"):
        fused(x, other=1)


def test_arguments_that_no_graph_takes(network):
    x = images()
    fused = ne.fuse(network, (x,))
    torch.testing.assert_close(fused(x, iter([x])), network(x, iter([x])))
    assert sums_in(fused, x, iter([x])) == 1
    assert "its own code  it takes or gives an object of type list_iterator" in ne.explain(fused)


@dataclasses.dataclass
class Record:
    features: torch.Tensor
    size: torch.Size


def test_records_and_named_tuples_go_in_and_out():
    model = Parts(
        lambda m, x: (Record(m.bn(x.features).relu(), x.features.shape), x.features.max(1))
    )
    fused, given = ne.fuse(model, (Record(images(), None),)), Record(images(batch=3), None)
    (record, top), (wanted, wanted_top) = fused(given), model(given)
    assert type(record) is Record and record.size == wanted.size and sums_in(fused, given) == 1
    torch.testing.assert_close(
        (record.features, top.indices), (wanted.features, wanted_top.indices)
    )


def test_a_shallow_copy_and_a_replica_use_their_own_parts(network):
    x = images()
    fused = ne.fuse(network, (x,))
    network.bn = nn.Identity()
    for twin in (copy.copy(fused), fused._replicate_for_data_parallel()):
        twin._modules = {**twin._modules, "bn": nn.Identity()}
        assert_alike(twin, network, x)
    assert not torch.allclose(fused(x), network(x))


def test_data_parallel(network, gpu):
    fused, x = ne.fuse(network.to(gpu), (images(gpu),)), images(gpu, 4)
    assert_alike(nn.DataParallel(fused, [0, 0]), network, x)


def test_a_fused_model_can_be_fused_again_and_is_freed(network):
    x = images()
    fused = ne.fuse(ne.fuse(network, (x,)), (x,))
    assert_alike(fused, network, x)
    assert sums_in(fused, x) == 2
    weight = weakref.ref(fused.a.weight)
    del fused
    gc.collect()
    assert weight() is None


def test_cuda_graphs(gpu):
    model, x = Parts(every_rule).to(gpu), images(gpu)
    fused, graph = ne.fuse(model, (x,)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fused(x)
        unseen_kind = fused(x=x)
    fused.label = "This drops the fused graph, which the caller's replay does not need."
    x.normal_(), fused.bn.weight.data.mul_(2)
    expected = fused(x)
    graph.replay()
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    torch.testing.assert_close(unseen_kind, expected, rtol=1e-2, atol=1e-2)


def test_explain():
    def function(m, x):
        return m.bn(m.biased(x)).relu(), m.act(m.bn(m.a(x))), x.relu_()

    text = ne.explain(ne.fuse(Parts(function, act=torch.nn.SELU()), images()))
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert "(the model) bias, BatchNorm2d, relu fused_sum" in lines
    assert "bn BatchNorm2d fused_sum" in lines
    assert "act SELU this package has no such activation" in lines
    assert (
        "(the model) relu_ it writes in place, and that may be seen through another name" in lines
    )


def test_errors():
    model, x = Parts(every_rule), images()
    with pytest.raises(TypeError, match=r"fuse: model must be an nn\.Module, but got function"):
        ne.fuse(every_rule, (x,))
    with pytest.raises(TypeError, match="fuse: example_inputs must be a list or tuple"):
        ne.fuse(model, {"x": x})
    with pytest.raises(TypeError, match="fuse: example_kwargs must be a dict"):
        ne.fuse(model, (), [x])
    with pytest.raises(TypeError, match=r"fuse: .* cannot copy its attribute inner\.lock"):
        ne.fuse(Parts(None, inner=Parts(None, lock=threading.Lock())), (x,))
    with pytest.raises(ValueError, match="fuse: gamma is on the meta device"):
        ne.fuse(Parts(every_rule).to("meta"), (x.to("meta"),))
    with pytest.raises(TypeError, match="explain: fused must be a result of fuse"):
        ne.explain(model)
    with pytest.raises(RuntimeError, match="channels"):
        ne.fuse(model, (x[:, :3],))
    with pytest.raises(ValueError, match="its submodule bn is in training mode"):
        ne.fuse(model.bn.train() and model, (x,))
    with pytest.raises(ValueError, match=r"the model is in training mode; call model\.eval"):
        ne.fuse(model.train(), (x,))
