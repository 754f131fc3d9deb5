"""Translations on disk. An entry is a checksum, a line of JSON and the backend's bytes: no pickle."""

import hashlib
import json
from pathlib import Path

import attrs

from optap.provisional import get_logger, warn
from optap_plugins.files import atomic_write
from optap_plugins.offload.export.formulas import Formulas


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).hexdigest().encode()


def load(folder: Path, key: str) -> tuple[Formulas, bytes] | None:
    """The formulas and the translation stored under `key`, or None if the entry is missing or damaged."""
    path = folder / f"{key}.graph"
    try:
        checksum, _, content = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    if checksum != _checksum(key, content):
        get_logger("optap.runtime").info("rebuilding a damaged cache entry", path=str(path))
        return None
    header, _, translation = content.partition(b"\n")
    return Formulas(**json.loads(header)), translation


def store(folder: Path, key: str, formulas: Formulas, translation: bytes) -> None:
    content = json.dumps(attrs.asdict(formulas)).encode() + b"\n" + translation
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_write(folder / f"{key}.graph") as draft:
            draft.write_bytes(_checksum(key, content) + b"\n" + content)
    except OSError as error:
        warn(f"The next start will export again: the cache in {folder} cannot be written ({error}).")
