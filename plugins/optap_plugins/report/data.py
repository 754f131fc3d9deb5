"""One pass over the records of the runs, which feeds the tables, the sections and the recorded findings."""

import collections
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import attrs

from optap import Finding
from optap.provisional import LEVELS
from optap.tracing import Selector
from optap_plugins.coverage import gap_findings, qualified
from optap_plugins.findings import FindingLog, has_other_values
from optap_plugins.report.blocks import Section, Text
from optap_plugins.report.cards import Card, make_card
from optap_plugins.report.findings import LinkedFinding, link_finding, recorded_section
from optap_plugins.report.protocol import RunData
from optap_plugins.report.runs import OperatorIndex, OperatorLabels, Run, Variant
from optap_plugins.report.scope import without_retaken
from optap_plugins.report.sections import SectionRunner
from optap_plugins.report.tables import RecordTable, RecordTables, Row

_ROWS_A_TABLE, _LARGEST_CHUNK = 512, 8192  # enough for NumPy to pay, few enough to stay in the cache
_LAST_STEP = 2**52  # a page's numbers are doubles

_Value = TypeVar("_Value")


class _Memo(dict[tuple[Hashable, ...], _Value]):
    """A dict that computes a missing value. A hit is a plain look-up, which matters at a million records."""

    def __init__(self, compute: Callable[..., _Value]) -> None:
        self._compute = compute

    def __missing__(self, key: tuple[Hashable, ...]) -> _Value:
        value = self[key] = self._compute(*key)
        return value


@attrs.frozen
class RecordFilter:
    """The ``select``, ``start`` and ``stop`` of `report`: which records the tables take."""

    selector: Selector | None = None
    start: int | None = None
    stop: int | None = None


@attrs.define
class _RunState:
    """The sections and the findings of one run, as `ReportData` collects them."""

    run: Run
    sections: list[SectionRunner] = attrs.Factory(list)
    recorded: FindingLog = attrs.Factory(FindingLog)
    unhidden: FindingLog = attrs.Factory(FindingLog)
    """The recorded findings, without those that a section shows in its own way."""
    concluded: list[Finding] = attrs.Factory(list)
    """What its sections have returned so far."""

    def readers(self, feature: object) -> list[SectionRunner]:
        """Open the sections that name `feature`, and return those that take its records."""
        named = [section for section in self.sections if feature in section.features]
        for section in named:
            section.open()
        return [section for section in named if section.takes_records]


