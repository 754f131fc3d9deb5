"""Tap a process that the script has started, and report on it to the command."""

import atexit
import contextlib
import json
import multiprocessing.util
import os
import sys
from pathlib import Path
from typing import Any, Literal

import attrs
import torch
import torch.distributed as dist

import optap
from optap.features import load_config
from optap.provisional import is_failure, warn
from optap_plugins.autotap.process import TapOptions, TappedProcess, is_rank

PLAN = "plan"
"""The file in which `Followers` leaves the config, the `TapOptions` and the folder for the runs."""


@attrs.define(kw_only=True)
class ProcessReport:
    """What a started process says of itself, in a file of its own. `Followers` reads them all."""

    pid: int
    parent: int
    command: str
    state: Literal["started", "tapped", "ended", "failed", "exempt"] = "started"
    error: str | None = None
    """Why it could not be tapped; for one that has ended, the selectors that matched nothing."""
    rank: int | None = None
    folder: str | None = None
    """The run folder of its own, if it has made one."""
    models: list[str] = attrs.Factory(list)
    steps: int = 0
    step_on: str = "forward"
    has_captured_graph: bool = False
    watched: dict[str, Any] | None = None
    """The report of its `Watcher`."""


class ChildProcess(TappedProcess):
    """The tap of a started process. It begins at the first call of a model, unless `start` is called."""

    def __init__(self, folder: Path, parent: TappedProcess | None = None) -> None:
        """`parent` is the tap of the process from which this one was forked."""
        self._plan: dict[str, Any] = json.loads((folder / PLAN).read_text("utf-8"))
        super().__init__(TapOptions(**self._plan["options"]), parent.watcher if parent else None)
        self._folder, self._parent = folder, parent
        command = " ".join(sys.orig_argv)
        self._report = ProcessReport(pid=os.getpid(), parent=os.getppid(), command=command)
        self.observer.__enter__()
        if self.watcher is not None:
            self.watcher.start(self)

    def before_call(self) -> None:
        if self._report.state == "started":
            if torch.utils.data.get_worker_info() is not None:
                return self.observer.__exit__()  # a data loader's worker only calls transforms
            self.start()
        if self._report.state == "tapped":
            super().before_call()

    def on_new_model(self) -> None:
        self._tell("tapped")

    def on_news(self) -> None:
        self._tell(self._report.state)

    def start(self) -> None:
        out = Path(self._plan["runs"], str(os.getpid()))
        try:
            if self._parent is not None:
                self._parent.abandon()
            self.config = load_config(self._plan["config"])
            if is_rank() and self.may_merge:
                self.join_ranks(out)
            else:
                self.open(self.config, out, alone=True)
        except optap.OptapError as error:
            warn(f"Process {os.getpid()} is not tapped: {error}")
            self._report.error = str(error)
            self._tell("failed")
            return self.observer.__exit__()
        self._report.folder = str(out)
        self._tell("tapped")
        self._finish_at_exit()

    def join_ranks(self, folder: Path | None) -> None:
        super().join_ranks(folder)
        self._finish_at_exit()  # again, so that it runs before the new tap's own handler

    def _finish_at_exit(self) -> None:
        atexit.register(self._finish)
        # A forked child of multiprocessing runs only these, and no handler of atexit.
        multiprocessing.util.Finalize(None, self._finish, exitpriority=0)

    def _finish(self) -> None:
        if self._report.state != "tapped" or os.getpid() != self._report.pid:
            return
        error = sys.exception() or getattr(sys, "last_value", None)
        failed = is_failure(error)
        self.observer.__exit__()
        try:
            if self.watcher is not None:
                self.watcher.finish()
            is_whole = bool(self.observer.registry.names)
            self.close(is_whole=is_whole, ends_step=not failed, error=error if failed else None)
        except optap.ConfigError as unmatched:
            self._report.error = str(unmatched)
        except optap.OptapError as finding:  # of a feature that raises at a finding, which it has recorded
            print(f"optap: {finding}", file=sys.stderr)
        finally:
            self._tell("ended")

    def _tell(self, state: Any) -> None:
        report = self._report
        report.state, report.models = state, list(self.observer.registry.names)
        report.steps, report.step_on = self.tap.current_step, self.observer.steps.step_on
        report.has_captured_graph = self.has_captured_graph
        report.watched = None if self.watcher is None else self.watcher.report()
        if is_rank():
            report.rank = dist.get_rank()
        draft = self._folder / f"{report.pid}.part"
        with contextlib.suppress(OSError):  # the command has ended
            draft.write_text(json.dumps(attrs.asdict(report)), "utf-8")
            draft.replace(draft.with_suffix(".json"))


class _Forks:
    """Gives each forked child of a tapped process a `ChildProcess`. One instance serves the process."""

    def __init__(self) -> None:
        self.followed: tuple[Path, TappedProcess] | None = None
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._in_child)

    def _in_child(self) -> None:
        if self.followed is not None:
            folder, parent = self.followed
            parent.observer.__exit__()
            with contextlib.suppress(OSError):  # the command has ended
                self.followed = folder, ChildProcess(folder, parent)


FORKS = _Forks()


def follow(folder: str) -> None:
    """Tap this process, which has just imported torch. ``site/sitecustomize.py`` calls this."""
    child = ChildProcess(Path(folder))
    FORKS.followed = Path(folder), child
    if child.options.outside:
        child.start()
