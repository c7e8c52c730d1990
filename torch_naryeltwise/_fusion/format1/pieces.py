"""Fuses a module as one graph if it can, and otherwise its submodules."""

from torch import nn

from .assembly import assemble
from .examples import Example, Outcome, run
from .facts import Observer
from .library import is_library_module
from .report import Report
from .rules import apply_rules
from .spies import replaceable_places
from .tracing import UntraceableError, trace
from .wrappers import Traced, kinds_of


def fuse_module(
    module: nn.Module, path: str, examples: list[Example], expected: list[Outcome], report: Report
) -> nn.Module:
    """The module's stand-in, or the module itself, perhaps with stand-ins for submodules."""
    try:
        return _fuse_as_graph(module, path, examples, expected, report)
    except UntraceableError as error:
        report.skipped.append((path, type(module).__name__, str(error)))
    _fuse_submodules(module, path, examples, expected, report)
    return module


def _fuse_submodules(
    module: nn.Module, path: str, examples: list[Example], expected: list[Outcome], report: Report
) -> None:
    if all(map(is_library_module, module.children())) or is_library_module(module):
        return
    children, findings = {m: dict(m._modules) for m in module.modules()}, Report()
    for place in replaceable_places(module, path, examples, expected):
        if outcomes := _outcomes_alone(place.child, place.examples):
            place.put(fuse_module(place.child, place.path, place.examples, outcomes, findings))
    try:
        if findings.fused:
            _check(module, examples, expected)
        report.extend(findings)
    except UntraceableError as error:
        report.skipped.append((path, "its submodules", str(error)))
        for parent, before in children.items():
            parent._modules.update(before)


def _outcomes_alone(module: nn.Module, examples: list[Example]) -> list[Outcome]:
    """Empty for a module that depends on what its caller prepares."""
    try:
        return [run(module, example, module) for example in examples]
    except Exception:
        return []


def _fuse_as_graph(
    module: nn.Module, path: str, examples: list[Example], expected: list[Outcome], report: Report
) -> nn.Module:
    first = examples[0]
    # Also one of a submodule, whose value a graph would have frozen.
    if changed := [name for outcome in expected for name in outcome.changed_attributes]:
        raise UntraceableError(f"a call changes {changed[0]}")
    if len({(*other.kwargs, *kinds_of(other.values())) for other in examples}) > 1:
        raise UntraceableError("it is called with several kinds of arguments")

    traced = trace(module, path, first)
    observer = Observer(traced.graph)
    try:
        run(observer.run, Example(first.values(), {}), module)
    except Exception as error:
        raise UntraceableError(f"its trace does not run: {error}") from error
    graph, findings = assemble(apply_rules(traced.graph), path)

    result = module
    if findings.fused:
        result = Traced(module, first, graph, traced.output)
        _check(result, examples, expected)
    report.extend(findings)
    for inner, (inner_path, reason) in traced.opaque.items():
        if inner_examples := observer.examples.get(inner):
            report.skipped.append((inner_path, type(inner).__name__, reason))
            if outcomes := _outcomes_alone(inner, inner_examples):
                _fuse_submodules(inner, inner_path, inner_examples, outcomes, report)
    return result


def _check(fused: nn.Module, examples: list[Example], expected: list[Outcome]) -> None:
    try:
        outcomes = [run(fused, example, fused) for example in examples]
    except Exception as error:
        raise UntraceableError(f"fused as a whole, it failed on the example: {error}") from error
    if not all(map(Outcome.agrees_with, outcomes, expected)):
        raise UntraceableError("fused as a whole, it gave another answer for the example")
