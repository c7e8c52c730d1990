"""The modules that call the ops inside a fused graph. Pickles hold their names and attributes."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import Activation, Term, eltwise, fused_sum, normalize_bbox, shortcut

# The index of an operand, the name of a buffer, a number, or nothing.
Reference = int | str | float | None


class Site(nn.Module):
    """One call of an op, whose result has the type that the replaced chain would give.

    That is the promotion of the operands in `typed_by`, and of an empty buffer which stands for the
    constants that took part. The types differ only under autocast or in a model of mixed types.
    """

    def __init__(self, types: tuple[list[int], Tensor | None], **settings: Any) -> None:
        """The settings are the attributes that a subclass declares. Tensors become buffers."""
        super().__init__()
        self.typed_by, constant_type = types
        self.register_buffer("constant_type", constant_type, persistent=False)
        for name, value in settings.items():
            (self.register_buffer if isinstance(value, Tensor) else self.__setattr__)(name, value)

    def compute(self, operands: list[Tensor]) -> Tensor:
        raise NotImplementedError

    def forward(self, *operands: Tensor) -> Tensor:
        tensors = [*(operands[i] for i in self.typed_by), self._buffers["constant_type"]]
        dtype = reduce(torch.promote_types, [x.dtype for x in tensors if x is not None])
        widened, lead = list(operands), self.typed_by[0]
        widened[lead] = operands[lead].to(dtype)
        return self.compute(widened).to(dtype)


class TermLayout(NamedTuple):
    x: int
    scale: Reference
    bias: Reference
    activation: str | Activation | None
    coeff: float


class FusedSum(Site):
    terms: list[TermLayout]
    activation: str | Activation | None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "FusedSum":
        """Scales and biases stay in float32 or more, since half would round or overflow them."""

        def convert(x: Tensor) -> Tensor:
            moved = fn(x.reshape(-1))  # flat, since channels_last_3d refuses four dimensions
            if x.numel() and moved.element_size() < 4:
                return x.to(moved.device, torch.float32)
            return moved.view(x.shape)

        super()._apply(convert, recurse)
        return self

    def inputs(self, operands: list[Tensor]) -> list[Term]:
        def find(reference: Reference) -> Any:
            if isinstance(reference, str):
                return self._buffers[reference]
            return operands[reference] if isinstance(reference, int) else reference

        return [Term(find(t.x), find(t.scale), find(t.bias), *t[3:]) for t in self.terms]

    def compute(self, operands: list[Tensor]) -> Tensor:
        # Along the last dimension, a vector broadcasts as it does in PyTorch.
        return fused_sum(self.inputs(operands), activation=self.activation, dim=-1)


class Shortcut(FusedSum):
    def compute(self, operands: list[Tensor]) -> Tensor:
        inputs = self.inputs(operands)
        shapes = [(term.x.shape[0], 1, *term.x.shape[2:]) for term in inputs]
        if shapes[1:] != shapes[:-1]:  # The op does not broadcast, though the replaced add did.
            batch, _, *sides = torch.broadcast_shapes(*shapes)
            inputs = [replace(term, x=term.x.expand(batch, -1, *sides)) for term in inputs]
        return shortcut(inputs, channels="max", activation=self.activation)


class Eltwise(Site):
    fold: str

    def compute(self, operands: list[Tensor]) -> Tensor:
        return eltwise(operands, self.fold)


class Normalize(Site):
    weight: Tensor | float
    p: float
    eps: float
    dim: int

    def forward(self, *operands: Tensor) -> Tensor:
        (x,) = operands  # CUDA's autocast takes a norm in float32.
        is_widened = x.is_cuda and x.element_size() == 2 and torch.is_autocast_enabled("cuda")
        return super().forward(x.float() if is_widened else x)

    def compute(self, operands: list[Tensor]) -> Tensor:
        return normalize_bbox(operands[0], self.weight, p=self.p, eps=self.eps, start_dim=self.dim)


class Concatenation(nn.Module):
    """Each part is the name of its site, or None for a ready tensor, and its operands' indices."""

    def __init__(self, parts: list[tuple[Any, list[int]]], dim: int) -> None:
        super().__init__()
        self.dim, self.parts = dim, [(site and str(i), own) for i, (site, own) in enumerate(parts)]
        self._modules.update({str(i): site for i, (site, _) in enumerate(parts) if site})

    def forward(self, *operands: Tensor) -> Tensor:
        parts = [(name, [operands[i] for i in indices]) for name, indices in self.parts]
        results = [getattr(self, name)(*own) if name else own[0] for name, own in parts]
        return torch.cat(results, self.dim)
