"""Seeded random calls: their values, gradients, meta strides and stray writes.

`--draws` sets their number.
"""

import dataclasses
import functools

import formulas
import pytest
import torch
from drawing import SIZES, SMOOTH, Drawing
from formulas import assert_matches, assert_same_gradients
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_map
from views import assert_guards_intact

import torch_naryeltwise as ne

pytestmark = pytest.mark.kernels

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


def optional_tensors(draw, count, shape):
    return [draw.tensor(shape) if draw.choice([True, True, False]) else None for _ in range(count)]


def channel_norm(draw):
    """Its values are no eighths, so at a kink the formula could take the other side."""
    if len(draw.shape) == 1:
        draw.shape.append(5)
        draw.layout = draw.new_layout()
    shape = draw.shape
    x, parameters = draw.tensor(shape), optional_tensors(draw, 2, shape[1:2])
    residual = draw.choice([None, draw.tensor, draw.tensor, draw.broadcast])
    options = {"activation": draw.choice(SMOOTH), "sum_activation": draw.mostly(None, SMOOTH)}
    options |= {"residual": residual and residual(shape), "eps": 2**-4}
    groups = draw.choice([0, 0, *(n for n in (1, 2, 4, shape[1]) if n and shape[1] % n == 0)])
    if groups and x.numel() != groups:
        name, arguments = "group_norm", (x, groups, *parameters)
    else:
        mean, variance = (draw.tensor(shape[1:2], is_leaf=False).abs_() for _ in range(2))
        training = x.numel() != shape[1] and draw.choice([True, True, False])
        name, arguments = "batch_norm", (x, mean, variance, *parameters, training)
    inputs = [x, options["residual"]] if residual else [x]
    return (
        inputs,
        getattr(formulas, name)(*arguments, **options),
        getattr(ne, name),
        arguments,
        options,
    )


def row_norm(draw):
    name, row = draw.choice(["layer_norm", "rms_norm"]), draw.shape[draw.mostly(-1, [draw.dim]) :]
    inputs, parameters = (
        [draw.tensor(draw.shape)],
        optional_tensors(draw, 1 + ("layer" in name), row),
    )
    arguments, options = (row, *parameters), {"eps": 2**-4}
    if draw.choice([False, True]):
        return (
            inputs,
            getattr(formulas, name)(*inputs, *arguments, **options),
            getattr(ne, name),
            (*inputs, *arguments),
            options,
        )

    def both(m):
        def call(x, residual, *rest, **options):
            return torch.cat(getattr(m, f"add_{name}")(x, residual, *rest, **options))

        return call

    inputs.append(draw.tensor(draw.shape))
    arguments = *inputs, *arguments
    return inputs, both(formulas)(*arguments, **options), both(ne), arguments, options


NORMS = [channel_norm, row_norm]
FAMILIES = [eltwise, activation_sum, fused_sum, shortcut, normalize_bbox, *NORMS]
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

    meta = op(*tree_map(on_meta, arguments), **tree_map(on_meta, options))
    assert (meta.shape, meta.stride(), meta.dtype) == (result.shape, result.stride(), dtype)

    if draw.leaves:
        grad = draw.mostly(draw.tensor, [draw.broadcast])(result.shape, is_leaf=False)
        assert_same_gradients(result, exact, draw.leaves, grad.to(dtype).expand_as(result))

    if family in NORMS:
        return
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
