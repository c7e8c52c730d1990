"""How a graph stops when a call turns out to differ from the one that was traced."""


class UncoveredCallError(Exception):
    """It never reaches the user: another graph answers the call, or the model's own code."""


def expect(found: object, expected: object) -> None:
    if found != expected:
        raise UncoveredCallError(
            f"it was traced where a size or a test gave {expected}, not {found}"
        )
