"""Models that change something, or draw numbers, in each call."""

import collections
import functools
import itertools
import operator
import random
import time
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fusing import (
    C,
    Parts,
    assert_alike,
    assert_same_answers,
    fuse_and_check,
    images,
    kernels_of,
    sums_in,
    with_block,
)
from torch import nn

import torch_naryeltwise as ne

CALLS = 0


def count_in_a_global(m, x):
    global CALLS
    CALLS += 1
    return m.block(x)


def effects():
    """Functions with an effect outside the model, each with a count of those effects."""
    outside, table, record, calls = [], {"calls": 0}, types.SimpleNamespace(calls=0), 0
    counter, array, append = itertools.count(), np.zeros(1), outside.append

    def extend(m, x):
        alias = outside
        alias += (1,)
        return m.block(x)

    tally, lists = collections.Counter(calls=5), collections.defaultdict(list)

    def count_in_a_counter(m, x):
        tally["calls"] += 1
        return m.block(x)

    def store(m, x):
        table["calls"] += 1
        return m.block(x)

    def assign(m, x):
        record.calls += 1
        return m.block(x)

    class Step:
        def __init__(self, counted):
            counted.calls += 1

    class Tally:
        def __init__(self, calls):
            self.calls = calls

    again = Tally(0)

    def rebind(m, x):
        nonlocal calls
        calls += 1
        return m.block(x)

    def fill(m, x):
        array[0] += 1
        return m.block(x)

    return [
        (lambda m, x: (y := m.block(x), outside.append(y))[0], outside.__len__),
        (lambda m, x: (m.block(x), append(1))[0], outside.__len__),
        (lambda m, x: (m.block(x), next(counter))[0], lambda: int(repr(counter)[6:-1])),
        (extend, outside.__len__),
        (lambda m, x: (m.block(x), list(map(outside.append, [1])))[0], outside.__len__),
        (lambda m, x: (m.block(x), list(filter(append, [1])))[0], outside.__len__),
        (lambda m, x: (m.block(x), functools.partial(append, 1)())[0], outside.__len__),
        (lambda m, x: (m.block(x), sorted([1], key=append))[0], outside.__len__),
        (lambda m, x: (m.block(x), [*itertools.starmap(append, [[1]])])[0], outside.__len__),
        (
            lambda m, x: (m.block(x), operator.methodcaller("append", 1)(outside))[0],
            outside.__len__,
        ),
        (lambda m, x: (m.block(x), operator.iadd(outside, [1]))[0], outside.__len__),
        (lambda m, x: (m.block(x), outside.__iadd__([1]))[0], outside.__len__),
        (store, lambda: table["calls"]),
        (count_in_a_counter, tally.total),
        (lambda m, x: (lists["new"].append(1), m.block(x))[1], lambda: len(lists.get("new", ()))),
        (assign, lambda: record.calls),
        (lambda m, x: (m.block(x), Step(record))[0], lambda: record.calls),
        (lambda m, x: (m.block(x), again.__init__(again.calls + 1))[0], lambda: again.calls),
        (rebind, lambda: calls),
        (fill, lambda: array[0]),
        (count_in_a_global, lambda: CALLS),
    ]


@pytest.mark.parametrize("function, count", effects())
def test_an_effect_happens_once_in_each_call(function, count):
    before = count()
    fused = ne.fuse(with_block(function), (images(),))
    assert count() == before + 1
    assert sums_in(fused, images()) == sums_in(fused, x=images(batch=3)) == 1
    assert count() == before + 3


def test_printing_happens_once_in_each_call(capsys):
    fused = ne.fuse(with_block(lambda m, x: (print(x.size(0)), m.block(x))[1]), (images(),))
    fused(images(batch=3))
    assert capsys.readouterr().out == "2\n3\n"


@pytest.mark.parametrize(
    "draw",
    [
        lambda: random.random(),
        lambda: random.uniform(0, 1),
        lambda: np.random.rand(),
        lambda: functools.partial(random.random)(),
        lambda: next(iter(random.random, None)),
        lambda: random.random.__call__(),
        lambda: collections.defaultdict(random.random)[0],
        lambda: time.perf_counter() % 1,
        lambda: F.dropout(torch.ones(C, 6, 7), 0.5),
    ],
)
def test_a_draw_is_new_in_each_call(draw):
    fused, x = ne.fuse(with_block(lambda m, x: m.block(x) + draw()), (images(),)), images()
    assert not torch.equal(fused(x), fused(x)) and sums_in(fused, x) == 1


