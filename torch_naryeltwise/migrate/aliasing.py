"""Which nodes may share memory, and where that memory is written.

It rests on what each operation can do, not on the example alone: `reshape` copies at one size and
gives a view at another.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

from torch import fx

from .nodes import is_plain_value
from .spellings import name_of, read

# Operations of PyTorch, beside those that `read` knows, whose result is always new memory.
_ALLOCATING = re.compile(
    r"conv|linear|norm|pool|upsampl|interpolate|pad(\dd)?$|softmax|elu$"
    r"|^(mean|sum|matmul|bmm|stack|clone|pow|r?sqrt|exp|abs|addcmul|zeros_like)$",
    re.IGNORECASE,
)


def is_foreign(node: fx.Node) -> bool:
    """Whether it runs code that may keep, return or write any tensor that it has ever seen."""
    if node.op == "call_function":
        home = getattr(node.target, "__module__", None) or "torch"
        is_known = home.partition(".")[0] in ("torch", "_operator", "builtins", "math")
        return not is_known and read(node) is None
    return bool(node.meta.get("is_opaque")) or node.target == "__call__"


def writes(node: fx.Node) -> bool:
    if op := read(node):
        return op.in_place
    return is_foreign(node) or node.meta.get("writes", False) or "out" in node.kwargs


def allocates(node: fx.Node) -> bool:
    if node.op in ("placeholder", "get_attr", "output") or writes(node):
        return False
    return op.kind != "getitem" if (op := read(node)) else bool(_ALLOCATING.search(name_of(node)))


def readers(node: fx.Node) -> list[fx.Node]:
    """Its users, but for those that only ask for a size, a type or a device."""
    return [user for user in node.users if not _asks_for_metadata(user)]


def _asks_for_metadata(node: fx.Node) -> bool:
    if node.target is getattr:
        return is_plain_value(node)
    return node.op == "call_method" and node.target in ("size", "dim", "numel")


class Aliasing:
    """Holds for the graph as it is now, and while nodes are only erased or lose their writes."""

    def __init__(self, graph: fx.Graph) -> None:
        self.place = {node: i for i, node in enumerate(graph.nodes)}
        self._parent: dict[fx.Node | None, fx.Node | None] = {}  # None is the world outside
        for node in graph.nodes:
            if node.op == "placeholder" or is_foreign(node):
                self._join(node, None)
            if not allocates(node) and not _asks_for_metadata(node):
                op = read(node)
                for source in op.operands[:1] if op else node.all_input_nodes:
                    if isinstance(source, fx.Node) and not is_plain_value(source):
                        self._join(node, source)
        self._writes: dict[fx.Node | None, list[int]] = defaultdict(list)
        for node in graph.nodes:
            if writes(node) or node.op == "output":  # The caller may write into a result.
                self._writes[self._group(node)].append(self.place[node])

    def _group(self, node: fx.Node | None) -> fx.Node | None:
        while node in self._parent:
            node = self._parent[node]
        return node

    def _join(self, node: fx.Node, other: fx.Node | None) -> None:
        if (group := self._group(node)) is not (other_group := self._group(other)):
            self._parent[group] = other_group

    def may_overlap(self, node: fx.Node, other: fx.Node) -> bool:
        return self._group(node) is self._group(other)

    def is_ever_written(self, node: fx.Node) -> bool:
        return bool(self._writes.get(self._group(node)))

    def can_postpone(self, operands: Iterable[fx.Node], start: fx.Node, end: fx.Node) -> bool:
        """Whether the operands hold the same values at `end` as at `start`."""
        places = (at for x in operands for at in self._writes.get(self._group(x), ()))
        return not any(self.place[start] < at < self.place[end] for at in places)

    def is_private(self, target: fx.Node, *writers: fx.Node) -> bool:
        """Whether a write into `target` by these of its users can be seen through no other name."""
        while True:
            first = min(self.place[writer] for writer in writers)
            others = (reader for reader in readers(target) if reader not in writers)
            if not all(self.place[other] < first and allocates(other) for other in others):
                return False
            op = read(target)
            if op is None or not op.in_place:
                return allocates(target)
            target, writers = op.operands[0], (target,)
