"""A graph, ready to run on whatever values its weights have at that moment.

A call first derives what it needs from the weights, and keeps none of it. The same launch checks
the limits on which the rounding of some rewrites rests. If one is exceeded, the graph is rewritten
without that rewrite. The CPU knows before it goes on. A GPU is given the whole call first, so that
it does not stand idle while the host waits for the check, and a call that fails it is repeated.

Which kernel is the fastest for a layer depends on its size. So calls that are much larger or
smaller than the example get another rewriting too.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx

from .._extension import native
from .graph.analysis import Target
from .graph.codegen import Function
from .graph.derivation import Check, confirmed
from .graph.layers import has_layers
from .graph.nodes import recipe_of
from .graph.notes import floats, notes, shape_of
from .passes import rewrite
from .report import Report

# Turns a rewritten graph into a function.
Finish = Callable[[fx.Graph, Report], Function]

# One rewriting serves the calls from half of its size to twice that.
_SIZE_STEP = 4


class Version:
    """One rewriting of a program's graph."""

    def __init__(
        self,
        graph: fx.Graph,
        target: Target,
        finish: Finish,
        doubted: frozenset[str],
        can_repeat: bool,
    ) -> None:
        self.report, self.derivation, self.may_write_inputs = rewrite(graph, target, doubted)
        self.graph, self.function, self.doubted = graph, finish(graph, self.report), doubted
        can_repeat &= not self.may_write_inputs
        self._is_checked_afterwards = self.derivation.reports_late and can_repeat
        self._is_checked_first = self.derivation.reports_late and not can_repeat

    def is_unfit(self, inputs: Sequence[Any], later_inputs: Sequence[Any]) -> bool:
        """Whether a GPU has found a limit exceeded."""
        derivation = self.derivation
        if self._is_checked_first and not torch.cuda.is_current_stream_capturing():
            derivation.run((*inputs, *later_inputs))
            return not Check(derivation).passes()
        return derivation.kernel.has_alarm() and not torch.cuda.is_current_stream_capturing()

    def launch(self, *inputs: Any, adds_check: bool = True) -> Any:
        """The part of a call that a CUDA graph can hold. Its results may end with a `Check`. They
        are None if the CPU finds a limit exceeded."""
        if (derived := self.derivation.run(inputs)) is None:
            return None
        if not (adds_check and self._is_checked_afterwards):
            return self.function(*inputs, *derived)
        check = Check(self.derivation)
        return *self.function(*inputs, *derived), check

    def run(self, inputs: Sequence[Any]) -> Any:
        """None if a limit is exceeded."""
        # Nothing runs during the caller's own capture, so there is no check to wait for.
        if self._is_checked_afterwards and not torch.cuda.is_current_stream_capturing():
            return confirmed(self.launch(*inputs))
        return self.launch(*inputs, adds_check=False)


class Program:
    def __init__(self, graph: fx.Graph, target: Target, finish: Finish, can_repeat: bool) -> None:
        """Unless a call `can_repeat` without harm, it waits for the check before it starts."""
        self._measure, original = _largest_input(graph, target), recipe_of(graph)
        self._rewrite = lambda scale, doubted: Version(
            original(), replace(target, growth=_SIZE_STEP**scale), finish, doubted, can_repeat
        )
        self._versions = {0: Version(graph, target, finish, frozenset(), can_repeat)}
        self.revision = 0  # It grows whenever a version takes the place of another.

    @property
    def version(self) -> Version:
        """That for the example's size."""
        return self._versions[0]

    def __call__(self, *inputs: Any) -> Any:
        version = self.current(inputs)
        while (results := version.run(inputs)) is None:
            version = self._review(inputs)
        return results

    def as_function(self) -> Function:
        """Without anything to derive or to choose, a call need not pass through here."""
        return self if self.version.derivation or self._measure else self.version.function

    def current(self, inputs: Sequence[Any], later_inputs: Sequence[Any] = ()) -> Version:
        """The version that suits the sizes, and the weights as far as the GPU has told."""
        scale = self._scale_of(inputs)
        version = self._versions.get(scale) or self._add(scale, frozenset())
        is_unfit = version.is_unfit(inputs, later_inputs)
        return self._review((*inputs, *later_inputs)) if is_unfit else version

    def _scale_of(self, inputs: Sequence[Any]) -> int:
        if self._measure is None:
            return 0
        index, example = self._measure
        size = inputs[index].numel()
        return 0 if size in (example, 0) else round(math.log(size / example, _SIZE_STEP))

    def _add(self, scale: int, doubted: frozenset[str]) -> Version:
        version: Version = native.call_isolated(partial(self._rewrite, scale, doubted))
        self._versions[scale] = version
        return version

    def _review(self, inputs: Sequence[Any]) -> Version:
        scale = self._scale_of(inputs)
        version = self._versions[scale]
        while True:
            culprits = version.derivation.find_culprits(inputs)
            # An alarm stays raised, so its version goes even if other weights have raised it.
            if not (culprits or version.derivation.kernel.has_alarm()):
                return version
            assert not culprits or not culprits <= version.doubted
            version = self._add(scale, version.doubted | culprits)
            self.revision += 1


def _largest_input(graph: fx.Graph, target: Target) -> tuple[int, int] | None:
    """Its index and its size, if the rewriting depends on the size of a call."""
    inputs = enumerate(graph.find_nodes(op="placeholder"))
    sizes = [(i, shape_of(x).numel()) for i, x in inputs if floats(x) and not notes(x).is_weight]
    largest = max(sizes, key=lambda pair: pair[1], default=(0, 0))
    return largest if largest[1] and has_layers(graph, target) else None
