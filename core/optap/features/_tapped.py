"""One model under a config: its tracer, and its own instance of every feature."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from optap.features._config import Config
from optap.features._entry import Running
from optap.features._feature_tap import FeatureTap
from optap.features._ledger import Ledger
from optap.features._planner import Planner
from optap.tracing import Call
from optap.tracing._rules import Rules
from optap.tracing._tracer import Tracer


class Tapped:
    def __init__(
        self,
        model: nn.Module,
        name: str | None,
        config: Config,
        rules: Rules,
        ledger: Ledger,
        on_first_call: Callable[[Call], None],
    ) -> None:
        with config.plugin_scope():
            self.entries = [Running(entry, at, name, ledger) for at, entry in enumerate(config.entries)]
        # Modified GEMMs hide their backward from the taps inside, so such a tap goes innermost.
        modifies = any("modify_tensor" in entry.kinds for entry in self.entries)
        self.tracer = Tracer(model, rules, innermost=modifies)
        self._planner = Planner(self.tracer, self.entries, on_first_call)
        self._whole = {e: FeatureTap(self.tracer, e) for e in self.entries if hasattr(e.feature, "attach")}

    def complaints(self) -> Iterator[tuple[tuple[int, str | None], str]]:
        """The selectors that match no module of this model, by entry and pattern."""
        for entry in self.entries:
            for pattern, message in self.tracer.index.complaints(entry.entry.selector).items():
                yield (entry.index, pattern), f"{entry.entry.where(pattern)}: {message}"

    def stateful(self) -> dict[str, Any]:
        """The features that have a state, by their keys in the tap's ``state_dict``."""
        return {
            f"{entry.index}:{entry.entry.use}" + (f"@{entry.model}" if entry.model else ""): entry.feature
            for entry in self.entries
            if hasattr(entry.feature, "state_dict")
        }

    def states(self) -> dict[str, Any]:
        return {key: dict(feature.state_dict()) for key, feature in self.stateful().items()}

    def open(self, folder: Path | None, step: int) -> None:
        self.tracer.start_step(step)
        for entry in self.entries:
            entry.folder = folder
        for entry, tap in self._whole.items():
            entry.feature.attach(tap)
        self.start_step(step)

    def start_step(self, step: int) -> None:
        self.tracer.start_step(step)
        self._planner.start_step(step)
        for entry, tap in self._whole.items():
            tap._set_due(entry.entry.schedule.due(step))
        self.tracer.catch_up()

    def end_step(self, step: int) -> Iterator[Callable[[], object]]:
        """Close the step's books, and give the features' own ``end_step`` calls."""
        self._planner.end_step(step)
        for entry in self.entries:
            entry.was_due = entry.was_due or entry.entry.schedule.due(step)
            if hasattr(entry.feature, "end_step"):
                yield partial(entry.feature.end_step, step)

    def close(self) -> Iterator[Callable[[], object]]:
        """Undo everything, and give the features' own ``detach`` calls."""
        for tap in self._whole.values():
            tap._set_due(False)
        self.tracer.close()
        for entry in self.entries:
            entry.closed = True
        return (entry.feature.detach for entry in self.entries if hasattr(entry.feature, "detach"))