SOURCES = {
    "iterator": (lambda: iter([*range(1, 9)]), next),
    "iterator in a tuple": (lambda: (enumerate("abcdefgh", 1),), lambda held: next(held[0])[0]),
    "count": (lambda: itertools.count(1), next),
    "NumPy's generator": (lambda: np.random.default_rng(0), lambda numbers: numbers.random()),
    "NumPy's older one": (lambda: np.random.RandomState(0), lambda numbers: numbers.rand()),
    "bytes": (lambda: bytearray(range(1, 9)), lambda held: held.pop()),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", SOURCES)
def test_the_example_uses_nothing_up(name):
    make, take = SOURCES[name]
    model = with_block(lambda m, x: m.block(x) * take(m.source), source=make())
    fused = ne.fuse(model, (images(),))
    for _ in range(3):
        assert_alike(fused, model, images())


def test_an_observer_does_not_keep_the_example():
    model, x = with_block(lambda m, x: m.observer(m.block(x))), images()
    model.observer = torch.ao.quantization.FusedMovingAvgObsFakeQuantize().eval()
    model(x)
    fused = ne.fuse(model, (x * 100,))
    torch.testing.assert_close(fused.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_list_among_the_arguments_is_changed_as_the_model_changes_it():
    def function(m, xs):
        xs.append(m.block(xs.pop(0)))
        return xs

    model, x = with_block(function), images()
    fused, given = ne.fuse(model, ([x, x + 1],)), [x, x + 1]
    assert fused(given) is given
    torch.testing.assert_close(given, model([x, x + 1]))


def test_a_weight_that_the_call_writes():
    def function(m, k):
        m.a.weight.copy_(k)
        return m.bn(m.a(m.shift))

    model = Parts(function).requires_grad_(False)
    fused = ne.fuse(model, (torch.randn(C, C, 3, 3),))
    assert torch.equal(fused.a.weight, model.a.weight)
    assert_alike(fused, model, torch.randn(C, C, 3, 3))


def test_an_input_is_written_once_though_a_graph_stops_halfway():
    def function(m, x):
        y = m.bn(x.mul_(2)).relu()
        return y if y.size(0) == 2 else -y

    fuse_and_check(Parts(function))


def count_in_a_buffer(m, x):
    m.shift += 1
    return m.block(x) + m.shift


def remember(m, x):
    m.last = m.block(x)
    return m.last + x


def count_through_data(m, x):
    m.shift.data.add_(1)
    return m.block(x) + m.shift


def count_in_an_attribute(m, x):
    m.calls = getattr(m, "calls", 0) + 1
    return m.block(x) * m.calls


def keep_history(m, x):
    m.notes.frames.append(m.block(x))
    return sum(m.notes.frames)


def assign_data(m, x):
    y = m.block(x)
    y.data = y.data * (2 if m.training else 3)
    return y


def ask_for_autocast(m, x):
    return m.block(x) * (2 if torch.is_autocast_enabled("cpu") else 1)


def ask_for_the_type(m, x):
    y = m.block(x)
    return y if y.dtype is torch.bfloat16 else -y


def add_noise(m, x):
    return m.block(x) + torch.rand(1)


def leave_autocast(m, x):
    y = m.block(x)
    with torch.autocast("cpu", enabled=False):
        return m.a(y.float())


@pytest.mark.parametrize(
    "function",
    [
        count_in_a_buffer,
        count_through_data,
        count_in_an_attribute,
        keep_history,
        remember,
        assign_data,
        ask_for_autocast,
        ask_for_the_type,
        add_noise,
        leave_autocast,
    ],
)
def test_what_a_trace_would_lose(function):
    model, x = with_block(function), images()
    model.notes = types.SimpleNamespace(frames=collections.deque(maxlen=4))
    fused = ne.fuse(model, (images(),))
    assert kernels_of(fused, x)["fused_sum"] == 1
    model(x)
    for seed in range(2):
        x, results = images(), []
        for contender in (fused, model):
            torch.manual_seed(seed)
            with torch.autocast("cpu", torch.bfloat16):
                results.append(contender(x))
        torch.testing.assert_close(*results, rtol=0.03, atol=0.03)


@pytest.mark.parametrize("training", [False, True])
def test_the_packages_own_norms_in_a_model(training):
    def function(m, x):
        state = m.bn.running_mean, m.bn.running_var, m.bn.weight, m.bn.bias
        y = ne.batch_norm(x, *state, training, activation="relu", residual=x)
        return (m.bn2(ne.add_layer_norm(y, x, x.shape[-1])[0]) + x).relu()

    model, x = Parts(function), images()
    fused = ne.fuse(model, (x,))
    fused.load_state_dict(model.state_dict())
    for side in (6, 6, 9):
        x = images(side=side)
        with torch.no_grad():
            torch.testing.assert_close(fused(x), model(x))
        torch.testing.assert_close(fused.bn.running_var, model.bn.running_var)


class Anchored(nn.Module):
    """Keeps a grid for the last width, as a detector's head does."""

    def __init__(self):
        super().__init__()
        self.width, self.grid, self.fillings = None, None, 0
        self.eval()

    def forward(self, x):
        if self.width != x.shape[-1]:
            self.grid = torch.arange(x.shape[-1], device=x.device) * 0.5
            self.width, self.fillings = x.shape[-1], self.fillings + 1
        return ((x + self.grid) * 2).relu()


def test_a_cache_in_an_attribute_stops_a_trace_only_while_it_is_filled():
    model = Anchored()
    fused = ne.fuse(model, (torch.randn(2, 5),))
    assert fused.fillings == 0
    for width, calls in [(5, 3), (7, 10)]:
        for _ in range(calls):
            x = torch.randn(2, width)
            assert_same_answers(fused, model, x)
            model(x)
        assert sums_in(fused, x) == 1
        assert (fused.width, fused.fillings) == (model.width, model.fillings)


def test_a_cache_that_keeps_changing_is_not_traced_each_time():
    fused = ne.fuse(Anchored(), (torch.randn(2, 5),))
    for width in [5, 5, 5, 7, 7, 7] * 20:
        fused(torch.randn(2, width))
    assert "too often" not in ne.explain(fused)


def test_an_assignment_to_an_object_that_is_no_module_always_counts():
    class Tally:
        large = 0

        def note(self, x):
            if x.shape[0] > 2:
                self.large = self.large + 1

    fused = ne.fuse(Parts(lambda m, x: (m.tally.note(x), x * 2 + 1)[1], tally=Tally()), (images(),))
    fused(images(batch=3))
    assert fused.tally.large == 1
    assert "traced by Dynamo" in ne.explain(fused)
