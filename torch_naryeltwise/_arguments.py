"""Type checks of the wrappers' arguments. The registered ops check the values and shapes."""

from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor


def is_tensor(value: object) -> bool:
    return isinstance(value, (Tensor, torch.fx.Proxy))


def wrong_type(op: str, argument: str, expected: str, value: object) -> TypeError:
    return TypeError(f"{op}: {argument} must be {expected}, but got {type(value).__name__}")


def tensor(op: str, argument: str, value: Any) -> Any:
    if not is_tensor(value):
        raise wrong_type(op, argument, "a tensor", value)
    return value


def refuse_nested(op: str, values: Iterable[object]) -> None:
    """A jagged tensor handles every op itself, so it never reaches the registered op's checks."""
    if any(isinstance(value, Tensor) and value.layout == torch.jagged for value in values):
        raise TypeError(f"{op}: the tensors must be dense, but one is nested and jagged")


def text(op: str, argument: str, value: object) -> str:
    if not isinstance(value, str):
        raise wrong_type(op, argument, "a string", value)
    return value


def integer(op: str, argument: str, value: object) -> int:
    if not isinstance(value, (int, Integral)):
        raise wrong_type(op, argument, "an integer", value)
    return _within_64_bits(op, argument, int(value))


def flag(op: str, argument: str, value: object) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise wrong_type(op, argument, "a bool", value)
    return bool(value)


def optional_dtype(op: str, argument: str, value: object) -> object:
    if not (value is None or isinstance(value, (torch.dtype, torch.fx.Proxy))):
        raise wrong_type(op, argument, "a torch.dtype", value)
    return value


def shape(op: str, argument: str, value: Any) -> Any:
    """A sequence of sizes, or one size. Under tracing, they may be symbolic."""
    if isinstance(value, torch.fx.Proxy):
        return value
    sizes = value if isinstance(value, (list, tuple)) else [value]
    symbolic = (torch.SymInt, torch.fx.Proxy, Tensor)
    return [size if isinstance(size, symbolic) else integer(op, argument, size) for size in sizes]


def _within_64_bits(op: str, argument: str, value: int) -> int:
    if not -(2**63) <= value < 2**64:
        raise OverflowError(f"{op}: {argument} is an integer too large for 64 bits")
    return value


def scalar(op: str, argument: str, value: Any, expected: str) -> Any:
    """A bool, int or float, which promote differently."""
    if isinstance(value, (bool, torch.SymInt)):
        return value
    if isinstance(value, np.bool_):
        return bool(value)
    if isinstance(value, int):
        return _within_64_bits(op, argument, value)
    if isinstance(value, Integral):
        return int(value)
    return number(op, argument, value, expected)


def number(op: str, argument: str, value: Any, expected: str = "a number") -> float:
    if not isinstance(value, (float, int, Real, torch.SymInt, torch.SymFloat)):
        raise wrong_type(op, argument, expected, value)
    if torch.compiler.is_dynamo_compiling():
        # Imported here because it brings sympy. Without the guard, a compiled op would keep an
        # earlier call's value.
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        return float(guard_scalar(value))  # type: ignore[arg-type]
    try:
        return float(value)
    except OverflowError:
        raise OverflowError(f"{op}: {argument} is too large for a float") from None


def sequence(op: str, argument: str, value: object) -> Sequence[Any]:
    if not isinstance(value, (list, tuple)):
        raise wrong_type(op, argument, "a list or tuple", value)
    return value


def coeffs(op: str, value: Any) -> tuple[list[float], Any]:
    """The schemas' `coeffs` and `coeff_tensor`."""
    if value is None or is_tensor(value):
        return [], value
    if not (isinstance(value, Sequence) or (isinstance(value, np.ndarray) and value.ndim)):
        raise wrong_type(op, "coeffs", "a tensor or a list of numbers", value)
    if len(value) == 0:
        raise ValueError(f"{op}: coeffs is empty, but needs one number for each input")
    return [number(op, f"coeffs[{i}]", coeff) for i, coeff in enumerate(value)], None