class ReportData:
    """All that a page shows. `report` has it `read` each run and then `conclude`, and renders it."""

    def __init__(self, runs: Sequence[Run], record_filter: RecordFilter, sections: Sequence[str]) -> None:
        """`sections` has the names of the section plugins to run."""
        self.runs, self.filter = runs, record_filter
        self.labels = OperatorLabels(OperatorIndex(runs), [Variant()])
        self.tables = RecordTables()
        self.findings: list[LinkedFinding] = []
        self.cards: list[Card] = []
        self.errors: list[str] = []
        """What went wrong in sections."""
        self.malformed = 0
        """The lines that do not have the form of a record."""
        self.unknown: collections.Counter[str] = collections.Counter()
        """By feature, the records that a section could not read."""
        self.filtered_out = 0
        """The records that the filter leaves out."""
        self._section_names = sections
        self._states: list[_RunState] = []
        self._variants = _Memo(self._add_variant)
        self._variants[None, None, None] = 0
        self._selected = _Memo(self._is_selected)

    def read(self, run: Run, advance: Callable[[], None]) -> None:
        """Read the records of `run`, and call `advance` after each chunk of them."""
        self._states.append(state := _RunState(run))
        data = RunData(run, self.tables, self.labels, state.concluded)
        state.sections += [SectionRunner(name, run, data) for name in self._section_names]
        for entry in run.entries:  # that a feature ran and recorded nothing can be a finding too
            state.readers(entry.get("use"))
        operators = _Memo(lambda model, address: self.labels.operators.number(run, model, address))
        tables: _Memo[RecordTable] = _Memo(lambda *key: self.tables.new(run, *key))
        readers = _Memo(state.readers)
        records = without_retaken(run.folder.records(), run.coverage)
        while chunk := list(
            itertools.islice(records, min(_ROWS_A_TABLE * (len(tables) + 1), _LARGEST_CHUNK))
        ):
            run.records += len(chunk)
            for key, rows in self._by_table(chunk, state, operators, readers).items():
                if rows := self._filtered(rows):
                    derived: dict[str, tuple[list[int], list[float]]] = {}
                    for section in state.sections:
                        if section.derives and key[0] in section.features:
                            derived |= section.derive([row[4] for row in rows])
                    self.tables.add(tables[key], rows, derived)
            advance()

    def conclude(self) -> None:
        """Fill `findings`, `cards` and `errors`, once all runs are read."""
        found: list[tuple[Finding, Run]] = []
        for place in range(len(self._section_names)):
            for state in self._states:
                found += [(one, state.run) for one in self._ask(state.sections[place], state)]
        recorded = [(one, state.run) for state in self._states for one in self._recorded(state)]
        gaps = [(one, run) for run in self.runs for one in gap_findings(run.coverage)]
        found = [(qualified(one, run.coverage), run) for one, run in (*recorded, *found)]
        ordered = sorted([*gaps, *found], key=lambda pair: LEVELS.index(pair[0].level))
        self.findings = [link_finding(finding, run, self.labels, self.tables) for finding, run in ordered]
        for table in self.tables.all:
            table.derived.clear()

    def _ask(self, section: SectionRunner, state: _RunState) -> list[Finding]:
        """Add a section's card, and return its findings. A failure is both a card and a finding."""
        findings, card = section.findings(), section.card(self.labels)
        state.concluded += findings
        if section.error and section.error not in self.errors:
            self.errors.append(section.error)
        if section.error and section.is_open:
            failed = Section(f"{section.name} (failed)", [Text(section.error)])
            card = make_card(failed, section.name, state.run, self.labels)
            advice = "The page lacks what it would have shown. Mend, update or block its plugin."
            findings = [*findings, Finding("failed_section", section.error, advice=advice)]
        if card is not None:
            self.cards.append(card)
        return findings

    def _recorded(self, state: _RunState) -> list[Finding]:
        """Add the card of a run's recorded findings, and return them, but for those that a section shows."""
        has_lost_some = any(section.hides_records and section.error for section in state.sections)
        log = state.recorded if has_lost_some else state.unhidden
        if section := recorded_section(log.groups):
            self.cards.append(make_card(section, "findings", state.run, self.labels))
        return log.summary()

    def _by_table(
        self,
        records: Iterable[dict[str, Any]],
        state: _RunState,
        operators: _Memo[int],
        readers: _Memo[list[SectionRunner]],
    ) -> dict[tuple[Any, ...], list[Row]]:
        """Hand records to the sections, and return the rows for each table."""
        batches: dict[tuple[Any, ...], list[Row]] = collections.defaultdict(list)
        variants = self._variants
        for record in records:
            get = record.get
            step, values, feature = get("step", 0), get("values"), get("feature")
            if type(step) is not int or not 0 <= step <= _LAST_STEP:
                self.malformed += 1
                continue
            if type(values) is not dict:
                values = {"value": values}
                record = {**record, "values": values}
            try:
                operator = operators[get("model"), get("address")]
                variant = variants[get("visit"), get("output"), get("rank")]
                if (sections := readers[feature,]) or "level" in values:
                    values = self._hand_out({**record, "step": step, "values": values}, sections, state)
                    if values is None:
                        continue
                key = feature, get("entry"), get("tensor"), get("gemm")
                batches[key].append((operator, variant, step, values, record))
            except TypeError:  # a list or a mapping where a name belongs
                self.malformed += 1
        return batches

    def _hand_out(
        self, record: dict[str, Any], sections: list[SectionRunner], state: _RunState
    ) -> dict[str, Any] | None:
        """Give a record to `sections` and to the run's findings. Return the values left for the tables."""
        values: dict[str, Any] | None = record["values"]
        is_hidden = is_unknown = False
        for section in sections:
            is_taken = section.add(record)
            is_hidden |= bool(is_taken and section.hides_records)
            is_unknown |= is_taken is False
        if is_unknown:
            self.unknown[record["feature"]] += 1
        if (finding := Finding.from_record(record)) is not None:
            state.recorded.add(finding)
            if not is_hidden:
                state.unhidden.add(finding)
            if not has_other_values(record):
                values = dict(finding.details) if finding.details else None
        return None if is_hidden else values

    def _filtered(self, rows: list[Row]) -> list[Row]:
        start, stop, before = self.filter.start, self.filter.stop, len(rows)
        if start is not None:
            rows = [row for row in rows if row[2] >= start]
        if stop is not None:
            rows = [row for row in rows if row[2] <= stop]
        if self.filter.selector is not None:
            rows = [row for row in rows if self._selected[row[:2]]]
        self.filtered_out += before - len(rows)
        return rows

    def _is_selected(self, operator: int, variant: int) -> bool:
        assert self.filter.selector is not None
        address, visit = self.labels.operators.all[operator].address, self.labels.variants[variant].visit
        return bool(address) and self.filter.selector.matches(address, visit if type(visit) is int else 0)

    def _add_variant(self, *key: object) -> int:
        self.labels.variants.append(Variant(*key))
        return len(self.labels.variants) - 1
