"""On the CPU, convolutions get packed weights, which are as live as any others."""

import copy
import gc
import io
import os
import subprocess
import sys

import pytest
import torch
from fusing import assert_same_answers, order_of
from torch import nn

import torch_naryeltwise as ne
from fuse.test_layout import Layouts
from fuse.test_live_weights import WRITES
from torch_naryeltwise import _C
from torch_naryeltwise._fusion.ops import onednn

pytestmark = pytest.mark.skipif(_C.cpu_instruction_set() == "DEFAULT", reason="it needs AVX2")
LAYOUTS = torch.contiguous_format, torch.channels_last


@pytest.fixture(autouse=True)
def for_small_layers_too(monkeypatch):
    monkeypatch.setattr(onednn, "_LEAST_WORK", 0)
    monkeypatch.setattr(onednn, "_FEWEST_WEIGHTS", 0)


def network():
    layers = nn.Conv2d(8, 8, 3, 2, 2), nn.BatchNorm2d(8), nn.ReLU6()
    layers += nn.Conv2d(8, 24, (3, 5), (2, 1), (1, 8), (1, 4), groups=8), nn.Hardsigmoid()
    return nn.Sequential(*layers, nn.Conv2d(24, 45, 1, padding=1), nn.Conv2d(45, 8, 1)).eval()


def packed_calls(fused, x):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        fused(x)
    names = [event.name for event in profiler.events()]
    return [
        names.count(f"mkldnn::_{x}")
        for x in ("convolution_pointwise", "reorder_convolution_weight")
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sizes_layouts_and_nan(layout):
    model, x = (y.to(memory_format=layout) for y in (network(), torch.randn(2, 8, 9, 23)))
    fused = ne.fuse(model, (x,))
    assert packed_calls(fused, x) == [4, 0]
    for sizes in [(2, 8, 9, 23), (1, 8, 1, 1), (3, 8, 2, 40), (0, 8, 4, 4)]:
        for y in (torch.randn(sizes).to(memory_format=other) for other in LAYOUTS):
            assert_same_answers(fused, model, y)
            assert order_of(fused(y)) == order_of(model(y))
    x[0, 0, 0, 0] = torch.nan
    assert torch.equal(fused(x).isnan(), model(x).isnan()) and fused(x).isnan().any()
    with pytest.raises(RuntimeError, match="to have 8 channels"):
        fused(x[:, :3])


def permute_channels(model):
    model[0].weight.data.copy_(model[0].weight.data.flip(0))


@pytest.mark.parametrize("write", [*WRITES, permute_channels])
def test_a_write_is_noticed(write):
    model, x = network(), torch.randn(2, 8, 6, 7)
    fused = ne.fuse(model, (x,))
    before = fused(x)
    write(fused), write(model)
    assert not torch.equal(fused(x), before)
    assert_same_answers(fused, model, x, 1e-4)
    assert packed_calls(fused, x) == [4, 0]


def test_the_checksum_notices_each_bit_and_each_exchange():
    x = torch.zeros(2500)
    x[::97] = 1
    seen, count = {_C.checksum(x)}, 1
    for i in range(len(x)):
        flipped, swapped, j = x.clone(), x.clone(), 97 * (i % 26)
        flipped.view(torch.int32)[i] ^= -(2**31) if i % 32 == 31 else 1 << i % 32
        swapped[i], swapped[j] = x[j], x[i]
        seen |= {_C.checksum(flipped), _C.checksum(swapped)}
        count += 1 + bool(x[i] != x[j])
    assert len(seen) == count


def test_copies_are_ordinary_and_memory_levels_off():
    gc.collect()
    before, model, file = len(onednn._PACKED), network(), io.BytesIO()
    fused = ne.fuse(model, (torch.randn(1, 8, 6, 7),))
    for side in range(6, 60):
        fused(torch.randn(1, 8, side, 7))
    assert [len(x) for x in onednn._PACKED.values()][before:] == [1] * 4
    torch.save(fused, file), file.seek(0)
    for twin in (copy.deepcopy(fused), torch.load(file, weights_only=False)):
        assert all(x.layout is torch.strided for x in twin.state_dict().values())
        assert_same_answers(twin, model, torch.randn(1, 8, 6, 7))
    del fused, twin
    gc.collect()
    assert len(onednn._PACKED) == before


def test_a_large_window_over_a_whole_map_keeps_its_layout():
    layers = *(nn.Conv2d(8, 8, 3, padding=1) for _ in range(4)), nn.Conv2d(8, 8, 5)
    model, x = nn.Sequential(*layers).eval(), torch.randn(1, 8, 5, 5)
    fused = ne.fuse(model, (x,))
    assert_same_answers(fused, model, x)
    with Layouts() as layouts:
        fused(x)
    assert layouts.seen[0] and not any(layouts.seen[-2:])


def test_the_back_end_without_gradients():
    torch.compiler.reset()
    model, x = network(), torch.randn(2, 8, 6, 7)
    compiled = torch.compile(copy.deepcopy(model), backend="naryeltwise")
    with torch.no_grad():
        assert_same_answers(compiled, model, x)
        assert packed_calls(compiled, x) == [4, 0]


def test_bfloat16_where_onednn_has_none():
    code = """if True:
        import torch, torch_naryeltwise as ne
        layers = (torch.nn.Conv2d(32, 32, 3) for _ in range(4))
        model, x = torch.nn.Sequential(*layers).eval(), torch.randn(1, 32, 24, 24)
        fused, exact = ne.fuse(model, (x,)), model.double()(x.double())
        with torch.autocast("cpu", torch.bfloat16):
            assert (fused(x) - exact).norm() < 0.02 * exact.norm()
        assert (fused.bfloat16()(x.bfloat16()) - exact).norm() < 0.02 * exact.norm()
    """
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
