"""The demo: what was built, and each family's agreement with PyTorch and speed-up here."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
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


def _microseconds(formula: Formula, inputs: list[Tensor]) -> float:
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
        error = (result - exact).abs().max().item()
        fast, slow = _microseconds(ours, inputs), _microseconds(eager, inputs)
        print(f"{name:32}{error:10.1e}{fast:8.0f} us{slow:8.0f} us{slow / fast:9.1f}x")


def _main() -> None:
    torch.manual_seed(0)
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    cuda = f"built for CUDA {BUILD['cuda']}" if BUILD["cuda"] else "not built"
    print(f"torch_naryeltwise, built against torch {BUILD['torch']}")
    print(f"CPU kernels:  {native.cpu_instruction_set()}, {torch.get_num_threads()} threads")
    print(f"CUDA kernels: {cuda}; {gpu or 'no GPU is visible'}")
    _compare("cpu", torch.float32, batch=4)
    if gpu and BUILD["cuda"]:
        _compare("cuda", torch.float16, batch=64)


if __name__ == "__main__":
    _main()
