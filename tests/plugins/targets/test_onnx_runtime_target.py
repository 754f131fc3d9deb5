"""The ``onnxruntime`` target. Its files are judged in plain ONNX Runtime, against plain PyTorch."""

import collections
import filecmp
import logging

import pytest
import torch
from torch import nn

import optap
from exported import errors_without_optap
from optap_plugins import testing
from optap_plugins.analysis import TunePlan, tune
from toy_target import relative_error, tied

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


class TestConformance(testing.TargetSuite):
    name = "onnxruntime"


def run(path, name, batches):
    session = onnxruntime.InferenceSession(path)
    return [torch.from_numpy(session.run(None, {name: batch.numpy()})[0]) for batch in batches]


def nodes_of(path):
    onnx.checker.check_model(path)
    return collections.Counter(node.op_type for node in onnx.load(path).graph.node)


@pytest.mark.parametrize(
    ("format", "bits", "nodes"),
    [
        ("int4", 4.5, {"MatMulNBits": 4, "GatherBlockQuantized": 1}),
        ("int8_block", 8.6, {"MatMulNBits": 4, "GatherBlockQuantized": 1}),
        ("int8_weight_only", 8.6, {"MatMulNBits": 4, "GatherBlockQuantized": 1}),
        ("int8", 8.6, {"MatMulInteger": 4, "DynamicQuantizeLinear": 3}),  # two layers share an input
        ("int8_static", 8.6, {"MatMul": 4, "QuantizeLinear": 3}),
    ],
)
def test_each_format_takes_a_tied_table_and_addmm(format, bits, nodes, tmp_path):
    model, batches = tied()
    handlers = list(logging.root.handlers)
    plan = tune(model, batches, target="onnxruntime", format=format, metric="relative_error")
    assert logging.root.handlers == handlers and not logging.root.manager.disable
    path = plan.export(tmp_path / "model.onnx")
    expected = [model(batch)["logits"] for batch in batches]
    assert relative_error(run(path, "ids", batches), expected) == pytest.approx(plan.value, rel=1e-3)
    assert 0.001 < plan.value < (0.25 if format == "int4" else 0.03)
    assert nodes_of(path).items() >= nodes.items()
    # A second copy of the table would add 16 kB at the least.
    elements = sum(parameter.numel() for parameter in model.parameters())
    assert path.stat().st_size == plan.bytes_after < elements * bits / 8 + 12_000
    assert plan.bytes_before < 4 * elements + 12_000 and plan.kept_share == 0


def test_one_file_mixes_the_quantizers_and_a_saved_plan_gives_it_again(tmp_path):
    model, batches = tied()
    formats = ["int4", "int8", "int8_static"]
    plan = tune(model, batches, target="onnxruntime", format=formats, max_kl=1e-3, out=tmp_path / "plan")
    assert plan.met and len(set(plan.weights.values())) > 1
    saved = TunePlan.load(tmp_path / "plan")
    with pytest.raises(optap.ConfigError, match="needs inputs"):
        saved.apply(model)
    again = saved.export(tmp_path / "again.onnx", model, batches)
    assert filecmp.cmp(again, plan.export(tmp_path / "model.onnx"), shallow=False)

    # Two layers round one input, each in its own way.
    builder = saved._builder(model, batches)
    module = builder.build({"query.weight": "int8", "key.weight": "int8_static"}).module
    assert 0 < relative_error([module(ids=batches[1])["logits"]], [model(batches[1])["logits"]]) < 0.02
    with pytest.raises(optap.OptapError, match=r"exported for a call with \(ids\)"):
        module(tokens=batches[0])


def test_a_model_too_large_for_one_file_gets_two(tmp_path, monkeypatch):
    monkeypatch.setattr("optap_plugins.backends.onnx_weights.LARGEST", 10_000)
    model, batches = tied()
    plan = tune(model, batches, target="onnxruntime", format="int8_static", metric="relative_error")
    path = plan.export(tmp_path / "out" / "model.onnx")
    sizes = {file.name: file.stat().st_size for file in path.parent.iterdir()}
    assert sizes["model.onnx.data"] > sizes["model.onnx"] and sum(sizes.values()) == plan.bytes_after
    expected = [model(batch)["logits"] for batch in batches]
    assert relative_error(run(path, "ids", batches), expected) == pytest.approx(plan.value, rel=1e-3)


def test_a_model_in_another_dtype_is_refused_before_the_export():
    with pytest.raises(optap.ConfigError, match="Load the model in float32"):
        tune(nn.Linear(8, 8).bfloat16(), [torch.randn(2, 8).bfloat16()], target="onnxruntime")


