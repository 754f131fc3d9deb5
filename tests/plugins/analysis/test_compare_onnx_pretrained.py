"""The ONNX files that others have published for all-MiniLM-L6-v2, against the PyTorch model."""

import pytest

from optap_plugins.analysis import compare

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
transformers = pytest.importorskip("transformers")
files = pytest.importorskip("onnx_files")
pytestmark = [pytest.mark.pretrained, pytest.mark.long]

LAYER = "/encoder/layer.3/attention/self"


@pytest.fixture(scope="module")
def minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = ["The quick brown fox jumps over the lazy dog.", "Hello there"]
    example = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    return transformers.AutoModel.from_pretrained(name).eval(), dict(example)


@pytest.fixture(params=["model", "model_quantized"])
def path(request):
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{request.param}.onnx")


def test_the_file_is_ok_with_its_shares(minilm, path):
    result = compare(minilm[0], path, minilm[1])
    assert result.outcome == "rounding", result
    assert sum("/linear/" in row.address for row in result.rows) == 36
    assert sum(share for _, share in result.shares) == pytest.approx(1)


def test_padded_positions_do_not_count_as_ruined(minilm):
    from huggingface_hub import hf_hub_download

    tokenizer = transformers.AutoTokenizer.from_pretrained(minilm[0].name_or_path)
    long = "A much longer sentence about nothing in particular, which goes on and on for quite a number"
    example = dict(tokenizer(["Hi", f"{long} of tokens, really."], padding=True, return_tensors="pt"))
    result = compare(
        minilm[0], hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), example
    )
    assert result.ok and result.outputs["last_hidden_state"].rel_l2 > 0.5
    assert "Without the padded positions" in result.notes[-1]


@pytest.mark.parametrize("change", ["initializer", "attribute"])
def test_one_change_names_that_operator(minilm, path, tmp_path, change):
    graph = onnx.load(path)
    start = f"{LAYER}/value/MatMul" if change == "initializer" else f"{LAYER}/Softmax"
    place, node = next(it for it in enumerate(graph.graph.node) if it[1].name in (start, f"{start}_quant"))
    if change == "initializer":
        files.change_initializer(graph, node.input[1].replace("quantized", "scale"), lambda it: it * 1.1)
    else:
        files.set_attribute(node, "axis", 2)
    graph, names = files.anonymous(graph)
    onnx.save(graph, tmp_path / "changed.onnx")
    result = compare(minilm[0], tmp_path / "changed.onnx", minilm[1])
    operator = ".value/linear/0" if change == "initializer" else "/scaled_dot_product_attention/0"
    assert (result.culprit, result.confirmed) == (f"encoder.layer.3.attention.self{operator}", True)
    assert result.suspects[0].node == names["node", place]
