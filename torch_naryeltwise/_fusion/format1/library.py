"""Tells the modules of PyTorch and of this package, which are never looked into, from a model's."""

from torch import nn

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_LIBRARIES = ("torch.nn.", "torch.ao.", "torch.jit.", "torch._dynamo.", "torch_naryeltwise.")


def is_library_module(module: nn.Module) -> bool:
    kind = type(module)  # a spy would take isinstance for a use by the model
    return kind.__module__.startswith(_LIBRARIES) and not issubclass(kind, _CONTAINERS)
