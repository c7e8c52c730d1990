"""Lets a fused model load a state dict of release 0.1.

Such a dict holds folded scales and biases, from which the model's own tensors cannot be worked out.
So the model sets its own parts aside and takes on those of that release's fusion. It then has that
release's keys, and only its `forward` works, until it loads a state dict with its own keys again.
"""

import threading
from collections.abc import Callable
from typing import Any

from torch import nn

from ..capture.reach import OWN_FORWARD
from ..copying import ModelCopy
from ..example import stand_in_example

_SET_ASIDE = "_parts_before_format1"
_PARTS = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
_WRAPPER = "model."
# That release's tracer patches nn.Module, and two at once would leave it patched.
_TRACING = threading.Lock()


def adapt_to_checkpoint(
    model: nn.Module,
    state_dict: dict[str, Any],
    prefix: str,
    errors: list[str],
    uninstall: Callable[[nn.Module], None],
) -> None:
    """Runs as `load_state_dict` reaches the model. It may rename the dict's keys."""
    keys = {key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)}
    own = parts_set_aside(model)
    if own is not None and keys >= set(own.state_dict()):
        _take_back_parts(model)
    if not all(key.startswith(_WRAPPER) for key in keys) or _SET_ASIDE in vars(model):
        return
    own_keys = set(model.state_dict())
    if keys <= own_keys:
        return
    if {key.removeprefix(_WRAPPER) for key in keys} == own_keys:  # Nothing had been fused.
        renamed = {prefix + k.removeprefix(_WRAPPER): state_dict.pop(prefix + k) for k in keys}
        state_dict.update(renamed)
    elif any(".graph." in key for key in keys - own_keys):
        released = _fuse_as_released(model, uninstall)
        if keys <= set(released.state_dict()):
            _take_on_parts(model, released)
        else:
            errors.append(
                "fuse: this state dict is from release 0.1, and does not fit that release's fusion "
                "of this model. Fuse a model with trained weights and a like example, then load it."
            )


def parts_set_aside(model: nn.Module) -> nn.Module | None:
    """A module that holds the model's own parts, while it has that release's."""
    return vars(model).get(_SET_ASIDE)


def _fuse_as_released(model: nn.Module, uninstall: Callable[[nn.Module], None]) -> nn.Module:
    from .fusing import fuse  # Few programs need it, and it is slow to import.

    plain = ModelCopy(model).model
    uninstall(plain)
    with _TRACING:
        return fuse(plain, stand_in_example(model)[0])


def _take_on_parts(model: nn.Module, released: nn.Module) -> None:
    attributes = vars(model)
    own = attributes[_SET_ASIDE] = nn.Module()
    names = (*_PARTS, "_non_persistent_buffers_set", OWN_FORWARD)
    vars(own).update({name: attributes[name] for name in names if name in attributes})
    # The released fusion runs the model's hooks itself.
    attributes.update({name: type(attributes[name])() for name in _PARTS})
    attributes.update({"_modules": released._modules, OWN_FORWARD: released})


def _take_back_parts(model: nn.Module) -> None:
    attributes = vars(model)
    del attributes[OWN_FORWARD]
    own = attributes.pop(_SET_ASIDE)
    attributes.update(
        {name: vars(own)[name] for name in (*_PARTS, OWN_FORWARD) if name in vars(own)}
    )
