"""A model against an ONNX file. tests/scoreboards/files plants seeded faults in many more files."""

import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import optap
from miscompiling import replacing
from optap.runtime import BackendError
from optap_plugins.analysis import assert_same, compare, save_run
from optap_plugins.cli.compare import compare as command

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
files = pytest.importorskip("onnx_files")


class Case:
    """A model, and the files that are made of it."""

    def __init__(self, folder, model, example):
        self.model, self.example, self.path = model, example, folder / "changed.onnx"
        self.source = files.export(model, example, folder / "model.onnx")

    def graph(self, *tools):
        return onnx.load(files.converted(self.source, tools, self.example))

    def compare(self, graph, example=None, **options):
        onnx.save(graph, self.path)
        return compare(self.model, self.path, self.example if example is None else example, **options)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return Case(tmp_path_factory.mktemp("encoder"), *files.build("encoder"))


@pytest.fixture(scope="module")
def convnet(tmp_path_factory):
    return Case(tmp_path_factory.mktemp("convnet"), *files.build("convnet"))


def node(graph, name):
    return next(it for it in graph.graph.node if it.name == name)


def nodes(graph, op):
    return [it for it in graph.graph.node if it.op_type == op]


def test_a_healthy_file_is_ok_and_each_row_has_its_node(encoder):
    result = assert_same(encoder.model, str(encoder.source), encoder.example)
    assert result.outcome == "rounding" and result.candidate == "model.onnx on onnxruntime"
    found = {row.address: row.node for row in result.rows}
    assert found["layers.1.up/linear/0"] == "/layers.1/up/MatMul"
    assert found["layers.0/softmax/0"] == "/layers.0/Softmax"
    assert sum(share for _, share in result.shares) == pytest.approx(1)


def test_a_wrong_element_is_named_with_its_place_and_confirmed(encoder):
    graph = encoder.graph()
    files.change_initializer(graph, "layers.1.up.bias", lambda it: it + 0.01 * (np.arange(64) == 5))
    result = encoder.compare(graph)
    (row,) = result.suspects
    assert (row.address, row.node, row.reason) == ("layers.1.up/linear/0", "/layers.1/up/Add", "weight")
    assert "1 of 64 elements, most at [5]" in row.detail and "/layers.1/up/Add" in str(result)
    assert result.confirmed and result.repair.after < 1e-5
    assert result.shares[0] == ("layers.1.up/linear/0", pytest.approx(1, abs=1e-3))


@pytest.mark.parametrize("tools", [(), pytest.param(("float16",), marks=pytest.mark.long)])
def test_a_table_whose_unread_rows_are_lost_is_named(encoder, tools):
    graph, example = encoder.graph(*tools), (encoder.example[0] % 8, *encoder.example[1:])
    assert encoder.compare(graph, example).ok
    files.change_initializer(graph, "words.weight", lambda it: it * (np.arange(len(it)) < 8)[:, None])
    result = encoder.compare(graph, example)
    assert (result.culprit, result.suspects[0].reason) == ("words/embedding/0", "weight")


def test_a_fused_attention_names_the_layer_whose_columns_are_wrong(encoder):
    graph = encoder.graph("fused")
    attention = nodes(graph, "Attention")[1]
    assert encoder.compare(graph).ok
    files.change_initializer(graph, attention.input[1], lambda it: it * np.repeat([1, 1.2, 1], 32))
    result = encoder.compare(graph)
    assert (result.culprit, result.suspects[0].node) == ("layers.1.key/linear/0", attention.name)
    assert result.confirmed and "1.2 times" in result.suspects[0].detail


