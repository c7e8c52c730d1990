"""The tensors that a captured forward pass saves for its backward pass.

The autograd graph of the capture is kept, and each replay fills the same memory again. So any later
backward pass, of whatever kind, can still run through that graph.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from .memory import borrowed, memory_of

SECOND_TIME = (
    "Trying to backward through the graph a second time, after its saved tensors have been freed. "
    "Specify retain_graph=True in the first call of backward() or autograd.grad()."
)
_OVERWRITTEN = (
    "one of the variables needed for gradient computation has been modified by an inplace operation"
)


class Activations:
    """Each saved tensor is known by its index."""

    def __init__(self, weights: Sequence[Tensor], device: torch.device) -> None:
        self._tensors: list[Tensor] = []
        self._weights: dict[int, Tensor] = {}  # those among them that are no part of the pool
        self._lasting, self._device = set(map(memory_of, weights)), device
        self._note_read: Callable[[int], None] | None = None
        self.are_allocated = True  # so that a further capture would leave them alone

    def pack(self, x: Tensor) -> tuple["Activations", int]:
        self._tensors.append(x.detach())
        if memory_of(x) in self._lasting or x.device != self._device:
            self._weights[len(self._tensors) - 1] = self._tensors[-1]
        return self, len(self._tensors) - 1

    @staticmethod
    def unpack(packed: tuple["Activations", int]) -> Tensor:
        self, index = packed
        x = self._tensors[index]
        assert self._note_read is not None
        self._note_read(index)
        return x

    def versions(self) -> list[int]:
        return [x._version for x in self._weights.values()]

    def overwritten_since(self, versions: list[int]) -> dict[int, str]:
        """With the error that autograd would raise for reading each."""
        now = self.versions()
        pairs = zip(self._weights, now, versions, strict=True) if now != versions else ()
        return {index: _OVERWRITTEN for index, new, old in pairs if new != old}

    @contextmanager
    def reading(self, invalid: dict[int, str], frees: bool) -> Iterator[set[int]]:
        """For a backward pass. Gives a set, which then holds those that it has read.

        If it `frees` them, the gradients reuse their memory, as they do in an ordinary pass.
        """
        read: set[int] = set()
        held: list[int] = []  # by the running node, which may read them again
        reader: object = None

        def note_read(index: int) -> None:
            nonlocal reader
            if index in invalid:
                raise RuntimeError(invalid[index])
            if frees and (node := torch._C._current_autograd_node()) is not reader:
                self._free(held)
                held.clear()
                reader = node
            read.add(index)
            held.append(index)

        self._note_read = note_read
        self.are_allocated &= not frees
        try:
            yield read
        finally:
            self._note_read = None
            self._free(range(len(self._tensors)) if frees else ())

    def _free(self, indices: Sequence[int]) -> None:
        for index in indices:
            if index not in self._weights:
                self._tensors[index] = borrowed(self._tensors[index])
