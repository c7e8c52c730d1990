"""Makes the modules of a copied model fused ones, and keeps them so through copies and pickles.

Each module keeps its exact class, and gets a few methods as attributes of its own. A pickle holds
the plain module and a call of `restore`. It names no rule and no site, and its graphs are traced
anew at the first call.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn

from .compiled_models import undo_compiling, unwrapped
from .forward import FusedForward, forward_of
from .lone_norms import LONE_NORMS
from .tracer.layers import is_called_whole
from .tracer.reach import MODEL_RECORD, OWN_FORWARD

_HOMES_OF_LAYERS = ("torch.nn.", "torch.ao.", "torch._dynamo.", "torch_naryeltwise.")


def install(model: nn.Module, record: dict[str, Any]) -> None:
    """`record` is plain data that the model's modules share."""
    for module in model.modules():
        undo_compiling(module)
    model = unwrapped(model)
    for module in model.modules():
        attributes, forward = vars(module), forward_of(module)
        if forward:
            forward.is_root = module is model
        elif module is model or _may_hold_a_chain(module):
            # The instance's own forward gets another name. TorchScript has only such a one.
            if "forward" in attributes or isinstance(module, torch.jit.ScriptModule):
                attributes[OWN_FORWARD] = module.forward
            _install_on(module, is_root=module is model)
        else:
            continue
        attributes[MODEL_RECORD] = record


def restore(make: Callable[..., nn.Module], arguments: tuple[Any, ...], is_root: bool) -> nn.Module:
    """Pickles call this as `torch_naryeltwise._fusion.restore`, so its arguments must stay."""
    module = make(*arguments)
    _install_on(module, is_root)
    return module


restore.__module__ = "torch_naryeltwise._fusion"


def _may_hold_a_chain(module: nn.Module) -> bool:
    kind = type(module)
    if isinstance(module, torch.jit.ScriptModule) or kind.forward is nn.Module.forward:
        return is_called_whole(module)
    is_layer = kind.__module__.startswith(_HOMES_OF_LAYERS)
    is_own = isinstance(module, nn.Sequential) or kind in LONE_NORMS
    return not is_layer or is_own or is_called_whole(module)


def _install_on(module: nn.Module, is_root: bool) -> None:
    forward = vars(module)["forward"] = FusedForward(module, is_root)
    vars(module).update({method.__name__: MethodType(method, forward) for method in _METHODS})


def _twin_without_overrides(forward: FusedForward) -> nn.Module:
    """A wrapper that other code has put in the place of `forward` stays there."""
    twin = object.__new__(type(forward.module))
    vars(twin).update(vars(forward.module))
    if "forward" not in vars(twin):
        vars(twin).pop(OWN_FORWARD, None)
    forward.leave(vars(twin))
    return twin


def _plain_twin(forward: FusedForward) -> nn.Module:
    twin = _twin_without_overrides(forward)
    attributes = vars(twin)
    attributes.pop(MODEL_RECORD, None)
    if OWN_FORWARD in attributes:
        attributes.setdefault("forward", attributes.pop(OWN_FORWARD))
    return twin


# The overriding methods, each under the name of the one that it replaces.


def __reduce_ex__(forward: FusedForward, protocol: int) -> Any:
    reduced: Any = _twin_without_overrides(forward).__reduce_ex__(protocol)
    make, arguments, *rest = reduced
    return restore, (make, arguments, forward.is_root), *rest


def _replicate_for_data_parallel(forward: FusedForward) -> nn.Module:
    """A replica lives for one call, so it runs the model's own code."""
    return _plain_twin(forward)._replicate_for_data_parallel()  # type: ignore[no-any-return]


def __prepare_scriptable__(forward: FusedForward) -> nn.Module:
    """`torch.jit.script` compiles the model's own code, and replaces the result's submodules."""
    twin = _plain_twin(forward)
    twin._modules = dict(twin._modules)
    return getattr(twin, "__prepare_scriptable__", lambda: twin)()


def _apply(forward: FusedForward, *args: Any, **kwargs: Any) -> nn.Module:
    """After `.cpu()` or `.half()`, the old graphs must not keep buffers or CUDA graphs alive."""
    module = forward.module
    result: nn.Module = type(module)._apply(module, *args, **kwargs)
    forward.drop_stale_graphs()
    return result


_METHODS: Any = __reduce_ex__, _replicate_for_data_parallel, __prepare_scriptable__, _apply
