"""The errors and the warning that optap raises."""

import difflib
from collections.abc import Iterable


class OptapError(Exception):
    """Base of every error that optap raises."""


class ConfigError(OptapError, ValueError):
    """A config, a selector or an option is wrong."""


class PluginError(OptapError):
    """A plugin is missing, broken, blocked or ambiguous."""


class OptapWarning(UserWarning):
    """Something that optap cannot see or do, and that would otherwise pass in silence."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of an error message: `` Did you mean 'x'?``, or else the valid words."""
    by_folded = {choice.casefold(): choice for choice in choices}
    if nearest := difflib.get_close_matches(word.casefold(), by_folded, n=1):
        return f" Did you mean {by_folded[nearest[0]]!r}?"
    words = sorted(by_folded.values())
    if not words:
        return ""
    return f" Choose from: {', '.join(words[:30])}{', ...' if len(words) > 30 else '.'}"
