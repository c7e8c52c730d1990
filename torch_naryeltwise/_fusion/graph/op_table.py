"""Reads a node as one of a few operations, whether it is a function, a method or ATen's op."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from ..._activations import Activation
from . import spelled_calls
from .notes import floats, notes, shape_of


@dataclass(frozen=True)
class Op:
    """Each operand is a node or a number. In place, the first one is written."""

    kind: str
    operands: tuple[Any, ...]
    options: dict[str, Any] = field(default_factory=dict)
    in_place: bool = False
    updates: tuple[fx.Node, ...] = ()  # the running statistics that it writes
    layout_rule: str = ""  # in layouts.py, if the kind does not name it


# Takes the call's arguments. A TypeError means another overload, such as one with `out=`.
Reader = Callable[..., Op | None]

# The options of these kinds are the arguments of this package's norm, in its order.
CHANNEL_NORMS = ("batch_norm", "group_norm", "instance_norm")
ROW_NORMS = ("layer_norm", "rms_norm", "rms_norm_of_rows")
CONVERSIONS = {"to", "type", "type_as", "float", "half", "bfloat16", "double"}
# One CUDA launch takes this many, and each keeps its memory until the site has run.
MOST_OPERANDS = 32


def is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def pair(value: Any) -> tuple[int, int] | None:
    """A size along the height and the width, if it is fixed."""
    values = list(value) if isinstance(value, (tuple, list)) else [value]
    is_fixed = len(values) in (1, 2) and all(type(x) is int for x in values)
    return (values[0], values[-1]) if is_fixed else None


def _with_options(kind: str, only: dict[str, Any] | None = None, /, **defaults: Any) -> Reader:
    """For a call of one tensor, whose further parameters are these. Those in `only` must have one
    of the values there, or any for `...`, and are no options."""

    def reader(input: Any, *args: Any, **kwargs: Any) -> Op | None:
        options = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        is_known = len(options) == len(defaults) >= len(args)
        checks = [(options.pop(name), values) for name, values in (only or {}).items()]
        is_plain = is_known and all(values is ... or x in values for x, values in checks)
        return Op(kind, (input,), options) if is_plain else None

    return reader


_AFFINE: dict[str, Any] = {"weight": None, "bias": None}
_STATISTICS: dict[str, Any] = {"running_mean": None, "running_var": None}
_WINDOW: dict[str, Any] = {"kernel_size": None, "stride": None, "padding": 0}
_GEOMETRY: dict[str, Any] = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_UNSET = (None, False)


def _batch_norm(*args: Any, **kwargs: Any) -> Op | None:
    mode = {"training": False, "momentum": 0.1, "eps": 1e-5}
    op = _with_options("batch_norm", **_STATISTICS, **_AFFINE, **mode)(*args, **kwargs)
    if op is None or not isinstance(op.options["training"], bool):
        return None
    statistics = (op.options[name] for name in _STATISTICS if op.options["training"])
    return replace(op, updates=tuple(filter(None, statistics)))


def _activation(name: str, input: Any, inplace: bool = False, **parameters: Any) -> Op | None:
    if not all(map(is_number, parameters.values())):
        return None
    return Op("activation", (input,), {"activation": Activation(name, **parameters)}, inplace)


def _clamp(input: Any, min: Any = None, max: Any = None, inplace: bool = False) -> Op | None:
    floor, ceiling = -math.inf if min is None else min, math.inf if max is None else max
    if not (is_number(floor) and is_number(ceiling) and floor <= ceiling):
        return None
    return _activation("clipped_relu", input, inplace, floor=floor, ceiling=ceiling)


def _clamp_call(input: Any, min: Any = None, max: Any = None) -> Op | None:
    op = _clamp(input, min, max)
    return op and replace(op, options={**op.options, "passes_gradient_at_bounds": True})


def _add(input: Any, other: Any, *, alpha: Any = 1, sign: int = 1) -> Op | None:
    return Op("add", (input, other), {"alpha": sign * alpha}) if is_number(alpha) else None


def _binary(kind: str, input: Any, other: Any) -> Op | None:
    """With a number, max and min are reductions."""
    return None if kind in ("max", "min") and is_number(other) else Op(kind, (input, other))


def _join(kind: str, tensors: Any, dim: Any = 0, *, axis: Any = None) -> Op | None:
    dim = dim if axis is None else axis
    is_known = isinstance(tensors, (list, tuple)) and isinstance(dim, int)
    return Op(kind, tuple(tensors), {"dim": dim}) if is_known else None


def _reduce(kind: str, input: Any, dim: Any, keepdim: Any = False) -> Op | None:
    dims = tuple(dim) if isinstance(dim, (tuple, list)) else (dim,)
    is_fixed = dims and all(type(x) is int for x in dims) and type(keepdim) is bool
    return Op(kind, (input,), {"dims": dims, "keepdim": keepdim}) if is_fixed else None


def _dropout(input: Any, p: Any = 0.5, training: Any = True, inplace: bool = False) -> Op | None:
    return Op("identity", (input,)) if training is False or (is_number(p) and p == 0) else None


def _constant_pad(input: Any, pad: Any, mode: Any = "constant", value: Any = None) -> Op | None:
    if mode != "constant":
        return None
    is_zero = value in _UNSET
    return Op(
        "zero_pad" if is_zero else "pad",
        (input,),
        {"pad": pad} | ({} if is_zero else {"value": value}),
    )


def _transposed_convolution(input: Any, weight: Any, bias: Any = None, *_: Any, **__: Any) -> Op:
    return Op("conv", (input,), {"weight": weight, "bias": bias})


# By the name in torch, torch.nn.functional, operator and Tensor, with the signature of the first.
# fmt: off
_READERS: dict[str, Reader] = {
    "add": _add,
    **dict.fromkeys(["sub", "subtract"], partial(_add, sign=-1)),
    "rsub": lambda input, other: _add(other, input, sign=-1),
    **dict.fromkeys(["mul", "multiply"], partial(_binary, "mul")),
    **dict.fromkeys(["div", "divide", "truediv", "true_divide"], partial(_binary, "div")),
    **dict.fromkeys(["neg", "negative"], lambda input: Op("mul", (input, -1), {"is_unary": True})),
    **dict.fromkeys(["max", "maximum"], partial(_binary, "max")),
    **dict.fromkeys(["min", "minimum"], partial(_binary, "min")),
    "pow": lambda input, exponent: Op("pow", (input, exponent)),
    "square": lambda input: Op("pow", (input, 2)),
    **{name: _with_options(name) for name in ("abs", "sqrt", "rsqrt", "erf")},
    **{name: partial(_activation, name) for name in ("relu", "relu6", "tanh", "sigmoid", "silu")},
    **{name: partial(_activation, name) for name in ("mish", "hardswish", "hardsigmoid")},
    "gelu": lambda input, approximate="none":
        _activation("gelu" if approximate == "none" else "gelu_tanh", input),
    "leaky_relu": lambda input, negative_slope=0.01, inplace=False:
        _activation("leaky_relu", input, inplace, slope=negative_slope),
    "hardtanh": lambda input, min_val=-1.0, max_val=1.0, inplace=False:
        _clamp(input, min_val, max_val, inplace),
    **dict.fromkeys(["clamp", "clip", "clamp_min"], _clamp_call),
    "elu": lambda input, alpha=1.0, inplace=False:  # ATen's has a scale in the third place.
        _activation("elu", input, inplace, alpha=alpha) if type(inplace) is bool else None,
    "softplus": lambda input, beta=1.0, threshold=20.0:
        _activation("softplus", input, beta=beta, threshold=threshold),
    **{f"conv{rank}d": _with_options("conv", **_AFFINE, **_GEOMETRY) for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": _transposed_convolution for rank in (1, 2, 3)},
    "linear": _with_options("linear", **_AFFINE),
    "group_norm": _with_options(
        "group_norm", {"cudnn": ...}, num_groups=None, **_AFFINE, eps=1e-5, cudnn=True),
    "layer_norm": _with_options(
        "layer_norm", {"cudnn": ...}, normalized_shape=None, **_AFFINE, eps=1e-5, cudnn=True),
    "rms_norm": _with_options("rms_norm", normalized_shape=None, weight=None, eps=None),
    "max_pool2d": _with_options(
        "max_pool", {"dilation": (1, (1, 1), [1, 1]), "return_indices": _UNSET},
        **_WINDOW, dilation=1, ceil_mode=False, return_indices=False),
    "avg_pool2d": _with_options(
        "average_pool", {"divisor_override": [None]},
        **_WINDOW, ceil_mode=False, count_include_pad=True, divisor_override=None),
    **{f"adaptive_avg_pool{rank}d": _with_options("adaptive_pool", output_size=None)
       for rank in (1, 2, 3)},
    **{name: partial(_reduce, name) for name in ("mean", "sum")},
    "norm": lambda input, p="fro", dim=None, keepdim=False, **others:
        _reduce("length", input, dim, keepdim)
        if p in (2, "fro") and all(x is None for x in others.values()) else None,
    **dict.fromkeys(["cat", "concat", "concatenate"], partial(_join, "cat")),
    "stack": partial(_join, "stack"),
    "pad": _constant_pad,
    "prelu": _with_options("prelu", weight=None),
    "getitem": _with_options("getitem", index=None),
    "setitem": lambda input, index, value: Op("setitem", (input, value), {"index": index}, True),
}
# ATen and torch have other signatures for these.
_FUNCTIONAL: dict[object, Reader] = {
    F.batch_norm: _batch_norm,
    F.instance_norm: _with_options(
        "instance_norm",
        {**dict.fromkeys(_STATISTICS, (None,)), "use_input_stats": [True], "momentum": ...},
        **_STATISTICS, **_AFFINE, use_input_stats=True, momentum=0.1, eps=1e-5),
    F.dropout: _dropout,
    torch.Tensor.norm: _READERS["norm"],
    torch.Tensor.__pow__: _READERS["pow"],
    F.normalize: _with_options("normalize", {"out": [None]}, p=2.0, dim=1, eps=1e-12, out=None),
    F.interpolate: lambda input, size=None, scale_factor=None, mode="nearest", **flags:
        Op("upsample", (input,), {"sizes": (size, scale_factor)})
        if mode == "nearest" and not any(flags.values()) else None,
    torch.ops.aten.batch_norm.default: lambda x, weight, bias, mean, variance, *mode:
        _batch_norm(x, mean, variance, weight, bias, *mode[:3]) if len(mode) == 4 else None,
    spelled_calls.add_stacked: lambda left, right, is_contiguous:
        Op("add", (left, right), {"alpha": 1}, layout_rule="contiguous_" * is_contiguous + "stack"),
    spelled_calls.add_to_first_channels: lambda wide, narrow, _: Op("shortcut", (wide, narrow)),
    spelled_calls.linear_to_channels: lambda x, weight, bias:
        Op("linear", (x,), {"weight": weight, "bias": bias}, layout_rule="linear_to_channels"),
    spelled_calls.frozen_batch_norm: lambda x, vectors, eps, _:
        replace(_batch_norm(x, *vectors, eps=eps), layout_rule="elementwise"),  # type: ignore[type-var]
    spelled_calls.layer_norm_along: lambda x, dim, weight, bias, eps, _:
        Op("layer_norm_along", (x,), {"dim": dim, "weight": weight, "bias": bias, "eps": eps}),
    spelled_calls.scaled_to_unit_length: lambda x, weight, dim, eps, eps_form, _:
        Op("unit_length", (x,), {"weight": weight, "dim": dim, "eps": eps, "eps_form": eps_form}),
    spelled_calls.rms_norm_of_rows: lambda x, weight, eps, _:
        Op("rms_norm_of_rows", (x,), {"weight": weight, "eps": eps}),
}
# fmt: on

# Each with whether it works in place.
_METHODS: dict[str, tuple[Reader, bool]] = {
    spelling.format(name): (reader, spelling not in ("{}", "__{}__"))
    for name, reader in _READERS.items()
    for spelling in ("{}", "__{}__", "{}_", "__i{}__", "i{}")
}
_FUNCTIONS: dict[object, tuple[Reader, bool]] = {
    getattr(space, name): reading
    for space in (torch, F, operator)
    for name, reading in _METHODS.items()
    if hasattr(space, name) and name[0] != "_" and (space, name) != (operator, "concat")
} | {function: (reader, False) for function, reader in _FUNCTIONAL.items()}


def read(node: object, *kinds: str) -> Op | None:
    """The node's operation, if it is known and, where kinds are given, one of those."""
    if not isinstance(node, fx.Node) or node.op == "placeholder":
        return None
    # Each rule asks again. An edit gives a node new arguments, so those tell when to read anew.
    args, kwargs, op = notes(node).reading
    if args is not node.args or kwargs is not node.kwargs:
        op = _read(node)
        notes(node).reading = node.args, node.kwargs, op
    return None if op is None or (kinds and op.kind not in kinds) else op


