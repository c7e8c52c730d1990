import pytest
import torch
from emulated_cuda import emulate, use_gpu_rules

from torch_naryeltwise import _C
from torch_naryeltwise._fusion.replay import device_queue

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def pytest_addoption(parser):
    parser.addoption("--draws", type=int, default=2240, help="random calls on each device")
    parser.addoption("--models", type=int, default=400, help="drawn models on each device")


# Their tensors are small, so on CUDA they run again without the kernels for small tensors.
KERNEL_TESTS = {"activation_sum", "eltwise", "every_kernel", "every_value", "fused_sum", "norms"}
KERNEL_TESTS |= {"known_answers", "out", "random_calls", "shortcut"}


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        is_kernel_test = metafunc.module.__name__.removeprefix("test_") in KERNEL_TESTS
        gpus = ["cuda", "cuda_as_large"] if is_kernel_test else ["cuda"]
        devices = ["cpu", *(pytest.param(name, marks=needs_gpu) for name in gpus)]
        metafunc.parametrize("device", devices, indirect=True)


@pytest.fixture
def device(request):
    _C.prefer_direct_kernels(request.param != "cuda_as_large")
    yield request.param.removesuffix("_as_large")
    _C.prefer_direct_kernels(True)


@pytest.fixture(params=["float16", "bfloat16", "float32", "float64"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return "cuda"


@pytest.fixture
def gpu_rules(device, monkeypatch):
    use_gpu_rules(monkeypatch, device)


@pytest.fixture
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def launched(device, monkeypatch, exact_convolutions):
    """Gives a list, which grows by one with each replay."""
    if device == "cpu":
        emulate(monkeypatch)
    graph, seen = device_queue.cuda.CUDAGraph, []
    replay = graph.replay
    monkeypatch.setattr(graph, "replay", lambda self: (seen.append(None), replay(self)))
    return seen


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
