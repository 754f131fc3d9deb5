"""Inside an offloaded module."""

import pytest
import torch

import optap
from compare_models import blamed, cast, transformer
from optap_plugins.analysis import compare

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")


@pytest.fixture(scope="module")
def offload(tmp_path_factory):
    cache = tmp_path_factory.mktemp("graphs")

    def make(model, x, backend="onnxruntime", submodule=None, **options):
        return optap.offload(
            model, x, backend=backend, backend_options=options, submodule=submodule, cache=cache
        )

    return make


def last_norm_spoiled(graph):
    node = [node for node in graph.graph.node if node.op_type == "LayerNormalization"][-1]
    next(it for it in node.attribute if it.name == "epsilon").f = 1e-3


def first_sum_spoiled(graph):
    next(node for node in graph.graph.node if node.op_type == "Add" and "add" in node.name).op_type = "Sub"


def test_a_sound_graph_has_no_culprit(offload):
    model, x = transformer()
    fast = offload(model, x)
    result = compare(model, fast, x)
    assert (result.ok, result.notes) == (True, [])
    assert {"0.attn.qkv/linear/0", "0/gelu/0", "1/add/1"} <= {row.address for row in result.rows}
    with torch.no_grad():
        assert result.outputs["output"].max_abs == pytest.approx(float((fast(x) - model(x)).abs().max()))


@pytest.mark.parametrize(
    ("transform", "address"), [(last_norm_spoiled, "1.norm/layer_norm/0"), (first_sum_spoiled, "0/add/0")]
)
def test_a_wrong_node_is_found_by_address(offload, transform, address):
    model, x = transformer()
    result = compare(model, offload(model, x, transform=transform), x)
    assert blamed(result) == [(address, "runtime")]
    assert "compare_models.py:" in result.suspects[0].source


def test_a_wrong_node_in_an_offloaded_part_is_found_by_address(offload):
    model, x = transformer()
    candidate = cast(model)
    part = offload(candidate, x, submodule="1", transform=last_norm_spoiled)
    assert blamed(compare(model, candidate, x)) == [("1.norm/layer_norm/0", "runtime")]
    assert compare(model[1], part, x).culprit == "norm/layer_norm/0"
    offload(candidate, x, submodule="1")
    assert compare(model, candidate, x).ok


def test_an_error_that_exposing_the_values_removes_is_reported(offload, monkeypatch):
    model, x = transformer()
    fast = offload(model, x, transform=first_sum_spoiled)
    monkeypatch.setitem(vars(fast), "inspect", offload(model, x).inspect)
    result = compare(model, fast, x)
    assert (result.culprit, result.ok) == (None, False)
    assert "in an ordinary run" in result.notes[0]


def test_openvino_in_bfloat16_is_reported_as_a_lower_precision(offload):
    pytest.importorskip("optap_openvino")
    model, x = transformer()
    assert compare(model, offload(model, x, "openvino"), x).ok
    fast = offload(model, x, "openvino", precision="bf16")
    if fast.precision != "bfloat16":
        pytest.skip("this processor has no bfloat16")
    result = compare(model, fast, x)
    assert {row.reason for row in result.suspects} == {"precision"}
    assert "computes in bfloat16, a lower precision than the module's float32" in str(result)

    faulty = offload(model, x, "openvino", precision="bf16", transform=first_sum_spoiled)
    assert compare(model, faulty, x).culprit == "0/add/0"


def test_an_offloaded_module_is_no_reference_and_has_no_gradients(offload):
    model, x = transformer()
    fast = offload(model, x, "eager")
    assert compare(model, fast, x).ok
    with pytest.raises(optap.ConfigError, match="only be a candidate"):
        compare(fast, model, x)
    with pytest.raises(optap.ConfigError, match="no gradients"):
        compare(model, fast, x, gradients=True)
