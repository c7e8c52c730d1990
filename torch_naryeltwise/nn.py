"""The ops as modules."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.types import Device

from . import _arguments, _ops
from ._activations import ActivationLike, as_value
from ._extension import native
from ._terms import Term

__all__ = ["ActivationSum", "Eltwise", "NormalizeBBox", "Shortcut", "WeightedSum"]

_Coeffs = Sequence[float] | Tensor | None


def _check_positive(owner: str, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and _arguments.integer(owner, name, count) < 1:
            raise ValueError(f"{owner}: {name} must be at least 1, but is {count}")


def _check_eps(owner: str, eps: float) -> None:
    if not _arguments.number(owner, "eps", eps) >= 0:
        raise ValueError(f"{owner}: eps must not be negative, but is {eps}")


def _new_weight(
    owner: str, shape: tuple[int, ...], device: Device, dtype: torch.dtype | None
) -> torch.nn.Parameter:
    if dtype not in (None, torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise TypeError(
            f"{owner}: dtype must be float16, bfloat16, float32 or float64, but is {dtype!r}"
        )
    return torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))


class _Module(torch.nn.Module):
    _settings: tuple[str, ...]

    def extra_repr(self) -> str:
        values = ((name, getattr(self, name)) for name in self._settings)
        return ", ".join(
            f"{name}=tensor{list(value.shape)}"
            if isinstance(value, Tensor)
            else f"{name}={value!r}"
            for name, value in values
            if value is not None
        )


class _WithCoeffs(_Module):
    def __init__(self, owner: str, coeffs: _Coeffs, ranks: tuple[int, ...]) -> None:
        super().__init__()
        _arguments.coeffs(owner, coeffs)
        if isinstance(coeffs, Tensor) and coeffs.dim() not in ranks:
            known = " or ".join(map(str, ranks))
            raise ValueError(f"{owner}: coeffs must have rank {known}, but has {coeffs.dim()}")
        self.coeffs: _Coeffs
        if isinstance(coeffs, Tensor) and not isinstance(coeffs, torch.nn.Parameter):
            self.register_buffer("coeffs", coeffs)
        else:
            self.coeffs = coeffs


class Eltwise(_WithCoeffs):
    """`eltwise` of the inputs. A tensor as `coeffs` becomes a buffer, or stays a parameter."""

    _settings = ("op", "coeffs")

    def __init__(self, op: str = "sum", coeffs: _Coeffs = None) -> None:
        super().__init__("Eltwise", coeffs, ranks=(1,))
        name = native.eltwise_op_name(_arguments.text("Eltwise", "op", op))
        if coeffs is not None and name != "sum":
            raise ValueError(f"Eltwise: coeffs goes with op 'sum' alone, but op is '{op}'")
        self.op = op

    def forward(self, *inputs: Tensor | float) -> Tensor:
        return _ops.eltwise(inputs, self.op, coeffs=self.coeffs)


class Shortcut(_WithCoeffs):
    """`shortcut` of the inputs. A tensor as `coeffs` becomes a buffer, or stays a parameter."""

    _settings = ("coeffs", "channels", "activation", "dim")

    def __init__(
        self,
        coeffs: _Coeffs = None,
        channels: str = "first",
        activation: ActivationLike = None,
        dim: int = 1,
    ) -> None:
        super().__init__("Shortcut", coeffs, ranks=(1, 2))
        if _arguments.text("Shortcut", "channels", channels).lower() not in ("first", "max"):
            raise ValueError(f"Shortcut: unknown channels '{channels}'; known are first, max")
        _arguments.integer("Shortcut", "dim", dim)
        self.channels = channels
        self.activation = as_value("Shortcut", activation)
        self.dim = dim

    def forward(self, *inputs: Tensor | Term) -> Tensor:
        return _ops.shortcut(
            inputs,
            coeffs=self.coeffs,
            channels=self.channels,
            activation=self.activation,
            dim=self.dim,
        )


class ActivationSum(_Module):
    """`activation(x) + residual`; with `inplace`, written into `x`."""

    _settings = ("activation", "inplace")

    def __init__(self, activation: ActivationLike, inplace: bool = False) -> None:
        super().__init__()
        self.activation = as_value("ActivationSum", activation)
        self.inplace = inplace

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        if self.inplace:
            return _ops.activation_sum_(x, residual, self.activation)
        return _ops.activation_sum(x, residual, self.activation)


class WeightedSum(_Module):
    """`activation(sum of weight[i] * inputs[i])`, with a learned `weight` of `[n]` or `[n, C]`.

    The weights are normalised over the inputs: by `relu(w) / (sum(relu(w)) + eps)` for "relu", as
    in BiFPN; by softmax for "softmax"; not at all for None. Without `num_channels` the inputs
    broadcast. With it they may differ in width, as for `shortcut`.
    """

    _settings = ("num_inputs", "num_channels", "normalization", "activation", "eps")
    eps = 1e-4  # Pickles of releases 0.1 and 0.2 hold none.

    def __init__(
        self,
        num_inputs: int,
        num_channels: int | None = None,
        normalization: str | None = "relu",
        activation: ActivationLike = None,
        *,
        eps: float = 1e-4,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _check_positive("WeightedSum", num_inputs=num_inputs, num_channels=num_channels)
        _check_eps("WeightedSum", eps)
        self.normalization = (
            normalization.lower() if isinstance(normalization, str) else normalization
        )
        if self.normalization not in ("relu", "softmax", None):
            raise ValueError(
                f"WeightedSum: unknown normalization {normalization!r}; "
                "known are relu, softmax and None"
            )
        self.num_inputs = num_inputs
        self.num_channels = num_channels
        self.activation = as_value("WeightedSum", activation)
        self.eps = eps
        shape = (num_inputs,) if num_channels is None else (num_inputs, num_channels)
        self.weight = _new_weight("WeightedSum", shape, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.ones_(self.weight)

    def _coeffs(self) -> Tensor:
        weight: Tensor = self.weight
        if self.normalization is None:
            return weight
        if not (isinstance(weight, Tensor) and weight.dtype == torch.float32):
            # Lifts the half types, in which eps would be lost, in a way that torch.fx can trace.
            weight = weight * weight.new_ones(1, dtype=torch.float32)
        if self.normalization == "softmax":
            return weight.softmax(0)
        positive = weight.relu()
        return positive / (positive.sum(0) + self.eps)

    def forward(self, *inputs: Tensor) -> Tensor:
        if len(inputs) != self.num_inputs:
            raise ValueError(f"WeightedSum: expected {self.num_inputs} inputs, got {len(inputs)}")
        coeffs = self._coeffs()
        if self.num_channels is not None:
            return _ops.shortcut(inputs, coeffs=coeffs, activation=self.activation)
        scales = coeffs.unbind()
        terms = [Term(x, scales[i]) for i, x in enumerate(inputs)]
        return _ops.fused_sum(terms, activation=self.activation)


class NormalizeBBox(_Module):
    """`normalize_bbox` with a learned `weight` of `[C]` or `[1]`, like SSD's `L2Norm`."""

    _settings = ("num_channels", "scale", "p", "eps", "start_dim", "end_dim")

    def __init__(
        self,
        num_channels: int | None = None,
        scale: float = 20.0,
        p: float = 2,
        eps: float = 1e-10,
        start_dim: int = 1,
        end_dim: int | None = None,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        owner = "NormalizeBBox"
        _check_positive(owner, num_channels=num_channels)
        if not 0 < _arguments.number(owner, "p", p) < math.inf:
            raise ValueError(f"{owner}: p must be positive and finite, but is {p}")
        _check_eps(owner, eps)
        first = _arguments.integer(owner, "start_dim", start_dim)
        last = first if end_dim is None else _arguments.integer(owner, "end_dim", end_dim)
        if (first < 0) == (last < 0) and first > last:
            raise ValueError(f"{owner}: start_dim={first} comes after end_dim={last}")
        self.num_channels = num_channels
        self.scale = scale
        self.p = p
        self.eps = eps
        self.start_dim = start_dim
        self.end_dim = end_dim
        self.weight = _new_weight(owner, (num_channels or 1,), device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.constant_(self.weight, self.scale)

    def forward(self, x: Tensor) -> Tensor:
        return _ops.normalize_bbox(
            x, self.weight, p=self.p, eps=self.eps, start_dim=self.start_dim, end_dim=self.end_dim
        )
