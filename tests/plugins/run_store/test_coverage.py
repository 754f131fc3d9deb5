"""A run folder knows what it holds and what it lacks, and one process at a time writes it."""

import math
import os
import shutil
import signal
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import optap
from forking import forked, full_disk, needs_fork
from optap.features import RunFolder
from optap.provisional import RangeSet
from optap_plugins.coverage import gap_findings
from optap_plugins.files import atomic_write, temporary_folder
from optap_plugins.report import report

pytestmark = pytest.mark.filterwarnings("error::optap.OptapWarning")

V1 = Path(__file__).parents[2] / "data" / "v1"
STATS = {"use": "stats", "stats": "l1_norm", "tensors": ["activation", "output"]}
NONFINITE = {"use": "nonfinite", "action": "record"}
MODEL = torch.nn.Linear(1, 1)


def attach(folder, *features, **config):
    return optap.attach(MODEL, {"features": list(features or [STATS]), **config}, out=folder, resume=True)


def train(tap, steps, value=1.0):
    for _ in range(steps):
        MODEL(torch.tensor([value]))
        tap.step()


@pytest.fixture
def run(tmp_path):
    with attach(tmp_path / "run") as tap:
        train(tap, 6)
    return tmp_path / "run"


def sets(folder):
    coverage = RunFolder(folder).coverage()
    return [list(steps) for steps in (coverage.complete, coverage.partial, coverage.lost)]


def causes(folder):
    return {gap.cause: list(gap.steps) for gap in RunFolder(folder).coverage().gaps}


def edit(path, change):
    path.write_bytes(b"".join(change(path.read_bytes().splitlines(keepends=True))))


@settings(derandomize=True, deadline=None)
@given(st.sets(st.integers(0, 30)), st.sets(st.integers(0, 30)))
def test_a_range_set_is_a_set(first, second):
    ours, theirs = RangeSet(first), RangeSet(second)
    found = [list(one) for one in (ours | theirs, ours & theirs, ours - theirs)]
    assert found == [sorted(one) for one in (first | second, first & second, first - second)]
    assert ({n for n in range(-1, 32) if n in ours}, len(ours)) == (first, len(first))


def test_a_healthy_run_is_complete_with_its_idle_steps(tmp_path):
    with attach(tmp_path, {**STATS, "every": 4}) as tap:
        train(tap, 7)
        assert sets(tmp_path) == [[*range(7)], [], []]
    assert str(RunFolder(tmp_path).coverage()) == "It holds steps 0 to 6 in full."
    assert len(list(optap.read_records(tmp_path))) == 4


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda lines: lines[:8], [[0, 1, 2, 3], [], [4, 5]]),
        (lambda lines: lines[:7], [[0, 1, 2], [3], [4, 5]]),
        (lambda lines: lines[:2] + lines[4:], [[0, 2, 3, 4, 5], [], [1]]),
        (
            lambda lines: [*lines[:4], lines[4].replace(b"1.0", b"7.0"), *lines[5:]],
            [[0, 1, 3, 4, 5], [2], []],
        ),
    ],
    ids=["cut between steps", "cut within one", "a step taken out", "a digit changed"],
)
def test_damage_that_leaves_valid_lines_is_found_and_outlasts_a_resumption(run, change, expected):
    edit(run / "records.jsonl", change)
    assert sets(run) == expected
    with pytest.warns(optap.OptapWarning, match="lacks records"):
        next(optap.read_records(run))
    assert len(list(optap.read_records(run, step=0))) == 2
    with pytest.warns(optap.OptapWarning, match="resumed at step 6, and lacks records"), attach(run) as tap:
        train(tap, 1)
    assert sets(run) == [[*expected[0], 6], *expected[1:]]


def test_other_line_ends_and_a_byte_order_mark_are_no_damage(run):
    for name in ("records.jsonl", "records.index.jsonl", "progress.json", "operators.jsonl"):
        (run / name).write_bytes(b"\xef\xbb\xbf" + (run / name).read_bytes().replace(b"\n", b"\r\n"))
    with attach(run) as tap:
        train(tap, 1)
    assert (sets(run), len(list(optap.read_records(run)))) == ([[*range(7)], [], []], 14)
    assert len(RunFolder(run).operators()) == 1


@pytest.mark.parametrize(
    "line", [b"garbage\n", b"[1]\n", b'{"n": []}\n', b"\xff\x00\n", b'{"step": [], "feature": []}\n']
)
def test_a_damaged_line_in_any_file_is_skipped_with_a_warning(run, line):
    edit(run / "records.index.jsonl", lambda lines: [*lines[:2], line, *lines[3:]])
    edit(run / "operators.jsonl", lambda lines: [line, *lines])
    edit(run / "records.jsonl", lambda lines: [*lines[:2], line, *lines[2:]])
    with pytest.warns(optap.OptapWarning, match="operators.jsonl"):
        assert [row["address"] for row in RunFolder(run).operators()] == ["/linear/0"]
    with pytest.warns(optap.OptapWarning):
        assert len(list(optap.read_records(run, feature="stats", step=range(6), select="*"))) == 12
    assert causes(run) == {"unverified": [2]}