def op_of(node: Any) -> Op:
    """For a node whose operation is sure to be known."""
    op = read(node)
    assert op is not None
    return op


def averages_whole_maps(node: fx.Node) -> bool:
    """Whether it is a mean over all dimensions but the first two, or a pooling to one pixel."""
    op = read(node, "mean", "adaptive_pool")
    rank = len(shape_of(op.operands[0])) if op and floats(op.operands[0]) else 0
    if op is None or rank < 3:
        return False
    if op.kind == "mean":
        return sorted(dim % rank for dim in op.options["dims"]) == list(range(2, rank))
    sizes, ones = op.options["output_size"], [1] * (rank - 2)
    return name_of(node).endswith(f"{rank - 2}d") and sizes in (1, ones, tuple(ones))


def _read(node: fx.Node) -> Op | None:
    is_aten = isinstance(node.target, torch._ops.OpOverload) and node.target.namespace == "aten"
    reading = _FUNCTIONS.get(node.target) if node.op == "call_function" else None
    if reading is None and (is_aten or node.op == "call_method"):
        reading = _METHODS.get(name_of(node) if is_aten else str(node.target))
    try:
        op = reading[0](*node.args, **node.kwargs) if reading else None
    except TypeError:
        return None
    return replace(op, in_place=True) if op and reading and reading[1] else op


def name_of(node: fx.Node) -> str:
    if node.target is getattr:
        return str(node.args[1])
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return name[2:-2] if name.startswith("__") else name.partition(".")[0]
