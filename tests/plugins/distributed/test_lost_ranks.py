"""What a job of many ranks keeps when a rank hangs, fails or is restarted, and what its folder then says."""

import math
import shutil
import socket
import sys
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import optap
from forking import forked
from optap.features import RunFolder
from optap_plugins.distributed import attempts, tree
from optap_plugins.distributed.channel import StoreChannel, wait_until
from optap_plugins.report import report
from ranks import free_port, on_ranks, run

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*lacks records")]

STATS = {"use": "stats", "stats": ["max"], "tensors": ["activation"], "every": 2}
CONFIG = {"features": [STATS, {"use": "nonfinite", "action": "record", "every": 2}], "sinks": ["csv"]}


def train(tap, model, steps, value=None):
    for _ in range(steps):
        model(torch.tensor([10.0 * tap.current_step + tap.rank if value is None else value]))
        tap.step()


def maxima(folder):
    records = optap.read_records(folder, feature="stats")
    return [(record["step"], record.get("rank"), record["values"]["max"]) for record in records]


def gaps(folder):
    return [(gap.cause, list(gap.steps), list(gap.ranks)) for gap in RunFolder(folder).coverage().gaps]


@on_ranks(4, over=[0, 2, 3])
def hung(me, culprit):
    """One rank hangs before step 2, and the others go on. The copy is what a kill would leave then."""
    model, killed = torch.nn.Linear(1, 1), me.folder.with_name(f"{me.folder.name}-killed")
    with mock.patch.object(tree, "FAN_IN", 2), optap.attach(model, CONFIG, out=me.folder) as tap:
        train(tap, model, 2)
        dist.barrier()
        tap._reducer._rendezvous.grace = tap._reducer._keeper._delay = 0.05
        if me.rank != culprit:
            train(tap, model, 2)
            train(tap, model, 2, math.nan if me.rank == 1 else None)
        dist.barrier()
        if me.rank == 0:
            wait_until(lambda: len(list(me.folder.glob("records.pending/round[12]*.jsonl"))) == 6, 60)
            shutil.copytree(me.folder, killed, ignore=shutil.ignore_patterns("*.part"))
        dist.barrier()
        tap._reducer._rendezvous.grace = 30
        if me.rank == culprit:
            train(tap, model, 4)
    return culprit, killed


def test_each_ranks_finished_steps_and_findings_outlast_a_hung_peer_and_a_kill(hung, tmp_path):
    culprit, folder = hung.results[0]
    others = sorted({0, 1, 2, 3} - {culprit})
    expected = [(0, None, 3), *((step, rank, 10 * step + rank) for step in (2, 4) for rank in others)]
    expected[expected.index((4, 1, 41))] = (4, 1, pytest.approx(math.nan, nan_ok=True))
    # Only the writing rank counts the steps on which nothing is due.
    steps = 5 if culprit == 0 else 6
    for _ in range(2):  # as the kill left it, and then after a resumption has taken the ranks' files in
        assert (maxima(folder), RunFolder(folder).steps) == (expected, steps)
        assert gaps(folder) == [("silent_ranks", [2, 4], [culprit])]
        first, second, *_ = report(folder, progress=False).conclusions
        assert (first.level, first.step, first.rank, second.kind) == ("fault", 4, 1, "lost_records")
        with pytest.warns(optap.OptapWarning, match=f"Nothing came from rank {culprit} for steps 2 and 4"):
            optap.Tap({"sinks": ["csv"]}, out=folder, resume=True).detach()
        assert not list(folder.glob("records.pending/*"))
    assert (folder / "records.csv").read_text().count(",max,") == len(expected)


def test_once_the_peer_answers_the_steps_are_merged_and_none_is_there_twice(hung):
    assert [one[:2] for one in maxima(hung.folder)] == [(0, None), (2, None), (4, None)]
    assert (gaps(hung.folder), list(RunFolder(hung.folder).coverage().complete)) == ([], [*range(6)])
    assert hung.warnings == [[]] * 4


@on_ranks(2)
def waiting(me):
    model = torch.nn.Linear(1, 1)
    with optap.attach(model, CONFIG, out=me.folder / "run") as tap:
        if me.rank == 0:
            with mock.patch.object(tap._reducer._rendezvous, "grace", 0.01):
                dist.barrier()
                train(tap, model, 1)
            shutil.copytree(me.folder / "run", me.folder / "copy", ignore=shutil.ignore_patterns("*.pending"))
        else:
            dist.barrier()
        dist.barrier()
        train(tap, model, me.rank)


