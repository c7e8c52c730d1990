"""`fuse` and `explain`. docs/architecture.md shows the way of a model through this package."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .. import _arguments
from .advice import advice_for
from .capture.reach import MODEL_RECORD
from .copying import ModelCopy
from .example import record_example, stand_in_example
from .report import Report
from .runtime.forward import FusedForward
from .runtime.overrides import install, restore
from .state import restored_state

__all__ = ["explain", "fuse", "restore"]

Model = TypeVar("Model", bound=nn.Module)


def fuse(
    model: Model,
    example_inputs: tuple[Any, ...] = (),
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    cuda_graphs: bool = False,
) -> Model:
    """A faster copy of `model` for inference, with its elementwise chains in this package's ops.

    The copy has the model's class, methods and state-dict keys, and answers every call as the model
    would, up to rounding. `model` is in eval mode and stays as it is.
    `model(*example_inputs, **example_kwargs)` is a typical call, for which the copy is made ready.

    With `cuda_graphs`, calls on CUDA are replayed from CUDA graphs, which saves their launches.
    """
    if not isinstance(model, nn.Module):
        raise _arguments.wrong_type("fuse", "model", "an nn.Module", model)
    if isinstance(example_inputs, Tensor):
        example_inputs = (example_inputs,)
    args = tuple(_arguments.sequence("fuse", "example_inputs", example_inputs))
    if not (example_kwargs is None or isinstance(example_kwargs, Mapping)):
        raise _arguments.wrong_type("fuse", "example_kwargs", "a dict", example_kwargs)
    if not isinstance(cuda_graphs, bool):
        raise _arguments.wrong_type("fuse", "cuda_graphs", "True or False", cuda_graphs)
    _check_state(model)

    # Inference tensors have no version counters, by which writes are found. This guard also puts
    # the grad mode back, and does so in C++, where a KeyboardInterrupt cannot come between.
    with torch._C._InferenceMode(False):
        torch._C._set_grad_enabled(False)
        copied = ModelCopy(model)
        args, kwargs = _cloned((args, dict(example_kwargs or {})))
        record = record_example(copied.model, args, kwargs)
        install(copied.model, record | {"cuda_graphs": cuda_graphs})
        _run_example(copied, args, kwargs)
    return cast(Model, copied.model)


def _check_state(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if module.training:
            culprit = f"its submodule {name}" if name else "the model"
            raise ValueError(f"fuse: {culprit} is in training mode; call model.eval() first")
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"fuse: {name} is not initialised yet; call the model once first")
        if tensor.is_meta:
            raise ValueError(f"fuse: {name} is on the meta device, and has no values to fold")


def _cloned(arguments: Any) -> Any:
    """The model may write into its arguments. A tensor that is given twice stays one tensor."""
    clones: dict[int, Tensor] = {}
    return tree_map_only(Tensor, lambda x: clones.setdefault(id(x), x.detach().clone()), arguments)


def _run_example(copied: ModelCopy, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    fused = copied.model
    # A graph has no effects. Only the model's own code and its hooks can leave something to undo.
    if fused.forward.try_graph(args, kwargs):  # type: ignore[attr-defined]
        return
    pairs = copied.pairs()
    watched = pairs if copied.may_reach_the_original() else []
    with restored_state(watched) as reached, restored_state((b, a) for a, b in pairs):
        fused(*args, **kwargs)
    if reached:
        raise ValueError(
            f"fuse: a copy of the model would change {copied.name_of(reached[0])} in the original, "
            "perhaps through a global name in a hook"
        )


def explain(fused: nn.Module) -> str:
    """Tables of what `fuse` fused, what it skipped and why, and what has since fallen back.

    It also lists what is replayed, and says if channels_last or `cuda_graphs` would gain more.
    """
    if not isinstance(fused, nn.Module) or MODEL_RECORD not in vars(fused):
        raise _arguments.wrong_type("explain", "fused", "a result of fuse", fused)
    forward = fused.forward
    if isinstance(forward, FusedForward) and forward.is_whole_model and forward.cache.is_untried():
        # A copy that has not been called yet has no graph.
        with torch._C._InferenceMode(False):
            torch._C._set_grad_enabled(False)
            forward.try_graph(*stand_in_example(fused))
    report = Report()
    for path, part in _reports(fused, "", set()):
        report.extend(part, path)
    report.advice = advice_for(report.work)
    return str(report)


def _reports(module: nn.Module, path: str, seen: set[int]) -> Iterator[tuple[str, Report]]:
    """Those of the outermost graphs, and of the modules above them."""
    seen.add(id(module))
    forward, is_covered = vars(module).get("forward"), False
    if isinstance(forward, FusedForward):
        report, is_covered = forward.describe()
        yield path, report
    for name, child in () if is_covered else module.named_children():
        if id(child) not in seen:
            yield from _reports(child, f"{path}.{name}".lstrip("."), seen)
