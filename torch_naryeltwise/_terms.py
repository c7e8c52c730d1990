"""`Term`, and the flat lists in which the schemas take terms and numbers."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from . import _arguments
from ._activations import ActivationLike, encode_activation

_TENSOR_OR_NUMBER = "a tensor or a number"


@dataclass(slots=True, eq=False)
class Term:
    """`coeff * activation(x * scale + bias)`, as an input of `fused_sum` or `shortcut`.

    A 1-D `scale` or `bias` lies along the call's `dim`; any other tensor broadcasts as usual.
    """

    x: Tensor
    scale: Tensor | float | None = None
    bias: Tensor | float | None = None
    activation: ActivationLike = None
    coeff: float = 1.0


def flatten_terms(op: str, inputs: object) -> tuple[list[Tensor], dict[str, Any]]:
    """The schemas' `inputs` and keyword arguments; csrc/expression/terms.h describes them."""
    tensors, roles, numbers, names, parameters = [], "", [], [], []
    for i, item in enumerate(_arguments.sequence(op, "inputs", inputs)):
        if not isinstance(item, Term) and not _arguments.is_tensor(item):
            raise _arguments.wrong_type(op, f"inputs[{i}]", "a tensor or a Term", item)
        term = item if isinstance(item, Term) else Term(item)
        tensors.append(_arguments.tensor(op, f"the x of inputs[{i}]", term.x))
        roles += "x"
        for part, value, neutral in (("scale", term.scale, 1.0), ("bias", term.bias, 0.0)):
            if _arguments.is_tensor(value):
                tensors.append(value)
                roles += part[0]
            elif value is not None:
                neutral = _arguments.number(
                    op, f"the {part} of inputs[{i}]", value, _TENSOR_OR_NUMBER
                )
            numbers.append(neutral)
        numbers.append(_arguments.number(op, f"the coeff of inputs[{i}]", term.coeff))
        name, values = encode_activation(op, term.activation)
        names.append(name)
        parameters += values
    return tensors, {
        "roles": roles,
        "term_numbers": numbers,
        "term_activations": ",".join(names),
        "term_parameters": parameters,
    }


def flatten_numbers(inputs: object, op: str) -> tuple[list[Tensor], dict[str, Any]]:
    """The `inputs` and keyword arguments of eltwise's schema."""
    tensors, numbers, positions = [], [], []
    for i, item in enumerate(_arguments.sequence("eltwise", "inputs", inputs)):
        if _arguments.is_tensor(item):
            tensors.append(item)
        else:
            numbers.append(_arguments.scalar("eltwise", f"inputs[{i}]", item, _TENSOR_OR_NUMBER))
            positions.append(i)
    # An exported program holds only lists of one type. Promotion sees just the highest one anyway.
    # A condition must stay a bool.
    has_condition = op.lower() == "where" and 0 in positions
    if len({type(number) for number in numbers}) > 1 and not has_condition:
        highest = float if any(isinstance(number, float) for number in numbers) else int
        numbers = [highest(number) for number in numbers]
    return tensors, {"numbers": numbers, "number_positions": positions} if numbers else {}
