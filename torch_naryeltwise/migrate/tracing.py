"""Turns a call of a module into a torch.fx graph.

Plain torch.fx loses `x += y` and autocast regions, and freezes whatever is computed as it traces.
This tracer records the first and refuses the others. A submodule that it cannot trace becomes one
opaque node. A node's meta has its "scope", and the "module" or the "constant" that it stands for.
"""

import operator
import threading
from collections.abc import Callable
from functools import partialmethod
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from .state import restored_state
from .wrappers import is_setting

AUGMENTED: dict[object, str] = {
    getattr(operator, f"i{name}"): name
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
}
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_LIBRARIES = ("torch.nn.", "torch.ao.", "torch.jit.", "torch._dynamo.", "torch_naryeltwise.")
# torch.fx patches nn.Module, and two traces at once would leave it patched.
_TRACING = threading.Lock()


def is_library_module(module: nn.Module) -> bool:
    """These are never looked into."""
    return type(module).__module__.startswith(_LIBRARIES) and not isinstance(module, _CONTAINERS)


def trace(module: nn.Module, args: Any, kwargs: Any, opaque: set[nn.Module]) -> tuple[Any, Any]:
    """The graph, and the `output` of `Traced`. It adds what it cannot trace to `opaque`."""

    def call() -> tuple[Any, ...]:
        values = []
        for i, value in enumerate((*args, *kwargs.values())):
            placeholder = tracer.create_proxy("placeholder", f"input{i}", (), {})
            values.append(value if is_setting(value) else placeholder)
        keywords = dict(zip(kwargs, values[len(args) :], strict=True))
        with _RefuseTensors():
            results, structure = tree_flatten(module(*values[: len(args)], **keywords))
        tracer.output = tree_unflatten(range(len(results)), structure)
        return tuple(results)

    def is_autocast_enabled(*device: Any, **named: Any) -> bool:
        if tracer.is_its_thread():
            _refuse("asks for autocast")
        return torch._C.is_autocast_enabled(*device, **named)

    patches: Any = {"is_autocast_enabled": is_autocast_enabled, "zeros": _zeros}
    while True:
        known, tracer = len(opaque), _Tracer(module, opaque)
        with _TRACING, restored_state(module), patch.multiple(torch, **patches):
            graph = tracer.trace(call)
        # A submodule that failed has left nodes behind, so then it takes another round.
        if len(opaque) == known:
            return graph, tracer.output


def _refuse(deed: str) -> NoReturn:
    raise fx.proxy.TraceError(f"a module that release 0.1 had traced {deed}")


class _RecordsWrites:
    tracer: Any

    def __getattr__(self, name: str) -> "_Attribute":
        attribute = _Attribute(self, name)  # type: ignore[arg-type]
        if name == "dtype":
            self.tracer.types_asked_for.append(attribute)
        return attribute

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            _refuse("assigns to a tensor's data")
        super().__setattr__(name, value)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tracer.create_proxy("call_method", "__setitem__", (self, index, value), {})

    def _augment(self, function: object, other: Any) -> Any:
        return self.tracer.create_proxy("call_function", function, (self, other), {})


for _function, _name in AUGMENTED.items():
    setattr(_RecordsWrites, f"__i{_name}__", partialmethod(_RecordsWrites._augment, _function))


class _Proxy(_RecordsWrites, fx.Proxy): ...


class _Attribute(_RecordsWrites, fx.proxy.Attribute): ...


class _RefuseTensors(TorchFunctionMode):
    """A tensor that is made or read now would be frozen with its values, type and device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, (Tensor, fx.Proxy))]
        if not given or any(isinstance(x, fx.Proxy) for x in given):
            result = func(*args, **kwargs or {})
            if not isinstance(result, Tensor):
                return result
        _refuse("uses a tensor that is no argument, parameter or buffer")


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _zeros(*size: Any, zeros: Callable[..., Tensor] = torch.zeros, **options: Any) -> Tensor:
    """PyTorch's parser refuses separate sizes that start with a traced one."""
    return zeros(size, **options) if len(size) > 1 else zeros(*size, **options)


class _Tracer(fx.Tracer):
    def __init__(self, module: nn.Module, opaque: set[nn.Module]) -> None:
        super().__init__()
        self.opaque, self.scopes, self.autocast_depth = opaque, [""], _autocast_depth()
        self.paths = {child: name for name, child in module.named_modules()}
        tensors = (*module.named_parameters(), *module.named_buffers())
        self.tensor_paths = {id(tensor): name for name, tensor in tensors}
        self.types_asked_for: list[_Attribute] = []
        self.output: Any = None
        self.thread = threading.get_ident()

    def is_its_thread(self) -> bool:
        """The patches hold for the whole process, and so also bring other threads' calls here."""
        return threading.get_ident() == self.thread

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        if _autocast_depth() != self.autocast_depth:
            _refuse("switches autocast")
        node = super().create_node(*args, **kwargs)
        node.meta["scope"] = self.scopes[-1]
        return node

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, Tensor) and id(a) in self.tensor_paths:
            node = self.create_node("get_attr", self.tensor_paths[id(a)], (), {})
            node.meta["constant"] = a
            return node
        if isinstance(a, (Tensor, nn.Module)) or (isinstance(a, dict) and type(a) is not dict):
            _refuse(f"passes on a {type(a).__name__} that a graph cannot hold")
        return super().create_arg(a)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: Any) -> Any:
        is_traced = id(attr_val) in self.tensor_paths or self.is_its_thread()
        if is_traced and isinstance(attr_val, Tensor):
            return self.proxy(self.create_arg(attr_val))
        return attr_val

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if m not in self.paths:
            if not self.is_its_thread():
                return forward(*args, **kwargs)
            _refuse(f"calls a {type(m).__name__} that is not its submodule")
        path, is_library = self.paths[m], is_library_module(m)
        if m._forward_hooks or m._forward_pre_hooks or (is_library and "forward" in vars(m)):
            self.opaque.add(m)
        if m in self.opaque and not path:
            _refuse("has hooks")
        self.scopes.append(path)
        outer, self.types_asked_for = self.types_asked_for, []
        try:
            if m not in self.opaque and not is_library:
                try:
                    result = forward(*args, **kwargs)
                    # No tracer sees `x.dtype is torch.float16`, but the type then reaches no node.
                    if any(dtype._node is None for dtype in self.types_asked_for):
                        _refuse("may branch on a tensor's type")
                    return result
                except Exception:
                    if not path:
                        raise
                    self.opaque.add(m)
            proxy = self.create_proxy("call_module", path or "model", args, kwargs)
            proxy.node.meta.update(module=m, is_opaque=m in self.opaque)
            return proxy
        finally:
            self.types_asked_for = outer
            self.scopes.pop()
