"""`activation(sum of terms)` over a graph's nodes, and what can be done to it within that form.

Each operation gives a new sum, or None if the result has another form. Constants are float64.

The kernels add their terms from the left, and the operations here keep the model's order. Rounding
once is harmless, but regrouping is not: `(a - b) * k` is 0 where a equals b, and `k*a - k*b` need
not be. A factor is multiplied out only where that is exact, or where the error stays small.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from ..._activations import Activation
from ..analysis.node_metadata import shape_of

Constant = Tensor | float

# `(x + b) * k` as `x*k + b*k` is off by float32's rounding of b*k. An image's mean and deviation
# pass these limits, and stay within 1e-6.
_LARGEST_BIAS, _LARGEST_SCALED_BIAS = 256, 16
# A convolution's or a batch norm's own rounding is already of that order.
LARGEST_LEARNED_BIAS = 4096
# A smaller constant is an epsilon, which a bias would swallow.
_SMALLEST_MERGED_OFFSET = 2**-10
_SCALES = 1e-30, 1e30


def largest(constant: Constant) -> float:
    """The largest magnitude. A NaN gives NaN, which passes no limit."""
    if not isinstance(constant, Tensor):
        return abs(constant)
    return float(constant.abs().max()) if constant.numel() else 0.0


def is_power_of_two(factor: Constant) -> bool:
    """A moderate one, by which a product is exact."""
    return (
        isinstance(factor, float)
        and abs(math.frexp(factor)[0]) == 0.5
        and 2**-16 <= abs(factor) <= 2**16
    )


def has_usable_reciprocal(divisor: Constant) -> bool:
    smallest = float(divisor.abs().min()) if isinstance(divisor, Tensor) else abs(divisor)
    return _SCALES[0] < smallest and largest(divisor) < _SCALES[1]


def _product(first: Constant, second: Constant) -> Constant | None:
    """None if it leaves float32's range, which the model's two steps may never do."""
    if isinstance(first, float) and first == 1:
        return second
    product = first * second
    return product if _SCALES[0] < largest(product) < _SCALES[1] else None


@dataclass(frozen=True)
class Term:
    """`coeff * activation(x * scale + bias)`. A node as the scale is a gate."""

    x: fx.Node | float
    scale: Constant | fx.Node | None = None
    bias: Constant | fx.Node | None = None
    activation: Activation | None = None
    coeff: float = 1.0
    has_learned_bias: bool = False  # that of a convolution or a batch norm

    def is_affine_in_constants(self) -> bool:
        has_nodes = isinstance(self.scale, fx.Node) or isinstance(self.bias, fx.Node)
        return self.activation is None and self.coeff == 1 and not has_nodes

    def constant_bias(self) -> Constant:
        assert isinstance(self.bias, (Tensor, float))
        return self.bias

    def times(self, factor: Constant, may_rewrite: bool) -> "Term | None":
        if self.is_affine_in_constants() and self._can_multiply_out(factor, may_rewrite):
            own: Any = 1.0 if self.scale is None else self.scale
            scale = _product(own, factor)
            bias = None if self.bias is None else self.constant_bias() * factor
            return None if scale is None else replace(self, scale=scale, bias=bias)
        coeff = _product(self.coeff, factor) if isinstance(factor, float) else None
        return None if coeff is None else replace(self, coeff=float(coeff))

    def _can_multiply_out(self, factor: Constant, may_rewrite: bool) -> bool:
        if self.bias is None or is_power_of_two(factor):
            return True
        scaled = largest(self.constant_bias() * factor)
        if self.has_learned_bias:
            return may_rewrite and scaled <= LARGEST_LEARNED_BIAS
        return (
            may_rewrite
            and scaled <= _LARGEST_SCALED_BIAS
            and largest(self.constant_bias()) <= _LARGEST_BIAS
        )

    def plus(self, offset: Constant, may_rewrite: bool) -> "Term | None":
        if self.activation is not None or abs(self.coeff) != 1:
            return None
        if self.bias is None:
            return replace(self, bias=offset * self.coeff)
        is_moderate = _SMALLEST_MERGED_OFFSET <= largest(offset) <= _LARGEST_BIAS
        if may_rewrite and self.has_learned_bias and is_moderate:
            return replace(self, bias=self.constant_bias() + offset * self.coeff)
        return None


@dataclass(frozen=True)
class Sum:
    terms: tuple[Term, ...]
    activation: Activation | None = None
    is_shortcut: bool = False  # some terms cover only the first channels
    nodes: tuple[fx.Node, ...] = ()  # that it stands for
    biased_convolutions: tuple[fx.Node, ...] = ()  # whose bias it has taken over

    @staticmethod
    def of(x: fx.Node, scale: fx.Node | None = None) -> "Sum":
        return Sum((Term(x, scale),))

    def operands(self) -> list[fx.Node]:
        parts = (part for term in self.terms for part in (term.x, term.scale, term.bias))
        return list(dict.fromkeys(part for part in parts if isinstance(part, fx.Node)))

    def lone_term(self) -> Term | None:
        """The whole sum as one term, if it is no more than that."""
        total = self.as_terms()
        return total.terms[0] if total and len(total.terms) == 1 else None

    def with_term(self, term: Term | None) -> "Sum | None":
        """In place of `lone_term`."""
        return None if term is None else replace(self, terms=(term,), activation=None)

    def as_terms(self) -> "Sum | None":
        """The same without an outer activation."""
        if self.activation is None:
            return self
        term, *others = self.terms
        if others or term.activation is not None or term.coeff != 1:
            return None
        return self.with_term(replace(term, activation=self.activation))

    def activated(self, activation: Activation) -> "Sum | None":
        inner = self.as_terms()
        return inner and replace(inner, activation=activation)

    def scaled(self, factor: Constant, may_rewrite: bool) -> "Sum | None":
        if term := self.lone_term():
            return self.with_term(term.times(factor, may_rewrite))
        if self.activation is not None:
            return None
        if not isinstance(factor, float):
            return self._reweighted(factor) if may_rewrite else None
        if not is_power_of_two(factor):
            return replace(self, activation=Activation("power", scale=factor, shift=-0.0))
        terms = [replace(term, coeff=term.coeff * factor) for term in self.terms]
        return replace(self, terms=tuple(terms))

    def _reweighted(self, factor: Tensor) -> "Sum | None":
        """BiFPN divides a weighted sum by the sum of its weights. Weights that end up between 0
        and 1 make no difference of the inputs, and do not magnify their rounding."""

        def is_weighted(term: Term) -> bool:
            if not isinstance(term.scale, Tensor):
                return False
            weight = term.scale * factor
            return term.has_learned_bias or bool(((weight >= 0) & (weight <= 1)).all())

        if self.is_shortcut or not all(map(is_weighted, self.terms)):
            return None
        terms: list[Any] = [term.times(factor, may_rewrite=True) for term in self.terms]
        return replace(self, terms=tuple(terms)) if all(terms) else None

    def shifted(self, offset: Constant, may_rewrite: bool) -> "Sum | None":
        """Through a bias, which only a sum of one term can add last."""
        term = self.lone_term()
        return self.with_term(term and term.plus(offset, may_rewrite))

    def biased(self, bias: fx.Node) -> "Sum | None":
        term = self.lone_term()
        has_room = term and term.bias is None and term.activation is None and term.coeff == 1
        return self.with_term(replace(term, bias=bias)) if term and has_room else None

    def plus(self, other: "Sum") -> "Sum":
        """Neither has an outer activation, and one of them has a single term, which goes last."""
        first, last = (self, other) if len(other.terms) == 1 else (other, self)
        return Sum(
            first.terms + last.terms,
            None,
            self.is_shortcut or other.is_shortcut,
            self.nodes + other.nodes,
            self.biased_convolutions + other.biased_convolutions,
        )

    def keeps_order_beside(self, other: "Sum") -> bool:
        """Whether `plus` computes what the model does."""
        first, last = (self, other) if len(other.terms) == 1 else (other, self)
        coeff = abs(last.terms[0].coeff)
        # The last term's product is not rounded, so it would not cancel an equal one that is.
        may_cancel = not is_power_of_two(coeff) and any(abs(t.coeff) == coeff for t in first.terms)
        return len(last.terms) == 1 and not may_cancel

    def suits_shortcut(self, shape: torch.Size) -> bool:
        """That op does not broadcast its inputs, and lays a vector along the channels."""

        def is_vector(factor: object) -> bool:
            if isinstance(factor, fx.Node):
                return len(shape_of(factor)) == 1
            return isinstance(factor, Tensor) and factor.dim() == 1

        return self.is_shortcut or all(
            isinstance(term.x, fx.Node)
            and shape_of(term.x) == shape
            and (len(shape) == 2 or not (is_vector(term.scale) or is_vector(term.bias)))
            for term in self.terms
        )
