"""Shapes that are not in the workload, in families that each vary one thing."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_naryeltwise as ne

from .case import (
    NCHW,
    NHWC,
    Case,
    Formula,
    Maker,
    Operand,
    add_into_first,
    bf16,
    f16,
    f32,
    fused,
    l2_norm,
    relu_of_sum,
    with_norms,
)
from .forward import bytes_moved

BYTES = 270e6
LAYOUTS = {"NCHW": NCHW, "NHWC": NHWC}
TYPES = {"f16": f16, "bf16": bf16, "f32": f32}
ACTIVATIONS: dict[str, Formula] = {
    "identity": lambda x: x,
    "relu": torch.relu_,
    "relu6": partial(F.relu6, inplace=True),
    "leaky_relu": F.leaky_relu_,
    "clipped_relu": lambda x: x.clamp_(0, 6),
    "tanh": torch.tanh_,
    "sigmoid": torch.sigmoid_,
    "silu": partial(F.silu, inplace=True),
    "mish": partial(F.mish, inplace=True),
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "hardswish": partial(F.hardswish, inplace=True),
    "hardsigmoid": partial(F.hardsigmoid, inplace=True),
}


@dataclass(frozen=True)
class Op:
    operands: Callable[[Maker], Sequence[Operand]]
    ours: Formula
    eager: Sequence[Formula]

    def at(
        self, name: str, channels: int, side: int, layout: str = "NHWC", dtype: str = "f16"
    ) -> Case:
        """With the batch that moves about BYTES."""
        sample, kind = (channels, side, side), (TYPES[dtype], LAYOUTS[layout])
        case = Case(name, sample, *kind, 1, self.operands, self.ours, self.eager)
        operands = case.make(1, "meta")
        return replace(case, batch=math.ceil(BYTES / bytes_moved(operands, self.ours(*operands))))


def misaligned(x: Tensor) -> Tensor:
    return x.new_empty(x.numel() + 1).as_strided(x.shape, x.stride(), 1).copy_(x)


def relu_of_two(operands: Callable[[Maker], Sequence[Operand]]) -> Op:
    return Op(operands, fused("relu"), [lambda x, y: (x + y).relu_()])


def relu_of_two_into(out: Callable[[Maker], Tensor]) -> Op:
    return Op(
        lambda m: [*m.maps(2), out(m)],
        lambda x, y, out: ne.fused_sum([x, y], activation="relu", out=out),
        [lambda x, y, out: torch.add(x, y, out=out).relu_()],
    )


def norms(count: int) -> Op:
    return Op(lambda m: [m.norm() for _ in range(count)], fused("relu"), relu_of_sum)


RESIDUAL = Op(lambda m: [m.norm(), m.map()], fused("relu"), relu_of_sum)
GATE = Op(lambda m: [m.map(), m.gate()], lambda x, g: ne.eltwise([x, g], "mul"), [torch.mul])
# With F.normalize's eps: among millions of three-channel pixels, some norms are small.
L2 = Op(lambda m: [m.map(), m.vector(m.dtype)], partial(ne.normalize_bbox, eps=1e-24), [l2_norm])


def channels() -> Iterator[Case]:
    for count in (3, 8, 21, 38, 64, 85, 255, 672, 2048):
        yield norms(1).at(f"bn, {count} NHWC", count, 28)
    for count in (3, 21, 64, 85, 255, 2048):
        yield RESIDUAL.at(f"bn + y, {count} NHWC", count, 28)
    for count in (3, 85, 2048):
        yield RESIDUAL.at(f"bn + y, {count} NCHW", count, 28, "NCHW")


def maps() -> Iterator[Case]:
    for side in (7, 13, 14, 19, 38, 75, 160):
        yield norms(1).at(f"bn, {side}x{side} NCHW", 96, side, "NCHW")
    for layout in LAYOUTS:
        for side in (7, 13, 14, 19, 75, 160):
            yield GATE.at(f"gate, {side}x{side} {layout}", 240, side, layout)


def inputs() -> Iterator[Case]:
    def total(count: int) -> Op:
        eager = torch.clone if count == 1 else lambda x, y, *rest: add_into_first(x + y, *rest)
        return Op(lambda m: m.maps(count), lambda *xs: ne.eltwise(xs), [eager])

    def largest(count: int) -> Op:
        eager = [lambda *xs: reduce(torch.maximum, xs)]
        return Op(lambda m: m.maps(count), lambda *xs: ne.eltwise(xs, "max"), eager)

    for count in (1, 2, 3, 5, 8, 16, 32):
        yield total(count).at(f"sum of {count}", 64, 28)
    for count in (2, 3, 9):
        yield largest(count).at(f"max of {count}", 64, 28)
    for count in (2, 4, 6):
        yield norms(count).at(f"{count} bn, NHWC", 64, 28)
    for count in (2, 3):
        yield norms(count).at(f"{count} bn, 85 NHWC", 85, 28)
        yield norms(count).at(f"{count} bn, 7x7 NCHW", 512, 7, "NCHW")


def activations() -> Iterator[Case]:
    for name, eager in ACTIVATIONS.items():
        yield Op(lambda m: [m.norm()], fused(name), with_norms(eager)).at(name, 128, 28)
    square = ne.Activation("power", exp=2)
    yield Op(
        lambda m: [m.norm()],
        lambda x: ne.fused_sum([x.term()], activation=square),
        with_norms(torch.Tensor.square_),
    ).at("power", 128, 28)


def types() -> Iterator[Case]:
    for dtype in TYPES:
        for layout in LAYOUTS:
            yield RESIDUAL.at(f"{dtype} {layout}", 128, 28, layout, dtype)
        yield RESIDUAL.at(f"{dtype} 85 NHWC", 85, 28, "NHWC", dtype)
        yield RESIDUAL.at(f"{dtype} 7x7 NCHW", 512, 7, "NCHW", dtype)


def views() -> Iterator[Case]:
    def slice_of(m: Maker) -> Tensor:
        width = m.shape[1]
        return m.map(3 * width)[:, width : 2 * width]

    for layout, count, side in (
        ("NCHW", 64, 40),
        ("NCHW", 85, 19),
        ("NHWC", 64, 40),
        ("NHWC", 85, 40),
    ):
        shape = f"{count}x{side}x{side} {layout}"
        sliced = relu_of_two(lambda m: [m.map(), slice_of(m)])
        yield sliced.at(f"sliced input, {shape}", count, side, layout)
        yield relu_of_two_into(slice_of).at(f"sliced out, {shape}", count, side, layout)
    for dtype in ("f16", "f32"):
        for name, op in {
            "misaligned input": relu_of_two(lambda m: [m.map(), misaligned(m.map())]),
            "both misaligned": relu_of_two(lambda m: [*map(misaligned, m.maps(2))]),
            "misaligned out": relu_of_two_into(lambda m: misaligned(m.map())),
            "NHWC + NCHW": relu_of_two(lambda m: [m.map(), m.map().contiguous()]),
        }.items():
            yield op.at(f"{name}, {dtype}", 64, 40, dtype=dtype)


def normalizations() -> Iterator[Case]:
    for dtype in ("f16", "f32"):
        for count, side in (
            *((3, 160), (3, 161), (21, 75), (85, 19), (256, 56)),
            *((256, 75), (512, 19), (1024, 13), (1024, 19), (2048, 7)),
        ):
            yield L2.at(f"{count}x{side}x{side} NCHW {dtype}", count, side, "NCHW", dtype)
        for count in (3, 21, 64, 85, 255, 512):
            yield L2.at(f"{count} NHWC {dtype}", count, 38, dtype=dtype)


def sizes() -> Iterator[Case]:
    for name, case in {
        "bn + y": RESIDUAL.at("", 256, 56),
        "norm": L2.at("", 512, 38, "NCHW", "f32"),
    }.items():
        for factor in (1, 3, 10):
            yield replace(case, name=f"{name}, {factor} times", batch=case.batch * factor)
    for batch in (1, 2, 3):
        large = RESIDUAL.at(f"bn + y, NCHW batch {batch}", 256, 420 // math.isqrt(batch), "NCHW")
        yield replace(large, batch=batch)


FAMILIES = {
    family.__name__: family
    for family in (channels, maps, inputs, activations, types, views, normalizations, sizes)
}
