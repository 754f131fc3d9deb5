"""YAML to plain data, built from the parser's events: no tag runs, and the limits hold from the start."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from optap import ConfigError
from optap.provisional import MAX_DEPTH, MAX_VALUES, TOO_DEEP, TOO_MANY, Keys, SourceMap

# Numbers as in YAML 1.2, where 1e-3 is one, 010 is ten and 1:30 is text. Booleans as in 1.1.
_INT = re.compile(r"[-+]?[0-9]{1,100}(_[0-9]{1,100}){0,30}")
_BASED = re.compile(r"0x[0-9a-fA-F]{1,100}|0o[0-7]{1,100}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(_[0-9]+)*(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_WORDS: dict[str, Any] = {
    **dict.fromkeys(("", "~", "null")),
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **{word: float(word.replace(".", "")) for word in (".inf", "+.inf", "-.inf", ".nan")},
}
_STANDARD = "tag:yaml.org,2002:"
_TAGS = {None, "!", *(_STANDARD + name for name in ("str", "int", "float", "bool", "null", "seq", "map"))}


def _scalar(text: str) -> Any:
    if _INT.fullmatch(text):
        return int(text)
    if _BASED.fullmatch(text):
        return int(text, 0)
    return float(text) if _FLOAT.fullmatch(text) else _WORDS.get(text.lower(), text)


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


class _Builder:
    """Builds plain data from the YAML parser's events, for `parse`, and notes the line of each value."""

    def __init__(self, events: Iterator[Any], source_map: SourceMap) -> None:
        self.events = events
        self.source_map = source_map
        self.anchors: dict[str, tuple[Any, Keys]] = {}
        self.left = MAX_VALUES

    def refuse(self, event: Any, message: str) -> ConfigError:
        return self.source_map.error(_line(event), message)

    def spend(self, event: Any, keys: Keys) -> None:
        self.left -= 1
        if self.left < 0 or len(keys) > MAX_DEPTH:
            raise self.refuse(event, TOO_MANY if self.left < 0 else TOO_DEEP)

    def until(self, end: type) -> Iterator[Any]:
        while not isinstance(event := next(self.events), end):
            yield event

    def value(self, event: Any, keys: Keys) -> Any:
        self.spend(event, keys)
        self.source_map.lines.setdefault(keys, _line(event))
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self.refuse(
                    event, f"*{event.anchor} names no finished anchor. If it is a selector, put it in quotes."
                )
            return self.repeat(event, *self.anchors[event.anchor], keys)
        if event.tag not in _TAGS:
            raise self.refuse(
                event, f"the tag {event.tag.replace(_STANDARD, '!!')} is not allowed in a config."
            )
        value: Any
        if isinstance(event, yaml.SequenceStartEvent):
            value = [self.value(item, (*keys, n)) for n, item in enumerate(self.until(yaml.SequenceEndEvent))]
        elif isinstance(event, yaml.MappingStartEvent):
            value = self.mapping(keys)
        else:
            is_text = event.tag in ("!", _STANDARD + "str") or (event.tag is None and bool(event.style))
            value = event.value if is_text else _scalar(event.value)
            if isinstance(value, int | float):
                self.source_map.spellings[keys] = event.value
        if event.anchor:
            self.anchors[event.anchor] = value, keys
        return value

    def repeat(self, event: Any, value: Any, old: Keys, new: Keys) -> Any:
        """A copy of `value` at other keys, which keeps its lines."""
        self.spend(event, new)
        if old in self.source_map.lines:
            self.source_map.lines.setdefault(new, self.source_map.lines[old])
        if old in self.source_map.spellings:
            self.source_map.spellings[new] = self.source_map.spellings[old]
        if isinstance(value, dict):
            return {key: self.repeat(event, item, (*old, key), (*new, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [self.repeat(event, item, (*old, n), (*new, n)) for n, item in enumerate(value)]
        return value

    def mapping(self, keys: Keys) -> dict[str, Any]:
        result: dict[str, Any] = {}
        merge = None
        for event in self.until(yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent) or event.tag not in _TAGS:
                raise self.refuse(event, "a key must be a word.")
            key = event.value
            if key in result:
                raise self.refuse(
                    event, f"{key!r} is given twice; first at {self.source_map.where(*keys, key)}."
                )
            self.source_map.lines[*keys, key] = _line(event)
            result[key] = self.value(next(self.events), (*keys, key))
            if key == "<<" and not event.style:
                merge = event
        if merge is not None:
            merged = result.pop("<<")
            for n, base in enumerate(merged if isinstance(merged, list) else [merged]):
                if not isinstance(base, dict):
                    raise self.refuse(merge, "'<<' merges a mapping, or a list of mappings.")
                old = (*keys, "<<", n) if isinstance(merged, list) else (*keys, "<<")
                for key, item in base.items():
                    if key not in result:
                        result[key] = self.repeat(merge, item, (*old, key), (*keys, key))
        return result


def _advice(line: str, column: int) -> str:
    if line.startswith("```"):
        return " Remove the ``` lines around it."
    if "\t" in line[: column + 1]:
        return " Indent with spaces, not tabs."
    if re.search(r"(^|[\s\[,])\*", line[: column + 1]):
        return ' Put a selector that starts with * in quotes: "*/linear".'
    if re.match(r"\s*(\[\[\w+\]\]|\w+ *=)", line):
        return " If this is TOML, end the file's name in .toml."
    return ""


def parse(text: str, source_map: SourceMap) -> Any:
    """The one document in `text`, or None. Its lines are added to `source_map`."""
    builder = _Builder(yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)), source_map)
    data = None
    try:
        for event in builder.events:
            if isinstance(event, yaml.NodeEvent) and (document := builder.value(event, ())) is not None:
                if data is not None:
                    raise builder.refuse(
                        event, "a second document starts here. A config is one: remove '---'."
                    )
                data = document
    except yaml.MarkedYAMLError as error:
        lines = text.split("\n")
        mark, context = error.problem_mark, error.context_mark
        line, column = (min(mark.line, len(lines) - 1), mark.column) if mark else (0, 0)
        within = (
            f" ({error.context} from line {context.line + 1})" if context and context.line != line else ""
        )
        message = f"not valid YAML: {error.problem}{within}.{_advice(lines[line], column)}"
        raise source_map.error(line + 1, message) from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{source_map.file}: not valid YAML: {str(error).splitlines()[0]}.") from None
    return data
