"""The modules that call the ops inside a fused graph. Pickles hold their names and attributes."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ... import _ops
from ..._activations import Activation
from ..._terms import Term

Operands = tuple[Tensor, ...]
# The index of an operand, the name of a buffer, a number, or nothing.
Reference = int | str | float | None


def _can_use_out() -> bool:
    return not (is_compiling() or torch.is_grad_enabled() or torch._C._is_tracing())


class Site(nn.Module):
    """One call of an op, whose result has the type that the replaced chain would give.

    That is the promotion of the operands in `typed_by`, and of an empty buffer which stands for the
    constants that took part. The types differ only under autocast or in a model of mixed types.
    """

    op: str

    def __init__(self, typed_by: list[int], constant_type: Tensor | None) -> None:
        super().__init__()
        self.typed_by = typed_by
        self.overwrites_input = False  # whether nothing else reads the first operand
        self.register_buffer("constant_type", constant_type, persistent=False)

    def compute(self, operands: Operands, out: Tensor | None) -> Tensor:
        raise NotImplementedError

    def has_one_type(self, operands: Operands) -> bool:
        dtype, constant = operands[0].dtype, self._buffers["constant_type"]
        for operand in operands[1:]:
            if operand.dtype != dtype:
                return False
        return constant is None or constant.dtype == dtype

    def result_shape(self, operands: Operands) -> torch.Size:
        constants = [x for name, x in self.named_buffers() if name != "constant_type"]
        return torch.broadcast_tensors(*operands, *constants)[0].shape  # type: ignore[no-any-return]

    def forward(self, *operands: Tensor) -> Tensor:
        if not self.has_one_type(operands):
            return self._compute_mixed(operands)
        out = operands[0] if self.overwrites_input and _can_use_out() else None
        for operand in operands[1:]:
            if out is not None and operand.shape != out.shape:
                out = None
        return self.compute(operands, out)

    def _compute_mixed(self, operands: Operands) -> Tensor:
        tensors = [*(operands[i] for i in self.typed_by), self._buffers["constant_type"]]
        dtype = reduce(torch.promote_types, [x.dtype for x in tensors if x is not None])
        lead = self.typed_by[0]
        widened = operands[lead].to(torch.promote_types(operands[lead].dtype, dtype))
        return self.compute((*operands[:lead], widened, *operands[lead + 1 :]), None).to(dtype)


class TermLayout(NamedTuple):
    x: int
    scale: Reference
    bias: Reference
    activation: str | Activation | None
    coeff: float


class FusedSum(Site):
    op = "fused_sum"

    def __init__(
        self,
        terms: list[TermLayout],
        activation: str | Activation | None,
        constants: dict[str, Tensor],
        *types: Any,
    ) -> None:
        super().__init__(*types)
        self.terms = terms
        self.activation = activation
        for name, constant in constants.items():
            self.register_buffer(name, constant)

    def extra_repr(self) -> str:
        return f"terms={len(self.terms)}, activation={self.activation!r}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "FusedSum":
        """Scales and biases stay in float32 or more, since half would round or overflow them."""

        def convert(x: Tensor) -> Tensor:
            moved = fn(x.reshape(-1))  # flat, since channels_last_3d refuses four dimensions
            if x.numel() and moved.element_size() < 4:
                return x.to(moved.device, torch.float32)
            return moved.view(x.shape)

        super()._apply(convert, recurse)
        return self

    def inputs(self, operands: Operands) -> list[Term]:
        # Written out, since this runs for every call at batch 1.
        buffers: Any = self._buffers
        inputs = []
        scale: Any
        bias: Any
        for x, scale, bias, activation, coeff in self.terms:
            if type(scale) is str:
                scale = buffers[scale]
            elif type(scale) is int:
                scale = operands[scale]
            if type(bias) is str:
                bias = buffers[bias]
            inputs.append(Term(operands[x], scale, bias, activation, coeff))
        return inputs

    def compute(self, operands: Operands, out: Tensor | None) -> Tensor:
        # Along the last dimension, a vector broadcasts as it does in PyTorch.
        return _ops.fused_sum(self.inputs(operands), activation=self.activation, dim=-1, out=out)


class Shortcut(FusedSum):
    op = "shortcut"

    def result_shape(self, operands: Operands) -> torch.Size:
        return max((term.x.shape for term in self.inputs(operands)), key=lambda shape: shape[1])

    def inputs(self, operands: Operands) -> list[Term]:
        """The op does not broadcast, though at other sizes the replaced add may."""
        inputs = super().inputs(operands)
        shapes = [(term.x.shape[0], 1, *term.x.shape[2:]) for term in inputs]
        if shapes[1:] == shapes[:-1]:
            return inputs
        batch, _, *sides = torch.broadcast_shapes(*shapes)
        return [replace(term, x=term.x.expand(batch, -1, *sides)) for term in inputs]

    def compute(self, operands: Operands, out: Tensor | None) -> Tensor:
        inputs = self.inputs(operands)
        return _ops.shortcut(inputs, channels="max", activation=self.activation, out=out)


class Eltwise(Site):
    op = "eltwise"

    def __init__(self, fold: str, *types: Any) -> None:
        super().__init__(*types)
        self.fold = fold

    def extra_repr(self) -> str:
        return repr(self.fold)

    def compute(self, operands: Operands, out: Tensor | None) -> Tensor:
        return _ops.eltwise(operands, self.fold, out=out)


class Normalize(Site):
    op = "normalize_bbox"

    def __init__(self, weight: Tensor | float, p: float, eps: float, dim: int, *types: Any) -> None:
        super().__init__(*types)
        self.p, self.eps, self.dim = p, eps, dim
        self.weight: Tensor | float
        if isinstance(weight, Tensor):
            self.register_buffer("weight", weight)
        else:
            self.weight = weight

    def extra_repr(self) -> str:
        return f"p={self.p}, eps={self.eps}, dim={self.dim}"

    def has_one_type(self, operands: Operands) -> bool:
        return not self._is_widened(operands[0]) and super().has_one_type(operands)

    def _compute_mixed(self, operands: Operands) -> Tensor:
        (x,) = operands
        return super()._compute_mixed((x.float() if self._is_widened(x) else x,))

    @staticmethod
    def _is_widened(x: Tensor) -> bool:
        """CUDA's autocast takes a norm in float32."""
        return x.is_cuda and x.element_size() == 2 and torch.is_autocast_enabled("cuda")

    def compute(self, operands: Operands, out: Tensor | None) -> Tensor:
        return _ops.normalize_bbox(
            operands[0], self.weight, p=self.p, eps=self.eps, start_dim=self.dim, out=out
        )


