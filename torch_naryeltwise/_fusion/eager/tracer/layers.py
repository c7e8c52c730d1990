"""PyTorch's layers that a graph calls as a whole.

Attention and the transformer encoder have fast paths, which they leave when they are recorded.
The recurrent layers keep caches of their own. An exported program checks its inputs through Dynamo.
"""

import weakref
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.overrides import handle_torch_function

from .errors import Untraceable
from .watcher import Watcher

_WHOLE = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_WHOLE += (nn.RNN, nn.LSTM, nn.GRU)  # type: ignore[assignment]


def is_called_whole(module: nn.Module) -> bool:
    return type(module) in _WHOLE or _is_guards(module)


def _is_guards(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == ("torch.export._unlift", "GuardsFn")


def call_whole(
    watcher: Watcher, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Shows the recorder one call, in place of all that the layer with this `FusedForward` does."""
    for part in forward.module.modules():
        watcher.refuse_hooks(part)
        if part.training or not type(part).__module__.startswith(("torch.nn.", "torch.export.")):
            raise Untraceable("a part of it is training, or is not PyTorch's")
    # Graphs are cycles, which must not hold weights. The snapshot keeps the layer alive.
    name = "_assert_guards" if _is_guards(forward.module) else "attention_or_recurrence"
    return handle_torch_function(_Layer(weakref.ref(forward), name), (), *args, **kwargs)


@dataclass(frozen=True)
class _Layer:
    forward: Any
    __name__: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward().own()(*args, **kwargs)
