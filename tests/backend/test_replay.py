"""`mode="reduce-overhead"`: each loop runs on a compiled model and on an eager one, and must leave
the same. The CPU's cases run on an emulation of CUDA graphs."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from compiling import compiled_copy, logged_tables
from fusing import C, Parts, assert_same_answers, images
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from torch_naryeltwise._fusion.replay.gpu import gpu_of

MODE = {"mode": "reduce-overhead"}


def trunk(m, x):
    y = m.relu(m.bn(m.a(x)) + x)
    return m.c(F.silu(m.bn2(m.b(y))))


def loss_of(y):
    return (y * torch.arange(y.numel(), device=y.device).view(y.shape).sin()).mean()


def state_of(model):
    gradients = {name: x.grad for name, x in model.named_parameters()}
    return copy.deepcopy((gradients, model.state_dict()))


def compare(function, loop, device, *, is_exact=True, tolerance=1e-4, **parts):
    """`loop(model, draw)` yields what it sees. Random draws and autocast need eager's own type."""
    model = Parts(function, **parts).to(device).train()
    twin, seen = compiled_copy(model, **MODE), []
    for contender in (twin, model.double() if is_exact else model):
        data = torch.Generator().manual_seed(0)

        def draw(batch=4, contender=contender, data=data):
            return torch.randn(batch, C, 6, 7, generator=data).to(contender.gamma)

        torch.manual_seed(1)
        with logged_tables() as tables:
            found = [(value, state_of(contender)) for value in loop(contender, draw)]
        seen.append(tree_map_only(torch.Tensor, lambda x: x.detach().double(), found))
        seen.append("\n".join(tables))
    torch.testing.assert_close(seen[0], seen[2], rtol=tolerance, atol=tolerance)
    return seen[1]


def steps(model, draw, sizes=(4,) * 5):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for size in sizes:
        optimizer.zero_grad()
        loss_of(y := model(draw(size))).backward()
        optimizer.step()
        yield y, model.a.weight.grad  # These must still be whole at the end.


def test_five_steps_that_span_the_capture(device, launched):
    assert "1 replayed from CUDA graphs" in compare(trunk, steps, device)
    assert len(launched) == 8


def accumulation(model, draw):
    for _ in range(4):
        loss_of(model(draw())).backward()
        yield


def two_forward_passes(model, draw):
    for _ in range(3):
        first, second = model(draw()), model(draw())
        loss_of(first * second).backward()
        yield first, second


def retained(model, draw):
    for keeps in (False, True, False, True):
        loss = loss_of(model(draw()))
        if keeps:
            yield torch.autograd.grad(loss, model.b.weight, retain_graph=True)
        loss.backward()
        yield


def retained_late(model, draw):
    yield from accumulation(model, draw)
    y = model(draw())
    y.sum().backward(retain_graph=True), loss_of(y).backward(retain_graph=True)
    model(draw())
    loss_of(y).backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss_of(y).backward()
    yield


def dropped(model, draw):
    for step in range(6):
        model(draw())
        if step > 2:
            loss_of(model(draw())).backward()
        yield


def thawed(model, draw):
    for step in range(6):
        model.a.requires_grad_(step >= 3)
        loss_of(model(draw())).backward()
        yield


def penalised(model, draw):
    for step in range(5):
        x = draw().requires_grad_()
        loss = loss_of(model(x * 2).tanh())
        if step == 3:
            loss = loss + 100 * torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        loss.backward()
        yield x.grad


def epochs(model, draw):
    for _ in range(3):
        yield from steps(model.train(), draw, (4, 4, 4, 3))
        with torch.no_grad():
            yield [model.eval()(draw(size)) for size in (6, 6, 2)]


def written_results(model, draw):
    for _ in range(3):
        loss_of(model(draw()).relu_()).backward()
        yield


def stale_weights(model, draw):
    yield from accumulation(model, draw)
    loss = loss_of(model(draw()))
    with torch.no_grad():
        model.b.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def moved_weights(model, draw):
    for _ in range(2):
        yield from accumulation(model, draw)
        model.b.weight.data = model.b.weight.data * 2