@pytest.mark.parametrize(
    ("name", "address", "kind"),
    [
        ("layers.0.out.bias", "layers.0.out/linear/0", "SkipLayerNormalization"),
        ("layers.1.up.bias", "layers.1.up/linear/0", "BiasGelu"),
        ("layers.0.norm1.weight", "layers.0.norm1/layer_norm/0", "SkipLayerNormalization"),
    ],
)
def test_zeros_in_a_fused_node_are_named_with_that_node(encoder, name, address, kind):
    graph = encoder.graph("fused")
    files.change_initializer(graph, name, lambda it: it * 0)
    (reader,) = (it for it in nodes(graph, kind) if name in it.input)
    result = encoder.compare(graph)
    assert (result.culprit, result.suspects[0].node, result.confirmed) == (address, reader.name, True)
    assert f"initializer {name!r}" in result.suspects[0].detail


@pytest.mark.long
def test_a_result_that_is_like_nothing_is_not_taken_for_a_later_layers(encoder):
    shuffled = np.random.default_rng(0).permutation
    for layer in (0, 1):
        product = node(graph := encoder.graph("qdq-products"), f"/layers.{layer}/up/MatMul")
        codes = next(it for it in graph.graph.node if it.output[0] == product.input[1]).input[0]
        files.change_initializer(graph, codes, lambda it: shuffled(it.ravel()).reshape(it.shape))
        assert encoder.compare(graph).culprit == f"layers.{layer}.up/linear/0"


def test_a_wrong_attribute_of_a_fused_node_is_narrowed_to_that_node(encoder):
    graph = encoder.graph("fused")
    files.set_attribute(attention := nodes(graph, "Attention")[1], "num_heads", 2)
    result = encoder.compare(graph)
    assert (result.culprit, result.confirmed) == ("layers.1/softmax/0", True)
    assert "num_heads is 2. It is 4" in result.suspects[0].detail
    assert result.suspects[0].detail.endswith(f"ONNX node: {attention.name} (Attention).")


def test_a_constant_is_found_by_what_the_other_layer_has(encoder):
    graph = encoder.graph()
    source = next(it for it in graph.graph.node if it.output[0] == node(graph, "/layers.1/Div").input[1])
    files.set_attribute(source, "value", onnx.numpy_helper.from_array(np.float32(8)))
    result = encoder.compare(graph)
    assert (result.culprit, result.suspects[0].node) == ("layers.1/div/0", "/layers.1/Div")
    assert "is 8. It is 2.82843" in result.suspects[0].detail and result.confirmed


def test_one_mistake_in_every_layer_is_repaired_together(encoder):
    graph = encoder.graph()
    for norm in nodes(graph, "LayerNormalization")[1:]:
        files.set_attribute(norm, "epsilon", 0.01)
    result = encoder.compare(graph)
    assert result.culprit == "layers.0.norm1/layer_norm/0" and len(result.suspects) == 4
    assert "epsilon is 0.01 in the file, and eps is 1e-05" in result.suspects[0].detail
    assert result.confirmed and result.repair.others == 3


def test_select_and_tolerance_let_a_difference_pass_and_say_so(encoder):
    graph = encoder.graph()
    files.change_initializer(graph, "layers.0.up.bias", lambda it: it * 1.01)
    for options in ({"exclude": "*.up/*"}, {"tolerance": 0.01}):
        result = encoder.compare(graph, **options)
        assert result.ok and result.passed_over
    assert encoder.compare(graph, tolerance=1e-5).culprit == "layers.0.up/linear/0"


def test_strict_names_the_first_operator_that_rounds_otherwise(encoder):
    result = encoder.compare(encoder.graph("float16"), strict=True)
    assert (result.culprit, result.suspects[0].reason) == ("words/embedding/0", "bits")


def test_another_stride_is_named_although_the_shapes_then_differ(convnet):
    graph = convnet.graph()
    files.set_attribute(node(graph, "/wide/Conv"), "strides", [1, 1])
    result = convnet.compare(graph)
    assert (result.culprit, result.suspects[0].reason) == ("wide/conv2d/0", "shape")
    assert "strides=[1, 1]" in result.suspects[0].detail and result.confirmed


