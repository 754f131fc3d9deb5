"""`compare` with a model on an accelerator: its faults are found, and its arithmetic is no fault."""

import copy
import functools
import json

import pytest
import torch
from torch import nn

from compare_models import blamed, cast, transformer
from devices import tf32
from optap_plugins.analysis import compare, save_run
from optap_plugins.analysis.comparison.checks.replay import Replay


def network():
    layers = nn.Conv1d(16, 16, 3), nn.GELU(), nn.Linear(6, 4)
    return nn.Sequential(*layers).eval(), torch.randn(8, 16, 8)


def moved(model, device, dtype=torch.float32):
    return cast(model, dtype).to(device)


def notes_on(result, words):
    return [note for note in result.notes if words in note]


def own_error(result, address):
    return next(row.own for row in result.rows if row.address == address)


def saved(model, x, folder, **options):
    save_run(model, x.to(next(model.parameters())), folder, **options)
    return folder


@pytest.mark.parametrize("with_tf32", [False, True])
@pytest.mark.parametrize("how", ["live", "saved"])
def test_a_wrong_kernel_of_the_device_is_the_culprit(sim, tmp_path, how, with_tf32):
    model, x = network()
    sim.settings.faults["gelu"] = lambda result: result.mul_(1.05)
    with tf32(conv=with_tf32, matmul=with_tf32):
        candidate = moved(model, sim.DEVICE)
        result = compare(model, candidate if how == "live" else saved(candidate, x, tmp_path / "run"), x)
    assert (result.culprit, [address for address, _ in blamed(result)]) == ("1/gelu/0", ["1/gelu/0"])
    assert own_error(result, "1/gelu/0").rel_l2 == pytest.approx(0.05, rel=1e-3)


def test_a_wrong_product_is_found_under_tf32(sim):
    model, x = network()
    sim.settings.faults["convolution"] = lambda result: result.mul_(1.01)
    with tf32(conv=True, matmul=False):
        assert compare(model, moved(model, sim.DEVICE), x).culprit == "0/conv1d/0"


@pytest.mark.parametrize("how", ["live", "saved", "reference"])
@pytest.mark.parametrize(("switch", "address"), [("conv", "0/conv1d/0"), ("matmul", "2/linear/0")])
def test_tf32_explains_its_error_and_gets_a_note(sim, tmp_path, how, switch, address):
    model, x = network()
    other = moved(model, sim.DEVICE)
    with tf32(conv=switch == "conv", matmul=switch == "matmul"):
        if how == "saved":
            saved(other, x, tmp_path / "run", gradients=True)
        elif how == "live":
            result = compare(model, other, x, gradients=True)
        else:
            result = compare(other, model, x.to(sim.DEVICE), gradients=True)
    if how == "saved":  # with the switches off again
        result = compare(model, tmp_path / "run", x, gradients=True)
    assert result.outcome == "rounding" and 1e-4 < result.outputs["output"].rel_l2 < 1e-3
    (note,) = notes_on(result, "TF32")
    assert note.startswith(f"In the {'reference' if how == 'reference' else 'candidate'}, {address} may")


def test_tf32_in_attention_that_is_written_in_another_way_is_rounding(sim):
    model, x = transformer()
    candidate = moved(model[:1], sim.DEVICE)
    candidate[0].attn.fused = False
    with tf32(conv=False, matmul=True):
        assert compare(model[:1], candidate, x).outcome == "rounding"


def test_the_error_of_tf32_is_a_fault_where_it_is_switched_off(sim):
    model, x = network()
    sim.settings.faults["convolution"] = lambda result: result.copy_(result.half())
    result = compare(model, moved(model, sim.DEVICE), x)
    assert result.culprit == "0/conv1d/0" and not notes_on(result, "TF32")


def test_a_switch_that_the_model_sets_holds_for_its_own_calls(sim, tmp_path):
    class Fast(nn.Linear):
        def forward(self, x):
            with tf32(conv=False, matmul=True):
                return super().forward(x)

    model, x = nn.Sequential(Fast(8, 8), nn.Linear(8, 8)), torch.randn(4, 8)
    calls = json.loads((saved(moved(model, sim.DEVICE), x, tmp_path / "run") / "tape.json").read_text())[
        "steps"
    ]
    assert [call.get("shortcut", "absent") for call in calls] == ["tf32", "absent"]


