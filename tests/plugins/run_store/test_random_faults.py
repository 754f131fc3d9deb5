"""Seeded kills, full disks and cut copies: no step that a job finished goes missing in silence.

The job runs in a forked process, and tells through a pipe each step that it has finished. Its records hold
the number of the attempt, so the test knows exactly which records a folder should have.
"""

import collections
import contextlib
import csv
import io
import os
import random
import signal
import sys
import warnings

import pytest
import torch

import optap
from forking import forked, full_disk, kill_self, needs_fork
from optap.features import RunFolder
from optap_plugins.report import report

pytestmark = [needs_fork, pytest.mark.slow]

SEEDS = [*range(48), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(48, 400))]
STEPS = 8  # of each attempt
ADDRESSES = ["0/relu/0", "1/relu/0", "2/relu/0"]
FILES = ["records.jsonl", "records.index.jsonl", "progress.json", "operators.jsonl", "records.csv"]


def changes_a_file(function):
    is_of_a_file = isinstance(function.__self__, io.IOBase)
    return function in (os.replace, os.unlink, os.truncate) or (
        is_of_a_file and function.__name__ in ("write", "truncate")
    )


class Trial:
    """One run folder, on which up to three attempts each meet a fault, and what should be in it."""

    def __init__(self, seed, folder):
        self.random, self.folder = random.Random(seed), folder
        self.every = self.random.choice([1, 1, 3])
        self.nan_step = self.random.randrange(2 * STEPS)
        stats = {"use": "stats", "select": "*/relu", "stats": "max", "tensors": "output", "every": self.every}
        nonfinite = {"use": "nonfinite", "action": "record", "select": "3"}
        self.config = {"features": [stats, nonfinite], "sinks": ["csv"]}
        self.finished = []  # (attempt, step)
        self.has_lost = False

    def size(self):
        path = self.folder / "records.jsonl"
        return path.stat().st_size if path.exists() else 0

    def train(self, attempt, tell, at_step=lambda number: None):
        model = torch.nn.Sequential(*[torch.nn.ReLU() for _ in ADDRESSES], Root())
        warnings.simplefilter("ignore")
        with optap.attach(model, self.config, out=self.folder, resume=True) as tap:
            for number in range(STEPS):
                at_step(number)
                step = tap.current_step
                model[-1].sign = -1 if step == self.nan_step else 1
                model(torch.full((2,), attempt + 1.0))
                tap.step()
                tell(step)

    def attempt(self, attempt, job):
        _, told = forked(lambda tell: job(attempt, tell))
        self.finished += [(attempt, int(step)) for step in told]

    # The faults

    def kill(self, attempt):
        """SIGKILL before one of the calls that change a file, those of resuming included."""
        calls = iter(range(self.random.randrange(45)))

        def profile(frame, event, function):
            if event == "c_call" and changes_a_file(function) and next(calls, None) is None:
                kill_self()

        self.attempt(attempt, lambda *args: (sys.setprofile(profile), self.train(*args)))

    def kill_within_a_write(self, attempt):
        """The system writes up to a limit on the size of files, and then ends the process."""
        import resource

        room = self.random.randrange(1, 1500)

        def at_step(number):
            if number == 1:
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                resource.setrlimit(resource.RLIMIT_FSIZE, (self.size() + 300 + room, resource.RLIM_INFINITY))
                signal.signal(signal.SIGXFSZ, signal.SIG_DFL)

        self.attempt(attempt, lambda *args: self.train(*args, at_step))

    def fill_the_disk(self, attempt):
        start, length = self.random.randrange(STEPS), self.random.randrange(1, STEPS)
        room = self.random.choice([None, 0, 50, 500])  # None: not even the index has any
        killed_at = self.random.choice([None, None, self.random.randrange(STEPS)])
        stack = contextlib.ExitStack()

        def at_step(number):
            if number == start:
                stack.enter_context(full_disk(256 if room is None else max(self.size() + room, 256)))
            if number == start + length:
                stack.close()
            if number == killed_at:
                kill_self()

        self.has_lost = True
        self.attempt(attempt, lambda *args: self.train(*args, at_step))

    def cut_a_copy(self, attempt):
        self.attempt(attempt, self.train)
        self.has_lost = True
        for name in self.random.sample(FILES, self.random.choice([1, 1, 2, 3, 5])):
            if not (path := self.folder / name).exists():
                continue
            data = path.read_bytes()
            cut = self.random.randrange(len(data) + 1)
            match self.random.choice(["anywhere", "at a line's end", "preallocated", "not copied"]):
                case "anywhere":
                    path.write_bytes(data[:cut])
                case "at a line's end":
                    path.write_bytes(data[: data.rfind(b"\n", 0, cut) + 1])
                case "preallocated":
                    path.write_bytes(data[:cut].ljust(len(data), b"\0"))
                case "not copied":
                    path.unlink()

    # What must hold

    def check(self):
        if not (self.folder / "manifest.json").exists():
            assert not self.finished
            return None
        coverage = RunFolder(self.folder).coverage()
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            records = list(optap.read_records(self.folder))
        held = collections.Counter(
            (r["values"]["max"] - 1, r["step"], r["address"]) for r in records if r["feature"] == "stats"
        )
        assert set(held.values()) <= {1}
        missing = {
            step
            for attempt, step in self.finished
            if step % self.every == 0 and not all(held[attempt, step, address] for address in ADDRESSES)
        }
        has_nan = any(record["feature"] == "nonfinite" for record in records)
        if self.nan_step in {step for _, step in self.finished} and not has_nan:
            missing.add(self.nan_step)
        admitted = {step for gap in coverage.losses for step in gap.steps} - set(coverage.complete)
        end = min(
            (min(gap.steps) for gap in coverage.gaps if gap.cause == "unknown_end"), default=sys.maxsize
        )
        assert {step for step in missing if step < end} <= admitted, coverage
        assert not missing or any("lacks records" in str(warning.message) for warning in said)
        if not self.has_lost:  # a kill loses nothing that was finished, and raises no false alarm
            assert not missing and {step for _, step in self.finished} <= set(coverage.complete)
            assert {gap.cause for gap in coverage.gaps} <= {"torn"}
        return missing

    def check_report(self, missing):
        with warnings.catch_warnings(action="ignore"):
            found = report(self.folder, progress=False).conclusions
        if missing:
            assert "lost_records" in {one.kind for one in found}
            assert "fine" not in {one.level for one in found}

    def check_sink(self):
        with warnings.catch_warnings(action="ignore"):
            records = [r for r in optap.read_records(self.folder) if r["feature"] == "stats"]
        with (self.folder / "records.csv").open(newline="") as file:
            rows = [row for row in csv.DictReader(file) if row["feature"] == "stats"]
        found = collections.Counter((int(row["step"]), row["address"], float(row["value"])) for row in rows)
        assert set(found.values()) == {1}
        wanted = {(r["step"], r["address"], r["values"]["max"]) for r in records}
        assert wanted <= found.keys() if self.has_lost else wanted == found.keys()


class Root(torch.nn.Module):
    sign = 1

    def forward(self, x):
        return torch.sqrt(x * self.sign)


@pytest.fixture(autouse=True, scope="module")
def _warm(tmp_path_factory):
    """Imports and plugin discovery happen once here, and not in each child."""
    with warnings.catch_warnings():
        Trial(0, tmp_path_factory.mktemp("warm")).train(0, lambda step: None)


@pytest.mark.parametrize("seed", SEEDS)
def test_no_finished_step_is_missing_in_silence(seed, tmp_path):
    trial = Trial(seed, tmp_path / "run")
    faults = [trial.kill, trial.kill_within_a_write, trial.fill_the_disk, trial.cut_a_copy]
    chosen = [faults[seed % 4], *trial.random.choices(faults, k=trial.random.choice([0, 0, 1, 2]))]
    for attempt, fault in enumerate(chosen):
        fault(attempt)
        missing = trial.check()
    if missing is not None and (missing or seed % 10 == 0):
        trial.check_report(missing)
    trial.attempt(len(chosen), trial.train)
    trial.check()
    trial.check_sink()
