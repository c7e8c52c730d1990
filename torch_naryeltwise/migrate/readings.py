"""Finds the one way to fuse a graph that gives the stored keys.

Release 0.1 made three choices by the model's values. It folded a sum into a convolution only if the
weights then suited float16. It took a divisor into a sum only if that had no zero, and multiplied
a sum out only by a finite factor. The first two can be read from the state dict.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, combinations, islice, product

from torch import Tensor, fx, nn

from .assembly import assemble, flat_name
from .nodes import constant_of
from .rules import apply_rules, simplify
from .spellings import read
from .stored import MisfitError, Stored

# Only a convolution that is called many times, and folded in some calls, has more than a few.
_MOST_READINGS = 256
_SCALE = re.compile(r"(fusedsum|shortcut|concatenation)(_\d+)?(\.\d+)?\.scale\d+$")


def graph_that_fits(graph: fx.Graph, stored: Stored, opaque: set[nn.Module]) -> fx.GraphModule:
    """It has no stored value yet. The keys of the opaque modules are not compared."""
    simplify(graph)
    readings = list(islice(_readings(graph, stored), _MOST_READINGS + 1))
    differences = [stored.differences(reading, opaque) for reading in readings]
    if all(differences):
        raise MisfitError(differences[0] if differences else "its divisors are another model's")
    if differences.count("") > 1 or len(readings) > _MOST_READINGS:
        raise MisfitError(
            f"the keys under {stored.prefix} do not show which calls of a shared convolution were "
            "folded; only a pickle of the whole model does"
        )
    for key, value in stored.values.items():
        if _SCALE.search(key) and not value.isfinite().all():
            raise MisfitError(f"{stored.prefix}{key} is not finite, which hides what it multiplies")
    return readings[differences.index("")]


def _readings(graph: fx.Graph, stored: Stored) -> Iterator[fx.GraphModule]:
    divisors = {
        node: constant_of(op.operands[1])
        for node in graph.nodes
        if (op := read(node, "div")) and _may_have_zeros(op.operands[1], stored)
    }
    for kept in _subsets(list(divisors), 0, len(divisors)):
        foldable = apply_rules(graph, kept, ()).foldable
        for folded in product(*_possible_folds(graph, foldable, stored)):
            reading = assemble(apply_rules(graph, kept, set(chain(*folded))))
            # A divisor that is stored shows whether its division stayed.
            names = {id(x): key for key, x in reading.state_dict(keep_vars=True).items()}
            found = {n: stored.values.get(names.get(id(x), "")) for n, x in divisors.items()}
            if all(_has_zeros(value) == (node in kept) for node, value in found.items()):
                yield reading


def _may_have_zeros(divisor: object, stored: Stored) -> bool:
    """A division that stayed has its divisor in the dict, under that name and perhaps a number."""
    if not isinstance(divisor, fx.Node) or divisor.op != "get_attr":
        return False
    name = re.compile(rf"{flat_name(str(divisor.target))}(_\d+)?")
    return any(name.fullmatch(key) and _has_zeros(x) for key, x in stored.values.items())


def _has_zeros(value: object) -> bool:
    return isinstance(value, Tensor) and bool((value.double().abs() < 1e-30).any())


def _possible_folds(
    graph: fx.Graph, foldable: dict[fx.Node, Tensor], stored: Stored
) -> Iterator[list[tuple[fx.Node, ...]]]:
    """The choices for each group of calls with one name. A fold, and only that, leaves a bias."""
    groups: dict[tuple[str, str], list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.op == "call_module":
            groups[flat_name(node.target), ".bias"].append(node)
        elif node in foldable:
            groups[flat_name(f"{node.meta['scope']}.bias"), ""].append(node)
        elif node.op == "get_attr" and any(user not in foldable for user in node.users):
            groups[flat_name(node.target), ""].append(node)
    for (name, end), nodes in groups.items():
        if own := [node for node in nodes if node in foldable]:
            biases = sum(flat_name(name, i + 1) + end in stored.values for i in range(len(nodes)))
            choices = _subsets(own, max(biases - (len(nodes) - len(own)), 0), biases)
            yield list(islice(choices, _MOST_READINGS + 1))


def _subsets(nodes: list[fx.Node], fewest: int, most: int) -> Iterator[tuple[fx.Node, ...]]:
    return chain.from_iterable(combinations(nodes, size) for size in range(fewest, most + 1))
