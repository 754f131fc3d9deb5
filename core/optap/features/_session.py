"""One model under one tap."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from optap.features._active_feature import ActiveFeature
from optap.features._feature_tap import FeatureTap
from optap.features._parameters import ParameterSites
from optap.features._planner import Planner
from optap.features.config._config import Config
from optap.features.results._step_buffer import StepBuffer
from optap.tracing import Call
from optap.tracing._rules import Rules
from optap.tracing._tracer import Tracer


class ModelSession:
    """What a `Tap` keeps for each of its models: a tracer, a planner, and an instance of every feature."""

    def __init__(
        self,
        model: nn.Module,
        name: str | None,
        config: Config,
        rules: Rules,
        buffer: StepBuffer,
        on_first_call: Callable[[Call], None],
    ) -> None:
        with config.plugin_scope():
            self.features = [
                ActiveFeature(entry, at, name, buffer) for at, entry in enumerate(config.entries)
            ]
        # Modified GEMMs hide their backward from the taps inside, so such a tap goes innermost.
        self.modifies = any("modify_tensor" in feature.methods for feature in self.features)
        self.tracer = Tracer(model, rules, innermost=self.modifies)
        self._planner = Planner(self.tracer, self.features, on_first_call)
        self._parameter_sites: ParameterSites | None = None
        self._feature_taps = {
            f: FeatureTap(self.tracer, f) for f in self.features if hasattr(f.plugin, "attach")
        }

    def unmatched_selectors(self) -> Iterator[tuple[tuple[int, str | None], str]]:
        """The selectors that match no module of this model, by entry and pattern."""
        for feature in self.features:
            selector, or_parameters = feature.config.selector, bool(feature.parameter_tensors)
            for pattern, message in self.tracer.index.complaints(
                selector, or_parameters=or_parameters
            ).items():
                yield (feature.index, pattern), f"{feature.config.where(pattern)}: {message}"

    def stateful(self) -> dict[str, Any]:
        """The features that have a state, by their keys in the tap's ``state_dict``."""
        return {f.state_key: f.plugin for f in self.features if hasattr(f.plugin, "state_dict")}

    def states(self) -> dict[str, Any]:
        return {key: dict(feature.state_dict()) for key, feature in self.stateful().items()}

    def open(self, folder: Path | None, step: int) -> None:
        self.tracer.start_step(step)
        for feature in self.features:
            feature.folder = folder
        for feature, tap in self._feature_taps.items():
            feature.plugin.attach(tap)
        if takers := [feature for feature in self.features if feature.parameter_tensors]:
            self._parameter_sites = ParameterSites(self.tracer, takers)
        self.start_step(step)

    def start_step(self, step: int) -> None:
        self.tracer.start_step(step)
        self._planner.start_step(step)
        for feature, tap in self._feature_taps.items():
            tap._set_due(feature.config.schedule.due(step))
        self.tracer.catch_up()

    def end_step(self, step: int) -> Iterator[Callable[[], object]]:
        """End the step, and give the features' own ``end_step`` calls."""
        self._planner.end_step(step)
        if self._parameter_sites is not None:
            self._parameter_sites.end_step()
        for feature in self.features:
            feature.was_due = feature.was_due or feature.config.schedule.due(step)
            if hasattr(feature.plugin, "end_step"):
                yield partial(feature.plugin.end_step, step)

    def close(self) -> Iterator[Callable[[], object]]:
        """Undo everything, and give the features' own ``detach`` calls."""
        for tap in self._feature_taps.values():
            tap._set_due(False)
        if self._parameter_sites is not None:
            self._parameter_sites.close()
        self.tracer.close()
        for feature in self.features:
            feature.closed = True
        return (feature.plugin.detach for feature in self.features if hasattr(feature.plugin, "detach"))
