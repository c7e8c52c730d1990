"""opcheck, torch.compile, torch.export, ONNX and torch.fx."""

import io

import calls
import formulas
import onnxruntime
import pytest
import torch
from calls import CALLS
from formulas import assert_matches, assert_same_gradients
from torch._dynamo.backends.common import aot_autograd
from views import randn

import torch_naryeltwise as ne

ops = torch.ops.torch_naryeltwise
TERMS = {"roles": "xsx", "term_numbers": [1, 0.5, 2, 1, 0, 1], "term_activations": "relu,silu"}
# (op, its arguments, its keywords), of two maps and a vector for each channel.
OP_CALLS = [
    lambda x, y, v: ("eltwise", ([x, y, v[:, None, None].detach()], "max"), {}),
    lambda x, y, v: ("eltwise", ([x], "sum", [], v[:2]), {"numbers": [2], "number_positions": [0]}),
    lambda x, y, v: ("eltwise", ([x, y], "less"), {}),
    lambda x, y, v: ("eltwise", ([x.int(), y.long()], "bitwise_xor"), {}),
    lambda x, y, v: ("shortcut", ([x, v, y[:, :3]], [1.0, 2.0]), TERMS),
    lambda x, y, v: ("fused_sum", ([x, v, y], "relu"), TERMS),
    lambda x, y, v: ("activation_sum", (x, y, "leaky_relu"), {"parameters": [0.2]}),
    lambda x, y, v: ("normalize_bbox", (x, v), {}),
]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def operands(batch=2, device="cpu", layout="channels_last", grad=False):
    tensors = calls.operands((batch, 8, 3, 5), device=device, layout=layout)
    return tuple(x.requires_grad_(grad) for x in tensors)


class Everything(torch.nn.Module):
    def __init__(self, m=ne):
        super().__init__()
        self.m = m

    def forward(self, x, y, v):
        return torch.stack([call(self.m, x, y, v) for call in CALLS.values()])


def our_nodes(graph):
    """Functionalisation wraps an op that may write, and makes it the first argument."""
    wrapped = [node.args[0] for node in graph.nodes if "auto_functionalized" in str(node.target)]
    names = map(str, [node.target for node in graph.nodes] + wrapped)
    return [name for name in names if "torch_naryeltwise" in name]


@pytest.mark.parametrize("make", OP_CALLS)
def test_opcheck(make, device):
    name, arguments, keywords = make(*operands(device=device, grad=True))
    for op, keyword in [(getattr(ops, name), "out"), (getattr(ops, f"_formula_{name}"), "into")]:
        detached = torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, arguments)
        out = torch.empty_like(op(*detached, **keywords))
        for results in [
            torch.library.opcheck(op.default, arguments, keywords),
            torch.library.opcheck(op.out, detached, {**keywords, keyword: out}),
        ]:
            assert set(results.values()) == {"SUCCESS"}


def running(v):
    return torch.zeros_like(v), torch.ones_like(v)


NORM_CALLS = [
    lambda x, y, v: ("batch_norm", (x, *running(v), v, v, True, 0.2, 1e-3, "silu", y, "relu")),
    lambda x, y, v: ("batch_norm", (x, *running(v), v)),
    lambda x, y, v: ("group_norm", (x, 4, v, None, 1e-5, "relu", y, "mish")),
    lambda x, y, v: ("layer_norm", (x, [3, 5])),
    lambda x, y, v: ("rms_norm", (x, [5])),
    lambda x, y, v: ("add_layer_norm", (x, y, [5])),
    lambda x, y, v: ("add_rms_norm", (x, y, [8, 3, 5])),
]


