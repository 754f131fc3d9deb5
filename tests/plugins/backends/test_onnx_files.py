"""Saving an offloaded module, transforms that need its weights, and operators that need a translation."""

import copy

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import save_file
from torch import nn

import optap
from offloading import Computing, same
from optap._cli import main

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.up, self.down = nn.Embedding(50, 32), nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, tokens):
        hidden = self.up(self.embed(tokens)).relu()  # a MatMul, and below a Gemm
        return {"tokens": tokens, "hidden": hidden, "pooled": self.down(hidden.mean(1))}


@pytest.fixture(scope="module")
def offload(tmp_path_factory):
    """One export serves all tests."""
    cache = tmp_path_factory.mktemp("graphs")

    def make(**options):
        torch.manual_seed(0)
        model = Net().eval().requires_grad_(False)
        offline = options.pop("offline", ())
        tokens = torch.randint(50, (2, 5))
        return optap.offload(model, tokens, backend_options=options, offline=offline, cache=cache)

    return make


def run_file(path, **inputs):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    results = session.run(None, {name: it.numpy() for name, it in inputs.items()})
    return {
        it.name: torch.from_numpy(result) for it, result in zip(session.get_outputs(), results, strict=True)
    }


def assert_file_is(path, module):
    for shape in ((1, 1), (7, 3)):
        tokens = torch.randint(50, shape)
        same(list(run_file(path, tokens=tokens).values()), list(module(tokens).values()))


def test_a_saved_file_is_standard_and_has_the_modules_names_and_weights(offload, tmp_path):
    fast = offload()
    path = fast.save(tmp_path / "new" / "net.onnx")
    assert list(path.parent.iterdir()) == [path]
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    [tokens] = graph.input
    assert (tokens.name, [it.dim_param for it in tokens.type.tensor_type.shape.dim]) == (
        "tokens",
        ["batch", "sequence"],
    )
    assert [it.name for it in graph.output] == ["tokens_", "hidden", "pooled"]
    assert {"embed.weight", "up.weight.T", "down.weight"} <= {it.name for it in graph.initializer}
    assert_file_is(path, fast.original)
    fast.up.weight.mul_(2)
    assert_file_is(fast.save(path), fast.original)


class TwoTexts(nn.Module):
    """The two lengths are independent. The mask goes with the source, which torch.export does not notice."""

    def forward(self, source, mask, target):
        rows = torch.arange(source.shape[0])[:, None]
        source = source * mask[rows, torch.arange(source.shape[1])].unsqueeze(-1)
        return (target @ target.mT).softmax(-1) @ (target @ source.mT).softmax(-1) @ (source @ source.mT)


def test_axes_that_have_one_size_by_chance_get_names_of_their_own(tmp_path):
    def inputs(source, target):
        mask = torch.rand(2, source)
        return {"source": torch.randn(2, source, 4), "mask": mask, "target": torch.randn(2, target, 4)}

    path = optap.offload(TwoTexts(), inputs(6, 6), cache=False).save(tmp_path / "net.onnx")
    names = {it.name: it.shape[:2] for it in onnxruntime.InferenceSession(path).get_inputs()}
    assert names["source"] == names["mask"] == ["batch", "sequence"]
    assert names["target"] == ["batch", "sequence_2"]
    given = inputs(7, 3)
    same(list(run_file(path, **given).values()), [TwoTexts()(**given)])


def test_weights_beyond_one_message_go_into_a_second_file(offload, tmp_path, monkeypatch):
    monkeypatch.setattr("optap_plugins.backends.onnx_weights.LARGEST", 1000)
    fast = offload()
    for _ in range(2):
        path = fast.save(tmp_path / "net.onnx")
    assert sorted(it.name for it in tmp_path.iterdir()) == ["net.onnx", "net.onnx.data"]
    assert (tmp_path / "net.onnx.data").stat().st_size <= sum(it.nbytes for it in fast.parameters())
    assert_file_is(path, fast.original)


@pytest.mark.long
def test_offline_weights_are_saved_from_their_file(offload, tmp_path):
    save_file({"up.weight": (weight := torch.randn(64, 32))}, tmp_path / "weights")
    fast = offload(offline=["up.weight"], weights=tmp_path / "weights", transform=lambda model: None)
    model = copy.deepcopy(fast.original)
    model.up.weight.copy_(weight)
    assert_file_is(fast.save(tmp_path / "net.onnx"), model)


