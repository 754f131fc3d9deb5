import os

import pytest
import torch

import optap

# OpenVINO and NNCF send usage data unless they believe that they run in CI.
os.environ["CI"] = "true"
os.environ["NNCF_CI"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def register():
    """``register("features", name=factory)`` registers factories for the length of a test."""
    names = []

    def add(kinds, /, **factories):
        def hook(self, register):
            for name, factory in factories.items():
                register(name, factory)

        plugin = type("Plugin", (), {f"optap_register_{kinds}": optap.hookimpl(hook)})()
        names.append(optap.plugins.register(plugin, f"test{len(names)}"))
        return names[-1]

    yield add
    for name in names:
        optap.plugins.unregister(name)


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
