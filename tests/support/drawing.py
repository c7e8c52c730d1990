"""Hypothesis's draws of shapes, strides, offsets, types and terms.

Values are eighths, so sums are exact in float32. Ties and kinks are then common, and a float64
formula takes the same side of each.
"""

import math

import torch
from hypothesis import strategies as st
from views import GUARD

import torch_naryeltwise as ne

SIZES = [1, 1, 1, 2, 2, 3, 3, 4, 4, 5, 7, 7, 8, 8, 8, 12, 16, 16, 19, 24, 33, 64, 130, 257]
MOST_ELEMENTS = 40_000
TYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
PIECEWISE_LINEAR = [None, "relu", "relu6"]
SMOOTH = [None, "silu", "tanh", "mish", "gelu", "sigmoid"]


class Drawing:
    def __init__(self, data, device):
        self.draw, self.device, self.leaves = data.draw, device, []
        self.generator = torch.Generator().manual_seed(self.draw(st.integers(0, 2**16)))
        self.shape = []
        for _ in range(self.choice([4, 4, 4, 3, 3, 2, 2, 1, 5, 6])):
            room = MOST_ELEMENTS // math.prod(self.shape)
            self.shape.append(self.choice([size for size in SIZES if size <= room]))
        self.dim = self.mostly(min(1, len(self.shape) - 1), range(len(self.shape)))
        if self.choice(range(40)) == 39:
            self.shape[self.choice(range(len(self.shape)))] = 0
        self.dtype, self.layout = self.choice(TYPES), self.new_layout()
        self.inner, self.outer = self.choice(
            [(PIECEWISE_LINEAR, PIECEWISE_LINEAR + SMOOTH), (PIECEWISE_LINEAR + SMOOTH, SMOOTH)]
        )

    def choice(self, options):
        return options[self.draw(st.integers(0, len(options) - 1))]

    def mostly(self, usual, others):
        return self.choice(others) if self.choice(range(5)) == 4 else usual

    def new_layout(self):
        """The dimensions from the innermost, each one's padding, a step, and an offset."""
        dims = list(reversed(range(len(self.shape))))
        order = self.choice([dims, sorted(dims, key=lambda d: d != 1), None])
        paddings = [0] * len(dims)
        paddings[self.choice(dims)] = self.choice([0, 0, 0, 1, 3, 4, 8])
        step, offset = self.choice([1] * 9 + [2]), self.choice([0] * 6 + [8, 4, 2, 1])
        return order or self.draw(st.permutations(dims)), paddings, step, offset

    def guarded(self, shape, dtype):
        """A view in a storage full of guard values. A lower rank takes the last dimensions."""
        order, paddings, span, offset = self.mostly(self.layout, [None]) or self.new_layout()
        strides, missing = [0] * len(shape), len(order) - len(shape)
        for dim in (dim for dim in order if dim >= missing):
            strides[dim - missing] = span
            span *= max(shape[dim - missing], 1) + paddings[dim]
        storage = torch.full((32 + offset + span + 32,), GUARD, dtype=dtype, device=self.device)
        return storage.as_strided(shape, strides, 32 + offset)

    def tensor(self, shape, zeros=True, is_leaf=True):
        values = torch.randint(-16, 17, shape, generator=self.generator) / 8
        x = self.guarded(shape, self.mostly(self.dtype, TYPES[:3]))
        x.copy_(values if zeros else values.where(values != 0, 1))
        return self.maybe_leaf(x) if is_leaf else x

    def broadcast(self, shape, is_leaf=True, **options):
        x = self.tensor([self.choice([size, 1]) for size in shape], is_leaf=False, **options)
        # The view is the leaf: expand's own backward would add up rounded gradients.
        x = x.expand(shape) if self.choice([False, False, True]) else x
        return self.maybe_leaf(x) if is_leaf else x

    def maybe_leaf(self, x):
        if self.choice([True, True, False]):
            self.leaves.append(x.requires_grad_())
        return x

    def operand(self, **options):
        return self.mostly(self.tensor, [self.broadcast])(self.shape, **options)

    def count(self):
        is_small = math.prod(self.shape) < 2000
        return self.choice([1, 2, 2, 3, 4] * 6 + [5, 6, 7, 9] + [17, 32, 33, 40] * is_small)

    def factor(self, shape):
        kind = self.choice(range(5))
        if kind < 2:
            return [None, 0.75][kind]
        return self.broadcast(shape) if kind == 2 else self.tensor([shape[self.dim]])

    def term(self, x):
        if self.choice([True, False, False]):
            return ne.Term(x)
        scale, bias = self.factor(x.shape), self.factor(x.shape)
        return ne.Term(x, scale, bias, self.mostly(None, self.inner), self.mostly(1, [-0.5]))
