"""The programs that compute "got" in another way than eager PyTorch does."""

import operator

import pytest
import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import config

from optap_plugins.repro import (
    Compiled,
    Gradients,
    NotReproducibleError,
    OnnxNodes,
    Operators,
    Repro,
    Reproducer,
    Step,
    Variable,
    onnx_runtime,
    steps_of_graph,
)
from optap_plugins.repro.literals import literal
from optap_plugins.repro.user_code import UserCode
from repro_scripts import elements, run, run_without_optap, script, stored  # noqa: F401

# ruff: noqa: F811
REPLACEMENT = torch.cos


def swap(graph):
    for node in graph.nodes:
        if node.target is torch.sin:
            node.target = REPLACEMENT


def swapping_backend(module, inputs):
    swap(module.graph)
    module.recompile()
    return module.forward


def save(script, function, *, gradients=False, **compiling):
    def build(tensors):
        x = tensors.add(torch.randn(40, 96))
        first, *calls, _ = fx.symbolic_trace(function).graph.nodes
        steps = tuple(steps_of_graph(calls, {first: Variable(x.name)}).values())
        weights = Gradients((x.name,), (tensors.add(torch.randn(40, 96), "g"),)) if gradients else None
        eager = Operators((x,), steps, steps[-1].results, weights)
        got = Compiled.of(eager, **compiling)
        return [Repro(notes=(), got=got, expected=eager, dtype=torch.float32, any_size=True)]

    return Reproducer.of(build).save(script, "the culprit")


@pytest.mark.parametrize("gradients", [False, True])
def test_a_backend_of_the_users_is_copied_into_the_script(script, gradients):
    save(
        script,
        lambda x: torch.sin(x.T[:] * 2).T,
        gradients=gradients,
        backend=swapping_backend,
        dynamic=False,
    )
    assert run(script)[0] == 1 and stored(script)["x0"].shape == (4, 4)
    assert run(script, ("REPLACEMENT = torch.cos", "REPLACEMENT = torch.sin"))[0] == 0


def wrong_backward(module, inputs):
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.cos.default):
        node.target = torch.ops.aten.sin.default
    module.recompile()
    return module.forward


@pytest.mark.long
def test_a_backend_that_aot_autograd_has_made_is_made_again(script):
    backend = aot_autograd(fw_compiler=lambda module, _: module.forward, bw_compiler=wrong_backward)
    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))  # its first call changes it
    save(script, lambda x: torch.sin(x), gradients=True, backend=backend)
    assert run(script)[0] == 1
    assert run(script, ("aten.sin.default", "aten.cos.default"))[0] == 0


def test_a_lambda_is_told_from_the_others_in_its_line():
    functions = lambda x: x + 1, lambda x: (lambda y: y * 2)(x) * 3, lambda x: REPLACEMENT, lambda x: 7
    code = UserCode()
    text = literal(code.spell(functions))
    exec("\n".join(code.definitions), scope := {"torch": torch})
    assert [it(5) for it in eval(text, scope)] == [6, 30, torch.cos, 7]


def test_a_script_has_only_the_settings_that_differ_from_the_defaults(script):
    with config.patch(fallback_random=True):
        pass
    with config.patch(epilogue_fusion=False):
        text = save(script, lambda x: torch.sin(x), backend=swapping_backend).read_text()
    assert '"epilogue_fusion": False' in text and "fallback_random" not in text


def test_a_healthy_backend_gives_no_script(script):
    with pytest.raises(Exception, match="run alone, the operators are right"):
        save(script, lambda x: torch.sin(x), backend="eager")


@pytest.mark.slow
@pytest.mark.long
def test_inductors_settings_go_with_the_script(tmp_path):
    with config.patch({"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"}):
        path = save(tmp_path / "repro.py", lambda x: torch.relu(x) * 2, mode="default")
    assert run_without_optap(path).returncode == 1
    assert run(path, ('"accuracy"', "None"))[0] == 0


def test_a_graph_with_other_code_than_torchs_is_refused():
    graph = fx.Graph()
    node = graph.call_function(swap, (x := graph.placeholder("x"),))
    with pytest.raises(NotReproducibleError, match="needs the model's code"):
        steps_of_graph([node], {x: Variable("x")})
    node = graph.call_function(operator.neg, (x,))
    assert steps_of_graph([node], {x: Variable("x")})[node].lines() == ["v0 = operator.neg(x)"]


def test_onnx_nodes_are_cut_out_of_their_graph_with_their_weights(script):
    parser = pytest.importorskip("onnx.parser")
    pytest.importorskip("onnxruntime")
    weight = torch.randn(32, 48)
    model = parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18]>
        graph (float[16, 32] x, float[32, 48] weight) => (float[16, 48] y) {
            before = Sin(x)
            product = Gemm<alpha = 1.5>(before, weight)
            shape = Constant<value = int64[3] {1, 16, 48}>()
            shaped = Reshape(product, shape)
            y = Relu(shaped)
        }""")
    model.graph.node[1].name = "a\nexit(7)"

    def build(tensors):
        x, w = tensors.add(torch.randn(16, 32)), tensors.add(weight, "w")
        got = OnnxNodes.between(
            model, {"before": x}, ["shaped"], tensors, onnx_runtime(), {"weight": weight}.get
        )
        steps = (
            Step("torch.mm", (Variable(x.name), Variable(w.name)), {}, ("v0",)),
            Step("torch.unsqueeze", (Variable("v0"), 0), {}, ("v1",)),
        )
        return [Repro(notes=(), got=got, expected=Operators((x, w), steps, ("v1",)), dtype=torch.float32)]

    Reproducer.of(build).save(script, "the culprit")
    text = script.read_text()
    assert run(script)[0] == 1 and elements(script) <= 8 and "Sin" not in text and "Relu" not in text
    assert run(script, ("alpha=1.5", "alpha=1.0"))[0] == 0
