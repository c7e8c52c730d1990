"""A fused model answers from the values that its weights have at that moment."""

import copy
import multiprocessing

import diffusers
import peft
import pytest
import timm
import torch
import torch.distributed as dist
import torch.nn.functional as F
from compiling import logged_tables, sites_in
from fusing import C, Parts, assert_same_answers, batch_norm, images, kernels_of, units
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.optim import swa_utils

import torch_naryeltwise as ne
from bench.models.zoo import randomize
from torch_naryeltwise._fusion.eager import graph
from torch_naryeltwise._fusion.replay.gpu import Gpu

pytestmark = pytest.mark.usefixtures("gpu_rules")
NHWC = torch.channels_last


@pytest.fixture
def counts(launched, monkeypatch):
    """Gives a function that tells the numbers of traces, captures and replays so far."""
    traces, captures = [], []
    trace, capture = graph.trace, Gpu.capture
    monkeypatch.setattr(graph, "trace", lambda *call: (traces.append(1), trace(*call))[1])
    monkeypatch.setattr(Gpu, "capture", lambda *call: (captures.append(1), capture(*call))[1])
    return lambda: (len(traces), len(captures), len(launched))


def floats_of(model):
    return [x for x in model.state_dict(keep_vars=True).values() if x.is_floating_point()]


def through_data(model):
    for x in floats_of(model):
        x.data += 0.1


def through_dlpack(model):
    for x in floats_of(model):
        torch.from_dlpack(x.detach()).mul_(1.1)


def through_numpy(model):
    if next(model.parameters()).is_cuda:
        pytest.skip("NumPy has no view of a GPU's memory")
    for x in floats_of(model):
        x.detach().numpy()[...] *= 1.1


def by_a_fused_optimizer(model):
    for x in model.parameters():
        x.grad = torch.ones_like(x)
    torch.optim.Adam(model.parameters(), 0.1, fused=True).step()


def by_an_average(model):
    average = diffusers.training_utils.EMAModel(model.parameters())
    average.shadow_params = [x * 1.2 for x in average.shadow_params]
    average.copy_to(model.parameters())


def by_our_own_norm(model):
    norm = model[1]
    x = torch.arange(4.0 * C, device=norm.weight.device).view(4, C)
    ne.batch_norm(x, norm.running_mean, norm.running_var, training=True, momentum=0.5)


def by_a_checkpoint(model):
    model.load_state_dict({name: x * 1.1 for name, x in model.state_dict().items()})


WRITES = [through_data, through_dlpack, through_numpy, by_a_fused_optimizer, by_an_average]
WRITES += [by_our_own_norm, by_a_checkpoint]


@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_costs_no_trace_and_no_capture(write, cuda_graphs, device, counts):
    model, x = (part.to(device, memory_format=NHWC) for part in (units(), images()))
    fused = ne.fuse(model, (x,), cuda_graphs=cuda_graphs)
    for _ in range(2):
        before = fused(x)
        write(fused), write(model)
        assert not torch.allclose(fused(x), before)
        assert_same_answers(fused, model, x, 1e-4)
    assert counts() == ((1, 1, 6) if cuda_graphs else (1, 0, 0))
    assert "fell back" not in ne.explain(fused)


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_weights_that_are_given_other_memory(cuda_graphs, device, counts):
    model, x = units().to(device), images(device)
    fused = ne.fuse(model, (x,), cuda_graphs=cuda_graphs)
    for factor in (1.1, 0.7):
        # The first weight then starts in the middle of a vector of 16 bytes.
        vector = F.pad(parameters_to_vector(model.parameters()).detach() * factor, (1, 0))[1:]
        vector_to_parameters(vector, fused.parameters())
        for _ in range(3):
            vector_to_parameters(vector.mul_(0.9).clone(), model.parameters())
            assert_same_answers(fused, model, x)
    assert counts() == ((1, 3, 2) if cuda_graphs else (1, 0, 0))


def test_weights_that_move_before_each_call_are_not_captured_each_time(device, counts):
    model, x = units().to(device), images(device)
    fused, kept = ne.fuse(model, (x,), cuda_graphs=True), []
    for _ in range(5):
        kept.append(fused[1].bias.data)
        fused[1].bias.data = model[1].bias.data = model[1].bias.data + 1
        assert_same_answers(fused, model, x)
    assert counts()[:2] == (1, 1)