def test_a_weight_that_is_not_finite_is_named(convnet):
    graph = convnet.graph()
    files.change_initializer(graph, "wide.weight", lambda it: it * np.nan)
    assert convnet.compare(graph).culprit == "wide/conv2d/0"


def test_a_quantized_file_is_ok_with_its_shares_and_a_scale_that_is_5_percent_off_is_not(encoder):
    graph = encoder.graph("dynamic-channels")
    healthy = encoder.compare(graph)
    assert healthy.outcome == "rounding" and healthy.outputs["output"].rel_l2 > 1e-3
    assert all(it.endswith(("/linear/0", "/embedding/0")) for it, _ in healthy.shares[:5])
    assert {row.detail for row in healthy.rows if "/linear/" in row.address} == {
        "its weight is in int7 per row"
    }
    product = node(graph, "/layers.1/down/MatMul_quant")
    files.change_initializer(graph, product.input[1].replace("quantized", "scale"), lambda it: it * 1.05)
    result = encoder.compare(graph)
    assert (result.culprit, result.suspects[0].node) == ("layers.1.down/linear/0", product.name)
    assert result.confirmed and "as with a wrong scale" in result.suspects[0].detail


@pytest.mark.parametrize(("factor", "words"), [(0.2, "clips"), (100, "times as wide")])
def test_a_static_range_that_does_not_fit_the_example_is_named(convnet, factor, words):
    graph = convnet.graph("qdq-channels")
    files.change_initializer(graph, "/wide/Conv_output_0_scale", lambda it: it * factor)
    result = convnet.compare(graph)
    assert (result.culprit, result.confirmed) == ("wide/conv2d/0", True)
    assert words in result.suspects[0].detail


def test_a_wrong_integer_kernel_is_blamed_on_the_backend(encoder):
    def spoil(graph):  # only the file's own nodes are changed, and not their float form
        for product in nodes(graph, "MatMulInteger"):
            if product.name == "/layers.0/down/MatMul_quant":
                files.change_initializer(graph, product.input[1], lambda it: it.clip(100, 156))

    result = encoder.compare(encoder.graph("dynamic"), backend_options={"transform": spoil})
    assert (result.culprit, result.suspects[0].reason) == ("layers.0.down/linear/0", "kernel")
    assert result.confirmed


def test_a_format_that_is_not_known_gets_no_verdict_without_a_tolerance(tmp_path):
    case = Case(tmp_path, *files.build("recurrent"))
    with pytest.warns(optap.OptapWarning, match="fast path"):
        unknown, accepted = (case.compare(case.graph("dynamic"), tolerance=it) for it in (0, 0.2))
    assert unknown.outcome == "unknown" and "DynamicQuantizeLSTM" in unknown.unknown
    assert accepted.ok and accepted.passed_over


@pytest.mark.filterwarnings("ignore:Exporting a model to ONNX with a batch_size")
def test_a_wrong_attribute_of_an_lstm_is_not_taken_for_a_missing_bias(tmp_path):
    case = Case(tmp_path, nn.LSTM(4, 6, bidirectional=True).eval(), (torch.randn(5, 2, 4),))
    graph = case.graph()
    files.set_attribute(lstm := nodes(graph, "LSTM")[0], "clip", 0.3)
    row = case.compare(graph).suspects[0]
    assert (row.address, row.node) == ("/lstm/0", lstm.name) and "clip=0.3" in row.detail


@pytest.mark.filterwarnings("ignore:Exporting a model to ONNX with a batch_size")
@pytest.mark.filterwarnings("ignore:MultiheadAttention")
def test_an_lstm_is_named_although_the_model_transposes_its_result_back(tmp_path):
    case = Case(tmp_path, *files.build("recurrent"))
    graph = case.graph()
    files.change_initializer(graph, (lstm := nodes(graph, "LSTM")[0]).input[2], lambda it: it * 1.5)
    row = case.compare(graph).suspects[0]
    assert (row.address, row.node, row.reason) == ("lstm/lstm/0", lstm.name, "weight")


