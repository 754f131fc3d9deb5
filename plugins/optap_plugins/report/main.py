"""`report`, and what it returns."""

import contextlib
import gc
import html
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import attrs

import optap
from optap.provisional import atomic_write
from optap.tracing import Selector
from optap_plugins.progress import progress_bars
from optap_plugins.report import page
from optap_plugins.report.reading import Reading, Window
from optap_plugins.report.runs import find_runs
from optap_plugins.report.tables import MOST_POINTS


@attrs.frozen(repr=False)
class Report:
    """One self-contained page. As the last value of a notebook's cell, it shows there."""

    findings: list[str]
    """The findings in words, as the page begins with them."""
    html: str

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the page, and return its absolute path. Only an earlier report is ever replaced."""
        target = _checked(path)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(target) as draft:
                draft.write_bytes(self.html.encode())
        except OSError as error:
            raise optap.OptapError(f"{target} cannot be written: {error.strerror}. Choose another.") from None
        return target

    def __repr__(self) -> str:
        return f"<Report of {len(self.html) / 1e6:.1f} MB, findings: {len(self.findings)}>"

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles, scripts and policy apart from the notebook's.
        return (
            '<iframe sandbox="allow-scripts" title="optap report" style="width:100%;height:800px;border:0" '
            f'srcdoc="{html.escape(self.html)}"></iframe>'
        )


def report(
    *folders: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    select: str | Iterable[str] | None = None,
    start: int | None = None,
    stop: int | None = None,
    title: str | None = None,
    progress: bool = True,
) -> Report:
    """Show runs on one page: the findings in words, then every statistic of every operator.

    Args:
        folders: Run folders, or folders with runs directly in them. A run may still be going.
        out: The file to write. Without it, nothing is written.
        select: Show the statistics of these operators only.
        start: The first step whose statistics are shown.
        stop: The last one.
        title: The page's heading. By default, the folders' names.
        progress: Show a bar, if stderr is a terminal.
    """
    if not folders or not all(isinstance(folder, str | os.PathLike) for folder in folders):
        raise optap.ConfigError(
            f"report takes run folders, as in report('runs/a', 'runs/b'), not {folders!r}."
        )
    for name, step in (("start", start), ("stop", stop)):
        if step is not None and not hasattr(step, "__index__"):
            raise optap.ConfigError(f"{name}= takes the number of a step, not {step!r}.")
    window = Window(None if select is None else Selector(select), start, stop)
    paths = [Path(folder).expanduser().resolve() for folder in folders]
    runs = find_runs(paths)
    if out is not None:
        _checked(out)

    reading = Reading(runs, window)
    with progress_bars(progress) as bars, _without_collector():
        for run in runs:
            bars.stage(f"Reading {run.name}", None)
            reading.read(run, bars.advance)
        bars.stage("Writing the page", None)
        reading.tables.thin(MOST_POINTS)
        findings = reading.findings()
        _check_shown(reading, has_findings=bool(findings))
        text = page.render(reading, findings, title or ", ".join(dict.fromkeys(path.name for path in paths)))
    # A name with half a surrogate pair in it has no UTF-8.
    result = Report([one.text for one in findings], text.encode(errors="backslashreplace").decode())
    if out is not None:
        result.save(out)
    return result


@contextlib.contextmanager
def _without_collector() -> Iterator[None]:
    """Records hold no cycles, and looking for some among all of torch's objects would double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _check_shown(reading: Reading, *, has_findings: bool) -> None:
    window = reading.window
    if reading.outside and not reading.tables.all:
        example = reading.names.operators.all[0].label
        raise optap.ConfigError(
            f"select, start and stop leave none of the {reading.outside:,} records. The longest run has "
            f"{max(run.folder.steps for run in reading.runs):,} steps, and one address is {example!r}."
        )
    message = None
    if not has_findings and not any(run.records for run in reading.runs):
        message = f"{', '.join(str(run.folder.path) for run in reading.runs)}: there are no records to show."
    elif window != Window() and not reading.tables.all:
        message = "select, start and stop narrow the statistics, and these runs have none."
    if message:
        warnings.warn(message, optap.OptapWarning, stacklevel=3)


def _checked(path: str | os.PathLike[str]) -> Path:
    target = Path(path).expanduser().resolve()
    try:
        if target.exists():
            if not target.is_file():
                raise optap.OptapError(f"{target} is no file. Give a name such as {target / 'report.html'}.")
            with target.open("rb") as file:
                head = file.read(512)
            if head and page.SIGNATURE.encode() not in head:
                raise optap.OptapError(f"{target} exists, and is no optap report. Choose another file.")
    except OSError as error:
        raise optap.OptapError(f"{target} cannot be written: {error.strerror}. Choose another.") from None
    return target
