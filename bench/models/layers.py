"""Times real models' convolutions and linear layers, each with its chain, on every tiling of this
package's kernels and on cuDNN or cuBLAS. The rules that choose among those rest on this sweep."""

import json
import math
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any, NamedTuple
from unittest import mock

import timm
import torch
import torch.nn.functional as F
from torch import Tensor

import torch_naryeltwise as ne
from torch_naryeltwise._fusion.graph.analysis import Target
from torch_naryeltwise._fusion.graph.layers import Layer
from torch_naryeltwise._fusion.graph.layouts import Geometry
from torch_naryeltwise._fusion.ops import layer_site

from ..harness.options import parse_options

# fmt: off
MODELS = [
    "resnet50", "mobilenetv3_large_100", "efficientnet_b0", "densenet121", "convnext_tiny",
    "vit_small_patch16_224", "resnet18", "cs3darknet_m", "tf_efficientnetv2_b0", "inception_v3",
    "hrnet_w18_small_v2", "vit_base_patch16_224",
]
# fmt: on
BATCHES = {torch.float16: (1, 8, 64), torch.float32: (1, 32)}
CALLS = 10  # in one CUDA graph, each of which waits for the last as in a model


class Case(NamedTuple):
    x: tuple[int, ...]  # the sizes of one sample
    weight: tuple[int, ...]
    geometry: Geometry | None
    activation: str
    sum_activation: str
    has_residual: bool
    prologue: str  # "gate", "norm", or none
    leaves_sums: bool


def cases_of(model: torch.nn.Module, image: Tensor) -> list[Case]:
    """All that the kernels cover, whether or not they are faster."""
    cases = []

    def note(call: Any, x: Any, given: layer_site.Operands, out: Any) -> None:
        activation, last = (getattr(y, "name", "identity") for y in call.activations)
        prologue = "gate" * (given.gate is not None) + "norm" * (given.x_scale is not None)
        chain = activation, last, given.residual is not None, prologue, given.sums is not None
        if not isinstance(x, layer_site.Means):
            cases.append(
                Case(tuple(x.shape[1:]), tuple(given.weight.shape), call.layer.geometry, *chain)
            )

    with (
        mock.patch.object(Layer, "is_faster", return_value=True),
        mock.patch.object(layer_site.LayerCall, "by_own_kernel", note),
    ):
        model = model.eval().to(image, memory_format=torch.channels_last)  # type: ignore[call-overload]
        ne.fuse(model, (image.to(memory_format=torch.channels_last),), cuda_graphs=False)(image)
    return list(dict.fromkeys(cases))


def microseconds(run: Callable[[], object], hopeless: float = math.inf) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def timed(work: Callable[[], object], repeats: int = 1) -> float:
        start.record()
        for _ in range(repeats):
            work()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / repeats

    if (once := timed(run)) > hopeless and (once := timed(run)) > hopeless:
        return once
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for _ in range(CALLS):
        run()
    graph.capture_end()
    # The GPU is still busy when the timed replays are launched.
    graph.replay()
    return timed(graph.replay, 1 if once > 50 else 2) / CALLS


