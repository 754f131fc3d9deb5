"""Read the text of a config file, however its editor has encoded it."""

import re
from pathlib import Path

from optap import ConfigError, suggest
from optap.provisional import SourceMap
from optap_plugins.text_files import decode

MAX_BYTES = 1 << 20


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
        text = re.sub(r"\r\r?\n|\r", "\n", decode(_bytes(path))[0].rstrip("\x1a"))
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: not a text file. Save it as UTF-8.") from None
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # from text that was copied off a web page
    if control := re.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f]", text):
        line = text.count("\n", 0, control.start()) + 1
        raise source_map.error(line, f"holds the control character {control[0]!r}. A config is plain text.")
    return text
