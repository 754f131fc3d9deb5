import json
import os
import sys
import types

import pytest
import torch
from torch import nn

import optap
from offloading import Computing, mlp, needs_onnx, same
from optap.runtime import OffloadTimeoutError

pytestmark = needs_onnx


class Block(nn.Module):
    """Has a shared layer, a repeated operator, an unused result, in-place operators and a composite."""

    def __init__(self):
        super().__init__()
        self.shared, self.attn = nn.Linear(8, 8), nn.MultiheadAttention(8, 2, batch_first=True)
        self.alias = self.shared

    def forward(self, x):
        x.mul(5)
        x = self.shared(x).relu_() * 2
        x = (self.alias(x) * 3) * 4
        top, _ = x.max(-1, keepdim=True)
        return self.attn(x, x, x, need_weights=False)[0] + (1 - top)


@pytest.fixture(scope="module")
def block():
    torch.manual_seed(0)
    return Block().eval().requires_grad_(False), torch.randn(3, 5, 8)


def tapped_values(model, x):
    values = {}

    def keep(call, out):
        values[call.address, call.visit] = (out[0] if isinstance(out, tuple) else out).clone()

    with optap.attach(model) as tap:
        tap.after("*", keep)
        model(x)
    return values


@pytest.mark.filterwarnings("ignore::optap.OptapWarning")
@pytest.mark.parametrize("backend", ["onnxruntime", "eager"])
def test_intermediate_values_are_those_that_a_tap_sees_at_the_same_addresses(block, backend):
    model, x = block
    seen = optap.offload(model, x, backend=backend, strategy="pad", max_batch=4).inspect(x)
    expected = tapped_values(model, x)
    same(seen.output, model(x))
    same(seen.values, {key: expected[key] for key in seen.values})
    assert list(seen.values) == [key for key in expected if key in seen.values]
    assert set(seen.values) >= {
        *((f"attn/{op}", 0) for op in ("linear/0", "scaled_dot_product_attention/0", "linear/1")),
        *(("shared/linear/0", visit) for visit in (0, 1)),
        *((f"/{op}", 0) for op in ("relu_/0", "mul/1", "mul/2", "mul/3", "max/0", "sub/0", "add/0")),
    }


def test_a_planted_node_shows_at_its_address_and_not_before(block):
    def plant(model):
        next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Abs"

    model, x = block
    honest = optap.offload(model, x).inspect(x)
    planted = optap.offload(model, x, backend_options={"transform": plant}).inspect(x)
    differing = [
        key for key, value in planted.values.items() if not torch.allclose(value, honest.values[key])
    ]
    assert differing[0] == ("/relu_/0", 0)
    assert not torch.allclose(planted.output, honest.output)


@pytest.mark.parametrize("backend", ["onnxruntime", "eager"])
def test_the_chrome_trace_names_nodes_by_their_address_in_the_whole_model(backend):
    model, x = nn.Sequential(nn.Identity(), mlp()), torch.randn(2, 4)
    options = {"optimization": "basic"} if backend == "onnxruntime" else {}
    fast = optap.offload(model, x, backend=backend, backend_options=options, submodule="1", max_batch=2)
    events = json.loads(json.dumps(fast.profile(torch.randn(4, 4))))["traceEvents"]
    assert [event["name"] for event in events] == ["1.0/linear/0", "1.1/relu/0", "1.2/linear/0"] * 2
    assert {event["ph"] for event in events} == {"X"}
    assert [event["ts"] for event in events] == sorted(event["ts"] for event in events)


def test_types_that_numpy_lacks_are_bound_by_pointer():
    dtypes = (torch.bfloat16, torch.float8_e4m3fn, torch.float16, torch.bool)
    model = Computing(lambda self, *xs: tuple((x.float() * self.gain.float()).to(x.dtype) for x in xs))
    model.gain = nn.Parameter(torch.full((4,), 2, dtype=torch.bfloat16), requires_grad=False)
    inputs = tuple(torch.randn(3, 4).to(dtype) for dtype in dtypes)
    for got, expected in zip(optap.offload(model, inputs, max_batch=2)(*inputs), model(*inputs), strict=True):
        assert got.dtype == expected.dtype
        assert torch.equal(got.float(), expected.float())


def test_complex_tensors_tied_weights_and_unused_inputs_work():
    model = Computing(lambda self, z, unused: z * 2 + self.twin(self.fc(z.real)))
    model.twin = nn.Linear(4, 4)
    model.twin.weight = model.fc.weight
    inputs = torch.randn(3, 4, dtype=torch.complex64), torch.ones(3, 0)
    same(optap.offload(model, inputs)(*inputs), model(*inputs))


def test_a_timeout_stops_the_runtime_and_the_next_call_works():
    def slow(self, x):
        for _ in range(40):
            x = (x @ x.mT).softmax(-1)
        return x

    model, small = Computing(slow), torch.randn(2, 3, 3)
    fast = optap.offload(model, small, seq_axes={"args.0": (1, 2)})
    with pytest.raises(OffloadTimeoutError, match="within 0.02 s"):
        fast(torch.randn(2, 1500, 1500), timeout=0.02)
    same(fast(small), model(small))


def test_a_module_that_cannot_be_exported_is_explained():
    with pytest.raises(optap.OptapError, match="torch.export cannot export Computing"):
        optap.offload(Computing(lambda self, x: x if x.sum() > 0 else -x), torch.ones(2, 4))


