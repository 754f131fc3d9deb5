"""A run folder's manifest.json."""

import datetime
import platform
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from optap import OptapError, __version__
from optap.features import Config, to_json
from optap.provisional import RangeSet, distributions, from_json, warn
from optap_plugins.files import atomic_write

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
RECORDS = "records.jsonl"


def describe_start(config: Config, details: Mapping[str, Any], ranks: Iterable[int] = ()) -> dict[str, Any]:
    """What a manifest says of a run's start, and of each resumption."""
    versions = {"optap": __version__, "torch": str(torch.__version__), "python": platform.python_version()}
    versions |= {name: metadata.version(name) for name in distributions() if name not in versions}
    return {
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "config": config.to_dict(),
        "rules": list(config.rules),
        "versions": versions,
        "details": dict(details),
        **({"ranks": pairs} if (pairs := RangeSet(ranks).to_pairs()) else {}),
    }


def starts_of(manifest: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """What it says of the start and of each resumption, in order."""
    resumed = manifest.get("resumed")
    return (
        [manifest, *(one for one in resumed if isinstance(one, dict))]
        if type(resumed) is list
        else [manifest]
    )


def ranks_of(manifest: Mapping[str, Any]) -> RangeSet:
    """The ranks of the latest start."""
    try:
        return RangeSet.from_pairs(starts_of(manifest)[-1].get("ranks", ()))
    except (TypeError, ValueError):
        return RangeSet()


def write_manifest(folder: Path, manifest: Mapping[str, Any]) -> None:
    with atomic_write(folder / MANIFEST) as draft:
        draft.write_text(to_json(manifest, indent=2) + "\n", encoding="ascii")


def read_manifest(folder: Path, *, may_be_damaged: bool = False) -> dict[str, Any]:
    """With `may_be_damaged`, a run whose manifest is no JSON gets a warning and an empty one."""
    path = folder / MANIFEST
    try:
        manifest = from_json(path.read_text(encoding="utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError):
        if not folder.exists():
            raise OptapError(f"There is no run folder {folder}.") from None
        below = sorted(str(found.parent) for found in folder.glob(f"*/{MANIFEST}"))
        advice = f" Runs below it: {', '.join(below[:10])}." if below else ""
        raise OptapError(f"{folder} is no run folder: it has no {MANIFEST}.{advice}") from None
    except (OSError, ValueError, RecursionError) as error:
        if not (may_be_damaged and (folder / RECORDS).is_file()):
            raise OptapError(f"{path} cannot be read: {error}") from None
        warn(f"{path} cannot be read ({error}). The records are read without the run's config and ranks.")
        return {}
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if type(version) is not int or version < 1:
        raise OptapError(f"{path} is not optap's: it has no format_version.")
    if version > FORMAT_VERSION:
        raise OptapError(
            f"{folder} has format version {version}, and optap {__version__} reads up to "
            f"version {FORMAT_VERSION}. Upgrade optap."
        )
    return dict(manifest)