def write_from_afar(rank, store, tensors):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for tensor in tensors:
        dist.broadcast(tensor, 1)
    dist.destroy_process_group()
    for tensor in tensors if rank else ():
        tensor.mul_(1.1)


def test_a_broadcast_and_another_process(tmp_path):
    fused, other, x = ne.fuse(units(), (images(),)), units().share_memory(), images()
    sent, shared = copy.deepcopy(other), ne.fuse(other, (x,))
    shared.load_state_dict(other.state_dict(), assign=True)
    shared(x)
    arguments = 1, tmp_path / "store", [x.detach() for x in floats_of(other)]
    writer = multiprocessing.get_context("fork").Process(target=write_from_afar, args=arguments)
    writer.start()
    write_from_afar(0, tmp_path / "store", [x.detach() for x in floats_of(fused)])
    writer.join()
    assert_same_answers(fused, sent, x)
    assert not torch.allclose(other(x), sent(x))
    assert_same_answers(shared, other, x)


USES = {
    "a value that Python reads": lambda m, x: m.bn(x).relu() * m.gamma[0].item(),
    "a branch on a weight": lambda m, x: m.bn(x).relu() if m.gamma.sum() > 0 else -x,
    "one slope": lambda m, x: F.prelu(m.biased(x), m.gamma[:1]),
    "a standardised weight": lambda m, x: F.conv2d(x, m.a.weight / m.a.weight.std(), m.gamma * 2),
    "a weighted stack": lambda m, x: (torch.stack([x, m.a(x)], -1) * m.gamma[:2].exp()).sum(-1),
    "a weighted norm": lambda m, x: F.normalize(x) * (m.shift + 1),
    "a projection": lambda m, x: (m.bn(m.a(x)) + m.bn2(m.biased(x))).relu(),
    "a bias before a layer norm": lambda m, x: F.layer_norm(m.biased(x).permute(0, 2, 3, 1), [C]),
    "a result that is a weight": lambda m, x: (m.bn(x), m.gamma, m.gamma + 1),
    "a number on the host": lambda m, x: m.bn(x).relu() * m.number,
    "a layer that is called whole": lambda m, x: m.gru(m.bn(x).flatten(2).mT)[0],
}


@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize("name", USES)
def test_each_use_of_a_weight(name, cuda_graphs, device, launched):
    model = Parts(USES[name], gru=nn.GRU(C, C), number=torch.tensor(2.0))
    model, x = (part.to(device, memory_format=NHWC) for part in (model, images()))
    model.gamma.data.abs_()
    fused = ne.fuse(model, (x,), cuda_graphs=cuda_graphs)
    for _ in range(3):
        for contender in (fused, model):
            through_data(contender)
            contender.gamma.data.neg_(), contender.number.data.add_(1)
        assert_same_answers(fused, model, x, 1e-4)


def test_the_back_end_without_gradients(device):
    model, x = (part.to(device, memory_format=NHWC) for part in (units(), images()))
    torch.compiler.reset()
    compiled = torch.compile(model, backend="naryeltwise")
    with logged_tables() as tables:
        for _ in range(2):
            assert_same_answers(compiled, model, x, 1e-4)
            through_data(model)
    assert sites_in(tables) == {"cuDNN": 1, "fused_sum": 2}


def test_a_weight_as_an_input_that_the_model_writes():
    model = Parts(lambda m, x: (x.add_(1), m.bn(m.shift.expand(2, -1, 3, 3) * x).relu())[1])
    fused = ne.fuse(model, (torch.ones(1, C, 1, 1),))
    with torch.no_grad():
        found, expected = (m(m.bn.bias.view(1, C, 1, 1)) for m in (fused, model))
    torch.testing.assert_close(found, expected)


def scaled_difference(m, x):
    return (x - m.mean) / m.std


# Each has a function, the new values of some weights, and the value of the input.
EXTREMES = {
    "a large mean": (scaled_difference, {"mean": 1.7e9, "std": 300}, 1.7e9),
    "a deviation of zero": (scaled_difference, {"std": 0}, 2),
    "a deviation without a reciprocal": (lambda m, x: x / m.std, {"std": 1e-39}, 1e-30),
    "scales that overflow together": (
        lambda m, x: x * m.mean * m.std,
        {"mean": 1e25, "std": 1e25},
        1e-30,
    ),
    "a norm's large mean": (lambda m, x: m.bn(x).relu(), {"bn.running_mean": 3e6}, 3e6),
}