@pytest.mark.parametrize("how", ["live", "saved"])
def test_reduced_precision_reductions_explain_their_error_only_where_allowed(sim, request, tmp_path, how):
    model, x = nn.Linear(256, 64, bias=False).bfloat16(), torch.randn(64, 256).bfloat16()
    candidate = copy.deepcopy(model).to(sim.DEVICE)
    sim.settings.reduced_precision = True
    result = compare(model, candidate if how == "live" else saved(candidate, x, tmp_path / "run"), x)
    assert result.outcome == "rounding" and len(notes_on(result, "reduced-precision reductions")) == 1

    error = candidate(x.to(sim.DEVICE)).cpu() - model(x)
    allow = functools.partial(setattr, torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction")
    request.addfinalizer(lambda: allow(True))
    allow(False)
    sim.settings.faults["mm"] = lambda product: product.add_(error.detach())
    result = compare(model, candidate, x)
    assert result.culprit == "/linear/0" and not notes_on(result, "reduced-precision")


@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
def test_the_cpu_has_a_shortcut_only_if_its_results_show_one(request, precision):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    model, x = nn.Linear(64, 64), torch.randn(64, 64)
    torch.set_float32_matmul_precision(precision)
    is_coarse = (model(x) - cast(model, torch.float64)(x.double())).abs().max() > 1e-5
    result = compare(cast(model, torch.float64), model, x.double())
    assert result.outcome == "rounding" and bool(notes_on(result, "For a closer check")) == is_coarse


@pytest.mark.parametrize("lacks", ["memory", "float64"])
def test_a_device_that_cannot_run_float64_leaves_that_to_the_host(sim, lacks):
    model, x = network()
    expected = compare(model, cast(model, torch.bfloat16), x, gradients=True)
    if lacks == "memory":
        sim.settings.has_room = lambda tensor: tensor.dtype is not torch.float64 or not tensor.numel()
    else:
        sim.settings.missing_dtypes = (torch.float64,)
    reference, candidate = moved(model, sim.DEVICE), moved(model, sim.DEVICE, torch.bfloat16)
    found = compare(reference, candidate, x.to(sim.DEVICE), gradients=True)
    assert found.ok and found.notes == notes_on(found, "reduced-precision")
    errors = [[row.own.rel_l2 for row in result.rows] for result in (found, expected)]
    assert errors[0] == pytest.approx(errors[1], rel=0.05) and min(errors[0]) > 1e-4
    assert dict(found.shares) == pytest.approx(dict(expected.shares), abs=0.02)


@pytest.mark.parametrize("modes", [("exact", "rounded"), ("exact", "rounded", "control")])
def test_no_memory_anywhere_is_said_and_is_no_error_of_zero(monkeypatch, modes):
    run = Replay._run

    def failing(replay, mode, *args):
        if mode in modes and replay.calls[0].op == "gelu":
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        return run(replay, mode, *args)

    monkeypatch.setattr(Replay, "_run", failing)
    model, x = network()
    result = compare(model, cast(model, torch.bfloat16), x)
    assert own_error(result, "1/gelu/0") is None and not result.suspects
    assert notes_on(result, "1/gelu/0 again ran out of memory")
    assert notes_on(result, "Not checked" if "control" in modes else "1/gelu/0 could not be run in a wider")


@pytest.mark.parametrize("place", ["device", "host"])
def test_a_default_device_changes_nothing(accelerator, tmp_path, place):
    model, x = network()
    model.insert(2, nn.Dropout(0.1))
    model, x = (it.to(accelerator if place == "device" else "cpu") for it in (model.train(), x))
    candidate = cast(model, torch.bfloat16)
    candidate[1] = nn.ReLU()

    def compared():
        return compare(model, candidate, x, gradients=True)

    expected = compared()
    with accelerator:
        found = compared()
        assert compare(model, saved(model, x, tmp_path / "run"), x).outcome == "equal"
    assert expected.culprit == "1/relu/0" and str(found) == str(expected)
