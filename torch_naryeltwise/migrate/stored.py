"""The part of a state dict that belongs to one module, and whether it fits that module."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn


class MisfitError(ValueError):
    def __str__(self) -> str:
        return f"from_release_0_1: the state dict does not fit this model, since {self.args[0]}"


@dataclass(frozen=True)
class Stored:
    values: Mapping[str, Any]
    prefix: str = ""  # what the whole dict has in front of each key

    def under(self, name: str) -> "Stored":
        start = f"{name}."
        values = {k.removeprefix(start): x for k, x in self.values.items() if k.startswith(start)}
        return Stored(values, self.prefix + start)

    def names(self) -> set[str]:
        return {key.partition(".")[0] for key in self.values}

    def names_parts_of(self, module: nn.Module) -> bool:
        parts = {*module._modules, *module._parameters, *module._buffers}
        return bool(self.values) and self.names() <= parts

    def differences(self, module: nn.Module, skipped: Collection[nn.Module]) -> str:
        """Empty if the keys and shapes are the module's, outside the skipped submodules."""
        own, stored = (_outside(x, module, skipped) for x in (module.state_dict(), self.values))
        found = [f"it lacks {self.prefix}{key}" for key in own if key not in stored][:2]
        found += [f"{self.prefix}{key} has no place" for key in stored if key not in own][:2]
        for key in filter(stored.__contains__, own):
            if getattr(own[key], "shape", None) != getattr(stored[key], "shape", None):
                found.append(f"{self.prefix}{key} has another shape")
        return ", and ".join(found[:4])

    def load_into(self, module: nn.Module, skipped: Collection[nn.Module] = ()) -> None:
        if differences := self.differences(module, skipped):
            raise MisfitError(differences)
        # The module's own dict carries the version numbers that some layers insist on.
        values = module.state_dict()
        values.update(_outside(self.values, module, skipped))
        module.load_state_dict(values)


def _outside(values: Any, module: nn.Module, skipped: Collection[nn.Module]) -> dict[str, Any]:
    parts = module.named_modules(remove_duplicate=False)
    prefixes = tuple(f"{path}." for path, part in parts if part in skipped)
    return {key: value for key, value in values.items() if not key.startswith(prefixes)}
