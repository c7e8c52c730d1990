"""The ways in which a trace ends without a graph."""

from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

_NOT_THE_MODELS = tuple(f"{Path(x).parent}/" for x in (torch.__file__, Path(__file__).parents[2]))


class Untraceable(BaseException):
    """The call does something that a graph would lose. The message says what.

    It is raised through the model's own code, which must not take it for an error of its own.
    """

    # The module that was running, and the submodule of the traced one that holds it.
    culprit: nn.Module | None = None
    child: nn.Module | None = None
    where = ""
    place = ""  # from `describe_place`
    is_about_code = False

    def __init__(self, reason: str, assigned: tuple[nn.Module | None, str] = (None, "")) -> None:
        """If the attribute that the call assigns is a cache, later calls will leave it alone."""
        super().__init__(reason)
        self.assigned = assigned


class Unreadable(Untraceable):
    """The tracer cannot be sure of some Python code or object, but Dynamo may be."""

    is_about_code = True


class Patched(Untraceable):
    """It uses a function of PyTorch that has been replaced, perhaps only for a while."""

    def __init__(self, reason: str, names: set[Hashable]) -> None:
        super().__init__(reason)
        self.names = names


class Failed(Untraceable):
    """The call raised an error, or another thread got in its way. The next call may go better."""


def describe_place(frames: Iterable[tuple[str, Any]]) -> str:
    """The file and the line of the innermost frame that is the model's own."""
    own = [(file, line) for file, line in frames if not file.startswith(_NOT_THE_MODELS)]
    return f" ({'/'.join(Path(own[-1][0]).parts[-2:])}:{own[-1][1]})" if own else ""
