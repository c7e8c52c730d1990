"""Calls of the private convolution op, and their check against float64 on the CPU."""

import itertools
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from formulas import ACTIVATIONS

from torch_naryeltwise import _C
from torch_naryeltwise._activations import encode_activation

ops = torch.ops.torch_naryeltwise
UNTOUCHED = 77


@dataclass(frozen=True)
class Case:
    x: tuple  # its sizes
    filters: int = 0  # 0 for a depthwise convolution
    window: tuple = (1, 1)
    stride: tuple = (1, 1)
    padding: tuple = (0, 0, 0, 0)  # as F.pad takes it
    dilation: tuple = (1, 1)
    activation: str = "silu"
    sum_activation: str = "relu"
    epilogue: tuple = ("scale", "bias", "residual")
    prologue: str = ""
    margins: tuple = (0, 0)  # the channels beside x's, in its memory
    is_nchw: bool = False


def among(fill, values, margins, device):
    """The map as a slice of a larger one in channels_last, and that larger one."""
    batch, channels, height, width = values.shape
    whole = values.new_full(
        (batch + 2, height, width, channels + sum(margins)), fill, device=device
    )
    part = whole[1:-1, ..., margins[0] : margins[0] + channels].permute(0, 3, 1, 2)
    return part.copy_(values), whole


class Call:
    """x has NaN all around it, so that a stray read shows."""

    def __init__(self, case, dtype, device):
        def draw(*sizes, dtype=dtype):
            return torch.randn(sizes).to(dtype)

        (batch, channels, *_), filters = case.x, case.filters or case.x[1]
        self.case, self.dtype, self.device = case, dtype, device
        self.x = draw(*case.x)
        weight = draw(filters, channels if case.filters else 1, *case.window)
        self.weight = (weight / weight[0].numel() ** 0.5).to(memory_format=torch.channels_last)
        vectors = {name: filters for name in ("scale", "bias") if name in case.epilogue}
        vectors |= dict.fromkeys(("x_scale", "x_bias") * (case.prologue == "norm"), channels)
        self.tensors = {name: draw(size, dtype=torch.float32) for name, size in vectors.items()}
        if case.prologue == "gate":
            self.tensors["gate"] = draw(batch, channels, 1, 1)
        if "residual" in case.epilogue:
            self.tensors["residual"] = draw(*self._convolved(self.x, self.weight).shape)

    def _convolved(self, x, weight):
        case, padded = self.case, F.pad(x.double(), self.case.padding)
        groups = 1 if case.filters else case.x[1]
        return F.conv2d(padded, weight.double(), None, case.stride, 0, case.dilation, groups)

    def expected(self):
        """The result, and how far each element may be from it."""
        case, eps = self.case, torch.finfo(self.dtype).eps
        given = {name: x.double() for name, x in self.tensors.items()}
        vector = {name: x.view(-1, 1, 1) for name, x in given.items() if x.dim() == 1}
        x = self.x.double() * given.get("gate", 1)
        if case.prologue == "norm":
            x = (x * vector["x_scale"] + vector["x_bias"]).relu()
        scale, bias = vector.get("scale", 1.0), vector.get("bias", 0.0)
        y = ACTIVATIONS[case.activation][1](self._convolved(x, self.weight) * scale + bias)
        y = ACTIVATIONS[case.sum_activation][1](y + given.get("residual", 0))
        # Each term is rounded by a prologue, or else only as TF32.
        is_tf32 = case.filters and self.dtype == torch.float32
        rounding = eps / 2 * bool(case.prologue) + 2**-10 * bool(is_tf32) + 2**-20
        terms = self._convolved(x.abs(), self.weight.abs()).mul(scale).abs() + 1
        return y, eps * y.abs() + 3 * rounding * terms

    def results(self):
        """Of the rule's tiling and then of each, with any partial sums."""
        case, device, shape = self.case, self.device, self._convolved(self.x, self.weight).shape
        x = self.x.to(device) if case.is_nchw else among(math.nan, self.x, case.margins, device)[0]
        options = {name: x.to(device) for name, x in self.tensors.items()}
        if "residual" in options:
            options["residual"] = among(math.nan, options["residual"], (8, 16), device)[0]
        for name in ("activation", "sum_activation"):
            encoded = encode_activation("", ACTIVATIONS[getattr(case, name)][0])
            options[name], options[name.replace("activation", "parameters")] = encoded
        options |= {"stride": case.stride, "padding": case.padding[2::-2], "leaves_sums": True}
        weight = self.weight.to(device)
        for tiling in itertools.chain([None], itertools.count()):
            blank = torch.full(shape, math.nan, dtype=self.dtype)
            out, whole = among(UNTOUCHED, blank, (8, 8), device)
            used, sums = ops._convolve(
                x, weight, out, dilation=case.dilation, tiling=tiling, **options
            )
            if not used:
                return
            found = out.cpu()
            out.fill_(UNTOUCHED)
            assert whole.eq(UNTOUCHED).all(), used
            yield used, found, sums


