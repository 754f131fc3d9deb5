"""The tap of one process of a script: the command's own, or one that the script has started."""

import contextlib
import os
import pkgutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import attrs
import torch.distributed as dist

import optap
from optap.features import Config
from optap.provisional import captures_noticed, cut_short, has_process_group, warn
from optap_plugins.autotap.observer import ScriptObserver
from optap_plugins.autotap.steps import StepOn
from optap_plugins.distributed.rendezvous import TIMEOUT

OUTSIDE = "script"
"""The name of the model that stands for the code outside the models."""


@attrs.frozen(kw_only=True)
class TapOptions:
    """How a command taps each process of its script."""

    step_on: StepOn = "auto"
    skip_eval: bool = False
    outside: bool = False
    """Also tap the code outside the models."""
    watcher: dict[str, Any] | None = None
    """A `Watcher` for each process: its class as ``module:name`` under ``use``, and its arguments."""


class Watcher(Protocol):
    """What a command looks at in each process of its script, besides what the tap sees."""

    def start(self, process: "TappedProcess") -> None:
        """Begin. It is called again in a forked child, which must not report what its parent saw."""

    def finish(self) -> None:
        """The script has ended. A process that is killed never gets here: see `TappedProcess.on_news`."""

    def report(self) -> dict[str, Any]:
        """What it has seen so far, as plain data."""


def is_rank() -> bool:
    """Whether this process is in a process group with others."""
    return has_process_group() and dist.get_world_size() > 1


@contextlib.contextmanager
def _limited_wait() -> Iterator[None]:
    """By default a rank waits for rank 0 as long as a collective would. But rank 0 may never call a model."""
    if is_unset := not os.environ.get(TIMEOUT):
        os.environ[TIMEOUT] = "60"
    try:
        yield
    finally:
        if is_unset:
            del os.environ[TIMEOUT]


class TappedProcess:
    """A tap with its `ScriptObserver`. `Job` makes one for the command's process, and `child` for others.

    A script may make itself one rank of several after the tap has begun, as Lightning does. At its next
    call of a model, the tap is then replaced by one that merges with the other ranks.
    """

    def __init__(self, options: TapOptions, watcher: Watcher | None = None) -> None:
        """`watcher` is the one that a forked child takes over from its parent."""
        self._earlier_captures = captures_noticed()
        self.options = options
        if watcher is None and (arguments := dict(options.watcher or {})):
            watcher = pkgutil.resolve_name(arguments.pop("use"))(**arguments)
        self.watcher = watcher
        self.tap = optap.Tap()  # without features, until `open`
        self.observer = ScriptObserver(self.tap, step_on=options.step_on, skip_eval=options.skip_eval)
        self.observer.on_call, self.observer.on_new_model = self.before_call, self.on_new_model
        self.config: Config | None = None
        self.is_merging = False
        self._earlier: list[dict[str, Any]] = []  # the records of the tap that was replaced
        self._outside = contextlib.ExitStack()
        self._thread = threading.get_ident()

    def open(self, config: Config, out: Path | None, *, resume: bool = False, alone: bool = False) -> None:
        """Begin to tap. If `alone`, the variables of a launcher do not make this process a rank."""
        self.config = config
        alone = alone or not self.may_merge
        self._use(optap.Tap(config, out=out, resume=resume, group=False if alone else None))
        self.is_merging = not alone and self.tap.rank is not None

    @property
    def may_merge(self) -> bool:
        """A tap without features, which only counts steps for a watcher, has nothing for other ranks."""
        return self.watcher is None or bool(self.config and self.config.entries)

    def _use(self, tap: optap.Tap) -> None:
        self.tap, self._thread = tap, threading.get_ident()
        self.observer.use(tap)
        if self.options.outside:
            self._outside.enter_context(tap.outside(OUTSIDE))

    @property
    def records(self) -> list[dict[str, Any]]:
        """The latest records. Among many ranks, those of all."""
        return [*self._earlier, *self.tap.records]

    @property
    def has_captured_graph(self) -> bool:
        return captures_noticed() > self._earlier_captures

    def before_call(self) -> None:
        """The script is about to call a model."""
        # A block of `Tap.outside` can be left only by the thread that has entered it.
        may_replace = not self.options.outside or threading.get_ident() == self._thread
        if not self.is_merging and may_replace and is_rank() and self.may_merge:
            self.join_ranks(self.tap.folder)

    def on_new_model(self) -> None:
        """A model has been tapped for the first time."""

    def on_news(self) -> None:
        """The watcher has seen something that the command must hear of, even if this process is killed."""

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Run the watcher for the length of a block. A child that is forked in it finishes its own."""
        own_id = os.getpid()
        if self.watcher is not None:
            self.watcher.start(self)
        try:
            yield
        finally:
            if self.watcher is not None and os.getpid() == own_id:
                self.watcher.finish()

    def join_ranks(self, folder: Path | None) -> None:
        """Replace the tap by one over all ranks. A later rank uses `folder` only if rank 0 never joins."""
        assert self.config is not None
        self.is_merging = True
        if not (has_models := bool(self.observer.registry.names)):
            cut_short(self.tap)  # what has run so far belongs to the first step of the new tap
        self.close(is_whole=False, ends_step=has_models)
        self._earlier = self.records
        out = folder if dist.get_rank() == 0 else None
        try:
            with _limited_wait():
                self._use(optap.Tap(self.config, out=out, resume=out is not None))
        except optap.OptapError as error:
            warn(f"Rank {dist.get_rank()} keeps its records to itself. {error}")
            self._use(optap.Tap(self.config, out=folder, resume=folder is not None, group=False))

    def close(
        self, *, is_whole: bool = True, ends_step: bool = True, error: BaseException | None = None
    ) -> None:
        """Detach the tap.

        Args:
            is_whole: The tap has seen all of the script, so an entry that selected nothing is a mistake.
            ends_step: The step in progress is complete, unless gradients still wait for their optimizer.
            error: What has cut the script short.
        """
        tap, steps = self.tap, self.observer.steps
        try:
            self._outside.close()
            if ends_step and error is None and steps.is_mid_step:
                cut_short(tap)
            elif ends_step:
                steps.finish()
        except BaseException as failure:
            error = failure
            raise
        finally:
            if error is None and not is_whole:
                error = SystemExit(0)  # to a tap, this is an early end and no failure
            tap.__exit__(None if error is None else type(error), error)

    def abandon(self) -> None:
        """In a forked child: take the parent's hooks off the models, and write nothing."""
        for model in self.tap.models.values():
            self.tap.remove(model)
