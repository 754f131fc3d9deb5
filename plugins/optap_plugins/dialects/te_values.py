"""The values of a Transformer Engine config, each with its place for messages."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import attrs

import optap

SCHEDULE_KEYS = ("freq", "start_step", "end_step", "start_end_list")


@attrs.frozen
class Value:
    """One value of a Transformer Engine config, with the keys that lead to it.

    The dialect reads the whole config through these, so that each error and warning can name its line.
    `locate` turns keys into that place, and `notices` collects the warnings of the whole config.
    """

    data: Any
    keys: tuple[str | int, ...]
    locate: Callable[..., str]
    notices: list[str]

    @property
    def name(self) -> str:
        return next(key for key in reversed(self.keys) if isinstance(key, str))

    @property
    def where(self) -> str:
        return self.locate(*self.keys)

    def error(self, message: str) -> optap.ConfigError:
        return optap.ConfigError(f"{self.where}: {message}")

    def notice(self, message: str) -> None:
        self.notices.append(f"{self.where}: {message}")

    def ignore(self, word: str, what: str, known: Iterable[str]) -> None:
        self.notice(f"{word!r} is no {what} that optap knows, and is ignored.{optap.suggest(word, known)}")

    def fields(self) -> dict[str, Self]:
        """The values of a mapping, without the nulls. In a schedule, null asks for the default."""
        if not isinstance(self.data, Mapping):
            raise self.error(f"{self.name!r} takes a mapping, not {self.data!r:.80}.")
        fields = {}
        for key, item in self.data.items():
            value = type(self)(item, (*self.keys, str(key)), self.locate, self.notices)
            if item is not None or key in SCHEDULE_KEYS:
                fields[value.name] = value
            else:
                value.notice(f"{key!r} has no value, and is ignored.")
        return fields

    def items(self) -> list[Self]:
        """The items of a list, or the bare value."""
        if not isinstance(self.data, list | tuple):
            return [self]
        return [
            type(self)(item, (*self.keys, index), self.locate, self.notices)
            for index, item in enumerate(self.data)
        ]

    def text(self) -> str:
        if not isinstance(self.data, str):
            raise self.error(f"{self.name!r} takes a string, not {self.data!r:.80}. Put it in quotes.")
        return self.data

    def flag(self) -> bool:
        if not isinstance(self.data, bool):
            raise self.error(f"{self.name!r} takes True or False, not {self.data!r:.80}.")
        return self.data

    def number(self, least: int) -> int:
        if type(self.data) is not int or self.data < least:
            raise self.error(f"{self.name!r} takes a whole number from {least}, not {self.data!r:.80}.")
        return self.data

    @property
    def is_disabled(self) -> bool:
        return isinstance(self.data, Mapping) and self.data.get("enabled") is False

    def enabled_fields(self) -> dict[str, Self]:
        """The other fields of a section or a feature that is not disabled."""
        fields = self.fields()
        if "enabled" not in fields:
            raise self.error(f"{self.name!r} needs 'enabled: True' or 'enabled: False'.")
        fields.pop("enabled").flag()
        return fields
