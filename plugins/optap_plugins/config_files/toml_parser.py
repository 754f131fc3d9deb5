"""TOML to plain data. tomllib keeps no lines, so a pass over the tokens finds them."""

import re
import tomllib
from collections.abc import Iterator
from typing import Any

from optap import ConfigError
from optap.provisional import MAX_DEPTH, TOO_DEEP, Keys, SourceMap

_TOKEN = re.compile(
    r'''\#[^\n]*
    | """(?:\\.|[^\\])*?(?:"{3,5}|\\?\Z) | \'{3}.*?(?:\'{3,5}|\Z)
    | "(?:\\.|[^"\\\n])*"? | '[^'\n]*'?
    | [^\s\[\]{}=,.\#"']+ | [\[\]{}=,.\n]''',
    re.VERBOSE | re.DOTALL,
)


def _tokens(text: str) -> Iterator[tuple[str, int]]:
    line = 1
    for match in _TOKEN.finditer(text):
        if not match[0].startswith("#"):
            yield match[0], line
        line += match[0].count("\n")


def _locate(text: str, source_map: SourceMap) -> None:
    """Note the line of every key and item. It runs first, so that tomllib never sees deep nesting."""
    table: Keys = ()
    latest: dict[Keys, int] = {}  # for each [[array]], the number of its latest table
    enclosing: list[tuple[str, Keys]] = []  # the open brackets, each with the keys at its opening
    keys: Keys = ()
    state = "key"  # or: header, array header, value, rest
    for token, line in _tokens(text):
        if token == "\n":
            if not enclosing:
                keys, state = table, "key"
            continue
        if state == "key" and token == "[" and not enclosing:
            keys, state = (), "header"
        elif state == "header" and token == "[":
            state = "array header"
        elif state.endswith("header") and token == "]":
            if state == "array header":
                latest[keys] = latest.get(keys, -1) + 1
                keys = (*keys, latest[keys])
            source_map.lines[keys] = line
            table, state = keys, "rest"
        elif token in ("]", "}"):
            keys, state = enclosing.pop()[1] if enclosing else keys, "rest"
        elif token == "," and enclosing:
            bracket, outer = enclosing[-1]
            in_array = bracket == "[" and isinstance(keys[-1], int)
            keys, state = ((*outer, int(keys[-1]) + 1), "value") if in_array else (outer, "key")
        elif token == "=":
            state = "value"
        elif state == "value":
            source_map.lines.setdefault(keys, line)
            state = "rest"
            if token in ("[", "{"):
                enclosing.append((token, keys))
                keys, state = ((*keys, 0), "value") if token == "[" else (keys, "key")
        elif state != "rest" and token != ".":
            keys = (*keys, *([latest[keys]] if keys in latest else []), token.strip("\"'"))
            source_map.lines.setdefault(keys, line)
        if max(len(keys), len(enclosing)) > MAX_DEPTH:
            raise source_map.error(line, TOO_DEEP)


def parse(text: str, source_map: SourceMap) -> Any:
    """The document in `text`, or None. Its lines are added to `source_map`."""
    _locate(text, source_map)
    try:
        return tomllib.loads(text) or None
    except (ValueError, RecursionError) as error:
        found = re.fullmatch(r"(.*) \(at (?:line (\d+), column \d+|end of document)\)", str(error), re.DOTALL)
        if found is None:
            raise ConfigError(f"{source_map.file}: not valid TOML: {error}.") from None
        problem = "a key is given twice" if found[1].startswith("Cannot overwrite") else found[1]
        raise source_map.error(int(found[2] or text.count("\n") + 1), f"not valid TOML: {problem}.") from None
