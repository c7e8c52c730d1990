"""Finds norms that models spell out in arithmetic, and leaves one node for each."""

import math
from typing import Any

import torch
from torch import fx

from ..graph.aliasing import allocates
from ..graph.analysis import Analysis
from ..graph.layouts import broadcast, is_kept_by_arithmetic
from ..graph.nodes import condense
from ..graph.notes import dtype_of, floats, is_steady, layout_of, notes, records_gradients, shape_of
from ..graph.op_table import is_number, name_of, op_of
from ..graph.patterns import Pattern, call, either, named, through
from ..graph.spelled_calls import (
    frozen_batch_norm,
    layer_norm_along,
    rms_norm_of_rows,
    scaled_to_unit_length,
)

_CONVERSIONS = ("float", "to")
_VECTORS = ("mean", "variance", "weight", "bias")


def _reshaped(pattern: Pattern) -> Pattern:
    return through(("reshape", "view", "to"), pattern)


# x * scale + (bias - mean * scale), as detectors spell it. A vector may be reshaped at any step.
_ROOT = call("rsqrt", call("add", _reshaped("variance"), "eps"))
_SCALE = named("factor", _reshaped(named("scale", call("mul", _reshaped("weight"), _ROOT))))
_CENTRE = call("mul", _reshaped("mean"), "scale")
_SHIFT = named("shift", _reshaped(call("add", _reshaped("bias"), _CENTRE, alpha=-1)))
_FROZEN_NORM = call("add", call("mul", "x", _SCALE), _SHIFT)

# weight * (wide * (wide.pow(2).mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype), as transformers
# spell it, where wide is x.float(). The conversions and the weight are optional.
_WIDE = through(_CONVERSIONS, "x")
_MEAN_SQUARE = call("mean", call("pow", named("wide", _WIDE), 2), dims=(-1,), keepdim=True)
_SCALED = through(_CONVERSIONS, call("mul", _WIDE, call("rsqrt", call("add", _MEAN_SQUARE, "eps"))))
_RMS_NORM = either(call("mul", "weight", _SCALED), _SCALED)


def _square(pattern: Pattern) -> Pattern:
    return either(call("pow", pattern, 2), call("mul", pattern, pattern))


def _divided_by_root(value: Pattern, radicand: Pattern) -> Pattern:
    return either(
        call("div", value, call("sqrt", radicand)), call("mul", value, call("rsqrt", radicand))
    )


# weight * (x - mean) / sqrt((x - mean).pow(2).mean(dim) + eps) + bias, as in SAM and ConvNeXt.
_CENTRED = call("add", "x", named("mean", call("mean", "x", keepdim=True)), alpha=-1)
_VARIANCE = named("variance", call("mean", _square(_CENTRED), keepdim=True))
_STANDARD = _divided_by_root(_CENTRED, call("add", _VARIANCE, "eps"))
_LAYER_NORM = either(call("add", call("mul", "weight", _STANDARD), "bias"), _STANDARD)

# weight * x / (x.pow(2).sum(dim, keepdim=True).sqrt() + eps), as in SSD, in either grouping.
_SQUARES = named("sum", call("sum", _square("x"), keepdim=True))
_LENGTH = either(call("sqrt", _SQUARES), named("sum", call("length", "x", keepdim=True)))
_DIVISOR = through(
    ("expand_as",),
    either(call("add", _LENGTH, "outside"), call("sqrt", call("add", _SQUARES, "inside"))),
)
_WEIGHT = through(("expand_as",), "weight")
_UNIT = call("div", "x", _DIVISOR)
_UNIT_LENGTH = either(
    call("mul", _WEIGHT, _UNIT), call("div", call("mul", _WEIGHT, "x"), _DIVISOR), _UNIT
)


def find_norms(analysis: Analysis) -> None:
    for found, calls in analysis.spellings(_FROZEN_NORM, "add"):
        if _is_frozen_norm(found, last := calls[-1]):
            vectors = tuple(found[name] for name in _VECTORS)
            condense(calls, frozen_batch_norm, found["x"], vectors, found["eps"], dtype_of(last))
            notes(last).calls = ("frozen batch norm",)
    for found, calls in analysis.spellings(_RMS_NORM, "mul", *_CONVERSIONS):
        if _is_rms_norm(found, calls):
            arguments = found["x"], found.get("weight"), found["eps"], dtype_of(calls[-1])
            condense(calls, rms_norm_of_rows, *arguments)
            notes(calls[-1]).calls = ("spelled-out RMS norm",)
    _find_layer_norms(analysis)
    _find_l2_norms(analysis)


