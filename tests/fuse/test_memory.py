"""What a fused model holds, and when it lets go."""

import copy
import gc
import weakref

import pytest
import timm
import torch
from fusing import C, Parts, assert_alike, images, sums_in, units, with_block
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import torch_naryeltwise as ne
from torch_naryeltwise._fusion.replay import memory

pytestmark = pytest.mark.usefixtures("gpu_rules")


@pytest.fixture
def no_collector():
    gc.collect(), gc.disable()
    yield
    gc.enable()


def memories_of(model):
    return [weakref.ref(x.untyped_storage()) for x in model.state_dict().values()]


def with_a_hook():
    model = nn.Sequential(*units(), nn.Identity(), *units()).eval()
    model[len(units())].register_forward_hook(lambda *call: None)
    return model


def fill_a_cache(m, x):
    if m.grid is None:
        m.grid = x[0] * 0
    return m.block(x) + m.grid


MODELS = {
    "traced": units,
    "timm": lambda: timm.create_model("resnet10t", in_chans=C).eval(),
    "branches on data": lambda: with_block(lambda m, x: m.block(x) if x.sum() < 1e9 else x),
    "has an effect": lambda: Parts(
        lambda m, x: m.inner(x), inner=with_block(fill_a_cache, grid=None)
    ),
    "has a hook": with_a_hook,
    "attention": lambda: Parts(
        lambda m, x: m.layer(m.bn(x).flatten(2).mT), layer=nn.TransformerEncoderLayer(C, 2, 16)
    ),
}


@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_memory_is_freed_without_the_collector(name, cuda_graphs, device, launched, no_collector):
    x = images(device, side=32)
    fused = ne.fuse(MODELS[name]().to(device), (x,), cuda_graphs=cuda_graphs)
    fused(x), fused(x), ne.explain(fused)
    floats = [
        ref
        for ref, x in zip(memories_of(fused), fused.state_dict().values(), strict=True)
        if x.ndim
    ]
    fused.double()
    assert not any(ref() for ref in floats)
    fused(x.double())
    memories = memories_of(fused)
    del fused
    assert not any(ref() for ref in memories)


def test_a_submodules_graph_does_not_keep_replaced_weights(no_collector):
    fused = ne.fuse(nn.Sequential(units(), units()).eval(), (images(),))
    fused[0](images())
    memories = memories_of(fused)
    fused.load_state_dict(copy.deepcopy(fused.state_dict()), assign=True)
    fused(images())
    assert not any(ref() for ref in memories)


def test_forward_outlives_the_name_of_its_model(no_collector):
    model, x = units(), images()
    fused = ne.fuse(model, (x,))
    forward, memories = fused.forward, memories_of(fused)
    fused[1].eps = model[1].eps = 0.5
    del fused
    assert_alike(forward, model, x)
    assert sums_in(forward, x) == 3
    del forward
    assert not any(ref() for ref in memories)


def live_bytes():
    gc.collect()
    tensors = (x for x in gc.get_objects() if type(x) in (torch.Tensor, nn.Parameter))
    storages = (x.untyped_storage() for x in tensors if x.layout is torch.strided)
    return sum({x._cdata: x.nbytes() for x in storages}.values())


def test_graphs_hold_no_copies_of_the_weights(device, pytorch_layers):
    layers = [
        nn.Conv2d(C, 256, 1),
        nn.Conv2d(256, 256, 3, padding=1),
        nn.BatchNorm2d(256),
        nn.ReLU(),
    ]
    model = Parts(lambda m, xs: [m.body(x) for x in xs], body=nn.Sequential(*layers))
    model, x = (part.to(device, memory_format=torch.channels_last) for part in (model, images()))
    fused = ne.fuse(model, ([x],), cuda_graphs=False)
    before = live_bytes()
    for count in range(1, 9):
        fused([x + i for i in range(count)])
    assert "cuDNN's epilogue" in ne.explain(fused)
    assert live_bytes() - before < layers[1].weight.nbytes / 10


class LargestResult(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.size = max(self.size, 0 if func.is_view else result.untyped_storage().nbytes())
        return result


VIEWS = {
    "tile": lambda big: big[:2, :, 100:106, 200:207],
    "frame": lambda big: big.view(2, 64, C, 8, 512)[:, 0],
    "every 50th pixel": lambda big: big[..., ::50, ::50],
    "tile in channels_last": lambda big: big.view(2, 512, 512, C).permute(0, 3, 1, 2)[..., :5, :4],
    "column": lambda big: big[:1, :, :9, 3:4],
    "expanded tile": lambda big: big[:1, :, :4, :4].expand(3, -1, -1, -1),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_small_view_of_much_memory(name, device, launched, monkeypatch):
    model = Parts(lambda m, x: (m.bn(x).relu(), x.flatten(2) * 2, m.a(x))).to(device)
    x = VIEWS[name](torch.randn(2, C, 512, 512, device=device))
    with LargestResult() as largest:
        memory.back_up([x]), memory.empty_in_same_order(x)
    assert largest.size <= 8 * x.numel() * 4
    fused = ne.fuse(model, (images(device),), cuda_graphs=True)
    for _ in range(4):
        found, expected = fused(x), copy.deepcopy(model).double()(x.double())
        torch.testing.assert_close(found, expected, rtol=2e-5, atol=2e-5, check_dtype=False)
        assert [y.stride() for y in found] == [y.stride() for y in model(x)]
    assert len(launched) >= 2


def test_a_view_of_a_tile_is_one_of_the_callers_memory(device, launched):
    fused = ne.fuse(
        Parts(lambda m, x: (m.bn(x), x[:, 1:])).to(device), (images(device),), cuda_graphs=True
    )
    x = VIEWS["tile"](torch.randn(2, C, 512, 512, device=device))
    for _ in range(3):
        view = fused(x)[1]
        assert (view.data_ptr(), view.stride()) == (x[:, 1:].data_ptr(), x.stride())


def test_a_trace_and_a_capture_copy_only_the_tile(gpu):
    big = torch.randn(2, C, 2048, 2048, device=gpu)
    fused = ne.fuse(units().to(gpu), (images(gpu),), cuda_graphs=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for _ in range(3):
        fused(input=big[..., :64, :64])
    assert torch.cuda.max_memory_allocated() - before < big.nbytes / 4
