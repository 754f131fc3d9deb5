"""How optap chooses and calls kernel plugins."""

import copy
import pickle

import attrs
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import optap
import optap_plugins.testing
from optap_plugins.provisional import QuantErrorJob, RoundTripJob, SummaryJob

X = torch.tensor([[1.0, 2.0, 3.0, 6.0]])  # MXFP4 holds these exactly.


class Marking:
    """Gives results that torch would not, so that a test sees which of the two ran."""

    def kernel(self, job, dtype, device):
        self.asked.append((job, dtype, device))
        if isinstance(job, SummaryJob):
            return lambda tensor: dict.fromkeys(job.fields, 42.0)
        if isinstance(job, QuantErrorJob):
            return lambda tensor: {"signal": 1.0, "error": 42.0 * tensor.numel()}
        return lambda tensor: torch.full_like(tensor, 42)


@pytest.fixture
def asked(register, monkeypatch):
    monkeypatch.setattr(Marking, "asked", [], raising=False)
    monkeypatch.setenv("OPTAP_BLOCK", "optap-kernels:numba")
    register("kernels", marking=Marking)
    return Marking.asked


def is_marked(tensor):
    return bool((tensor == 42).all())


def maxima(config, steps=1):
    model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.ReLU())
    with optap.attach(model, config) as tap:
        for _ in range(steps):
            model(X)
            tap.step()
        return [record["values"]["max"] for record in tap.records]


STATS = {"features": [{"use": "stats", "tensors": ["output"], "stats": ["max"]}], "sinks": []}


def test_a_plugin_is_asked_once_for_each_job_dtype_and_device(asked):
    assert maxima(STATS, steps=3) == [42] * 6
    assert asked == [(SummaryJob(frozenset({"low", "high"})), torch.float32, torch.device("cpu"))]
    asked.clear()
    for x in (X, X, X.half(), X.half()):
        assert is_marked(optap.fake_quantize(x, "mxfp4"))
    assert [(job.format, dtype) for job, dtype, _ in asked] == [
        ("mxfp4", torch.float32),
        ("mxfp4", torch.half),
    ]


def test_no_plugin_is_looked_up_for_a_tensor(asked, monkeypatch):
    format = optap.plugins.create("dtype", "mxfp4")
    for name in ("names", "create", "get", "kinds"):
        monkeypatch.setattr(optap.plugins, name, None)
    assert is_marked(format.round_trip(X))


def test_quant_stats_takes_the_totals_of_a_kernel(asked, optap_records):
    entry = {"use": "quant_stats", "tensors": "weight", "formats": ["mxfp4"], "stats": ["mse"]}
    [record] = optap_records(torch.nn.Linear(4, 2), X, **entry)
    assert record["values"] == {"mxfp4.mse": 42}


def test_a_config_can_block_a_kernel(asked):
    assert maxima({**STATS, "block": ["marking"]}) == [6, 6]


def test_a_job_names_the_options_that_are_not_the_defaults(asked):
    format = optap.plugins.create("dtype", "mxfp8", block_size=32, scaling="rceil")
    format.round_trip(X)
    format.block_size = (8,)
    format.round_trip(X)
    first, second = (job for job, _, _ in asked)
    assert (type(first), first.format, first.element.largest) == (RoundTripJob, "mxfp8_e4m3", 448)
    assert (first.changed, first.options["block_size"]) == ({"scaling"}, (32,))
    assert (second.changed, second.options["block_size"]) == ({"scaling", "block_size"}, (8,))


def test_a_subclass_and_a_format_with_state_or_draws_get_no_kernel(asked):
    @attrs.define
    class MxFp4(optap.plugins.get("dtype", "mxfp4")):
        pass

    MxFp4().round_trip(X)
    optap.fake_quantize(X, "mxfp4", rounding="stochastic")
    optap.fake_quantize(X, "int8", scaling="delayed")
    assert asked == []


