"""Progress bars on stderr, for long work. They show on a terminal only, and leave nothing behind."""

import contextlib
from collections.abc import Iterator

import attrs
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn


@attrs.define
class Bars:
    """One bar for each stage of the work."""

    _progress: Progress
    _task: TaskID | None = None

    def stage(self, description: str, total: int | None) -> None:
        """End the bar before, and start one of `total` steps; None if that is not known."""
        if self._task is not None:
            self._progress.remove_task(self._task)
        self._task = self._progress.add_task(description, total=total)

    def describe(self, description: str) -> None:
        if self._task is not None:
            self._progress.update(self._task, description=description)

    def advance(self) -> None:
        if self._task is not None:
            self._progress.advance(self._task)


@contextlib.contextmanager
def progress_bars(show: bool = True) -> Iterator[Bars]:
    """Bars that do nothing unless `show` is set and stderr is a terminal."""
    console = Console(stderr=True, force_jupyter=False)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    hidden = not (show and console.is_terminal)
    progress = Progress(
        *columns, TimeElapsedColumn(), console=console, transient=True, redirect_stdout=False, disable=hidden
    )
    with contextlib.nullcontext() if hidden else progress:
        yield Bars(progress)