def test_a_write_to_the_input_is_announced():
    with pytest.warns(optap.OptapWarning, match="writes to its input 'input'"):
        fast = optap.offload(nn.ReLU(inplace=True), -torch.ones(2, 4))
    assert not fast(-torch.ones(2, 4)).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"providers": "CpuProvider"}, "CPUExecutionProvider"),
        ({"threads": 0}, "threads"),
        ({"optimization": "most"}, "basic"),
    ],
)
def test_wrong_options_are_explained(options, message):
    with pytest.raises(optap.ConfigError, match=message):
        optap.plugins.create("backend", "onnxruntime", **options)


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(optap.PluginError, match="pip install onnxruntime onnx onnxscript"):
        optap.offload(mlp(), torch.ones(2, 4), backend="onnxruntime")
    with pytest.warns(optap.OptapWarning, match="Offloading to eager.*pip install"):
        assert optap.offload(mlp(), torch.ones(2, 4)).backend == "eager"


def test_usage_data_is_turned_off_before_the_runtime_loads(monkeypatch):
    steps = []

    class Runtime:
        def disable_telemetry_events():
            steps.append("disabled")

        def get_available_providers():
            return []

    def load(name):
        steps.append(os.environ.get("ORT_DISABLE_TELEMETRY"))
        return Runtime

    optap.plugins.get("backend", "onnxruntime")
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    monkeypatch.setattr("importlib.import_module", load)
    optap.plugins.create("backend", "onnxruntime")
    assert steps[:2] == ["1", "disabled"]


@pytest.mark.cuda
def test_tensors_on_a_gpu_stay_there():
    if "CUDAExecutionProvider" not in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    model, x = mlp().cuda(), torch.randn(5, 4, device="cuda")
    torch.testing.assert_close(optap.offload(model, x, max_batch=4)(x), model(x))


@pytest.fixture
def gpu_build(monkeypatch):
    """Makes onnxruntime claim the CUDA provider, and lists the providers that sessions are opened with."""
    runtime, asked = pytest.importorskip("onnxruntime"), []
    names = ["CUDAExecutionProvider", "CPUExecutionProvider"]

    class Session(runtime.InferenceSession):
        def __init__(self, *args, providers, **kwargs):
            asked.append(providers)
            super().__init__(*args, providers=names[1:], **kwargs)

        def get_providers(self):
            return names

    monkeypatch.setattr(runtime, "get_available_providers", lambda: names)
    monkeypatch.setattr(runtime, "InferenceSession", Session)
    return asked


@pytest.mark.parametrize(
    ("options", "used", "precision"),
    [
        ({}, {"use_tf32": 0}, "float32"),
        ({"device_id": 1}, {"use_tf32": 0, "device_id": 1}, "float32"),
        ({"use_tf32": "1"}, {"use_tf32": "1"}, "tf32"),
    ],
)
def test_cuda_computes_in_tf32_only_when_asked(gpu_build, options, used, precision):
    provider = ("CUDAExecutionProvider", options) if options else "CUDAExecutionProvider"
    fast = optap.offload(mlp(), torch.randn(5, 4), backend_options={"providers": [provider]})
    assert (gpu_build[0], fast.precision) == ([("CUDAExecutionProvider", used)], precision)


def test_a_gpu_model_is_told_of_the_gpu_build(monkeypatch):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(optap.ConfigError, match="pip install onnxruntime-gpu"):
        optap.plugins.create("backend", "onnxruntime", providers="CUDAExecutionProvider")
    on_gpu = types.SimpleNamespace(inputs=[types.SimpleNamespace(memory="cuda", device_index=0)])
    with pytest.raises(optap.ConfigError, match="inputs are on a GPU.*pip install onnxruntime-gpu"):
        optap.plugins.create("backend", "onnxruntime").compile(on_gpu, [])


@pytest.mark.pretrained
@pytest.mark.long
def test_minilm_and_one_of_its_layers_match_eager_at_every_size():
    model = pytest.importorskip("transformers").AutoModel.from_pretrained(
        "sentence-transformers/all-MiniLM-L6-v2"
    )
    batches = []
    for rows, length in ((1, 9), (3, 12), (4, 16), (9, 5)):
        ids = torch.randint(1000, 20000, (rows, length))
        padded = torch.arange(length) < torch.randint(2, length, (rows, 1))
        batches += [{"input_ids": ids, "attention_mask": mask.long()} for mask in (padded, ids > 0)]

    def check(run):
        for batch, wanted in zip(batches, expected, strict=True):
            got = run(**batch)
            assert type(got) is type(wanted)
            for name, value in wanted.items():
                assert (got[name] - value).abs().max() <= 1e-4 * value.abs().max()

    with torch.no_grad():
        expected = [model(**batch) for batch in batches]
        for strategy in ("dynamic", "bucket", "pad"):
            check(optap.offload(model, batches[0], strategy=strategy, max_batch=4, max_seq=16))
            layer = optap.offload(
                model, batches[0], strategy=strategy, max_batch=4, submodule="encoder.layer.2"
            )
            check(model)
            layer.restore()


def test_attention_gives_zeros_where_every_key_is_hidden_and_keeps_a_true_nan():
    def attend(self, x, visible):
        added = [
            torch.zeros_like(visible, dtype=x.dtype).masked_fill(~visible, it) for it in (-torch.inf, -1e9)
        ]
        attention = torch.nn.functional.scaled_dot_product_attention
        return [*(attention(x, x, x, mask) for mask in (visible, *added)), attention(x, x, x, is_causal=True)]

    x, visible = torch.randn(3, 2, 5, 4), torch.ones(3, 1, 5, 5, dtype=torch.bool).tril()
    visible[0, :, :, :2] = False  # left padding
    fast = optap.offload(model := Computing(attend), (x, visible), backend="onnxruntime")
    same(fast(x, visible), model(x, visible))
    assert not fast(x, visible)[0][0, :, :2].any()
    x[1, 0, 4, 0] = torch.nan
    assert fast(x, visible)[0][1, 0, 4].isnan().all()
