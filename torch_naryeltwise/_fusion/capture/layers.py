"""PyTorch's layers that a graph calls as a whole.

Attention and the transformer encoder have fast paths, which they leave when they are recorded.
The recurrent layers keep caches of their own.
"""

from typing import Any

from torch import nn
from torch.overrides import handle_torch_function

from .errors import Untraceable
from .watcher import Watcher

_WHOLE = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_WHOLE += (nn.RNN, nn.LSTM, nn.GRU)  # type: ignore[assignment]


def is_called_whole(module: nn.Module) -> bool:
    return type(module) in _WHOLE


def call_whole(
    watcher: Watcher, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Shows the recorder one call, in place of all that the layer does."""
    for part in module.modules():
        watcher.refuse_hooks(part)
        if part.training or not type(part).__module__.startswith("torch.nn."):
            raise Untraceable("a part of it is training, or is not PyTorch's")
    return handle_torch_function(_Layer(module), (), *args, **kwargs)


class _Layer:
    __name__ = "attention_or_recurrence"

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return type(self._module).forward(self._module, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Layer) and other._module is self._module

    def __hash__(self) -> int:
        return id(self._module)
