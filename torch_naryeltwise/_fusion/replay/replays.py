"""Decides which calls of a fused graph are replayed, and keeps their CUDA graphs."""

import threading
from collections import deque
from collections.abc import Hashable
from functools import partial
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch import Tensor, backends, fx
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from ..graph.aliasing import launches
from ..graph.guards import raise_if_interruption
from ..graph.notes import notes
from ..program import Version
from .captured_call import CapturedCall
from .memory import memory_of

REPLAY_DEVICES = ("cuda",)
# None is ever given up for another, since the memory pool does not shrink when a graph goes.
MOST_REPLAYS = 16
# Sizes are captured when they come back this soon, so a sweep over sizes takes no places.
_RECENT_SIZES = 16
# fmt: off
_SETTINGS = attrgetter(
    "cudnn.enabled", "cudnn.deterministic", "cudnn.conv.fp32_precision", "cudnn.rnn.fp32_precision",
    "cuda.matmul.fp32_precision", "cuda.matmul.allow_fp16_accumulation",
    *(f"cuda.matmul.allow_{name}_reduced_precision_reduction" for name in ("fp16", "bf16")),
)
_SWITCHES = (
    backends.cuda.flash_sdp_enabled, backends.cuda.mem_efficient_sdp_enabled,
    backends.cuda.cudnn_sdp_enabled, torch.are_deterministic_algorithms_enabled,
)
# fmt: on


class Call(Protocol):
    leaves: list[Any]  # its tensors and numbers
    sizes: tuple[Hashable, ...]  # their sizes and strides, or their values


def replay_device(leaves: list[Any]) -> torch.device | None:
    tensors = (x for x in leaves if isinstance(x, Tensor))
    return next((x.device for x in tensors if x.device.type in REPLAY_DEVICES), None)


def saves_launches(graph: fx.Graph, is_root: bool) -> bool:
    """A replay takes a launch itself, and a copy for each input and each result.

    The whole model is replayed in any case, since that is what its user has asked for.
    """
    inputs = (node for node in graph.find_nodes(op="placeholder") if not notes(node).is_weight)
    copies = len([*inputs, *graph.output_node().all_input_nodes])
    return sum(map(launches, graph.nodes)) > (0 if is_root else copies + 1)


class Replays:
    """A CUDA graph reads the weights where they lie, so new values need no new one."""

    def __init__(
        self, traced: Call, weights: tuple[Tensor, ...], device: torch.device, writes_inputs: bool
    ) -> None:
        self._weights, self._device, self._may_write_inputs = weights, device, writes_inputs
        # Kernels get these as numbers, which a capture fixes.
        self._host_weights = [x for x in weights if x.device != device]
        self._captured: dict[Hashable, CapturedCall | None] = {}
        self._captured_for: tuple[Any, int] | None = None
        self._recent = deque([self._key_of(traced)], _RECENT_SIZES)
        self._lock = threading.Lock()
        self._failure = ""

    def find(self, call: Call, version: Version, addresses: int) -> CapturedCall | None:
        """None if this call must launch its kernels one by one. `addresses` tells if a weight has
        been given other memory."""
        if _is_observed() or (self._may_write_inputs and _share_memory(call.leaves)):
            return None
        key, state = self._key_of(call), (version.function, addresses)
        with self._lock:
            if self._captured_for not in (None, state):
                self._captured.clear()
                self._recent.clear()  # Weights that keep moving must not cost a capture each time.
            self._captured_for = state
            if key not in self._captured and len(self._captured) < MOST_REPLAYS:
                if key in self._recent:
                    self._captured[key] = self._capture(call, version)
                else:
                    self._recent.append(key)
            return self._captured.get(key)

    def _key_of(self, call: Call) -> Hashable:
        """A CUDA graph fixes its numbers, and the kernels that PyTorch's settings chose."""
        numbers: list[Any] = [x for x in call.leaves if type(x) is float]
        numbers += [x.tolist() for x in self._host_weights]
        settings = _SETTINGS(backends), *[is_on() for is_on in _SWITCHES]
        return call.sizes, repr(numbers), settings  # 0.0 equals -0.0, but not as text.

    def _capture(self, call: Call, version: Version) -> CapturedCall | None:
        if any(isinstance(x, Tensor) and not x.numel() for x in call.leaves):
            return None
        # Autocast's copies of the weights end with its region, and the CUDA graph would not.
        had_cache = torch.is_autocast_cache_enabled()
        try:
            torch.set_autocast_cache_enabled(False)
            # Later calls could not write the buffers if they were inference tensors.
            with torch._C._InferenceMode(False):
                torch._C._set_grad_enabled(False)
                return CapturedCall(partial(self._run, version), call.leaves, self._device)
        except Exception as error:
            raise_if_interruption(error)
            self._failure = str(error).partition("\n")[0]
            return None
        finally:
            torch.set_autocast_cache_enabled(had_cache)

    def _run(self, version: Version, *leaves: Any) -> Any:
        inputs = *leaves, *self._weights
        return version.function(*inputs, *version.derive(inputs))

    def describe(self) -> tuple[str, str]:
        """How many CUDA graphs there are, and a remark."""
        count = sum(captured is not None for captured in list(self._captured.values()))
        if self._failure:
            return str(count), f"a capture failed: {self._failure}"
        is_full = len(self._captured) >= MOST_REPLAYS
        return str(count), "full, so further sizes are not replayed" if is_full else "-"


def _is_observed() -> bool:
    """A tensor mode, such as a counter of operations, must see each call."""
    return bool(torch._C._len_torch_dispatch_stack()) or (
        torch._C._is_torch_function_mode_enabled()
        and not all(isinstance(x, DeviceContext) for x in _get_current_function_mode_stack())
    )


def _share_memory(leaves: list[Any]) -> bool:
    """Their copies would not, so a write into one would not show in the other."""
    memories = [memory_of(x) for x in leaves if isinstance(x, Tensor)]
    return len(set(memories)) < len(memories)
