"""Turns a call of a module into a torch.fx graph.

Plain torch.fx loses `x += y` and autocast regions, and freezes whatever is computed as it traces.
This tracer records the first and refuses the others. A submodule that it cannot trace becomes one
opaque node.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from .examples import Example
from .library import is_library_module
from .state import restored_state
from .wrappers import is_setting

AUGMENTED = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_STRAY_TENSOR = "it uses a tensor that is no argument, parameter or buffer"


class UntraceableError(Exception):
    pass


@dataclass
class Trace:
    """A node's meta has its "scope", and the "module" or the "constant" that it stands for."""

    graph: fx.Graph
    output: Any  # the module's result, with each value's index among the graph's results
    opaque: dict[nn.Module, tuple[str, str]]  # the path of each, and the reason


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def trace(module: nn.Module, path: str, example: Example) -> Trace:
    opaque: dict[nn.Module, tuple[str, str]] = {}
    while module not in opaque:
        known = len(opaque)
        tracer = _Tracer(module, path, example, opaque)
        graph = tracer.trace_module()
        # A submodule that failed has left nodes behind, so then it takes another round.
        if len(opaque) == known:
            return Trace(graph, tracer.output, opaque)
    raise UntraceableError(opaque[module][1])


class _RecordsWrites:
    tracer: Any

    def __getattr__(self, name: str) -> "_Attribute":
        attribute = _Attribute(self, name)  # type: ignore[arg-type]
        if name == "dtype":
            self.tracer.types_asked_for.append(attribute)
        return attribute

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            raise UntraceableError("it assigns to a tensor's data")
        super().__setattr__(name, value)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tracer.create_proxy("call_method", "__setitem__", (self, index, value), {})


def _recorder(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: self.tracer.create_proxy(
        "call_function", function, (self, other), {}
    )


for _name in AUGMENTED:
    setattr(_RecordsWrites, f"__i{_name}__", _recorder(getattr(operator, f"i{_name}")))


class _Proxy(_RecordsWrites, fx.Proxy):
    pass


class _Attribute(_RecordsWrites, fx.proxy.Attribute):
    pass


class _RefuseTensors(TorchFunctionMode):
    """A tensor that is made or read now would be frozen with its values, type and device."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        given = tree_leaves((args, kwargs))
        if not any(isinstance(x, Tensor) for x in given) or any(
            isinstance(x, fx.Proxy) for x in given
        ):
            result = func(*args, **kwargs or {})
            if not isinstance(result, Tensor):
                return result
        raise UntraceableError(_STRAY_TENSOR)


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _refuse_autocast_test(*args: Any) -> NoReturn:
    raise UntraceableError("it asks whether autocast is on")


def _zeros(*size: Any, zeros: Callable[..., Tensor] = torch.zeros, **options: Any) -> Tensor:
    """PyTorch's parser refuses separate sizes that start with a traced one."""
    return zeros(size, **options) if len(size) > 1 else zeros(*size, **options)


class _Tracer(fx.Tracer):
    def __init__(
        self,
        module: nn.Module,
        path: str,
        example: Example,
        opaque: dict[nn.Module, tuple[str, str]],
    ) -> None:
        super().__init__()
        self.module, self.example, self.opaque = module, example, opaque
        self.paths = {child: name for name, child in module.named_modules(prefix=path)}
        tensors = (*module.named_parameters(path), *module.named_buffers(path))
        self.tensor_paths = {id(tensor): name for name, tensor in tensors}
        self.scopes = [path]
        self.autocast_depth = _autocast_depth()
        self.types_asked_for: list[_Attribute] = []
        self.output: Any = None

    def trace_module(self) -> fx.Graph:
        def call() -> tuple[Any, ...]:
            values = []
            for i, value in enumerate(self.example.values()):
                placeholder = self.create_proxy("placeholder", f"input{i}", (), {})
                values.append(value if is_setting(value) else placeholder)
            count = len(self.example.args)
            keywords = dict(zip(self.example.kwargs, values[count:], strict=True))
            with _RefuseTensors():
                results, structure = tree_flatten(self.module(*values[:count], **keywords))
            self.output = tree_unflatten(range(len(results)), structure)
            return tuple(results)

        try:
            with (
                self.example.forked_randomness(),
                restored_state(self.module),
                patch.multiple(torch, is_autocast_enabled=_refuse_autocast_test, zeros=_zeros),
            ):
                return self.trace(call)
        except Exception as error:
            raise UntraceableError(_reason(error)) from error

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        if _autocast_depth() != self.autocast_depth:
            raise UntraceableError("it switches autocast")
        node = super().create_node(*args, **kwargs)
        node.meta["scope"] = self.scopes[-1]
        return node

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, Tensor) and id(a) in self.tensor_paths:
            node = self.create_node("get_attr", self.tensor_paths[id(a)], (), {})
            node.meta["constant"] = a
            return node
        if isinstance(a, Tensor):
            raise UntraceableError(_STRAY_TENSOR)
        if isinstance(a, nn.Module) or (isinstance(a, dict) and type(a) is not dict):
            raise UntraceableError(f"it passes on an object of type {type(a).__name__}")
        return super().create_arg(a)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: Any) -> Any:
        return self.proxy(self.create_arg(attr_val)) if isinstance(attr_val, Tensor) else attr_val

    def call_module(
        self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if m not in self.paths:
            raise UntraceableError(f"it calls a {type(m).__name__} that is not its submodule")
        path = self.paths[m]
        if has_hooks(m):
            self.opaque[m] = path, "it has hooks"
        elif "forward" in vars(m) and is_library_module(m):
            self.opaque[m] = path, "its forward was replaced"
        self.scopes.append(path)
        try:
            if m not in self.opaque and not is_library_module(m):
                try:
                    return self._trace_into(forward, args, kwargs)
                except Exception as error:
                    self.opaque[m] = path, _reason(error)
            proxy = self.create_proxy("call_module", path or "model", args, kwargs)
            proxy.node.meta.update(module=m, is_opaque=m in self.opaque)
            return proxy
        finally:
            self.scopes.pop()

    def _trace_into(self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        outer, self.types_asked_for = self.types_asked_for, []
        try:
            result = forward(*args, **kwargs)
            # No tracer sees `x.dtype is torch.float16`, but the type then reaches no node.
            if any(dtype._node is None for dtype in self.types_asked_for):
                raise UntraceableError("it may branch on a tensor's type")
            return result
        finally:
            self.types_asked_for = outer


def _reason(error: Exception) -> str:
    if isinstance(error, UntraceableError):
        return str(error)
    return f"torch.fx cannot trace it: {str(error).partition(chr(10))[0].partition('. ')[0]}"