@pytest.mark.parametrize("is_counted", [False, True])
@pytest.mark.parametrize("name", EXTREMES)
def test_values_that_a_rewrite_cannot_take(name, is_counted, device, counts):
    function, values, level = EXTREMES[name]
    model = Parts(function)
    model.mean, model.std = (nn.Parameter(torch.full((C, 1, 1), value)) for value in (0.4, 0.2))
    model, x = model.to(device), torch.full_like(images(device), level)
    fused = ne.fuse(model, (x,), cuda_graphs=device == "cuda")
    assert kernels_of(fused, x) == {"fused_sum": 1}
    for contender in (fused, model):
        for key, value in values.items():
            tensor = contender.state_dict()[key]
            (tensor if is_counted else tensor.data).fill_(value)
    assert_same_answers(fused, model, x)
    assert counts()[0] == 1 and "fell back" not in ne.explain(fused)


@pytest.mark.parametrize("is_counted", [False, True])
@pytest.mark.parametrize("name, value", [("weight", 1e-4), ("weight", 1e-3), ("running_mean", 7e4)])
def test_values_that_float16_cannot_fold(name, value, is_counted, device, pytorch_layers):
    x, norm = torch.rand(4, 3, 16, 16) * 255, nn.BatchNorm2d(16, momentum=1)
    model = nn.Sequential(nn.Conv2d(3, 16, 7, bias=False), norm, nn.ReLU())
    with torch.no_grad():
        model(x)
    norm.running_var[5] = 1
    model, x = (part.to(device, memory_format=NHWC) for part in (model.eval(), x.half().float()))
    model[0].half().float()
    with torch.autocast(device, torch.half):
        fused = ne.fuse(model, (x,))
        assert "cuDNN's epilogue" in ne.explain(fused)
        channel = 3 if name == "weight" else 5
        for contender in (fused, model):
            tensor = getattr(contender[1], name).detach()
            (tensor if is_counted else tensor.data)[channel] = value
        found = fused(x)[:, channel]
    exact = model.double()(x.double())[:, channel]
    assert (found - exact).norm() <= 2e-3 * exact.norm()
    assert "cuDNN's epilogue" not in ne.explain(fused)


def test_more_norms_than_one_launch_takes(device):
    layers = (layer for i in range(300) for layer in (batch_norm(eps=1e-5 * (i + 1)), nn.Tanh()))
    model = nn.Sequential(*layers).eval().to(device)
    for norm in model[::2]:
        norm.weight.data.clamp_(-0.7, 0.7)
    assert_same_answers(ne.fuse(model, (images(device),)), model, images(device))


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_a_served_model_is_adapted_averaged_and_estimated_again(cuda_graphs, device, launched):
    batches = [torch.randn(8, 3, 32, 32).to(device, memory_format=NHWC) + 1 for _ in range(3)]
    model = randomize(timm.create_model("resnet18", num_classes=10), batches[0].cpu())
    model, x = model.to(device, memory_format=NHWC), batches[0]
    fused = ne.fuse(model, (x,), cuda_graphs=cuda_graphs)

    def merge_an_adapter(net):
        config = peft.LoraConfig(r=2, target_modules=["conv2", "fc"], init_lora_weights=False)
        return peft.get_peft_model(net, config).merge_and_unload()

    def swap_in_an_average(net):
        average = diffusers.training_utils.EMAModel(net.parameters())
        average.shadow_params = [p * (1 + 0.1 * torch.randn_like(p)) for p in average.shadow_params]
        average.copy_to(net.parameters())
        return net

    def estimate_statistics(net):
        swa_utils.update_bn(batches, net)
        return net

    with pytest.warns(UserWarning, match="training mode"):
        for step in (merge_an_adapter, swap_in_an_average, estimate_statistics):
            before = fused(x)
            torch.manual_seed(1)
            fused = step(fused)
            torch.manual_seed(1)
            model = step(model)
            launched.clear()
            assert_same_answers(fused, model, x, 1e-3)
            assert (fused(x) - before).norm() > 0.01 * before.norm()
            assert bool(launched) == cuda_graphs
            assert not {"batch_norm", "relu", "add"} & kernels_of(fused, x).keys()
