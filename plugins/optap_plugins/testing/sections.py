"""The conformance suite for report sections."""

import contextlib
import inspect
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import optap
from optap.features import RunFolder, to_json
from optap.testing import Suite
from optap_plugins.report import RunData, page
from optap_plugins.report.data import RecordFilter, ReportData
from optap_plugins.report.runs import find_runs


class ReportSectionSuite(Suite):
    """Checks a report section on a run that the subclass writes in `write_run`."""

    kind = "report_section"

    def write_run(self, folder: Path) -> None:
        """Write a run that gives the section something to say, as ``attach(..., out=folder)`` does."""
        raise NotImplementedError("Define write_run(folder), which writes a run for the section to read.")

    def _features(self) -> Sequence[str]:
        return tuple(getattr(self.create(), "features", (self.name.rpartition(":")[2],)))

    @contextlib.contextmanager
    def _sample_run(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as folder:
            self.write_run(Path(folder))
            yield Path(folder)

    def _read(self, folder: Path) -> ReportData:
        """A report's data with this section alone, so that no other one passes or fails a test for it."""
        data = ReportData(find_runs([folder]), RecordFilter(), [self.name])
        for run in data.runs:
            data.read(run, lambda: None)
        data.conclude()
        assert not data.errors, data.errors[0]
        return data

    def _read_records(self, records: Iterable[Mapping[str, Any]]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            with RunFolder.create(folder) as run:
                run.write(0, list(records))
            self._read(Path(folder))

    def test_it_has_the_methods_of_a_section(self) -> None:
        section = self.create()
        for name, arguments in {"open": 1, "add": 1, "findings": 0, "section": 0}.items():
            if hasattr(section, name):
                try:
                    inspect.signature(getattr(section, name)).bind(*[None] * arguments)
                except TypeError:
                    raise AssertionError(
                        f"{name} must be a method that takes {arguments} argument(s)."
                    ) from None
        self._read_records([])

    def test_it_shows_something_of_the_sample_run(self) -> None:
        with self._sample_run() as folder:
            data = self._read(folder)
            recorded = {one.kind for one in map(optap.Finding.from_record, optap.read_records(folder)) if one}
        has_finding = any(one.finding.kind not in recorded for one in data.findings)
        has_card = any(card.name == self.name for card in data.cards)
        assert has_finding or has_card, (
            f"It gives no finding and no card. Are its features {self._features()} right?"
        )

    def test_two_reports_of_one_run_are_the_same(self) -> None:
        with self._sample_run() as folder:
            is_same = page.render(self._read(folder), "run") == page.render(self._read(folder), "run")
        assert is_same, "It keeps state outside its instance, so one run's records would show in another's."

    def test_a_run_that_was_cut_short_does_not_fail_it(self) -> None:
        with self._sample_run() as folder:
            records = list(optap.read_records(folder))
        for length in {1, len(records) // 2, len(records) - 1}:
            self._read_records(records[:length])

    def test_records_of_another_form_do_not_fail_it(self) -> None:
        """Another plugin may have a feature of the same name. Return False from ``add`` for its records."""
        for values in ({}, {"something": "else"}):
            self._read_records({"feature": feature, "values": values} for feature in self._features())

    def test_records_stay_as_they_are(self) -> None:
        section, features = self.create(), self._features()
        with self._sample_run() as folder:
            data, records = self._read(folder), list(optap.read_records(folder))
            before = to_json(records)
            if hasattr(section, "open"):
                section.open(RunData(data.runs[0], data.tables, data.labels, []))
            for record in records if hasattr(section, "add") else ():
                if record.get("feature") in features:
                    section.add(record)
        assert to_json(records) == before, "It changes the records, which other sections and the page share."
