"""Turns a plan's fusions into calls in its graph, and reports what was done and what was left."""

import operator
from dataclasses import replace
from itertools import takewhile
from typing import Any

from torch import fx, nn

from ..graph.aliasing import readers
from ..graph.derivation import Derivation
from ..graph.nodes import calls_of, erase
from ..graph.notes import Notes, dtype_of, facts_of, floats, is_steady, notes
from ..graph.op_table import CHANNEL_NORMS, ROW_NORMS, name_of, read
from ..graph.vectors import vector_of
from ..report import Report
from .fusion import Addition, Call, Deferred, Fusion, Lowering, Memory
from .onednn import pack_weights
from .plan import Plan
from .site import call_of_site
from .turned_weights import turn_weights

_NORMS = (*CHANNEL_NORMS, *ROW_NORMS, "layer_norm_along")
_LENGTHS = ("normalize", "unit_length")
_COUNTED = (*_NORMS, "add", "mul", "div", "max", "min", "activation", "prelu", *_LENGTHS)


def assign_overwrites(plan: Plan) -> None:
    for fusion in [] if plan.target.records_gradients else list(plan.fusions.values()):
        first = fusion.maps()[0] if fusion.producer.may_overwrite else None
        if (
            first is not None
            and fusion.destination is Memory.FRESH
            and first not in plan.borrowed
            and dtype_of(first) == fusion.natural_type() == fusion.dtype
            and not is_steady(first)
            and all(reader in fusion.nodes for reader in readers(first))
            and plan.aliasing.is_private(first, *fusion.nodes)
        ):
            plan.keep(replace(fusion, destination=Memory.FIRST_MAP))


def lower(plan: Plan) -> tuple[Report, Derivation]:
    derivation, report = Derivation(plan.graph, plan.target.device), Report()
    lowering = Lowering(plan.target, derivation, plan.doubted)
    fusions = [plan.fusions[last] for last in plan.in_order(plan.fusions)]
    # A site reads its calls as it is made, so the graph changes only once all are there.
    calls = [(fusion, _call_of(fusion, lowering)) for fusion in fusions]
    kinds = {fusion.nodes[-1]: _kinds_of(*call.nodes) for fusion, call in calls if call}
    for fusion, call in calls:
        if call and call.function:
            names = ", ".join(calls_of(*call.nodes))
            report.fused.append((_scope_of(call.nodes), names, call.name))
            report.calls.update((kind, True) for kind in kinds[fusion.nodes[-1]])
            _install(fusion, call)
    for _, call in calls:
        if call and not call.function:
            call.nodes[-1].replace_all_uses_with(call.nodes[0])
            erase(call.nodes[1:])
    turn_weights(plan.graph, lowering)
    pack_weights(plan.graph, plan.target)
    replacements = _derive_remaining_vectors(plan, derivation)
    derivation.finish()
    for node, derived in replacements.items():
        node.replace_all_uses_with(derived, lambda user: not is_steady(user))
    for node in plan.graph.nodes:
        if reason := _why_left(plan, node):
            report.skipped.append((_scope_of((node,)), calls_of(node)[-1], reason))
            report.calls.update((kind, False) for kind in _kinds_of(node))
    return report, derivation


def _call_of(fusion: Fusion, lowering: Lowering) -> Call | None:
    """None if the model's own calls are as fast."""
    engines = fusion.producer.engines or [call_of_site] * fusion.is_faster
    return next(filter(None, (engine(fusion, lowering) for engine in engines)), None)


def _kinds_of(*nodes: fx.Node) -> list[str]:
    """For the counts with which `explain` opens."""

    def kind_of(node: fx.Node) -> str:
        if read(node, *_NORMS, *_LENGTHS) or name_of(node) in _NORMS:
            return "norms"
        if read(node, "activation", "prelu") or _is_activation_layer(node):
            return "activations"
        return "adds" if read(node, "add", "shortcut") and not notes(node).is_layer_bias else ""

    return [kind for node in nodes if (kind := kind_of(node)) and not is_steady(node)]


def _is_activation_layer(node: fx.Node) -> bool:
    layer = notes(node).layer
    return layer is not None and layer.__module__ == nn.ReLU.__module__


def _scope_of(nodes: tuple[fx.Node, ...]) -> str:
    """The innermost module that holds them all."""
    levels = zip(*(notes(node).scope.split(".") for node in nodes), strict=False)
    return ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def _install(fusion: Fusion, call: Call) -> None:
    *others, last = call.nodes
    graph, prologue, arguments = last.graph, fusion.prologue, call.arguments
    facts = floats(last) and facts_of(last)._replace(dtype=fusion.dtype)
    with graph.inserting_before(last):
        if isinstance(prologue, Deferred):
            source = graph.call_function(prologue.function, prologue.arguments)
            arguments = tuple(source if x is prologue.node else x for x in arguments)
        site = last
        if isinstance(prologue, Addition) or call.gives_list:
            site = graph.call_function(tuple)
            site.meta["notes"] = replace(notes(last), floats=None)
            _become(last, operator.getitem, (site, 0))
        if isinstance(prologue, Addition):
            last.append(prologue.node)
            others.remove(prologue.node)
            _become(prologue.node, operator.getitem, (site, 1))
    _become(site, call.function, arguments)
    notes(site).fused_into, notes(last).floats = call.name, facts
    erase(others)


def _become(node: fx.Node, function: Any, arguments: tuple[Any, ...]) -> None:
    """The node itself stays, since other calls refer to it."""
    own = notes(node)
    node.op, node.target, node.args, node.kwargs = "call_function", function, arguments, {}
    kept = Notes(own.floats, records_gradients=own.records_gradients, scope=own.scope)
    node.meta = {"notes": kept}


def _derive_remaining_vectors(plan: Plan, derivation: Derivation) -> dict[fx.Node, fx.Node]:
    """Arithmetic on vectors of weights, which no sum has taken in, needs no launch of its own."""
    replacements = {}
    for node in plan.graph.nodes:
        if node.op == "placeholder" or not is_steady(node) or all(map(is_steady, node.users)):
            continue
        vector = plan.vector(node, node)
        is_view = vector and vector.source and dtype_of(vector.source) == dtype_of(node)
        if vector and not (is_view or plan.aliasing.is_returned(node)):
            (replacements[node],) = derivation.add([vector], dtype_of(node))
    return replacements


def _why_left(plan: Plan, node: fx.Node) -> str | None:
    if not floats(node) or not node.op.startswith("call") or notes(node).fused_into:
        return None
    if read(node, *_COUNTED):
        is_derived = is_steady(node) and vector_of(node)
        alone = "no neighbour can share its kernel, and alone it is as fast"
        return None if is_derived else plan.skips.get(node, alone)
    if name_of(node) in _NORMS:
        return "this package has no such form of the norm"
    return "this package has no such activation" if _is_activation_layer(node) else None
