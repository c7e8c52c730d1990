"""Rebuilds the graph of a pickled GraphModule, which holds only its generated code.

torch.fx would trace that code with `nn.Module` patched, which breaks other threads' models. The
code is a plain list of calls, so stand-ins for `self` and for its globals do as well.
"""

import inspect
import sys
from types import FunctionType, ModuleType
from typing import Any

from torch import fx, nn


class ReloadingTracer(fx.Tracer):
    """A pickled GraphModule holds this class's name, and calls `trace` when it is loaded."""

    def trace(self, root: Any, concrete_args: Any = None) -> fx.Graph:
        # torch.fx hands the function over as an attribute of one class that all threads share.
        forward = sys._getframe(1).f_locals["forward"]
        self.root, self.graph = root, fx.Graph(tracer_cls=type(self))
        names = list(inspect.signature(forward).parameters)[1:]
        inputs = [self.create_proxy("placeholder", name, (), {}) for name in names]
        namespace = {name: _stand_in(self, x) for name, x in forward.__globals__.items()}
        namespace["len"] = _stand_in(self, len)
        result = FunctionType(forward.__code__, namespace)(_Self(self), *inputs)
        self.create_node("output", "output", (self.create_arg(result),), {})
        return self.graph

    def create_arg(self, a: Any) -> Any:
        return a.value if isinstance(a, _Global) else super().create_arg(a)


class _Self:
    def __init__(self, tracer: ReloadingTracer) -> None:
        self.__tracer = tracer

    def __getattr__(self, name: str) -> Any:
        tracer = self.__tracer
        if isinstance(getattr(tracer.root, name), nn.Module):
            return lambda *args, **kwargs: tracer.create_proxy("call_module", name, args, kwargs)
        return tracer.create_proxy("get_attr", name, (), {})


class _Global:
    """A function, or a namespace of them."""

    def __init__(self, tracer: ReloadingTracer, value: Any) -> None:
        self.tracer, self.value = tracer, value

    def __getattr__(self, name: str) -> Any:
        return _stand_in(self.tracer, getattr(self.value, name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.tracer.create_proxy("call_function", self.value, args, kwargs)


def _stand_in(tracer: ReloadingTracer, value: Any) -> Any:
    is_function = callable(value) and not isinstance(value, type)
    return _Global(tracer, value) if is_function or isinstance(value, ModuleType) else value
