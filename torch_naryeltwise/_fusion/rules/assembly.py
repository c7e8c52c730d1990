"""Carries out a plan on its graph, and reports what was done and what was left."""

import operator
from itertools import takewhile
from typing import Any

from torch import fx, nn

from ..analysis.aliasing import is_read_only_by
from ..analysis.node_metadata import dtype_of, floats, records_gradients
from ..analysis.nodes import calls_of, library_module_of
from ..analysis.op_table import CHANNEL_NORMS, ROW_NORMS, name_of, read
from ..report import Report
from ..runtime.sites import Site
from . import convolutions
from .fusion_plan import Fusion, FusionPlan

_COUNTED = (
    *CHANNEL_NORMS,
    *ROW_NORMS,
    "add",
    "mul",
    "div",
    "max",
    "min",
    "activation",
    "normalize",
)


def assemble(plan: FusionPlan) -> Report:
    report = Report()
    for node in plan.graph.nodes:
        if node.meta.get("is_folded"):
            report.fused.append((_scope_of([node]), "arithmetic on weights", "a constant"))
    for nodes, conv in plan.folds:
        calls = ", ".join(call for node in nodes for call in calls_of(node))
        report.fused.append((_scope_of([conv, *nodes]), calls, "a convolution's weights"))
    for node in plan.upsamplings:
        report.fused.append((_scope_of([node]), calls_of(node)[-1], "its reader"))
    fusions = [fusion for fusion in plan.fusions.values() if fusion.is_faster]
    fusions.sort(key=lambda fusion: plan.aliasing.place[fusion.nodes[-1]])
    for fusion in fusions:
        report.fused.append((_scope_of(fusion.nodes), _calls_in(fusion), fusion.site.__name__))

    # Decided on the graph as it was, for which the aliasing holds.
    for fusion in fusions:
        fusion.site.overwrites_input = _may_overwrite(plan, fusion)
    for fusion in fusions:
        _install(fusion)
    for nodes, conv in plan.folds:
        nodes[-1].replace_all_uses_with(conv)
        _erase(nodes)
    for node in plan.graph.nodes:
        if reason := _why_left(plan, node):
            report.skipped.append((_scope_of([node]), calls_of(node)[-1], reason))
    return report


def _calls_in(fusion: Fusion) -> str:
    biases = ["bias"] * len(fusion.biased_convolutions)
    return ", ".join(biases + [call for node in fusion.nodes for call in calls_of(node)])


def _scope_of(nodes: list[fx.Node]) -> str:
    """The innermost module that holds them all."""
    levels = zip(*(node.meta.get("scope", "").split(".") for node in nodes), strict=False)
    return ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def _may_overwrite(plan: FusionPlan, fusion: Fusion) -> bool:
    """That saves an allocation, and on the CPU a trip to memory."""
    if not fusion.operands or (first := fusion.operands[0]) in plan.borrowed:
        return False
    return (
        dtype_of(first) == fusion.site.dtype
        and not records_gradients(first)
        and is_read_only_by(first, *fusion.nodes)
        and plan.aliasing.is_private(first, *fusion.nodes)
    )


def _install(fusion: Fusion) -> None:
    for conv in fusion.biased_convolutions:
        convolutions.replace_parameters(conv, bias=None)
    *others, node = fusion.nodes
    arguments = (*fusion.operands, *fusion.arguments)
    if second := fusion.second_result:
        with node.graph.inserting_before(node):
            pair = node.graph.call_function(fusion.site, arguments)
        node.append(second)
        others.remove(second)
        _become(second, operator.getitem, (pair, 1))
        _become(node, operator.getitem, (pair, 0))
    else:
        _become(node, fusion.site, arguments)
    node.meta["floats"] = node.meta["floats"]._replace(dtype=fusion.site.dtype)
    _erase(others)


def _become(node: fx.Node, function: Any, arguments: tuple[Any, ...]) -> None:
    """The node itself stays, since other fusions refer to it."""
    node.op, node.target, node.args, node.kwargs = "call_function", function, arguments, {}
    node.meta = {"floats": floats(node), "records_gradients": records_gradients(node)}


def _erase(nodes: list[fx.Node]) -> None:
    for node in reversed(nodes):
        node.graph.erase_node(node)


def _why_left(plan: FusionPlan, node: fx.Node) -> str | None:
    if not floats(node) or node.op in ("placeholder", "get_attr"):
        return None
    if read(node, *_COUNTED):
        return plan.skips.get(node, "no neighbour can share its kernel, and alone it is as fast")
    if name_of(node) in (*CHANNEL_NORMS, *ROW_NORMS) and not isinstance(node.target, Site):
        return "this package has no such form of the norm"
    if type(library_module_of(node)).__module__ == nn.ReLU.__module__:
        return "this package has no such activation"
    return None
