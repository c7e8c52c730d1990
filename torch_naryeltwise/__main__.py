"""The demo: what was built, and the error and speed-up here of each op and of a fused model."""

import copy
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.benchmark import Timer

import torch_naryeltwise as ne

from ._extension import BUILD, native

# Of two maps (N, 128, 56, 56), a narrower one, and two vectors of 128.
Formula = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


def _eager_shortcut(x: Tensor, narrow: Tensor) -> Tensor:
    result = x.clone()
    result[:, : narrow.shape[1]] += narrow
    return result


_FAMILIES: dict[str, tuple[Formula, Formula]] = {
    "eltwise: max(x, y, b[C])": (
        lambda x, y, n, s, b: ne.eltwise([x, y, b.view(-1, 1, 1)], "max"),
        lambda x, y, n, s, b: torch.maximum(x, y).clamp_min_(b.view(-1, 1, 1)),
    ),
    "shortcut: x + y[64 channels]": (
        lambda x, y, n, s, b: ne.shortcut([x, n]),
        lambda x, y, n, s, b: _eager_shortcut(x, n),
    ),
    "activation_sum: mish(x) + y": (
        lambda x, y, n, s, b: ne.activation_sum(x, y, "mish"),
        lambda x, y, n, s, b: F.mish(x).add_(y),
    ),
    "fused_sum: relu(bn(x) + y)": (
        lambda x, y, n, s, b: ne.fused_sum([ne.Term(x, s, b), y], activation="relu"),
        lambda x, y, n, s, b: torch.addcmul(b.view(-1, 1, 1), x, s.view(-1, 1, 1)).add_(y).relu_(),
    ),
    "normalize_bbox: L2, times w[C]": (
        lambda x, y, n, s, b: ne.normalize_bbox(x, s),
        lambda x, y, n, s, b: F.normalize(x).mul_(s.view(-1, 1, 1)),
    ),
    "group_norm: silu(gn(x)) + y": (
        lambda x, y, n, s, b: ne.group_norm(x, 32, s, b, activation="silu", residual=y),
        lambda x, y, n, s, b: F.silu(F.group_norm(x, 32, s, b), inplace=True).add_(y),
    ),
}


class _Block(nn.Module):
    """EfficientNet's, without its gate."""

    def __init__(self, width: int) -> None:
        super().__init__()
        wide = 4 * width
        self.layers = nn.Sequential(
            *(nn.Conv2d(width, wide, 1, bias=False), nn.BatchNorm2d(wide), nn.SiLU(True)),
            nn.Conv2d(wide, wide, 3, padding=1, groups=wide, bias=False),
            *(nn.BatchNorm2d(wide), nn.SiLU(True)),
            *(nn.Conv2d(wide, width, 1, bias=False), nn.BatchNorm2d(width)),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x.add(self.layers(x))


def _microseconds(formula: Callable[..., Tensor], inputs: list[Tensor]) -> float:
    timer = Timer(
        "formula(*inputs)",
        globals={"formula": formula, "inputs": inputs},
        num_threads=torch.get_num_threads(),
    )
    return float(timer.blocked_autorange(min_run_time=0.3).median) * 1e6


def _compare(device: str, dtype: torch.dtype, batch: int) -> None:
    maps = [(batch, channels, 56, 56) for channels in (128, 128, 64)]
    inputs = [torch.randn(shape, device=device, dtype=dtype) for shape in [*maps, (128,), (128,)]]
    print(f"\n{device}, {dtype}, {maps[0]}; the error is against PyTorch in float64")
    print(f"{'':32}{'max error':>10}{'ours':>11}{'PyTorch':>11}{'speed-up':>10}")
    for name, (ours, eager) in _FAMILIES.items():
        result, exact = ours(*inputs), eager(*(tensor.double() for tensor in inputs))
        torch.testing.assert_close(result, exact.to(dtype))
        _print_row(name, result - exact, _microseconds(ours, inputs), _microseconds(eager, inputs))


def _print_row(name: str, error: Tensor, ours: float, eager: float) -> None:
    print(f"{name:32}{error.abs().max():10.1e}{ours:8.0f} us{eager:8.0f} us{eager / ours:9.1f}x")


@torch.no_grad()
def _fuse_a_model(device: str, dtype: torch.dtype) -> None:
    model = nn.Sequential(*(_Block(24) for _ in range(8))).eval()
    model.to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
    x = torch.randn(1, 56, 56, 24, device=device, dtype=dtype).permute(0, 3, 1, 2)
    exact = copy.deepcopy(model).double()(x.double())
    eager, start = _microseconds(model, [x]), time.perf_counter()
    fused = ne.fuse(model, (x,))
    seconds = time.perf_counter() - start
    tolerance = 50 * torch.finfo(dtype).eps
    torch.testing.assert_close(fused(x), exact.to(dtype), rtol=tolerance, atol=tolerance)
    _print_row("fuse: 8 EfficientNet blocks", fused(x) - exact, _microseconds(fused, [x]), eager)
    print(f"fuse took {seconds:.2f} s, for one sample of {tuple(x.shape[1:])} in channels_last.")


def _main() -> None:
    torch.manual_seed(0)
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    cuda = f"built for CUDA {BUILD['cuda']}" if BUILD["cuda"] else "not built"
    print(f"torch_naryeltwise, built against torch {BUILD['torch']}")
    print(f"CPU kernels:  {native.cpu_instruction_set()}, {torch.get_num_threads()} threads")
    print(f"CUDA kernels: {cuda}; {gpu or 'no GPU is visible'}")
    _compare("cpu", torch.float32, batch=4)
    _fuse_a_model("cpu", torch.float32)
    if gpu and BUILD["cuda"]:
        _compare("cuda", torch.float16, batch=64)
        _fuse_a_model("cuda", torch.float16)


if __name__ == "__main__":
    _main()
