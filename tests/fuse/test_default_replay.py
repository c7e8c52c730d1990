"""Without an option, `fuse` replays where that gains, holds little memory, and disturbs nobody."""

import gc
import os
import subprocess
import sys
import threading

import pytest
import torch
from fusing import C, assert_same_answers, images, units
from torch import nn

import torch_naryeltwise as ne
from torch_naryeltwise._fusion.program import Program
from torch_naryeltwise._fusion.replay import gpu as gpus
from torch_naryeltwise._fusion.replay import workload


@pytest.fixture
def model(device):
    return nn.Sequential(units(), units()).to(device).eval()


def gpu_of(device):
    return gpus.gpu_of(images(device).device)


@pytest.mark.parametrize(("option", "replays"), [(None, 2), (True, 2), (False, 0)])
def test_the_option(option, replays, model, device, launched):
    fused = ne.fuse(model, (images(device),), cuda_graphs=option)
    for _ in range(2):
        assert_same_answers(fused, model, images(device))
    assert len(launched) == replays
    assert ("cuda_graphs=False" in ne.explain(fused)) == (option is False)


def test_long_kernels_are_not_replayed(model, device, launched, monkeypatch):
    monkeypatch.setattr(workload, "_TO_WRITE_A_BYTE", 1e-3)
    fused = ne.fuse(model, (images(device),))
    for side, replays in [(200, 0), (7, 1)]:
        for _ in range(3):
            assert_same_answers(fused, model, images(device, side=side))
        assert len(launched) == replays
    assert "launching them costs nothing" in ne.explain(fused)


def test_the_memory_is_bounded_over_all_models(model, device, launched, monkeypatch):
    gpu, bound = gpu_of(device), 2**24
    gpus.free_memory()
    monkeypatch.setattr(gpu, "total_bytes", 20 * bound)
    small, large = (ne.fuse(model, (images(device),)) for _ in range(2))
    for side in (300, 600):  # Only a capture shows that the first is too large.
        for _ in range(3):
            assert_same_answers(large, model, images(device, side=side), 1e-4)
    assert not launched and "twentieth" in ne.explain(large)
    assert_same_answers(small, model, images(device))
    assert launched and 0 < gpu.pools.bounded.size <= bound


def test_a_call_that_runs_out_of_memory_drops_the_graphs(model, device, launched, monkeypatch):
    fused, pool = ne.fuse(model, (images(device),)), gpu_of(device).pools.bounded
    run = Program.__call__

    def run_if_there_is_room(*arguments):
        if pool.graphs:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return run(*arguments)

    monkeypatch.setattr(Program, "__call__", run_if_there_is_room)
    assert_same_answers(fused, model, images(device, side=9))
    assert not pool.graphs and "fell back" not in ne.explain(fused)
    assert_same_answers(fused, model, images(device))
    assert len(launched) == 1


def test_an_unsafe_capture_needs_a_request(model, device, launched, monkeypatch):
    monkeypatch.setattr(gpu_of(device), "_captures_privately", False)
    for option in (None, True):
        fused = ne.fuse(model, (images(device),), cuda_graphs=option)
        assert_same_answers(fused, model, images(device))
        assert len(launched) == bool(option)
        assert ("could disturb other threads" in ne.explain(fused)) == (option is None)


def test_a_neighbour_goes(model, device, launched):
    first, second = (ne.fuse(model, (images(device, side=side),)) for side in (40, 30))
    first(images(device, side=40))
    del first
    gc.collect(), gpu_of(device).empty_cache()
    others = [torch.full((2**n,), 7.0, device=device) for n in range(8, 20)]
    assert_same_answers(second, model, images(device, side=30))
    assert len(launched) == 2 and all(x.eq(7).all() for x in others)


def own_capture(count):
    x, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        x += 1
    graph.replay()
    count += x[0]


def on_every_urgent_stream(count):
    for _ in range(32):
        stream = torch.cuda.Stream(priority=-1)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            count += 1 / 32
        torch.cuda.current_stream().wait_stream(stream)


DISTURBANCES = {
    "draws": lambda count: count.add_(torch.rand((), device="cuda").lt(1)),
    "pins": lambda count: count.add_(torch.ones(2**16).pin_memory().cuda(non_blocking=True)[0]),
    "synchronises": lambda count: (torch.cuda.synchronize(), count.add_(1)),
    "empties the cache": lambda count: (torch.cuda.empty_cache(), count.add_(1)),
    "uses urgent streams": on_every_urgent_stream,
    "captures": own_capture,
}


@pytest.mark.parametrize("name", DISTURBANCES)
def test_another_thread_during_captures(name, gpu, exact_convolutions):
    model = nn.Sequential(*(units() for _ in range(8))).to(gpu).eval()
    sizes = [torch.ones(1, C, side, side, device=gpu) for side in range(4, 16)]
    fused, count = ne.fuse(model, (sizes[0],)), torch.zeros((), device=gpu)
    expected, turns, has_ended = [model(x) for x in sizes], [], threading.Event()

    def disturb():
        while not has_ended.wait(1e-4):
            turns.append(None)
            DISTURBANCES[name](count)

    (thread := threading.Thread(target=disturb)).start()
    try:
        found = [[fused(x) for _ in range(3)][-1] for x in sizes]
    finally:
        has_ended.set(), thread.join()
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert count.item() == len(turns) > 0
    assert f"{len(sizes)}  " in ne.explain(fused).partition("CUDA graphs")[2]


@pytest.mark.parametrize(
    ("setting", "text"),
    [
        ({"PYTORCH_ALLOC_CONF": "expandable_segments:True"}, r"\) +1 +-"),
        ({"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, "cudaMallocAsync has no pools"),
        ({"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, "does not cache"),
    ],
)
def test_other_allocators(setting, text, gpu):
    code = f"""if True:
        import re, torch, torch_naryeltwise as ne
        layers = (y for _ in range(6) for y in (torch.nn.Linear(512, 512), torch.nn.LayerNorm(512)))
        model = torch.nn.Sequential(*layers).cuda().eval().requires_grad_(False)
        for _ in range(2):
            x = torch.randn(4096, 512, device="cuda")
            fused, expected = ne.fuse(model, (x * 0,)), model(x)
            assert re.search({text!r}, ne.explain(fused)), ne.explain(fused)
            found = [fused(x) for _ in range(20)][-1]
            del fused
            torch.cuda.empty_cache()  # The replays are still running.
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    """
    subprocess.run([sys.executable, "-c", code], env=os.environ | setting, check=True)
