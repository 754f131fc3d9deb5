"""`report`, and what it returns."""

import html
import os
import warnings
from collections.abc import Iterable
from pathlib import Path

import attrs

import optap
from optap.features import Coverage
from optap.provisional import gc_paused, loads_old_fields
from optap.tracing import Selector
from optap_plugins.files import atomic_write
from optap_plugins.progress import progress_bars
from optap_plugins.report import page
from optap_plugins.report.data import RecordFilter, ReportData
from optap_plugins.report.runs import find_runs
from optap_plugins.report.sections import KIND
from optap_plugins.report.tables import MOST_POINTS


@loads_old_fields()
@attrs.frozen(repr=False)
class Report:
    """One self-contained page, which `report` returns. A notebook shows it as the value of a cell."""

    findings: list[str]
    """The findings in words, as the page begins with them. With several runs, each ends with its run."""
    html: str
    conclusions: list[optap.Finding] = attrs.Factory(list)
    """The same findings, each with its kind, level, place and advice."""
    coverage: dict[str, Coverage] = attrs.Factory(dict)
    """By the name of each run: the steps and ranks that its folder holds and lacks."""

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
    record_filter = RecordFilter(None if select is None else Selector(select), start, stop)
    paths = [Path(folder).expanduser().resolve() for folder in folders]
    runs = find_runs(paths)
    if out is not None:
        _checked(out)

    data = ReportData(runs, record_filter, optap.plugins.names(KIND))
    with progress_bars(progress) as bars, gc_paused():
        for run in runs:
            bars.stage(f"Reading {run.name}", None)
            data.read(run, bars.advance)
        bars.stage("Writing the page", None)
        data.conclude()
        data.tables.thin(MOST_POINTS)
        for error in data.errors:
            warnings.warn(error, optap.OptapWarning, stacklevel=2)
        _check_shown(data)
        text = page.render(data, title or ", ".join(dict.fromkeys(path.name for path in paths)))
    # A name with half a surrogate pair in it has no UTF-8.
    text = text.encode(errors="backslashreplace").decode()
    found = [one.naming_its_run() if len(runs) > 1 else one for one in data.findings]
    coverage = {run.name: run.coverage for run in runs}
    result = Report([one.text for one in found], text, [one.finding for one in found], coverage)
    if out is not None:
        result.save(out)
    return result


def _check_shown(data: ReportData) -> None:
    """Raise or warn if the page would be empty, or the filter has had no effect."""
    if data.filtered_out and not data.tables.all:
        example = data.labels.operators.all[0].label
        raise optap.ConfigError(
            f"select, start and stop leave none of the {data.filtered_out:,} records. The longest run has "
            f"{max(run.steps for run in data.runs):,} steps, and one address is {example!r}."
        )
    message = None
    if not data.findings and not any(run.records for run in data.runs):
        message = f"{', '.join(str(run.folder.path) for run in data.runs)}: there are no records to show."
    elif data.filter != RecordFilter() and not data.tables.all:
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
