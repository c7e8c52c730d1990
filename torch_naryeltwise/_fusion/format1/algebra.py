"""`activation(sum of terms)` over a graph's nodes, and what can be done to it within that form.

Each operation gives a new sum, or None if the result has another form. Constants are float64.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from ..._activations import Activation
from .facts import shape_of
from .nodes import TypeSources, type_sources

Constant = Tensor | float


@dataclass(frozen=True)
class Term:
    """`coeff * activation(x * scale + bias)`; a node as the scale is a gate."""

    x: fx.Node
    scale: Constant | fx.Node | None = None
    bias: Constant | None = None
    activation: Activation | None = None
    coeff: float = 1.0

    def is_affine_in_constants(self) -> bool:
        return self.activation is None and not isinstance(self.scale, fx.Node)

    def times(self, factor: Constant) -> "Term":
        """Only if `is_affine_in_constants`."""
        scale: Any = 1.0 if self.scale is None else self.scale
        factor = factor * self.coeff
        return Term(self.x, scale * factor, None if self.bias is None else self.bias * factor)


@dataclass(frozen=True)
class Sum:
    terms: tuple[Term, ...]
    types: TypeSources
    activation: Activation | None = None
    is_shortcut: bool = False  # some terms cover only the first channels
    nodes: tuple[fx.Node, ...] = ()  # that it stands for
    biased_convolutions: tuple[fx.Node, ...] = ()  # whose bias it has taken over

    @staticmethod
    def of(x: fx.Node, scale: fx.Node | None = None) -> "Sum":
        return Sum((Term(x, scale),), type_sources(x))

    def operands(self) -> list[fx.Node]:
        parts = (part for term in self.terms for part in (term.x, term.scale))
        return list(dict.fromkeys(part for part in parts if isinstance(part, fx.Node)))

    def as_terms(self) -> "Sum | None":
        """The same without an outer activation."""
        if self.activation is None:
            return self
        term, *others = self.terms
        if others or term.activation is not None:
            return None
        if term.coeff != 1:
            if not term.is_affine_in_constants():
                return None
            term = term.times(1.0)
        return replace(self, terms=(replace(term, activation=self.activation),), activation=None)

    def activated(self, activation: Activation) -> "Sum | None":
        inner = self.as_terms()
        return inner and replace(inner, activation=activation)

    def scaled(self, factor: Constant) -> "Sum | None":
        inner = self.as_terms()
        if inner is None:
            return None
        distributes = len(inner.terms) > 1 or inner.terms[0].bias is not None
        if distributes and not torch.as_tensor(factor).isfinite().all():
            return None
        if isinstance(factor, float):
            return replace(
                inner, terms=tuple(replace(t, coeff=t.coeff * factor) for t in inner.terms)
            )
        if inner.is_shortcut or not all(term.is_affine_in_constants() for term in inner.terms):
            return None
        return replace(inner, terms=tuple(term.times(factor) for term in inner.terms))

    def shifted(self, offset: Constant) -> "Sum | None":
        if self.activation is not None or self.is_shortcut:
            return None
        for i, term in enumerate(self.terms):
            if term.coeff != 1 and term.is_affine_in_constants():
                term = term.times(1.0)
            if term.activation is None and abs(term.coeff) == 1:
                bias = offset / term.coeff + (0.0 if term.bias is None else term.bias)
                terms = (*self.terms[:i], replace(term, bias=bias), *self.terms[i + 1 :])
                return replace(self, terms=terms)
        return None

    def plus(self, other: "Sum", keeps_type: bool) -> "Sum":
        """Neither has an outer activation."""
        return Sum(
            self.terms + other.terms,
            self.types if keeps_type else self.types + other.types,
            None,
            self.is_shortcut or other.is_shortcut,
            self.nodes + other.nodes,
            self.biased_convolutions + other.biased_convolutions,
        )

    def suits_shortcut(self, shape: torch.Size) -> bool:
        """That op does not broadcast its inputs, and lays a vector along the channels."""

        def is_vector(factor: object) -> bool:
            if isinstance(factor, fx.Node):
                return len(shape_of(factor)) == 1
            return isinstance(factor, Tensor) and factor.dim() == 1

        return self.is_shortcut or all(
            shape_of(term.x) == shape
            and (len(shape) == 2 or not (is_vector(term.scale) or is_vector(term.bias)))
            for term in self.terms
        )
