"""Seeded random calls: their values, gradients, meta strides and stray writes.

`--draws` sets their number.
"""

import dataclasses
import functools

import formulas
import pytest
import torch
from drawing import SIZES, Drawing
from formulas import assert_matches, assert_same_gradients
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_map
from views import assert_guards_intact

import torch_naryeltwise as ne

# Each family gives the inputs that decide the type, the exact result, the op and its arguments.


def eltwise(draw):
    op = draw.choice(list(formulas.FOLDS))
    count = min(draw.count(), 5) if op in ("prod", "div") else draw.count()
    inputs = [draw.operand(zeros=op != "div") for _ in range(count)]
    return inputs, formulas.FOLDS[op](*(x.double() for x in inputs)), ne.eltwise, (inputs, op), {}


def activation_sum(draw):
    arguments = draw.operand(), draw.operand(), draw.choice(list(formulas.ACTIVATIONS.values()))[0]
    return arguments[:2], formulas.activation_sum(*arguments), ne.activation_sum, arguments, {}


def fused_sum(draw):
    terms = [draw.term(draw.operand()) for _ in range(draw.count())]
    options = {"activation": draw.choice(draw.outer), "dim": draw.dim}
    exact = formulas.fused_sum(terms, **options)
    return [term.x for term in terms], exact, ne.fused_sum, (terms,), options


def shortcut(draw):
    terms, widths = [], [size for size in SIZES if size <= 2 * draw.shape[draw.dim] + 4]
    for _ in range(draw.count()):
        terms.append(draw.term(draw.tensor(draw.shape)))
        draw.shape[draw.dim] = draw.choice(widths)
    options = {"activation": draw.choice(draw.outer), "dim": draw.dim}
    options["channels"] = draw.choice(["first", "max"])
    exact = formulas.shortcut(terms, **options)
    return [term.x for term in terms], exact, ne.shortcut, (terms,), options


def normalize_bbox(draw):
    x, last = draw.tensor(draw.shape), draw.mostly(draw.dim, range(draw.dim, len(draw.shape)))
    weight = draw.tensor(draw.shape[draw.dim : draw.choice([draw.dim, draw.dim + 1, last + 1])])
    options = {"p": draw.choice([2, 2, 1, 3]), "start_dim": draw.dim, "end_dim": last, "eps": 2**-6}
    return (
        [x],
        formulas.normalize_bbox(x, weight, **options),
        ne.normalize_bbox,
        (x, weight),
        options,
    )


FAMILIES = [eltwise, activation_sum, fused_sum, shortcut, normalize_bbox]
SHARDS = 4


def on_meta(x):
    if isinstance(x, ne.Term):
        return dataclasses.replace(x, x=on_meta(x.x), scale=on_meta(x.scale), bias=on_meta(x.bias))
    if isinstance(x, torch.Tensor):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    return x


def check(family, draw):
    inputs, exact, op, arguments, options = family(draw)
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in inputs))
    result = op(*arguments, **options)
    assert_matches(result, exact, dtype)

    meta = op(*tree_map(on_meta, arguments), **options)
    assert (meta.shape, meta.stride(), meta.dtype) == (result.shape, result.stride(), dtype)

    if draw.leaves:
        grad = draw.mostly(draw.tensor, [draw.broadcast])(result.shape, is_leaf=False)
        assert_same_gradients(result, exact, draw.leaves, grad.to(dtype).expand_as(result))

    with torch.no_grad():
        out, first = draw.guarded(result.shape, dtype), inputs[0]
        could_be_out = (first.shape, first.dtype) == (out.shape, dtype) and all(first.stride())
        if could_be_out and draw.choice([False, False, True]):
            out = first
        assert_matches(op(*arguments, **options, out=out), exact, dtype)
        assert_guards_intact(out)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("shard", range(SHARDS))
def test_random_calls(family, shard, device, pytestconfig):
    count = pytestconfig.getoption("draws") // (len(FAMILIES) * SHARDS)

    @seed(shard)
    @settings(
        max_examples=count, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    @given(st.data())
    def run(data):
        check(family, Drawing(data, device))

    run()
