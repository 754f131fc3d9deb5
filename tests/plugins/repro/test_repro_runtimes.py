import pytest

import optap
from compare_models import cast, transformer
from optap_plugins.analysis import compare
from repro_scripts import elements, run, run_without_optap, script  # noqa: F401

# ruff: noqa: F811
pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("graphs")


def wrong_epsilon(model):
    node = [node for node in model.graph.node if node.op_type == "LayerNormalization"][-1]
    next(it for it in node.attribute if it.name == "epsilon").f = 0.5


def wrong_node(op_type, replacement):
    def transform(model):
        next(
            it for it in model.graph.node if it.op_type == op_type and "val" not in it.output[0]
        ).op_type = replacement

    return transform


@pytest.mark.long
@pytest.mark.parametrize(
    ("transform", "fix", "backend"),
    [
        (wrong_epsilon, ("epsilon=0.5", "epsilon=1e-5"), "onnxruntime"),
        (wrong_node("Add", "Sub"), ('"Sub"', '"Add"'), "onnxruntime"),
        (wrong_epsilon, ("epsilon=0.5", "epsilon=1e-5"), "openvino"),
    ],
)
def test_the_script_runs_the_nodes_at_fault_in_the_runtime(script, cache, transform, fix, backend):
    pytest.importorskip({"openvino": "optap_openvino"}.get(backend, backend))
    model, x = transformer()
    model = model[:1]
    fast = optap.offload(model, x, backend=backend, backend_options={"transform": transform}, cache=cache)
    compare(model, fast, x).save_repro(script)
    text = script.read_text()
    assert f"import {backend}" in text and text.count("helper.make_node(") <= 3
    assert run(script)[0] == 1 and elements(script) < 128
    assert run(script, fix)[0] == 0


@pytest.mark.slow
@pytest.mark.long
def test_an_offloaded_part_has_a_script_that_needs_no_optap(tmp_path, cache):
    model, x = transformer()
    other = cast(model)
    optap.offload(other, x, submodule="1", backend_options={"transform": wrong_epsilon}, cache=cache)
    path = compare(model, other, x).save_repro(tmp_path / "repro.py")
    assert run_without_optap(path).returncode == 1 and "1.norm/layer_norm/0" in path.read_text()


def test_a_backend_without_a_graph_has_no_script(script):
    model, x = transformer()
    other = cast(model)
    other[0].norm.eps = 0.5
    result = compare(model, optap.offload(other, x, backend="eager"), x)
    with pytest.raises(optap.OptapError, match="eager does not say how a script would run"):
        result.save_repro(script)
