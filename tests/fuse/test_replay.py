"""The replays of `fuse`. The CPU's cases run on an emulation of CUDA graphs."""

import copy
import gc
import io
import re
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import timm
import torch
import torch.nn.functional as F
from fusing import C, Parts, assert_same_answers, batch_norm, images, sums_in, with_block
from torch import nn

import torch_naryeltwise as ne
from bench.models.zoo import MODELS, randomize
from fuse.test_drawn import check as check_drawn_model
from torch_naryeltwise._fusion.eager.tracer import host_work
from torch_naryeltwise._fusion.replay import catalog
from torch_naryeltwise._fusion.replay import gpu as gpus


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("table", torch.arange(6.0))
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def replayed(function, *example):
    model = Function(function).to(example[0].device)
    return ne.fuse(model, example, cuda_graphs=True)


def affine(m, x):
    return (2 * x + 1).relu()


def network(m, x):
    y = m.relu(m.bn(m.a(x)) + x)
    return m.c(F.silu(m.bn2(m.biased(y))))


def full(value, device, width=4):
    return torch.full((width,), float(value), device=device)


def test_later_calls_leave_a_result_alone(device, launched):
    f = replayed(affine, full(0, device))
    a, b = f(full(1, device)), f(full(5, device))
    c = f(a)
    assert [y.tolist() for y in (a, b, c)] == [[3] * 4, [11] * 4, [7] * 4]
    assert len(launched) == 3 and "replayed in" in ne.explain(f)


def test_the_number_of_graphs_and_their_memory_level_off(device, launched):
    f, reserved = replayed(affine, full(0, device)), []
    for repeats in (1, 1, 3, 3):
        for width in range(1, 201):
            for _ in range(repeats):
                assert f(full(width, device, width)).tolist() == [2 * width + 1] * width
        reserved.append(torch.cuda.memory_reserved() if device == "cuda" else 0)
        count = len(gpus.gpu_of(full(0, device).device).pools.requested.graphs)
        assert device == "cuda" or count == (1 if repeats == 1 else catalog.MOST_REPLAYS)
    assert reserved[1] <= reserved[0] and reserved[3] <= reserved[2]
    assert "further sizes are not replayed" in ne.explain(f)


def test_threads_with_streams_of_their_own(device, launched):
    f = replayed(affine, full(0, device, 2**16))

    def work(i):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
            # The second width is captured while the other threads replay.
            results = [f(full(i, device, 2**16 + step % 2)) for step in range(50)]
            return torch.cat(results).unique().tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [[1], [3], [5], [7]]
    assert len(launched) >= 190


@pytest.mark.parametrize("assign", [False, True])
def test_new_weights(assign, device, launched):
    model, other, x = Parts(network).to(device), Parts(network).to(device), images(device)
    fused = ne.fuse(model, (x,), cuda_graphs=True)
    fused.load_state_dict(other.state_dict(), assign=assign)
    for _ in range(2):
        assert_same_answers(fused, other, x)
    assert len(launched) == (1 if assign else 2)


def test_copies_pickles_and_conversions_go_on_replaying(device, launched):
    model, file = Parts(network), io.BytesIO()
    fused = ne.fuse(model, (images(),), cuda_graphs=True).to(device)
    fused(images(device))
    torch.save(fused, file)
    file.seek(0)
    for twin in (torch.load(file, weights_only=False), copy.deepcopy(fused)):
        launched.clear()
        for _ in range(2):
            assert_same_answers(twin, model.to(device), images(device))
        assert launched
    for _ in range(2):
        assert_same_answers(fused.double(), model, images(device).double(), 1e-12)
    assert len(launched) == 2


def test_a_model_frees_its_graphs(device, launched):
    gc.collect()
    pool = gpus.gpu_of(images(device).device).pools.requested
    before = set(map(id, pool.graphs))
    fused = ne.fuse(Parts(network).to(device), (images(device),), cuda_graphs=True)
    (graph,) = (weakref.ref(x) for x in pool.graphs if id(x) not in before)
    del fused
    gc.collect()
    assert graph() is None


