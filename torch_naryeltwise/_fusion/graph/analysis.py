"""A graph with all that is known of it, as the idioms and the rules get it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from .aliasing import Aliasing, allocates, writes
from .nodes import is_sole_use
from .notes import device_of, floats, is_steady
from .op_table import read
from .patterns import Match, Pattern, matches
from .sensitivity import Sensitivity


@dataclass(frozen=True)
class Target:
    """Where and how a graph is going to run. It is all that differs between the front ends."""

    device: torch.device  # the graph's GPU, if it has one
    records_gradients: bool
    may_stop: bool  # Other code takes over a call that the graph does not cover.
    has_unseen_readers: bool  # The model goes on with the graph's results.
    growth: float = 1  # about how many times as large as the example the calls are

    @staticmethod
    def of(graph: fx.Graph, records_gradients: bool, **ending: bool) -> "Target":
        devices = (device_of(node) for node in graph.nodes if floats(node))
        device = next((x for x in devices if x.type == "cuda"), torch.device("cpu"))
        return Target(device, records_gradients, **ending)

    def is_on_gpu(self, node: fx.Node) -> bool:
        """PyTorch for ROCm calls its GPUs CUDA devices too, but this package has no kernels."""
        return device_of(node).type == "cuda" and not torch.version.hip


class Analysis:
    """It holds while nodes are only erased or condensed, and so knows of no node that is added."""

    def __init__(self, graph: fx.Graph, target: Target) -> None:
        self.graph, self.target = graph, target
        self.aliasing = Aliasing(graph)
        self.sensitivity = Sensitivity(graph, self.aliasing, target.has_unseen_readers)

    def in_order(self, nodes: Iterable[fx.Node]) -> tuple[fx.Node, ...]:
        return tuple(sorted(nodes, key=self.aliasing.place.__getitem__))

    def spellings(
        self, pattern: Pattern, *endings: str, may_write: bool = False
    ) -> Iterator[tuple[dict[str, Any], tuple[fx.Node, ...]]]:
        """The values and the calls of each match whose last call could replace all of them.

        That last call has one of the kinds or names given. Longer matches come first, and
        arithmetic on weights alone is left out. An in-place call fails where it would broadcast, so
        only an idiom that rules that out `may_write`.
        """
        for node in reversed(self.graph.nodes):
            op, arguments = read(node), node.args
            is_known = node in self.aliasing.place and not is_steady(node)
            if is_known and (op.kind if op else node.target) in endings:
                for values, calls in matches([pattern], [node], Match({})):
                    is_allowed = may_write or not any(map(writes, calls))
                    if node.args is arguments and is_allowed and self._is_closed(calls, node):
                        yield values, self.in_order(calls)

    def _is_closed(self, calls: frozenset[fx.Node], last: fx.Node) -> bool:
        if last not in calls or not all(calls.issuperset(node.users) for node in calls - {last}):
            return False
        for node in filter(writes, calls):
            written = node.all_input_nodes[0]
            is_own = written in calls and (allocates(written) or writes(written))
            is_spent = node is last and self.aliasing.is_private(written, node)
            if not ((is_own and is_sole_use(written, node)) or is_spent):
                return False
        waits = (self.aliasing.can_postpone({*x.all_input_nodes} - calls, x, last) for x in calls)
        return self.sensitivity.may_round_once(last) and all(waits)
