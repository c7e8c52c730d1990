"""Opens what release 0.1 stored.

Its pickles name the classes in `sites.py`, `wrappers.py` and `reloading.py`. Its state dicts hold
folded weights, under keys that follow its tracer and its rules, so the other files repeat those.
They keep that release's choices, good or bad, since any change could give a key another meaning.
"""

from collections.abc import Mapping
from itertools import chain
from typing import Any

from torch import Tensor, nn

from .. import _arguments

__all__ = ["from_release_0_1"]


def from_release_0_1(
    model: nn.Module, example_inputs: tuple[Any, ...], state_dict: Mapping[str, Any]
) -> nn.Module:
    """A module with the outputs of the fused model of release 0.1 that wrote `state_dict`.

    `model` is the same architecture in eval mode, with any weights, and stays as it is.
    `example_inputs` are like those that it was fused with. The result has the model's device and
    type, can be pickled, and has a state dict that this call opens too.
    """
    from .decoding import decode  # A pickle needs none of this.

    name = "from_release_0_1"
    if not isinstance(model, nn.Module):
        raise _arguments.wrong_type(name, "model", "an nn.Module", model)
    inputs = [example_inputs] if isinstance(example_inputs, Tensor) else example_inputs
    args = tuple(_arguments.sequence(name, "example_inputs", inputs))
    if not isinstance(state_dict, Mapping):
        raise _arguments.wrong_type(name, "state_dict", "a dict", state_dict)
    if not all(str(key).startswith("model.") for key in state_dict):
        raise ValueError(f"{name}: all keys of release 0.1 start with 'model.', but these do not")
    if any(module.training for module in model.modules()):
        raise ValueError(f"{name}: the model is in training mode; call model.eval() first")
    if any(tensor.is_meta for tensor in chain(model.parameters(), model.buffers())):
        raise ValueError(f"{name}: the model is on the meta device, which holds no values")
    forwards = (vars(module).get("forward") for module in model.modules())
    if any(type(forward).__module__.startswith("torch_naryeltwise.") for forward in forwards):
        raise ValueError(f"{name}: give the model itself, and not a result of fuse")
    return decode(model, args, state_dict)
