"""Reads a node as one of a few operations, whether it is a function or a method."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ... import _ops
from ..._activations import Activation
from ..runtime import layouts
from ..runtime.guards import expect


@dataclass(frozen=True)
class Op:
    """Each operand is a node or a number. In place, the first one is written."""

    kind: str
    operands: tuple[Any, ...]
    options: dict[str, Any] = field(default_factory=dict)
    in_place: bool = False
    updates: tuple[fx.Node, ...] = ()  # the running statistics that it writes


Reader = Callable[..., Op | None]

# The options of these kinds are the arguments of this package's norm, in its order.
CHANNEL_NORMS = ("batch_norm", "group_norm", "instance_norm")
ROW_NORMS = ("layer_norm", "rms_norm")


def is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def add_to_first_channels(wide: Tensor, narrow: Tensor, widths: tuple[int, int]) -> Tensor:
    """The one call that stands for each spelling of a partial-channel residual."""
    expect((wide.size(1), narrow.size(1)), widths)
    layouts.shortcut((wide.shape, wide.stride()), (narrow.shape, narrow.stride()))
    return _ops.shortcut([wide, narrow])


def add_stacked(left: Tensor, right: Tensor, is_contiguous: bool) -> Tensor:
    """One step of a sum over a stack, whose parts do not broadcast."""
    expect(left.shape, right.shape)
    return (left + right).contiguous() if is_contiguous else left + right


def _stacked(left: Any, right: Any, is_contiguous: bool) -> Op:
    rule = "contiguous_stack" if is_contiguous else "stack"
    return Op("add", (left, right), {"alpha": 1, "layout_rule": rule})


def _activation(input: Any, name: str, inplace: bool = False, **parameters: Any) -> Op | None:
    if not all(map(is_number, parameters.values())):
        return None
    return Op("activation", (input,), {"activation": Activation(name, **parameters)}, inplace)


def _clamp(input: Any, min: Any = None, max: Any = None, inplace: bool = False) -> Op | None:
    floor, ceiling = -math.inf if min is None else min, math.inf if max is None else max
    if not (is_number(floor) and is_number(ceiling) and floor <= ceiling):
        return None
    return _activation(input, "clipped_relu", inplace, floor=floor, ceiling=ceiling)


def _clamp_call(input: Any, min: Any = None, max: Any = None) -> Op | None:
    op = _clamp(input, min, max)
    return op and replace(op, options={**op.options, "passes_gradient_at_bounds": True})


def _add(input: Any, other: Any, *, alpha: Any = 1, sign: int = 1) -> Op | None:
    return Op("add", (input, other), {"alpha": sign * alpha}) if is_number(alpha) else None


def _batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Op | None:
    if not isinstance(training, bool):
        return None
    tensors = {"mean": running_mean, "variance": running_var, "weight": weight, "bias": bias}
    options = {**tensors, "training": training, "momentum": momentum, "eps": eps}
    updates = (running_mean, running_var) if training and running_mean is not None else ()
    return Op("batch_norm", (input,), options, updates=updates)


def _group_norm(
    input: Any, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Op:
    options = {"groups": num_groups, "weight": weight, "bias": bias, "eps": eps}
    return Op("group_norm", (input,), options)


def _instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: Any = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Op | None:
    if use_input_stats is not True or running_mean is not None or running_var is not None:
        return None
    return Op("instance_norm", (input,), {"weight": weight, "bias": bias, "eps": eps})


def _layer_norm(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Op:
    options = {"shape": normalized_shape, "weight": weight, "bias": bias, "eps": eps}
    return Op("layer_norm", (input,), options)


def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Op:
    return Op("rms_norm", (input,), {"shape": normalized_shape, "weight": weight, "eps": eps})


def _dropout(input: Any, p: Any = 0.5, training: Any = True, inplace: bool = False) -> Op | None:
    return Op("identity", (input,)) if training is False or (is_number(p) and p == 0) else None


def _pair(value: Any) -> tuple[int, int] | None:
    """A size along the height and the width, if it is fixed."""
    values = list(value) if isinstance(value, (tuple, list)) else [value]
    is_fixed = len(values) in (1, 2) and all(type(x) is int for x in values)
    return (values[0], values[-1]) if is_fixed else None


def _convolution(is_transposed: bool) -> Reader:
    options = {"is_transposed": is_transposed, "geometry": None}
    return lambda input, weight, bias=None, *rest, **more: Op(
        "conv", (input,), {"weight": weight, "bias": bias, **options}
    )


def _conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Op:
    pairs = [_pair(stride), _pair(padding), _pair(dilation)]
    geometry = (*pairs, groups) if all(pairs) and type(groups) is int else None
    options = {"weight": weight, "bias": bias, "is_transposed": False, "geometry": geometry}
    return Op("conv", (input,), options)


def _cat(tensors: Any, dim: Any = 0, *, axis: Any = None) -> Op | None:
    dim = dim if axis is None else axis
    is_known = isinstance(tensors, (list, tuple)) and isinstance(dim, int)
    return Op("cat", tuple(tensors), {"dim": dim}) if is_known else None


def _interpolate(
    input: Any, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **flags: Any
) -> Op | None:
    is_plain = mode == "nearest" and not any(flags.values())
    return Op("upsample", (input,), {"sizes": (size, scale_factor)}) if is_plain else None


def _window_pool(input: Any, size: Any, stride: Any, padding: Any, **flags: Any) -> Op | None:
    pairs = {"size": _pair(size), "stride": _pair(stride or size), "padding": _pair(padding)}
    is_fixed = all(pairs.values()) and all(type(flag) is bool for flag in flags.values())
    return Op("window_pool", (input,), pairs | flags) if is_fixed else None


def _max_pool(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: Any = False,
    return_indices: Any = False,
) -> Op | None:
    flags = {"is_max": True, "ceil_mode": ceil_mode, "counts_padding": False}
    is_plain = _pair(dilation) == (1, 1) and not return_indices
    return _window_pool(input, kernel_size, stride, padding, **flags) if is_plain else None


def _average_pool(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: Any = False,
    count_include_pad: Any = True,
    divisor_override: Any = None,
) -> Op | None:
    flags = {"is_max": False, "ceil_mode": ceil_mode, "counts_padding": count_include_pad}
    is_plain = divisor_override is None
    return _window_pool(input, kernel_size, stride, padding, **flags) if is_plain else None


def _adaptive_pool(input: Any, output_size: Any) -> Op | None:
    is_whole = _pair(output_size) == (1, 1)
    return Op("map_mean", (input,), {"spelling": "adaptive"}) if is_whole else None


def _mean(input: Any, dim: Any, keepdim: Any = False) -> Op | None:
    """It is that of whole maps only if the input has four dimensions."""
    dims = _pair(dim)
    if dims is None or {d % 4 for d in dims} != {2, 3} or type(keepdim) is not bool:
        return None
    return Op("map_mean", (input,), {"spelling": "keepdim" if keepdim else "flat"})


def _normalize(
    input: Any, p: Any = 2.0, dim: Any = 1, eps: Any = 1e-12, out: Any = None
) -> Op | None:
    return Op("normalize", (input,), {"p": p, "dim": dim, "eps": eps}) if out is None else None


def _binary(kind: str) -> Reader:
    return lambda input, other: Op(kind, (input, other))


def _extreme(kind: str) -> Reader:
    """With a number it is a reduction."""
    return lambda input, other: Op(kind, (input, other)) if isinstance(other, fx.Node) else None


def _named_activation(name: str) -> Reader:
    return lambda input, inplace=False: _activation(input, name, inplace)


# By the name in torch, torch.nn.functional, operator and Tensor, with the signature of the first.
_READERS: dict[str, Reader] = {
    "add": _add,
    **dict.fromkeys(["sub", "subtract"], lambda *args, **kwargs: _add(*args, **kwargs, sign=-1)),
    "rsub": lambda input, other: _add(other, input, sign=-1),
    **dict.fromkeys(["mul", "multiply"], _binary("mul")),
    **dict.fromkeys(["div", "divide", "truediv", "true_divide"], _binary("div")),
    **dict.fromkeys(["neg", "negative"], lambda input: Op("mul", (input, -1), {"is_unary": True})),
    **dict.fromkeys(["max", "maximum"], _extreme("max")),
    **dict.fromkeys(["min", "minimum"], _extreme("min")),
    **{
        name: _named_activation(name)
        for name in ("relu", "relu6", "tanh", "sigmoid", "silu", "mish", "hardswish", "hardsigmoid")
    },
    "gelu": lambda input, approximate="none": _activation(
        input, "gelu" if approximate == "none" else "gelu_tanh"
    ),
    "leaky_relu": lambda input, negative_slope=0.01, inplace=False: _activation(
        input, "leaky_relu", inplace, slope=negative_slope
    ),
    "hardtanh": lambda input, min_val=-1.0, max_val=1.0, inplace=False: _clamp(
        input, min_val, max_val, inplace
    ),
    **dict.fromkeys(["clamp", "clip", "clamp_min"], _clamp_call),
    "softplus": lambda input, beta=1, threshold=20: (
        Op("softplus", (input,)) if (beta, threshold) == (1, 20) else None
    ),
    **{f"conv{rank}d": _convolution(False) for rank in (1, 3)},
    "conv2d": _conv2d,
    **{f"conv_transpose{rank}d": _convolution(True) for rank in (1, 2, 3)},
    "linear": lambda input, weight, bias=None: Op(
        "linear", (input,), {"weight": weight, "bias": bias}
    ),
    "mean": _mean,
    "group_norm": _group_norm,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    **dict.fromkeys(["cat", "concat", "concatenate"], _cat),
    "pad": lambda input, pad, mode="constant", value=None: (
        Op("zero_pad", (input,), {"pad": pad}) if mode == "constant" and not value else None
    ),
    "getitem": lambda input, index: Op("getitem", (input,), {"index": index}),
    "setitem": lambda input, index, value: Op("setitem", (input, value), {"index": index}, True),
}

_METHODS: dict[str, tuple[Reader, bool]] = {
    spelling: (reader, in_place)
    for name, reader in _READERS.items()
    for spelling, in_place in (
        (name, False),
        (f"__{name}__", False),
        (f"{name}_", True),
        (f"__i{name}__", True),
        (f"i{name}", True),
    )
}
_FUNCTIONS: dict[object, tuple[Reader, bool]] = {
    **{
        getattr(space, spelling): reading
        for space in (torch, F, operator)
        for spelling, reading in _METHODS.items()
        if hasattr(space, spelling)
        and not spelling.startswith("__")
        and (space, spelling) != (operator, "concat")
    },
    F.batch_norm: (_batch_norm, False),
    F.instance_norm: (_instance_norm, False),
    F.dropout: (_dropout, False),
    F.normalize: (_normalize, False),
    F.interpolate: (_interpolate, False),
    F.max_pool2d: (_max_pool, False),
    F.avg_pool2d: (_average_pool, False),
    F.adaptive_avg_pool2d: (_adaptive_pool, False),
    add_stacked: (_stacked, False),
    add_to_first_channels: (lambda wide, narrow, widths: Op("shortcut", (wide, narrow)), False),
}


def read(node: object, *kinds: str) -> Op | None:
    """The node's operation, if it is known and, where kinds are given, one of those."""
    if not isinstance(node, fx.Node):
        return None
    # Each rule asks again. An edit gives a node new arguments, so those tell when to read anew.
    args, kwargs, op = node.meta.get("reading", (None, None, None))
    if args is not node.args or kwargs is not node.kwargs:
        op = _read(node)
        node.meta["reading"] = node.args, node.kwargs, op
    return None if op is None or (kinds and op.kind not in kinds) else op


def _read(node: fx.Node) -> Op | None:
    tables: dict[str, dict[Any, Any]] = {"call_function": _FUNCTIONS, "call_method": _METHODS}
    reader, in_place = tables.get(node.op, {}).get(node.target, (None, False))
    try:
        op: Op | None = reader and reader(*node.args, **node.kwargs)
    except TypeError:  # another overload, such as one with out=
        return None
    return replace(op, in_place=True) if op and in_place else op


def name_of(node: fx.Node) -> str:
    if node.target is getattr:
        return str(node.args[1])
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return name[2:-2] if name.startswith("__") else name.partition(".")[0]
