"""FROZEN: all that opens what release 0.1 stored (format 1). Nothing else depends on its contents.

Its pickles name the classes in `sites.py`, `wrappers.py` and `reloading.py`, which were then
directly in `_fusion`. Its state dicts have keys that follow its tracer and its rules, so
`checkpoints.py` fuses the model again as that release did, and loads into that.

The other files are that release's `fuse`. They repeat parts of today's on purpose, and keep its
faults, since any change could change the keys. tests/test_stored.py holds them to it.
"""

import sys

from torch import nn

from ..capture.reach import OWN_FORWARD
from . import reloading, sites, wrappers

for _module, _name in ((sites, "sites"), (wrappers, "wrappers"), (reloading, "tracing")):
    _released_name = f"torch_naryeltwise._fusion.{_name}"
    sys.modules[_released_name] = _module
    # A model that is saved again then names the same places.
    for _value in vars(_module).values():
        if isinstance(_value, type) and _value.__module__ == _module.__name__:
            _value.__module__ = _released_name


def explanation_of(model: nn.Module) -> str | None:
    """If the model is in this format, or has loaded a state dict in it."""
    released = vars(model).get(OWN_FORWARD, model)
    return released._explanation if isinstance(released, wrappers.FusedModel) else None
