"""Read the text of a config file, however its editor has encoded it."""

import codecs
import re
from pathlib import Path

from optap import ConfigError, suggest
from optap.provisional import SourceMap

MAX_BYTES = 1 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def _decode(data: bytes) -> str:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    if encoding is None and b"\0" in data[:2]:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        return data.decode(encoding or "utf-8-sig")
    except UnicodeDecodeError:
        if encoding:
            raise
    # An older Windows editor's code page. A wrong guess can spoil only letters outside ASCII.
    return data.decode("cp1252")


def _bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        beside = [str(other) for end in ("*.y*ml", "*.toml") for other in path.parent.glob(end)]
        raise ConfigError(f"There is no config file {path}.{suggest(str(path), beside)}") from None
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"{str(path)[:200]}: cannot be read: {getattr(error, 'strerror', error)}."
        ) from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path}: over 1 MB, which is too large for a config.")
    return data


def read_text(path: Path, source_map: SourceMap) -> str:
    """The text, with plain newlines and spaces."""
    try:
        text = re.sub(r"\r\r?\n|\r", "\n", _decode(_bytes(path)).rstrip("\x1a"))
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: not a text file. Save it as UTF-8.") from None
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # from text that was copied off a web page
    if control := re.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f]", text):
        line = text.count("\n", 0, control.start()) + 1
        raise source_map.error(line, f"holds the control character {control[0]!r}. A config is plain text.")
    return text