def test_inputs_are_changed_as_the_model_changes_them(device, launched):
    def function(m, x, y):
        return affine(m, x.add_(1)) + y, x

    f = replayed(function, full(0, device), full(0, device))
    x, y = full(1, device), full(10, device)
    result, same = f(x, y)
    assert (result.tolist(), x.tolist(), y._version) == ([15] * 4, [2] * 4, 0)
    assert same is x and len(launched) == 1
    both = full(1, device, 5)  # The write into one half shows in the other.
    assert f(both[:4], both[1:])[0].tolist() == [7, 7, 7, 6]


def test_results_share_memory_as_the_models_do(device, launched):
    def function(m, x):
        y = affine(m, x).view(2, 3)
        return {"y": y, "column": y[:, 1], "tail": x[2:], "table": m.table[1:], "width": x.shape[0]}

    f = replayed(function, full(0, device, 6))
    x = torch.arange(8.0, device=device)[2:]
    first, _ = f(x), f(x * 0)
    assert len(launched) == 2 and first["width"] == 6
    assert first["column"].tolist() == [7, 13] and first["column"].stride() == (3,)
    first["y"].zero_(), first["tail"].zero_()
    assert first["column"].tolist() == [0, 0] and x.tolist() == [2, 3, 0, 0, 0, 0]
    assert first["table"].data_ptr() == f.table[1:].data_ptr()


@pytest.mark.parametrize(
    "lay_out",
    [
        lambda x: x.to(memory_format=torch.channels_last),
        lambda x: x[:, :, 1:, ::2],
        lambda x: x[:1].expand(3, -1, -1, -1),
    ],
)
def test_views_as_inputs(lay_out, device, launched):
    model = Parts(network).to(device)
    fused = ne.fuse(model, (images(device),), cuda_graphs=True)
    for _ in range(3):
        x = lay_out(images(device))
        expected = copy.deepcopy(model).double()(x.double()).float()
        torch.testing.assert_close(fused(x), expected, rtol=2e-5, atol=2e-5)
        assert fused(x).stride() == model(x).stride()
    assert len(launched) == 4


def test_numbers_are_not_frozen(device, launched):
    f = replayed(lambda m, x, k: 1 / (x * k), full(1, device), 2.0)
    found = [f(full(1, device), k)[0].item() for k in [*[2.0, 4.0, 0.0, -0.0] * 3]]
    assert found == [0.5, 0.25, torch.inf, -torch.inf] * 3 and len(launched) == 6


def test_autocast_and_inference_mode(device, launched):
    model = Parts(network).to(device)
    fused = ne.fuse(model, (images(device),), cuda_graphs=True)
    for mode in (torch.inference_mode, torch.no_grad, torch.inference_mode):
        # A failed ONNX export in another test leaves PyTorch's cache switched off.
        with torch.autocast(device, torch.bfloat16, cache_enabled=True), mode():
            x = images(device)
            found, expected = fused(x), model(x)
            assert torch.is_autocast_cache_enabled()
        assert (found.dtype, found.is_inference()) == (expected.dtype, expected.is_inference())
        assert (found - expected).norm() < 0.02 * expected.norm()
    assert len(launched) == 2


def test_other_settings_and_tensor_modes_get_no_old_replay(device, launched):
    x = images(device)
    fused = ne.fuse(Parts(network).to(device), (x,), cuda_graphs=True)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        fused(x)
    assert sums_in(fused, x) == 2 and not launched


def deep():
    layers = [nn.Conv2d(C, C, 1), batch_norm(), nn.ReLU()]
    return [*layers, *copy.deepcopy(layers)]


HOST_WORK = {
    "waits for the device in nonzero": lambda m, x: x + (x > 0).nonzero().sum() * 0,
    "waits for the device in index": lambda m, x: x + x[x > 0].sum() * 0,
    "copies between devices": lambda m, x: x * torch.tensor([2.0], device=x.device),
    "reads a tensor's values": lambda m, x: x if x.sum().isfinite() else -x,
}


@pytest.mark.parametrize("reason", HOST_WORK)
def test_the_parts_around_host_work_are_replayed(reason, device, launched):
    layers = *deep(), Function(HOST_WORK[reason]), nn.Sequential(*deep())
    model = nn.Sequential(*layers).to(device).eval()
    fused = ne.fuse(model, (images(device),), cuda_graphs=True)
    launched.clear()
    assert_same_answers(fused, model, images(device))
    text = ne.explain(fused)
    assert len(launched) == 2 and reason in text
    assert re.findall(r"^(.+?) +1 +-$", text, re.MULTILINE) == ["0 to 5 and 1 more"]


