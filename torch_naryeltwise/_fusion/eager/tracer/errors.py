"""The ways in which a trace ends without a graph."""

from torch import nn


class Untraceable(BaseException):
    """The call does something that a graph would lose. The message says what.

    It is raised through the model's own code, which must not take it for an error of its own.
    """

    # The module that was running, and the submodule of the traced one that holds it.
    culprit: nn.Module | None = None
    child: nn.Module | None = None
    where = ""


class Failed(Untraceable):
    """The call raised an error, or another thread got in its way. The next call may go better."""


class Assignment(Untraceable):
    """The call sets an attribute of a module. If that fills a cache, later calls will not."""

    def __init__(self, module: nn.Module, name: str) -> None:
        super().__init__(f"it assigns {name}")
        self.module, self.name = module, name
