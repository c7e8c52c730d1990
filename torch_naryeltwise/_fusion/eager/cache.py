"""A module's graphs: which one answers a call, and when to trace another."""

import os
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..report import Report
from .dynamo_graphs import DynamoGraphs
from .graph import NEEDS_GRADIENTS, TOO_SMALL, FusedGraph, Miss
from .tracer.call import Call, is_being_captured
from .tracer.errors import Failed, Patched, Untraceable
from .tracer.patches import patch_among
from .tracer.watcher import can_watch, has_hooks

Build = Callable[[Call], FusedGraph]

# A module that keeps changing, or keeps pinning new sizes, must not spend its time on tracing. Each
# trace costs one credit, and calls earn credit back. Without any, the module's own code runs.
_MOST_CREDIT, _CREDIT_FOR_A_HIT, _CREDIT_FOR_OWN_CODE = 24.0, 1 / 32, 1 / 1000
_MOST_KINDS, _MOST_GRAPHS_OF_A_KIND, _MOST_SIZES = 32, 6, 256
# A module that has filled a cache in an attribute is traced again once a call has left that alone.
# Each further time it must wait this many times as long, since its sizes may keep changing.
_PATIENCE_FACTOR = 8
# An attribute that changes this often is no such cache, and Dynamo gets the module.
_MOST_CHANGES = 3

_OWN_CODE, _NEW_GRAPH = "its own code", "a new graph"


def _weakly(module: nn.Module | None) -> Callable[[], nn.Module | None]:
    """It may be the module that owns the cache, which must not keep it alive."""
    return (lambda: None) if module is None else weakref.ref(module)


class Refusal:
    """Why calls of some kind run the module's own code. Its submodules are fused one by one."""

    def __init__(self, module: nn.Module, error: Untraceable) -> None:
        self.reason = f"{f'in {error.where}, ' * bool(error.where)}{error}{error.place}"
        self._is_about_code, self._changes = error.is_about_code, 0
        self._module, self._culprit, self.child = map(_weakly, (module, error.culprit, error.child))
        self._path = error.where.split(".") if error.where else []
        self._state = self._culprits_state()
        self._owner, self._name = _weakly(error.assigned[0]), error.assigned[1]
        self._first_value = self._last_value = self._assigned_value()
        self._quiet_calls = 0

    def _assigned_value(self) -> object:
        module, name = self._owner(), self._name
        return None if module is None else vars(module).get(name, module._buffers.get(name))

    def count_quiet_call(self) -> int:
        """Each call of the module asks once. Gives the number of calls in a row that have left the
        attribute alone, since it got a new value."""
        value, last = self._assigned_value(), self._last_value
        is_quiet = value is last and value is not self._first_value
        self._changes += value is not last
        self._last_value, self._quiet_calls = value, self._quiet_calls + 1 if is_quiet else 0
        return self._quiet_calls

    def suits_dynamo(self) -> bool:
        return self._is_about_code or self._changes >= _MOST_CHANGES

    def is_lasting(self) -> bool:
        return self._is_about_code

    def _culprits_state(self) -> tuple[bool, ...]:
        found: Any = self._module()
        for name in self._path:
            found = None if found is None else found._modules.get(name)
        culprit = self._culprit()
        return () if culprit is None else (found is culprit, has_hooks(culprit), culprit.training)

    def holds(self) -> bool:
        """The culprit may be replaced, lose its hook, or stop training. Code stays as it is."""
        return self._state == self._culprits_state()


@dataclass
class _Kind:
    graphs: list[FusedGraph] = field(default_factory=list)
    refusal: Refusal | None = None