def test_copies_and_pickles_of_a_format_use_kernels(asked):
    format = optap.plugins.create("dtype", "mxfp4")
    format.round_trip(X)
    for other in (copy.deepcopy(format), pickle.loads(pickle.dumps(format))):
        assert other == format and is_marked(other.round_trip(X))


def test_a_program_that_is_being_recorded_gets_torch_operators(asked):
    def rounded(x):
        return optap.fake_quantize(x, "fp8_e4m3", scaling="none")

    assert is_marked(rounded(X))
    assert torch.equal(make_fx(rounded)(X * 2)(X), X)


def test_a_tensor_whose_memory_is_not_its_values_gets_no_kernel(asked):
    format = optap.plugins.create("dtype", "mxfp4")
    negated = torch.complex(X, -X).conj().imag
    assert negated.is_neg() and torch.equal(format.round_trip(negated), X)
    assert format.round_trip(X.to("meta")).is_meta
    assert asked == []


@pytest.mark.parametrize("answer", [None, lambda tensor: None])
def test_what_one_declines_goes_to_torch(register, answer):
    register("kernels", shy=type("Shy", (), {"kernel": lambda *_: answer}))
    assert torch.equal(optap.fake_quantize(X, "mxfp4"), X)
    assert maxima(STATS) == [6, 6]


@pytest.mark.parametrize("method", ["__init__", "kernel"])
def test_a_plugin_that_cannot_start_is_named_and_left_out(register, method, monkeypatch):
    monkeypatch.setenv("OPTAP_BLOCK", "optap-kernels:numba")
    register("kernels", broken=type("Broken", (), {method: lambda *_: 1 / 0}))
    with pytest.warns(optap.OptapWarning, match="kernel plugin 'broken' failed .ZeroDivisionError") as caught:
        assert maxima(STATS, steps=2) == [6] * 4
    assert len(caught) == 1


def test_an_error_in_a_kernel_is_raised(register, monkeypatch):
    monkeypatch.setenv("OPTAP_BLOCK", "optap-kernels:numba")
    register("kernels", broken=type("Broken", (), {"kernel": lambda *_: lambda tensor: 1 / 0}))
    with pytest.raises(ZeroDivisionError):
        optap.fake_quantize(X, "mxfp4")


def without_negative_zeros(tensor):
    return tensor.clamp(-448, 448).to(torch.float8_e4m3fn).float() + 0.0


@pytest.mark.parametrize(
    ("serves", "kernel", "test", "complaint"),
    [
        (
            lambda job: getattr(job, "fields", None) == {"squares"},
            lambda tensor: {"squares": tensor.square().sum().item()},
            "test_its_statistics_are_those_of_torch",
            "l2_norm of a torch.float32 tensor",
        ),
        (
            lambda job: job.format == "fp8_e4m3" and job.options["scaling"] == "none",
            without_negative_zeros,
            "test_its_round_trips_are_those_of_torch",
            r"to \[0.0.*not \[-0.0",
        ),
        (
            lambda job: True,
            torch.Tensor.zero_,
            "test_its_round_trips_are_those_of_torch",
            "writes to the tensor",
        ),
        (lambda job: 1 / 0, None, "test_its_rounding_errors_are_those_of_torch", "return None to decline"),
        (
            lambda job: isinstance(job, RoundTripJob) and job.format == "mxfp4",
            torch.clone,
            "test_it_declines_what_it_does_not_know",
            "offers a kernel for.*'new'",
        ),
    ],
)
def test_the_suite_finds_a_faulty_kernel(register, serves, kernel, test, complaint):
    register(
        "kernels",
        faulty=type("Faulty", (), {"kernel": lambda _, job, *rest: kernel if serves(job) else None}),
    )
    suite = type("Suite", (optap_plugins.testing.KernelSuite,), {"name": "faulty"})()
    with pytest.raises(AssertionError, match=complaint):
        getattr(suite, test)()
