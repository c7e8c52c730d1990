"""A graph, ready to run on whatever values its weights have at that moment.

A call first derives what it needs from the weights, and keeps none of it. The same launch checks
the limits on which the rounding of some rewrites rests. If one is exceeded, the graph is rewritten
without that rewrite. The CPU knows before it goes on. A GPU is asked at once after a write that
PyTorch has counted, and otherwise reports as soon as it has got that far.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from .._extension import native
from .graph.analysis import Target
from .graph.codegen import Function
from .graph.nodes import recipe_of
from .passes import rewrite
from .report import Report

# Turns a rewritten graph into a function.
Finish = Callable[[fx.Graph, Report], Function]

# Asking waits for the GPU, which weights that change before every call must not make a habit.
_MOST_WAITS_IN_A_ROW = 4


class Version:
    """One rewriting of a program's graph."""

    def __init__(self, graph: fx.Graph, target: Target, finish: Finish, doubted: frozenset[str]):
        self.report, self.derivation, self.may_write_inputs = rewrite(graph, target, doubted)
        self.graph, self.function, self.doubted = graph, finish(graph, self.report), doubted

    def derive(self, inputs: Sequence[Any]) -> Any:
        """What `function` takes after the inputs. None if the CPU finds a limit exceeded."""
        derivation = self.derivation
        return derivation.kernel.run(*derivation.gather(*inputs)) if derivation else ()

    def run(self, *inputs: Any) -> Any:
        """For a GPU, whose check of the limits does not stop the call."""
        return self.function(*inputs, *self.derive(inputs))


class Program:
    def __init__(
        self, graph: fx.Graph, target: Target, finish: Finish, weights: tuple[Tensor, ...] = ()
    ) -> None:
        """Give the `weights` if every call has the same, which saves picking them out."""
        self._weights = weights
        original = recipe_of(graph)
        self._rewrite = lambda doubted: Version(original(), target, finish, doubted)
        self.version = Version(graph, target, finish, frozenset())
        self._weights_seen, self._waits = -1, 0

    def __call__(self, *inputs: Any) -> Any:
        version = self.current(inputs)
        while (derived := version.derive(inputs)) is None:
            version = self._review(inputs)
        return version.function(*inputs, *derived)

    def as_function(self) -> Function:
        """Without anything to derive, a call need not pass through here."""
        return self if self.version.derivation else self.version.function

    def current(self, inputs: Iterable[Any]) -> Version:
        """The version that suits the weights, as far as the GPU has told."""
        derivation = self.version.derivation
        if not derivation.reports_late:
            return self.version
        seen = native.sum_versions(self._weights or derivation.weights(*inputs))
        has_alarm = derivation.kernel.has_alarm()
        if seen == self._weights_seen and not has_alarm:
            self._waits = 0
        elif not torch.cuda.is_current_stream_capturing():
            self._weights_seen, self._waits = seen, self._waits + 1
            if has_alarm or self._waits <= _MOST_WAITS_IN_A_ROW:
                return self._review(tuple(inputs))
        return self.version

    def _review(self, inputs: Sequence[Any]) -> Version:
        version = self.version
        while version.derivation and (culprits := version.derivation.find_culprits(inputs)):
            assert not culprits <= version.doubted
            isolated = partial(self._rewrite, version.doubted | culprits)
            version = self.version = native.call_isolated(isolated)
        return version
