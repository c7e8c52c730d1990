"""Copies of a call's tensors, which may be any views: expanded, overlapping or full of gaps."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

Backup = tuple[Tensor, Tensor]

_WIDEST_GAP = 8


def memory_of(x: Tensor) -> int:
    return int(x.untyped_storage()._cdata)


def distinct_elements(x: Tensor) -> Tensor:
    """An expanded dimension cannot be written, but its one real element can."""
    strides = x.stride()
    return x if all(strides) else x[tuple(slice(None if stride else 1) for stride in strides)]


def back_up(leaves: Iterable[Any]) -> list[Backup]:
    distinct = (distinct_elements(x) for x in leaves if isinstance(x, Tensor))
    return [(tensor, tensor.clone()) for tensor in distinct]


def put_back(backups: Iterable[Backup]) -> None:
    for tensor, values in backups:
        tensor.copy_(values)


def empty_in_same_order(x: Tensor) -> Tensor:
    """With the strides of `x`, unless it is a small part of its memory, as a tile of an image is.

    Its gaps then shrink, but stay gaps. So PyTorch's calls lay their results out as they do for
    `x`, and make a view or a copy of it as they do of `x`.
    """
    strides = list(x.stride())
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, strides, strict=True))
    if span > 2 * distinct_elements(x).numel():
        old_span = new_span = 1
        for stride, size, dim in sorted(zip(x.stride(), x.shape, range(x.dim()), strict=True)):
            if stride:
                strides[dim] = new_span + (stride != old_span) * min(new_span, _WIDEST_GAP)
            if stride and size > 1:
                old_span, new_span = stride * size, strides[dim] * size
    return x.new_empty_strided(x.shape, strides)


def _has_no_gaps(x: Tensor) -> bool:
    """Whether its elements lie side by side, and each once."""
    return torch.empty_like(x, device="meta").stride() == x.stride()


def is_dense(x: Tensor) -> bool:
    """Whether it fills its memory, with each element once."""
    return _has_no_gaps(x) and x.nbytes == x.untyped_storage().nbytes()


def is_one_run(x: Tensor) -> bool:
    """Whether some run of its memory holds its values, as they are and nothing else."""
    return _has_no_gaps(x) and not (x.is_conj() or x.is_neg() or x._is_zerotensor())


def borrowed(x: Tensor) -> Tensor:
    """The same elements, through a tensor that does not keep their memory allocated."""
    memory = x.untyped_storage()
    return _at_address(x, memory.data_ptr(), memory.nbytes(), x.storage_offset())


def borrowed_alone(x: Tensor) -> Tensor:
    """For a tensor that is one run. It then seems to share its memory with no other."""
    return _at_address(x, x.data_ptr(), x.nbytes, 0)


def _at_address(like: Tensor, address: int, nbytes: int, offset: Any) -> Tensor:
    unowned = torch._C._construct_storage_from_data_pointer(address, like.device, nbytes)
    twin = torch.empty(0, dtype=like.dtype, device=like.device)
    return twin.set_(unowned, offset, like.shape, like.stride())


def share_memory(tensors: Iterable[Any], others: Iterable[Tensor] = ()) -> bool:
    """Whether one of the tensors does so with another of them, or with one of the others."""
    memories = [memory_of(x) for x in tensors if isinstance(x, Tensor)]
    return len(set(memories).difference(map(memory_of, others))) < len(memories)


def version_of(tensor: Tensor) -> int:
    """An inference tensor has no counter of writes. Only inference mode may write it."""
    return 0 if tensor.is_inference() else tensor._version
