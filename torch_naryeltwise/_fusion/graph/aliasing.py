"""Which nodes may share memory, and where that memory is written.

It rests on what each operation can do, not on the example alone: `reshape` copies at one size and
gives a view at another.
"""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import fx

from .notes import is_plain_value, notes
from .op_table import name_of, read

# Beside pointwise operations and those that `read` knows, these always give new memory.
_ALLOCATING = re.compile(
    r"conv|linear|_norm$|pool\dd$|upsampl|interpolate|pad$|softmax|elu$|^(new_)?(zeros|ones|full|empty)"
    r"|^(mean|sum|matmul|bmm|addmm|stack|pow|where|embedding)$"
)

_FILLING = re.compile(r"(masked_)?fill_|copy_")


def writes(node: fx.Node) -> bool:
    op = read(node)
    return op.in_place if op else notes(node).writes


def allocates(node: fx.Node) -> bool:
    if node.op in ("placeholder", "get_attr", "output") or writes(node):
        return False
    if op := read(node):
        return op.kind not in ("getitem", "identity")
    return bool(notes(node).fused_into) or _is_allocating(name_of(node))


def launches(node: fx.Node) -> bool:
    """Whether it is sure to run a kernel."""
    return allocates(node) or writes(node)


@cache
def _is_allocating(name: str) -> bool:
    op = getattr(getattr(torch.ops.aten, name, None), "default", None)
    is_pointwise = op is not None and torch.Tag.pointwise in op.tags and not op.is_view
    return is_pointwise or _ALLOCATING.search(name) is not None


def readers(node: fx.Node) -> Iterator[fx.Node]:
    """Its users, but for those that only ask for a size or a layout."""
    return (user for user in node.users if not is_plain_value(user))


def _shared_by(node: fx.Node) -> Sequence[Any]:
    """The inputs that a call which does not allocate may write, or give a view of."""
    if op := read(node):
        return op.operands[:1]
    return node.args[:1] if _FILLING.fullmatch(name_of(node)) else node.all_input_nodes


def _may_share_outside(node: fx.Node) -> bool:
    """A batch norm's counter is written in each step, and is no view of a floating-point input."""
    own = notes(node)
    is_apart = own.is_steady or is_plain_value(node) or (own.is_weight and own.is_discrete)
    return node.op in ("placeholder", "get_attr") and not is_apart


def is_written_through_views(node: fx.Node) -> bool:
    for user in readers(node):
        op = read(user)
        is_target = any(x is node for x in _shared_by(user))
        if (op and node in op.updates) or (writes(user) and is_target):
            return True
        if not (allocates(user) or writes(user)) and is_written_through_views(user):
            return True
    return False


class Aliasing:
    """Holds for the graph as it is now, and while nodes are only erased or lose their writes."""

    def __init__(self, graph: fx.Graph) -> None:
        self.place = {node: i for i, node in enumerate(graph.nodes)}
        self._parent: dict[fx.Node | None, fx.Node | None] = {}  # None is the world outside
        self._is_unshared: dict[fx.Node, bool] = {}
        for node in self.place:
            if _may_share_outside(node):
                self._join(node, None)
            elif not (allocates(node) or is_plain_value(node) or node.op == "output"):
                for source in _shared_by(node):
                    if isinstance(source, fx.Node) and not is_plain_value(source):
                        self._join(node, source)
        self._writes: dict[fx.Node | None, list[int]] = defaultdict(list)
        self.updates: dict[fx.Node | None, list[int]] = defaultdict(list)  # of running statistics
        self._switches = [place for x, place in self.place.items() if notes(x).switches_mode]
        self._returned: set[fx.Node | None] = set()
        for node, place in self.place.items():
            if node.op == "output":
                self._returned = set(map(self.group, node.all_input_nodes))
            elif writes(node):
                self._writes[self.group(node)].append(place)
            elif op := read(node):
                for group in set(map(self.group, op.updates)):
                    self.updates[group].append(place)

    def group(self, node: fx.Node | None) -> fx.Node | None:
        """One node stands for all that may share its memory."""
        root = node
        while root in self._parent:
            root = self._parent[root]
        while node is not root:
            self._parent[node], node = root, self._parent[node]
        return root

    def _join(self, node: fx.Node, other: fx.Node | None) -> None:
        if (group := self.group(node)) is not (other_group := self.group(other)):
            self._parent[group] = other_group

    def may_write_inputs(self) -> bool:
        return self.group(None) in self._writes

    def is_written(self, node: fx.Node) -> bool:
        return self.group(node) in self._writes or self.group(node) in self.updates

    def may_change_after(self, node: fx.Node, start: fx.Node) -> bool:
        """Whether the graph, or the code that gets its results, may overwrite the node."""
        root = node
        while not (allocates(root) or writes(root)) and root.all_input_nodes:
            root = root.all_input_nodes[0]
        # All inputs are one group, which is too coarse for weights: some are written in each step.
        if notes(root).is_weight:
            return is_written_through_views(root)
        return self.is_written_after(node, start) or self.is_returned(node)

    def is_returned(self, node: fx.Node) -> bool:
        return self.group(node) in self._returned

    def is_written_after(self, node: fx.Node, start: fx.Node) -> bool:
        places = self._writes.get(self.group(node))
        return places is not None and places[-1] > self.place[start]

    def can_postpone(self, operands: Iterable[fx.Node], start: fx.Node, end: fx.Node) -> bool:
        """Whether a call on the operands does the same at `end` as at `start`."""
        groups = set(map(self.group, operands))
        changes = [table.get(x, []) for x in groups for table in (self._writes, self.updates)]
        for places in (*changes, self._switches):
            following = bisect_right(places, self.place[start])
            if following < len(places) and places[following] < self.place[end]:
                return False
        return True

    def is_private(self, target: fx.Node, *writers: fx.Node) -> bool:
        """Whether a write into `target` by these of its users can be seen through no other name."""
        return self._has_no_other_name(target, writers) and self._starts_unshared(target)

    def _has_no_other_name(self, target: fx.Node, writers: tuple[fx.Node, ...]) -> bool:
        first = min(self.place[writer] for writer in writers)
        others = (reader for reader in readers(target) if reader not in writers)
        return all(self.place[other] < first and allocates(other) for other in others)

    def _starts_unshared(self, node: fx.Node) -> bool:
        """The answers are kept, since a chain of in-place calls may be thousands long."""
        chain = []
        while node not in self._is_unshared:
            op = read(node)
            if op and op.in_place and self._has_no_other_name(op.operands[0], (node,)):
                chain.append(node)
                node = op.operands[0]
            else:
                self._is_unshared[node] = allocates(node)
        self._is_unshared.update(dict.fromkeys(chain, self._is_unshared[node]))
        return self._is_unshared[node]
