"""The memory pools of one device's CUDA graphs.

A graph owns none of its pool's memory. Inputs are copied in before a replay and results are copied
out after it, so a pool needs about as much as its largest graph. Between a forward and a backward
pass it holds the saved activations, and is lent to that one call.
"""

import weakref
from collections.abc import Callable
from typing import Any, Protocol

# Without being asked, graphs take at most this share of a device's memory.
DEFAULT_SHARE = 1 / 20


class Tenant(Protocol):
    def drop(self) -> None:
        """Lets go of its graphs."""


class Loan:
    """It ends when it says so, or when nothing refers to it any more."""

    has_ended = False


class Pool:
    def __init__(self) -> None:
        self.handle: Any = None  # PyTorch's name for it
        self.size = 0  # in bytes, at its last capture
        self.graphs: weakref.WeakSet[Any] = weakref.WeakSet()
        self.tenants: weakref.WeakSet[Tenant] = weakref.WeakSet()
        self.last_loan: Callable[[], Loan | None] = lambda: None

    def is_idle(self) -> bool:
        loan = self.last_loan()
        return loan is None or loan.has_ended

    def clear(self) -> bool:
        """Says if there was anything to drop."""
        tenants = list(self.tenants)
        self.tenants.clear()
        self.last_loan = lambda: None
        for tenant in tenants:
            tenant.drop()
        return bool(tenants)


class Pools:
    def __init__(self) -> None:
        self.bounded, self.requested = Pool(), Pool()  # for inference, by default and on request
        self.for_training: list[Pool] = []

    def all(self) -> list[Pool]:
        return [self.bounded, self.requested, *self.for_training]

    def lend(self, loan: Loan) -> Pool:
        """The first idle one. So the nth forward pass that waits for its backward pass always gets
        the same pool, and shares it with every other size or model that has stood in its place."""
        pool = next((x for x in self.for_training if x.is_idle()), None)
        if pool is None:
            self.for_training.append(pool := Pool())
        pool.last_loan = weakref.ref(loan)
        return pool
