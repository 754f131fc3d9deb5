import os
import sys

import pytest
import torch

import optap
from optap.testing import optap_model, optap_records, optap_register  # noqa: F401

# OpenVINO and NNCF send usage data unless they believe that they run in CI.
os.environ["CI"] = "true"
os.environ["NNCF_CI"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# These tests are of the torch path. With an empty OPTAP_BLOCK they use optap-kernels, if it is installed.
os.environ.setdefault("OPTAP_BLOCK", "optap-kernels:numba")
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)

pytest_plugins = ["devices"]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def _nothing_compiled():
    """A verdict may depend on whether the process has compiled anything, as an earlier file may have."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


@pytest.fixture
def register(optap_register):  # noqa: F811
    """`optap_register` by the hook's own word, as in ``register("features", name=factory)``."""
    kinds = {kind.hook.removeprefix("optap_register_"): name for name, kind in optap.plugins.kinds().items()}
    return lambda word, /, **factories: optap_register(kinds[word], **factories)


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """Exported graphs are shared by the tests of one run, and stay out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPTAP_CACHE_DIR", str(tmp_path_factory.mktemp("graphs")))
        yield


@pytest.fixture
def exports(monkeypatch):
    """A list that grows by one each time that torch exports a module."""
    calls, export = [], torch.export.export
    monkeypatch.setattr(
        torch.export, "export", lambda *args, **kwargs: calls.append(1) or export(*args, **kwargs)
    )
    return calls
