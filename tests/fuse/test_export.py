"""Compilers and exporters get the right graph or an error, from fused models and from the ops."""

import io

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from fusing import C, Parts, assert_same_answers, batch_norm, images, kernels_of
from stored_models import EverySite, stored
from torch import nn

import torch_naryeltwise as ne
from fuse.test_module import every_rule

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)
ops = torch.ops.torch_naryeltwise


def blocks():
    def block():
        return nn.Sequential(nn.Conv2d(C, C, 1), batch_norm(), nn.ReLU())

    return nn.Sequential(block(), block()).eval()


def through_onnx(model, example, x, dynamo, **options):
    if dynamo:
        proto = torch.onnx.export(
            model, (example,), dynamo=True, verbose=False, **options
        ).model_proto
    else:
        torch.onnx.export(model, (example,), file := io.BytesIO(), dynamo=False, **options)
        proto = onnx.load_from_string(file.getvalue())
    assert {node.domain for node in proto.graph.node} <= {""}
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    feeds = {given.name: x.numpy() for given in session.get_inputs()}
    return torch.from_numpy(session.run(None, feeds)[0]).double()


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compile(fullgraph, device):
    model = Parts(every_rule, inner=blocks()).to(device)
    fused = ne.fuse(model, (images(device),))
    torch.compiler.reset()
    for ours, theirs in ((fused, model), (fused.inner, model.inner)):
        compiled = torch.compile(ours, fullgraph=fullgraph, backend="aot_eager")
        assert_same_answers(compiled, theirs, images(device))


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_the_models_dynamic_shapes(strict):
    model, dynamic = blocks(), {"input": {0: torch.export.Dim("batch")}}
    fused = ne.fuse(model, (images(),))
    exported = torch.export.export(fused, (images(),), dynamic_shapes=dynamic, strict=strict)
    assert_same_answers(exported.module(), model, images(batch=5))


@pytest.mark.parametrize(
    "convert",
    [torch.jit.script, torch.fx.symbolic_trace, lambda model: torch.jit.trace(model, images())],
)
def test_torchscript_and_fx(convert):
    model = blocks()
    assert_same_answers(convert(ne.fuse(model, (images(),))), model, images(batch=5))


