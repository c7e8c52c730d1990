"""The ways into the ops other than a plain wrapper call."""

import formulas
import pytest
import torch
from calls import OUT_CALLS, each_call, operands
from formulas import assert_matches
from views import LAYOUTS

import torch_naryeltwise as ne

ops = torch.ops.torch_naryeltwise


def test_registered_ops(device):
    x, y, weight = operands(device=device)
    for result, exact in [
        (ops.eltwise([x, y], "max"), torch.maximum(x, y).double()),
        (ops.shortcut([x, y[:, :2]]), formulas.shortcut([x, y[:, :2]])),
        (ops.activation_sum(x, y, "mish"), formulas.activation_sum(x, y, "mish")),
        (ops.fused_sum([x, y], "relu"), formulas.fused_sum([x, y], "relu")),
        (ops.normalize_bbox(x), formulas.normalize_bbox(x)),
        (ops.normalize_bbox(x, weight), formulas.normalize_bbox(x, weight)),
    ]:
        assert_matches(result, exact, torch.float32)


@each_call
def test_subclasses_and_modes_go_through_torch_ops(call, device):
    class Tagged(torch.Tensor):
        pass

    inputs = operands(device=device)
    exact = call(formulas, *inputs)
    result = call(ne, *(x.as_subclass(Tagged) for x in inputs))
    assert type(result) is Tagged
    assert_matches(result.as_subclass(torch.Tensor), exact, torch.float32)
    with torch.device(device):
        out = {"out": torch.empty(exact.shape)} if call in OUT_CALLS.values() else {}
        assert_matches(call(ne, *inputs, **out), exact, torch.float32)


@each_call
@pytest.mark.parametrize("layout", LAYOUTS)
def test_meta_kernels_agree_with_the_real_ones(call, layout):
    inputs = operands(layout=layout)
    metas = [torch.empty_strided(x.shape, x.stride(), device="meta") for x in inputs]
    real, meta = call(ne, *inputs), call(ne, *metas)
    assert (meta.shape, meta.stride(), meta.dtype) == (real.shape, real.stride(), real.dtype)


@pytest.fixture(scope="module")
def other_device():
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    return "lazy"


@each_call
def test_other_devices_get_the_formula(call, other_device):
    inputs = operands()
    result = call(ne, *(x.to(other_device) for x in inputs))
    assert result.device.type == other_device
    assert_matches(result.cpu(), call(formulas, *inputs), torch.float32)


@each_call
def test_inference_mode(call, device):
    with torch.inference_mode():
        inputs = operands(device=device)
        exact = call(formulas, *inputs)
        out = {"out": inputs[0]} if call in OUT_CALLS.values() else {}
        assert_matches(call(ne, *inputs, **out), exact, torch.float32)