def test_without_its_count_a_folder_does_not_claim_to_know_its_end(run):
    (run / "progress.json").write_text('{"ste')
    assert (sets(run), causes(run)) == ([[*range(6)], [], []], {"unknown_end": [6]})


@pytest.mark.parametrize("has_room_later", [False, True])
def test_a_full_disk_is_noted_and_findings_are_written_once_there_is_room(tmp_path, has_room_later):
    with pytest.warns(optap.OptapWarning), attach(tmp_path, STATS, NONFINITE) as tap:
        train(tap, 4)
        with full_disk(256):
            train(tap, 1)
            train(tap, 1, math.nan)
            assert sets(tmp_path) == [[0, 1, 2, 3], [], [4, 5]]
            if not has_room_later:
                tap.detach()
    assert causes(tmp_path) == {"unwritten": [4, 5]}
    found = [record["step"] for record in RunFolder(tmp_path).records() if record["feature"] == "nonfinite"]
    assert found == [5] * has_room_later


def test_a_partial_that_raises_is_a_loss(tmp_path):
    class Broken:
        def merge(self, other):
            return self

        def result(self):
            return 1 / 0

        def inspect_tensor(self, site, tensor):
            site.accumulate(Broken())

    with attach(tmp_path, {"use": Broken, "start": 1, "stop": 1}) as tap:
        with pytest.raises(ZeroDivisionError):
            train(tap, 2)
        train(tap, 1)
    assert sets(tmp_path) == [[0, 2], [], [1]]


def test_steps_before_a_checkpoint_are_neither_held_nor_lost(tmp_path):
    with attach(tmp_path) as tap:
        for step in (50, 51, 10):
            tap.load_state_dict({**tap.state_dict(), "step": step})
            train(tap, 2)
    assert (sets(tmp_path), RunFolder(tmp_path).steps) == ([[10, 11, 50, 51, 52], [], []], 12)


def leave_from_a_handler():
    earlier = signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, earlier)


@pytest.mark.parametrize("stop", [lambda: sys.exit(143), lambda: 1 / 0, leave_from_a_handler])
def test_a_step_that_was_cut_short_is_marked_and_taken_again(tmp_path, stop):
    with pytest.raises((SystemExit, ZeroDivisionError)), attach(tmp_path) as tap:
        train(tap, 2)
        MODEL(torch.tensor([900.0]))
        stop()
    assert (RunFolder(tmp_path).steps, causes(tmp_path)) == (2, {"unfinished": [2]})
    assert "ended in the middle of step 2" in " ".join(report(tmp_path).findings)
    with attach(tmp_path) as tap:
        train(tap, 2)
    found = [(record["step"], record.get("unfinished")) for record in optap.read_records(tmp_path)][::2]
    assert found == [(0, None), (1, None), (2, True), (2, None), (3, None)]
    assert sets(tmp_path) == [[0, 1, 2, 3], [], []]
    assert "900" not in " ".join(report(tmp_path).findings)


def test_a_plain_exit_ends_a_whole_step(tmp_path):
    with pytest.raises(SystemExit), attach(tmp_path):
        MODEL(torch.ones(1))
        sys.exit(0)
    assert sets(tmp_path) == [[0], [], []]


def test_a_run_of_the_first_release_is_unchecked_and_shows_the_damage_that_can_be_told(tmp_path):
    coverage = RunFolder(V1 / "run").coverage()
    assert (list(coverage.complete), list(coverage.unchecked), coverage.gaps) == ([0, 1, 2], [0, 1, 2], ())
    run = shutil.copytree(V1 / "run", tmp_path / "run")
    edit(run / "records.jsonl", lambda lines: [lines[0], lines[1][:30]])
    assert causes(run) == {"damaged": [0, 1, 2]}
    with pytest.warns(optap.OptapWarning, match="lacks records"), attach(run) as tap:
        train(tap, 1)
    assert sets(run) == [[3], [0, 1, 2], []]


def test_the_stored_run_with_an_index_has_its_gaps():
    """tests/data/v1/indexed_run/make.py tells how it came about."""
    run = RunFolder(V1 / "indexed_run" / "run")
    gaps = [(gap.cause, list(gap.steps), list(gap.ranks)) for gap in run.coverage().gaps]
    assert gaps == [("unwritten", [1], []), ("silent_ranks", [4], [1])]
    assert (run.steps, list(run.coverage().complete), list(run.coverage().ranks)) == (5, [0, 2, 3], [0, 1])
    found = [(record["step"], record.get("unfinished"), record.get("rank")) for record in run.records()]
    assert found == [(0, None, None), (2, None, None), (3, True, None), (3, None, None), (4, None, 0)]


# One writer