@pytest.mark.parametrize("make", NORM_CALLS)
def test_opcheck_of_a_norm(make, device):
    name, arguments = make(*operands(device=device, grad=True))
    for op in (getattr(ops, name), getattr(ops, f"_formula_{name}")):
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("how", ["compile", "compile the op", "export", "trace"])
def test_running_statistics_are_updated_once_in_each_call(how, device):
    class Block(torch.nn.BatchNorm2d):
        def forward(self, x):
            norm = ops.batch_norm if how == "compile the op" else ne.batch_norm
            return norm(x, self.running_mean, self.running_var, self.weight, self.bias, True)

    block, twin = Block(8).to(device), torch.nn.BatchNorm2d(8).to(device).double()
    x = operands(device=device, grad=True)[0]
    if how == "export":
        block = run = torch.export.export(block, (x,)).run_decompositions().module()
    elif how == "trace":
        run = torch.jit.trace(block, (x,), check_trace=False)
        block.reset_running_stats()
    else:
        run = torch.compile(block, fullgraph=True)
    for _ in range(2):
        result, exact = run(x), twin(x.double())
        assert_matches(result, exact, torch.float32)
        if how != "export":
            assert_same_gradients(result, exact, [x])
    assert_matches(block.running_mean, twin.running_mean, torch.float32)
    assert_matches(block.running_var, twin.running_var, torch.float32)


@pytest.mark.parametrize("name", ["activation_sum_", "_formula_activation_sum_"])
def test_opcheck_in_place(name, device):
    x, y, _ = operands(device=device)
    results = torch.library.opcheck(getattr(ops, name).default, (x, y, "mish"))
    assert set(results.values()) == {"SUCCESS"}


def check_compiles_once_for_all_batch_sizes(function, formula, device):
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for batch in (2, 4, 9):
        inputs = operands(batch, device, grad=True)
        with torch.compiler.set_stance("default" if batch == 2 else "fail_on_recompile"):
            result, exact = compiled(*inputs), formula(*inputs)
        assert_matches(result, exact, torch.float32)
        assert_same_gradients(result, exact, inputs)


def test_wrappers_compile_once_for_all_batch_sizes(device):
    check_compiles_once_for_all_batch_sizes(Everything(), Everything(formulas), device)


def test_the_compiler_gets_the_wrappers_formulas_and_the_registered_kernels():
    def function(x, y, v):
        return Everything()(x, y, v), ops.normalize_bbox(x, v)

    def record(graph_module, _):
        kernels.extend(our_nodes(graph_module.graph))
        return graph_module

    kernels, backend = [], aot_autograd(fw_compiler=record)
    torch.compile(function, backend=backend, fullgraph=True)(*operands())
    assert kernels == ["torch_naryeltwise.normalize_bbox.default"]


def test_registered_ops_compile_once_for_all_batch_sizes(device):
    def ours(x, y, v):
        total = ops.shortcut([ops.eltwise([x, y], "max"), y[:, :3]])
        ops.activation_sum_(total, y, "mish")
        return ops.normalize_bbox(ops.fused_sum([total, v, x], "relu", roles="xsx"), v)

    def exact(x, y, v):
        total = formulas.shortcut([torch.maximum(x, y), y[:, :3]])
        total = formulas.activation_sum(total, y, "mish")
        return formulas.normalize_bbox(formulas.fused_sum([ne.Term(total, v), x], "relu"), v)

    check_compiles_once_for_all_batch_sizes(ours, exact, device)


def test_writes_compile(device):
    def function(x, y, v, buffer):
        ne.eltwise([x, y], "mul", out=buffer[:, :8])
        ne.normalize_bbox(x, v, out=buffer[:, 8:])
        return ne.activation_sum_(x, y, ne.Activation("leaky_relu", slope=1.5))

    x, y, v = operands(device=device)
    buffer = x.new_zeros(2, 16, 3, 5)
    parts = torch.cat([x.double() * y, formulas.normalize_bbox(x, v)], 1)
    total = torch.nn.functional.leaky_relu(x.double(), 1.5) + y
    assert torch.compile(function, fullgraph=True)(x, y, v, buffer) is x
    assert_matches(buffer, parts, torch.float32)
    assert_matches(x, total, torch.float32)


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_a_compiled_call_sees_each_new_float(backend, device):
    def function(m, x, number):
        total = m.shortcut([ne.Term(x, number), x], coeffs=[number, 1.0])
        return m.normalize_bbox(total, number, eps=number)

    compiled = torch.compile(function, backend=backend, fullgraph=True)
    x = randn((2, 9), device=device)
    for number in (0.5, 1.5, 2.5, 3.0):
        assert_matches(compiled(ne, x, number), function(formulas, x, number), torch.float32)


