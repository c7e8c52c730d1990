"""A model that went through `torch.compile` is fused as its own code would be."""

from functools import partial
from typing import Any

from torch import nn


def unwrapped(model: nn.Module) -> nn.Module:
    """The module inside a result of `torch.compile`."""
    return unwrapped(model._modules["_orig_mod"]) if _is_wrapper(model) else model  # type: ignore[arg-type]


def _is_wrapper(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch._dynamo.") and "_orig_mod" in module._modules


def undo_compiling(module: Any) -> None:
    """A wrapper stays, for the sake of its keys, but only passes its calls on."""
    attributes = vars(module)
    if _is_wrapper(module):
        attributes["dynamo_ctx"] = partial  # The wrapper applies it again when it is copied.
        module._initialize()
    elif original := getattr(attributes.get("forward"), "_torchdynamo_orig_callable", None):
        attributes["forward"] = original
    attributes.pop("_compiled_call_impl", None)
