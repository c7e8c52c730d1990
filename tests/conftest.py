import pytest
import torch
from emulated_cuda import count_replays, use_gpu_rules

from torch_naryeltwise import _C
from torch_naryeltwise._fusion.graph.layers import Layer


def pytest_addoption(parser):
    parser.addoption("--draws", type=int, default=1680, help="random calls on each device")
    parser.addoption("--models", type=int, default=240, help="drawn models on each device")


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        # The kernels' tests have small tensors, so they run again without the kernels for those.
        is_kernel_test = metafunc.definition.get_closest_marker("kernels")
        gpus = ["cuda", "cuda_as_large"] if is_kernel_test else ["cuda"]
        devices = ["cpu", *gpus * torch.cuda.is_available()]
        metafunc.parametrize(
            "device", gpus if "gpu" in metafunc.fixturenames else devices, indirect=True
        )


def pytest_collection_modifyitems(items):
    """Tests that ask for more GPUs than there are stay out of the run."""

    def gpus_needed(item):
        return 2 if "two_gpus" in item.fixturenames else int("gpu" in item.fixturenames)

    items[:] = [item for item in items if gpus_needed(item) <= torch.cuda.device_count()]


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
    return "cuda"


@pytest.fixture
def two_gpus():
    return "cuda:0", "cuda:1"


@pytest.fixture
def gpu_rules(device, monkeypatch):
    use_gpu_rules(monkeypatch, device)


@pytest.fixture
def pytorch_layers(monkeypatch):
    """Convolutions and linear layers stay PyTorch's, as large ones do."""
    monkeypatch.setattr(Layer, "is_faster", lambda *arguments: False)


@pytest.fixture
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def launched(device, monkeypatch, exact_convolutions):
    """Gives a list, which grows by one with each replay."""
    return count_replays(monkeypatch, device)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
