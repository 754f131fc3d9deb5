"""The ``torchao`` target. Its models are judged against plain PyTorch, and against torchao used by hand."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torchao.core.config import config_from_dict
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

import optap
from optap_plugins import testing
from optap_plugins.analysis import TunePlan, fold_scales, tune


class TestConformance(testing.TargetSuite):
    name = "torchao"


class Model(nn.Module):
    """A tied table, a convolution, a layer in GPT-2's form, and attention that reads its weights itself."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(512, 64), nn.Linear(64, 512, bias=False)
        self.head.weight = self.table.weight
        self.conv, self.attention = nn.Conv2d(64, 64, 1), nn.MultiheadAttention(64, 2, batch_first=True)
        self.matrix = nn.Parameter(torch.randn(64, 64) / 8)

    def forward(self, ids):
        x = self.conv(self.table(ids).mT.unsqueeze(-1)).squeeze(-1).mT
        x = x + self.attention(x, x, x)[0]
        return self.head(torch.addmm(x.new_zeros(64), x.flatten(0, 1), self.matrix))


@pytest.fixture(scope="module")
def tuned():
    torch.manual_seed(0)
    model, ids = Model().eval(), torch.randint(512, (4, 8))
    return model, ids, tune(model, [ids], target="torchao", max_error=0.05)


@torch.no_grad()
def test_a_tied_weight_stays_tied_and_what_torchao_cannot_take_is_named(tuned, tmp_path):
    model, ids, plan = tuned
    assert plan.weights == dict.fromkeys(["table.weight", "conv.weight"], "int8_weight_only")
    assert set(plan.left_out) == {"matrix", "attention.in_proj_weight", "attention.out_proj.weight"}
    assert "3 weights had no format" in plan.verdict and "matrix" in plan.verdict
    small = plan.apply(model)
    assert small.head.weight is small.table.weight and type(model.table.weight) is nn.Parameter
    assert float((small(ids) - model(ids)).norm() / model(ids).norm()) == pytest.approx(plan.value, rel=1e-3)
    # Five squares in float32, and one table and one convolution in int8.
    weights = 5 * 64 * 64 * 4 + (512 + 64) * 64
    assert weights < plan.bytes_after < weights + 5000
    for name in ("model.pt", "model.safetensors"):
        assert plan.export(tmp_path / name).stat().st_size < plan.bytes_after + 8000


@pytest.mark.slow
@pytest.mark.long
def test_the_file_loads_in_a_process_without_optap(tuned, tmp_path):
    model, ids, plan = tuned
    plan.export(tmp_path / "model.pt")
    torch.save(ids, tmp_path / "ids.pt")
    source = re.search(r"class Model.*?\n\n\n", Path(__file__).read_text("utf-8"), re.DOTALL)[0]
    script = (
        "import sys; sys.modules.update(optap=None, optap_plugins=None, optap_torchao=None)\n"
        f"import torch, torchao; from torch import nn\n{source}model = Model().eval()\n"
        "model.load_state_dict(torch.load('model.pt', weights_only=True), assign=True)\n"
        "with torch.no_grad(): torch.save(model(torch.load('ids.pt')), 'result.pt')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    with torch.no_grad():
        assert torch.equal(torch.load(tmp_path / "result.pt"), plan.apply(model)(ids))


def test_int8_is_torchaos_own_and_changes_no_global_setting(tmp_path):
    torch.manual_seed(0)
    model, x = nn.Linear(64, 64), torch.randn(32, 64)
    precision = torch.get_float32_matmul_precision()
    tune(model, [x], target="torchao", format="int8", out=tmp_path / "plan")
    assert torch.get_float32_matmul_precision() == precision
    by_hand = copy.deepcopy(model)
    quantize_(by_hand, Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
    assert torch.equal(TunePlan.load(tmp_path / "plan").apply(model)(x), by_hand(x))


@torch.no_grad()
def test_the_file_a_saved_plan_and_the_config_after_folding_are_smoothed(tmp_path):
    def make():
        return nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64)).eval()

    torch.manual_seed(0)
    model, x = make(), torch.randn(32, 64)
    model[0].weight[0] *= 1024
    model[1].weight[:, 0] /= 1024
    options = {"target": "torchao", "format": "int8", "max_error": 0.1}
    assert not tune(model, [x], **options).met
    plan = tune(model, [x], **options, smooth=True, out=tmp_path / "plan")
    loaded, by_hand = make(), copy.deepcopy(model)
    loaded.load_state_dict(torch.load(plan.export(tmp_path / "model.pt")), assign=True)
    fold_scales(by_hand, tmp_path / "plan" / "optap.yaml")
    quantize_(by_hand, config_from_dict(plan.target_config), filter_fn=None)
    for small in (loaded, by_hand, TunePlan.load(tmp_path / "plan").apply(model)):
        assert float((small(x) - model(x)).norm() / model(x).norm()) == pytest.approx(plan.value, rel=1e-3)
    assert plan.met


def test_a_format_that_the_device_lacks_is_refused():
    with pytest.raises(optap.ConfigError, match=r"has no mxfp8 for any weight of this model on cpu\. It has"):
        tune(nn.Linear(64, 64), [torch.randn(4, 64)], target="torchao", format="mxfp8")


def test_the_readmes_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    readme = (Path(__file__).parents[1] / "README.md").read_text("utf-8")
    examples = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    assert len(examples) == 4
    exec("\n".join(examples), {})
