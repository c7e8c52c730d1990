"""`explain`."""

from collections.abc import Iterator
from types import ModuleType

import torch
from torch import nn

from ... import _arguments
from ..report import Report
from .advice import advice_for
from .compiled_models import unwrapped
from .example import stand_in_example
from .forward import forward_of

_DEEPEST_SEARCH = 4


def explain(fused: nn.Module) -> str:
    """What `fuse` has fused and replayed, what it has left and why, and what would gain more."""
    fused = unwrapped(fused) if isinstance(fused, nn.Module) else fused
    forward = forward_of(fused) if isinstance(fused, nn.Module) else None
    if forward is None:
        raise _arguments.wrong_type("explain", "fused", "a result of fuse", fused)
    if forward.is_root and forward.cache.is_untried():
        # A copy that has not been called yet has no graph.
        with torch._C._InferenceMode(False):
            torch._C._set_grad_enabled(False)
            forward.try_graph(*stand_in_example(fused))
    report, seen = Report(), set[int]()
    for path, part in _reports(fused, "", seen):
        report.extend(part, path)
    # Ultralytics' predictor, for one, runs a copy that it keeps outside the tree of modules.
    for place, copy in () if report.fused else _fused_modules_held_by(fused, "", _DEEPEST_SEARCH):
        for path, part in () if id(copy) in seen else _reports(copy, place, seen):
            report.extend(part, path)
    report.advice = advice_for(report.work)
    return str(report)


def _reports(module: nn.Module, path: str, seen: set[int]) -> Iterator[tuple[str, Report]]:
    """Those of the outermost graphs, and of the modules above them."""
    seen.add(id(module))
    forward, is_covered = forward_of(module), False
    if forward:
        report, is_covered = forward.describe()
        yield path, report
    if is_covered:
        seen.update(map(id, module.modules()))
    for name, child in module.named_children():
        if id(child) not in seen:
            yield from _reports(child, f"{path}.{name}".lstrip("."), seen)


def _fused_modules_held_by(owner: object, path: str, depth: int) -> Iterator[tuple[str, nn.Module]]:
    for name, value in list(vars(owner).items()):
        place = f"{path}.{name}".lstrip(".")
        if isinstance(value, nn.Module) and forward_of(value):
            yield place, value
        elif depth and hasattr(value, "__dict__") and not isinstance(value, (type, ModuleType)):
            yield from _fused_modules_held_by(value, place, depth - 1)
