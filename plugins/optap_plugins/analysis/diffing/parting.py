"""`Parting`: the place at which two runs part, or from which they cannot be judged."""

from typing import Literal, TypeAlias

import attrs

from optap_plugins.features.record.stored import Node, Parameter

Phase: TypeAlias = Literal["weights", "data", "forward", "backward", "gradients", "update"]
PHASES: tuple[Phase, ...] = ("weights", "data", "forward", "backward", "gradients", "update")


@attrs.frozen(kw_only=True)
class Parting:
    """What the checks of one update return. `diff` makes its result of the first."""

    phase: Phase
    cause: str
    """In whole sentences."""
    theirs: Node | Parameter | None = None
    """The candidate's call, tensor or parameter."""
    ours: Node | Parameter | None = None
    source: str | None = None
    distance: float | None = None
    limit: float | None = None
    ranks: tuple[int, ...] = ()
    verdict: Literal["differs", "unknown", "drifted"] = "differs"
    """``unknown``: there is a difference that may be no fault. ``drifted``: rounding has grown too large."""
    remedy: str = ""
    """Options of ``optap record`` with which to record both runs again."""


def times(ratio: float) -> str:
    """``2.00``, or as many digits as it takes to show that `ratio` is not 1."""
    if not 0.1 <= ratio < 1000:
        return f"{ratio:.3g}"
    digits = next((digits for digits in (2, 3, 4, 5) if abs(ratio - 1) >= 5 * 10.0**-digits), 6)
    return f"{ratio:.{digits}f}"


def alone(ranks: tuple[int, ...]) -> str:
    """A sentence to follow another; empty if the ranks are not known."""
    if not ranks:
        return ""
    return f" That is so on rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))} alone."
