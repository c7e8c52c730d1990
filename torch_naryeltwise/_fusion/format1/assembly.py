"""Carries out a draft, and makes a module of its graph."""

import re
from itertools import takewhile
from typing import Any

from torch import fx, nn

from . import convolutions
from .aliasing import readers
from .draft import Draft, Fusion
from .facts import floats
from .nodes import calls_of, is_map
from .reloading import ReloadingTracer
from .report import Report
from .sites import Site
from .spellings import name_of, read

_COUNTED = ("batch_norm", "add", "mul", "div", "max", "min", "activation", "normalize")


def assemble(draft: Draft, path: str) -> tuple[fx.GraphModule, Report]:
    report = Report()
    for node in draft.graph.nodes:
        if node.meta.get("is_folded"):
            report.fused.append((node.meta["scope"], "arithmetic on weights", "a constant"))
    for nodes, conv in draft.folds:
        calls = ", ".join(call for node in nodes for call in calls_of(node))
        report.fused.append((_scope_of([conv, *nodes]), calls, "a convolution's weights"))
    fusions = [fusion for fusion in draft.fusions.values() if fusion.is_faster]
    fusions.sort(key=lambda fusion: draft.aliasing.place[fusion.nodes[-1]])
    for fusion in fusions:
        calls = ", ".join(_calls_in(fusion))
        report.fused.append((_scope_of(fusion.nodes), calls, str(fusion.module.op)))

    # Decided on the graph as it was, for which the aliasing holds.
    for fusion in fusions:
        _allow_overwriting(draft, fusion)
    for fusion in fusions:
        _install(fusion)
    for nodes, conv in draft.folds:
        nodes[-1].replace_all_uses_with(conv)
        _erase(nodes)
    for node in draft.graph.nodes:
        if reason := _why_left(draft, node):
            report.skipped.append((node.meta["scope"], name_of(node), reason))
    return _graph_module(draft.graph, path), report


def _calls_in(fusion: Fusion) -> list[str]:
    biases = ["bias"] * len(fusion.biased_convolutions)
    return biases + [call for node in fusion.nodes for call in calls_of(node)]


def _scope_of(nodes: list[fx.Node]) -> str:
    """The innermost module that holds them all."""
    levels = zip(*(node.meta["scope"].split(".") for node in nodes), strict=False)
    return ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def _allow_overwriting(draft: Draft, fusion: Fusion) -> None:
    """That saves an allocation, and on the CPU a trip to memory."""
    first = fusion.operands[0]
    if any(map(is_map, fusion.module.buffers())):
        return  # at other sizes it may be larger than the operand
    if isinstance(fusion.module, Site) and floats(first) == floats(fusion.nodes[-1]):
        is_only_reader = set(readers(first)) <= set(fusion.nodes)
        fusion.module.overwrites_input = is_only_reader and draft.aliasing.is_private(
            first, *fusion.nodes
        )


def _install(fusion: Fusion) -> None:
    for conv in fusion.biased_convolutions:
        convolutions.replace_parameters(conv, bias=None)
    *others, node = fusion.nodes
    scope = _scope_of(fusion.nodes)
    node.op, node.target = "call_module", f"{scope}.{type(fusion.module).__name__.lower()}"
    node.args, node.kwargs = tuple(fusion.operands), {}
    node.meta = {"module": fusion.module, "scope": scope}
    _erase(others)


def _erase(nodes: Any) -> None:
    for node in reversed(nodes):
        node.graph.erase_node(node)


def _why_left(draft: Draft, node: fx.Node) -> str | None:
    if "floats" not in node.meta or node.meta.get("is_opaque"):
        return None
    if read(node, *_COUNTED):
        return draft.skips.get(node, "no neighbour can share its kernel, and alone it is as fast")
    module = node.meta.get("module")
    if isinstance(module, nn.modules.batchnorm._BatchNorm):
        return "it has no running statistics, or is of an unknown kind"
    if type(module).__module__ == nn.ReLU.__module__ and type(module) is not nn.MultiheadAttention:
        return "this package has no such activation"
    return None


def _graph_module(graph: fx.Graph, path: str) -> fx.GraphModule:
    """Each module and constant is a direct attribute, which is the fastest to look up."""
    attributes: dict[str, Any] = {}
    names: dict[int, str] = {}
    copies: dict[fx.Node, fx.Node] = {}
    fresh = fx.Graph(tracer_cls=ReloadingTracer)
    for node in graph.nodes:
        if node.op == "get_attr" and not node.users:
            continue
        copies[node] = fresh.node_copy(node, copies.__getitem__)
        copies[node].meta = {"is_wrapped": True} if node.meta.get("is_wrapped") else {}
        if node.op in ("get_attr", "call_module"):
            value = node.meta["constant" if node.op == "get_attr" else "module"]
            if id(value) not in names:
                names[id(value)] = _free_name(node.target.removeprefix(path), attributes)
                attributes[names[id(value)]] = value
            copies[node].target = names[id(value)]
    return fx.GraphModule(attributes, fresh).eval()


def _free_name(path: str, taken: dict[str, Any]) -> str:
    stem = re.sub(r"\W", "_", path).strip("_") or "model"
    name = stem = f"n{stem}" if stem[0].isdigit() else stem
    count = 1
    while name in taken or hasattr(fx.GraphModule, name) or name in ("meta", "training"):
        count += 1
        name = f"{stem}_{count}"
    return name
