"""Runs training steps through the back end and in eager PyTorch, and compares what they leave."""

import copy
import logging
import re
from collections import Counter
from contextlib import contextmanager, nullcontext

import torch
from fusing import order_of
from torch.utils._pytree import tree_leaves


@contextmanager
def logged_tables():
    """Gives a list that receives the back end's table of each graph."""
    logger, handler, tables = logging.getLogger("torch_naryeltwise"), logging.Handler(), []
    handler.emit = lambda record: tables.append(record.getMessage())
    logger.addHandler(handler), logger.setLevel(logging.INFO)
    try:
        yield tables
    finally:
        logger.removeHandler(handler), logger.setLevel(logging.NOTSET)


def sites_in(tables):
    """How often each of this package's ops was put into the graphs."""
    counts = Counter()
    for table in (x for x in tables if "skipped" in x):
        for count, name in re.findall(r"[(,] ?(\d+) (?!skipped)(\w+)", table.splitlines()[-1]):
            counts[name] += int(count)
    return dict(counts)


def compiled_copy(model, **options):
    torch.compiler.reset()
    twin = copy.deepcopy(model)
    twin.compile(backend="naryeltwise", **options)
    return twin


def step(model, x, context=nullcontext):
    """The outputs, gradients and buffers after one step, and the next random number."""
    torch.manual_seed(1)
    model.zero_grad()
    x = x.detach().clone().requires_grad_()
    with context(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        outputs = tree_leaves(model(x * 1))
        drawn = torch.rand((), device=x.device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        ramps = [torch.arange(y.numel(), device=y.device).view(y.shape).sin() for y in outputs]
        loss = sum((y * ramp).sum() for y, ramp in zip(outputs, ramps, strict=True))
        if loss.requires_grad:
            loss.backward()
    found = {f"output {i}": y for i, y in enumerate(outputs)} | {"x": x.grad, "drawn": drawn}
    found |= {name: parameter.grad for name, parameter in model.named_parameters()}
    return found | {name: buffer.clone() for name, buffer in model.named_buffers()}


def assert_same_step(found, expected, tolerance):
    """By the norm of the error. A gradient that cancels to 0 is held to the size of the others."""
    assert [k for k in found if found[k] is None] == [k for k in expected if expected[k] is None]
    sizes = {k: float(v.detach().double().norm()) for k, v in expected.items() if v is not None}
    for name, size in sizes.items():
        ours, theirs = found[name], expected[name]
        assert (ours.shape, ours.requires_grad) == (theirs.shape, theirs.requires_grad), name
        error = float((ours.detach().double() - theirs.detach()).norm())
        assert error <= tolerance * max(size, 0.1 * sizes.get("x", 0)), (name, error, size)


def assert_same_types(found, expected):
    for name in (name for name in expected if expected[name] is not None):
        assert found[name].dtype == expected[name].dtype, name
        if name.startswith("output"):
            assert order_of(found[name]) == order_of(expected[name]), name


def check_training(model, *inputs, is_random=False, **options):
    """Returns the sites of the graphs. A float64 model would draw other numbers."""
    twin, eager = compiled_copy(model, **options), copy.deepcopy(model)
    exact = copy.deepcopy(model).double()
    with logged_tables() as tables:
        for x in inputs:
            found, plain = step(twin, x), step(eager, x)
            assert_same_types(found, plain)
            assert_same_step(found, plain if is_random else step(exact, x.double()), 2e-5)
    return sites_in(tables)


def check_autocast(model, x, dtype=torch.bfloat16):
    """The types are eager's, and the values are within the rounding of the half type."""
    twin, eager = compiled_copy(model), copy.deepcopy(model)
    with logged_tables() as tables:
        found, plain = (
            step(m, x, lambda: torch.autocast(x.device.type, dtype)) for m in (twin, eager)
        )
    assert_same_types(found, plain)
    # One element on the other side of a kink changes a gradient far more than it does an output.
    assert_same_step(found, plain, 0.2)
    assert_same_step({"y": found["output 0"]}, {"y": plain["output 0"]}, 3 * torch.finfo(dtype).eps)
    return sites_in(tables)