def test_a_module_with_host_work_and_no_parts_stays_fused(device, launched):
    f = replayed(lambda m, x: (affine(m, x), x.nonzero()), full(1, device))
    assert sums_in(f, full(1, device)) == 1 and not launched
    assert "it waits for the device in nonzero" in ne.explain(f)


def test_the_parts_around_a_hook_are_replayed(device, launched):
    model = with_block(lambda m, x: m.rest(m.block(x)), rest=nn.Sequential(*deep())).to(device)
    fused, calls = ne.fuse(model, (images(device),), cuda_graphs=True), []
    fused.block.register_forward_hook(lambda *arguments: calls.append(None))
    launched.clear()
    for _ in range(3):
        assert_same_answers(fused, model, images(device))
    assert (len(calls), len(launched)) == (3, 2)


def test_a_failed_capture_leaves_all_else_working(device, launched, monkeypatch):
    monkeypatch.setattr(host_work, "_waits", lambda *arguments: False)
    f = replayed(lambda m, x: affine(m, x).nonzero() + 1, full(1, device))
    assert f(full(1, device)).flatten().tolist() == [1, 2, 3, 4]
    assert "a capture failed" in ne.explain(f) and not launched
    assert torch.rand(3, device=device).max() < 1
    assert replayed(affine, full(0, device))(full(1, device)).tolist() == [3] * 4 and launched


@pytest.mark.parametrize("name", ["resnet50", "efficientnet_b0", "resnet50_fpn"])
def test_models(name, device, launched):
    x = torch.randn(1, 3, 64, 64)
    model = randomize(MODELS[name](), x).to(device, memory_format=torch.channels_last)
    x = x.to(device, memory_format=torch.channels_last)
    fused = ne.fuse(model, (torch.zeros_like(x),), cuda_graphs=True)
    assert_same_answers(fused, model, x, 1e-3)
    assert len(launched) == 1


def test_attention(device, launched):
    x = torch.randn(2, 3, 32, 32, device=device)
    model = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=2).to(device).eval()
    fused = ne.fuse(model, (torch.zeros_like(x),), cuda_graphs=True)
    assert_same_answers(fused, model, x)
    assert len(launched) == 1


def test_drawn_models(device, launched, monkeypatch):
    monkeypatch.setattr(ne, "fuse", partial(ne.fuse, cuda_graphs=True))
    for seed in range(60):
        check_drawn_model(seed, device)
    assert len(launched) > 40


def test_torch_compile_gets_the_models_own_code(device, launched):
    model = Parts(network).to(device)
    fused = ne.fuse(model, (images(device),), cuda_graphs=True)
    assert_same_answers(torch.compile(fused, backend="aot_eager"), model, images(device))
    assert not launched


def test_the_callers_own_capture(gpu):
    f, x, graph = replayed(affine, full(0, gpu)), full(1, gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = f(x)
    x.fill_(5)
    graph.replay()
    assert result.tolist() == [11] * 4


def test_a_tensor_on_the_host_is_read_in_each_call(gpu):
    f = replayed(lambda m, x, k: affine(m, x) * k, full(0, gpu), torch.tensor(1.0))
    assert [f(full(1, gpu), torch.tensor(k))[0].item() for k in (1.0, 2.0, 3.0)] == [3, 6, 9]


def test_it_has_no_effect_on_the_cpu():
    model = Parts(network)
    fused = ne.fuse(model, (images(),), cuda_graphs=True)
    assert ne.explain(fused) == ne.explain(ne.fuse(model, (images(),)))
    with pytest.raises(TypeError, match="cuda_graphs must be None, True or False, but got str"):
        ne.fuse(model, (images(),), cuda_graphs="no")


def test_explain_gives_advice():
    model, x = Parts(network), images()
    assert "torch.channels_last" in ne.explain(ne.fuse(model, (x,)))
    model, x = (part.to(memory_format=torch.channels_last) for part in (model, x))
    assert "torch.channels_last" not in ne.explain(ne.fuse(model, (x,)))
