"""A model in ONNX Runtime on the CPU, with as many threads as torch has."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn


def in_onnx_runtime(
    model: nn.Module, inputs: Sequence[tuple[Tensor, ...]]
) -> Callable[..., list[Tensor]]:
    """The function takes one of these sets of inputs, and returns the model's tensors in order."""
    import onnxruntime  # A run on a GPU does without it.

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin during a call, as by default, but not on into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # ONNX Runtime reads contiguous arrays only, and should not pay for that copy in each call.
    dense = {given: tuple(x.contiguous() for x in given) for given in inputs}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")  # Weights of over 2 GB fit only in a file of their own.
        torch.onnx.export(model, dense[inputs[0]], path, dynamo=True, verbose=False)
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [argument.name for argument in session.get_inputs()]
    feeds = {
        given: {name: x.numpy() for name, x in zip(names, tensors, strict=True)}
        for given, tensors in dense.items()
    }
    return lambda *given: [torch.from_numpy(x) for x in session.run(None, feeds[given])]
