"""Runs an op on `DTensor`s: each process calls the kernel on its own samples.

Sharding along the batch is kept. Any other placement is replicated first.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

# These have no batch dimension, whatever their shape.
_RUNNING = ("running_mean", "running_var")
_PARAMETERS = ("coeff_tensor", "weight", "bias", *_RUNNING)


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def call(op: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    named = dict(zip((argument.name for argument in op._schema.arguments), arguments, strict=False))
    named.update(keywords)
    # Checks the whole tensors, so that every process raises the same error.
    whole = op(**tree_map_only(Tensor, _on_meta, named))
    if whole is not None:
        return _on_shards(op, named, whole)

    if op.overloadpacket.__name__ == "activation_sum_":
        target, named["x"] = named["x"], named["x"].clone()
        op = torch.ops.torch_naryeltwise.activation_sum.default
    else:
        tensors = [value for value in tree_leaves(named) if isinstance(value, Tensor)]
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise RuntimeError(f"{op}: out= does not support automatic differentiation")
        target, op = named.pop("out"), op.overloadpacket.default
    target.copy_(call(op, (), named))
    return None


def _mixes_samples(named: dict[str, Any], rank: int) -> bool:
    """Whether the op sums or lays its channels along the batch."""
    along_batch = named.get("dim", named.get("start_dim")) in (0, -rank)
    spans_all = len(named.get("normalized_shape", ())) == rank
    return along_batch or spans_all or bool(named.get("training"))


def _on_shards(op: Any, named: dict[str, Any], wholes: Any) -> Any:
    # Whoever holds a DTensor has paid for this import already.
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    whole = tree_leaves(wholes)[0]

    def has_batch(name: str, tensor: Tensor) -> bool:
        same_batch = tensor.dim() == whole.dim() > 0 and len(tensor) == len(whole) > 1
        return same_batch and not _mixes_samples(named, whole.dim()) and name not in _PARAMETERS

    given = [
        (n, t) for n, value in named.items() for t in tree_leaves(value) if isinstance(t, DTensor)
    ]
    mesh = given[0][1].device_mesh
    if any(tensor.device_mesh != mesh for _, tensor in given):
        raise ValueError(f"{op}: all DTensors must be on the same device mesh")
    batched = [tensor.placements for name, tensor in given if has_batch(name, tensor)]
    is_split = [any(own[axis] == Shard(0) for own in batched) for axis in range(mesh.ndim)]
    placements = [Shard(0) if split else Replicate() for split in is_split]
    replicated = [Replicate()] * mesh.ndim

    def local(name: str, tensor: Tensor) -> Tensor:
        shared = (
            tensor if isinstance(tensor, DTensor) else DTensor.from_local(tensor, mesh, replicated)
        )
        if has_batch(name, tensor):
            return shared.redistribute(placements=placements).to_local()
        # Each process finds only its own samples' share of this one's gradient.
        shares = [Partial() if split else Replicate() for split in is_split]
        return shared.redistribute(placements=replicated).to_local(grad_placements=shares)

    def locals_of(name: str, value: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: local(name, tensor), value)

    def assemble(shard: Tensor, like: Tensor) -> Tensor:
        return DTensor.from_local(shard, mesh, placements, shape=like.shape, stride=like.stride())

    shards = {name: locals_of(name, value) for name, value in named.items()}
    results = op(**shards)
    for name in _RUNNING if named.get("training") else ():
        # If it was sharded, the op has updated a gathered copy.
        if isinstance(named[name], DTensor):
            named[name].copy_(DTensor.from_local(shards[name], mesh, replicated))
    return tree_map(assemble, results, wholes)
