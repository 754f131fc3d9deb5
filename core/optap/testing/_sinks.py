"""The conformance suite for sinks."""

import contextlib
import copy
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optap._errors import OptapError
from optap.testing._suite import Suite, alike

_ORDINARY: dict[str, Any] = {"mean": 0.25, "count": 3}
_AWKWARD: dict[str, Any] = {
    "nan": math.nan,
    "inf": math.inf,
    "-inf": -math.inf,
    "huge": 10**30,
    "flag": True,
    "none": None,
    "text": "[bold]=1+1\n<b>é",
    "list": [1.5, "a"],
    "histogram": {"-3": 2, "0": 1},
    "empty": {},
}


def _records(step: int, values: dict[str, Any], address: str = "block.up/linear/0") -> list[dict[str, Any]]:
    record = {"step": step, "feature": "sample", "entry": 0, "address": address}
    return [
        {**record, "tensor": "output", "values": copy.deepcopy(values)},
        {
            **record,
            "model": "teacher",
            "gemm": "fprop",
            "visit": 1,
            "rank": 1,
            "values": copy.deepcopy(values),
        },
    ]


def _files(folder: Path) -> dict[Path, int]:
    return {path: path.stat().st_size for path in folder.rglob("*") if path.is_file()}


@contextlib.contextmanager
def _run_folder() -> Iterator[Path]:
    """Deep inside a temporary folder, and the working directory for as long as it lasts."""
    with tempfile.TemporaryDirectory() as top:
        folder = Path(top, "a", "b", "run")
        folder.mkdir(parents=True)
        with contextlib.chdir(folder):
            yield folder


class SinkSuite(Suite):
    """Checks a sink with the records that any feature might write. Give paths in `options` as relative."""

    kind = "sink"

    @contextlib.contextmanager
    def _opened(self, folder: Path | None, resume: bool = False) -> Iterator[Any]:
        sink = self.create()
        if hasattr(sink, "open"):
            sink.open(folder=folder, resume=resume)
        try:
            yield sink
        finally:
            if hasattr(sink, "close"):
                sink.close()

    def test_it_takes_every_kind_of_value(self) -> None:
        with _run_folder() as folder, self._opened(folder) as sink:
            for step, values in enumerate((_ORDINARY, _AWKWARD, {})):
                sink.write(step, _records(step, values))

    def test_records_stay_as_they_are(self) -> None:
        records = _records(0, _ORDINARY)
        with _run_folder() as folder, self._opened(folder) as sink:
            sink.write(0, records)
        assert alike(records, _records(0, _ORDINARY)), "It changes the records, which other sinks share."

    def test_it_closes_when_nothing_was_written(self) -> None:
        with _run_folder() as folder, self._opened(folder):
            pass

    def test_without_a_run_folder_it_works_or_refuses_at_the_start(self) -> None:
        with _run_folder(), contextlib.ExitStack() as stack:
            try:
                sink = stack.enter_context(self._opened(None))
            except OptapError:
                return
            sink.write(0, _records(0, _ORDINARY))

    def test_each_step_is_on_disk_before_the_run_ends(self) -> None:
        with _run_folder() as folder:
            with self._opened(folder) as sink:
                sink.write(0, _records(0, _ORDINARY))
                early = sum(_files(folder).values())
            assert early or not any(_files(folder).values()), "A killed run would lose its records: flush."

    def test_a_resumed_run_adds_to_the_first(self) -> None:
        with _run_folder() as folder:
            sizes = []
            for resume, steps in ((False, range(20)), (True, range(20, 21))):
                with self._opened(folder, resume) as sink:
                    for step in steps:
                        sink.write(step, _records(step, _ORDINARY))
                sizes.append(sum(_files(folder).values()))
        assert sizes[1] >= sizes[0], "On resume it overwrites what the first run wrote."

    def test_a_modules_name_cannot_lead_out_of_the_folder(self) -> None:
        with _run_folder() as folder:
            with self._opened(folder) as sink:
                sink.write(0, _records(0, _ORDINARY, "../name/0"))
            outside = [path for path in _files(folder.parents[2]) if folder not in path.parents]
        assert not outside, f"An address became part of a path: {outside}."
