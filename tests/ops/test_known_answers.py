"""Results that OpenCV gave, and inputs on which libraries of this kind go wrong."""

import json
from math import inf, nan
from pathlib import Path

import pytest
import torch

import torch_naryeltwise as ne

pytestmark = pytest.mark.kernels

# Outputs of OpenCV 4.14's cv2.dnn on the CPU, with the parameters in OpenCV's words.
OPENCV = json.loads((Path(__file__).parents[1] / "data" / "opencv.json").read_text())
POWER = ne.Activation("power", scale=2, shift=1, exp=2)
half, bfloat16 = torch.float16, torch.bfloat16


def run_opencv_case(family, inputs, params):
    if family == "nary":
        return ne.eltwise(inputs, params["op"], coeffs=params["coeffs"])
    if family == "shortcut":
        channels = "max" if params["channels_mode"] == "max_input_channels" else "first"
        return ne.shortcut(inputs, coeffs=params["coeffs"], channels=channels)
    if family == "activation_sum":
        parameters = dict(params)
        name = parameters.pop("activation")
        activation = ne.Activation("leaky_relu" if "slope" in params else name, **parameters)
        return ne.activation_sum(*inputs, activation)
    weight = params["weight"] and inputs[0].new_tensor(params["weight"])
    dims = {"start_dim": params["start_axis"], "end_dim": params["end_axis"]}
    return ne.normalize_bbox(inputs[0], weight, p=params["p"], eps=params["eps"], **dims)


@pytest.mark.parametrize("case", OPENCV, ids=lambda case: case["name"])
def test_opencv(case, device):
    def load(blob):
        return torch.tensor(blob["data"], device=device).view(blob["shape"])

    result = run_opencv_case(case["family"], [load(x) for x in case["inputs"]], case["params"])
    torch.testing.assert_close(result, load(case["output"]), rtol=2e-5, atol=4e-6)


def activate(x, activation):
    return ne.fused_sum([x], activation=activation)


WIDE, NARROW = [[1, 2, 3], [4, 5, 6]], [[10, 20], [30, 40]]
# id: (call, given a maker of tensors; the right result)
TRAPS = {
    "unequal ranks": (
        lambda t: ne.eltwise([t([[[0, 1, 2], [3, 4, 5]]]), t([[2, 3, 4]])], "mul"),
        [[[0, 3, 8], [6, 12, 20]]],
    ),
    "narrower input": (lambda t: ne.shortcut([t(WIDE), t(NARROW)]), [[11, 22, 3], [34, 45, 6]]),
    "wider input": (lambda t: ne.shortcut([t(NARROW), t(WIDE)]), [[11, 22], [34, 45]]),
    "activation first": (lambda t: ne.activation_sum(t(1), t(3), POWER), 12),
    "activation last": (lambda t: ne.fused_sum([t(1), t(3)], activation=POWER), 81),
    "min of NaN": (lambda t: ne.eltwise([t([nan, 3, 12]), t([10])], "min"), [nan, 3, 10]),
    "clipped NaN": (lambda t: activate(t([nan]), "clipped_relu"), [nan]),
    "max of -inf": (lambda t: ne.eltwise([t([-inf]), t([-inf])], "max"), [-inf]),
    "float16 mish": (lambda t: activate(t([-10, 6, 12], half), "mish"), [-4.54e-4, 6, 12]),
    "float32 mish": (lambda t: activate(t([50]), "mish"), [50]),
    "float16 sum": (lambda t: ne.eltwise(t([60000, 60000, -60000], half).split(1)), [60000]),
    "bfloat16 sum": (lambda t: ne.eltwise(t([256, 1, 1, 1, 1], bfloat16).split(1)), [260]),
    "scalar second": (lambda t: ne.eltwise([t([0.5], half), t(65536)], "mul"), [32768]),
    "scalar first": (lambda t: ne.eltwise([t(65536), t([0.5], half)], "mul"), [32768]),
    "comparison type": (lambda t: ne.eltwise([t([0.1], half), 0.1], "equal"), [True]),
    "float16 norms": (
        lambda t: ne.normalize_bbox(t([[0, 0], [300, 400]], half)),
        [[0, 0], [0.6, 0.8]],
    ),
    "weight after the norm": (lambda t: ne.normalize_bbox(t([[3, 4]]), 20), [[12, 16]]),
    "large quotients": (
        lambda t: ne.eltwise([t([2**40, -7, 5] * 23), t([3, 3, inf] * 23)], "mod"),
        [1, 2, 5] * 23,
    ),
    "pow": (lambda t: ne.eltwise([t([-3, 0, 0]), t([2, 2, 0])], "pow"), [9, 0, 1]),
    "strides": (lambda t: ne.eltwise(t(range(8)).view(2, 4).chunk(2, 1)), [[2, 4], [10, 12]]),
    "alignment": (lambda t: ne.eltwise([t(range(9), half)[1:]] * 2), list(range(2, 17, 2))),
}


@pytest.mark.parametrize("call, expected", TRAPS.values(), ids=TRAPS)
def test_traps(call, expected, device):
    result = call(lambda data, dtype=torch.float32: torch.tensor(data, dtype=dtype, device=device))
    torch.testing.assert_close(
        result, result.new_tensor(expected), atol=0, rtol=2e-7, equal_nan=True
    )


@pytest.mark.parametrize("shifted", range(3))
@pytest.mark.parametrize("offset", [1, 2, 4])
def test_each_operand_misaligned_in_turn(shifted, offset, device, dtype):
    buffers = [torch.arange(100, dtype=dtype, device=device) for _ in range(3)]
    a, b, out = (buffer[offset * (i == shifted) :][:80] for i, buffer in enumerate(buffers))
    exact = a.double() + b.double()
    assert torch.equal(ne.eltwise([a, b], out=out).double(), exact)


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_the_first_input_decides_the_layout(where):
    plain = torch.empty(2, 3, 4, 5, device=where)
    last = plain.to(memory_format=torch.channels_last)
    assert ne.eltwise([last, plain]).stride() == (60, 1, 15, 3)
    assert ne.eltwise([plain, last]).stride() == (60, 20, 5, 1)


def test_more_samples_than_a_grid_dimension_holds(device):
    x = torch.tensor([3.0, 4.0], device=device).repeat(65537, 1).view(65537, 2, 1, 1)
    assert ne.shortcut([x, x[:, :1]]).flatten(1).unique(dim=0).tolist() == [[6, 4]]
    torch.testing.assert_close(ne.normalize_bbox(x), x / 5)
