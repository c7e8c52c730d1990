"""Which convolutions and linear layers this package's kernels cover, and where they are faster.

The choice rests on sizes and not on a clock, so that results repeat from process to process.
`python -m bench.models.layers` has the sweep behind it.
"""

import math
import os
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import fx

from ..._extension import native
from .analysis import Target
from .layouts import Geometry, is_contiguous, is_like_channels_last, is_standard
from .notes import HALF_TYPES, device_of, dtype_of, floats, is_steady, layout_of, notes, shape_of
from .op_table import Op, op_of, pair, read

_VECTOR_BYTES = 16
_IMAGE_CHANNELS = 4
_MOST_TAPS, _TILE = 2**10, 64

# Work is the multiplications times their operands' size. These are for one microsecond of an H100,
# where cuDNN and cuBLAS have instructions that are twice as fast, and start more slowly.
_OUR_WORK, _THEIR_WORK, _BYTES, _THEIR_LATENCY = 260e6, 600e6, 2.8e6, 1
_MEASURED_GENERATION, _MOST_WEIGHT_BYTES = 9, 10e6  # The sweep has no others, and no larger ones.
# Outside the sweep, and where single elements are read, only a wide lead on the H100 counts.
_LITTLE_WORK, _THIN, _WIDE = 1e8, 48, 256


class Layer(NamedTuple):
    pixels: float  # of the result, in the calls that the graph is rewritten for
    channels: int
    filters: int
    taps: int
    dtype: torch.dtype
    geometry: Geometry | None  # A linear layer has none.

    def is_depthwise(self) -> bool:
        return self.geometry is not None and self.geometry.groups > 1

    def is_pointwise(self) -> bool:
        return self.taps == 1 and (self.geometry is None or self.geometry.padding == (0, 0))

    def reads_an_image(self) -> bool:
        """With so few channels, it is as fast in any layout."""
        return self.geometry is not None and self.channels <= _IMAGE_CHANNELS

    def reads_vectors(self) -> bool:
        return self.channels * self.dtype.itemsize % _VECTOR_BYTES == 0

    def writes_vectors(self) -> bool:
        return self.filters * self.dtype.itemsize % _VECTOR_BYTES == 0

    def is_faster(self, target: Target, saved_channels: int) -> bool:
        """Than cuDNN or cuBLAS, with a further pass over so many channels of each pixel."""
        size, depth = self.dtype.itemsize, self.channels * self.taps
        if self.is_depthwise() or self.reads_an_image():
            return True
        work = self.pixels * self.filters * depth * size
        if self.filters * depth * size > _MOST_WEIGHT_BYTES:
            return False
        if _generations(target.device) != {_MEASURED_GENERATION} or not self.reads_vectors():
            is_thin = min(depth, self.filters) <= _THIN and max(depth, self.filters) <= _WIDE
            return work <= _LITTLE_WORK or (is_thin and saved_channels > 0)
        moved = (self.pixels * (self.channels + self.filters) + self.filters * depth) * size
        idle = -self.pixels % _TILE / max(self.pixels, _TILE)  # of our tiles' rows
        ours = math.hypot(work * (1 + idle) / _OUR_WORK, moved / _BYTES)
        theirs = math.hypot(work / _THEIR_WORK, moved / _BYTES)
        return ours <= theirs + 2 * self.pixels * saved_channels * size / _BYTES + _THEIR_LATENCY


def has_tensor_cores_for(dtype: torch.dtype, is_linear: bool = False) -> bool:
    """For float32, PyTorch's own settings must allow TF32."""
    if dtype != torch.float32:
        return dtype in HALF_TYPES
    flags: Any = torch._C  # The properties of `torch.backends` take several times as long.
    precision = flags._get_fp32_precision_getter("cuda", "matmul" if is_linear else "conv")
    return precision == "tf32" and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


