"""The modules around a fused graph. Pickles hold their names and attributes."""

import inspect
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map


def is_setting(value: object) -> bool:
    """Whether an argument is fixed in a graph, since a forward branches on such values."""
    return value is None or isinstance(value, (bool, str))


def kinds_of(values: tuple[Any, ...]) -> list[int | str]:
    """What a graph relies on in its arguments. A number is a floating-point tensor's rank."""
    return [
        x.dim() if isinstance(x, Tensor) and x.is_floating_point() else _kind(x) for x in values
    ]


def _kind(value: object) -> str:
    if isinstance(value, Tensor):
        ending = "" if value.is_floating_point() else f" of {value.dtype}"
        return f"a {value.dim()}-D tensor{ending}"
    if isinstance(value, dict):
        return "{" + ", ".join(sorted([f"{key}: {_kind(x)}" for key, x in value.items()])) + "}"
    if isinstance(value, (list, tuple)) and any(is_setting(x) for x in value):
        return "[" + ", ".join([_kind(x) for x in value]) + "]"
    return repr(value) if is_setting(value) else type(value).__name__


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """Such as `out_channels`, which a module's stand-in keeps."""
    return {
        name: value
        for name, value in vars(module).items()
        if not (name.startswith("_") or callable(value) or isinstance(value, Tensor))
        and name not in ("model", "graph")  # the wrappers' own
    }


class FusedModel(nn.Module):
    """The whole model. It records no gradients, and stays in eval mode."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        vars(self).update(plain_attributes(model), training=False)

    def train(self, mode: bool = True) -> "FusedModel":
        return super().train(False)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) and name in plain_attributes(self.model):
            setattr(self.model, name, value)
        super().__setattr__(name, value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return self.model(*args, **kwargs)


class Traced(nn.Module):
    """Stands in for a module, and calls the graph that was made of it for calls like the given one.

    `output` is the module's result, with each value's index among the graph's results.
    """

    def __init__(self, module: nn.Module, args: Any, kwargs: Any, graph: Any, output: Any) -> None:
        super().__init__()
        self.graph, self._output, self._original = graph, output, type(module).__name__
        self._kinds = kinds_of((*args, *kwargs.values()))
        parameters = inspect.signature(module.forward).parameters.values()
        named = [p.name for p in takewhile(lambda p: p.kind is not p.VAR_POSITIONAL, parameters)]
        unnamed = [f"#{i}" for i in range(len(named), len(args))]
        self._names = [*named[: len(args)], *unnamed, *kwargs]
        vars(self).update(plain_attributes(module))

    def __setattr__(self, name: str, value: Any) -> None:
        is_fixed = name != "training" and name in plain_attributes(self)
        if is_fixed and value is not vars(self)[name]:
            raise AttributeError(f"{self._original}.{name} is fixed in a fused graph")
        super().__setattr__(name, value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            args += tuple(kwargs.pop(name) for name in self._names[len(args) :] if name in kwargs)
        if kwargs or kinds_of(args) != self._kinds:
            expected, given = _describe(self._kinds), _describe([*kinds_of(args), *kwargs])
            raise TypeError(f"{self._original} was fused for ({expected}), but got ({given})")
        results = self.graph(*args)
        return tree_map(lambda index: results[index], self._output)


def _describe(kinds: list[int | str]) -> str:
    return ", ".join([f"a {kind}-D tensor" if isinstance(kind, int) else kind for kind in kinds])
