"""``optap run``, and the parts of it that other commands which run a script are built on."""

import contextlib
import functools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, get_args

import attrs
import click

import optap
from optap.features import RunFolder, load_config
from optap.provisional import check_features
from optap_plugins.autotap import ScriptObserver, StepOn
from optap_plugins.autotap.child import ProcessReport
from optap_plugins.autotap.compiling import CompilingOff
from optap_plugins.autotap.followers import Followers
from optap_plugins.autotap.process import TapOptions, TappedProcess
from optap_plugins.cli.script import Script
from optap_plugins.coverage import gap_findings, qualified
from optap_plugins.findings import FindingLog, in_order, print_findings
from optap_plugins.terminal import printable
from optap_plugins.wording import GRAPH_NOT_CHECKED, count

_UNITS = {"optimizer": "optimizer step", "backward": "backward pass", "forward": "forward pass"}

SCRIPT_SETTINGS = {"allow_interspersed_args": False}
"""The ``context_settings`` of a command with `script_options`: all after the script is the script's."""


@attrs.define
class Job:
    """A script, and how to tap it. `script_options` makes one for each command that runs a script.

    ::

        with job.tapped(config):
            status = job.script.run()
        for record in job.records: ...
    """

    script: Script
    out: Path | None = None
    resume: bool = False
    step_on: StepOn = "auto"
    skip_eval: bool = False
    process: TappedProcess = attrs.field(init=False)
    followers: Followers = attrs.field(init=False)

    def choose_folder(self) -> None:
        """Take a default folder. Under torchrun, the other ranks learn of it from rank 0."""
        if os.environ.get("RANK", "0") == "0" or "MASTER_ADDR" not in os.environ:
            self.out = default_folder(self.script.name)

    @property
    def observer(self) -> ScriptObserver:
        return self.process.observer

    @property
    def tap(self) -> optap.Tap:
        """This process's tap. It is replaced if the script makes the process one rank of several."""
        return self.process.tap

    @property
    def models(self) -> list[str]:
        """The names of the models that were tapped, in any process."""
        theirs = (name for report in self.followers.reports for name in report.models)
        return list(dict.fromkeys((*self.observer.registry.names, *theirs)))

    @property
    def records(self) -> list[dict[str, Any]]:
        """This process's latest records, and the findings of the processes that the script has started."""
        return [*self.process.records, *self.followers.records]

    @property
    def watched(self) -> list[tuple[ProcessReport | None, dict[str, Any]]]:
        """What the watcher of each process has seen. This process comes first, as None."""
        own = [] if self.process.watcher is None else [(None, self.process.watcher.report())]
        return [*own, *((one, one.watched or {}) for one in self.followers.watched)]

    @property
    def unchecked(self) -> list[str]:
        """A sentence on each part of the script that has run unseen: a process, or a graph's replays."""
        captures = [
            self.process.has_captured_graph,
            *(it.has_captured_graph for it in self.followers.reports),
        ]
        return [*self.followers.missed, *[GRAPH_NOT_CHECKED] * any(captures)]

    @contextlib.contextmanager
    def tapped(
        self,
        config: Any,
        *,
        outside: bool = False,
        eager: bool = False,
        watcher: dict[str, Any] | None = None,
    ) -> Iterator[optap.Tap]:
        """Tap every model that is called inside, also in the processes that are started there.

        A selector that matched in no model is a `ConfigError` at the end, unless the script failed:
        it may not have reached the model, and its own status comes first. `TapOptions` has the options.
        `eager` turns torch.compile off, with `CompilingOff` as the watcher.
        """
        config = load_config(config)
        check_features(config)  # else the script's first model would be the first to make them
        watcher = {"use": f"{CompilingOff.__module__}:{CompilingOff.__name__}"} if eager else watcher
        options = TapOptions(step_on=self.step_on, skip_eval=self.skip_eval, outside=outside, watcher=watcher)
        self.process, own_id, succeeded = TappedProcess(options), os.getpid(), False
        context = click.get_current_context(silent=True)
        with self.process.watched():
            self.process.open(config, self.out, resume=self.resume)
            self.followers = Followers(
                self.process, context.find_root().params.get("files", ()) if context else ()
            )
            try:
                with self.observer:
                    yield self.tap
                succeeded = not (self.script.status or self.script.is_cut_short)
            finally:
                if os.getpid() == own_id:  # else this is a child that the script forked
                    self._end(succeeded)

    def _end(self, succeeded: bool) -> None:
        script, has_models = self.script, bool(self.observer.registry.names)
        self.followers.stop()
        try:
            if succeeded:
                # A script that only starts the others has no model for the selectors to match.
                is_whole = has_models or not any(one.models for one in self.followers.read_reports())
                self.process.close(is_whole=is_whole)
            else:
                is_done = (
                    script.is_cut_short and not script.stopped_in_model and self.observer.steps.is_complete
                )
                self.process.close(ends_step=is_done, error=script.error or SystemExit(1))
        finally:
            is_unused = not (has_models or self.resume or self.process.records)
            self.followers.gather(may_take_folder=is_unused, waits=succeeded)
        unmatched = [one.error for one in self.followers.reports if one.models and not one.rank]
        if succeeded and not has_models and unmatched and all(unmatched):
            raise optap.ConfigError(unmatched[0])


