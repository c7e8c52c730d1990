"""Finds the values whose last bit matters.

`floor`, a comparison or a root turns the smallest difference into a large one: 41 * (1 / 41) is
just below 1. That is no concern after a convolution, whose own last bits vary between kernels.
"""

import re

from torch import fx

from .aliasing import Aliasing, writes
from .notes import is_plain_value, is_steady, notes
from .op_table import is_number, name_of, read

# These jump, or have a pole or an edge of their domain that a model may sit right on.
_MAGNIFYING = re.compile(
    r"(special_)?(floor|ceil|round|trunc|fix|frac|sign|sgn|copysign|r?(mod|floordiv)|fmod|remainder"
    r"|floor_divide|heaviside|threshold|hardshrink|fake_quant.*|grid_sample|histc|unique.*|r?sqrt|r?pow|rdiv"
    r"|reciprocal|log(2|10|1p|it)?|xlogy|a(rc)?(cos|sin|cosh|tanh|tan2)|tan|erfinv|normalize)_?"
)
# These sum many products, so that their input's last bit drowns in their own rounding.
_MIXES = re.compile(r"conv|linear|matmul|mm$|einsum|(layer|group|instance|rms)_norm|softmax|attent")


class Sensitivity:
    """`has_unseen_readers` says that the graph's results go on into other code of the model."""

    def __init__(self, graph: fx.Graph, aliasing: Aliasing, has_unseen_readers: bool) -> None:
        nodes = [x for x in graph.nodes if not (is_plain_value(x) or x.op == "placeholder")]
        mixing = {node for node in nodes if _MIXES.search(name_of(node)) and node.op != "output"}
        magnified = {node: _magnified_inputs(node) for node in nodes}

        self._inexact: set[fx.Node] = set()
        for node in nodes:
            is_source = node in mixing or read(node, "batch_norm") is not None
            if is_source or not (magnified[node] or self._inexact.isdisjoint(node.all_input_nodes)):
                self._inexact.add(node)

        def upstream(starts: list[fx.Node]) -> set[fx.Node]:
            found, groups = set(starts), set(map(aliasing.group, starts))
            for node in reversed(nodes):
                is_reached = node in found or (writes(node) and aliasing.group(node) in groups)
                if is_reached and node not in mixing:
                    found.update([node, *node.all_input_nodes])
                    groups.update(map(aliasing.group, node.all_input_nodes))
            return found

        self._magnified = upstream([x for inputs in magnified.values() for x in inputs])
        self._escaping = upstream(nodes[-1].all_input_nodes if has_unseen_readers else [])

    def may_round_once(self, node: fx.Node) -> bool:
        """Whether the node may join a kernel, which skips the rounding between its steps."""
        return node in self._inexact or node not in self._magnified

    def may_rewrite(self, node: fx.Node) -> bool:
        """Whether it may also become a product with a reciprocal, or be multiplied out."""
        is_escaping = node in self._escaping and node not in self._inexact
        return node not in self._magnified and not is_escaping


def _magnified_inputs(node: fx.Node) -> list[fx.Node]:
    if node.op in ("get_attr", "output"):
        return []
    name = name_of(node)
    if name == "pow" and is_number(node.args[-1]) and node.args[-1] in (1, 2, 3, 4):
        return []
    if notes(node).is_discrete or node.kwargs.get("rounding_mode"):
        return node.all_input_nodes
    if division := read(node, "div"):
        divisor = division.operands[1]
        is_computed = isinstance(divisor, fx.Node) and not is_steady(divisor)
        return [divisor] if is_computed and not is_plain_value(divisor) else []
    return node.all_input_nodes if _MAGNIFYING.fullmatch(name) else []
