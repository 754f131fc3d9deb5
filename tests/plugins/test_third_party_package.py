"""A pip-installed package adds a statistic, a finding and a report section, with public names alone."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PYPROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "optap-units"
version = "1.0"

[project.entry-points.optap]
units = "optap_units"
"""
PLUGIN = """
import attrs
import optap
from optap_plugins.report import Operator, Section, Table


@attrs.frozen
class Count:
    off: object
    total: int

    def merge(self, other):
        return Count(self.off + other.off, self.total + other.total)

    def result(self):
        return {"off_share": float(self.off) / self.total}


class OffShare:
    def partial(self, tensor):
        return Count((tensor == 0).sum(), tensor.numel())


class DeadUnits:
    default_tensors = ("output",)

    def inspect_tensor(self, site, tensor):
        if dead := int((tensor == 0).all(0).sum()):
            optap.Finding("dead_units", f"{dead} units never fire.", level="fault").record(site)


@attrs.define
class Sparsity:
    features = ("stats",)
    _rows: list = attrs.field(init=False, factory=list)

    def add(self, record):
        if "off_share" in record["values"]:
            self._rows.append([Operator(record["address"], record["model"]), record["values"]["off_share"]])

    def findings(self):
        return [
            optap.Finding("sparse", f"{share:.1%} are off.", address=one.address, model=one.model)
            for one, share in self._rows
        ]

    def section(self):
        return Section("Sparsity", [Table(["operator", "share that is off"], self._rows)])


@optap.hookimpl
def optap_register_statistics(register):
    register("off_share", OffShare)


@optap.hookimpl
def optap_register_features(register):
    register("dead_units", DeadUnits)


@optap.hookimpl
def optap_register_report_sections(register):
    register("sparsity", Sparsity)
"""
FILES = {
    "source/pyproject.toml": PYPROJECT,
    "source/optap_units/__init__.py": PLUGIN,
    "optap.yaml": "features: [{use: stats, tensors: output, stats: [amax, off_share]}, {use: dead_units}]",
    # Two of the four columns are never positive, and five of the eight elements are not.
    "train.py": "import torch\ntorch.nn.ReLU()(torch.tensor([[-1.0, -1, 1, 2], [-1, -1, -1, 3]]))",
}


def test_the_plugin_uses_promised_names_only():
    lines = (Path(__file__).parents[1] / "data" / "public_api.txt").read_text().splitlines()
    used = set()
    for node in ast.walk(ast.parse(PLUGIN)):
        if isinstance(node, ast.ImportFrom):
            used |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "optap":
            used.add(f"optap.{node.attr}")
    assert "optap.Finding" in used
    assert used <= {line.partition("(")[0] for line in lines}


@pytest.mark.slow
def test_its_statistic_finding_and_section_reach_the_report(tmp_path):
    pytest.importorskip("hatchling")
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    def run(*words):
        path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
        options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": path}, "timeout": 240}
        done = subprocess.run([sys.executable, "-m", *words], capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr
        return done

    run("pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--target", "site", "./source")
    summary = run("optap", "run", "-c", "optap.yaml", "-o", "run", "train.py").stderr
    assert summary.endswith("- fault: ReLU, /relu/0, output, step 0: 2 units never fire.\n")
    first, second, ours = json.loads(run("optap", "report", "run", "--json").stdout)["findings"]
    assert (first, second) == ("/relu/0, output, step 0: 2 units never fire.", "/relu/0: 62.5% are off.")
    assert ours.startswith("The largest magnitude is 3")
    card = (tmp_path / "run" / "report.html").read_text("utf-8").partition('data-section="sparsity"')[2]
    assert "0.625" in card.partition("</section>")[0]