def has_dense_kernels(dtype, device):
    return (
        device == "cpu" or dtype == torch.half or _C.architecture_of(torch.device(device, 0)) >= 80
    )


def check_convolution(case, dtype, device):
    call, seen = Call(case, dtype, device), {}
    expected, bound = call.expected()
    for tiling, found, sums in call.results():
        assert ((found - expected).abs() <= bound).all(), (case, tiling)
        assert torch.equal(seen.setdefault(tuple(tiling), found), found)
        if not case.filters:
            error = sums.cpu().double().sum(1) - expected.sum((2, 3))
            assert (error.abs() <= bound.sum((2, 3))).all(), (case, tiling)
    assert bool(seen) == (not case.filters or has_dense_kernels(dtype, device))


def check_squeeze(sizes, filters, dtype, device):
    sums, weight = torch.randn(sizes), torch.randn(filters, sizes[2]).to(dtype)
    scale, bias, residual = (
        torch.randn(filters),
        torch.randn(filters),
        torch.randn(sizes[0], filters),
    )
    out, residual = (
        torch.full_like(residual, math.nan, dtype=dtype, device=device),
        residual.to(dtype),
    )
    given = [x.to(device) for x in (sums, weight, out, scale, bias, residual)]
    assert ops._squeeze(*given, "silu", pixels=49)
    expected = (
        F.silu(F.linear(sums.double().sum(1) / 49, weight.double()) * scale + bias) + residual
    )
    torch.testing.assert_close(out.cpu().double(), expected, rtol=torch.finfo(dtype).eps, atol=3e-5)


def same(side):
    return {"window": (side, side), "padding": (side // 2,) * 4}


# Between them they reach every kernel.
SMALL_CASES = {
    "gate": Case((3, 136, 5, 7), 72, prologue="gate"),
    "norm": Case((2, 552, 9, 8), 40, prologue="norm", margins=(8, 16)),
    "window": Case((2, 24, 9, 8), 16, **same(3)),
    "stem": Case((2, 3, 15, 13), 24, stride=(2, 2), **same(7)),
    **{
        f"depthwise {side} by {stride}": Case((2, 40, 5, 11), stride=(stride, stride), **same(side))
        for side, stride in itertools.product((3, 5, 7), (1, 2))
    },
}


def check_depthwise_gradients(sizes, side, stride, padding, dtype, device):
    """Each map has NaN all around it, so that a stray read shows."""
    channels, geometry = sizes[1], ((stride, stride), padding)
    x = torch.randn(sizes).to(dtype)
    weight = torch.randn(channels, 1, side, side).to(dtype)
    grad = torch.randn_like(F.conv2d(x.float(), weight.float(), None, *geometry, 1, channels))
    grad = grad.to(dtype)

    def gradients(x, weight, grad):
        leaves = [y.double().requires_grad_() for y in (x, weight, torch.zeros(channels))]
        result = F.conv2d(*leaves, *geometry, 1, channels)
        dx, *of_weights = torch.autograd.grad(result, leaves, grad.double())
        return dx, torch.cat([y.flatten() for y in of_weights])

    (dx, sums), terms = gradients(x, weight, grad), gradients(x.abs(), weight.abs(), grad.abs())
    x, grad = (among(math.nan, y, (8, 16), device)[0] for y in (x, grad))
    for own in (weight.to(device), weight.to(device, torch.float32)):
        out, whole = among(UNTOUCHED, torch.full(sizes, math.nan, dtype=dtype), (8, 8), device)
        assert ops._depthwise_input_gradient(grad, own, out, *geometry)
        bound = torch.finfo(dtype).eps * (dx.abs() + 1e-4) + 2**-20 * terms[0]
        assert ((out.cpu() - dx).abs() <= bound).all(), (sizes, side, geometry)
        out.fill_(UNTOUCHED)
        assert whole.eq(UNTOUCHED).all()
    found, again = (ops._depthwise_weight_gradients(grad, own, x, *geometry) for _ in range(2))
    assert ((found.cpu() - sums).abs() <= 2**-20 * terms[1]).all(), (sizes, side, geometry)
    assert torch.equal(found, again)