def test_a_copy_without_the_unmerged_records_says_so(waiting):
    assert gaps(waiting.folder / "copy") == [("unverified", [0], [])]


@on_ranks(2, over=["both", "second"])
def cut_short(me, which):
    model = torch.nn.Linear(1, 1)
    config = {"features": [{**STATS, "every": 1}, {"use": "nonfinite", "action": "record"}]}
    try:
        with optap.attach(model, config, out=me.folder) as tap:
            train(tap, model, 1)
            dist.barrier()
            if me.rank or which == "both":
                model(torch.ones(1))
                sys.exit(143)
            train(tap, model, 2)
    except SystemExit:
        pass
    return which


def test_a_step_that_is_cut_short_on_some_rank_is_marked(cut_short):
    run = RunFolder(cut_short.folder)
    assert [record.get("unfinished") for record in run.records()][:2] == [None, True]
    if cut_short.results[0] == "both":
        assert (run.steps, list(run.coverage().partial)) == (1, [1])
    else:
        assert gaps(run.path) == [("stopped_ranks", [1], [1]), ("detached_ranks", [2], [1])]
        [all_clear] = [one for one in report(run.path, progress=False).conclusions if one.kind == "no_nan"]
        assert all_clear.message.endswith("It ran on ranks 0 and 1. This does not cover steps 1 and 2.")


@on_ranks(2)
def forking_rank(me):
    def child(tell):
        with warnings.catch_warnings(record=True, action="always") as said:
            train(tap, model, 2, 99.0)
            tap.detach()
        tell(said[0].message)

    model = torch.nn.Linear(1, 1)
    with optap.attach(model, CONFIG, out=me.folder) as tap:
        _, told = forked(child)
        train(tap, model, 3)
    return told[0]


def test_a_ranks_forked_child_sends_nothing(forking_rank):
    assert all("was forked" in said for said in forking_rank.results)
    assert (maxima(forking_rank.folder), gaps(forking_rank.folder)) == ([(0, None, 1), (2, None, 21)], [])


# Elastic restarts

ELASTIC = """
import os, pathlib, time, torch, optap
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
model, attached = torch.nn.Linear(1, 1), pathlib.Path("attached")
if (rank, attempt) == (1, 0):  # it dies before it attaches
    while not attached.exists():
        time.sleep(0.05)
    os._exit(1)
config = {"features": [{"use": "stats", "stats": ["max"], "tensors": ["activation"]}]}
with optap.attach(model, config, out="run", resume=True) as tap:
    if attempt == 0:
        attached.touch()
        time.sleep(100)
    for step in range(2):
        model(torch.tensor([10.0 * step + rank]))
        tap.step()
"""


@pytest.mark.long
def test_torchrun_pairs_the_ranks_of_the_new_attempt(tmp_path):
    (tmp_path / "job.py").write_text(ELASTIC)
    options = [
        "--nproc-per-node=2",
        "--max-restarts=1",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    command = [sys.executable, "-m", "torch.distributed.run", *options, "job.py"]
    status, output = run(command, timeout=200, cwd=tmp_path, env={"OPTAP_RANK_TIMEOUT": "600"})
    assert status == 0, output
    assert (maxima(tmp_path / "run"), gaps(tmp_path / "run")) == ([(0, None, 1), (1, None, 11)], [])


@pytest.mark.parametrize(
    ("run_id", "joins", "expected"),
    [
        # Each join is a rank, its host, its launcher's count of restarts, and its process.
        ("none", ["0 a 0 p", "1 b 1 q", "0 a 1 q", "0 a 1 q"], [0, 1, 1, 1]),
        ("job", ["0 a 0 p", "1 a 1 q", "0 a 1 q"], [0, 1, 1]),
        ("job", ["0 a 0 p", "0 a 0 q", "1 b 1 q"], [0, 1, 1]),
        ("job", ["0 a 0 p", "1 b 0 p", "1 b 1 q", "0 a 0 q"], [0, 0, 1, 1]),
        ("job", ["0 a 0 q", "1 b 2 q"], [0, 0]),
        ("job", ["1 b 2 q", "0 a 0 q"], [0, 0]),
    ],
)
def test_ranks_agree_on_the_attempt_though_their_launchers_may_not(monkeypatch, run_id, joins, expected):
    channel, found = StoreChannel(dist.HashStore(), ""), []
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", run_id)
    for rank, host, restarts, process in map(str.split, joins):
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", restarts)
        monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
        monkeypatch.setattr(attempts, "_TOKEN", process)
        found.append(attempts.join_attempt(channel, int(rank), 0.01))
    assert found == expected
