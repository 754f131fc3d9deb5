"""One pass over the records of the runs."""

import collections
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import attrs

import optap
from optap.tracing import Selector
from optap_plugins.report.compare import Compare
from optap_plugins.report.findings import Analysis, Finding, Names, Variant
from optap_plugins.report.nonfinite import Nonfinite
from optap_plugins.report.runs import Operators, Run
from optap_plugins.report.stats_findings import stats_findings
from optap_plugins.report.tables import Row, Table, Tables
from optap_plugins.report.tune import Tune

_ANALYSES: dict[str, Callable[[Run, Names], Analysis]] = {
    "nonfinite": Nonfinite,
    "compare": Compare,
    "tune": Tune,
}
_ROWS_A_TABLE, _LARGEST_CHUNK = 512, 8192  # enough for NumPy to pay, few enough to stay in the cache
_LAST_STEP = 2**52  # a page's numbers are doubles

_Value = TypeVar("_Value")


class _Memo(dict[tuple[Hashable, ...], _Value]):
    """Computes what it lacks. A hit is a plain look-up, which matters at a million records."""

    def __init__(self, compute: Callable[..., _Value]) -> None:
        self._compute = compute

    def __missing__(self, key: tuple[Hashable, ...]) -> _Value:
        value = self[key] = self._compute(*key)
        return value


@attrs.frozen
class Window:
    """The statistics to show."""

    selector: Selector | None = None
    start: int | None = None
    stop: int | None = None


class Reading:
    """All that a page shows."""

    def __init__(self, runs: Sequence[Run], window: Window) -> None:
        self.runs, self.window = runs, window
        self.names = Names(Operators(runs), [Variant()])
        self.tables = Tables()
        self.analyses: list[tuple[Run, str, Analysis]] = []
        self.malformed = 0
        self.unknown: collections.Counter[str] = collections.Counter()
        """By analysis, the records that it could not read."""
        self.outside = 0
        """The records that the window leaves out."""
        self._variants = _Memo(self._add_variant)
        self._variants[None, None, None] = 0
        self._selected = _Memo(self._is_selected)

    def read(self, run: Run, advance: Callable[[], None]) -> None:
        operators = _Memo(lambda model, address: self.names.operators.number(run, model, address))
        tables: _Memo[Table] = _Memo(lambda *key: self.tables.new(run, *key))
        analyses = {feature: make(run, self.names) for feature, make in _ANALYSES.items()}
        self.analyses += [(run, feature, analysis) for feature, analysis in analyses.items()]
        self.analyses.sort(key=lambda one: list(_ANALYSES).index(one[1]))
        records = optap.read_records(run.folder.path)
        while chunk := list(
            itertools.islice(records, min(_ROWS_A_TABLE * (len(tables) + 1), _LARGEST_CHUNK))
        ):
            run.records += len(chunk)
            for key, rows in self._sorted_out(chunk, operators).items():
                if analysis := analyses.get(key[0]):
                    rows = [row for row in rows if not _takes(analysis, row)]
                    self.unknown[key[0]] += len(rows)
                if rows := self._in_window(rows):
                    self.tables.add(tables[key], rows)
            advance()

    def findings(self) -> list[Finding]:
        """The answers of the analyses, then what the statistics show, the gravest first."""
        answers: dict[str, list[Finding]] = {feature: [] for feature in _ANALYSES}
        for _, feature, analysis in self.analyses:
            answers[feature] += analysis.findings()
        observed = []
        for run in self.runs:
            has_birth = any(one.run is run and one.level == "fault" for one in answers["nonfinite"])
            observed += stats_findings(run, self.tables.all, self.names, has_birth=has_birth)
        observed.sort(key=lambda finding: finding.level == "note")
        found = [*itertools.chain.from_iterable(answers.values()), *observed]
        return sorted(found, key=lambda finding: finding.level != "fault")

    def _sorted_out(
        self, records: Iterable[dict[str, Any]], operators: _Memo[int]
    ) -> dict[tuple[Any, ...], list[Row]]:
        batches: dict[tuple[Any, ...], list[Row]] = collections.defaultdict(list)
        variants = self._variants
        for record in records:
            get = record.get
            step, values = get("step", 0), get("values")
            if type(step) is not int or not 0 <= step <= _LAST_STEP:
                self.malformed += 1
                continue
            try:
                batches[get("feature"), get("entry"), get("tensor"), get("gemm")].append(
                    Row(
                        operators[get("model"), get("address")],
                        variants[get("visit"), get("output"), get("rank")],
                        step,
                        values if type(values) is dict else {"value": values},
                    )
                )
            except TypeError:  # a list or a mapping where a name belongs
                self.malformed += 1
        return batches

    def _in_window(self, rows: list[Row]) -> list[Row]:
        window, before = self.window, len(rows)
        if window.start is not None:
            rows = [row for row in rows if row.step >= window.start]
        if window.stop is not None:
            rows = [row for row in rows if row.step <= window.stop]
        if window.selector is not None:
            rows = [row for row in rows if self._selected[row.operator, row.variant]]
        self.outside += before - len(rows)
        return rows

    def _is_selected(self, operator: int, variant: int) -> bool:
        assert self.window.selector is not None
        address, visit = self.names.operators.all[operator].address, self.names.variants[variant].visit
        return bool(address) and self.window.selector.matches(address, visit if type(visit) is int else 0)

    def _add_variant(self, *key: object) -> int:
        self.names.variants.append(Variant(*key))
        return len(self.names.variants) - 1


def _takes(analysis: Analysis, row: Row) -> bool:
    """A record of an unknown form, as from another plugin of that name, shows like any other feature's."""
    try:
        analysis.add(row)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        return False
    return True
