"""`activation(sum of terms)` over a graph's nodes, and what can be done to it within that form.

Each operation gives a new sum, or None if the result has another form.

The kernels add their terms from the left, and the operations here keep the model's order. Rounding
once is harmless, but regrouping is not: `(a - b) * k` is 0 where a equals b, and `k*a - k*b` need
not be. A factor is multiplied out only where that is exact, or where the error stays small. If that
depends on a weight's values, the term gets a limit, which each call checks.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from ..._activations import Activation
from ..graph.notes import shape_of
from ..graph.vectors import Factor, Limit, Vector, lie_alike

# `(x + b) * k` as `x*k + b*k` is off by float32's rounding of b*k. An image's mean and deviation
# pass these limits, and stay within 1e-6.
_LARGEST_BIAS, _LARGEST_SCALED_BIAS = 256, 16
# A convolution's or a batch norm's own rounding is already of that order.
_LARGEST_LEARNED_BIAS = 4096
# A smaller number is an epsilon, which a bias would swallow.
_SMALLEST_MERGED_OFFSET = 2**-10
# Two factors may leave float32's range together, where the model's two steps never do.
_LARGEST_SCALE = 1e30
_POWERS_OF_TWO = {2.0**exponent for exponent in range(-16, 17)}
_MOST_STEPS = 64  # for one term's scale, bias and limits


def is_power_of_two(factor: Factor) -> bool:
    """A moderate one, by which a product is exact."""
    return isinstance(factor, float) and abs(factor) in _POWERS_OF_TWO


def _is_moderate(number: float) -> bool:
    return 1 / _LARGEST_SCALE < abs(number) < _LARGEST_SCALE


@dataclass(frozen=True)
class Term:
    """`coeff * activation(x * scale + bias)`. A node as the scale is a gate."""

    x: fx.Node | float
    scale: Factor | fx.Node | None = None
    bias: Factor | fx.Node | None = None
    activation: Activation | None = None
    coeff: float = 1.0
    has_learned_bias: bool = False  # that of a convolution or a batch norm
    limits: tuple[Limit, ...] = ()

    def is_affine_in_weights(self) -> bool:
        has_nodes = isinstance(self.scale, fx.Node) or isinstance(self.bias, fx.Node)
        return self.activation is None and self.coeff == 1 and not has_nodes

    def vectors(self) -> list[Vector]:
        return [x for x in (self.scale, self.bias) if isinstance(x, Vector)]

    def lies_along(self, axis: int, length: int) -> bool:
        """Whether its scale and its bias vary along no other dimension."""
        return all((x.axis, x.length) in ((axis, length), (None, 1)) for x in self.vectors())

    def steps(self) -> int:
        """That its derivation takes at most. A limit's vector is mostly a part of the others."""
        return sum(x.steps + 1 for x in self.vectors()) + 3 * len(self.limits)

    def within(self, *limits: tuple[Factor, float]) -> "Term | None":
        """Numbers are checked now, and vectors in each call."""
        if any(not abs(x) <= bound for x, bound in limits if isinstance(x, float)):
            return None
        later = tuple((x, bound) for x, bound in limits if isinstance(x, Vector))
        term = replace(self, limits=self.limits + later)
        return term if term.steps() <= _MOST_STEPS else None

    def times(self, factor: Factor, may_rewrite: bool) -> "Term | None":
        if term := self._multiplied_out(factor, may_rewrite):
            return term
        if isinstance(factor, float) and (self.coeff == 1 or _is_moderate(self.coeff * factor)):
            return replace(self, coeff=self.coeff * factor)
        return None

    def _multiplied_out(self, factor: Factor, may_rewrite: bool) -> "Term | None":
        own: Any = self.scale
        bias: Any = self.bias
        is_exact = bias is None or is_power_of_two(factor)
        fits = self.is_affine_in_weights() and lie_alike(own, bias, factor)
        if not (fits and (is_exact or may_rewrite)):
            return None
        scale = factor if own is None else own * factor
        if own is not None and isinstance(scale, float) and not _is_moderate(scale):
            return None
        limits = [] if own is None else [(scale, _LARGEST_SCALE)]
        if not is_exact and self.has_learned_bias:
            limits.append((bias * factor, _LARGEST_LEARNED_BIAS))
        elif not is_exact:
            limits += [(bias * factor, _LARGEST_SCALED_BIAS), (bias, _LARGEST_BIAS)]
        term = replace(self, scale=scale, bias=None if bias is None else bias * factor)
        return term.within(*limits)

    def plus(self, offset: Factor, may_rewrite: bool) -> "Term | None":
        bias: Any = self.bias
        if self.activation or abs(self.coeff) != 1 or not lie_alike(self.scale, bias, offset):
            return None
        if bias is None:
            return replace(self, bias=offset * self.coeff).within()
        is_epsilon = isinstance(offset, float) and abs(offset) < _SMALLEST_MERGED_OFFSET
        if may_rewrite and self.has_learned_bias and not is_epsilon:
            return replace(self, bias=bias + offset * self.coeff).within((offset, _LARGEST_BIAS))
        return None

    def normalized(self, scale: Vector, centre: Vector, shift: Factor) -> "Term | None":
        """By a batch norm, whose mean times its scale is `centre`."""
        term = self.times(scale, may_rewrite=True)
        if term is None:
            return None
        own: Any = term.bias
        bias = shift - centre if own is None else own + (shift - centre)
        term = replace(term, bias=bias, has_learned_bias=True)
        return term.within((centre, _LARGEST_LEARNED_BIAS))


