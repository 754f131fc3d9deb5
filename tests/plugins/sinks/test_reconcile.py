"""A resumed run brings the sinks' files and the dumps into line with its folder."""

import pytest
import torch

import optap
from forking import forked, kill_self, needs_fork
from optap.features import RunFolder

pytestmark = pytest.mark.filterwarnings("error::optap.OptapWarning")

SINKS = [{"use": "csv", "path": "a.csv"}, {"use": "jsonl", "path": "a.jsonl"}]
MODEL = torch.nn.Linear(2, 2)


class Wordy:
    def inspect_tensor(self, site, tensor):
        site.record(text=f'"{site.step}",\n{site.step},x', number=float("nan"), nested={1: (2, 3)})


def train(folder, until, features=({"use": Wordy, "tensors": ["weight", "output"]},), sinks=SINKS):
    with optap.attach(MODEL, {"features": list(features), "sinks": sinks}, out=folder, resume=True) as tap:
        while tap.current_step < until:
            MODEL(torch.ones(2))
            tap.step()


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_wherever_a_sinks_file_ends_it_becomes_that_of_an_unbroken_run(tmp_path, name):
    train(tmp_path, 3)
    whole = (tmp_path / name).read_bytes()
    for length in [*range(0, len(whole), 23), len(whole) - 1, len(whole)]:
        (tmp_path / name).write_bytes(whole[:length])
        train(tmp_path, 0, features=())
        assert (tmp_path / name).read_bytes() == whole


def test_a_step_that_a_sink_missed_is_added_and_one_that_only_it_has_stays(tmp_path):
    train(tmp_path, 4)
    lines = (tmp_path / "a.jsonl").read_bytes().splitlines(keepends=True)
    (tmp_path / "a.jsonl").write_bytes(b"".join(lines[:2] + lines[4:]))
    (tmp_path / "records.jsonl").write_bytes(b"".join(lines[:6]))
    with pytest.warns(optap.OptapWarning, match="records of step 3 are gone"):
        train(tmp_path, 5)
    assert [record["step"] for record in optap.read_records(tmp_path / "a.jsonl")][::2] == [0, 2, 3, 1, 4]


@pytest.mark.parametrize("other", ["a.csv", "./b/../a.csv", "link.csv"])
def test_two_sinks_on_one_path_are_refused(tmp_path, other):
    (tmp_path / "link.csv").symlink_to("a.csv")
    with pytest.raises(optap.ConfigError, match=r"sinks\[1\].*as 'csv' \(sinks\[0\]\) does"):
        train(tmp_path, 1, sinks=[SINKS[0], {"use": "jsonl", "path": other}])
    assert [path.name for path in tmp_path.iterdir()] == ["link.csv"]


def dumps_agree(folder):
    named = [record["values"]["file"] for record in RunFolder(folder).records()]
    return sorted(named) == sorted(str(p.relative_to(folder)) for p in folder.glob("dumps/*/*"))


@needs_fork
def test_the_dumps_of_a_killed_step_go(tmp_path):
    def job(tell):
        with optap.attach(MODEL, {"features": ["dump"]}, out=tmp_path) as tap:
            MODEL(torch.ones(2))
            tap.step()
            MODEL(torch.ones(2))
            (tmp_path / "dumps" / "step1" / ".e0-r0-00003.1-1.part").touch()
            kill_self()

    forked(job)
    assert not dumps_agree(tmp_path)
    train(tmp_path, 2, ["dump"], [])
    assert dumps_agree(tmp_path)


def test_the_dumps_of_finished_steps_stay_in_a_copy_that_has_lost_their_count(tmp_path):
    train(tmp_path, 3, ["dump"], [])
    files = {file: file.read_bytes() for file in tmp_path.glob("dumps/*/*")}
    for name in ("progress.json", "records.index.jsonl", "records.jsonl"):
        (tmp_path / name).unlink()
    for until in (1, 2):
        with pytest.warns(optap.OptapWarning, match="count of steps was lost"):
            train(tmp_path, until, ["dump"], [])
    assert len(files) == 9 and all(file.read_bytes() == data for file, data in files.items())


def test_the_dumps_of_a_marked_step_stay_and_a_damaged_one_is_named(tmp_path):
    with pytest.raises(KeyError), optap.attach(MODEL, {"features": ["dump"]}, out=tmp_path):
        MODEL(torch.ones(2))
        raise KeyError
    file = min(tmp_path.glob("dumps/step0/*"))
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.warns(optap.OptapWarning, match=f"lacks 1 file of dump.*{file.name}"):
        train(tmp_path, 1, ["dump"], [])
    assert dumps_agree(tmp_path) and len(list(tmp_path.glob("dumps/*/*"))) == 6
