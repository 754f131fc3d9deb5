import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

OPTIONAL = (
    "onnx onnxruntime onnxscript openvino transformers tensorboard torchao pandas pytest plotly jinja2 rich"
)


@pytest.mark.slow
def test_importing_optap_and_finding_plugins_loads_nothing_optional_or_heavy(tmp_path):
    code = f"""
import sys, torch
before = set(sys.modules)
import optap
assert all(optap.plugins.names(kind) for kind in ("feature", "dtype", "backend", "command"))
print(*(name for name in {[*OPTIONAL.split(), "torch._dynamo"]} if name in sys.modules.keys() - before))
"""
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert result.stdout.split() == []


def test_the_distribution_holds_no_package_named_core_or_plugins():
    tops = {file.parts[0] for file in metadata.files("optap")}
    assert not tops & {"core", "plugins", "tests", "docs"}


def test_the_lowest_cell_pins_every_dependency_but_torch_to_its_lower_bound():
    tests = Path(__file__).parent
    project = tomllib.loads((tests.parent / "pyproject.toml").read_text())["project"]
    declared = [*project["dependencies"], *project["optional-dependencies"]["onnx"]]
    pinned = [line for line in (tests / "lower_bounds.txt").read_text().splitlines() if line[0] != "#"]
    assert set(pinned) == {one.replace(">=", "==") for one in declared if not one.startswith("torch>")}
