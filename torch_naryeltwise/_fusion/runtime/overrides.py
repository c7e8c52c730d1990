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

from ..capture.layers import is_called_whole
from ..capture.reach import MODEL_RECORD, OWN_FORWARD
from .forward import FusedForward


def install(model: nn.Module, record: dict[str, Any]) -> None:
    """`record` is plain data that the model's modules share."""
    for module in model.modules():
        if module is model or _may_hold_a_chain(module):
            if isinstance(module, torch.jit.ScriptModule):
                vars(module)["forward"] = module.forward  # Its class has none.
            _set_forward_aside(vars(module))
            vars(module)[MODEL_RECORD] = record
            _install_on(module, is_whole_model=module is model)


def restore(
    make: Callable[..., nn.Module], arguments: tuple[Any, ...], is_whole_model: bool
) -> nn.Module:
    """Pickles call this as `torch_naryeltwise._fusion.restore`, so its arguments must stay."""
    module = make(*arguments)
    _install_on(module, is_whole_model)
    return module


restore.__module__ = "torch_naryeltwise._fusion"


def _may_hold_a_chain(module: nn.Module) -> bool:
    kind = type(module)
    if isinstance(module, torch.jit.ScriptModule) or kind.forward is nn.Module.forward:
        return False
    is_layer = kind.__module__.startswith(
        ("torch.nn.", "torch.ao.", "torch._dynamo.", "torch_naryeltwise.")
    )
    return not is_layer or isinstance(module, nn.Sequential) or is_called_whole(module)


def _install_on(module: nn.Module, is_whole_model: bool) -> None:
    attributes = vars(module)
    attributes["forward"] = FusedForward(module, is_whole_model)
    for method in _METHODS + (_METHODS_OF_THE_MODEL if is_whole_model else ()):
        attributes[method.__name__] = MethodType(method, module)


def _set_forward_aside(attributes: dict[str, Any]) -> None:
    """Takes the overrides out. A forward that the instance has of its own gets another name."""
    for method in _METHODS + _METHODS_OF_THE_MODEL:
        if getattr(attributes.get(method.__name__), "__func__", None) is method:
            del attributes[method.__name__]
    forward = attributes.pop("forward", None)
    if forward is None:
        attributes.pop(OWN_FORWARD, None)
    elif not isinstance(forward, FusedForward):
        attributes[OWN_FORWARD] = forward


def _make_plain(attributes: dict[str, Any]) -> None:
    _set_forward_aside(attributes)
    attributes.pop(MODEL_RECORD, None)
    if OWN_FORWARD in attributes:
        attributes["forward"] = attributes.pop(OWN_FORWARD)


def _twin_of(module: nn.Module) -> nn.Module:
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    return twin


# The overriding methods, each under the name of the one that it replaces.


def __reduce_ex__(self: nn.Module, protocol: int) -> Any:
    twin = _twin_of(self)
    _set_forward_aside(vars(twin))
    reduced: Any = twin.__reduce_ex__(protocol)
    make, arguments, *rest = reduced
    return restore, (make, arguments, "train" in vars(self)), *rest


def _replicate_for_data_parallel(self: nn.Module) -> nn.Module:
    """A replica lives for one call, so it runs the model's own code."""
    twin = _twin_of(self)
    _make_plain(vars(twin))
    return twin._replicate_for_data_parallel()  # type: ignore[no-any-return]


def __prepare_scriptable__(self: nn.Module) -> nn.Module:
    """`torch.jit.script` compiles the model's own code, and replaces the result's submodules."""
    twin = _twin_of(self)
    _make_plain(vars(twin))
    twin._modules = dict(twin._modules)
    return getattr(twin, "__prepare_scriptable__", lambda: twin)()


def _apply(self: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    """After `.cpu()` or `.half()`, the folded weights must not keep their memory."""
    result: nn.Module = type(self)._apply(self, *args, **kwargs)
    if isinstance(self.forward, FusedForward):
        self.forward.cache.drop_stale_graphs()
    return result


def train(self: nn.Module, mode: bool = True) -> nn.Module:
    """A fused model stays in eval mode."""
    type(self).train(self, False)
    return self


_METHODS: tuple[Callable[..., Any], ...] = (
    __reduce_ex__,
    _replicate_for_data_parallel,
    __prepare_scriptable__,
    _apply,
)
_METHODS_OF_THE_MODEL: tuple[Callable[..., Any], ...] = (train,)
