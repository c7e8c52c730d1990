"""Streams, graphs, launches and allocations."""

import formulas
import pytest
import torch
from calls import CALLS, each_call
from formulas import assert_matches
from views import randn

import torch_naryeltwise as ne


@each_call
def test_a_captured_graph_reads_new_values(call, gpu):
    inputs = [randn(shape, device=gpu) for shape in [(2, 600, 30, 30)] * 2 + [(600,)]]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call(ne, *inputs)
    for x in inputs:
        x.normal_()
    graph.replay()
    assert_matches(result, call(formulas, *inputs), torch.float32)


def test_nothing_waits_for_the_device(gpu):
    x, coeffs = randn((4, 8), device=gpu), randn((3,), device=gpu)
    torch.cuda.set_sync_debug_mode("error")
    try:
        total = ne.eltwise([x, torch.tensor(2.0), 1], coeffs=coeffs)
        chosen = ne.eltwise([x > 0, torch.tensor(2), 1], "where")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_matches(total, x.double() * coeffs[0] + 2 * coeffs[1] + coeffs[2], torch.float32)
    assert torch.equal(chosen, 1 + (x > 0))


@pytest.mark.parametrize("layout", ["contiguous", "channels_last_odd_slice", "stepped"])
def test_32_terms_take_one_launch_and_no_temporary(layout, gpu):
    vector = randn((8,), device=gpu)
    terms = [ne.Term(randn((4, 8, 8, 8), torch.half, gpu, layout), vector) for _ in range(32)]
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    with torch.profiler.profile() as profile:
        ne.fused_sum(terms, activation="relu")
        torch.cuda.synchronize()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations + 1
    assert sum("LaunchKernel" in event.name for event in profile.events()) == 1


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_slices_of_one_buffer_need_no_copy(layout, gpu):
    x, out, y = randn((2, 24, 5, 5), device=gpu, layout=layout).chunk(3, dim=1)
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    ne.eltwise([x, y], out=out)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("name", ["fused_sum", "shortcut", "normalize_bbox"])
def test_backward_allocates_no_full_size_temporary(name, layout, gpu):
    shape = (16, 256, 28, 28)
    inputs = [randn(s, torch.half, gpu, layout).requires_grad_() for s in (shape, shape, (256,))]
    result = CALLS[name](ne, inputs[0], inputs[1].detach(), inputs[2])
    grad = torch.randn_like(result)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.autograd.grad(result, inputs[::2], grad)
    assert torch.cuda.max_memory_allocated() - before < 1.5 * result.nbytes


@each_call
def test_a_gpu_that_is_not_the_current_one(call, two_gpus):
    inputs = [randn(shape, device=two_gpus[1]) for shape in [(2, 8, 5)] * 2 + [(8,)]]
    assert_matches(call(ne, *inputs), call(formulas, *inputs), torch.float32)
