"""One or more calls of each family, for the tests that hold for them all.

Each takes `m`, the package or the formulas, two maps of one shape, and a vector for each channel.
"""

import formulas
import pytest
import torch
from views import randn

import torch_naryeltwise as ne


def _eltwise(m, inputs, op, **out):
    if m is formulas:
        return formulas.FOLDS[op](*(x if isinstance(x, float) else x.double() for x in inputs))
    return m.eltwise(inputs, op, **out)


def _row(x, v):
    return torch.cat([v] * 25)[: x.shape[-1]]


OUT_CALLS = {
    "eltwise": lambda m, x, y, v, **out: _eltwise(m, [x, y, x], "max", **out),
    "eltwise_numbers": lambda m, x, y, v, **out: _eltwise(m, [2.0, x, y], "sub", **out),
    "shortcut": lambda m, x, y, v, **out: m.shortcut(
        [ne.Term(x, bias=v), y[:, :3]], coeffs=[0.5, 2.0], activation="silu", **out
    ),
    "activation_sum": lambda m, x, y, v, **out: m.activation_sum(x, y, "mish", **out),
    "fused_sum": lambda m, x, y, v, **out: m.fused_sum(
        [ne.Term(x, v, 0.5, "leaky_relu", 2.0), y], activation="tanh", **out
    ),
    "normalize_bbox": lambda m, x, y, v, **out: m.normalize_bbox(x, v, **out),
    "normalize_sample": lambda m, x, y, v, **out: m.normalize_bbox(x, 3.0, p=1, end_dim=-1, **out),
}
CALLS = {
    **OUT_CALLS,
    "batch_norm": lambda m, x, y, v: m.batch_norm(
        x, None, None, v, v, True, activation="silu", residual=y, sum_activation="tanh"
    ),
    "frozen_batch_norm": lambda m, x, y, v: m.batch_norm(
        x, torch.ones_like(v), torch.full_like(v, 4), v, residual=y
    ),
    "group_norm": lambda m, x, y, v: m.group_norm(x, 1, v, activation="gelu", residual=y),
    "layer_norm": lambda m, x, y, v: m.layer_norm(x, x.shape[-1:], _row(x, v), _row(x, v)),
    "add_rms_norm": lambda m, x, y, v: m.add_rms_norm(x, y, x.shape[-1:], _row(x, v))[0],
}
each_out_call = pytest.mark.parametrize("call", OUT_CALLS.values(), ids=OUT_CALLS)
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def operands(shape=(2, 8, 3, 5), dtype=torch.float32, device="cpu", layout="contiguous"):
    maps = [randn(shape, dtype, device, layout) for _ in range(2)]
    return *maps, randn(shape[1:2], device=device)