def try_to_resume(folder):
    def child(tell):
        try:
            RunFolder.create(folder, resume=True).close()
        except optap.OptapError as error:
            tell(error)

    return "".join(forked(child)[1])


@needs_fork
def test_the_lock_holds_when_the_job_reads_its_own_folder_and_goes_with_the_tap(tmp_path):
    with attach(tmp_path) as tap:
        train(tap, 1)
        report(tmp_path, progress=False)
        shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-copy"))
        assert "Another process is writing" in try_to_resume(tmp_path)
    assert try_to_resume(tmp_path) == ""


@needs_fork
def test_a_worker_that_outlives_a_killed_run_holds_no_lock(tmp_path):
    def job(tell):
        attach(tmp_path)
        reading, writing = os.pipe()
        if os.fork():
            return  # the process ends without detaching, and with it its end of the pipe
        os.close(writing)
        os.read(reading, 1)
        for _ in range(200):  # the system may close the run's files a moment after the pipe
            if not (refusal := try_to_resume(tmp_path)):
                break
            time.sleep(0.01)
        tell(refusal or "resumed")

    assert forked(job)[1] == ["resumed"]


@needs_fork
def test_a_forked_child_writes_nothing_and_says_so(tmp_path):
    def child(tell):
        with warnings.catch_warnings(record=True, action="always") as said:
            train(tap, 3, math.nan)
            tap.detach()
        tell([str(warning.message) for warning in said])

    with attach(tmp_path, STATS, "dump", {**NONFINITE, "save": True}, sinks=["csv"]) as tap:
        train(tap, 1)
        before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
        assert "was forked" in forked(child)[1][0]
        assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before
        train(tap, 1)
    assert sets(tmp_path) == [[0, 1], [], []]


def test_a_newer_writer_of_the_same_process_takes_over(tmp_path):
    older = RunFolder.create(tmp_path)
    older.write(0, [{"values": {}}])
    with older, RunFolder.create(tmp_path, resume=True) as newer:
        with pytest.raises(optap.OptapError, match="a newer one in this process"):
            older.write(1, [{"values": {}}])
        newer.write(1, [{"values": {}}])
    assert [record["step"] for record in optap.read_records(tmp_path)] == [0, 1]


# Temporary files


@needs_fork
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_temporary_files_go_with_a_signal_that_still_ends_the_process(tmp_path, name):
    def job(tell):
        signal.signal(getattr(signal, name), signal.SIG_DFL)
        with (
            temporary_folder("mine-", tmp_path) as folder,
            atomic_write(tmp_path / "a") as draft,
        ):
            draft.write_text("half")
            (folder / "file").touch()
            forked(lambda _: signal.raise_signal(getattr(signal, name)))
            tell(len(list(tmp_path.iterdir())))
            signal.raise_signal(getattr(signal, name))

    assert forked(job) == (-getattr(signal, name), ["2"])
    assert list(tmp_path.iterdir()) == []


def test_the_programs_own_handler_stays_and_none_is_left_behind(tmp_path, monkeypatch):
    monkeypatch.setattr("optap_plugins.files._temporary", {})  # the results of other tests may hold folders
    earlier = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        with temporary_folder("a", tmp_path):
            pass
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        with temporary_folder("a", tmp_path) as folder:
            replaced = signal.signal(signal.SIGTERM, own := lambda *args: replaced(*args))
            signal.raise_signal(signal.SIGTERM)
            assert folder.exists()
        with temporary_folder("a", tmp_path):
            assert signal.getsignal(signal.SIGTERM) is own
    finally:
        signal.signal(signal.SIGTERM, earlier)


@pytest.mark.parametrize("value", [1.0, math.nan])
def test_a_damaged_manifest_loses_no_record_and_no_finding_and_gives_no_all_clear(tmp_path, value):
    with attach(tmp_path, STATS, NONFINITE) as tap:
        train(tap, 3, value)
    os.truncate(tmp_path / "manifest.json", 100)
    with pytest.warns(optap.OptapWarning, match="manifest.json cannot be read.*without the run's config"):
        assert len(list(optap.read_records(tmp_path))) == len(tap.records)
        findings = " ".join(report(tmp_path).findings)
    assert "no NaN" not in findings and ("is not finite" in findings) == math.isnan(value)
    for opener in (RunFolder, attach):
        with pytest.raises(optap.OptapError, match="manifest.json cannot be read"):
            opener(tmp_path)


@pytest.mark.parametrize("is_cut", [False, True])
def test_copying_again_is_advised_only_where_the_records_were_written(tmp_path, is_cut):
    with pytest.warns(optap.OptapWarning), attach(tmp_path) as tap:
        train(tap, 4)
        with full_disk(256):
            train(tap, 1)
    if is_cut:
        os.truncate(tmp_path / "records.jsonl", 0)
    (finding,) = gap_findings(RunFolder(tmp_path).coverage())
    assert ("copy the folder again" in finding.advice) == is_cut
