"""A copy of a model that is independent of it, where `copy.deepcopy` alone is not or fails."""

import copy
from functools import update_wrapper
from types import CellType, FunctionType
from typing import Any

from torch import Tensor, nn

from .state import holdings


def copy_of(model: nn.Module) -> nn.Module:
    # deepcopy refuses a tensor with a history, such as the weight under weight_norm.
    held = (value for module in model.modules() for _, value in holdings(module))
    computed = (value for value in held if isinstance(value, Tensor) and not value.is_leaf)
    copies: dict[int, Any] = {id(value): value.detach().clone() for value in computed}
    result = copy.deepcopy(model, copies)
    for parameter in result.parameters():
        parameter.detach_()
    for module in result.modules():
        containers = (value for _, value in holdings(module) if isinstance(value, (dict, list)))
        places: Any
        for places in (vars(module), module._forward_hooks, module._forward_pre_hooks, *containers):
            for key, value in list(
                places.items() if isinstance(places, dict) else enumerate(places)
            ):
                if isinstance(value, FunctionType):
                    places[key] = _rebound(value, copies)
    return result


def _rebound(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    """deepcopy leaves a hook or a lambda closed over the parts of the original."""
    cells, defaults = function.__closure__ or (), function.__defaults__ or ()
    copied_cells = tuple(_rebound_cell(cell, copies) for cell in cells)
    copied_defaults = tuple(copies.get(id(value), value) for value in defaults)
    if [*map(id, cells + defaults)] == [*map(id, copied_cells + copied_defaults)]:
        return function
    result = FunctionType(
        function.__code__, function.__globals__, None, copied_defaults, copied_cells
    )
    result.__kwdefaults__ = function.__kwdefaults__
    update_wrapper(result, function)
    return result


def _rebound_cell(cell: CellType, copies: dict[int, Any]) -> CellType:
    is_copied = cell != CellType() and id(cell.cell_contents) in copies
    return CellType(copies[id(cell.cell_contents)]) if is_copied else cell
