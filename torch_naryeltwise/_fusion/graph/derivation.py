"""Gathers all the vectors and folded weights that a graph needs, for one launch in each call.

The results become further inputs of the graph. csrc/python/derivation.cpp compiles the jobs.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from ..._extension import native
from .codegen import Function, compile_calls
from .layouts import dense
from .notes import Notes, TensorFacts, layout_of
from .vectors import Limit, Vector


class Fold(NamedTuple):
    """`weight * factor`, with a factor for each output channel."""

    weight: fx.Node
    factor: Vector
    faintest: Vector | None  # the least root mean square of a folded row, in float16
    is_turned: bool = False  # from NCHW into channels_last


class Derivation:
    gather: (
        Function  # Once it is finished, this makes the kernel's arguments of the graph's inputs.
    )

    def __init__(self, graph: fx.Graph, device: torch.device) -> None:
        self._graph, self.device = graph, device
        self._inputs: list[fx.Node] = graph.find_nodes(op="placeholder")
        self._last_input = self._inputs[-1] if self._inputs else None
        self._numbers = itertools.count()
        self._culprits: list[list[str]] = []  # of each job
        self.kernel = native.Derivation(device)
        self.reports_late = False  # It has limits, and runs on a GPU.

    def __bool__(self) -> bool:
        return bool(self._culprits)

    def add(
        self,
        vectors: Sequence[Vector],
        dtype: torch.dtype,
        limits: Sequence[Limit] = (),
        culprits: Iterable[fx.Node] = (),
        fold: Fold | None = None,
    ) -> list[fx.Node]:
        """One job. Gives the nodes of any folded weight and of the vectors, in the longest's shape.

        The culprits are the calls whose rewriting rests on the limits, or on the fold's precision.
        """
        shape = torch.Size(max(vectors, key=lambda x: x.length).shape if vectors else ())
        strides = tuple(shape[dim + 1 :].numel() for dim in range(len(shape)))
        layouts: list[Any] = [(shape, strides)] * len(vectors)
        folding = None
        if fold:
            sizes, own = layout_of(fold.weight)
            layouts.insert(0, dense(sizes, True) if fold.is_turned else (sizes, own))
            taps = math.prod(sizes[2:]) if fold.is_turned else 1
            folding = fold.weight, *(x and x.formula for x in (fold.factor, fold.faintest)), taps
        checks = [(vector.formula, bound) for vector, bound in limits]
        self.kernel.add_job(layouts, dtype, folding, [x.formula for x in vectors], checks)
        self._culprits.append([node.name for node in culprits])
        self.reports_late |= self.device.type != "cpu" and bool(limits or (fold and fold.faintest))
        return [
            self._add_input(TensorFacts(torch.Size(sizes), strides, dtype, self.device))
            for sizes, strides in layouts
        ]

    def _add_input(self, facts: TensorFacts) -> fx.Node:
        with self._graph.inserting_after(self._last_input):
            self._last_input = self._graph.placeholder(f"derived{next(self._numbers)}")
        self._last_input.meta["notes"] = Notes(facts, is_weight=True)
        return self._last_input

    def finish(self) -> None:
        """It must come before the model's own arithmetic on weights is dropped from the graph."""
        sources = tuple(self.kernel.sources)
        needed = set(sources)
        for node in reversed(self._graph.nodes):
            if node in needed:
                needed.update(node.all_input_nodes)
        calls = [x for x in self._graph.nodes if x in needed and x.op != "placeholder"]
        self.gather = compile_calls(self._inputs, calls, sources)

    def run(self, inputs: Sequence[Any]) -> Any:
        """Gives the graph's further inputs, or None if the CPU finds a limit exceeded."""
        return self.kernel.run(*self.gather(*inputs)) if self else ()

    def find_culprits(self, inputs: Sequence[Any]) -> set[str]:
        """The calls whose limits these weights exceed. It waits for the device."""
        if not self:
            return set()
        failures = torch.zeros(len(self._culprits), dtype=torch.bool, device=self.device)
        self.kernel.find_failures(failures, *self.gather(*inputs))
        pairs = zip(self._culprits, failures.tolist(), strict=True)
        return {name for names, has_failed in pairs if has_failed for name in names}


class Check:
    """Made right behind a derivation's launch on a GPU, so that the host can wait for that alone.
    As part of a CUDA graph, it stands for the latest replay."""

    def __init__(self, derivation: Derivation) -> None:
        self._kernel, self._event = derivation.kernel, native.record_event(derivation.device)

    def passes(self) -> bool:
        self._event.synchronize()
        return not self._kernel.has_alarm()


def confirmed(results: Any) -> Any:
    """Takes any `Check` off their end, and gives None if it fails."""
    if not (results and type(results[-1]) is Check):
        return results
    return results[:-1] if results[-1].passes() else None
