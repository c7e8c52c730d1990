"""Chooses what a call through `torch.ops` becomes: the op, its formula, or the op on each shard."""

import sys
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from . import _arguments, _sharding
from ._onnx_writes import followed_write


def _tracer() -> str | None:
    # Importing torch.onnx here would slow down everyone who does not use it.
    if "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export():
        return "onnx"
    return "export" if torch.compiler.is_exporting() else None


# Dynamo then calls it instead of tracing it, and in torch 2.11 only a real call tells compiling
# from exporting. This is torch.compiler.assume_constant_result without its import of Dynamo.
_tracer._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def _find(name: str, overload: str) -> Any:
    return getattr(getattr(torch.ops.torch_naryeltwise, name), overload)


def _formula(name: str, overload: str, arguments: Any, keywords: dict[str, Any]) -> Any:
    keywords = {"into" if key == "out" else key: value for key, value in keywords.items()}
    return _find(f"_formula_{name}", overload)(*arguments, **keywords)


def op_behind_formula(target: object, keywords: Any) -> tuple[Any, dict[str, Any]] | None:
    """The op and its keywords, if `target` is a formula that `call` has handed to Dynamo."""
    prefix = "torch_naryeltwise._formula_"
    if not (isinstance(target, torch._ops.OpOverload) and str(target).startswith(prefix)):
        return None
    op = _find(*str(target).removeprefix(prefix).split("."))
    return op, {"out" if key == "into" else key: value for key, value in keywords.items()}


def call(name: str, overload: str, *arguments: Any, **keywords: Any) -> Any:
    tracer = _tracer()
    # An opaque op would stop Inductor from fusing the call with its neighbours.
    if tracer is None and torch.compiler.is_dynamo_compiling():
        return _formula(name, overload, arguments, keywords)
    written: Any = arguments[0] if name.endswith("_") else keywords.get("out")
    is_traced_write = written is not None and torch._C._is_tracing()
    if tracer == "onnx" and is_traced_write:
        with followed_write(written):
            return _formula(name, overload, arguments, keywords)
    if tracer == "onnx" or is_traced_write:
        return _formula(name, overload, arguments, keywords)
    values = tree_leaves((arguments, keywords))
    _arguments.refuse_nested(name, values)
    if any(map(_is_dtensor, values)):
        return _sharding.call(_find(name, overload), arguments, keywords)
    return _find(name, overload)(*arguments, **keywords)
