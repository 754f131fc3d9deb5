"""Run the section plugins on one run, so that a faulty one cannot stop the report."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import attrs

import optap
from optap import Finding
from optap_plugins.report.cards import Card, make_card
from optap_plugins.report.protocol import RunData
from optap_plugins.report.runs import OperatorLabels, Run

KIND = "report_section"
_T = TypeVar("_T")


class SectionRunner:
    """One section plugin at work on one run. `ReportData` makes one for each registered section and run.

    It catches what the plugin raises, keeps that as `error`, and then calls the plugin no more.
    """

    def __init__(self, name: str, run: Run, data: RunData) -> None:
        self.name, self.run, self._data = name, run, data
        self.features: tuple[str, ...] = (name.rpartition(":")[2],)
        self.hides_records = False
        self.is_open = False
        """Whether the run has one of its features. Until then, nothing of it shows."""
        self.error: str | None = None
        self._plugin: Any = None
        self._guarded("as it was made", self._create)

    def _create(self) -> None:
        factory = optap.plugins.get(KIND, self.name)
        # Should the factory raise, its class still tells in which reports the section is missed.
        if _are_names(features := getattr(factory, "features", None)):
            self.features = tuple(features or ())
        self._plugin = plugin = optap.plugins.create(KIND, self.name)
        if not _are_names(features := getattr(plugin, "features", self.features)):
            raise TypeError(f"Its features must be a tuple of one or more names, not {features!r}.")
        self.features, self.hides_records = tuple(features), bool(getattr(plugin, "hides_records", False))
        if not (hasattr(plugin, "findings") or hasattr(plugin, "section")):
            raise TypeError("It has neither of the methods findings() and section().")

    @property
    def takes_records(self) -> bool:
        return hasattr(self._plugin, "add")

    @property
    def derives(self) -> bool:
        return hasattr(self._plugin, "derive")

    def open(self) -> None:
        """Tell it that the run has one of its features. A second call does nothing."""
        if not self.is_open:
            self.is_open = True
            if hasattr(self._plugin, "open"):
                self._guarded("in open()", self._plugin.open, self._data)

    def add(self, record: Mapping[str, Any]) -> bool | None:
        """Whether the section took the record; None if it has failed."""
        answer = self._guarded("in add()", self._plugin.add, record)
        return None if self.error else answer is not False

    def derive(self, records: Sequence[Mapping[str, Any]]) -> dict[str, tuple[list[int], list[float]]]:
        """By name: the places in `records` for which the section gives that number, and the numbers."""
        return self._guarded("in derive()", self._derived, records) or {}

    def _derived(self, records: Sequence[Mapping[str, Any]]) -> dict[str, tuple[list[int], list[float]]]:
        results = [numbers or {} for numbers in map(self._plugin.derive, records)]
        found = {}
        for name in dict.fromkeys(itertools.chain.from_iterable(results)):
            if not isinstance(name, str):
                raise TypeError(f"The result must map names to numbers, and has the key {name!r:.80}.")
            places = [place for place, numbers in enumerate(results) if name in numbers]
            found[name] = places, [float(results[place][name]) for place in places]
        return found

    def findings(self) -> list[Finding]:
        if not (self.is_open and hasattr(self._plugin, "findings")):
            return []
        return self._guarded("in findings()", self._checked_findings) or []

    def _checked_findings(self) -> list[Finding]:
        found = self._plugin.findings()
        if not isinstance(found, list | tuple) or not all(isinstance(one, Finding) for one in found):
            raise TypeError(f"The result must be a list of optap.Finding, not {found!r:.80}.")
        return [attrs.evolve(one, feature=one.feature or self.features[0]) for one in found]

    def card(self, labels: OperatorLabels) -> Card | None:
        if not (self.is_open and hasattr(self._plugin, "section")):
            return None
        section = self._guarded("in section()", self._plugin.section)
        if section is None:
            return None
        return self._guarded("in section()", make_card, section, self.name, self.run, labels)

    def _guarded(self, when: str, function: Callable[..., _T], *args: Any) -> _T | None:
        if self.error is None:
            try:
                return function(*args)
            except (Exception, SystemExit) as error:
                cause = f"{type(error).__name__}: {error}"
                self.error = f"The report section {self.name!r} failed {when}: {cause}"
        return None


def _are_names(value: object) -> bool:
    return isinstance(value, tuple | list) and bool(value) and all(isinstance(name, str) for name in value)
