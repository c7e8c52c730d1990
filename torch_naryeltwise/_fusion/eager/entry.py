"""`fuse`."""

from collections.abc import Mapping
from itertools import chain
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_map_only

from ... import _arguments
from .copying import ModelCopy
from .example import record_example
from .forward import forward_of
from .overrides import install
from .state import restored_state

Model = TypeVar("Model", bound=nn.Module)


def fuse(
    model: Model,
    example_inputs: tuple[Any, ...] = (),
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    cuda_graphs: bool | None = None,
) -> Model:
    """A faster copy of `model` for inference, with its elementwise chains in this package's ops.

    The copy has the model's class, methods and state-dict keys, and answers every call as the model
    would, up to rounding, from the values that its weights have at that moment. Its parameters do
    not require gradients. `model` is in eval mode and stays as it is.
    `model(*example_inputs, **example_kwargs)` is a typical call, for which the copy is made ready.

    Calls on CUDA are replayed from CUDA graphs where that is faster, holds little memory, and
    cannot disturb another thread. `cuda_graphs=True` replays wherever it can, and `False` never.
    """
    if not isinstance(model, nn.Module):
        raise _arguments.wrong_type("fuse", "model", "an nn.Module", model)
    if isinstance(example_inputs, Tensor):
        example_inputs = (example_inputs,)
    args = tuple(_arguments.sequence("fuse", "example_inputs", example_inputs))
    if not (example_kwargs is None or isinstance(example_kwargs, Mapping)):
        raise _arguments.wrong_type("fuse", "example_kwargs", "a dict", example_kwargs)
    if not (cuda_graphs is None or isinstance(cuda_graphs, bool)):
        raise _arguments.wrong_type("fuse", "cuda_graphs", "None, True or False", cuda_graphs)
    _check_state(model)

    # Inference tensors have no version counters, by which writes are found. This guard also puts
    # the grad mode back, and does so in C++, where a KeyboardInterrupt cannot come between.
    with torch._C._InferenceMode(False):
        torch._C._set_grad_enabled(False)
        copied = ModelCopy(model)
        for module in _exported_modules(copied.model):
            module.training = False
        args, kwargs = _cloned((args, dict(example_kwargs or {})))
        record = record_example(copied.model, (args, kwargs))
        install(copied.model, record | {"cuda_graphs": cuda_graphs})
        _run_example(copied, args, kwargs)
    return cast(Model, copied.model)


def _exported_modules(model: nn.Module) -> set[nn.Module]:
    """An exported program's graph has its mode built in, and its module refuses `eval()`."""
    programs = (x for x in model.modules() if isinstance(x, fx.GraphModule) and "eval" in vars(x))
    return {part for program in programs for part in program.modules()}


def _check_state(model: nn.Module) -> None:
    exported = _exported_modules(model)
    for name, module in model.named_modules():
        if module.training and module not in exported:
            culprit = f"its submodule {name}" if name else "the model"
            raise ValueError(f"fuse: {culprit} is in training mode; call model.eval() first")
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"fuse: {name} is not initialised yet; call the model once first")
        if tensor.is_meta:
            raise ValueError(f"fuse: {name} is on the meta device, and has no values")


def _cloned(arguments: Any) -> Any:
    """The model may write into its arguments. A tensor that is given twice stays one tensor."""
    clones: dict[int, Tensor] = {}
    return tree_map_only(Tensor, lambda x: clones.setdefault(id(x), x.detach().clone()), arguments)


def _run_example(copied: ModelCopy, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    fused, forward = copied.model, forward_of(copied.model)
    # A graph has no effects. Only the model's own code and its hooks can leave something to undo.
    if forward and forward.try_graph(args, kwargs):
        return
    pairs = copied.pairs()
    watched = pairs if copied.may_reach_the_original() else []
    with restored_state(watched) as reached, restored_state([(b, a) for a, b in pairs]):
        fused(*args, **kwargs)
    copied.renew_iterators()
    if reached:
        raise ValueError(
            f"fuse: a copy of the model would change {copied.name_of(reached[0])} in the original, "
            "perhaps through a global name in a hook"
        )