def _find_layer_norms(analysis: Analysis) -> None:
    for found, calls in analysis.spellings(_LAYER_NORM, "add", "mul", "div"):
        dim, vectors = (
            _dim_of(found["x"], found["mean"], found["variance"]),
            [found.get("weight"), found.get("bias")],
        )
        if dim and _is_eps(found["eps"]) and _lie_along(dim, found["x"], vectors):
            arguments = found["x"], dim, *vectors, found["eps"], dtype_of(calls[-1])
            condense(calls, layer_norm_along, *arguments)
            notes(calls[-1]).calls = ("spelled-out layer norm",)


def _find_l2_norms(analysis: Analysis) -> None:
    for found, calls in analysis.spellings(_UNIT_LENGTH, "mul", "div"):
        x, weight, form = (
            found["x"],
            found.get("weight"),
            "outside" if "outside" in found else "inside",
        )
        dim, expansions = _dim_of(x, found["sum"]), (y for y in calls if name_of(y) == "expand_as")
        is_plain = all(y.args[1] is x or y.args[1] in calls for y in expansions)
        if (
            dim
            and is_plain
            and is_number(found[form])
            and found[form] >= 0
            and _lie_along(dim, x, [weight])
        ):
            condense(
                calls, scaled_to_unit_length, x, weight, dim, found[form], form, dtype_of(calls[-1])
            )
            notes(calls[-1]).calls = ("spelled-out L2 norm",)


def _dim_of(x: Any, *reductions: fx.Node) -> int | None:
    """The one that they all reduce, counted from the end."""
    rank = len(shape_of(x)) if floats(x) else 0
    dims = {tuple(d % rank - rank for d in op_of(y).options["dims"]) for y in reductions if rank}
    return dims.pop()[0] if [*map(len, dims)] == [1] else None


def _lie_along(dim: int, x: fx.Node, vectors: list[Any]) -> bool:
    """Whether each that there is comes from a weight, and has a value for each index of `dim`."""

    def lies_along(vector: Any) -> bool:
        shape, source = tuple(shape_of(vector)) if floats(vector) else (), vector
        while floats(source) and source.op != "placeholder" and not allocates(source):
            source = next(iter(source.all_input_nodes), None)
        has_length = (
            -dim <= len(shape) <= len(shape_of(x))
            and math.prod(shape) == shape[dim] == shape_of(x)[dim]
        )
        return has_length and bool(floats(source)) and notes(source).is_weight

    is_kept = is_kept_by_arithmetic(broadcast(layout_of(x)))
    return is_kept and all(lies_along(vector) for vector in vectors if vector is not None)


def _is_eps(eps: Any) -> bool:
    is_node = isinstance(eps, fx.Node)
    return notes(eps).value is not None if is_node else is_number(eps) and eps >= 0


def _is_frozen_norm(found: dict[str, Any], last: fx.Node) -> bool:
    """Steady vectors are left to the sums. So is a norm of which only `x` needs a gradient, since
    a sum does not save `x` as a batch norm would."""
    x, vectors = found["x"], [found[name] for name in _VECTORS]
    if not (_is_eps(found["eps"]) and all(map(floats, (x, *vectors))) and len(shape_of(x)) > 1):
        return False
    along_channels = (1, shape_of(x)[1], *[1] * (len(shape_of(x)) - 2))
    factors = {shape_of(found[name]) for name in ("factor", "shift")}
    return (
        all(shape_of(vector) == along_channels[1:2] for vector in vectors)
        and factors <= {along_channels, along_channels[1:]}
        and not (is_steady(found["factor"]) or any(map(records_gradients, vectors[:2])))
        and (records_gradients(found["weight"]) or not records_gradients(last))
    )


def _is_rms_norm(found: dict[str, Any], calls: tuple[fx.Node, ...]) -> bool:
    x, weight = found["x"], found.get("weight")
    if not (_is_eps(found["eps"]) and floats(x) and shape_of(x)):
        return False
    conversions = (node for node in calls if name_of(node) in _CONVERSIONS)
    # An input of the model could have another length in another call, and then broadcast.
    is_weight = weight and floats(weight) and (notes(weight).is_weight or is_steady(weight))
    return (
        dtype_of(found["wide"]).itemsize >= 4
        and all(_only_converts(node, dtype_of(x)) for node in conversions)
        and (weight is None or bool(is_weight and shape_of(weight) == shape_of(x)[-1:]))
    )


def _only_converts(node: fx.Node, own_type: torch.dtype) -> bool:
    is_plain = not node.kwargs and node.args[1:] in ((), (dtype_of(node),))
    return is_plain and dtype_of(node) in (torch.float32, own_type)
