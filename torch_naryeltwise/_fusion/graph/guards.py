"""How a graph stops when a call turns out to differ from the one that was traced."""

import dis
from types import FrameType
from typing import Any

# PyTorch's ops and Python's own operations raise these.
_ORDINARY_ERRORS = (RuntimeError, ValueError, TypeError, LookupError, ArithmeticError)
_ORDINARY_ERRORS += (AttributeError, NameError, ImportError, StopIteration, Warning)  # type: ignore[assignment]


class UncoveredCallError(Exception):
    """It never reaches the user: another graph answers the call, or the model's own code."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise UncoveredCallError(otherwise)


def expect(found: object, expected: object) -> None:
    if found != expected:
        raise UncoveredCallError(f"it was traced where a size or test gave {expected}, not {found}")


def handles_a_signal(frame: FrameType) -> bool:
    """A signal's handler is given the frame that it interrupts."""
    groups = (x if type(x) is tuple else (x,) for x in frame.f_locals.values())
    return frame.f_back is not None and any(x is frame.f_back for group in groups for x in group)


def raise_if_interruption(error: BaseException) -> None:
    """An error from a signal's handler or from another thread, such as a timeout, is no fault of
    the call. The model's own code would not raise it again, so it must reach the caller now."""
    entries = [error.__traceback__]
    while entries[-1] and entries[-1].tb_next:
        entries.append(entries[-1].tb_next)
    last: Any = entries[-1]
    is_raised = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    is_sent = not (is_raised or isinstance(error, _ORDINARY_ERRORS))
    if is_sent or any(entry and handles_a_signal(entry.tb_frame) for entry in entries[1:]):
        raise error
