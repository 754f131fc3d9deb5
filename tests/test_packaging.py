import subprocess
import sys
from importlib import metadata

import pytest

OPTIONAL = "onnx onnxruntime onnxscript openvino transformers tensorboard pandas pytest plotly jinja2 rich"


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
