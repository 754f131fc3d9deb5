import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import optap
from optap.runtime import OffloadTimeoutError


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 128), nn.Linear(128, 64)

    def forward(self, x, unused=None):
        y = self.second(self.first(x).relu()) + x
        return y, y.T, x, x, self.second.bias


@pytest.fixture(autouse=True, scope="module")
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setenv("OPTAP_CACHE_DIR", str(tmp_path_factory.mktemp("graphs")))
        yield


@pytest.fixture
def net():
    torch.manual_seed(0)
    return Net().eval()


def offload(model, example=None, options=None, **settings):
    example = torch.ones(1, 64) if example is None else example
    options = {"threads": 1, **(options or {})}
    return optap.offload(model, example, backend="openvino", backend_options=options, **settings)


def check(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("strategy", "dynamic"), [("dynamic", True), ("bucket", False), ("pad", False)])
def test_every_size_matches_eager_in_float32_and_earlier_results_stay(net, strategy, dynamic):
    fast = offload(net, options={"dynamic_shapes": dynamic}, strategy=strategy, max_batch=4)
    inputs = [torch.randn(64, rows).T for rows in (0, 1, 3, 4, 9, 3)]
    check([fast(x) for x in inputs], [net(x) for x in inputs])
    assert fast.precision == "float32"


@pytest.mark.filterwarnings("ignore:OpenVINO computes in float32")
def test_less_precision_comes_on_request_and_is_reported(net):
    fast, x = offload(net, options={"precision": "bf16"}), torch.randn(8, 64)
    error = (fast(x)[0] - net(x)[0]).abs().max()
    assert 1e-4 < error < 0.1 if fast.precision == "bfloat16" else error < 1e-4


def test_bfloat16_tensors_and_unused_inputs_are_bound(net):
    inputs = torch.randn(3, 64, dtype=torch.bfloat16), torch.ones(3, 0)
    torch.testing.assert_close(offload(net.bfloat16(), inputs)(*inputs), net(*inputs), rtol=0.05, atol=0.05)


def test_float64_is_never_narrowed_in_silence():
    with pytest.raises(optap.OptapError, match="float64.*precision"):
        offload(nn.Tanh(), torch.ones(2, 3, dtype=torch.float64))


def test_shapes_that_depend_on_the_data_work():
    class Positive(nn.Module):
        def forward(self, x):
            return x[x > 0]

    fast, inputs = offload(Positive()), [torch.randn(2, 64), -torch.ones(3, 64), torch.randn(1, 64)]
    check([fast(x) for x in inputs], [x[x > 0] for x in inputs])


def test_intermediate_values_and_the_trace_carry_addresses(net):
    fast, x = offload(net), torch.randn(3, 64)
    seen = fast.inspect(x)
    check(seen.output, net(x))
    check(seen.values["first/linear/0", 0], net.first(x))
    check(seen.values["/relu/0", 0], net.first(x).relu())
    names = {event["name"] for event in fast.profile(x)["traceEvents"]}
    assert names & {"first/linear/0", "/relu/0"}
    assert names & {"second/linear/0", "/add/0"}


def test_a_planted_node_is_run(net):
    def plant(model):
        next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Abs"

    x = torch.randn(3, 64)
    check(offload(net, options={"transform": plant}).inspect(x).values["/relu/0", 0], net.first(x).abs())


def test_a_timeout_cancels_and_many_threads_go_on(net):
    fast, inputs = offload(net), [torch.randn(rows, 64) for rows in range(1, 9)] * 50
    with pytest.raises(OffloadTimeoutError):
        fast(torch.ones(300_000, 64), timeout=0.001)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: fast(x, timeout=60 if len(x) % 2 else None), inputs))
    check(results, [net(x) for x in inputs])


@pytest.mark.slow
def test_loading_the_backend_never_touches_the_telemetry_package(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('imported')")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    code = "import optap; optap.plugins.create('backend', 'openvino')"
    result = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": path}, capture_output=True
    )
    assert result.returncode == 0, result.stderr


def test_integers_that_would_be_cut_to_32_bits_are_refused():
    class Shift(torch.nn.Module):
        def forward(self, ids):
            return ids - 1

    ids = torch.tensor([[2**31 - 1], [-5]])
    fast = optap.offload(Shift(), ids, backend="openvino")
    assert torch.equal(fast(ids), ids - 1)
    with pytest.raises(optap.OptapError, match=r"'ids' holds 2147483648.*32 bits"):
        fast(ids + 1)
