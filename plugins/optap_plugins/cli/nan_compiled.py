"""``optap nan`` and compiled code: check it with ``--compiled``, or else say that it was not checked."""

import contextlib
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import click

from optap.features import RunFolder, load_config, to_json
from optap_plugins._torch import compiled_backends
from optap_plugins.analysis.comparison.compiled import GraphWatch
from optap_plugins.cli.repro import write_repro
from optap_plugins.cli.script import Script
from optap_plugins.features.nonfinite.findings import NonFiniteError
from optap_plugins.features.nonfinite.text import render
from optap_plugins.repro import save_repro
from optap_plugins.run_store.whole_run import whole_run
from optap_plugins.wording import count

_NOT_CHECKED = (
    "Compiled code was not checked: the script calls torch.compile, which was turned off. "
    "For a NaN that only compiled code makes, run optap nan --compiled."
)
_NO_GRAPH = "The script ran no compiled graph in this process. Run optap nan without --compiled."

compiled_option = click.option(
    "--compiled",
    is_flag=True,
    help="Leave torch.compile on, and look only for a NaN that compiled code makes and eager does not.",
)


def notice_compiling() -> Callable[[], list[str]]:
    """A function that has a sentence for the verdict if ``torch.compile`` has been called since this one."""
    before = compiled_backends()
    return lambda: [_NOT_CHECKED] * bool(compiled_backends().keys() - before.keys())


def check_compiled_script(
    script: Script,
    redirecting: AbstractContextManager[Any],
    *,
    stop: bool,
    out: Path | None,
    repro: Path | None,
    as_json: bool,
) -> NoReturn:
    """Run the script as it is, report on its compiled graphs, and exit."""

    def on_found() -> None:
        with contextlib.suppress(OSError, ValueError):  # the script may have closed the stream
            print("optap: a compiled graph gives NaN or infinity, and eager does not.", file=sys.stderr)
        if stop:
            raise NonFiniteError("A compiled graph gives NaN or infinity, and eager does not.")

    if out is not None:
        RunFolder.check_free(out := out.absolute())  # the script may change the working folder
    watch, process, stdout = GraphWatch(on_found), os.getpid(), sys.stdout
    with redirecting:
        with watch.watching(), contextlib.suppress(NonFiniteError):
            script.run()
        if os.getpid() != process:  # a child that the script forked
            sys.exit(script.status or 0)
        found = watch.conclusion()
    sys.stdout, status = stdout, script.status or 0
    findings = [found.finding] if found.finding else []
    unchecked = [it for it in (found.unchecked, None if watch.calls else _NO_GRAPH) if it]
    if watch.also_eagerly:
        unchecked.append(
            f"{count(watch.also_eagerly, 'call')} gave a NaN or an overflow that is not the compiler's. "
            "To find where that is born, run optap nan without --compiled."
        )
    if as_json:
        facts = {"script_status": status, "folder": out and str(out), "unchecked": unchecked}
        click.echo(to_json({"findings": findings, "models": [], **facts}, indent=2))
    else:
        calls = f"{count(watch.calls, 'call')} of {count(watch.graphs, 'compiled graph')}"
        all_clear = f"No NaN and no overflow in {calls}. The code outside them was not checked."
        if watch.plain_backwards:
            all_clear += f" Nor was the backward of {count(watch.plain_backwards, 'call')}."
        verdict = [*map(render, findings)] or ["Unknown." if unchecked else all_clear]
        click.echo("\n".join([*verdict, *unchecked]))
    culprit = findings[0]["address"] if findings else None
    write_repro(
        partial(save_repro, found.reproducer, culprit=culprit, verdict="no operator was found"), repro
    )
    if out is not None:
        with whole_run(out, config=load_config(None), details={"command": "nan"}) as run:
            run.write(findings[0]["step"] if findings else 0, findings)
    sys.exit(1 if findings else status or 2 * bool(unchecked))