def test_a_graph_module_can_be_fused():
    model = blocks()
    fused = ne.fuse(torch.fx.symbolic_trace(model).eval(), (images(),))
    torch.save(fused, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same_answers(loaded, model, images(batch=5))
    assert "2 fused" in ne.explain(fused)


def test_an_exported_program_can_be_fused():
    model, dynamic = blocks(), {"input": {0: torch.export.Dim("batch")}}
    program = torch.export.export(model, (images(),), dynamic_shapes=dynamic).module()
    fused = ne.fuse(program, (images(),))
    assert_same_answers(fused, model, images(batch=5))
    assert kernels_of(fused, images()) == {"fused_sum": 2} and program.training
    with pytest.raises((AssertionError, RuntimeError), match=r"Guard failed|Expected input"):
        fused(images(side=9))


def test_a_program_that_was_exported_in_training_mode_goes_on_training():
    model, x = blocks().train(), images()
    fused = ne.fuse(torch.export.export(model, (x,)).module(), (x,))
    torch.testing.assert_close(fused(x), model(x))
    torch.testing.assert_close(fused.state_dict(), model.state_dict())


def test_vmap():
    model = blocks()
    x = torch.stack([images(), images()])
    torch.testing.assert_close(torch.vmap(ne.fuse(model, (x[0],)))(x)[1], model(x[1]))


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_of_a_fused_model(dynamo):
    model, x = blocks(), images(batch=5)
    options = {"input_names": ["input"], "dynamic_axes": {"input": {0: "batch"}}}
    found = through_onnx(ne.fuse(model, (images(),)), images(), x, dynamo, **options)
    torch.testing.assert_close(found, model.double()(x.double()), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_of_a_model_from_the_first_release(dynamo):
    x, expected = stored("format1", EverySite, "answer.pt")
    found = through_onnx(stored("format1", EverySite, "whole.pt"), x + 1, x, dynamo)
    torch.testing.assert_close(found.float(), expected["joined"])


def written(write, select=lambda y: y):
    """The buffer is returned, and not the call's own result."""

    def function(x):
        y = x * 2
        write(select(y), select(x))
        return y

    return function


def native_write(y, x):
    y.copy_(y.relu() + x)


def fill_a_buffer(x):
    buffer = torch.empty_like(x)
    first, second = buffer[:, : x.size(1) // 2], buffer[:, x.size(1) // 2 :]
    part = ne.activation_sum(x[:, :4], x[:, :4], "relu", out=first)
    ne.eltwise([part, x[:, 4:]], out=second)
    return buffer


def filled_buffer(x):
    part = x[:, :4].relu() + x[:, :4]
    return torch.cat([part, part + x[:, 4:]], 1)


WRITES = [
    lambda y, x: ne.activation_sum_(y, x, "relu"),
    lambda y, x: ne.activation_sum(y, x, "relu", out=y),
    lambda y, x: ne.fused_sum([ne.Term(y, activation="relu"), x], out=y),
]
DIRECT_WRITES = [
    lambda y, x: ops.activation_sum_(y, x, "relu"),
    lambda y, x: ops.activation_sum.out(y, x, "relu", out=y),
]
CALLS = [
    (lambda x: ne.eltwise([x, x * x, 0.5], "max"), lambda x: x.maximum(x * x).clamp(min=0.5)),
    (lambda x: ne.shortcut([x, x[:, :3]]), lambda x: x + F.pad(x[:, :3], (0, 0, 0, 0, 0, 5))),
    (lambda x: ne.activation_sum(x, x, "mish"), lambda x: F.mish(x) + x),
    (
        lambda x: ne.fused_sum([ne.Term(x, x[0, :, 0, 0], 1), x], activation="silu"),
        lambda x: F.silu(x * x[0, :, :1, :1] + 1 + x),
    ),
    (lambda x: ne.normalize_bbox(x, 2.0), lambda x: 2 * F.normalize(x)),
    (lambda x: ne.group_norm(x, 2, residual=x), lambda x: F.group_norm(x, 2) + x),
    (
        lambda x: ne.batch_norm(x, None, None, training=True),
        lambda x: F.batch_norm(x, None, None, training=True),
    ),
    (lambda x: ne.add_layer_norm(x, x, 7)[0], lambda x: F.layer_norm(x + x, [7])),
    (lambda x: ne.rms_norm(x, x.shape[-1:], eps=0.5), lambda x: F.rms_norm(x, [7], eps=0.5)),
    *((written(write), written(native_write)) for write in WRITES),
    (fill_a_buffer, filled_buffer),
    (written(WRITES[0], lambda y: y[1, 2:5]), written(native_write, lambda y: y[1, 2:5])),
    (
        lambda x: ne.activation_sum_((x * 2).flatten(), x.flatten(), "relu").view_as(x),
        written(native_write),
    ),
    (written(WRITES[2], lambda y: y[:, 2:5]), written(native_write, lambda y: y[:, 2:5])),
]


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_of_the_wrappers(dynamo):
    model, x = Parts(lambda m, x: torch.stack([ours(x) for ours, _ in CALLS])), images()
    expected = torch.stack([theirs(x.double()) for _, theirs in CALLS])
    torch.testing.assert_close(
        through_onnx(model, images(), x, dynamo), expected, rtol=1e-5, atol=1e-5
    )


VIEWS = [
    lambda y: y.view(-1),
    lambda y: y.chunk(2, 1)[1],
    lambda y: y.narrow(1, 2, 3),
    lambda y: y.transpose(0, 1)[0],
]


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize(
    "ours, theirs",
    [
        (lambda x: ops.activation_sum(x, x, "relu"), lambda x: x.relu() + x),
        *((written(write), written(native_write)) for write in DIRECT_WRITES),
        *((written(WRITES[0], view), written(native_write, view)) for view in VIEWS),
    ],
)
def test_a_direct_call_or_a_write_into_a_view_is_never_dropped(ours, theirs, dynamo):
    x = images()
    try:
        found = through_onnx(Parts(lambda m, x: ours(x)), images(), x, dynamo)
    except RuntimeError as error:
        assert "torch_naryeltwise" in str(error)
    else:
        torch.testing.assert_close(found, theirs(x.double()), rtol=1e-5, atol=1e-5)
