"""``optap nan`` and compiled code: check it with ``--compiled``, or else say that it was not checked."""

import contextlib
import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import attrs
import click
import torch
from torch import nn

from optap.features import RunFolder, load_config, to_json
from optap_plugins.analysis.comparison.compiled import CompiledCheck, GraphWatch
from optap_plugins.autotap.process import TappedProcess, is_rank
from optap_plugins.cli.repro import write_repro
from optap_plugins.cli.run import Job, output_to_stderr, processes_in_words
from optap_plugins.features.nonfinite.findings import NonFiniteError
from optap_plugins.features.nonfinite.text import render
from optap_plugins.repro import Reproducer, save_repro
from optap_plugins.run_store.whole_run import whole_run
from optap_plugins.terminal import printable
from optap_plugins.wording import count

_NOT_CHECKED = (
    "Compiled code was not checked: {} calls torch.compile, which was turned off. "
    "For a NaN that only compiled code makes, run optap nan --compiled."
)
_NO_GRAPH = "The script ran no compiled graph. Run optap nan without --compiled."
_FOUND = "A compiled graph gives NaN or infinity, and eager does not."

compiled_option = click.option(
    "--compiled",
    is_flag=True,
    help="Leave torch.compile on, and look only for a NaN that compiled code makes and eager does not.",
)


def unchecked_compiling(job: Job) -> list[str]:
    """A sentence for the verdict of an eager run, if any of its processes uses ``torch.compile``."""
    users = [process for process, seen in job.watched if seen["compiles"]]
    who = "the script" if None in users else "a process that the script started"
    return [_NOT_CHECKED.format(who)] * bool(users)


class CompiledGraphs:
    """The `Watcher` of ``optap nan --compiled``: a `GraphWatch` with the steps and models of a process."""

    def __init__(self, *, stop: bool) -> None:
        self.found: CompiledCheck | None = None
        self._stop, self._watch = stop, GraphWatch(self)
        self._watching: contextlib.ExitStack | None = None
        self._rank: int | None = None

    def start(self, process: TappedProcess) -> None:
        self._process = process
        self._watch.reset()
        if self._watching is None:
            self._watching = contextlib.ExitStack()
            self._watching.enter_context(self._watch.watching())

    def before_graph(self, modules: Sequence[nn.Module], frame: FrameType) -> int:
        self._process.before_call()
        for module in modules:  # torch's hooks do not run for them
            self._process.observer.before_call(module, frame)
        return self._process.tap.current_step

    def model_of(self, module: nn.Module) -> tuple[str, nn.Module]:
        registry = self._process.observer.registry
        model = registry.model_of(module) or registry.register(module)
        root = model.reference()
        return model.name, module if root is None else root

    def on_news(self, *, is_found: bool) -> None:
        self._rank = torch.distributed.get_rank() if is_rank() else None
        self._process.on_news()
        if is_found:
            with contextlib.suppress(OSError, ValueError):  # the script may have closed the stream
                print(f"optap: {_FOUND}", file=sys.stderr)
            if self._stop:
                raise NonFiniteError(_FOUND)

    def finish(self) -> None:
        assert self._watching is not None
        self._watching.close()
        self.found = self._watch.conclusion()

    def report(self) -> dict[str, Any]:
        watch = self._watch
        found = self.found or watch.so_far()
        finding = found.finding and found.finding | ({} if self._rank is None else {"rank": self._rank})
        counts = {name: getattr(watch, name) for name in ("calls", "also_eagerly", "plain_backwards")}
        return {"finding": finding, "unchecked": found.unchecked, "graphs": len(watch.graphs), **counts}


def check_compiled_script(job: Job, *, stop: bool, repro: Path | None, as_json: bool) -> NoReturn:
    """Run the script as it is, report on the compiled graphs of all its processes, and exit."""
    if (out := job.out) is not None:
        RunFolder.check_free(out := out.absolute())  # the script may change the working folder
    job = attrs.evolve(job, out=None)  # the tap only counts steps, and the findings come after its end
    watcher = {"use": f"{__name__}:{CompiledGraphs.__name__}", "stop": stop}
    process, stdout = os.getpid(), sys.stdout
    with (
        output_to_stderr() if as_json else contextlib.nullcontext(),
        contextlib.suppress(NonFiniteError),
        job.tapped(None, watcher=watcher),
    ):
        job.script.run()
    sys.stdout, status = stdout, job.script.status or 0
    if os.getpid() != process:  # a child that the script forked
        sys.exit(status)
    findings, unchecked = _findings(job), _unchecked(job)
    if as_json:
        facts = {"script_status": status, "folder": out and str(out), "unchecked": unchecked}
        click.echo(to_json({"findings": findings, "models": job.models, **facts}, indent=2))
    else:
        verdict = [*map(render, findings)] or ["Unknown." if unchecked else _all_clear(job)]
        click.echo("\n".join([*verdict, *map(printable, unchecked)]))
    write_repro(partial(_save_repro, job, findings), repro)
    if out is not None:
        with whole_run(out, config=load_config(None), details={"command": "nan"}) as run:
            for step in sorted({it["step"] for it in findings}) or [0]:
                run.write(step, [it for it in findings if it["step"] == step])
    sys.exit(1 if findings else status or 2 * bool(unchecked))


def _total(job: Job, name: str) -> int:
    return sum(seen[name] for _, seen in job.watched)


def _findings(job: Job) -> list[dict[str, Any]]:
    """The earliest first. Processes that have the same fault give one finding."""
    found = [
        finding if process is None or "rank" in finding else finding | {"process": process.pid}
        for process, seen in job.watched
        if (finding := seen["finding"])
    ]
    first: dict[object, dict[str, Any]] = {}
    for finding in sorted(found, key=lambda it: it["step"]):
        values = finding["values"]
        first.setdefault((finding["address"], values["source"], values["phase"]), finding)
    return list(first.values())


def _unchecked(job: Job) -> list[str]:
    sentences = [*dict.fromkeys(seen["unchecked"] for _, seen in job.watched), *job.unchecked]
    if also_eagerly := _total(job, "also_eagerly"):
        sentences.append(
            f"{count(also_eagerly, 'call')} gave a NaN or an overflow that is not the compiler's. "
            "To find where that is born, run optap nan without --compiled."
        )
    sentences = list(filter(None, sentences))
    return sentences if sentences or _total(job, "calls") else [_NO_GRAPH]


def _all_clear(job: Job) -> str:
    calls = f"{count(_total(job, 'calls'), 'call')} of {count(_total(job, 'graphs'), 'compiled graph')}"
    text = f"No NaN and no overflow in {calls}{processes_in_words(job, ',')}."
    text += " The code outside them was not checked."
    if plain := _total(job, "plain_backwards"):
        text += f" Nor was the backward of {count(plain, 'call')}."
    return text


def _save_repro(job: Job, findings: list[dict[str, Any]], path: Path) -> Path:
    own = job.process.watcher
    assert isinstance(own, CompiledGraphs) and own.found is not None
    finding = own.found.finding or next(iter(findings), None)
    group = finding["values"]["compiled"]["group"] if finding else []
    reproducer = own.found.reproducer or Reproducer("it was found in a process that the script started")
    return save_repro(reproducer, path, group[-1] if group else None, "no operator was found")
