"""Saved runs and saved calls of format version 1 still open. Never regenerate tests/data/v1."""

import math
import runpy
from pathlib import Path

import pytest
import torch

from optap_plugins.analysis import compare, replay_call

V1 = Path(__file__).parent / "data" / "v1"
MODELS = runpy.run_path(str(V1 / "saved_models.py"))
Model, X = MODELS["Model"], MODELS["X"]
INF = math.inf


def saved_call(op):
    return V1 / "saved_calls" / f"step0-r0-{op}-0.safetensors"


def test_the_saved_run_agrees_with_the_model_that_made_it():
    result = compare(Model(eps=0.5), V1 / "saved_run", X, gradients=True)
    assert result.ok and not result.only_reference and not result.only_candidate
    assert list(result.outputs) == ["normed", "rest.0", "rest.1"]
    assert all(row.status == "ok" and row.error.rel_l2 < 1e-5 for row in result.rows)
    places = {(row.address, row.phase) for row in result.rows}
    assert {("fc/linear/0", "backward"), ("/clamp/0", "forward"), ("/fft_rfft/0", "forward")} <= places


def test_the_saved_run_has_its_options_weights_and_source_lines():
    first = compare(Model(), V1 / "saved_run", X).suspects[0]
    assert (first.address, first.source) == ("norm/layer_norm/0", "saved_models.py:23")
    assert first.detail == "eps is 0.5 in the candidate and 1e-05 in the reference."
    other = Model(eps=0.5)
    other.scale[1] = 7
    [row] = compare(other, V1 / "saved_run", X).suspects
    assert row.address == "/mul/0" and "at [1]: 2 in the candidate and 7 in the reference" in row.detail


def test_a_saved_run_has_its_functions_and_the_gradients_of_its_parameters():
    folder = V1 / "saved_run_with_functions"
    made = runpy.run_path(str(folder / "make.py"))
    assert compare(made["Model"](made["Square"].apply), folder / "run", X, loss=torch.sum).ok
    result = compare(made["Model"](lambda it: it * it), folder / "run", X, loss=torch.sum)
    assert result.culprit == "/Square/0"
    assert result.gradients["fc.weight"] == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("op", "as_saved", "in_float32"),
    [
        ("linear", [[-2e4], [INF]], [[-2e4], [12e4]]),
        ("sum", [[INF]], [[INF]]),
        ("div", [[INF, -INF, INF], [math.nan, INF, -INF]], [[INF, -INF, INF], [math.nan, INF, -INF]]),
        ("to", [INF, INF], [INF, INF]),
        ("setitem", [[0, INF, INF]] * 2, [[0, 1e5, 1e5]] * 2),
    ],
)
def test_a_saved_forward_call_gives_its_result(op, as_saved, in_float32):
    for dtype, expected in ((None, as_saved), (torch.float32, in_float32)):
        got = replay_call(saved_call(op), dtype=dtype)
        torch.testing.assert_close(got.float(), torch.tensor(expected), equal_nan=True, rtol=1e-3, atol=0)


def test_a_saved_backward_call_gives_its_gradient():
    [gradient] = replay_call(saved_call("sqrt"))
    assert torch.equal(gradient, 3 / (2 * X.abs()))
