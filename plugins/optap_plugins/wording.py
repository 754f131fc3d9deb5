"""Numbers and places in words, for findings and report sections."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

GRAPH_NOT_CHECKED = (
    "A CUDA graph was captured, and optap cannot see its replays. To check those steps, run them without it."
)


def figure(value: float | None) -> str:
    """Three digits, or a whole number from a thousand up."""
    if value is None:
        return "-"
    if math.isnan(value):
        return "NaN"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"


def count(number: int, noun: str) -> str:
    """``1 step``, ``2,000 steps``."""
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('ss') else 's'}"


def listed(names: Sequence[str], most: int) -> str:
    """``a, b and c``, or for more than `most` names ``a, b and 7 more``."""
    parts = [*names[:most], *[f"{len(names) - most:,} more"] * (len(names) > most)]
    return " and ".join(filter(None, (", ".join(parts[:-1]), *parts[-1:])))


def variant_words(record: Mapping[str, Any]) -> str:
    """What tells a record from others of its operator and step, as in ``visit 1, rank 3``."""
    names = (name for name in ("visit", "output", "rank") if record.get(name) is not None)
    return ", ".join(f"{name} {record[name]}" for name in names)


def variant_suffix(record: Mapping[str, Any]) -> str:
    """`variant_words` in brackets, to follow an address; empty if there are none."""
    return f" ({words})" if (words := variant_words(record)) else ""


def optional_number(value: Any) -> float | None:
    """A stored value as a float. It raises for one that is neither a number nor None."""
    return None if value is None else float(value)