class GraphCache:
    def __init__(self, is_root: bool) -> None:
        self._is_root, self.dynamo = is_root, DynamoGraphs(is_root)
        self._kinds: dict[Hashable, _Kind] = {}
        self._by_sizes: dict[Hashable, FusedGraph | Miss] = {}
        self._names: set[Hashable] = set()  # that its traces have used
        self._credit = _MOST_CREDIT
        self._patience = 1
        self._lock = threading.RLock()
        self._fallbacks: dict[tuple[str, str], None] = {}
        self.unfit_arguments = ""  # why no graph could take the arguments of some call
        self.has_unfit_objects = False  # which are likely to come with the next call too
        _CACHES.add(self)

    def answer(self, call: Call, module: nn.Module, build: Build) -> Any:
        """The result; or a `Miss` or a `Refusal`, if the module's own code must run."""
        if patch := patch_among(self._names):
            return self._give_up(call, Miss(patch, may_pass=True))
        known = self._by_sizes.get(call.key)
        if isinstance(known, FusedGraph) and known.suits(call) and known.snapshot.holds():
            result = self._run(known, call)
            # The graph has served these sizes before, so it is the values that differ.
            return self._give_up(call, result) if isinstance(result, Miss) else result
        return known if isinstance(known, Miss) else self._search(call, module, build)

    def _run(self, graph: FusedGraph, call: Call) -> Any:
        result = graph.run(call)
        if not isinstance(result, Miss):
            self._credit = min(self._credit + _CREDIT_FOR_A_HIT, _MOST_CREDIT)
        return result

    def _search(self, call: Call, module: nn.Module, build: Build) -> Any:
        """Tries each graph of the call's kind, and then a new one."""
        kind = self._kinds.get(call.kind)
        if kind is not None and not all(graph.snapshot.holds() for graph in kind.graphs):
            self.drop_stale_graphs()
        tried: set[FusedGraph] = set()
        miss = None
        while True:
            with self._lock:
                graph = self._next_graph(call, tried) or self._trace(call, module, build, miss)
            if not isinstance(graph, FusedGraph):
                return graph
            if not (self._is_root or graph.is_worthwhile(call)):
                self._remember(call.key, TOO_SMALL)
                return TOO_SMALL
            tried.add(graph)
            graph.has_answered = True
            result = self._run(graph, call)
            if not isinstance(result, Miss):
                self._remember(call.key, graph)
                return result
            miss = result
            if graph.sizes == call.sizes or miss is NEEDS_GRADIENTS:  # No new trace would help.
                return self._give_up(call, miss)

    def _next_graph(self, call: Call, tried: set[FusedGraph]) -> Any:
        """None if a new one is needed."""
        if call.kind not in self._kinds and len(self._kinds) >= _MOST_KINDS:
            del self._kinds[next(iter(self._kinds))]
        kind = self._kinds.setdefault(call.kind, _Kind())
        graphs = [graph for graph in kind.graphs if graph.suits(call)]
        # A graph that stops late wastes most of a call, so many are not worth trying.
        is_full = len(graphs) >= _MOST_GRAPHS_OF_A_KIND
        for graph in reversed(graphs):
            if graph not in tried and (graph.sizes == call.sizes or not is_full):
                return graph
        if is_full:
            return self._give_up(call, Miss("each new size needs a graph of its own"))
        if kind.refusal is not None and kind.refusal.holds():
            if kind.refusal.count_quiet_call() < self._patience:
                return kind.refusal
            self._patience *= _PATIENCE_FACTOR
        return None

    def _trace(self, call: Call, module: nn.Module, build: Build, miss: Miss | None) -> Any:
        if call.grad_mode and any(x.requires_grad for x in module.parameters()):
            return self._give_up(call, NEEDS_GRADIENTS)
        if is_being_captured(call) or not can_watch():
            return Miss("it cannot be traced here")
        if self._credit < 1:
            self._credit += _CREDIT_FOR_OWN_CODE
            self.note(_OWN_CODE, "it has had to be fused again too often")
            return Miss("it is out of credit")
        self._credit -= 1
        kind = self._kinds[call.kind]
        kind.refusal = None
        try:
            graph = build(call)
        except Patched as error:
            self._names |= error.names
            return self._give_up(call, Miss(str(error), may_pass=True))
        except Failed as error:
            return self._give_up(call, Miss(str(error), may_pass=True))
        except Untraceable as error:
            kind.refusal = Refusal(module, error)
            return kind.refusal
        if miss is not None:
            self.note(_NEW_GRAPH, miss.reason)
        self._names |= graph.snapshot.names
        kind.graphs.append(graph)
        return graph

    def _give_up(self, call: Call, miss: Miss) -> Miss:
        """For calls with these very sizes."""
        self.note(_OWN_CODE, miss.reason)
        if not miss.may_pass:
            self._remember(call.key, miss)
        return miss

    def _remember(self, key: Hashable, outcome: FusedGraph | Miss) -> None:
        if len(self._by_sizes) >= _MOST_SIZES:
            self._by_sizes = {}
        self._by_sizes[key] = outcome

    def drop_stale_graphs(self) -> None:
        with self._lock:
            self.dynamo.drop_if_stale()
            for kind in self._kinds.values():
                changes = {graph: graph.snapshot.change() for graph in kind.graphs}
                kind.graphs = [graph for graph, change in changes.items() if change is None]
                for change in filter(None, changes.values()):
                    self.note(_NEW_GRAPH, f"{change} has changed")
                    self._by_sizes = {}

    def note(self, outcome: str, reason: str) -> None:
        """Keeps the last few, for `explain`."""
        if (outcome, reason) not in self._fallbacks:
            self._fallbacks = dict.fromkeys([*self._fallbacks, (outcome, reason)][-4:])

    def has_served(self) -> bool:
        """Whether any graph stands for the module."""
        graphs = (graph for kind in list(self._kinds.values()) for graph in kind.graphs)
        return any(graph.has_answered for graph in graphs) or self.dynamo.has_graphs()

    def is_untried(self) -> bool:
        return not (self._kinds or self._fallbacks or self.unfit_arguments)

    def describe(self, module: nn.Module) -> tuple[Report, bool]:
        """Also says whether a graph stands for the whole module."""
        with self._lock:
            traced = [graph for kind in self._kinds.values() for graph in kind.graphs]
            graphs = [graph for graph in traced if graph.has_answered]
            refusals = [kind.refusal for kind in self._kinds.values() if kind.refusal]
        (report, dynamos_reasons), name = self.dynamo.describe(), type(module).__name__
        if report.graphs:
            refusals = [refusal for refusal in refusals if not refusal.suits_dynamo()]
        elif graphs:
            report.extend(graphs[0].describe_rewrites(), "")
        report.replayed += [row for graph in graphs for row in graph.describe_replays()]
        report.fallen_back += [("", *fallback) for fallback in self._fallbacks]
        for change in dict.fromkeys(filter(None, (g.snapshot.change() for g in graphs))):
            report.fallen_back.append(("", "a new graph at its next call", f"{change} has changed"))
        reasons = [refusal.reason for refusal in refusals if refusal.holds()] + dynamos_reasons
        if self.dynamo.is_untried() and any(refusal.suits_dynamo() for refusal in refusals):
            reasons.append("Dynamo has not tried it yet")
        reasons += [TOO_SMALL.reason] * bool(traced and not graphs and not self._fallbacks)
        for reason in dict.fromkeys(filter(None, [*reasons, self.unfit_arguments])):
            if report.graphs or self._fallbacks:
                report.fallen_back.append(("", _OWN_CODE, reason))
            else:
                report.skipped.append(("", name, reason))
        return report, bool(report.graphs)


_CACHES: weakref.WeakSet[GraphCache] = weakref.WeakSet()


def _renew_locks() -> None:
    """A thread that was tracing does not follow into a child process, and so never lets go."""
    for cache in _CACHES:
        cache._lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_locks)