def test_openvino_names_the_same_node(convnet):
    if "openvino" not in optap.plugins.names("backend"):
        pytest.skip("needs optap-openvino")
    graph = convnet.graph()
    assert convnet.compare(graph, backend="openvino").ok
    files.change_initializer(graph, "wide.bias", lambda it: it * 1.1)
    result = convnet.compare(graph, backend="openvino")
    assert (result.culprit, result.suspects[0].node, result.confirmed) == (
        "wide/conv2d/0",
        "/wide/Conv",
        True,
    )


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(
    ("tool", "name"),
    [
        ("fused", "Attention_1_qkv_bias"),
        ("dynamic", "layers.0.up.bias"),
        ("qdq-products", "/layers.0/up/MatMul_output_0_scale"),
    ],
)
def test_a_culprit_has_a_script_with_its_nodes_alone(encoder, tmp_path, tool, name):
    graph = encoder.graph(tool)
    files.change_initializer(graph, name, lambda it: it * 0.1)
    # It is written only if it has exited with 1 in a process of its own.
    text = encoder.compare(graph).save_repro(tmp_path / "repro.py").read_text()
    assert "onnxruntime.InferenceSession" in text and "LayerNormalization" not in text


def test_a_fault_of_the_unmodified_run_alone_is_no_all_clear(encoder):
    def spoil(graph):  # stands for an optimisation that exposing the values prevents
        if len(graph.graph.output) == 1:
            files.set_attribute(nodes(graph, "LayerNormalization")[0], "epsilon", 0.1)

    result = encoder.compare(encoder.graph(), backend_options={"transform": spoil})
    assert result.outcome == "differs" and result.hidden and "optimisation" in result.notes[-1]


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_backend_that_cannot_expose_values_still_has_the_results_judged(encoder, is_wrong):
    def refuse(graph):
        if len(graph.graph.output) > 1:
            raise RuntimeError("one output only")

    graph = encoder.graph()
    files.change_initializer(graph, "norm.bias", lambda it: it + is_wrong)
    result = encoder.compare(graph, backend_options={"transform": refuse})
    assert result.outcome == ("differs" if is_wrong else "rounding") and "one output only" in result.notes[-1]


def test_inputs_without_names_are_told_apart_by_the_results(encoder):
    graph = files.anonymous(encoder.graph())[0]
    graph.graph.input.reverse()
    result = encoder.compare(graph, dict(zip(("input_ids", "attention_mask"), encoder.example, strict=True)))
    assert result.ok and "= input_ids" in result.notes[0]


