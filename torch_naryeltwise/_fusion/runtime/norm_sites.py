"""The sites of batch, group, instance, layer and RMS norm.

Each takes `x`, any residual, and then the arguments of the model's own norm. So parameters,
statistics, `momentum` and `eps` may be constants or inputs of the graph.
"""

from typing import Any

import torch
from torch import Tensor

from ... import _norms
from ..._activations import ActivationLike
from .layouts import Layout
from .sites import Site, TypesAndRanks, in_layout


def _instance_norm(x: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    return _norms.group_norm(x, x.shape[1], *arguments, **keywords)


class Norm(Site):
    def __init__(self, kind: str, has_residual: bool) -> None:
        super().__init__()
        self.__name__ = "group_norm" if kind == "instance_norm" else kind
        self.function: Any = _instance_norm if kind == "instance_norm" else getattr(_norms, kind)
        self.has_residual = has_residual
        self.keeps_own_layout = False  # whether the readers take any

    def set_types(self, dtype: torch.dtype, needed: torch.dtype, operands: TypesAndRanks) -> None:
        self.dtype = needed


class ChannelNorm(Norm):
    def __init__(
        self,
        kind: str,
        activation: ActivationLike,
        has_residual: bool,
        sum_activation: ActivationLike,
    ) -> None:
        super().__init__(kind, has_residual)
        self.activation, self.sum_activation = activation, sum_activation

    def __call__(self, x: Tensor, *arguments: Any) -> Tensor:
        residual = None
        given: tuple[Layout, ...] = ((x.shape, x.stride()),)
        if self.has_residual:
            residual, arguments = arguments[0], arguments[1:]
            given += ((residual.shape, residual.stride()),)
        layout = self.layout_for(given)
        result: Tensor = self.function(
            x,
            *arguments,
            activation=self.activation,
            residual=residual,
            sum_activation=self.sum_activation,
            out_dtype=self.dtype,
        )
        return result if self.keeps_own_layout else in_layout(result, layout)


class RowNorm(Norm):
    """With a residual it gives the norm and the sum."""

    def __call__(self, *arguments: Any) -> Any:
        self.layout_for(tuple([(x.shape, x.stride()) for x in arguments[: 1 + self.has_residual]]))
        return self.function(*arguments, out_dtype=self.dtype)


class BiasedRowNorm(RowNorm):
    """It first adds a constant along the last dimension."""

    def __init__(self, kind: str, bias: Tensor) -> None:
        super().__init__(f"add_{kind}", has_residual=False)
        self.bias = bias

    def __call__(self, *arguments: Any) -> Any:
        x, *others = arguments
        return super().__call__(x, self.bias, *others)[0]


class SpelledRmsNorm(RowNorm):
    """It spans the last dimension, whatever its size."""

    def __init__(self) -> None:
        super().__init__("rms_norm", has_residual=False)

    def __call__(self, *arguments: Any) -> Any:
        x, weight, eps = arguments
        return super().__call__(x, x.shape[-1], weight, eps)
