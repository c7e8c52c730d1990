"""`activation(sum of terms)` over a graph's nodes, and what can be done to it within that form.

Each operation gives a new sum, or None if the result has another form. Of a tensor among the
constants only the shape matters, since its values are stored.
"""

from dataclasses import dataclass, replace
from math import isfinite
from typing import Any

from torch import Size, Tensor, fx

from .. import Activation
from .nodes import shape_of

Constant = Tensor | float


@dataclass(frozen=True)
class Term:
    """`coeff * activation(x * scale + bias)`; a node as the scale is a gate."""

    x: fx.Node
    scale: Constant | fx.Node | None = None
    bias: Constant | None = None
    activation: Activation | None = None
    coeff: float = 1.0

    def is_affine(self) -> bool:
        return self.activation is None and not isinstance(self.scale, fx.Node)

    def times(self, factor: Constant) -> "Term":
        """Only if `is_affine`."""
        scale: Any = 1.0 if self.scale is None else self.scale
        factor = factor * self.coeff
        return Term(self.x, scale * factor, None if self.bias is None else self.bias * factor)


@dataclass(frozen=True)
class Sum:
    terms: tuple[Term, ...]
    activation: Activation | None = None
    is_shortcut: bool = False  # some terms cover only the first channels
    nodes: tuple[fx.Node, ...] = ()  # that it stands for
    biased: tuple[fx.Node, ...] = ()  # the convolutions whose bias it has taken over

    def operands(self) -> list[fx.Node]:
        parts = (part for term in self.terms for part in (term.x, term.scale))
        return list(dict.fromkeys(part for part in parts if isinstance(part, fx.Node)))

    def as_terms(self) -> "Sum | None":
        """The same without an outer activation."""
        if self.activation is None:
            return self
        term, *others = self.terms
        if others or term.activation is not None or (term.coeff != 1 and not term.is_affine()):
            return None
        term = term if term.coeff == 1 else term.times(1.0)
        return replace(self, terms=(replace(term, activation=self.activation),), activation=None)

    def scaled(self, factor: Constant) -> "Sum | None":
        inner = self.as_terms()
        if inner and isinstance(factor, float):
            if (len(inner.terms) > 1 or inner.terms[0].bias is not None) and not isfinite(factor):
                return None
            terms = tuple(replace(term, coeff=term.coeff * factor) for term in inner.terms)
            return replace(inner, terms=terms)
        if inner is None or inner.is_shortcut or not all(t.is_affine() for t in inner.terms):
            return None
        return replace(inner, terms=tuple(term.times(factor) for term in inner.terms))

    def shifted(self, offset: Constant) -> "Sum | None":
        if self.activation is not None or self.is_shortcut:
            return None
        for i, term in enumerate(self.terms):
            if term.coeff != 1 and term.is_affine():
                term = term.times(1.0)
            if term.activation is None and abs(term.coeff) == 1:
                bias = offset / term.coeff + (0.0 if term.bias is None else term.bias)
                terms = (*self.terms[:i], replace(term, bias=bias), *self.terms[i + 1 :])
                return replace(self, terms=terms)
        return None

    def plus(self, other: "Sum") -> "Sum":
        """Neither has an outer activation."""
        is_shortcut, nodes = self.is_shortcut or other.is_shortcut, self.nodes + other.nodes
        return Sum(self.terms + other.terms, None, is_shortcut, nodes, self.biased + other.biased)

    def suits_shortcut(self, shape: Size) -> bool:
        """That op does not broadcast its inputs, and lays a vector along the channels."""

        def is_vector(factor: Any) -> bool:
            is_node = isinstance(factor, fx.Node)
            return len(shape_of(factor) if is_node else getattr(factor, "shape", ())) == 1

        has_vector = any(is_vector(term.scale) or is_vector(term.bias) for term in self.terms)
        has_one_shape = all(shape_of(term.x) == shape for term in self.terms)
        return self.is_shortcut or (has_one_shape and (len(shape) == 2 or not has_vector))