class Ending(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(16, 16), function

    def forward(self, x):
        return self.function(self.linear(x))


class Pooling(nn.Module):
    def __init__(self, how):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head, self.how = nn.Linear(16, 16), nn.Linear(16, 16), how

    def forward(self, x):
        hidden = self.body(x)
        pooled = {"head": self.head(hidden[:, 0]), "first": hidden[:, 0] * 2, "mean": hidden.mean(1)}
        return {"hidden": hidden, "pooled": pooled[self.how]}


def pooled_by(ours, theirs, name, folder, change=lambda graph: None):
    """The reference and the file pool in their own ways, and the file has `name` for that output."""
    example = (torch.randn(4, 8, 16),)
    path = files.export(Pooling(theirs).eval(), example, folder / "m.onnx", output_names=["tokens", name])
    change(graph := onnx.load(path))
    onnx.save(graph, path)
    return compare(Pooling(ours).eval(), path, example)


def test_an_output_with_another_name_and_without_the_weights_is_not_compared(tmp_path):
    result = pooled_by("head", "mean", "sentence_embedding", tmp_path)
    assert result.ok and list(result.outputs) == ["hidden"]
    assert "only the file returns it: sentence_embedding" in " ".join(result.notes)


def test_an_output_with_another_name_and_with_wrong_weights_is_named(tmp_path):
    def spoil(graph):
        files.change_initializer(graph, "head.weight", lambda it: it * -3)

    assert pooled_by("head", "head", "scores", tmp_path).ok
    result = pooled_by("head", "head", "scores", tmp_path, spoil)
    assert result.culprit == "head/linear/0" and "scores was taken for pooled" in result.notes[0]


def test_an_output_that_may_be_either_gets_no_verdict_unless_it_has_no_name(tmp_path):
    result = pooled_by("first", "mean", "sentence_embedding", tmp_path)
    assert result.outcome == "unknown" and "run_reference" in result.unknown
    assert pooled_by("first", "mean", "output_1", tmp_path).outcome == "differs"


@pytest.mark.parametrize("kind", ["file", "saved run", pytest.param("offloaded", marks=pytest.mark.long)])
def test_a_compiled_reference_that_is_wrong_is_blamed_and_not_the_candidate(tmp_path, kind):
    case = Case(tmp_path, Ending(torch.sin).eval(), (torch.randn(8, 16),))
    candidate = {
        "file": lambda: case.source,
        "saved run": lambda: save_run(case.model, case.example, tmp_path / "run"),
        "offloaded": lambda: optap.offload(case.model, case.example),
    }[kind]()
    torch.compiler.reset()
    assert compare(torch.compile(case.model, backend="eager"), candidate, case.example).ok
    result = compare(
        torch.compile(case.model, backend=replacing(torch.sin, torch.cos)), candidate, case.example
    )
    assert (result.culprit, result.compiled.stage, result.confirmed) == ("/sin/0", "backend", True)
    assert "When the reference runs compiled" in str(result) and "fused attention" not in str(result)


def test_indices_that_a_fault_has_changed_are_not_taken_for_ties(tmp_path):
    torch.manual_seed(0)
    case = Case(tmp_path, Ending(lambda it: it.argmax(-1)).eval(), (torch.randn(8, 16),))
    graph = case.graph()
    assert case.compare(graph).outcome == "equal"
    files.change_initializer(graph, "linear.weight", lambda it: it[::-1])
    result = case.compare(graph)
    assert (result.culprit, result.confirmed) == ("linear/linear/0", True)


def test_results_that_are_all_nan_get_no_verdict(tmp_path):
    case = Case(tmp_path, Ending(lambda it: (it - 100).log()).eval(), (torch.randn(8, 16),))
    assert "all NaN" in case.compare(case.graph()).unknown


def test_a_model_in_training_mode_gets_no_verdict(tmp_path):
    case = Case(tmp_path, nn.Sequential(nn.Linear(8, 8), nn.Dropout()).eval(), (torch.randn(4, 8),))
    case.model.train()
    result = case.compare(case.graph())
    assert result.outcome == "unknown" and "eval()" in result.unknown


def test_external_data_are_read_and_a_missing_or_short_file_is_named(encoder, tmp_path):
    path, data = tmp_path / "model.onnx", tmp_path / "weights.bin"
    onnx.save(encoder.graph(), path, save_as_external_data=True, location=data.name)
    assert compare(encoder.model, path, encoder.example).ok
    data.write_bytes(data.read_bytes()[:-100])
    with pytest.raises(optap.OptapError, match="weights.bin is truncated"):
        compare(encoder.model, path, encoder.example)
    data.unlink()
    with pytest.raises(optap.OptapError, match="weights.bin, which is missing"):
        compare(encoder.model, path, encoder.example)


def test_external_data_are_found_by_a_windows_path_and_beside_a_links_target(convnet, tmp_path):
    (tmp_path / "real" / "weights").mkdir(parents=True)
    path, link = tmp_path / "real" / "model.onnx", tmp_path / "link.onnx"
    onnx.save(convnet.graph(), path, save_as_external_data=True, location="weights/all.bin")
    path.write_bytes(path.read_bytes().replace(b"weights/all.bin", b"weights\\all.bin"))
    link.symlink_to(path)
    assert compare(convnet.model, link, convnet.example).ok
    (tmp_path / "real" / "weights" / "all.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(optap.OptapError, match="all.bin is a Git LFS pointer"):
        compare(convnet.model, path, convnet.example)


def test_a_model_in_another_format_and_an_unknown_type_are_refused(convnet, tmp_path):
    (packed := tmp_path / "model.onnx.gz").write_bytes(b"\x1f\x8b")
    with pytest.raises(optap.ConfigError, match="ends in .onnx"):
        compare(convnet.model, packed, convnet.example)
    graph = convnet.graph()
    graph.graph.input[0].type.tensor_type.elem_type = 99
    with pytest.raises(optap.ConfigError, match="an unknown type"):
        convnet.compare(graph)


def test_a_file_that_is_cut_anywhere_is_called_damaged(encoder):
    whole = encoder.source.read_bytes()
    for size in (0, 1, 2, 20, len(whole) // 2, *range(len(whole) - 6, len(whole))):
        encoder.path.write_bytes(whole[:size])
        with pytest.raises(optap.OptapError, match="changed.onnx is truncated, damaged or no ONNX model"):
            compare(encoder.model, encoder.path, encoder.example)
    encoder.path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(optap.OptapError, match="git lfs pull"):
        compare(encoder.model, encoder.path, encoder.example)


def test_an_example_that_does_not_fit_is_shown_beside_the_inputs(convnet):
    with pytest.raises(
        optap.ConfigError, match=r"input_0 \(float32 \[4, 3, 16, 16\]\).*image \(float32 \[2, 3"
    ):
        convnet.compare(convnet.graph(), torch.randn(2, 3, 16, 16))


def test_a_file_that_does_not_run_names_the_node(convnet):
    graph = convnet.graph()
    files.set_attribute(node(graph, "/wide/Conv"), "group", 3)
    with pytest.raises(BackendError, match="(?s)changed.onnx: onnxruntime cannot run it.*/wide/Conv"):
        convnet.compare(graph)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gradients": True}, "An ONNX file has no gradients"),
        ({"autocast": torch.bfloat16}, "no autocast"),
        ({"backend": "eager"}, "does not read ONNX"),
    ],
)
def test_options_that_a_file_cannot_have_are_refused(encoder, options, message):
    with pytest.raises(optap.ConfigError, match=message):
        compare(encoder.model, encoder.source, encoder.example, **options)


def test_a_backend_for_a_module_and_a_missing_file_are_refused(encoder):
    with pytest.raises(optap.ConfigError, match="is for an ONNX file"):
        compare(encoder.model, encoder.model, encoder.example, backend="onnxruntime")
    with pytest.raises(optap.ConfigError, match="absent.onnx cannot be read"):
        compare(encoder.model, "absent.onnx", encoder.example)


def test_the_command_takes_a_file_and_exits_with_1_for_a_fault(convnet, tmp_path):
    (script := tmp_path / "net.py").write_text(
        "import onnx_files\ndef load():\n    return onnx_files.build('convnet')\n"
    )
    graph = convnet.graph()
    files.set_attribute(node(graph, "/act/LeakyRelu"), "alpha", 0.2)
    onnx.save(graph, convnet.path)
    assert CliRunner().invoke(command, [f"{script}:load", str(convnet.source)]).exit_code == 0
    arguments = [str(convnet.path), "--json", "--option", "threads=1", "-o", str(tmp_path / "run")]
    done = CliRunner().invoke(command, [f"{script}:load", *arguments])
    finding = json.loads(done.stdout)["finding"]
    assert (done.exit_code, finding["address"], finding["node"]) == (1, "act/leaky_relu/0", "/act/LeakyRelu")
    assert (tmp_path / "run" / "manifest.json").exists()
