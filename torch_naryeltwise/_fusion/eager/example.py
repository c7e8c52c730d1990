"""What a fused model remembers of its example: the sizes and types, but not the values.

It is plain data, since pickles hold it. `explain` traces a loaded model with it.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .tracer.reach import MODEL_RECORD


def record_example(model: nn.Module, args_and_kwargs: tuple[Any, Any]) -> dict[str, Any]:
    return {"example": _outline(args_and_kwargs), "weight_type": _placement(model)[1]}


def stand_in_example(model: nn.Module) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Random arguments like the example's, for the model as it has since been moved."""
    record, (device, dtype) = vars(model)[MODEL_RECORD], _placement(model)
    generator = torch.Generator().manual_seed(0)

    def build(kind: str, contents: Any) -> Any:
        if kind == "tensor":
            shape, own_type = contents
            values = torch.rand(shape, generator=generator, device="cpu")
            is_converted = own_type.is_floating_point and dtype != record["weight_type"]
            return values.to(device, dtype if is_converted else own_type)
        if kind == "dict":
            return {key: build(*item) for key, item in contents}
        if kind == "value":
            return contents
        return (list if kind == "list" else tuple)(build(*item) for item in contents)

    return build(*record["example"])  # type: ignore[no-any-return]


def _outline(value: Any) -> tuple[str, Any]:
    if isinstance(value, Tensor) and not value.is_nested:
        return "tensor", (tuple(value.shape), value.dtype)
    if isinstance(value, dict) and all(type(key) in (str, int) for key in value):
        return "dict", [(key, _outline(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return "list" if isinstance(value, list) else "tuple", [_outline(item) for item in value]
    return "value", value if type(value) in (bool, int, float, str) else None


def _placement(model: nn.Module) -> tuple[torch.device | None, torch.dtype | None]:
    tensors = (x for group in (model.parameters(), model.buffers()) for x in group)
    first = next((x for x in tensors if x.is_floating_point()), None)
    return (None, None) if first is None else (first.device, first.dtype)
