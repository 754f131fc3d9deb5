"""The fixtures and options that run tests on other devices than the CPU. conftest.py loads them.

A test that takes `device` runs on the CPU and, where there is one, on CUDA. With ``pytest --sim`` it runs on
the simulated device too. Its cases carry the markers ``sim`` and ``cuda``.
"""

import contextlib
import copy
import functools
import operator
import sys
import types
import warnings

import pytest
import torch

_FACTORIES = (
    *("empty", "zeros", "ones", "full", "eye", "arange", "linspace", "logspace", "tensor"),
    *("rand", "randn", "randint", "randperm"),
)
_HELPERS = ("tapping", "nan_cases", "compare_models", "tune_oracle")
_LAYERS = "torch.nn.modules."  # which make their parameters
_SIM = pytest.param("sim", marks=pytest.mark.sim)
_CUDA = pytest.param("cuda", marks=pytest.mark.cuda)


def pytest_addoption(parser):
    parser.addoption("--sim", action="store_true", help="install the simulated accelerator, for `-m sim`")


def pytest_configure(config):
    if config.getoption("--sim"):
        import simulated  # noqa: F401


def pytest_generate_tests(metafunc):
    """Give `device` and `accelerator` the devices of this run. ``cpu_only`` keeps a test from the others."""
    others = [_SIM] * metafunc.config.getoption("--sim") + [_CUDA] * torch.cuda.is_available()
    stays = any(it.name in ("cpu_only", "cuda") for it in metafunc.definition.iter_markers())
    if "accelerator" in metafunc.fixturenames:
        metafunc.parametrize("device", others or [_SIM], indirect=True)
    elif "sim" in metafunc.fixturenames:
        metafunc.parametrize("device", [_SIM], indirect=True)
    elif "device" in metafunc.fixturenames and others and not stays:
        metafunc.parametrize("device", ["cpu", *others], indirect=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("sim") and not item.config.getoption("--sim"):
        pytest.skip("needs an accelerator: pytest --sim")


@pytest.fixture
def device(request):
    """Each device in turn, with TF32 off so that the CPU's tolerances hold."""
    name = getattr(request, "param", "cpu")
    if name == "cpu":
        yield torch.device("cpu")
        return
    with tf32(conv=False, matmul=False):
        yield torch.device(name, 0)
    if name == "sim":
        sys.modules["simulated"].settings.reset()


@pytest.fixture
def accelerator(device):
    """As `device`, without the CPU."""
    return device


@pytest.fixture
def sim(device):
    """The package `simulated`, for a test that sets the device's faults or captures a graph on it."""
    return sys.modules["simulated"]


@pytest.fixture
def capture(accelerator):
    """``with capture() as graph`` records the device's kernels, which ``graph.replay()`` runs."""
    if accelerator.type == "sim":
        yield sys.modules["simulated"].capture
        return

    @contextlib.contextmanager
    def capture_on_cuda():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            yield graph

    # cuBLAS cannot start inside a capture, in this thread or in autograd's.
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.nn.Linear(8, 8, device=accelerator)(torch.ones(4, 8, device=accelerator)).sum().backward()
        yield capture_on_cuda


@pytest.fixture
def on_device(device, monkeypatch, request):
    """As `device`, and the tensors and modules that the test makes are on it unless it names another.

    So are those among its parameters, and among its file's constants and default arguments.

    Unlike ``torch.set_default_device``, this adds no mode to torch's stack, and it leaves the tensors that
    optap makes on the CPU, as they are for a user who has called ``model.cuda()``.
    """
    if device.type == "cpu":
        return device
    placing = _PlacingTorch(device)
    helpers = [it for name, it in sys.modules.items() if name in _HELPERS or name.startswith(_LAYERS)]
    for module in (request.module, *helpers):
        if vars(module).get("torch") is torch:
            monkeypatch.setattr(module, "torch", placing)
    for name, value in list(vars(request.module).items()):
        if isinstance(value, types.FunctionType) and value.__module__ == request.module.__name__:
            monkeypatch.setattr(value, "__defaults__", _moved(value.__defaults__, device))
        elif any(value is getattr(torch, it) for it in _FACTORIES):
            monkeypatch.setattr(request.module, name, _placing(value, device))
        elif name.isupper():
            monkeypatch.setattr(request.module, name, _moved(value, device))
    return device


class _PlacingTorch(types.ModuleType):
    """What `on_device` puts in place of ``torch`` in a test's file: its factories default to the device."""

    def __init__(self, device):
        super().__init__("torch")
        vars(self).update({name: _placing(getattr(torch, name), device) for name in _FACTORIES})

    def __getattr__(self, name):
        return getattr(torch, name)

    def __setattr__(self, name, value):
        setattr(torch, name, value)


def script_on(device, source):
    """The text of a script that was written for the CPU, changed so that it makes its tensors on `device`."""
    source = source.replace(
        "import torch\n", f"import devices; torch = devices.placing_torch({device!r})\n", 1
    )
    return source.replace('"cpu"', f'"{device}"')


def placing_torch(name):
    """What `script_on` gives a script for ``torch``. torch's layers are then made on the device too."""
    placing = _PlacingTorch(torch.device(name, 0))
    for path, module in list(sys.modules.items()):
        if path.startswith(_LAYERS) and vars(module).get("torch") is torch:
            module.torch = placing
    return placing


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    device = pyfuncitem.funcargs.get("on_device")
    if device is not None and device.type != "cpu":
        for name in pyfuncitem.callspec.params:
            pyfuncitem.funcargs[name] = _moved(pyfuncitem.funcargs[name], device)


def _moved(value, device):
    if type(value) in (list, tuple, dict):
        old = list(value.values() if type(value) is dict else value)
        new = [_moved(item, device) for item in old]
        if all(map(operator.is_, new, old)):
            return value
        return dict(zip(value, new, strict=True)) if type(value) is dict else type(value)(new)
    if isinstance(value, torch.nn.Module):
        return copy.deepcopy(value).to(device)
    if type(value) is torch.Tensor and value.is_cpu:
        return value.detach().to(device).requires_grad_(value.requires_grad)
    return value


def _placing(factory, device):
    @functools.wraps(factory)
    def make(*args, **kwargs):
        if kwargs.get("device") is not None or torch.get_default_device().type != "cpu":
            return factory(*args, **kwargs)
        if (generator := kwargs.get("generator")) is not None and generator.device != device:
            return factory(*args, **kwargs).to(device)
        return factory(*args, **{**kwargs, "device": device})

    return make


@pytest.fixture
def count_syncs(accelerator):
    """``with count_syncs() as counted`` sets ``counted.syncs``: how often the host waited for the device."""
    return sys.modules["simulated"].count if accelerator.type == "sim" else _count_cuda_syncs


@contextlib.contextmanager
def _count_cuda_syncs():
    counted = types.SimpleNamespace(syncs=0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", ".*synchronizing CUDA operation")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield counted
        finally:
            torch.cuda.set_sync_debug_mode("default")
    counted.syncs = sum("synchronizing CUDA operation" in str(it.message) for it in caught)


@contextlib.contextmanager
def tf32(*, conv, matmul):
    """A block with CUDA's switches for TF32 as given. The simulated device follows them too."""
    switches = {torch.backends.cudnn.conv: conv, torch.backends.cuda.matmul: matmul}
    before = {switch: switch.fp32_precision for switch in switches}
    try:
        for switch, is_on in switches.items():
            switch.fp32_precision = "tf32" if is_on else "ieee"
        yield
    finally:
        for switch, precision in before.items():
            switch.fp32_precision = precision
