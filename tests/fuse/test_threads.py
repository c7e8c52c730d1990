"""`fuse` and `torch.load` beside other threads, beside each other, and under interruptions."""

import cProfile
import gc
import io
import itertools
import os
import pstats
import signal
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from fusing import Parts, assert_alike, images, sums_in, with_block
from torch import nn

import torch_naryeltwise as ne
from torch_naryeltwise._fusion.eager import graph


def shared_state():
    namespaces = [dict(vars(owner)) for owner in (nn.Module, torch, torch.Tensor, nn.functional)]
    callables = [{k: v for k, v in names.items() if callable(v)} for names in namespaces]
    return callables, torch._C._len_torch_function_stack(), sys.getprofile()


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def traced(m, x):
    return m.block(m.bn(x).relu().view(x.shape))


def untraced(m, x):
    return m.block(x) if x.sum() > 0 else -m.block(x)


def test_beside_other_threads_and_each_other(frequent_switches):
    models, x, stop = [with_block(traced), with_block(untraced)], images(), threading.Event()
    other, draws = with_block(traced), []
    with zipfile.ZipFile(Path(__file__).parents[1] / "data/format1.zip") as archive:
        released = archive.read("EverySite/whole.pt")
    for model in models:
        model.register_buffer("steps", torch.zeros(1))
        model.calls = 0

    def work_elsewhere():
        while not stop.is_set():
            other(x).sum().backward()
            draws.append(torch.rand(1, dtype=torch.double).item())
            for model in models:
                model.calls += 1
                model.steps += 1

    def fuse_and_load(model):
        torch.save(ne.fuse(model, (x,)), file := io.BytesIO())
        torch.load(io.BytesIO(released), weights_only=False)
        return torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    fuse_and_load(models[0])  # This imports what the first call needs.
    before = shared_state()
    with ThreadPoolExecutor(4) as pool:
        bystander = pool.submit(work_elsewhere)
        try:
            results = list(pool.map(fuse_and_load, models * 4))
        finally:
            stop.set()
        bystander.result()
    assert shared_state() == before
    assert len(set(draws)) == len(draws) > 0
    for fused, model in zip(results, models * 4, strict=True):
        assert model.calls == model.steps == len(draws)
        assert_alike(fused, model, x)
        assert sums_in(fused, x) >= 1


def test_threads_share_a_fused_model(frequent_switches, device):
    model = with_block(traced).to(device)
    fused = ne.fuse(model, (images(device),))
    inputs = [images(device, batch=1 + i % 3) for i in range(24)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: fused(x=x), inputs))
    for x, result in zip(inputs, results, strict=True):
        assert torch.equal(result, fused(x))
    assert "fell back" not in ne.explain(fused)


def interrupter(calls, limit):
    """A trace function that interrupts as Python enters the frame with this number."""

    def interrupt(frame, event, argument):
        if next(calls) == limit:
            raise KeyboardInterrupt

    return interrupt


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("function", [traced, untraced])
def test_an_interrupt_anywhere_leaves_nothing_behind(function):
    model, x = with_block(function), images()
    fused = ne.fuse(model, (x,))
    before, tracer, interrupts = shared_state(), sys.gettrace(), 0
    for limit in itertools.count(1, 157):
        fused.bn.eps = model.bn.eps = 1e-5 * limit
        sys.settrace(interrupter(calls := itertools.count(), limit))
        try:
            ne.fuse(model, (x,))(x=x)
        except KeyboardInterrupt:
            interrupts += 1
        finally:
            sys.settrace(tracer)
        assert shared_state() == before
        assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        if next(calls) <= limit:
            break
    assert interrupts > 20
    assert_alike(fused, model, x)


def test_an_interrupt_in_any_frame_of_a_call_leaves_gradients_on():
    fused, x, tracer = ne.fuse(with_block(traced), (images(),)), images(), sys.gettrace()
    for limit in itertools.count():
        sys.settrace(interrupter(calls := itertools.count(), limit))
        try:
            fused(x)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        assert torch.is_grad_enabled()
        if next(calls) <= limit:
            break
    assert limit > 10


