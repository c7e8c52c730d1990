"""Finds the submodules of an untraceable module that another module could stand in for."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from .examples import Example, Outcome, run
from .library import is_library_module
from .wrappers import plain_attributes


@dataclass
class Place:
    """Where a child is held, and how it was used."""

    parent: nn.Module
    name: str
    path: str
    child: nn.Module
    examples: list[Example] = field(default_factory=list)
    is_touched: bool = False  # in a way that a stand-in would not serve

    def put(self, module: nn.Module) -> None:
        self.parent._modules[self.name] = module


def replaceable_places(
    module: nn.Module, path: str, examples: list[Example], expected: list[Outcome]
) -> list[Place]:
    """The outermost submodules that are only called."""
    places = list(_places_in(module, path))
    while places:
        for place in places:
            place.put(_Spy(place))
        try:
            outcomes = [run(module, example, module) for example in examples]
        except Exception:
            return []
        finally:
            for place in places:
                place.put(place.child)
        opened = [place for place in places if place.is_touched or not place.examples]
        inner = [inside for place in opened for inside in _places_in(place.child, place.path)]
        places = [place for place in places if place.examples and not place.is_touched] + inner
        if not inner:
            # A spy cannot notice all, such as a question for its exact type.
            return places if all(map(Outcome.agrees_with, outcomes, expected)) else []
    return []


def _places_in(parent: nn.Module, path: str) -> Iterator[Place]:
    for name, child in parent._modules.items():
        if child is not None and not is_library_module(child):
            yield Place(parent, name, f"{path}.{name}" if path else name, child)


class _Spy(nn.Module):
    """Passes everything on to the child, and notes it."""

    _place: Place

    def __init__(self, place: Place) -> None:
        vars(self).update(vars(nn.Module()), _place=place, training=False)
        self._modules["_child"] = place.child

    def _touch(self) -> Any:
        self._place.is_touched = True
        return self._place.child

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        Example(args, kwargs).add_to(self._place.examples)
        return self._place.child(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._touch())

    def __getattr__(self, name: str) -> Any:
        child = self._place.child
        value = getattr(child, name)
        self._place.is_touched |= name not in plain_attributes(child)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._touch(), name, value)

    def __bool__(self) -> bool:
        return bool(self._place.child) or bool(self._touch())

    def __len__(self) -> int:
        return len(self._touch())

    def __iter__(self) -> Any:
        return iter(self._touch())

    def __getitem__(self, key: Any) -> Any:
        return self._touch()[key]

    def children(self) -> Any:
        return self._touch().children()

    def named_children(self) -> Any:
        return self._touch().named_children()
