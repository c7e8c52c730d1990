"""The call of this package's convolution, and of PyTorch's wherever no kernel covers a call."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _ops, _terms
from ..._activations import encode_activation
from ..graph.guards import UncoveredCallError, require
from ..graph.layers import Layer, has_tensor_cores_for
from ..graph.layouts import Layout, Rule, dense, is_like_channels_last
from ..graph.notes import layout_of
from ..graph.op_table import Op
from .fusion import Epilogue
from .pooling import MeansForm

NAME = "convolution"  # of the site, for a linear layer too

convolve = torch.ops.torch_naryeltwise._convolve.default
_squeeze = torch.ops.torch_naryeltwise._squeeze.default
_flags: Any = torch._C


class PartialSums:
    """Each call has its own, in which a depthwise convolution leaves the sums of its result."""

    tensor: Tensor | None = None


class Means:
    """Stands for the means of a map's channels, which the next layer takes from partial sums."""

    def __init__(self, x: Tensor, sums: PartialSums, *form: Any) -> None:
        self.x, self.sums, self._form = x, sums.tensor, MeansForm(*form)
        self.shape, self._strides = self._form.layout((x.shape, x.stride()))

    def stride(self) -> tuple[int, ...]:
        return self._strides

    def whole(self) -> Any:
        return self._form.compute([self.x], None)


class Padded(NamedTuple):
    """Stands for a map with zeros around it, which the next convolution does not read."""

    x: Tensor
    widths: Sequence[int]  # as F.pad takes them

    @property
    def shape(self) -> tuple[int, ...]:
        (batch, channels, height, width), (left, right, top, bottom) = self.x.shape, self.widths
        return batch, channels, top + height + bottom, left + width + right

    def stride(self) -> tuple[int, ...]:
        return dense(self.shape, is_like_channels_last((self.x.shape, self.x.stride())))[1]

    def whole(self) -> Tensor:
        return F.pad(self.x, list(self.widths))


def pad_in_reader(x: Tensor, widths: Sequence[int]) -> Padded | Tensor:
    return Padded(x, widths) if min(widths) >= 0 else F.pad(x, list(widths))


def layout_rule(layer: Layer, op: Op) -> Rule:
    weight = layout_of(op.options["weight"])
    return partial(_result_layout, layer.geometry, weight, _permutes(op))


def _permutes(op: Op) -> bool:
    """Whether it is a linear layer whose features then move from the end to dimension 1."""
    return bool(op.layout_rule)


@lru_cache(4096)
def _result_layout(geometry: Any, weight: Layout, permutes: bool, x: Layout) -> Layout:
    if geometry:
        sizes = geometry.result_sizes(x[0], weight[0])
        require(sizes, "a convolution's input does not fit, or is empty")
        return dense(sizes, is_like_channels_last(x) or is_like_channels_last(weight))
    require(x[0][-1] == weight[0][1] and 0 not in x[0], "a linear layer's input does not fit")
    sizes, strides = dense((*x[0][:-1], weight[0][0]), False)
    order = (0, 3, 1, 2) if permutes else range(len(sizes))
    return torch.Size(sizes[d] for d in order), tuple(strides[d] for d in order)


class Operands(NamedTuple):
    """What a layer may have beside its input."""

    weight: Tensor
    scale: Tensor | None
    bias: Tensor | None
    residual: Tensor | None
    gate: Tensor | None
    x_scale: Tensor | None
    x_bias: Tensor | None
    sums: PartialSums | None


class LayerCall:
    """The `compute` of a site."""

    def __init__(
        self,
        layer: Layer,
        op: Op,
        epilogue: Epilogue,
        places: dict[str, int],
        weights_are_settled: bool,
    ) -> None:
        """`places` has the indices of the `Operands` among those of the site."""
        self.layer, self._rule, self._permutes = layer, layout_rule(layer, op), _permutes(op)
        self._places = [places.get(name, -1) for name in Operands._fields]
        self.activations = epilogue.term.activation, epilogue.sum_activation
        encoded = [part for x in self.activations for part in encode_activation("fuse", x)]
        self._settings = *encoded, weights_are_settled
        self._geometry: Any = layer.geometry[:3] if layer.geometry else ((1, 1), (0, 0), (1, 1))
        self._needs_tf32 = layer.dtype == torch.float32 and not layer.is_depthwise()

    def __call__(self, operands: Sequence[Any], out: Tensor | None) -> Any:
        x, values = operands[0], list[Any]((*operands, None))
        given = Operands(*[values[i] for i in self._places])
        result = self.by_own_kernel(x, given, out) if self._is_allowed() else None
        return self._by_pytorch(x, given, out) if result is None else result

    def _is_allowed(self) -> bool:
        """A counter of operations must see the convolution. Without cuDNN, it has other layouts."""
        is_linear = self.layer.geometry is None
        return (
            not _flags._len_torch_dispatch_stack()
            and (is_linear or _flags._get_cudnn_enabled())
            and (not self._needs_tf32 or has_tensor_cores_for(torch.float32, is_linear))
        )

    def by_own_kernel(self, x: Any, given: Operands, out: Any) -> Any:
        weight, scale, bias, residual, *prologue, sums = given
        try:
            sizes, strides = self._rule((x.shape, x.stride()))
        except UncoveredCallError:
            return None
        if out is None:
            out = weight.new_empty_strided(sizes, strides)
        elif out.shape != sizes:  # The residual broadcasts the layer's result.
            return None
        written, geometry = out, self._geometry
        if self._permutes:
            written = out.permute(0, 2, 3, 1)
            residual = None if residual is None else residual.permute(0, 2, 3, 1)
        layer = weight, written, scale, bias, residual, *self._settings
        if type(x) is Means:
            pixels = x.x.size(2) * x.x.size(3)
            is_done = x.sums is not None and _squeeze(x.sums, *layer, pixels)
            return out if is_done else None
        if type(x) is Padded:
            stride, (top, left), dilation = geometry
            x, geometry = x.x, (stride, (top + x.widths[2], left + x.widths[0]), dilation)
        if x.dtype != weight.dtype:
            x = x.to(weight.dtype)  # as autocast does
        tiling, left_sums = convolve(x, *layer, *geometry, *prologue, sums is not None)
        if sums is not None:
            sums.tensor = left_sums
        return out if tiling else None

    def _by_pytorch(self, x: Any, given: Operands, out: Any) -> Tensor:
        weight, scale, bias, residual, gate, x_scale, x_bias, _ = given
        geometry, (activation, sum_activation) = self.layer.geometry, self.activations
        x = x if isinstance(x, Tensor) else x.whole()
        if gate is not None:
            x = _ops.fused_sum([_terms.Term(x, gate)])
        elif x_scale is not None:
            x = _ops.fused_sum([_terms.Term(x, x_scale, x_bias)], activation="relu")
        y = F.conv2d(x, weight, None, *geometry) if geometry else F.linear(x, weight)
        y = y.permute(0, 3, 1, 2) if self._permutes else y
        if all(part is None for part in (out, scale, bias, residual, *self.activations)):
            return y
        terms: list[Any] = [_terms.Term(y, scale, bias, activation)]
        terms += [] if residual is None else [residual]
        dim = 1 if geometry or self._permutes else -1
        return _ops.fused_sum(terms, activation=sum_activation, dim=dim, out=out)
