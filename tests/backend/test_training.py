"""Under the back end a model stays eager's model, in the ways that people train."""

import copy
import operator
import subprocess
import sys

import formulas
import pytest
import torch
import torch.nn.functional as F
from calls import CALLS
from compiling import (
    assert_same_step,
    check_autocast,
    check_training,
    compiled_copy,
    logged_tables,
    sites_in,
    step,
)
from fuse.test_rules import block, gate
from fusing import C, Parts, images
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torch_naryeltwise as ne
from backend.test_rules import rows, saved_bytes, with_norms


def network(m, x):
    y = block(m, x)
    y = F.silu(m.bn2(m.b(y * m.biased(gate(y)).sigmoid()))) + y
    return m.linear(m.ln(rows(m.c(F.silu(m.gn(y)))) + rows(x)))


@pytest.fixture
def model(device):
    return with_norms(network).to(device).train()


def test_it_is_found_by_name_without_an_import():
    code = """if True:
        import logging, torch
        logging.basicConfig(), logging.getLogger("torch_naryeltwise").setLevel("INFO")
        model = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.ReLU())
        torch.compile(model, backend="naryeltwise")(torch.randn(3, 4)).sum().backward()
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "batch_norm, relu  batch_norm" in done.stderr


def test_settings_for_inductor_are_ignored_with_a_warning():
    with pytest.warns(UserWarning, match="ignores mode"):
        check_training(Parts(block).train(), images(), mode="max-autotune")


@pytest.mark.parametrize("name", CALLS)
def test_the_wrappers_keep_their_kernels(name, device):
    torch.compiler.reset()
    inputs = [torch.randn(shape, device=device).requires_grad_() for shape in [(5, 4, 3)] * 2 + [4]]
    compiled = torch.compile(lambda *x: CALLS[name](ne, *x), backend="naryeltwise", fullgraph=True)
    result, exact = compiled(*inputs), CALLS[name](formulas, *inputs)
    assert result.grad_fn.name() == CALLS[name](ne, *inputs).grad_fn.name()
    formulas.assert_matches(result, exact, torch.float32)
    formulas.assert_same_gradients(result, exact, inputs)


def test_a_wrapper_that_writes(device):
    def function(x, y, buffer):
        ne.activation_sum_(x, y, "relu")
        return ne.eltwise([x, y], "max", out=buffer)

    x, y, buffer = torch.randn(3, 4, 5, device=device)
    expected = torch.maximum(x.double().relu() + y, y)
    torch.compile(function, backend="naryeltwise", fullgraph=True)(x, y, buffer)
    formulas.assert_matches(buffer, expected, torch.float32)


def test_sizes_layouts_and_modes_that_change(model, device):
    twin, exact = compiled_copy(model), copy.deepcopy(model).double()
    last = images(device, 5, 3).to(memory_format=torch.channels_last)
    for is_training, x in [(True, images(device)), (True, images(device, 3, 9)), (False, last)] * 2:
        twin.train(is_training), exact.train(is_training)
        assert_same_step(step(twin, x), step(exact, x.double()), 2e-5)


def test_a_dynamic_graph_serves_all_sizes(model, device):
    twin, exact = compiled_copy(model, dynamic=True), copy.deepcopy(model).double()
    with logged_tables() as tables:
        for batch, side in [(2, 4), (3, 9), (5, 12)]:
            x = images(device, batch, side)
            assert_same_step(step(twin, x), step(exact, x.double()), 2e-5)
    assert len(tables) == 1 and sites_in(tables)["batch_norm"] == 2


def test_a_slope_and_a_momentum_that_change_under_dynamic_shapes(device):
    model = Parts(lambda m, x: m.act(m.bn(x)), act=nn.LeakyReLU(0.1)).to(device).train()
    twin, x = compiled_copy(model, dynamic=True), images(device)
    for slope in (0.1, 0.5):
        twin.act.negative_slope = model.act.negative_slope = slope
        twin.bn.momentum = model.bn.momentum = slope / 3
        with logged_tables() as tables:
            assert_same_step(step(twin, x), step(model, x), 2e-5)
        assert "batch_norm, leaky_relu" in tables[0]


def test_frozen_layers(model, device):
    for part in (model.a, model.bn, model.gn):
        part.requires_grad_(False).eval()
    assert check_training(model, images(device))["batch_norm"] == 2


def test_a_frozen_model_that_is_thawed(model, device):
    twin, x = compiled_copy(model.eval().requires_grad_(False)), images(device)
    twin(x), twin(x)
    for contender in (twin, model.double()):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            contender.requires_grad_(True)(x.to(contender.gamma)).square().sum().backward()
    torch.testing.assert_close(
        twin.bn.weight.grad, model.bn.weight.grad.float(), rtol=1e-3, atol=1e-3
    )


def test_a_cumulative_average(model, device):
    model.bn.momentum = None
    assert check_training(model, *(images(device) + i for i in range(3)))["batch_norm"] == 1


def test_sync_batch_norm_stays_pytorchs(device):
    model = nn.SyncBatchNorm.convert_sync_batchnorm(Parts(block).train()).to(device)
    assert "batch_norm" not in check_training(model, images(device))


def test_autocast_with_a_gradient_scaler(model, device):
    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        scaler, scales = torch.amp.GradScaler(device, 2.0**24, backoff_factor=2**-16), []
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast(device, torch.half):
                loss = model(x).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer), scaler.update(), scales.append(scaler.get_scale())
        assert scales == [2**8] * 3  # The first step overflows, and is skipped.
        return dict(model.state_dict())

    x = images(device, 4)
    assert_same_step(train(compiled_copy(model)), train(model), 1e-2)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_saves_memory_and_repeats_what_eager_repeats(use_reentrant, device):
    def body(m, x):
        return m.b(F.dropout(block(m, x), 0.5))

    def function(m, x):
        for _ in range(2):
            x = checkpoint(lambda y: body(m, y), x, use_reentrant=use_reentrant)
        return x

    model, x = Parts(function).to(device).train(), images(device, 4, 16).requires_grad_()
    assert check_training(model, x, x, is_random=True, fullgraph=True) == {"batch_norm": 2}
    assert saved_bytes(compiled_copy(model), x) <= saved_bytes(model, x)


def test_a_parameter_as_the_argument_of_a_reentrant_checkpoint(device):
    def function(m, x):
        return checkpoint(
            lambda y, _: m.a(y) * m.gamma.sum(), x.detach(), m.gamma, use_reentrant=True
        )

    check_training(Parts(function).to(device), images(device))


def test_selective_checkpointing(device):
    def contexts():
        return create_selective_checkpoint_contexts([torch.ops.aten.convolution.default])

    def function(m, x):
        body = lambda y: F.dropout(m.a(y), 0.5).sin()  # noqa: E731
        return checkpoint(body, x, use_reentrant=False, context_fn=contexts)

    check_training(Parts(function).to(device), images(device), is_random=True)


def test_hooks_see_what_they_see_in_eager(model, device):
    def run(model):
        seen = {}
        model.bn.register_forward_hook(lambda _, x, y: seen.update(forward=y.detach().clone()))
        model.bn2.register_forward_hook(lambda _, x, y: y * 2)
        model.gn.register_full_backward_hook(lambda _, dx, dy: seen.update(backward=dx[0]))
        model.bn2.weight.register_hook(lambda grad: seen.update(weight=grad.clone()))
        return step(model, x) | seen

    x = images(device)
    assert_same_step(run(compiled_copy(model)), run(model), 2e-5)


def test_a_gradient_penalty(model, device):
    def penalize(model, x):
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
        return {"x": x.grad} | {name: p.grad for name, p in model.named_parameters()}

    model, x = model.double(), images(device).double()
    found, expected = (
        penalize(m, x.clone().requires_grad_()) for m in (compiled_copy(model), model)
    )
    assert_same_step(found, expected, 1e-9)


def test_forward_mode_derivatives(device):
    model = Parts(lambda m, x: (lambda y: y * gate(y) + x)(m.bn(x).tanh())).to(device).double()
    twin, (x, tangent) = compiled_copy(model), images(device, 4).double().chunk(2)
    twin(x)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, tangent)
        torch.testing.assert_close(*(forward_ad.unpack_dual(m(dual)) for m in (twin, model)))


def test_a_deep_copy_for_a_moving_average(model, device):
    twin, x = compiled_copy(model), images(device)
    step(twin, x)
    average = copy.deepcopy(twin).eval()
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        average.bn.weight.mul_(0.5)
        model.load_state_dict(average.state_dict())
        torch.testing.assert_close(average(x), model.eval()(x), rtol=1e-4, atol=1e-4)
    assert twin.bn.num_batches_tracked == 1 and twin.training


def without_gradients(m, x):
    with torch.no_grad():
        y = m.bn(m.a(x))
    return (y + m.b(x)).relu()


def reads_statistics(m, x):
    before = x * m.bn.running_var.view(-1, 1, 1).clone()
    view = m.bn.running_mean.view(-1, 1, 1)
    y = m.bn(m.a(x))
    return (y + view.sin()).relu() + before


def overwrites_the_residual(m, x):
    identity = m.b(x)
    y = F.silu(m.bn(m.a(x)) + identity)
    return y, identity.mul_(2)


def overwrites_by_an_unknown_call(m, x):
    identity = m.b(x)
    y = identity * 2
    F.selu(identity, True)
    return (y + x).relu(), identity


def changes_a_rank(m, x):
    y = m.bn(x).relu()
    z = y + x
    z.unsqueeze_(0)
    return z * m.shift + 1


def writes_after_a_mean(m, x):
    y = m.a(x)
    mean = gate(y)
    return y.mul_(2) * mean


def breaks_the_graph(m, x):
    y = m.bn(m.a(x))
    torch._dynamo.graph_break()
    y += x
    return m.bn2(y.relu_()).relu() * (2 if y.sum() > 0 else 3)


def overwritten_by(write):
    def function(m, x):
        y = m.a(x)
        tripled = y * 3
        y = write(y)
        return (tripled + x).relu(), y

    return function


def moves_a_centre(m, x):
    y = F.gelu(m.a(x) - m.shift)
    m.shift.data.mul_(0.5)
    return y


def writes_after_a_break(m, x):
    identity = m.b(x)
    y = F.silu(m.bn(m.a(x)) + identity)
    torch._dynamo.graph_break()
    return identity.add_(y)


def pools_the_image(m, x):
    y = m.a(x)
    pooled = F.interpolate(F.adaptive_avg_pool2d(y, 1), y.shape[2:], mode="bilinear")
    return torch.cat([y, pooled], 1)


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, grad):
        return 2 * grad


HAZARDS = {
    "no_grad": without_gradients,
    "statistics are read": reads_statistics,
    "the residual is overwritten": overwrites_the_residual,
    "an unknown call writes": overwrites_by_an_unknown_call,
    "**=": overwritten_by(lambda y: operator.ipow(y, 2)),
    "dropout in place": overwritten_by(lambda y: F.dropout(input=y, p=1.0, inplace=True)),
    "a buffer moves on": moves_a_centre,
    "a write after a graph break": writes_after_a_break,
    "the layout of a pooled pixel": pools_the_image,
    "a rank changes": changes_a_rank,
    "a write after a mean": writes_after_a_mean,
    "a graph break": breaks_the_graph,
    "a custom function": lambda m, x: Twice.apply(m.bn(x)).relu() + x,
    "this package's ops": lambda m, x: ne.activation_sum(m.bn(x), x, "mish").relu(),
    "a transposed input": lambda m, x: m.bn(x.transpose(2, 3)).relu(),
    "a view of a group norm": lambda m, x: m.gn(x).relu().permute(0, 2, 3, 1).flatten(1),
    "a larger residual": lambda m, x: (m.bn(gate(x) * x[..., :1, :2].sum(3, True)) + x).relu(),
    "vmap": lambda m, x: torch.vmap(lambda y: F.layer_norm(y, y.shape[1:]).relu() * 2 + y)(x),
}


@pytest.mark.parametrize("name", HAZARDS)
def test_hazard(name, device):
    model, x = with_norms(HAZARDS[name]).to(device).train(), images(device, 5)
    check_training(model, x, x.to(memory_format=torch.channels_last))
    check_autocast(model, x)


def test_dropout_draws_the_same_mask_after_a_norm(device):
    model = with_norms(lambda m, x: m.b(F.dropout(F.silu(m.gn(x)), 0.5))).to(device)
    model, x = (part.to(memory_format=torch.channels_last) for part in (model, images(device)))
    check_training(model, x, is_random=True)
    check_autocast(model, x)


def test_pytorchs_refusal_of_one_value_for_each_channel(device):
    twin = compiled_copy(Parts(lambda m, x: m.bn(x).relu()).to(device).train())
    with pytest.raises(Exception, match="more than 1 value per channel"):
        twin(torch.randn(1, C, 1, 1, device=device))


def test_compiled_autograd(model, device):
    x, twin = images(device), compiled_copy(model)
    expected = step(copy.deepcopy(model).double(), x.double())
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        assert_same_step(step(twin, x), expected, 2e-5)


def test_the_weights_can_be_swapped_after_a_call():
    model = Parts(lambda m, x: m.bn(x).relu())
    twin, x = compiled_copy(model), images()
    with torch.no_grad():
        twin(x)
        for each in (twin, model):
            torch.utils.swap_tensors(each.bn.running_mean, torch.ones_like(each.bn.running_mean))
        torch.testing.assert_close(twin(x), model.double()(x.double()).float())