def checkpointed_outside(model, draw):
    yield from accumulation(model, draw)
    for is_reentrant in (False, True):
        loss_of(checkpoint(model, draw().requires_grad_(), use_reentrant=is_reentrant)).backward()
        yield


def hooked(model, draw):
    seen = []
    model.b.weight.register_hook(lambda grad: seen.append(grad) or 2 * grad)
    yield from accumulation(model, draw)
    yield seen


def chosen_inputs(model, draw):
    yield from accumulation(model, draw)
    loss = loss_of(model(draw()))
    with torch.no_grad():
        model.b.weight.mul_(2)
    loss.backward(inputs=[model.c.weight])
    yield


LOOPS = [
    chosen_inputs,
    accumulation,
    two_forward_passes,
    retained,
    retained_late,
    dropped,
    thawed,
    penalised,
]
LOOPS += [epochs, written_results, stale_weights, moved_weights, checkpointed_outside, hooked]


@pytest.mark.parametrize("loop", LOOPS)
def test_loops(loop, device, launched):
    assert "failed" not in compare(trunk, loop, device) and len(launched) >= 4


def test_autocast_with_a_gradient_scaler(device, launched):
    def loop(model, draw):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        scaler = torch.amp.GradScaler(device, init_scale=2.0**8)
        for _ in range(4):
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16):
                y = model(draw())
            scaler.scale(loss_of(y)).backward()
            scaler.step(optimizer), scaler.update()
            assert y.dtype == torch.bfloat16
            yield loss_of(y)

    compare(trunk, loop, device, is_exact=False, tolerance=0.03)
    assert len(launched) == 6


def with_drop_path(m, x):
    kept = x.new_empty(len(x), 1, 1, 1).bernoulli_(0.6)
    return F.dropout(trunk(m, x), 0.3, m.training) * kept + x


def in_checkpoint(function):
    return lambda m, x: m.biased(
        checkpoint(lambda y: function(m, y), x * m.shift, use_reentrant=False)
    )


@pytest.mark.parametrize(
    ("function", "replays"),
    [(with_drop_path, 8), (in_checkpoint(trunk), 8), (in_checkpoint(with_drop_path), 0)],
)
def test_random_draws_and_checkpoints(function, replays, device, launched):
    def loop(model, draw):
        for seen in steps(model, draw):
            yield seen, torch.rand((), device=device)

    log = compare(function, loop, device, is_exact=False)
    assert len(launched) == replays, log


@pytest.mark.parametrize("has_trunk", [True, False])
def test_two_heads_in_turn(has_trunk, device, launched):
    def heads(m, x):
        y = trunk(m, x) if has_trunk else x
        return m.biased(y).sigmoid() * y, m.narrow_bn(m.narrow(y)).tanh().exp(), y.argmax(1)

    def loop(model, draw):
        for step in range(5):
            model.zero_grad()
            results = model(draw())
            loss_of(results[step % 2]).backward()
            yield results
            if not has_trunk:
                model(draw())
                loss_of(results[1 - step % 2]).backward()

    compare(heads, loop, device)
    assert len(launched) >= 6


def test_the_gradient_of_an_inner_result(device, launched):
    def features(m, x):
        y = trunk(m, x)
        return y, m.biased(y)

    def loop(model, draw, first=0):
        for step in range(4):
            inner, outer = model(draw())
            if step >= first:
                inner.retain_grad()
            (loss_of(outer) + inner.mean()).backward()
            yield inner.grad if step >= first else None

    compare(features, loop, device)
    assert not launched
    with pytest.raises(RuntimeError, match="lacks what comes through its other results"):
        compare(features, lambda *given: loop(*given, first=2), device)

    def asking_late(model, draw):
        for step in range(3):
            inner, outer = model(draw())
            loss = loss_of(outer) + inner.mean()
            yield torch.autograd.grad(loss, inner) if step == 2 else loss.backward()

    with pytest.raises(RuntimeError, match="lacks what comes through its other results"):
        compare(features, asking_late, device)


