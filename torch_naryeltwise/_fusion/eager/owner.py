"""How a method that a module holds as an attribute refers back to that module.

A plain reference would make a cycle, and the model's memory would wait for the garbage collector.
A weak one alone would fail `forward = fuse(model).forward`. So this keeps the module's attributes,
and makes a module of them again if a method outlives its own.
"""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn


class Owner:
    def __init__(self, module: nn.Module, let_go: Callable[[dict[str, Any]], None]) -> None:
        """When the module ends, `let_go` must clear its attributes of all that holds this."""
        attributes = vars(module)
        self._class, self._attributes = type(module), attributes
        self._reference = weakref.ref(module, lambda _: let_go(attributes))
        self._successor: nn.Module | None = None

    def get(self) -> nn.Module:
        module = self._reference()
        if module is not None:
            return module
        if self._successor is None:
            successor = object.__new__(self._class)
            object.__setattr__(successor, "__dict__", self._attributes)
            self._successor = successor
        return self._successor
