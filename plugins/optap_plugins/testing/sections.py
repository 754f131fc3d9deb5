"""The conformance suite for report sections."""

import inspect
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import optap
from optap.features import RunFolder, to_json
from optap.testing import Suite
from optap_plugins.report import Report, report


class ReportSectionSuite(Suite):
    """Checks a report section on a run that the subclass writes in `write_run`."""

    kind = "report_section"

    def write_run(self, folder: Path) -> None:
        """Write a run that gives the section something to say, as ``attach(..., out=folder)`` does."""
        raise NotImplementedError("Define write_run(folder), which writes a run for the section to read.")

    def _features(self) -> Sequence[str]:
        return tuple(getattr(self.create(), "features", (self.name,)))

    def _sample(self) -> list[dict[str, Any]]:
        with tempfile.TemporaryDirectory() as folder:
            self.write_run(Path(folder))
            return list(optap.read_records(folder))

    def _report(self, folder: str) -> Report:
        """Fails if the report says that the section has failed."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            page = report(folder, title="run", progress=False)
        failures = [str(one.message) for one in caught if f"section {self.name!r} failed" in str(one.message)]
        assert not failures, failures[0]
        return page

    def _report_of(self, records: Iterable[Mapping[str, Any]], config: Any = None) -> Report:
        with tempfile.TemporaryDirectory() as folder:
            with RunFolder.create(folder, config=config) as run:
                run.write(0, list(records))
            return self._report(folder)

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
        self._report_of([])

    def test_it_shows_something_of_the_sample_run(self) -> None:
        features = self._features()
        with tempfile.TemporaryDirectory() as folder:
            self.write_run(Path(folder))
            page = self._report(folder)
            recorded = {one.kind for one in map(optap.Finding.from_record, optap.read_records(folder)) if one}
        has_finding = any(one.feature in features and one.kind not in recorded for one in page.conclusions)
        has_card = f'data-section="{self.name}"' in page.html
        assert has_finding or has_card, f"It gives no finding and no card. Are its features {features} right?"

    def test_two_reports_of_one_run_are_the_same(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            self.write_run(Path(folder))
            is_same = self._report(folder).html == self._report(folder).html
        assert is_same, "It keeps state outside its instance, so one run's records would show in another's."

    def test_a_run_that_was_cut_short_does_not_fail_it(self) -> None:
        records = self._sample()
        for length in {1, len(records) // 2, len(records) - 1}:
            self._report_of(records[:length])

    def test_records_of_another_form_do_not_fail_it(self) -> None:
        """Another plugin may have a feature of the same name. Return False from ``add`` for its records."""
        for values in ({}, {"something": "else"}):
            self._report_of({"feature": feature, "values": values} for feature in self._features())

    def test_records_stay_as_they_are(self) -> None:
        records, features = self._sample(), self._features()
        before, section = to_json(records), self.create()
        # Only a report can make the argument of open(), so a section that has one is checked without it.
        for record in records if hasattr(section, "add") else ():
            if record.get("feature") in features:
                try:
                    section.add(record)
                except AttributeError:
                    if not hasattr(section, "open"):
                        raise
        assert to_json(records) == before, "It changes the records, which other sections and the page share."