def geometry_of(conv: Op) -> Geometry | None:
    """That of a 2-D convolution, if it is fixed."""
    if "groups" not in conv.options:  # It is a transposed one.
        return None
    weight, _, stride, padding, dilation, groups = conv.options.values()
    window, dilation = shape_of(weight)[2:], pair(dilation)
    if len(window) != 2 or dilation is None or type(groups) is not int:
        return None
    if padding == "valid" or (padding == "same" and window.numel() % 2):
        padding = [(padding == "same") * dilation[d] * (window[d] // 2) for d in (0, 1)]
    stride, padding = pair(stride), pair(padding)
    return stride and padding and Geometry(stride, padding, dilation, groups)


def is_stored_weight(weight: fx.Node) -> bool:
    """Whether it is the model's own tensor, unwritten during a call, and in a standard layout."""
    return weight.op == "placeholder" and is_steady(weight) and is_standard(layout_of(weight))


def has_layers(graph: fx.Graph, target: Target) -> bool:
    layers = (x for x in graph.nodes if read(x, "conv", "linear") and floats(x))
    return not target.records_gradients and any(map(target.is_on_gpu, layers))


def layer_of(node: fx.Node, target: Target) -> Layer | None:
    """If the kernels could run it in inference, given that its results make whole vectors."""
    layer = None if target.records_gradients else _covered_layer(node, target)
    return layer if layer and is_stored_weight(op_of(node).options["weight"]) else None


def trained_layer_of(node: fx.Node, target: Target) -> Layer | None:
    """If it is a convolution that is faster on the kernels in training too."""
    layer = _covered_layer(node, target) if target.records_gradients else None
    if layer is None or notes(node).stays or not is_like_channels_last(layout_of(node)):
        return None
    weight, bias, _, padding, *_ = op_of(node).options.values()
    if padding == "same" and not notes(weight).is_weight:  # Its window may vary from call to call.
        return None
    has_plain_bias = bias is None or (floats(bias) and shape_of(bias) == (layer.filters,))
    is_faster = layer.is_depthwise() or layer.reads_an_image()
    return layer if is_faster and has_plain_bias and layer.writes_vectors() else None


def _covered_layer(node: fx.Node, target: Target) -> Layer | None:
    op = read(node, "conv", "linear")
    if op is None or not all(map(floats, (node, *op.operands, op.options["weight"]))):
        return None
    (x,), weight, dtype = op.operands, op.options["weight"], dtype_of(node)
    if not (
        target.is_on_gpu(node)
        and device_of(node) == target.device
        and len(shape_of(weight)) >= 2
        and shape_of(node).numel() * shape_of(x).numel() > 0
    ):
        return None
    filters, channels, *window = shape_of(weight)
    pixels = shape_of(node).numel() // filters * target.growth
    if op.kind == "linear":
        has_rows = is_contiguous(layout_of(x)) or layout_of(x)[1][1:] == (1,)
        is_covered = has_rows and _can_multiply(dtype, target, is_linear=True)
        return Layer(pixels, channels, filters, 1, dtype, None) if is_covered else None
    geometry = geometry_of(op)
    if geometry is None or len(shape_of(x)) != 4 or layout_of(node)[1][1] != 1:
        return None
    layer = Layer(pixels, channels * geometry.groups, filters, math.prod(window), dtype, geometry)
    if layer.is_depthwise():
        is_covered = (
            (channels, filters) == (1, geometry.groups)
            and window in ([3, 3], [5, 5], [7, 7])
            and (geometry.stride, geometry.dilation) in (((1, 1), (1, 1)), ((2, 2), (1, 1)))
            and dtype != torch.double
        )
    else:
        is_covered = layer.taps <= _MOST_TAPS and _can_multiply(dtype, target, is_linear=False)
        is_covered &= layer.reads_vectors() or geometry.dilation == (1, 1)
    return layer if is_covered else None


def _can_multiply(dtype: torch.dtype, target: Target, is_linear: bool) -> bool:
    is_supported = dtype == torch.float16 or min(_generations(target.device)) >= 8
    return is_supported and has_tensor_cores_for(dtype, is_linear)


@cache
def _generations(device: torch.device) -> set[int]:
    """That of the GPU, and that for which its kernels were compiled."""
    if device.type != "cuda":
        return {_MEASURED_GENERATION}
    return {torch.cuda.get_device_capability(device)[0], native.architecture_of(device) // 10}
