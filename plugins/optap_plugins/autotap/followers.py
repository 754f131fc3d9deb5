"""Have the processes that a script starts tap themselves, and gather what they report."""

import contextlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

import optap
from optap.features import RunFolder, to_json
from optap_plugins.autotap.child import FORKS, PLAN, ProcessReport
from optap_plugins.autotap.descendants import DescendantWatch, is_running
from optap_plugins.autotap.process import TappedProcess
from optap_plugins.wording import count, listed

PROCESSES = "processes"
"""The subfolder of a run folder that holds the runs of further processes."""

_SITE = str(Path(__file__).with_name("site"))
_LAST_WAIT = 10.0  # seconds for the processes that are still ending, as Lightning's other ranks may be
_COMMAND_WIDTH = 100


def _set_variables(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _has_content(folder: Path) -> bool:
    return next(iter(RunFolder(folder).records()), None) is not None


def _is_writing(report: ProcessReport) -> bool:
    return report.state == "tapped" and is_running(report.pid)


def _quoted(command: str) -> str:
    return f"`{command[:_COMMAND_WIDTH]}{'...' * (len(command) > _COMMAND_WIDTH)}`"


class Followers:
    """The processes that the script of `process` starts, at any depth. `Job` makes it.

    A new Python finds ``site/sitecustomize.py`` on ``PYTHONPATH``, and a forked child has torch's hooks
    already. Each writes a `ProcessReport` and a run folder, so that one which is killed loses little.
    """

    def __init__(self, process: TappedProcess, plugin_files: tuple[str, ...] = ()) -> None:
        assert process.config is not None
        self.reports: list[ProcessReport] = []
        """Once `gather` has run: the processes that were tapped."""
        self.records: list[dict[str, Any]] = []
        """Likewise: those of their records that have a ``kind``, as findings do."""
        self.missed: list[str] = []
        """Likewise: a sentence on each process that was not checked, or not to its end."""
        self.watched: list[ProcessReport] = []
        """Likewise: the processes whose `Watcher` has reported, tapped or not."""
        self._out = process.tap.folder
        self._folder = Path(tempfile.mkdtemp(prefix="optap-"))
        self._runs = (self._out or self._folder) / PROCESSES
        config = process.config.to_dict()
        config["plugins"] = [*config.get("plugins", ()), *(str(Path(f).resolve()) for f in plugin_files)]
        plan = {"config": config, "options": attrs.asdict(process.options), "runs": str(self._runs)}
        (self._folder / PLAN).write_text(json.dumps(plan, default=to_json), "utf-8")
        self._saved = {name: os.environ.get(name) for name in ("PYTHONPATH", "OPTAP_FOLLOW")}
        path = os.pathsep.join(filter(None, (_SITE, self._saved["PYTHONPATH"])))
        _set_variables({"PYTHONPATH": path, "OPTAP_FOLLOW": str(self._folder)})
        FORKS.followed = self._folder, process
        self._watch = DescendantWatch()

    def stop(self) -> None:
        """Follow no further process."""
        FORKS.followed = None
        _set_variables(self._saved)
        self._watch.stop()

    def read_reports(self) -> list[ProcessReport]:
        files = sorted(self._folder.glob("*.json"), key=lambda file: int(file.stem))
        return [ProcessReport(**json.loads(file.read_text("utf-8"))) for file in files]

    def gather(self, *, may_take_folder: bool, waits: bool) -> None:
        """Read what the processes have left, and remove the temporary files.

        With `may_take_folder`, the command's own run has nothing in it, and a sole other run replaces it.
        """
        try:
            deadline = time.monotonic() + _LAST_WAIT * waits
            while time.monotonic() < deadline and any(
                one.state == "tapped" and one.models and is_running(one.pid) for one in self.read_reports()
            ):
                time.sleep(0.05)
            reports = self.read_reports()
            self.reports = [one for one in reports if one.state in ("tapped", "ended")]
            self.watched = [one for one in reports if one.watched is not None]
            self.missed = list(self._missed(reports))
            self._keep_runs(may_take_folder)
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _missed(self, reports: list[ProcessReport]) -> Iterator[str]:
        known = {one.pid for one in reports}
        if unknown := [command for pid, command in self._watch.found.items() if pid not in known]:
            yield (
                f"optap could not follow {count(len(unknown), 'process')} that loaded torch: "
                f"{listed([_quoted(one) for one in dict.fromkeys(unknown)], 2)}. It follows a Python that "
                "inherits PYTHONPATH and OPTAP_FOLLOW, and has none of the flags -I, -E and -S."
            )
        for one in reports:
            name = f"Process {one.pid}" if one.rank is None else f"Rank {one.rank}"
            if one.state == "failed":
                yield f"{name} ({_quoted(one.command)}) could not be tapped: {one.error}"
            elif one.state == "tapped" and one.models:
                how = "is still running" if is_running(one.pid) else "was killed or left without cleaning up"
                yield f"{name} {how}, so its last step is not covered."

    def _keep_runs(self, may_take_folder: bool) -> None:
        """Read the runs, remove those that are empty, and move a sole one to the command's folder."""
        for report in self.reports:
            if report.folder is not None and not Path(report.folder).is_dir():
                report.folder = None  # it has written through rank 0
            elif report.folder is not None and not _is_writing(report):
                with contextlib.suppress(optap.OptapError):  # reading it below says what is wrong
                    if not (_has_content(Path(report.folder)) or (report.models and not report.rank)):
                        shutil.rmtree(report.folder, ignore_errors=True)
                        report.folder = None
        runs = [report for report in self.reports if report.folder is not None]
        if may_take_folder and self._out is not None and len(runs) == 1 and not _is_writing(runs[0]):
            for entry in list(Path(runs[0].folder or "").iterdir()):
                shutil.rmtree(self._out / entry.name, ignore_errors=True)  # a sink's empty folder
                entry.replace(self._out / entry.name)
            Path(runs[0].folder or "").rmdir()
            runs[0].folder = str(self._out)
        for report in runs:
            self._read_run(report, Path(report.folder or ""))
            if self._out is None:
                report.folder = None
        with contextlib.suppress(OSError):  # it is not there, or not empty
            self._runs.rmdir()

    def _read_run(self, report: ProcessReport, folder: Path) -> None:
        try:
            run = RunFolder(folder)
            found = [*_with_kind(run.records()), *_with_kind(run.unmerged())]
        except (OSError, optap.OptapError) as error:
            return self.missed.append(f"The records of process {report.pid} cannot be read: {error}")
        for record in found:
            values = record["values"]
            if isinstance(file := values.get("file"), str) and self._out is not None:
                values["file"] = (folder / file).relative_to(self._out).as_posix()
            self.records.append(record if "rank" in record else {**record, "process": report.pid})


def _with_kind(records: Any) -> Iterator[dict[str, Any]]:
    return (one for one in records if isinstance(one.get("values"), dict) and "kind" in one["values"])
