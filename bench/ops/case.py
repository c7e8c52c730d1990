"""What a benchmark case is, and the parts that the workload and the sweep build theirs from.

A peer gets its fastest spelling, so eager works in place and has several spellings of batch norm.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_naryeltwise as ne

Formula = Callable[..., Tensor]
f16, bf16, f32 = torch.float16, torch.bfloat16, torch.float32
NCHW, NHWC = False, True


@dataclass(frozen=True)
class Maker:
    """Makes a case's random operands."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool
    device: str

    def tensor(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, dtype=dtype or self.dtype, device=self.device)

    def map(self, channels: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
        x = self.tensor(self.shape[0], channels or self.shape[1], *self.shape[2:], dtype=dtype)
        return x.contiguous(memory_format=torch.channels_last) if self.channels_last else x

    def maps(self, count: int) -> list[Tensor]:
        return [self.map() for _ in range(count)]

    def vector(self, dtype: torch.dtype = f32) -> Tensor:
        return self.tensor(self.shape[1], dtype=dtype)

    def gate(self) -> Tensor:
        return self.tensor(*self.shape[:2], 1, 1)

    def norm(self) -> "BatchNorm":
        return BatchNorm(self.map(), self.vector(), self.vector())


class BatchNorm:
    """A map with a float32 scale and bias, and the ready forms of them that the peers take."""

    def __init__(self, x: Tensor, scale: Tensor, bias: Tensor) -> None:
        self.x, self.scale, self.bias = x, scale, bias
        self.mean, self.variance = torch.zeros_like(scale), torch.full_like(scale, 1 - 1e-5)
        self.own_scale, self.own_bias = (v.to(x.dtype).view(-1, 1, 1) for v in (scale, bias))

    def term(self) -> ne.Term:
        return ne.Term(self.x, self.scale, self.bias)

    def by_batch_norm(self) -> Tensor:
        return F.batch_norm(self.x, self.mean, self.variance, self.scale, self.bias)

    def by_addcmul(self) -> Tensor:
        return torch.addcmul(self.own_bias, self.x, self.own_scale)


Operand = Tensor | BatchNorm


@dataclass(frozen=True)
class Case:
    name: str
    sample: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool
    batch: int  # moves at least 250 MB
    operands: Callable[[Maker], Sequence[Operand]]
    ours: Formula
    eager: Sequence[Formula]  # the last one is also what Inductor compiles

    def batch_on(self, device: str) -> int:
        return max(self.batch // 16, 1) if device == "cpu" else self.batch

    def make(self, batch: int, device: str) -> Sequence[Operand]:
        return self.operands(Maker((batch, *self.sample), self.dtype, self.channels_last, device))


def with_norms(formula: Callable[..., Tensor]) -> list[Formula]:
    """The formula, which takes each batch norm's result, with either spelling of batch norm."""

    def spelt(apply: Callable[[BatchNorm], Tensor]) -> Formula:
        return lambda *operands: formula(
            *(apply(x) if isinstance(x, BatchNorm) else x for x in operands)
        )

    return [spelt(BatchNorm.by_batch_norm), spelt(BatchNorm.by_addcmul)]


def fused(activation: str) -> Formula:
    return lambda *operands: ne.fused_sum(
        [x.term() if isinstance(x, BatchNorm) else x for x in operands], activation=activation
    )


def add_into_first(*maps: Tensor) -> Tensor:
    return reduce(Tensor.add_, maps)


def l2_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.normalize(x).mul_(weight.view(-1, 1, 1))


relu_of_sum = with_norms(lambda *maps: add_into_first(*maps).relu_())
