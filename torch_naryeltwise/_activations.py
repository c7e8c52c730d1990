"""The three ways to name an activation: a string, an `Activation` or a `torch.nn` module."""

from collections.abc import Callable
from typing import Any, TypeAlias

from torch import nn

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


ActivationLike: TypeAlias = str | Activation | nn.Module | None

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


def activation_of_module(module: nn.Module) -> Activation | None:
    if type(module) not in _MODULES:
        return None
    name, values = _MODULES[type(module)](module)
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
    if type(activation) not in _MODULES:
        modules = ", ".join(module.__name__ for module in _MODULES)
        expected = f"a name, an Activation or one of torch.nn's {modules}"
        raise _arguments.wrong_type(op, "activation", expected, activation)
    return _MODULES[type(activation)](activation)
