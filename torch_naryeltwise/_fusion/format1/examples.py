"""Runs modules on example arguments, without a trace of it, and compares what they give."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from .state import restored_state

# Of a result's norm. A deep network magnifies rounding, and a GPU's convolutions round to TF32.
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-3, torch.float16: 5e-2, torch.bfloat16: 0.25}
_TF32_TOLERANCE = 2e-2


class Example(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def copy(self) -> "Example":
        """For a call that may write into its arguments."""
        return Example(*tree_map_only(Tensor, Tensor.clone, (self.args, self.kwargs)))

    def values(self) -> tuple[Any, ...]:
        return (*self.args, *self.kwargs.values())

    def forked_randomness(self) -> Any:
        gpus = {x.device for x in tree_leaves(self) if isinstance(x, Tensor) and x.is_cuda}
        return torch.random.fork_rng(gpus)

    def add_to(self, examples: list["Example"]) -> None:
        """Unless one of them has the same shapes and settings."""
        if all(self._outline() != other._outline() for other in examples):
            examples.append(self.copy())

    def _outline(self) -> list[object]:
        leaves = tree_leaves(self.values())
        outlines = [(x.shape, x.dtype) if isinstance(x, Tensor) else repr(x) for x in leaves]
        return [*self.kwargs, *outlines]


class Outcome(NamedTuple):
    result: Any
    arguments: Example  # after the call
    changed_attributes: list[str]

    def agrees_with(self, expected: "Outcome") -> bool:
        found, wanted = (_leaves((o.result, o.arguments.values())) for o in (self, expected))
        tensors = [x for x in wanted if isinstance(x, Tensor)]
        tolerance = max(map(_tolerance, tensors), default=0.0)
        return len(found) == len(wanted) and all(
            _is_close(a, b, tolerance) for a, b in zip(found, wanted, strict=True)
        )


def run(function: Callable[..., Any], example: Example, owner: nn.Module) -> Outcome:
    """Every run sees the same random numbers, and the same state of `owner`."""
    own = example.copy()
    with example.forked_randomness(), restored_state(owner) as changed:
        result = tree_map_only(Tensor, Tensor.clone, function(*own.args, **own.kwargs))
    return Outcome(result, own, changed)


def _leaves(tree: Any) -> list[Any]:
    """Dataclasses are opened too."""
    return [
        part
        for leaf in tree_leaves(tree)
        for part in (_leaves(vars(leaf)) if dataclasses.is_dataclass(leaf) else [leaf])
    ]


def _tolerance(x: Tensor) -> float:
    dtype = x.dtype
    if x.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
    return _TF32_TOLERANCE if x.is_cuda and dtype == torch.float32 else _TOLERANCES.get(dtype, 0.0)


def _is_close(found: Any, expected: Any, tolerance: float) -> bool:
    if type(found) is not type(expected):
        return False
    if isinstance(expected, float):
        found, expected = torch.tensor(found), torch.tensor(expected)
    if not isinstance(expected, Tensor):
        return not isinstance(expected, (int, str)) or found == expected
    if found.shape != expected.shape or found.dtype != expected.dtype:
        return False
    found, expected = (
        x.dequantize() if x.is_quantized else x.to_dense() for x in (found, expected)
    )
    wide = torch.promote_types(expected.dtype, torch.float64)
    # Rounding once can avoid an overflow, so only finite values must be met.
    finite = expected.isfinite()
    found, expected = (x.to(wide).where(finite, 0) for x in (found, expected))
    return bool((found - expected).norm() <= tolerance * expected.norm())
