"""A graph, ready to run on whatever values its weights have at that moment.

A call first derives what it needs from the weights, and keeps none of it. The same launch checks
the limits on which the rounding of some rewrites rests. If one is exceeded, the graph is rewritten
without that rewrite. The CPU knows before it goes on. A GPU is asked at once about new weights and
after a write that PyTorch has counted, and otherwise reports as soon as it has got that far.

Which kernel is the fastest for a layer depends on its size. So calls that are much larger or
smaller than the example get another rewriting too.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from .._extension import native
from .graph.analysis import Target
from .graph.codegen import Function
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

    def __init__(self, graph: fx.Graph, target: Target, finish: Finish, doubted: frozenset[str]):
        self.report, self.derivation, self.may_write_inputs = rewrite(graph, target, doubted)
        self.graph, self.function, self.doubted = graph, finish(graph, self.report), doubted
        self.checked = native.CheckedWeights()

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
        self._weights, self._measure = weights, _largest_input(graph, target)
        original = recipe_of(graph)
        self._rewrite = lambda scale, doubted: Version(
            original(), replace(target, growth=_SIZE_STEP**scale), finish, doubted
        )
        self._versions = {0: Version(graph, target, finish, frozenset())}
        self.revision = 0  # It grows whenever a version takes the place of another.

    @property
    def version(self) -> Version:
        """That for the example's size."""
        return self._versions[0]

    def __call__(self, *inputs: Any) -> Any:
        version = self.current(inputs)
        while (derived := version.derive(inputs)) is None:
            version = self._review(inputs)
        return version.function(*inputs, *derived)

    def as_function(self) -> Function:
        """Without anything to derive or to choose, a call need not pass through here."""
        return self if self.version.derivation or self._measure else self.version.function

    def current(self, inputs: Sequence[Any], later_inputs: Sequence[Any] = ()) -> Version:
        """The version that suits the sizes, and the weights as far as the GPU has told."""
        scale = self._scale_of(inputs)
        version = self._versions.get(scale) or self._add(scale, frozenset())
        derivation = version.derivation
        if not derivation.reports_late:
            return version
        if derivation.kernel.has_alarm():
            version.checked.clear()  # Any of the models that share this graph may have raised it.
        weights = self._weights or derivation.weights(*inputs, *later_inputs)
        if weights not in version.checked and not torch.cuda.is_current_stream_capturing():
            version = self._review((*inputs, *later_inputs))
            version.checked.add(weights)
        return version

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
        while version.derivation and (culprits := version.derivation.find_culprits(inputs)):
            assert not culprits <= version.doubted
            version = self._add(scale, version.doubted | culprits)
            self.revision += 1
        return version


def _largest_input(graph: fx.Graph, target: Target) -> tuple[int, int] | None:
    """Its index and its size, if the rewriting depends on the size of a call."""
    inputs = enumerate(graph.find_nodes(op="placeholder"))
    sizes = [(i, shape_of(x).numel()) for i, x in inputs if floats(x) and not notes(x).is_weight]
    largest = max(sizes, key=lambda pair: pair[1], default=(0, 0))
    return largest if largest[1] and has_layers(graph, target) else None
