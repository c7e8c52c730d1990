"""What `mode="reduce-overhead"` holds on a GPU."""

import gc
from itertools import pairwise

import pytest
import torch
from compiling import compiled_copy
from fusing import Parts
from torch import nn

from backend.test_replay import MODE
from torch_naryeltwise._fusion.replay import gpu as gpus


def network(widths, stride):
    def block(width, next_width, stride):
        conv = nn.Conv2d(width, next_width, 1, stride)
        return nn.Sequential(conv, nn.BatchNorm2d(next_width), nn.SiLU())

    blocks = (block(a, b, 1 if a == b else stride) for a, b in pairwise(widths))
    return Parts(lambda m, x: m.rest(x), rest=nn.Sequential(*blocks))


def memory_of_epochs(model, device, batches, layout, **options):
    """The most that is reserved, what stays reserved, and the most that is in use."""
    model = compiled_copy(model, **options).to(device, memory_format=layout)
    images = torch.randn(max(batches), 32, 64, 64, device=device).to(memory_format=layout)
    gpus.free_memory(), gc.collect(), torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
    reserved, used = torch.cuda.memory_reserved(), torch.cuda.memory_allocated()
    for _ in range(3):
        for batch in batches:
            model.train()(images[:batch]).mean().backward()
        with torch.no_grad():
            model.eval()(images)
    peak, held = torch.cuda.max_memory_reserved(), torch.cuda.memory_reserved()
    return peak - reserved, held - reserved, torch.cuda.max_memory_allocated() - used


@pytest.fixture(params=["", "max_split_size_mb:64"])
def allocator_settings(request, gpu):
    torch._C._accelerator_setAllocatorSettings(request.param)
    yield
    torch._C._accelerator_setAllocatorSettings("")


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_peak_is_about_that_without_the_mode(layout, gpu, allocator_settings):
    case = network([32] * 25, stride=1), gpu, (64, 64, 64, 48), layout
    memory_of_epochs(*case, **MODE)  # cuBLAS's workspaces are there for good.
    assert memory_of_epochs(*case, **MODE)[0] < 1.15 * memory_of_epochs(*case)[0]


def test_large_gradients_use_the_room_that_small_activations_leave(gpu):
    case = network([32, 32, *[64] * 8, *[128] * 16], stride=2), gpu, (256,) * 3, torch.channels_last
    memory_of_epochs(*case, **MODE)
    held, needed = memory_of_epochs(*case, **MODE)[1], memory_of_epochs(*case)[2]
    assert held < 1.15 * needed


def test_a_workspace_from_an_unusual_backward_pass_outlasts_its_release(gpu, monkeypatch):
    """Inductor makes PyTorch free cuBLAS's workspaces, which a later graph would still use."""
    monkeypatch.setattr(gpus, "_GPUS", {})
    head = nn.Sequential(*(nn.Linear(64, 64) for _ in range(8)))
    model = compiled_copy(Parts(lambda m, x: m.head(x), head=head), **MODE).to(gpu)
    x = torch.randn(8, 64, device=gpu)
    model(x).sum().backward()
    torch.autograd.grad(model(x).sum(), model.head[0].weight, create_graph=True)
    model(x).sum().backward()
    (own,) = gpus._GPUS.values()
    assert own.pools.for_training[0].graphs
    blocks = (
        block
        for segment in torch.cuda.memory_snapshot()
        if segment["stream"] == own._own_stream.cuda_stream and segment["segment_pool_id"] == (0, 0)
        for block in segment["blocks"]
    )
    assert not any(x["state"] == "active_allocated" and x["size"] >= 2**20 for x in blocks)
