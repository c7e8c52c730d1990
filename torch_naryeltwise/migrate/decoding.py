"""Puts a graph in place of each module for which a state dict has a graph's keys.

A module is traced when the example first reaches it. All that ran before then has its stored
weights, so a model that branches on its weights or its data takes the stored model's way.
"""

import threading
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from .assembly import flat_name
from .copying import copy_of
from .facts import Observer
from .readings import graph_that_fits
from .state import restored_state
from .stored import MisfitError, Stored
from .tracing import is_library_module, trace
from .wrappers import FusedModel, Traced, plain_attributes


def decode(model: nn.Module, args: tuple[Any, ...], state_dict: Mapping[str, Any]) -> FusedModel:
    gpus = {x.device for x in tree_leaves(args) if isinstance(x, Tensor) and x.is_cuda}
    # Setting the generators back would make other threads draw the same numbers twice.
    generators = torch.random.fork_rng(gpus, enabled=threading.active_count() == 1)
    with torch.inference_mode(False), torch.no_grad(), generators:
        result, stored = FusedModel(copy_of(model)), Stored(state_dict)
        # Layers such as timm's attention cache values of their weights until they next train.
        result.model.train()
        result.model.eval()
        _mark_traced_children(result, stored)
        stored.load_into(result, _pending_in(result))
        try:
            with restored_state(result):
                result(*tree_map_only(Tensor, Tensor.clone, args))
        except MisfitError:
            raise
        except Exception as error:
            raise MisfitError(f"the call with the example failed: {error}") from error
        _put_graphs_in_place(result)
        stored.load_into(result)
    return result


class _Pending(nn.Module):
    """Holds the place of a traced module, until a call shows its arguments."""

    def __init__(self, module: nn.Module, stored: Stored) -> None:
        super().__init__()
        vars(self).update(plain_attributes(module))
        self._module, self._stored = module, stored.under("graph")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if "_traced" not in self._modules:
            self._traced = _decode_graph(self._module, args, kwargs, self._stored)
        return self._traced(*args, **kwargs)


def _pending_in(module: nn.Module) -> set[nn.Module]:
    return {part for part in module.modules() if isinstance(part, _Pending)}


def _mark_traced_children(parent: nn.Module, stored: Stored) -> None:
    for name, child in parent._modules.items():
        if child is None or (is_library_module(child) and not isinstance(parent, FusedModel)):
            continue
        if _was_traced(child, part := stored.under(name)):
            parent._modules[name] = _Pending(child, part)
        else:
            _mark_traced_children(child, part)


def _was_traced(module: nn.Module, stored: Stored) -> bool:
    own, inner = Stored(module.state_dict()).names(), stored.under("graph")
    if not stored.values:  # A graph keeps only the tensors that it uses, which may be none.
        return bool(own) and type(module).forward is not nn.Module.forward
    if own == {"graph"} and (namesake := module._modules.get("graph")) is not None:
        return not (inner.names_parts_of(namesake) or inner.names() == {"graph"})
    return stored.names() == {"graph"}


# Inference tensors have no version counters, by which writes are found.
@torch.inference_mode(False)
@torch.no_grad()
def _decode_graph(module: nn.Module, args: Any, kwargs: Any, stored: Stored) -> Traced:
    parts = [(p, part) for p, part in module.named_modules() if p and not is_library_module(part)]
    opaque = {part for path, part in parts if stored.under(flat_name(path)).names_parts_of(part)}
    graph, output = trace(module, args, kwargs, opaque)
    with restored_state(module):
        Observer(graph).run(*tree_map_only(Tensor, Tensor.clone, (*args, *kwargs.values())))
    fused = graph_that_fits(graph, stored, opaque)
    for name, child in fused.named_children():
        if child in opaque:
            _mark_traced_children(child, stored.under(name))
    stored.load_into(fused, _pending_in(fused))
    return Traced(module, args, kwargs, fused, output)


def _put_graphs_in_place(parent: nn.Module) -> None:
    for name, child in parent._modules.items():
        if isinstance(child, _Pending):
            if "_traced" not in child._modules:
                raise MisfitError(f"the example does not reach {child._stored.prefix[:-1]}")
            child = parent._modules[name] = child._traced
        if child is not None:
            _put_graphs_in_place(child)
