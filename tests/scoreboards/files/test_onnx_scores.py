"""Seeded faults in ONNX files without names, each beside its healthy twin. CI runs a few of the files."""

import runpy
from pathlib import Path

import pytest

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
scores = runpy.run_path(str(Path(__file__).with_name("onnx_scores.py")))

QUICK = ("encoder/script/fused", "encoder/script/int4", "convnet/script/qoperator")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@pytest.mark.filterwarnings("ignore:.*fused fast path")
@pytest.mark.parametrize(
    "case", [pytest.param(it, marks=[] if it in QUICK else [pytest.mark.long]) for it in scores["FILES"]]
)
def test_the_healthy_file_is_ok_and_each_fault_is_named(case, folder):
    if case.partition("/")[0] in ("bert", "llama", "gpt2", "vit"):
        pytest.importorskip("transformers")
    (_, healthy, result), *faults = scores["score"](case, folder, 3)
    assert healthy == "ok", result
    assert any(outcome == "named" for _, outcome, _ in faults)
    for label, outcome, result in faults:
        assert outcome in ("named", "harmless"), f"{label}: {result}"


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*fused fast path")
@pytest.mark.parametrize(
    ("case", "op"),
    [
        pytest.param("vit/script/fused", "linear", id="a node gives a sum and its norm"),
        pytest.param("recurrent/script/", "lstm", id="the file reads past a transpose"),
        pytest.param("convnet/script/qoperator", "conv2d", id="the range does the relu"),
        pytest.param("llama/script/", "linear", id="a later value equals an earlier one"),
    ],
)
def test_the_repair_reaches_all_that_reads_the_culprits_result(case, op, folder):
    if case.startswith(("vit", "llama")):
        pytest.importorskip("transformers")
    results = [result for _, _, result in scores["score"](case, folder, 6, seed=1)]
    assert {it.confirmed for it in results if f"/{op}/" in (it.culprit or "")} == {True}
