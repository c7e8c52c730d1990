"""Makes a module of a draft, with the names that release 0.1 gave. The draft stays as it is."""

import copy
import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, fx, nn

from .draft import Draft
from .reloading import ReloadingTracer


def assemble(draft: Draft) -> fx.GraphModule:
    graph, copies = fx.Graph(tracer_cls=ReloadingTracer), dict[fx.Node, fx.Node]()
    for node in draft.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    for fusion in filter(lambda fusion: fusion.is_faster, draft.fusions.values()):
        for conv in fusion.biased:
            _replace_parameters(copies[conv], bias=None)
        *others, last = (copies[node] for node in fusion.nodes)
        last.op, last.meta = "call_module", {"module": fusion.module}
        last.target = f"{_scope_of(fusion.nodes)}.{type(fusion.module).__name__.lower()}"
        last.args, last.kwargs = tuple(copies[node] for node in fusion.operands), {}
        for node in reversed(others):
            graph.erase_node(node)
    for conv, nodes in draft.folds.items():
        weight = torch.zeros_like(draft.foldable[conv])
        _replace_parameters(copies[conv], weight=weight, bias=weight.new_zeros(len(weight)))
        copies[nodes[-1]].replace_all_uses_with(copies[conv])
        for node in reversed(nodes):
            graph.erase_node(copies[node])
    return _graph_module(graph)


def flat_name(path: str, count: int = 1) -> str:
    """The name in a graph for what a model has at this path, or for its `count`-th version."""
    stem = re.sub(r"\W", "_", path).strip("_") or "model"
    stem = f"n{stem}" if stem[0].isdigit() else stem
    count += hasattr(fx.GraphModule, stem) or stem in ("meta", "training")
    return stem if count == 1 else f"{stem}_{count}"


def _scope_of(nodes: Sequence[fx.Node]) -> str:
    """The innermost module that holds them all."""
    levels = zip(*(node.meta["scope"].split(".") for node in nodes), strict=False)
    return ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def _replace_parameters(conv: fx.Node, **tensors: Tensor | None) -> None:
    """Only for this call, though its module may be shared."""
    if conv.op == "call_module":
        module = conv.meta["module"] = copy.copy(conv.meta["module"])
        own = {name: None if x is None else nn.Parameter(x, False) for name, x in tensors.items()}
        module._parameters = module._parameters | own
        return
    for name, tensor in tensors.items():
        value = None
        if tensor is not None:
            with conv.graph.inserting_before(conv):
                value = conv.graph.create_node("get_attr", f"{conv.meta['scope']}.{name}")
            value.meta["constant"] = tensor
        position = ("input", "weight", "bias").index(name)
        if position < len(conv.args):
            conv.update_arg(position, value)
        else:
            conv.update_kwarg(name, value)


def _graph_module(graph: fx.Graph) -> fx.GraphModule:
    attributes: dict[str, Any] = {}
    names: dict[int, str] = {}
    for node in list(graph.nodes):
        if node.op == "get_attr" and not node.users:
            graph.erase_node(node)
        elif node.op in ("get_attr", "call_module"):
            value = node.meta["constant" if node.op == "get_attr" else "module"]
            choices = (flat_name(node.target, count + 1) for count in range(len(attributes) + 1))
            free = next(name for name in choices if name not in attributes)
            node.target = names.setdefault(id(value), free)
            attributes[node.target] = value
        node.meta = {"is_wrapped": True} if node.meta.get("is_wrapped") else {}
    return fx.GraphModule(attributes, graph).eval()