def test_what_cannot_be_saved_says_why(offload, tmp_path):
    fast, tokens = offload(), torch.zeros(2, 5, dtype=torch.int64)
    with pytest.raises(optap.OptapError, match="eager has no file format"):
        optap.offload(fast.original, tokens, backend="eager").save(tmp_path / "net.onnx")
    with pytest.raises(optap.OptapError, match="is a folder"):
        fast.save(tmp_path)
    with pytest.raises(optap.OptapError, match="Pass a call's arguments"):
        copy.deepcopy(fast).save(tmp_path / "net.onnx")
    assert not list(tmp_path.iterdir())
    assert_file_is(copy.deepcopy(fast).save(tmp_path / "net.onnx", tokens=tokens), fast.original)


@pytest.mark.long
def test_a_graph_that_holds_for_some_sizes_only_is_saved_with_a_warning(tmp_path):
    model = Computing(lambda self, x: self.fc(x) * (2 if x.shape[1] > 100 else 1)).requires_grad_(False)
    fast, long = optap.offload(model, torch.randn(2, 5, 4), cache=False), torch.randn(2, 200, 4)
    with pytest.warns(optap.OptapWarning, match="takes any length, and may be wrong at 101"):
        fast.save(tmp_path / "short.onnx")
    with pytest.warns(optap.OptapWarning, match="may be wrong at 1 "):
        path = fast.save(tmp_path / "long.onnx", long)
    same(*run_file(path, **{"args.0": long}).values(), model(long))


@pytest.mark.long
def test_the_command_saves_the_graph(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "saved_net.py").write_text(
        "import torch\ndef make(): return torch.nn.Tanh(), torch.ones(2, 3)"
    )
    done = CliRunner().invoke(main, ["offload", "saved_net.py:make", "--repeats=1", "--save", "net.onnx"])
    assert (done.exit_code, "Saved net.onnx" in done.stderr) == (0, True)
    same(run_file("net.onnx", input=(x := torch.randn(5, 3))), {"output": x.tanh()})


@pytest.mark.parametrize("largest", [1000, 10**9], ids=["large", "small"])
def test_a_quantizer_in_transform_quantizes_every_product(offload, tmp_path, monkeypatch, largest):
    from onnxruntime.quantization import quantize_dynamic

    def quantize(model):
        quantize_dynamic(model, tmp_path / "int8.onnx", op_types_to_quantize=["MatMul"], reduce_range=True)
        return onnx.load(tmp_path / "int8.onnx")

    monkeypatch.setattr("optap_plugins.backends.onnx_weights.LARGEST", largest)
    fast, tokens = offload(transform=quantize), torch.randint(50, (3, 4))
    for _ in range(2):  # new weights are quantized anew
        got, expected = fast(tokens), fast.original(tokens)
        for name in ("hidden", "pooled"):
            assert 1e-4 < (got[name] - expected[name]).norm() / expected[name].norm() < 5e-2
        same(list(run_file(tmp_path / "int8.onnx", parts_0=tokens).values()), list(got.values()))
        fast.up.weight.neg_()
    path = fast.save(tmp_path / "saved.onnx")
    assert [it.op_type for it in onnx.load(path).graph.node].count("MatMulInteger") == 2
    assert_file_is(path, fast)
    same(fast.inspect(tokens).values["/relu/0", 0], fast(tokens)["hidden"])


def test_a_transform_can_change_a_weight_and_leaves_the_module_alone(offload):
    def negate(model):
        weight = next(it for it in model.graph.initializer if it.name == "module.down.weight")
        weight.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(weight), weight.name))

    fast, tokens = offload(transform=negate), torch.randint(50, (3, 4))
    bias, expected = fast.down.bias, offload().original(tokens)["pooled"]
    same(fast(tokens)["pooled"] - bias, bias - expected)
    same(fast.inspect(tokens).output["pooled"] - bias, bias - expected)
    same(fast.original(tokens)["pooled"], expected)


# Transforms for a graph whose weights are only inputs, as the first release had it. Each doubles `up.weight`.


def double(graph, value):
    """Multiply a value by 2, for all that read it."""
    readers = [at for at, it in enumerate(graph.node) if value in it.input]
    for node in (graph.node[at] for at in readers):
        node.input[:] = ["doubled" if it == value else it for it in node.input]
    graph.node.insert(readers[0], onnx.helper.make_node("Add", [value, value], ["doubled"]))


