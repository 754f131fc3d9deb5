"""The runs that a report shows, and the operators that they share."""

import functools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs

import optap
from optap.features import Coverage, RunFolder
from optap_plugins.report.sources import code_at
from optap_plugins.wording import variant_words

_MANIFEST = "manifest.json"


@attrs.define(eq=False)
class Run:
    """A run folder in a report, with the name that the page gives it. `find_runs` makes these."""

    folder: RunFolder
    name: str
    records: int = 0

    @functools.cached_property
    def coverage(self) -> Coverage:
        """As it was when first asked for, which is before the records are read."""
        return self.folder.coverage()

    @functools.cached_property
    def steps(self) -> int:
        """How many have finished. To tell, a folder without an index is read whole."""
        return self.folder.steps

    @property
    def entries(self) -> list[dict[str, Any]]:
        """The config's features."""
        config = self.folder.manifest.get("config")
        features = config.get("features") if isinstance(config, dict) else None
        return [one for one in features if isinstance(one, dict)] if isinstance(features, list) else []

    def code_at(self, source: str) -> str:
        """The code at ``file:line``, if the file is as it was when this run began."""
        return code_at(source, self.folder.manifest.get("started"))


def find_runs(folders: Sequence[Path]) -> list[Run]:
    """Each folder that is a run, and the runs directly in it, oldest first."""
    found: dict[Path, RunFolder] = {}
    for folder in folders:
        inner = []
        for manifest in sorted(folder.glob(f"*/{_MANIFEST}")):
            # Other tools have manifests too.
            if any(manifest.with_name(name).exists() for name in ("records.jsonl", "records.index.jsonl")):
                inner.append(RunFolder(manifest.parent, needs_manifest=False))
        is_run = (folder / _MANIFEST).exists() or not inner
        own = [RunFolder(folder, needs_manifest=False)] if is_run else []
        for run in own + sorted(inner, key=lambda run: str(run.manifest.get("started"))):
            found.setdefault(run.path.resolve(), run)
    names = [path.name for path in found]
    if len(set(names)) < len(names):
        common = Path(os.path.commonpath([path.parent for path in found]))
        names = [path.relative_to(common).as_posix() for path in found]
    return [Run(run, name) for run, name in zip(found.values(), names, strict=True)]


@attrs.define
class KnownOperator:
    """An operator of the page, with its source line in each run. `OperatorIndex` makes these."""

    model: str
    """Empty unless its run has several."""
    address: str
    """Empty for the records that belong to no operator."""
    sources: dict[Run, str] = attrs.Factory(dict)

    @property
    def label(self) -> str:
        address = self.address or "(no operator)"
        return f"{self.model}: {address}" if self.model else address

    def source_and_code(self) -> tuple[str, str]:
        """Its ``file:line`` in the first run that has one, and the code on that line."""
        for run, source in self.sources.items():
            return source, run.code_at(source)
        return "", ""


class OperatorIndex:
    """Numbers the operators of all runs in call order, for `ReportData`. Equal addresses share a number."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.all: list[KnownOperator] = []
        self._numbers: dict[tuple[str, str], int] = {}
        self._only_model: dict[Run, object] = {}
        listed = {run: _listed(run) for run in runs}
        for run, rows in listed.items():
            if len(models := {row.get("model") for row in rows}) == 1:
                self._only_model[run] = models.pop()
        keys = {run: [self._key(run, r.get("model"), r["address"]) for r in listed[run]] for run in runs}
        # An analysis may list its operators in an order of its own, so other runs decide the order.
        leading = sorted(runs, key=lambda run: (_is_from_analysis(run), -len(keys[run])))
        for key in _merged(keys[run] for run in leading):
            self._add(key)
        for run in runs:
            for key, row in zip(keys[run], listed[run], strict=True):
                self.note_source(run, self._numbers[key], row.get("source"))

    def number(self, run: Run, model: object, address: object) -> int:
        key = self._key(run, model, address)
        return self._numbers[key] if key in self._numbers else self._add(key)

    def note_source(self, run: Run, number: int, source: object) -> None:
        if source and isinstance(source, str):
            self.all[number].sources.setdefault(run, source)

    def is_only_model(self, run: Run, model: object) -> bool:
        """Whether `model` needs no mention, since `run` has no other."""
        return model is None or model == self._only_model.get(run)

    def _key(self, run: Run, model: object, address: object) -> tuple[str, str]:
        return "" if self.is_only_model(run, model) else str(model), "" if address is None else str(address)

    def _add(self, key: tuple[str, str]) -> int:
        self._numbers[key] = len(self.all)
        self.all.append(KnownOperator(*key))
        return self._numbers[key]


class Variant(NamedTuple):
    """What tells apart the records of one operator in one step. `ReportData` numbers those that occur."""

    visit: object = None
    output: object = None
    rank: object = None

    def __str__(self) -> str:
        return variant_words(self._asdict())


class Link(NamedTuple):
    """An operator's number and label, which the template writes as a link to its panel."""

    operator: int
    label: str

    def __str__(self) -> str:
        return self.label


@attrs.frozen
class OperatorLabels:
    """What the numbers of operators and variants in a report's rows stand for. `ReportData` has one."""

    operators: OperatorIndex
    variants: list[Variant]

    def link(self, run: Run, model: object, address: object, source: object = None) -> Link:
        """To an operator of `run`, which is added to the page if it is not there yet."""
        number = self.operators.number(run, model, address)
        self.operators.note_source(run, number, source)
        return Link(number, self.operators.all[number].label)


def _listed(run: Run) -> list[dict[str, Any]]:
    try:
        return run.folder.operators()
    except OSError as error:
        raise optap.OptapError(f"The operators of {run.folder.path} cannot be read: {error}") from None


def _is_from_analysis(run: Run) -> bool:
    details = run.folder.manifest.get("details")
    return isinstance(details, dict) and "analysis" in details


def _merged(orders: Iterable[list[tuple[str, str]]]) -> list[tuple[str, str]]:
    """The first order, with each further key right after the one that it follows in its own."""
    places: dict[tuple[str, str], tuple[float, ...]] = {}
    for order in orders:
        after: tuple[float, ...] = (len(places),)
        for key in order:
            if key in places:
                after = places[key]
            else:
                places[key] = (*after, len(places))
    return sorted(places, key=places.__getitem__)