class Concatenation(nn.Module):
    """`torch.cat`, with sites that write straight into the result.

    Each part is the name of its site, or None for a ready tensor, and its operands' indices.
    """

    op = "slices of cat"

    def __init__(self, parts: list[tuple[Site | None, list[int]]], dim: int) -> None:
        super().__init__()
        self.dim = dim
        self.parts = [(site and str(i), indices) for i, (site, indices) in enumerate(parts)]
        for i, (site, _) in enumerate(parts):
            if site is not None:
                self.add_module(str(i), site)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"

    def forward(self, *operands: Tensor) -> Tensor:
        sites: Any = self._modules
        parts = [
            (sites.get(name), tuple([operands[i] for i in indices])) for name, indices in self.parts
        ]
        has_one_type = all(
            own[0].dtype == operands[0].dtype and (site is None or site.has_one_type(own))
            for site, own in parts
        )
        if not has_one_type or not _can_use_out():
            return torch.cat([site(*own) if site else own[0] for site, own in parts], self.dim)

        shapes = [site.result_shape(own) if site else own[0].shape for site, own in parts]
        widths = [shape[self.dim] for shape in shapes]
        shape = list(shapes[0])
        shape[self.dim] = sum(widths)
        layout = _common_layout([own[0] for _, own in parts], len(shape))
        like = operands[0]
        result = torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)
        for (site, own), out in zip(parts, result.split_with_sizes(widths, self.dim), strict=True):
            if site is not None:
                site.compute(own, out)
            elif own[0].shape == out.shape:
                out.copy_(own[0])
            else:  # copy_ might broadcast it
                raise RuntimeError(f"cat: the shapes {shapes} differ outside dimension {self.dim}")
        return result


def _common_layout(tensors: list[Tensor], rank: int) -> torch.memory_format:
    """As `torch.cat` chooses it."""
    strides = [x.stride() for x in tensors]
    if rank in (4, 5) and all(len(s) == rank and s[1] < s[-1] <= s[-2] for s in strides):
        return torch.channels_last if rank == 4 else torch.channels_last_3d
    return torch.contiguous_format
