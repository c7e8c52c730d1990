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

    def __init__(self, reason: str, assigned: tuple[nn.Module | None, str] = (None, "")) -> None:
        """If the attribute that the call assigns is a cache, later calls will leave it alone."""
        super().__init__(reason)
        self.assigned = assigned


class Failed(Untraceable):
    """The call raised an error, or another thread got in its way. The next call may go better."""