class Problem:
    def __init__(self, case: Case, batch: int, dtype: torch.dtype) -> None:
        def draw(*sizes: int, dtype: torch.dtype = dtype) -> Tensor:
            x = torch.randn(sizes, device="cuda", dtype=dtype)
            return x.to(memory_format=torch.channels_last) if case.geometry and x.dim() == 4 else x

        self.case, self.x, filters = case, draw(batch, *case.x), case.weight[0]
        self.weight = draw(*case.weight) / math.sqrt(math.prod(case.weight[1:]))
        self.scale, self.bias = (draw(filters, dtype=torch.float32) for _ in range(2))
        self.folded = self.weight.movedim(0, -1).mul(self.scale).movedim(-1, 0).to(dtype)
        self.folded_bias, self.out = self.bias.to(dtype), self.product(self.x, None)
        self.residual = torch.randn_like(self.out) if case.has_residual else None
        self.gate = draw(batch, case.x[0], 1, 1) if case.prologue == "gate" else None
        has_norm = case.prologue == "norm"
        self.norm = [draw(case.x[0], dtype=torch.float32) if has_norm else None for _ in range(2)]
        self.is_alone = case[3:6] == ("identity", "identity", False)

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self.case.geometry:
            return F.conv2d(x, self.weight, None, *self.case.geometry)
        return F.linear(x, self.weight, bias)

    def ours(self, tiling: int | None) -> list[int]:
        case, vectors = self.case, (None, None) if self.is_alone else (self.scale, self.bias)
        epilogue = *vectors, self.residual, case.activation, (), case.sum_activation, ()
        geometry = (case.geometry or (1, 0, 1))[:3]
        rest = True, *geometry, self.gate, *self.norm, case.leaves_sums, tiling
        found: list[int] = layer_site.convolve(self.x, self.weight, self.out, *epilogue, *rest)[0]
        return found

    def theirs(self, with_cudnn_epilogue: bool = False) -> Tensor:
        """As a fused model runs it otherwise. A chain of only a scale and a bias is left out."""
        case, x, (scale, bias) = self.case, self.x, self.norm
        if case.prologue:
            term = ne.Term(x, self.gate) if scale is None else ne.Term(x, scale, bias, "relu")
            x = ne.fused_sum([term])
        if with_cudnn_epilogue and case.geometry:
            addends = (self.residual, 1) * case.has_residual
            fused: Any = getattr(torch, f"cudnn_convolution{'_add' * case.has_residual}_relu")
            return fused(x, self.folded, *addends, self.folded_bias, *case.geometry)  # type: ignore[no-any-return]
        y, dim = self.product(x, None), 1 if case.geometry else -1
        if self.is_alone:
            return y
        term = ne.Term(y, self.scale, self.bias, case.activation)
        terms = [term] if self.residual is None else [term, self.residual]
        y = ne.fused_sum(terms, activation=case.sum_activation, dim=dim, out=y)  # type: ignore[arg-type]
        if case.leaves_sums:
            torch.ops.torch_naryeltwise._mean_of_maps(y)
        return y

    def tilings(self) -> Iterator[tuple[int, list[int]]]:
        """Each is checked first."""
        expected = self.theirs()
        norm = partial(torch.linalg.vector_norm, dtype=torch.float32)
        bound = 3e-3 * float(norm(expected))
        for index in count():
            self.out.fill_(math.nan)
            if not (tiling := self.ours(index)):
                return
            assert norm(self.out - expected) < bound, (self.case, tiling)
            yield index, tiling


def measure(case: Case, batch: int, dtype: torch.dtype) -> dict[str, Any]:
    problem, times = Problem(case, batch, dtype), dict[str, float]()
    for index, tiling in problem.tilings():
        best = min(times.values(), default=math.inf)
        times[str(tiling)] = microseconds(partial(problem.ours, index), 2 * best + 200)
    is_dense = case.geometry is not None and case.geometry.groups == 1
    has_relu = is_dense and case[3:5] == ("identity", "relu") and case.weight[1] % 8 in (0, 3)
    theirs = [microseconds(partial(problem.theirs, x)) for x in {False, has_relu}]
    filters, width, *window = case.weight
    channels = width * (case.geometry.groups if case.geometry else 1)
    pixels = problem.out.numel() // filters
    layer = Layer(pixels, channels, filters, math.prod(window), dtype, case.geometry)
    saved = filters * (not (problem.is_alone or has_relu)) + channels * bool(case.prologue)
    is_chosen = layer.is_faster(Target(problem.x.device, False, True, False), saved)
    ours = times.get(str(problem.ours(None)), min(theirs))  # The site falls back on theirs.
    found = {"ours": ours, "theirs": min(theirs), "chosen": ours if is_chosen else min(theirs)}
    return case._asdict() | {"batch": batch, "dtype": str(dtype), "tilings": times} | found


def summarize(title: str, rows: list[dict[str, Any]]) -> None:
    def mean(ratio: Callable[[dict[str, Any]], float]) -> str:
        return f"{statistics.geometric_mean(map(ratio, rows)):.2f}"

    print(
        f"{title}: {len(rows)} layers, of which we take",
        f"{sum(x['chosen'] == x['ours'] for x in rows)}. The choice is",
        f"{mean(lambda x: x['theirs'] / x['chosen'])} times as fast as cuDNN and cuBLAS, and takes",
        f"{mean(lambda x: x['chosen'] / min(x['theirs'], *x['tilings'].values(), math.inf))}",
        "times as long as the best.",
    )


@torch.no_grad()
def main() -> None:
    options = parse_options(__doc__, MODELS)
    torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
    results = []
    for dtype, batches in BATCHES.items():
        image = torch.zeros(1, 3, 224, 224, device="cuda", dtype=dtype)
        cases = {x: 0 for name in options.cases for x in cases_of(timm.create_model(name), image)}
        for batch in batches:
            results += (rows := [measure(case, batch, dtype) for case in cases])
            summarize(f"{dtype}, batch {batch}", rows)
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "layers.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
