"""A copy of a model that is independent of it, where `copy.deepcopy` alone is not or fails."""

import copy
from functools import update_wrapper
from types import CellType, FunctionType
from typing import Any

from torch import Tensor, nn

from .state import holdings


def copy_of(model: nn.Module) -> nn.Module:
    # deepcopy refuses a tensor with a history, such as the weight under weight_norm.
    computed = (x for x in holdings(model) if isinstance(x, Tensor) and not x.is_leaf)
    copies: dict[int, Any] = {id(value): value.detach().clone() for value in computed}
    result = copy.deepcopy(model, copies)
    for parameter in result.parameters():
        parameter.detach_()
    hooks = [x for m in result.modules() for x in (m._forward_hooks, m._forward_pre_hooks)]
    for places in (*hooks, *(x for x in holdings(result) if isinstance(x, (dict, list)))):
        for key, value in list(places.items() if isinstance(places, dict) else enumerate(places)):
            if isinstance(value, FunctionType):
                places[key] = _rebound(value, copies)
    return result


def _rebound(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    """deepcopy leaves a hook or a lambda closed over the parts of the original."""
    cells, defaults = function.__closure__ or (), function.__defaults__ or ()
    new_cells = tuple(_rebound_cell(cell, copies) for cell in cells)
    new_defaults = tuple(copies.get(id(value), value) for value in defaults)
    if [*map(id, cells + defaults)] == [*map(id, new_cells + new_defaults)]:
        return function
    result = FunctionType(function.__code__, function.__globals__, None, new_defaults, new_cells)
    result.__kwdefaults__ = function.__kwdefaults__
    update_wrapper(result, function)
    return result


def _rebound_cell(cell: CellType, copies: dict[int, Any]) -> CellType:
    is_copied = cell != CellType() and id(cell.cell_contents) in copies
    return CellType(copies[id(cell.cell_contents)]) if is_copied else cell