def test_a_profiler_keeps_running():
    model, x, profile = with_block(traced), images(), cProfile.Profile()
    profile.runcall(lambda: (ne.fuse(model, (x,)), images()))
    assert "images" in pstats.Stats(profile).get_stats_profile().func_profiles


def test_finalizers_and_signal_handlers_run_whole_in_a_trace():
    events = []

    class Cyclic:
        def __del__(self):
            self.is_gone = events.append("finalizer")

    def function(m, x):
        y = m.bn(x).relu()
        return y + len([[] for _ in range(300_000)])

    def handler(number, frame):
        handler.has_run = events.append("signal")

    model, x = Parts(function), images()
    fused, previous = ne.fuse(model, (x,)), signal.signal(signal.SIGVTALRM, handler)
    gc.collect()
    cyclic = Cyclic()
    cyclic.itself = cyclic
    del cyclic
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)
    try:
        assert sums_in(fused, x=x) == 1
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert sorted(events) == ["finalizer", "signal"]


def test_another_librarys_collector_callback_does_not_stop_a_trace():
    last_phase, thresholds = None, gc.get_threshold()

    def callback(phase, _):
        nonlocal last_phase
        last_phase = phase

    model, x = Parts(lambda m, x: m.bn(x).relu() + len([[] for _ in range(1000)])), images()
    gc.callbacks.append(callback)
    gc.set_threshold(5, 10**6, 10**6)
    try:
        assert sums_in(ne.fuse(model, (x,)), x=x) == 1
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(callback)
    assert last_phase == "stop"


@pytest.mark.parametrize("error", [TimeoutError, RuntimeError])
@pytest.mark.parametrize("is_traced_anew", [False, True])
def test_an_error_from_a_signal_handler_reaches_the_caller(error, is_traced_anew):
    def handler(*_):
        raise error("out of time")

    def function(m, x):
        for _ in range(60):
            x = m.block(x).tanh()
        return x

    x = images(batch=64, side=32)
    fused, previous = (
        ne.fuse(with_block(function), (x[:1],)),
        signal.signal(signal.SIGALRM, handler),
    )
    try:
        with pytest.raises(error, match="out of time"):
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            fused(x=x) if is_traced_anew else fused(x)
            signal.setitimer(signal.ITIMER_REAL, 0)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert sums_in(fused, x[:1]) == 60 and "fell back" not in ne.explain(fused)


def at_a_prompt(action):
    """A debugger runs what its user types inside a trace function, where Python sends no events."""
    results, tracer = [], sys.gettrace()
    sys.settrace(lambda *event: results.append(action()))
    try:
        (lambda: None)()
    finally:
        sys.settrace(tracer)
    return results[0]


def test_a_trace_at_a_debuggers_prompt_misses_no_hook():
    model, x, calls = with_block(traced), images(), []
    first, second = at_a_prompt(lambda: ne.fuse(model, (x,))), ne.fuse(model, (x,))
    at_a_prompt(lambda: [second(x=x) for _ in range(30)])
    for fused in (first, second):
        assert sums_in(fused, x) == sums_in(fused, x=x) == 2
        fused.bn.register_forward_hook(lambda *_: calls.append(None))
        fused(x), fused(x=x)
    assert len(calls) == 4


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_fork_while_another_thread_traces(monkeypatch):
    fused, x = ne.fuse(Parts(lambda m, x: (x * 2 + 1).relu()), (images(),)), images()
    is_tracing, has_forked, trace = threading.Event(), threading.Event(), graph.trace

    def slow_trace(*call):
        monkeypatch.undo(), is_tracing.set(), has_forked.wait()
        return trace(*call)

    monkeypatch.setattr(graph, "trace", slow_trace)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(fused, x=x)
        is_tracing.wait()
        if (child := os.fork()) == 0:
            signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(20)
            os._exit(10 + sums_in(fused, x=x))
        has_forked.set()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 11
