"""Seeded draws of shapes, layouts, types and terms, each with guard values around its output."""

import random

import formulas
import pytest
import torch
from formulas import assert_matches, assert_same_gradients
from views import LAYOUTS, assert_guards_intact, guarded_out, randn

import torch_naryeltwise as ne

SIZES = [1, 1, 2, 3, 4, 7, 8, 8, 12, 16, 33]
TYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


class Draw(random.Random):
    def start(self, device, share_of_leaves=0):
        self.device, self.share_of_leaves, self.leaves = device, share_of_leaves, []
        self.shape = [self.choice(SIZES) for _ in range(self.randint(2, 4))]
        self.dim = self.choice([1, 1, self.randrange(len(self.shape))])
        self.dtype, self.layout = self.choice(TYPES), self.choice(list(LAYOUTS))

    def mostly(self, usual, others):
        return usual if self.random() < 0.8 else self.choice(list(others))

    def tensor(self, shape):
        dtype, layout = self.mostly(self.dtype, TYPES[:3]), self.mostly(self.layout, LAYOUTS)
        x = randn(shape, dtype, self.device, layout)
        if self.random() < self.share_of_leaves:
            self.leaves.append(x.requires_grad_())
        return x

    def broadcast(self, shape):
        return self.tensor([self.choice([1, size]) for size in shape])

    def parameter(self, shape):
        kind = self.randrange(5)
        if kind < 2:
            return [None, 0.75][kind]
        return self.broadcast(shape) if kind == 2 else self.tensor([shape[self.dim]])

    def activation(self):
        return self.choice([None, None, "relu", "silu", "tanh"])

    def term(self, x):
        if self.random() < 0.3:
            return ne.Term(x)
        scale, bias = self.parameter(x.shape), self.parameter(x.shape)
        return ne.Term(x, scale, bias, self.activation(), self.choice([1, -0.5]))

    def inputs(self):
        count = self.randint(1, 5)
        return [self.mostly(self.tensor, [self.broadcast])(self.shape) for _ in range(count)]


def eltwise(draw):
    inputs, op = draw.inputs(), draw.choice(list(formulas.FOLDS))
    exact = formulas.FOLDS[op](*(x.double() for x in inputs))
    return inputs, exact, lambda **out: ne.eltwise(inputs, op, **out)


def fused_sum(draw):
    terms = [draw.term(x) for x in draw.inputs()]
    options = {"activation": draw.activation(), "dim": draw.dim}
    exact = formulas.fused_sum(terms, **options)
    return [term.x for term in terms], exact, lambda **out: ne.fused_sum(terms, **options, **out)


def shortcut(draw):
    terms = []
    for _ in range(draw.randint(1, 5)):
        draw.shape[draw.dim] = draw.choice(SIZES)
        terms.append(draw.term(draw.tensor(draw.shape)))
    options = {"activation": draw.activation(), "dim": draw.dim}
    options["channels"] = draw.choice(["first", "max"])
    exact = formulas.shortcut(terms, **options)
    return [term.x for term in terms], exact, lambda **out: ne.shortcut(terms, **options, **out)


def normalize_bbox(draw):
    x, last = draw.tensor(draw.shape), draw.randrange(draw.dim, len(draw.shape))
    weight = draw.tensor(draw.shape[draw.dim : draw.choice([draw.dim, draw.dim + 1, last + 1])])
    options = {"p": draw.choice([1, 2, 2, 3]), "start_dim": draw.dim, "end_dim": last}
    exact = formulas.normalize_bbox(x, weight, **options)
    return [x], exact, lambda **out: ne.normalize_bbox(x, weight, **options, **out)


@pytest.mark.parametrize("family", [eltwise, fused_sum, shortcut, normalize_bbox])
@pytest.mark.parametrize("seed", range(8))
def test_random_calls(family, seed, device):
    draw = Draw(seed)
    for _ in range(50):
        draw.start(device)
        inputs, exact, call = family(draw)
        dtype = torch.cat([x.new_empty(1) for x in inputs]).dtype
        result = call()
        assert_matches(result, exact, dtype)
        out = guarded_out(result, draw.mostly(draw.layout, LAYOUTS))
        assert_matches(call(out=out), exact, dtype)
        assert_guards_intact(out)


@pytest.mark.parametrize("family", [eltwise, fused_sum, shortcut, normalize_bbox])
@pytest.mark.parametrize("seed", range(8))
def test_random_gradients(family, seed, device):
    draw = Draw(seed)
    for _ in range(50):
        draw.start(device, share_of_leaves=0.7)
        _, exact, call = family(draw)
        if draw.leaves:
            result = call()
            grad = randn(result.shape, result.dtype, device, draw.mostly(draw.layout, LAYOUTS))
            assert_same_gradients(result, exact, draw.leaves, grad)
