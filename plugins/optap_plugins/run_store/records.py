"""Read the records of a run."""

import difflib
import functools
import numbers
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any

from optap import ConfigError
from optap.features import RunFolder
from optap.provisional import as_selector, warn
from optap.tracing import Selector
from optap_plugins.run_store.lines import read_lines
from optap_plugins.run_store.manifest import MANIFEST, RECORDS


def read_records(
    path: Path,
    select: str | Iterable[str] | Selector | None,
    feature: str | Iterable[str] | None,
    step: int | Iterable[int] | None,
) -> Iterator[dict[str, Any]]:
    """The work of `optap.read_records`."""
    steps = step if step is None or isinstance(step, range) else _several("step", step, numbers.Integral)
    if path.name == MANIFEST or (path.name == RECORDS and (path.parent / MANIFEST).exists()):
        path = path.parent
    records = read_lines(path) if path.is_file() else _of_run(RunFolder(path, needs_manifest=False), steps)
    if feature is not None:
        records = _of_features(records, _several("feature", feature, str))
    if select is not None:
        records = _selected(records, as_selector(select))
    if steps is not None:
        records = (r for r in records if isinstance(at := r.get("step"), int | float) and at in steps)
    return records


def _several(name: str, value: Any, kind: type) -> set[Any]:
    values = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(item, kind) for item in values):
        raise ConfigError(
            f"{name}= takes {'a name' if kind is str else 'a number'} or several, not {value!r}."
        )
    return set(values)


def _of_run(run: RunFolder, steps: Container[int] | None) -> Iterator[dict[str, Any]]:
    losses = run.coverage().losses
    if steps is not None:
        losses = tuple(
            gap for gap in losses if gap.cause == "unknown_end" or any(n in steps for n in gap.steps)
        )
    if losses:
        warn(f"{run.path} lacks records. {' '.join(map(str, losses))}")
    yield from run.records()


def _of_features(records: Iterator[dict[str, Any]], names: set[str]) -> Iterator[dict[str, Any]]:
    wanted = {name.casefold() for name in names}
    seen: dict[str, bool] = {}
    for record in records:
        name = str(record.get("feature"))
        if name not in seen:
            seen[name] = name.casefold() in wanted
        if seen[name]:
            yield record
    # Asking for a feature that did not run is normal, so only a likely typo gets a warning.
    present = {name.casefold() for name in seen}
    for name in sorted(wanted - present):
        if near := difflib.get_close_matches(name, present - wanted, n=1, cutoff=0.8):
            warn(f"No record has the feature {name!r}. Did you mean {near[0]!r}?")


def _selected(records: Iterator[dict[str, Any]], selector: Selector) -> Iterator[dict[str, Any]]:
    matches = functools.cache(selector.matches)
    found, example = False, None
    for record in records:
        if isinstance(address := record.get("address"), str):
            example = address
            if matches(address, visit if isinstance(visit := record.get("visit"), int) else 0):
                found = True
                yield record
    if example is not None and not found:
        warn(f"{list(selector.select)} selects no record. One of the addresses is {example!r}.")
