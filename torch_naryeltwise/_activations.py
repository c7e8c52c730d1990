"""The ways to name an activation: a string, an `Activation`, or a module or function of torch."""

from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import _arguments
from ._extension import native

_DEFAULTS = native.activation_defaults()
# An alias follows its activation in the table, and shares that one's dict.
_MAIN_NAMES = {
    alias: next(name for name in _DEFAULTS if _DEFAULTS[name] is _DEFAULTS[alias])
    for alias in _DEFAULTS
}


class Activation:
    """An activation with its parameters, such as `Activation("leaky_relu", slope=0.1)`."""

    __module__ = "torch_naryeltwise"  # the name that pickles hold

    def __init__(self, name: str, **parameters: float) -> None:
        self.name = _known_name("Activation", _arguments.text("Activation", "name", name))
        self.parameters = dict(_DEFAULTS[self.name])
        for key, value in parameters.items():
            if key not in self.parameters:
                known = ", ".join(self.parameters) or "none"
                raise ValueError(f"Activation: '{name}' has no parameter '{key}'; it has {known}")
            self.parameters[key] = _arguments.number("Activation", key, value)
        if self.name == "clipped_relu":
            floor, ceiling = self.parameters.values()
            if not floor <= ceiling:
                raise ValueError(
                    f"Activation: the floor of clipped_relu, {floor}, "
                    f"is above its ceiling, {ceiling}"
                )

    def __repr__(self) -> str:
        parameters = "".join(f", {key}={value}" for key, value in self.parameters.items())
        return f"Activation({self.name!r}{parameters})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Activation) and self._meaning() == other._meaning()

    def __hash__(self) -> int:
        return hash(self._meaning())

    def _meaning(self) -> tuple[str | float, ...]:
        return (_MAIN_NAMES[self.name], *self.parameters.values())


ActivationLike: TypeAlias = str | Activation | nn.Module | Callable[[Tensor], Tensor] | None

# Matched by exact type, since a subclass may compute anything.
_MODULES: dict[type, Callable[[Any], tuple[str, list[float]]]] = {
    nn.Identity: lambda _: ("identity", []),
    nn.ReLU: lambda _: ("relu", []),
    nn.ReLU6: lambda _: ("relu6", []),
    nn.Tanh: lambda _: ("tanh", []),
    nn.Sigmoid: lambda _: ("sigmoid", []),
    nn.SiLU: lambda _: ("silu", []),
    nn.Mish: lambda _: ("mish", []),
    nn.GELU: lambda module: ("gelu_tanh" if module.approximate == "tanh" else "gelu", []),
    nn.Hardswish: lambda _: ("hardswish", []),
    nn.Hardsigmoid: lambda _: ("hardsigmoid", []),
    nn.LeakyReLU: lambda module: ("leaky_relu", [float(module.negative_slope)]),
    nn.Hardtanh: lambda module: ("clipped_relu", [float(module.min_val), float(module.max_val)]),
    nn.ELU: lambda module: ("elu", [float(module.alpha)]),
    nn.Softplus: lambda module: ("softplus", [float(module.beta), float(module.threshold)]),
}

# Each function counts as its module with the defaults. As there, an in-place form writes nothing.
_FUNCTIONS: dict[Any, tuple[str, list[float]]] = {
    function: _MODULES[module](module())
    for module, functions in {
        nn.ReLU: (F.relu, F.relu_, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_),
        nn.ReLU6: (F.relu6,),
        nn.Tanh: (F.tanh, torch.tanh, torch.tanh_, Tensor.tanh, Tensor.tanh_),
        nn.Sigmoid: (
            F.sigmoid,
            torch.sigmoid,
            torch.sigmoid_,
            Tensor.sigmoid,
            Tensor.sigmoid_,
            torch.special.expit,
        ),
        nn.SiLU: (F.silu,),
        nn.Mish: (F.mish,),
        nn.GELU: (F.gelu,),
        nn.Hardswish: (F.hardswish,),
        nn.Hardsigmoid: (F.hardsigmoid,),
        nn.LeakyReLU: (F.leaky_relu, F.leaky_relu_),
        nn.Hardtanh: (F.hardtanh, F.hardtanh_),
        nn.ELU: (F.elu, F.elu_),
        nn.Softplus: (F.softplus,),
    }.items()
    for function in functions
}


def as_value(owner: str, activation: ActivationLike) -> str | Activation | None:
    """Checks the activation, and turns a module or a function into data that a module can hold."""
    name, values = encode_activation(owner, activation)
    if activation is None or isinstance(activation, str | Activation):
        return activation
    return Activation(name, **dict(zip(_DEFAULTS[name], values, strict=True)))


def _known_name(op: str, name: str) -> str:
    if name.lower() not in _DEFAULTS:
        raise ValueError(f"{op}: unknown activation '{name}'; known are {', '.join(_DEFAULTS)}")
    return name.lower()


def encode_activation(op: str, activation: ActivationLike) -> tuple[str, list[float]]:
    """The name and all of the parameters, as the schemas take them."""
    if activation is None:
        return "identity", []
    if isinstance(activation, Activation):
        return activation.name, list(activation.parameters.values())
    if isinstance(activation, str):
        name = _known_name(op, activation)
        return name, list(_DEFAULTS[name].values())
    if type(activation) in _MODULES:
        return _MODULES[type(activation)](activation)
    if isinstance(activation, Hashable) and activation in _FUNCTIONS:
        name, values = _FUNCTIONS[activation]
        return name, list(values)
    modules = ", ".join(module.__name__ for module in _MODULES)
    expected = f"a name, an Activation, one of torch.nn's {modules}, or torch's matching function"
    raise _arguments.wrong_type(op, "activation", expected, activation)
