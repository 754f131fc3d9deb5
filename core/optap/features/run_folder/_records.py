"""Read the records of a run."""

import difflib
import functools
import numbers
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from optap._errors import ConfigError, OptapError
from optap._log import warn
from optap.features._json import from_json
from optap.features.run_folder._manifest import MANIFEST, RECORDS, read_manifest
from optap.tracing._selectors import Selector, as_selector

_CHUNK = 1 << 16


def read_records(
    folder: str | os.PathLike[str],
    *,
    select: str | Iterable[str] | Selector | None = None,
    feature: str | Iterable[str] | None = None,
    step: int | Iterable[int] | None = None,
) -> Iterator[dict[str, Any]]:
    """The records of a run folder or of one .jsonl file, lazily, in the order written.

    The run may still be going, or have been killed. `select` is a selector, `feature` a name or several,
    `step` a number, several or a `range`. For a table: ``pandas.json_normalize(read_records(folder))``.
    """
    path = Path(folder).expanduser().absolute()
    if not path.is_file() or path.name == MANIFEST:
        path = path.parent if path.name == MANIFEST else path
        read_manifest(path)
        path /= RECORDS
    elif path.name == RECORDS and (path.parent / MANIFEST).exists():
        read_manifest(path.parent)
    records = _read(path)
    if feature is not None:
        records = _of_features(records, _several("feature", feature, str))
    if select is not None:
        records = _selected(records, as_selector(select))
    if step is not None:
        steps = step if isinstance(step, range) else _several("step", step, numbers.Integral)
        records = (record for record in records if record.get("step", -1) in steps)
    return records


def _several(name: str, value: Any, kind: type) -> set[Any]:
    values = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(item, kind) for item in values):
        raise ConfigError(
            f"{name}= takes {'a name' if kind is str else 'a number'} or several, not {value!r}."
        )
    return set(values)


def _parse(text: str) -> list[dict[str, Any]] | None:
    try:
        records: list[Any] = from_json(f"[{text}]")
    except (ValueError, RecursionError):
        return None
    return records if set(map(type, records)) <= {dict} else None


def _read(path: Path) -> Iterator[dict[str, Any]]:
    try:
        file = path.open(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise OptapError(f"{path} cannot be read: {error.strerror}.") from None
    damaged, first_damaged, number = 0, 0, 0
    with file:
        while lines := file.readlines(_CHUNK):
            # One call of the parser for many lines is about twice as fast as one for each.
            records = _parse(",".join(lines))
            if records is not None and len(records) == len(lines):
                yield from records
            else:
                for at, line in enumerate(lines, number + 1):
                    if (records := _parse(line)) is not None:
                        yield from records
                    elif line.endswith("\n"):
                        damaged, first_damaged = damaged + 1, first_damaged or at
            number += len(lines)
            if not lines[-1].endswith("\n"):
                break  # the writer is at work here, or was killed
    if damaged:
        warn(f"{path}:{first_damaged}: this line is no record. Skipped {damaged} such in all.")


def _of_features(records: Iterator[dict[str, Any]], names: set[str]) -> Iterator[dict[str, Any]]:
    wanted = {name.casefold() for name in names}
    seen: dict[Any, bool] = {}
    for record in records:
        name = record.get("feature")
        if name not in seen:
            seen[name] = str(name).casefold() in wanted
        if seen[name]:
            yield record
    # Asking for a feature that did not run is normal, so only a likely typo gets a warning.
    present = {str(name).casefold() for name in seen}
    for name in sorted(wanted - present):
        if near := difflib.get_close_matches(name, present - wanted, n=1, cutoff=0.8):
            warn(f"No record has the feature {name!r}. Did you mean {near[0]!r}?")


def _selected(records: Iterator[dict[str, Any]], selector: Selector) -> Iterator[dict[str, Any]]:
    matches = functools.cache(selector.matches)
    found, example = False, None
    for record in records:
        if (address := record.get("address")) is not None:
            example = address
            if matches(address, record.get("visit", 0)):
                found = True
                yield record
    if example is not None and not found:
        warn(f"{list(selector.select)} selects no record. One of the addresses is {example!r}.")
