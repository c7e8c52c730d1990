"""The calls of this package's ops inside a fused graph. Each stands for several of the model's."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _ops
from ..._activations import Activation
from ..._terms import Term
from . import layouts
from .guards import UncoveredCallError
from .layouts import Layout, Step
from .resampling import Upsampled

Operands = Sequence[Tensor]
TypesAndRanks = Sequence[tuple[torch.dtype, int]]

_MOST_LAYOUTS = 64


class Site:
    """Its result has the type, the sizes and the strides that the replaced calls would give."""

    __name__: str  # the op's

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.dtype = torch.float32
        self.overwrites_input = False  # whether nothing else reads the first operand
        self.widened: int | None = None  # an operand to convert, so that the op has this type
        self.has_natural_type = True
        self.may_stop = True  # Otherwise a call that it does not cover gets the op's own layout.
        self._layouts: dict[tuple[Layout, ...], Layout] = {}

    def compute(self, operands: Operands, out: Tensor | None) -> Tensor:
        raise NotImplementedError

    def typed_by(self, count: int) -> Sequence[int]:
        """The operands that decide the op's own type."""
        return range(count)

    def set_types(self, dtype: torch.dtype, needed: torch.dtype, operands: TypesAndRanks) -> None:
        """The model gives `dtype`, and its readers can do with `needed`.

        Only autocast and mixed models need a conversion.
        """
        typed_by = self.typed_by(len(operands))
        deciding = [i for i in typed_by if operands[i][1]] or typed_by
        natural = reduce(torch.promote_types, [operands[i][0] for i in deciding])
        dtype = natural if natural == needed else dtype
        self.dtype, self.has_natural_type = dtype, natural == dtype
        self.widened = deciding[0] if torch.promote_types(natural, dtype) != natural else None

    def layout(self, operands: tuple[Layout, ...]) -> Layout:
        layout = self._layouts.get(operands)
        if layout is None:
            if len(self._layouts) >= _MOST_LAYOUTS:
                self._layouts.clear()
            layout = self._layouts[operands] = self._work_out_layout(operands)
        return layout

    def _work_out_layout(self, operands: tuple[Layout, ...]) -> Layout:
        return layouts.follow(self.steps, operands)

    def layout_for(self, given: tuple[Layout, ...]) -> Layout | None:
        try:
            return self.layout(given)
        except UncoveredCallError:
            if self.may_stop:
                raise
            return None

    def __call__(self, *operands: Any) -> Any:
        given = tuple([(x.shape, x.stride()) for x in operands])
        layout = self.layout_for(given)
        if not self.has_natural_type:
            result = self.compute(self._converted(operands), None).to(self.dtype)
        elif self.overwrites_input and given[0] == layout and not torch.is_grad_enabled():
            return self.compute(operands, operands[0])
        else:
            result = self.compute(operands, None)
        return in_layout(result, layout)

    def _converted(self, operands: Operands) -> Operands:
        converted = list(operands)
        if self.widened is not None:
            x = operands[self.widened]
            converted[self.widened] = x.to(torch.promote_types(x.dtype, self.dtype))
        return converted


def in_layout(result: Tensor, layout: Layout | None) -> Tensor:
    if layout is None or result.stride() == layout[1]:
        return result
    if layouts.same_order(layout, result.stride()):
        return result.as_strided(*layout)
    # The model's calls would follow another order than the op does.
    return result.new_empty_strided(*layout).copy_(result)


def add_bias(x: Tensor, bias: Tensor) -> Tensor:
    return _ops.fused_sum([Term(x, None, bias)], out=x)


class TermPlan(NamedTuple):
    """A `Term`, with an operand's index for each tensor that is not constant."""

    x: int | Tensor
    scale: int | Tensor | float | None
    bias: int | Tensor | float | None
    activation: str | Activation | None
    coeff: float


class FusedSum(Site):
    def __init__(self, terms: list[TermPlan], activation: str | Activation | None) -> None:
        super().__init__()
        self.__name__ = "fused_sum"
        self.terms, self.activation = terms, activation
        self.upsampled: int | None = None  # an operand that may be an `Upsampled`

    def has_constant_maps(self) -> bool:
        """Whether a constant varies along the last two dimensions."""
        constants = (x for term in self.terms for x in term if isinstance(x, Tensor))
        return any(size != 1 for x in constants for size in x.shape[-2:])

    def typed_by(self, count: int) -> Sequence[int]:
        return [term.x for term in self.terms if isinstance(term.x, int)]

    def inputs(self, operands: Operands) -> list[Term]:
        terms: list[Any] = self.terms
        return [
            Term(
                operands[x] if type(x) is int else x,
                operands[scale] if type(scale) is int else scale,
                operands[bias] if type(bias) is int else bias,
                activation,
                coeff,
            )
            for x, scale, bias, activation, coeff in terms
        ]

    def compute(self, operands: Operands, out: Tensor | None) -> Tensor:
        upsampled = None if self.upsampled is None else operands[self.upsampled]
        if not isinstance(upsampled, Upsampled):
            return self._sum(operands, out)
        out = upsampled.new_empty(self.dtype) if out is None else out
        return upsampled.read_by(self._sum, operands, out)

    def _sum(self, operands: Operands, out: Tensor | None) -> Tensor:
        # Along the last dimension, a vector broadcasts as it does in PyTorch.
        return _ops.fused_sum(self.inputs(operands), activation=self.activation, dim=-1, out=out)


class Shortcut(FusedSum):
    def __init__(
        self, terms: list[TermPlan], activation: str | Activation | None, widths: list[int]
    ) -> None:
        super().__init__(terms, activation)
        self.__name__ = "shortcut"
        self.widths = widths  # of the terms, in the example

    def _work_out_layout(self, operands: tuple[Layout, ...]) -> Layout:
        """The op takes a term with one channel for a narrow one, where an add would broadcast."""
        if [operands[i][0][1] for i in self.typed_by(len(operands))] != self.widths:
            raise UncoveredCallError(f"it was traced with {self.widths} channels")
        return super()._work_out_layout(operands)

    def compute(self, operands: Operands, out: Tensor | None) -> Tensor:
        inputs = self.inputs(operands)
        return _ops.shortcut(inputs, channels="max", activation=self.activation, out=out)


class Eltwise(Site):
    def __init__(self, fold: str) -> None:
        super().__init__()
        self.__name__ = "eltwise"
        self.fold = fold

    def compute(self, operands: Operands, out: Tensor | None) -> Tensor:
        return _ops.eltwise(operands, self.fold, out=out)


class Normalize(Site):
    def __init__(self, weight: Tensor | float, p: float, eps: float, dim: int) -> None:
        super().__init__()
        self.__name__ = "normalize_bbox"
        self.weight, self.p, self.eps, self.dim = weight, p, eps, dim

    def compute(self, operands: Operands, out: Tensor | None) -> Tensor:
        return _ops.normalize_bbox(
            operands[0], self.weight, p=self.p, eps=self.eps, start_dim=self.dim, out=out
        )
