"""A plan's verdict as a finding, for `TunePlan.conclusions` and for the report."""

from collections.abc import Mapping, Sequence
from typing import Any

from optap import Finding
from optap.provisional import Level
from optap_plugins.analysis.tuning.plan_data import narrowest_words
from optap_plugins.wording import listed

_MOST_NAMED = 8


def verdict_words(verdict: Mapping[str, Any]) -> str:
    """The verdict, with the plan's cost and with the warning that it is untested, where those apply."""
    sentences = [verdict["verdict"]]
    bits = verdict.get("bits")
    if bits is not None and verdict["met"] and " bits on average" not in verdict["verdict"]:
        sentences.append(f"The plan takes {bits:.2f} bits for each element on average.")
    if verdict["met"] and verdict["holdout"] is None:
        sentences.append("No batch was held out, so the plan may fit the tuning batches alone.")
    return " ".join(sentences)


def conclusion(verdict: Mapping[str, Any], ranking: Sequence[Mapping[str, Any]]) -> Finding:
    """`verdict` is the values of the verdict's record. `ranking` has each operator's, with its address."""
    met = verdict["met"]
    kept = [one["address"] for one in ranking if one["format"] is None]
    named: list[str] = []
    kind, start = "precision_plan", ""
    if met and kept:
        kind, named = "operators_to_keep", kept[:_MOST_NAMED]
        start = f"Keep {listed(kept, _MOST_NAMED)} in high precision. "
    elif ranking:
        named = [ranking[0]["address"]]
        narrowest = narrowest_words(verdict["formats"], verdict.get("target")).replace("the ", "The ")
        start = f"{narrowest} does the most harm at {named[0]} ({ranking[0]['why']}). "
    falls_short = met is False or verdict["holdout_met"] is False
    is_unconfirmed = bool(met) and verdict["holdout"] is None
    level: Level = "warning" if falls_short or is_unconfirmed else "note" if met is None else "fine"
    return Finding(
        kind if met else "most_harmed",
        f"{start}{verdict_words(verdict)}",
        level=level,
        address=named[0] if named else None,
        related=named[1:],
        feature="tune",
    )