def test_inputs_that_a_loss_does_not_reach_are_not_visited(device, launched):
    def towers(m, xs):
        return trunk(m, xs[0]) + xs[2].detach(), m.narrow_bn(m.narrow(xs[1])).tanh().exp()

    def loop(model, draw):
        for step in range(5):
            if step == 3:
                model.narrow.weight.register_hook(lambda grad: grad.clamp(-1, 1))
            leaves = [draw().requires_grad_() for _ in range(3)]
            xs = [leaves[0], leaves[1].tanh() if step == 2 else leaves[1], leaves[2].tanh()]
            for y in (*model(xs), xs[2]):
                loss_of(y).backward()
            yield [x.grad for x in leaves]

    compare(towers, loop, device)
    assert launched


def overwrites_input(m, x):
    return trunk(m, x.mul_(2))


HAZARDS = {
    "": overwrites_input,
    "waits for the device in item": lambda m, x: trunk(m, x) + x.argmax().item() * 0,
    "effect of as_strided": lambda m, x: trunk(m, x) + x.as_strided((1,), (1,), 3),
    "shares its memory": lambda m, x: (lambda y: (y, y[:2]))(trunk(m, x)),
}


@pytest.mark.parametrize("reason", HAZARDS)
def test_what_cannot_be_replayed_runs_as_without_the_mode(reason, device, launched):
    def loop(model, draw):
        for _ in range(3):
            y = model(x := draw())
            loss_of(y[0]).backward()
            yield x, y

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert reason in compare(HAZARDS[reason], loop, device)
    assert bool(launched) == (not reason)


def test_statistics_that_are_arguments(device, launched):
    def function(x, mean, variance):
        return (
            F.batch_norm(x.sin().cos().exp().log().sinh().sin(), mean, variance, training=True)
            .tanh()
            .sum(0)
            .exp()
        )

    torch.compiler.reset()
    compiled = torch.compile(function, backend="naryeltwise", **MODE)
    ours, theirs = ([torch.ones(C, device=device, dtype=t) for _ in "mv"] for t in (None, float))
    for _ in range(3):
        x = images(device)
        compiled(x, *ours), function(x.double(), *theirs)
    torch.testing.assert_close(ours, theirs, check_dtype=False, rtol=1e-5, atol=1e-5)
    assert len(launched) == 2


@pytest.mark.parametrize("options", [{}, MODE])
def test_inference_is_replayed_for_each_model_of_a_class(options, device, launched):
    torch.compiler.reset()
    models = [Parts(trunk).to(device) for _ in range(2)]
    twins = [torch.compile(copy.deepcopy(x), backend="naryeltwise", **options) for x in models]
    for _ in range(3):
        for twin, model in zip(twins, models, strict=True):
            twin.bn.weight.data += 1
            model.bn.weight.data += 1
            assert_same_answers(twin, model, images(device), 1e-4)
    assert len(launched) in (3, 4)  # Beside a training loop, any size is captured at once.


def test_a_teacher_in_training_mode_counts_each_call(device, launched):
    def loop(model, draw):
        with torch.no_grad():
            yield [model(draw()) for _ in range(4)]

    compare(with_drop_path, loop, device, is_exact=False)
    assert len(launched) == 3


def test_a_deleted_model_frees_its_graphs_and_its_weights(device, launched):
    model = compiled_copy(Parts(trunk).to(device).train(), **MODE)
    for _ in range(3):
        model(images(device)).sum().backward()
    pool, weight = gpu_of(model.gamma.device).pools.for_training[0], model.a.weight
    graphs, memory = list(map(weakref.ref, pool.graphs)), weakref.ref(weight.untyped_storage())
    del model, weight
    gc.collect()
    assert len(graphs) >= 2 and memory() is None and not pool.graphs
