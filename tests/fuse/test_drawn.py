"""Drawn models against their fusions, at other sizes, ranks, layouts and types, on hard data.

`pytest tests/fuse/test_drawn.py --models 10000` draws more of them.
"""

import copy
import random

import pytest
import torch
from drawn_models import Drawn, draw_inputs, draw_shape
from fusing import kernels_of, order_of
from torch.overrides import TorchFunctionMode

import torch_naryeltwise as ne

SHARDS = 4
TYPES = [torch.float32] * 4 + [torch.float64, torch.bfloat16, torch.float16]
# fmt: off
ROUNDING = {
    "add", "add_", "sub", "__rsub__", "mul", "mul_", "div", "sigmoid", "tanh", "sqrt", "normalize",
}
# fmt: on
SUMMING = {"linear", "conv1d", "conv2d", "conv3d", "batch_norm"}


class Jitter(TorchFunctionMode):
    """Moves each result by a rounding error of its own size, so that 0 stays 0.

    The spread of the answers is then all that rounding can explain. A convolution's or a batch
    norm's error is that of its largest terms. So is that of an image's mean, which is folded.
    """

    def __init__(self, eps, mean):
        super().__init__()
        self.eps, self.mean = eps, mean

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, size = func.__name__, None
        if name in SUMMING and args[0].numel():
            size = 3 * (args[0].abs().amax(1, keepdim=True) + 1)
        result = func(*args, **kwargs or {})
        if name in ROUNDING:
            size = result.abs()
            # The exponential's argument is rounded too, and its result may underflow.
            if name == "sigmoid":
                size = size * (1 - args[0].clamp_max(0)) + 1e-38 / self.eps
            # The same holds for any other moderate constant that is added before a scale.
            if name in ("add", "sub", "__rsub__") and (shift := self.shift(args[1])) <= 256:
                size = size + shift
        if size is not None:
            noise = (torch.randint_like(result, 2) * 2 - 1) * size * self.eps
            result.add_(noise.nan_to_num(0, 0, 0))
        return result

    def shift(self, operand):
        if not isinstance(operand, torch.Tensor):
            return abs(operand)
        return (
            float(operand.abs().max())
            if operand._base is self.mean or operand.shape == (3, 1)
            else 0
        )


def outcome(model, inputs):
    """The results and then the inputs, which the model may have written; or the error."""
    try:
        return [*model(*inputs), *inputs]
    except (RuntimeError, ValueError) as error:
        return error


def compare(fused, model, make_inputs):
    found, eager = outcome(fused, make_inputs()), outcome(model, make_inputs())
    if isinstance(eager, Exception):
        assert repr(found) == repr(eager)
        return
    assert not isinstance(found, Exception), found
    for ours, theirs in zip(found, eager, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert order_of(ours) == order_of(theirs), [(x.shape, x.stride()) for x in eager]

    def widened():
        x, y = make_inputs()
        wide_x, wide_y = (
            v.new_empty_strided(v.shape, v.stride(), dtype=torch.double).copy_(v) for v in (x, y)
        )
        return wide_x, wide_x if x is y else wide_y

    wide, eps = copy.deepcopy(model).double(), torch.finfo(eager[0].dtype).eps
    exact = outcome(wide, widened())
    with Jitter(eps, wide.mean):
        jittered = [outcome(wide, widened()) for _ in range(12)]
    for ours, theirs, truth, *others in zip(found, eager, exact, *jittered, strict=True):
        spread = (torch.stack([theirs.double(), *others]) - truth).abs().amax(0)
        allowed = 8 * spread + 8 * eps * truth.abs() + 8 * torch.finfo(ours.dtype).tiny
        # Rounding once may avoid an overflow, so only finite values must be met.
        is_right = ((ours - truth).abs() <= allowed) | (ours == theirs) | ~spread.isfinite()
        assert is_right.all(), (ours[~is_right], theirs[~is_right], truth[~is_right])


@torch.no_grad()
def check(seed, device):
    """Whether the model's fusion has run one of this package's kernels."""
    chooser = random.Random(seed)
    torch.manual_seed(seed)
    dtype = chooser.choice(TYPES)
    model = Drawn(chooser).to(device, dtype)

    def draw(shape):
        return draw_inputs(chooser, shape, dtype, device, float(model.mean[0]))

    for _ in range(20):
        example = draw(shape := draw_shape(chooser))
        if not isinstance(outcome(model, example()), Exception):
            break
    else:
        return False
    fused = ne.fuse(model, example())
    try:
        compare(fused, model, example)
        for rank in (len(shape), len(shape), None):
            compare(fused, model, draw(draw_shape(chooser, rank)))
        kernels = kernels_of(fused, *example())
        dtype = chooser.choice(TYPES)
        compare(fused.to(dtype), model.to(dtype), draw(shape))
    except AssertionError as error:
        raise AssertionError(f"seed {seed}, {dtype}: {model.extra_repr()}") from error
    return not kernels.keys().isdisjoint(["fused_sum", "shortcut", "eltwise", "normalize_bbox"])


@pytest.mark.parametrize("shard", range(SHARDS))
def test_drawn_models(shard, device, request):
    seeds = range(shard, request.config.getoption("--models"), SHARDS)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        fused_count = sum(check(seed, device) for seed in seeds)
    assert fused_count > len(seeds) / 2
