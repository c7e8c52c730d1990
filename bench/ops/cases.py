"""The workload: shapes from real models and from OpenCV's own performance tests."""

from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_naryeltwise as ne

from .case import (
    NCHW,
    NHWC,
    Case,
    add_into_first,
    bf16,
    f16,
    f32,
    fused,
    l2_norm,
    relu_of_sum,
    with_norms,
)


def add_to_first_channels(x: Tensor, y: Tensor) -> Tensor:
    x[:, : y.shape[1]].add_(y)
    return x


# Also timed forward plus backward.
TRAINED = ["mish-sum", "se-resnet", "layer-scale", "bifpn", "ssd-f32"]

# fmt: off
_ROWS = [
    Case("add", (256, 128, 100), f32, NCHW, 8, lambda m: m.maps(2),
         lambda x, y: ne.eltwise([x, y]), [torch.add]),
    Case("channel-add", (256, 128, 100), f32, NCHW, 12, lambda m: [m.map(), m.tensor(256, 1, 1)],
         lambda x, b: ne.eltwise([x, b]), [torch.add]),
    Case("yolo-strides", (4, 8400), f16, NCHW, 2048, lambda m: [m.map(), m.tensor(1, 8400)],
         lambda x, s: ne.eltwise([x, s], "mul"), [torch.mul]),
    Case("gate", (96, 56, 56), f16, NCHW, 256, lambda m: [m.map(), m.gate()],
         lambda x, g: ne.eltwise([x, g], "mul"), [torch.mul]),
    Case("max4", (256, 56, 56), f16, NCHW, 32, lambda m: m.maps(4),
         lambda *maps: ne.eltwise(maps, "max"), [lambda *maps: reduce(torch.maximum, maps)]),
    Case("mean32", (512, 3, 3), f32, NCHW, 512, lambda m: m.maps(32),
         lambda *maps: ne.eltwise(maps, "mean"),
         [lambda *maps: torch.stack(maps).mean(0),
          lambda x, y, *rest: add_into_first(x + y, *rest).div_(32)]),
    Case("shortcut", (256, 56, 56), f16, NCHW, 64, lambda m: [m.map(), m.map(128)],
         lambda x, y: ne.shortcut([x, y]), [lambda x, y: add_to_first_channels(x.clone(), y)]),
    Case("rexnet", (38, 56, 56), f16, NHWC, 512, lambda m: [m.norm(), m.map(27)],
         lambda x, y: ne.shortcut([x.term(), y]), with_norms(add_to_first_channels)),
    Case("mish-sum", (128, 76, 76), f16, NCHW, 64, lambda m: m.maps(2),
         lambda x, y: ne.activation_sum(x, y, "mish"), [lambda x, y: F.mish(x).add_(y)]),
    Case("swish-sum", (128, 40, 40), f32, NHWC, 128, lambda m: m.maps(2),
         lambda x, y: ne.activation_sum(x, y, "silu"), [lambda x, y: F.silu(x).add_(y)]),
    Case("bn-relu", (64, 112, 112), f16, NHWC, 128, lambda m: [m.norm()],
         fused("relu"), relu_of_sum),
    Case("bn-silu", (144, 56, 56), bf16, NHWC, 256, lambda m: [m.norm()],
         fused("silu"), with_norms(lambda x: F.silu(x, inplace=True))),
    Case("bn-hardswish", (672, 14, 14), f16, NCHW, 512, lambda m: [m.norm()],
         fused("hardswish"), with_norms(lambda x: F.hardswish(x, inplace=True))),
    Case("resnet", (256, 56, 56), f16, NHWC, 64, lambda m: [m.norm(), m.map()],
         fused("relu"), relu_of_sum),
    Case("resnet-7x7", (2048, 7, 7), f16, NCHW, 512, lambda m: [m.norm(), m.map()],
         fused("relu"), relu_of_sum),
    Case("se-resnet", (512, 28, 28), f16, NHWC, 128, lambda m: [m.map(), m.gate(), m.map()],
         lambda x, g, y: ne.fused_sum([ne.Term(x, g), y], activation="relu"),
         [lambda x, g, y: torch.addcmul(y, x, g).relu_()]),
    Case("layer-scale", (96, 56, 56), f16, NHWC, 128,
         lambda m: [m.map(), m.vector(), m.map(dtype=f32)],
         lambda x, gamma, y: ne.fused_sum([ne.Term(x, gamma), y]),
         [lambda x, gamma, y: torch.addcmul(y, x, gamma.view(-1, 1, 1))]),
    Case("repvgg", (192, 14, 14), f16, NHWC, 1024, lambda m: [m.norm() for _ in range(3)],
         fused("relu"), relu_of_sum),
    Case("mobileone", (128, 28, 28), f16, NCHW, 256, lambda m: [m.norm() for _ in range(6)],
         fused("relu"), relu_of_sum),
    Case("bifpn", (64, 32, 32), f16, NHWC, 512, lambda m: [*m.maps(3), m.tensor(3, dtype=f32)],
         lambda x, y, z, w: ne.shortcut([x, y, z], coeffs=w, activation="silu"),
         [lambda x, y, z, w: F.silu((x * w[0]).addcmul_(y, w[1]).addcmul_(z, w[2]), inplace=True)]),
    Case("yolo-slice", (16, 160, 160), f16, NHWC, 128,
         lambda m: [m.map(), m.vector(f16), m.map(48)[:, 16:32]],
         lambda x, b, y: ne.fused_sum([ne.Term(x, bias=b, activation="silu"), y]),
         [lambda x, b, y: F.silu(x + b.view(-1, 1, 1), inplace=True).add_(y)]),
    Case("ssd-f32", (512, 38, 38), f32, NCHW, 64, lambda m: [m.map(), m.vector()],
         ne.normalize_bbox, [l2_norm]),
    Case("ssd-f16", (512, 38, 38), f16, NCHW, 128, lambda m: [m.map(), m.vector(f16)],
         ne.normalize_bbox, [l2_norm]),
    Case("whole-map-norm", (256, 19, 19), f32, NCHW, 384, lambda m: [m.map()],
         lambda x: ne.normalize_bbox(x, end_dim=-1),
         [lambda x: F.normalize(x.flatten(1)).view_as(x)]),
]
# fmt: on

CASES = {case.name: case for case in _ROWS}
