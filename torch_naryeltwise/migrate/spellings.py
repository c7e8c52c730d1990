"""Reads a node as one of a few operations, whether it is a module, a function or a method."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from .. import Activation, shortcut


@dataclass(frozen=True)
class Op:
    """Each operand is a node or a number. In place, the first one is written."""

    kind: str
    operands: tuple[Any, ...]
    options: dict[str, Any] = field(default_factory=dict)
    in_place: bool = False


Reader = Callable[..., Op | None]


def is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def _activation(input: Any, name: str, inplace: bool = False, **parameters: Any) -> Op | None:
    if not all(map(is_number, parameters.values())):
        return None
    return Op("activation", (input,), {"activation": Activation(name, **parameters)}, inplace)


def _clamp(input: Any, min: Any = None, max: Any = None, inplace: bool = False) -> Op | None:
    floor, ceiling = -math.inf if min is None else min, math.inf if max is None else max
    if not (is_number(floor) and is_number(ceiling) and floor <= ceiling):
        return None
    return _activation(input, "clipped_relu", inplace, floor=floor, ceiling=ceiling)


def _add(input: Any, other: Any, *, alpha: Any = 1, sign: int = 1) -> Op | None:
    return Op("add", (input, other), {"alpha": sign * alpha}) if is_number(alpha) else None


def _batch_norm(input: Any, mean: Any, variance: Any, **named: Any) -> Op | None:
    """torch.fx passes the other arguments by name."""
    is_known = not named.get("training") and mean is not None and is_number(named["eps"])
    tensors = mean, variance, named.get("weight"), named.get("bias")
    return Op("batch_norm", (input,), {"tensors": tensors}) if is_known else None


def _conv(input: Any, weight: Any, bias: Any = None, *rest: Any, **more: Any) -> Op:
    return Op("conv", (input,), {"weight": weight, "bias": bias})


def _cat(tensors: Any, dim: Any = 0, *, axis: Any = None) -> Op | None:
    dim = dim if axis is None else axis
    is_known = isinstance(tensors, (list, tuple)) and isinstance(dim, int)
    return Op("cat", tuple(tensors), {"dim": dim}) if is_known else None


def _normalize(input: Any, p: Any, dim: Any, eps: Any, out: Any) -> Op | None:
    return Op("normalize", (input,), {"p": p, "dim": dim, "eps": eps}) if out is None else None


def _binary(kind: str) -> Reader:
    return lambda input, other: Op(kind, (input, other))


def _extreme(kind: str) -> Reader:
    """With a number it is a reduction."""
    return lambda input, other: Op(kind, (input, other)) if isinstance(other, fx.Node) else None


def _named_activation(name: str) -> Reader:
    return lambda input, inplace=False: _activation(input, name, inplace)


_PLAIN_NAMES = ("relu", "relu6", "tanh", "sigmoid", "silu", "mish", "hardswish", "hardsigmoid")
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
# By the name in torch, torch.nn.functional, operator and Tensor, with the signature of the first.
_READERS: dict[str, Reader] = {
    "add": _add,
    **dict.fromkeys(["sub", "subtract"], lambda *args, **kwargs: _add(*args, **kwargs, sign=-1)),
    **dict.fromkeys(["mul", "multiply"], _binary("mul")),
    **dict.fromkeys(["div", "divide", "truediv", "true_divide"], _binary("div")),
    **dict.fromkeys(["neg", "negative"], lambda input: Op("mul", (input, -1))),
    **dict.fromkeys(["max", "maximum"], _extreme("max")),
    **dict.fromkeys(["min", "minimum"], _extreme("min")),
    **{name: _named_activation(name) for name in _PLAIN_NAMES},
    "gelu": lambda input, approximate="none": _activation(input, _GELUS[approximate]),
    "leaky_relu": lambda input, negative_slope=0.01, inplace=False: _activation(
        input, "leaky_relu", inplace, slope=negative_slope
    ),
    "hardtanh": lambda input, min_val=-1.0, max_val=1.0, inplace=False: _clamp(
        input, min_val, max_val, inplace
    ),
    **dict.fromkeys(["clamp", "clip", "clamp_min"], _clamp),
    "softplus": lambda input: Op("softplus", (input,)),
    **dict.fromkeys(["conv1d", "conv2d", "conv3d"], _conv),
    **dict.fromkeys(["cat", "concat", "concatenate"], _cat),
    "pad": lambda input, pad, mode="constant", value=None: (
        Op("zero_pad", (input,), {"pad": pad}) if mode == "constant" and not value else None
    ),
    "getitem": lambda input, index: Op("getitem", (input,), {"index": index}),
    "setitem": lambda input, index, value: Op("setitem", (input, value), {"index": index}, True),
}

# Each spelling's reader, and whether it is in place.
_FORMS = {"{}": False, "__{}__": False, "{}_": True, "__i{}__": True}
_METHODS = {form.format(name): (x, _FORMS[form]) for name, x in _READERS.items() for form in _FORMS}
_FUNCTIONS: dict[object, tuple[Reader, bool]] = {
    **{
        getattr(space, name): reading
        for space in (torch, F, operator)
        for name, reading in _METHODS.items()
        if hasattr(space, name) and name[0] != "_" and (space, name) != (operator, "concat")
    },
    F.batch_norm: (_batch_norm, False),
    F.normalize: (_normalize, False),
    shortcut: (lambda inputs: Op("shortcut", tuple(inputs)), False),  # from the idioms
}
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
# The package's own table is not used, since it grows.
_ACTIVATIONS = {nn.Identity, nn.ReLU, nn.ReLU6, nn.Tanh, nn.Sigmoid, nn.SiLU, nn.Mish}
_ACTIVATIONS |= {nn.Hardswish, nn.Hardsigmoid}


def _read_module(module: Any, input: Any) -> Op | None:
    """By exact type, since a subclass may compute anything."""
    kind, in_place = type(module), getattr(module, "inplace", False)
    if kind in _BATCH_NORMS:
        return _batch_norm(input, module.running_mean, module.running_var, eps=module.eps)
    if kind in _CONVOLUTIONS + _TRANSPOSED:
        return _conv(input, None if module.transposed else module.weight, module.bias)
    if kind is nn.Softplus and (module.beta, module.threshold) == (1, 20):
        return Op("softplus", (input,))
    if kind is nn.GELU:
        return _READERS["gelu"](input, module.approximate)
    if kind is nn.LeakyReLU:
        return _READERS["leaky_relu"](input, float(module.negative_slope), in_place)
    if kind is nn.Hardtanh:
        return _clamp(input, float(module.min_val), float(module.max_val), in_place)
    return _activation(input, kind.__name__.lower(), in_place) if kind in _ACTIVATIONS else None


def read(node: object, *kinds: str) -> Op | None:
    """The node's operation, if it is known and, where kinds are given, one of those."""
    if not isinstance(node, fx.Node) or node.meta.get("is_opaque"):
        return None
    op, in_place = None, False
    try:
        if node.op == "call_module":
            op = _read_module(node.meta["module"], *node.args, **node.kwargs)
        elif node.op in ("call_function", "call_method"):
            table: dict[Any, Any] = _FUNCTIONS if node.op == "call_function" else _METHODS
            reader, in_place = table.get(node.target, (None, False))
            op = reader and reader(*node.args, **node.kwargs)
    except TypeError:  # another overload, such as one with out=
        return None
    if op is None or (kinds and op.kind not in kinds):
        return None
    return replace(op, in_place=True) if in_place else op


def name_of(node: fx.Node) -> str:
    if node.op == "call_module":
        return type(node.meta["module"]).__name__
    return node.target if isinstance(node.target, str) else node.target.__name__