@dataclass(frozen=True)
class Sum:
    terms: tuple[Term, ...]
    activation: Activation | None = None
    is_shortcut: bool = False  # some terms cover only the first channels
    nodes: tuple[fx.Node, ...] = ()  # that it stands for
    slopes: Vector | None = None  # A PReLU's, which weigh the second of two terms. It ends a sum.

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

    def with_prelu(self, slopes: Vector) -> "Sum | None":
        """As `relu(z) + slopes * min(z, 0)`."""
        term = self.lone_term()
        if term is None or not term.is_affine_in_weights():
            return None
        negative = Activation("clipped_relu", floor=-math.inf, ceiling=0)
        parts = replace(term, activation=Activation("relu")), replace(term, activation=negative)
        return replace(self, terms=parts, activation=None, slopes=slopes)

    def scaled(self, factor: Factor, may_rewrite: bool) -> "Sum | None":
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

    def divided(self, divisor: Factor, may_rewrite: bool) -> "Sum | None":
        """As a product with the reciprocal, which must be in float32's range."""
        if isinstance(divisor, float):
            return self.scaled(1 / divisor, may_rewrite) if _is_moderate(divisor) else None
        total = self.scaled(1 / divisor, may_rewrite)
        limits = (divisor, _LARGEST_SCALE), (1 / divisor, _LARGEST_SCALE)
        first = total and total.terms[0].within(*limits)
        return replace(total, terms=(first, *total.terms[1:])) if total and first else None

    def _reweighted(self, factor: Vector) -> "Sum | None":
        """BiFPN divides a weighted sum by the sum of its weights. Weights that end up between 0
        and 1 make no difference of the inputs, and do not magnify their rounding."""

        def reweight(own: Term) -> Term | None:
            term = own.times(factor, may_rewrite=True) if isinstance(own.scale, Vector) else None
            if term is None or term.has_learned_bias:
                return term
            weight: Any = term.scale
            return term.within((weight - 0.5, 0.5))

        terms: list[Any] = [reweight(term) for term in self.terms]
        return replace(self, terms=tuple(terms)) if all(terms) and not self.is_shortcut else None

    def shifted(self, offset: Factor, may_rewrite: bool) -> "Sum | None":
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
        is_shortcut = self.is_shortcut or other.is_shortcut
        return Sum(first.terms + last.terms, None, is_shortcut, self.nodes + other.nodes)

    def keeps_order_beside(self, other: "Sum") -> bool:
        """Whether `plus` computes what the model does."""
        first, last = (self, other) if len(other.terms) == 1 else (other, self)
        coeff = abs(last.terms[0].coeff)
        # The last term's product is not rounded, so it would not cancel an equal one that is.
        may_cancel = not is_power_of_two(coeff) and any(abs(t.coeff) == coeff for t in first.terms)
        return len(last.terms) == 1 and not may_cancel

    def suits_shortcut(self, shape: torch.Size) -> bool:
        """That op does not broadcast its inputs, and lays a 1-D factor along the channels."""
        factors = (x for term in self.terms for x in (term.scale, term.bias))
        has_rows = any(isinstance(x, fx.Node) and len(shape_of(x)) == 1 for x in factors)
        are_whole = all(isinstance(t.x, fx.Node) and shape_of(t.x) == shape for t in self.terms)
        return self.is_shortcut or (are_whole and (len(shape) == 2 or not has_rows))
