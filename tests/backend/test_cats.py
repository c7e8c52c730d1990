"""Splits and cats in Dynamo's graphs, which lack the pieces that nothing reads."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_same_step, compiled_copy, step
from drawn_cats import Wide, draw_program, maps

pytestmark = pytest.mark.usefixtures("gpu_rules", "exact_convolutions")
modes = pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])


def check(model, x, trains):
    """In float64, where a wrong rule stands out from rounding."""
    model, x = model.to(x.device, torch.double).train(trains), x.double()
    twin = compiled_copy(model)
    if trains:
        assert_same_step(step(twin, x), step(model, x), 1e-7)
    else:
        with torch.no_grad():
            torch.testing.assert_close(twin(x.clone()), model(x.clone()))


@modes
@pytest.mark.parametrize("chosen", [(0, 1, 2, 3), (0, 1), (0, 3), (2,), (3, 2, 1, 0)], ids=str)
def test_a_cat_of_some_chunks(chosen, trains, device):
    def function(m, x):
        chunks = F.silu(m.norm(m.doubling(x))).chunk(4, 1)
        parts = [chunks[i] for i in chosen]
        return torch.cat([*parts, F.silu(m.norm(m.conv(x))) + x], 1) * 2

    check(Wide(function), maps(device), trains)


@modes
def test_drawn_cats(trains, device, request):
    checked, seeds = 0, range(request.config.getoption("--models") // 8)
    for seed in seeds:
        chooser = random.Random(seed)
        program, steps = draw_program(chooser)
        layout = chooser.choice([torch.channels_last, torch.contiguous_format])
        model, x = Wide(program), maps(device, chooser.choice([1, 2]), layout=layout)
        try:
            step(copy.deepcopy(model).to(device).train(trains), x)
        except RuntimeError:  # It views channels_last, or overwrites what autograd has saved.
            continue
        try:
            check(model, x, trains)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {steps}") from error
        checked += 1
    assert checked > len(seeds) / 2