def test_the_file_of_a_smoothed_plan_is_smoothed(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 128)).eval()
    model[0].weight.data[0] *= 1024
    model[2].weight.data[:, 0] /= 1024
    batches, weight = [torch.randn(32, 256)], model[0].weight.detach().clone()
    options = {"target": "onnxruntime", "format": "int8", "max_error": 0.05}
    plain, plan = tune(model, batches, **options), tune(model, batches, **options, smooth=True)
    assert plain.keep == ["2/linear/0"] and plan.met and plan.keep == [] and plan.untuned == plain.untuned
    saved = TunePlan.load(plan.save(tmp_path / "plan").parent)
    paths = plan.export(tmp_path / "model.onnx"), saved.export(tmp_path / "again.onnx", model, batches)
    for results in (*(run(path, "input", batches) for path in paths), map(plan.apply(model), batches)):
        assert relative_error(results, map(model, batches)) == pytest.approx(plan.value, rel=1e-3)
    assert saved == plan and torch.equal(model[0].weight, weight)


def test_the_slow_weight_only_format_goes_only_to_a_weight_that_would_be_kept(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 128)).eval()
    x = torch.randn(32, 256)
    # Every block of the input has an outlier that the first layer ignores.
    x[:, ::32], model[0].weight.data[:, ::32] = 500.0, 0.0
    plan = tune(model, [x], target="onnxruntime", max_error=0.03)
    assert plan.weights["0.weight"] == "int8_weight_only" and plan.weights["2.weight"] != "int8_weight_only"
    assert relative_error(run(plan.export(tmp_path / "model.onnx"), "input", [x]), [model(x)]) <= 0.03


def test_a_size_that_varies_among_the_batches_is_free_in_the_file(tmp_path):
    torch.manual_seed(0)
    model = nn.Conv2d(8, 32, 3).eval()
    batches = [torch.randn(2, 8, *size) for size in ((9, 9), (6, 9), (9, 5))]
    plan = tune(model, batches, target="onnxruntime", max_error=0.05)
    other = [torch.randn(1, 8, 12, 7)]
    assert 0 < relative_error(run(plan.export(tmp_path / "m.onnx"), "input", other), map(model, other)) < 0.05
    with pytest.raises(optap.OptapError, match=r"shape \(batch, 8, 9, 9\), and this call has \(2, 8, 6, 9\)"):
        tune(model, batches[:1], target="onnxruntime", holdout=batches[1:])


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(8, 32, 3, bias=False), nn.BatchNorm2d(32)
        self.twice, self.last = nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 32, 3, padding=1)
        # Before the norm, the channels differ in size by far more than int8 can hold.
        sizes = torch.logspace(-2, 2, 32)
        self.first.weight.data *= sizes.view(-1, 1, 1, 1)
        self.norm.running_var, self.norm.running_mean = sizes**2, 0.1 * sizes

    def forward(self, x):
        x = self.norm(self.first(x)).relu()
        x = self.twice(5 * self.twice(x).relu()) + x
        return self.last(x) + self.last.weight.mean()


def test_convolutions_are_calibrated_after_their_norms(tmp_path):
    torch.manual_seed(0)
    model, batches = Convolutions().eval(), [torch.randn(4, 8, 8, 8), 2 * torch.randn(2, 8, 8, 8)]
    plan = tune(model, batches, target="onnxruntime", max_error=0.05)
    assert plan.weights == dict.fromkeys(["first.weight", "twice.weight"], "int8_static")
    assert plan.left_out == ["last.weight"]  # its mean needs the float weight
    path = plan.export(tmp_path / "model.onnx")
    assert relative_error(run(path, "x", batches), map(model, batches)) == pytest.approx(plan.value, rel=1e-3)
    assert plan.met and not nodes_of(path).keys() & {"BatchNormalization", "Relu"}


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.pretrained
def test_gpt2_meets_its_budget_in_a_process_without_optap(tmp_path):
    transformers = pytest.importorskip("transformers")
    from prose import PARAGRAPHS

    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batches = [dict(tokenizer(text, return_tensors="pt")) for text in PARAGRAPHS[:3]]
    plan = tune(model, batches[:2], target="onnxruntime", max_kl=0.02, holdout=batches[2:], prune_runs=4)
    path = plan.export(tmp_path / "model.onnx")
    errors = errors_without_optap(path, model, [batches[:2], batches[2:]], "kl")
    assert errors == pytest.approx([plan.value, plan.holdout], rel=0.01) and errors[0] <= 0.02
    assert plan.left_out == [] and path.stat().st_size < 0.3 * 4 * model.num_parameters()