def by_its_input(model):
    shapes = {it.name: [dim.dim_value for dim in it.type.tensor_type.shape.dim] for it in model.graph.input}
    for name in (name for name, shape in shapes.items() if shape == [64, 32]):
        double(model.graph, name)


def by_its_transpose(model):
    double(model.graph, next(it for it in model.graph.node if it.op_type == "Transpose").output[0])


def by_its_product(model):
    transposed = {it.output[0] for it in model.graph.node if it.input[:1] == ["module.up.weight"]}
    for product in [it for it in model.graph.node if it.op_type == "MatMul" and it.input[1] in transposed]:
        double(model.graph, product.output[0])


def with_another_edit(model):
    by_its_product(model)
    next(it for it in model.graph.node if it.op_type == "Relu").name = "activation"


def by_a_constant(model):
    torch.manual_seed(0)
    weight = 2 * Net().up.weight.detach().numpy()
    model.graph.input.remove(next(it for it in model.graph.input if it.name == "module.up.weight"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "module.up.weight"))


@pytest.mark.parametrize(
    "transform", [by_its_input, by_its_transpose, by_its_product, with_another_edit, by_a_constant]
)
def test_a_transform_for_the_first_release_has_its_effect(offload, transform):
    fast, tokens = offload(transform=transform), torch.randint(50, (3, 4))
    doubled = copy.deepcopy(fast.original)
    doubled.up.weight.mul_(2)
    same(fast(tokens), doubled(tokens))


def test_a_transform_gets_a_valid_model_with_all_inputs_and_nodes(offload):
    seen = []

    def look(model):
        onnx.checker.check_model(model, full_check=True)
        seen.append(([it.name for it in model.graph.input], [it.op_type for it in model.graph.node]))
        next(it for it in model.graph.node if it.op_type == "Relu").op_type = "Abs"

    fast = offload(transform=look)
    assert len(seen) == 2  # with the transposed weights, for which it has no use, and without
    for inputs, ops in seen:
        assert inputs[1:] == [f"module.{name}" for name, _ in fast.original.named_parameters()]
        assert "Transpose" in ops


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda model: "int8.onnx", "not a str"),
        (lambda model: model.graph.output.pop() and None, "must keep"),
    ],
)
def test_a_transform_that_returns_no_such_model_is_an_error(offload, transform, message):
    with pytest.raises(optap.ConfigError, match=message):
        offload(transform=transform)


def mixtral(experts):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(
        vocab_size=64,
        num_hidden_layers=1,
        num_local_experts=experts,
        use_cache=False,
        initializer_range=0.3,
        **sizes,
    )
    model = transformers.MixtralForCausalLM(config).eval().requires_grad_(False)
    model.set_experts_implementation("grouped_mm")
    return model


@pytest.mark.long
@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_mixtral_offloads_with_grouped_products(backend, tmp_path):
    pytest.importorskip({"openvino": "optap_openvino"}.get(backend, backend))
    model = mixtral(8)
    fast = optap.offload(model, torch.randint(64, (2, 6)), backend=backend, cache=False)
    for shape in ((1, 1), (2, 6), (5, 17)):  # one token leaves most experts without rows
        tokens = torch.randint(64, shape)
        torch.testing.assert_close(fast(tokens).logits, model(tokens).logits, rtol=1e-3, atol=1e-4)
    saved = run_file(fast.save(tmp_path / "mixtral.onnx"), input_ids=tokens)
    torch.testing.assert_close(saved["logits"], model(tokens).logits, rtol=1e-3, atol=1e-4)


def test_a_grouped_product_gives_each_expert_its_rows():
    pytest.importorskip("transformers.integrations.moe")
    if not hasattr(torch.ops.transformers, "grouped_mm_fallback"):
        pytest.skip("this release of transformers has no grouped_mm_fallback")
    model = Computing(
        lambda self, x, ends: torch.ops.transformers.grouped_mm_fallback(x, self.stack.mT, ends)
    )
    model.stack = nn.Parameter(torch.randn(4, 8, 4))
    x, ends = torch.randn(9, 4), torch.tensor([0, 3, 3, 7], dtype=torch.int32)
    fast = optap.offload(model.requires_grad_(False), (x, ends), batch_axes=None, cache=False)
    same(fast(x, ends), torch.cat([x[:3] @ model.stack[1].T, x[3:7] @ model.stack[3].T, torch.zeros(2, 8)]))
