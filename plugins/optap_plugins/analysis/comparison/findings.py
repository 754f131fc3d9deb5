"""A comparison's verdict as a finding, for `Comparison.conclusions` and for the report."""

from collections.abc import Mapping
from typing import Any

import attrs

from optap import Finding
from optap_plugins.analysis.comparison.display import repair_sentence
from optap_plugins.analysis.comparison.rows import Repair
from optap_plugins.wording import count, figure, optional_number


def relative_error(distance: Any) -> float | None:
    """The relative L2 error of a stored distance."""
    return None if distance is None else optional_number(distance["rel_l2"])


def sides(verdict: Mapping[str, Any]) -> str:
    return f"Reference: {verdict['reference']}. Candidate: {verdict['candidate']}."


def repair_words(verdict: Mapping[str, Any]) -> str:
    """What repairing the culprit did. Empty if that was not tried, as in the records of earlier releases."""
    if not (repair := verdict.get("repair")):
        return ""
    known = {name: repair[name] for name in attrs.fields_dict(Repair) if name in repair}
    return repair_sentence(Repair(**known), verdict.get("confirmed"))


def conclusion(verdict: Mapping[str, Any], suspects: int) -> Finding:
    """`verdict` is the values of the verdict's record, and `suspects` the number of suspect rows."""
    if not (row := verdict["finding"]):
        return Finding(
            "no_verdict" if verdict.get("outcome") == "unknown" else "no_culprit",
            f"{verdict['summary']} {sides(verdict)}",
            level="fine" if verdict["ok"] else "warning",
            title="Comparison",
            feature="compare",
        )
    when = [f"visit {row['visit']}"] * bool(row["visit"]) + ["backward"] * (row["phase"] == "backward")
    place = f"{row['address']} ({', '.join(when)})" if when else row["address"]
    sentences = [f"The candidate departs from the reference at {place}.", row["detail"]]
    own, explained = relative_error(row["own"]), optional_number(row["explained"])
    if own and explained and own > explained:
        sentences.append(f"Its own error is {figure(own)}, where rounding explains {figure(explained)}.")
    if repaired := repair_words(verdict):
        sentences.append(repaired)
    if suspects > 1:
        sentences.append(f"Also suspect: {count(suspects - 1, 'other call')}.")
    return Finding(
        "culprit",
        " ".join(filter(None, sentences)),
        level="fault",
        advice=row["advice"],
        address=row["address"],
        visit=row["visit"] or None,
        source=row.get("source"),
        feature="compare",
    )
