"""The wrappers' way through `torch.ops`, for tracing, tensor subclasses and unusual arguments."""

from typing import Any

from torch import Tensor

from . import _arguments, _routing
from ._activations import encode_activation
from ._terms import flatten_numbers, flatten_terms


def _call(name: str, out: Any, *arguments: Any, **keywords: Any) -> Tensor:
    if out is None:
        result: Tensor = _routing.call(name, "default", *arguments, **keywords)
    else:
        result = _arguments.tensor(name, "out", out)
        _routing.call(name, "out", *arguments, **keywords, out=out)
    return result


def eltwise(inputs: Any, op: Any, coeffs: Any, out: Any) -> Tensor:
    op = _arguments.text("eltwise", "op", op)
    tensors, numbers = flatten_numbers(inputs, op)
    return _call("eltwise", out, tensors, op, *_arguments.coeffs("eltwise", coeffs), **numbers)


def shortcut(
    inputs: Any, coeffs: Any, channels: Any, activation: Any, dim: Any, out: Any
) -> Tensor:
    op = "shortcut"
    tensors, terms = flatten_terms(op, inputs)
    return _call(
        op,
        out,
        tensors,
        *_arguments.coeffs(op, coeffs),
        _arguments.text(op, "channels", channels),
        *encode_activation(op, activation),
        _arguments.integer(op, "dim", dim),
        **terms,
    )


def fused_sum(inputs: Any, activation: Any, dim: Any, out: Any) -> Tensor:
    op = "fused_sum"
    tensors, terms = flatten_terms(op, inputs)
    dim = _arguments.integer(op, "dim", dim)
    return _call(op, out, tensors, *encode_activation(op, activation), dim, **terms)


def activation_sum(x: Any, residual: Any, activation: Any, out: Any) -> Tensor:
    op = "activation_sum"
    name, parameters = encode_activation(op, activation)
    x, residual = _arguments.tensor(op, "x", x), _arguments.tensor(op, "residual", residual)
    return _call(op, out, x, residual, name, parameters=parameters)


def activation_sum_(x: Tensor, residual: Any, activation: Any) -> Tensor:
    op = "activation_sum_"
    name, parameters = encode_activation(op, activation)
    _arguments.tensor(op, "x", x), _arguments.tensor(op, "residual", residual)
    _routing.call(op, "default", x, residual, name, parameters=parameters)
    return x


def normalize_bbox(
    x: Any, weight: Any, p: Any, eps: Any, start_dim: Any, end_dim: Any, out: Any
) -> Tensor:
    op = "normalize_bbox"
    number = 1.0
    if weight is not None and not _arguments.is_tensor(weight):
        weight, number = None, _arguments.number(op, "weight", weight, "a tensor or a number")
    return _call(
        op,
        out,
        _arguments.tensor(op, "x", x),
        weight,
        _arguments.number(op, "p", p),
        _arguments.number(op, "eps", eps),
        _arguments.integer(op, "start_dim", start_dim),
        None if end_dim is None else _arguments.integer(op, "end_dim", end_dim),
        weight_number=number,
    )


def _tensors(op: str, **named: Any) -> list[Any]:
    return [
        None if value is None else _arguments.tensor(op, name, value)
        for name, value in named.items()
    ]


def _channel_norm(
    op: str,
    x: Any,
    norm: list[Any],
    activation: Any,
    residual: Any,
    sum_activation: Any,
    dtype: Any,
) -> Tensor:
    inner, parameters = encode_activation(op, activation)
    outer, sum_parameters = encode_activation(op, sum_activation)
    arguments = _arguments.tensor(op, "x", x), *norm, inner, *_tensors(op, residual=residual), outer
    return _call(
        op,
        None,
        *arguments,
        parameters=parameters,
        sum_parameters=sum_parameters,
        out_dtype=_arguments.optional_dtype(op, "out_dtype", dtype),
    )


def batch_norm(
    x: Any,
    mean: Any,
    var: Any,
    weight: Any,
    bias: Any,
    training: Any,
    momentum: Any,
    eps: Any,
    *rest: Any,
) -> Tensor:
    op = "batch_norm"
    norm = _tensors(op, running_mean=mean, running_var=var, weight=weight, bias=bias)
    norm += [_arguments.flag(op, "training", training)]
    norm += [_arguments.number(op, "momentum", momentum), _arguments.number(op, "eps", eps)]
    return _channel_norm(op, x, norm, *rest)


def group_norm(x: Any, num_groups: Any, weight: Any, bias: Any, eps: Any, *rest: Any) -> Tensor:
    op = "group_norm"
    norm: list[Any] = [_arguments.integer(op, "num_groups", num_groups)]
    norm += [*_tensors(op, weight=weight, bias=bias), _arguments.number(op, "eps", eps)]
    return _channel_norm(op, x, norm, *rest)


def _row_norm(
    op: str, inputs: dict[str, Any], shape: Any, eps: Any, dtype: Any, **parameters: Any
) -> Any:
    return _routing.call(
        op,
        "default",
        *(_arguments.tensor(op, name, value) for name, value in inputs.items()),
        _arguments.shape(op, "normalized_shape", shape),
        *_tensors(op, **parameters),
        None if eps is None and "rms" in op else _arguments.number(op, "eps", eps),
        out_dtype=_arguments.optional_dtype(op, "out_dtype", dtype),
    )


def layer_norm(x: Any, shape: Any, weight: Any, bias: Any, eps: Any, dtype: Any) -> Tensor:
    result: Tensor = _row_norm("layer_norm", {"x": x}, shape, eps, dtype, weight=weight, bias=bias)
    return result


def rms_norm(x: Any, shape: Any, weight: Any, eps: Any, dtype: Any) -> Tensor:
    result: Tensor = _row_norm("rms_norm", {"x": x}, shape, eps, dtype, weight=weight)
    return result


def add_layer_norm(
    x: Any, residual: Any, shape: Any, weight: Any, bias: Any, eps: Any, dtype: Any
) -> tuple[Tensor, Tensor]:
    inputs = {"x": x, "residual": residual}
    results = _row_norm("add_layer_norm", inputs, shape, eps, dtype, weight=weight, bias=bias)
    return results[0], results[1]


def add_rms_norm(
    x: Any, residual: Any, shape: Any, weight: Any, eps: Any, dtype: Any
) -> tuple[Tensor, Tensor]:
    results = _row_norm(
        "add_rms_norm", {"x": x, "residual": residual}, shape, eps, dtype, weight=weight
    )
    return results[0], results[1]
