"""Estimates whether a replay would be faster than launching a graph's kernels one by one.

It rests on sizes and not on a clock, so that the choice is the same in every process.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, fx

from ..graph.aliasing import launches
from ..graph.notes import dtype_of, floats, notes, shape_of

# These are microseconds, on an H100 and its host.
_LAUNCH, _REPLAY, _GAP_BETWEEN_KERNELS = 12, 40, 2
_TO_WRITE_A_BYTE, _TO_COPY_A_BYTE = 1.5e-6, 1e-6  # Writing includes the work that leads to it.
_LEAST_GAIN = 1.01


class Workload:
    """The sizes are the example's, and are taken to grow with the inputs."""

    def __init__(self, graph: fx.Graph) -> None:
        kernels = list(filter(launches, graph.nodes))
        inputs = [x for x in graph.find_nodes(op="placeholder") if not notes(x).is_weight]
        copied = [*inputs, *graph.output_node().all_input_nodes]
        self.launches, self._copies = len(kernels), len(copied)
        self._given, self._copied, self._written = map(_bytes_of, (inputs, copied, kernels))
        self._largest = max((_bytes_of([x]) for x in kernels), default=0)

    def saves_launches(self) -> bool:
        """A replay takes a launch itself, and a copy for each input and each result."""
        return self.launches > self._copies + 1

    def gains(self, leaves: Sequence[Any]) -> bool:
        growth = self._growth(leaves)
        work = growth * self._written * _TO_WRITE_A_BYTE
        singly = max(self.launches * _LAUNCH, work + self.launches * _GAP_BETWEEN_KERNELS)
        return singly > _LEAST_GAIN * max(_REPLAY, work + growth * self._copied * _TO_COPY_A_BYTE)

    def least_memory(self, leaves: Sequence[Any]) -> float:
        return self._growth(leaves) * (self._given + self._largest)

    def _growth(self, leaves: Sequence[Any]) -> float:
        given = sum(x.nbytes for x in leaves if isinstance(x, Tensor) and x.is_floating_point())
        return given / self._given if self._given else 1


def _bytes_of(nodes: Iterable[fx.Node]) -> int:
    return sum(shape_of(x).numel() * dtype_of(x).itemsize for x in nodes if floats(x))
