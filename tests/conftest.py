import os

import pytest
import torch

import optap

# OpenVINO and NNCF send usage data unless they believe that they run in CI.
os.environ["CI"] = "true"
os.environ["NNCF_CI"] = "1"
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