def script_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Give a command ``[-o DIR] [-m] SCRIPT [ARGS]...`` and the options on steps, as one ``job: Job``."""

    @click.option("-o", "--out", type=click.Path(path_type=Path), metavar="DIR", help="The run folder.")
    @click.option("--resume", is_flag=True, help="Continue the run in that folder.")
    @click.option(
        "--step-on",
        type=click.Choice(get_args(StepOn), case_sensitive=False),
        default="auto",
        help="What ends a step. Default: the optimizer, else a backward, else each forward.",
    )
    @click.option(
        "--skip-eval", is_flag=True, help="Leave evaluation passes between training steps untapped."
    )
    @click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as in python -m.")
    @click.argument("script")
    @click.argument("args", nargs=-1, type=click.UNPROCESSED)
    @functools.wraps(command)
    def with_job(script: str, args: tuple[str, ...], is_module: bool, **kwargs: Any) -> Any:
        chosen = {name: kwargs.pop(name) for name in ("out", "resume", "step_on", "skip_eval")}
        return command(job=Job(Script(script, args, is_module=is_module), **chosen), **kwargs)

    return with_job


def default_folder(name: str) -> Path:
    """A new folder under ``optap-runs``."""
    folder = first = Path("optap-runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
    copy = 1
    while folder.exists():
        copy += 1
        folder = first.with_name(f"{first.name}-{copy}")
    return folder


@contextlib.contextmanager
def output_to_stderr() -> Iterator[None]:
    """By descriptor, which also catches native code and child processes."""
    stdout = sys.stdout
    stdout.flush()
    saved = os.dup(1)
    try:
        os.dup2(2, 1)
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _say(message: str) -> None:
    # The script may have replaced or closed the stream.
    with contextlib.suppress(OSError, ValueError):
        click.echo(f"optap: {message}", err=True)


def _read_run(tap: optap.Tap, folder: Path) -> tuple[int, list[optap.Finding]]:
    """The number of records, and their findings, with those on what the folder lacks."""
    total, log, gaps = 0, FindingLog(), []
    try:
        run = RunFolder(folder)
        coverage = run.coverage()
        gaps = gap_findings(coverage)
        # Only a line with a level is parsed, which is far faster.
        with (folder / "records.jsonl").open("rb") as file:
            for line in file:
                total += line.endswith(b"\n")
                if b'"level"' in line and (finding := _finding_in(line)):
                    log.add(finding)
        unmerged = list(run.unmerged())
        total += len(unmerged)
        # What did not fit on the disk may still be in memory.
        unwritten = [record for record in tap.records if record["step"] in coverage.lost]
        for finding in filter(None, map(optap.Finding.from_record, (*unmerged, *unwritten))):
            log.add(finding)
        return total, in_order([*gaps, *(qualified(one, coverage) for one in log.summary())])
    except (OSError, optap.OptapError) as error:
        _say(f"the records could not be read back for their findings: {error}")
    return total, in_order([*gaps, *log.summary()])


def _finding_in(line: bytes) -> optap.Finding | None:
    try:
        record = json.loads(line)
    except ValueError:  # an earlier run was killed as it wrote this line
        return None
    return optap.Finding.from_record(record) if isinstance(record, dict) else None


def processes_in_words(job: Job, before: str = "") -> str:
    """Such as `` in 2 processes``, if the script has started any that called a model."""
    if not (others := sum(bool(report.models) for report in job.followers.reports)):
        return ""
    return f"{before} in {count(others + bool(job.observer.registry.names), 'process')}"


def summarize(job: Job) -> None:
    """Tell on stderr what was tapped and found, since stdout is the script's."""
    observer, tap = job.observer, job.tap
    if not (names := job.models):
        _say(
            "the script called no torch.nn.Module that optap could see. It does not see into a function "
            "under torch.compile: there, use optap.attach."
        )
    elif not tap.rank:
        listed = ", ".join(map(printable, names[:6])) + f" and {len(names) - 6:,} more" * (len(names) > 6)
        steps, step_on = tap.current_step, str(observer.steps.step_on)
        if not observer.registry.names:
            steps, step_on = max((one.steps, one.step_on) for one in job.followers.reports if one.models)
        unit = _UNITS[step_on]
        _say(
            f"tapped {listed}{processes_in_words(job)}. {count(steps, 'step')} finished, one for each {unit}."
        )
        is_waiting = observer.steps.step_on == "optimizer" and not observer.steps.any_optimizer_step
        if is_waiting and observer.registry.names and not job.script.status:
            _say("the optimizer never stepped. For a step on each call, use --step-on forward.")
        elif observer.eval_calls:
            passes = count(observer.eval_calls, "evaluation call")
            _say(f"{passes} counted toward the step in progress. --skip-eval leaves them out.")
        others = (Path(report.folder) for report in job.followers.reports if report.folder is not None)
        for folder in dict.fromkeys(filter(None, (tap.folder, *others))):
            records, findings = _read_run(tap, folder)
            _say(f"{count(records, 'record')} in {printable(str(folder))}")
            if findings:
                _say(f"{count(len(findings), 'finding')}:")
                with contextlib.suppress(OSError, ValueError):
                    print_findings(findings, stderr=True)
    for sentence in job.followers.missed:
        _say(printable(sentence))


@click.command(context_settings=SCRIPT_SETTINGS, short_help="Run a script with its models tapped.")
@click.option("-c", "--config", required=True, metavar="FILE", help="The config: YAML or TOML.")
@click.option("--outside", is_flag=True, help="Also tap the code outside the models, such as the loss.")
@script_options
def run(config: str, outside: bool, job: Job) -> None:
    """Run an unedited SCRIPT as python would, with every model that it calls tapped.

    All that follows SCRIPT is the script's own. Without -o, the records go to a new folder under
    ./optap-runs. Findings are listed on stderr at the end. The exit status is the script's.
    """
    if job.out is None and not job.resume:
        job.choose_folder()
    process, tap = os.getpid(), None
    try:
        with job.tapped(config, outside=outside) as tap:
            status = job.script.run()
    finally:
        if tap is not None and os.getpid() == process:
            summarize(job)
    raise SystemExit(status) from job.script.error