def test_reduce_overhead(gpu):
    def function(x, y, v):
        return ne.normalize_bbox(ops.activation_sum(ne.eltwise([x, y], "mul"), y, "mish"), v)

    compiled = torch.compile(function, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        x, y, v = inputs = operands(device=gpu, grad=True)
        exact = formulas.normalize_bbox(formulas.activation_sum(x.double() * y, y, "mish"), v)
        result = compiled(*inputs)
        assert_matches(result, exact, torch.float32)
        assert_same_gradients(result, exact, inputs)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_each_op_and_loads_again(strict, device):
    batch = {0: torch.export.Dim("batch", min=2)}
    program = torch.export.export(
        Everything(), operands(4, device), dynamic_shapes=(batch, batch, None), strict=strict
    )
    names = our_nodes(program.run_decompositions().graph)
    assert len(names) == len(CALLS) and not any("_formula_" in name for name in names)
    torch.export.save(program, file := io.BytesIO())
    inputs = operands(7, device)
    result = torch.export.load(file).module()(*inputs)
    assert_matches(result, Everything(formulas)(*inputs), torch.float32)


def test_export_of_mixed_numbers_and_writes():
    class Model(torch.nn.Module):
        def forward(self, x, y, v):
            total = ne.eltwise([1, x, 2.5, True], "mul")
            return ne.activation_sum_(total, ne.eltwise([y, y], out=torch.empty_like(y)), "relu")

    x, y, _ = inputs = operands()
    torch.export.save(torch.export.export(Model(), inputs), file := io.BytesIO())
    result = torch.export.load(file).module()(*inputs)
    assert_matches(result, (x.double() * 2.5).relu() + 2 * y, torch.float32)


def test_export_of_where_between_mixed_numbers():
    class Model(torch.nn.Module):
        def forward(self, x):
            return ne.eltwise([x > 0, 1, 2.5], "where") + ne.eltwise([True, x, x], "where")

    x = randn((9,))
    torch.export.save(torch.export.export(Model(), (x,)), file := io.BytesIO())
    exact = torch.where(x > 0, 1, 2.5) + x.double()
    assert_matches(torch.export.load(file).module()(x), exact, torch.float32)


def test_onnx_has_standard_ops_that_onnx_runtime_runs():
    class Model(Everything):
        def forward(self, x, y, v):
            sums = [ne.activation_sum(x, y, name) for name, _ in formulas.ACTIVATIONS.values()]
            sums += [ne.eltwise([x.abs(), y], op) for op in ("mean", "min", "prelu", "mod")]
            sums += [ne.activation_sum_(x.clone(), y, "silu")]
            return super().forward(x, y, v), torch.stack(sums)

    inputs = operands(layout="contiguous")
    model = torch.onnx.export(Model().eval(), inputs, dynamo=True, verbose=False).model_proto
    assert {node.domain for node in model.graph.node} == {""}
    session = onnxruntime.InferenceSession(model.SerializeToString())
    feeds = {name: x.numpy() for name, x in zip("xyv", inputs, strict=True)}
    everything, sums = map(torch.from_numpy, session.run(None, feeds))
    assert_matches(everything, Everything(formulas)(*inputs), torch.float32)
    assert_matches(sums, Model()(*(x.double() for x in inputs))[1], torch.float32)


def test_fx_traces_through_the_wrappers():
    traced = torch.fx.symbolic_trace(Everything())
    assert len(our_nodes(traced.graph)) == len(CALLS)
    inputs = operands()
    assert_matches(traced(*inputs), Everything(formulas)(*inputs), torch.float32)
