"""The conclusion of the strict mode, which allows no rounding."""

import attrs

from optap_plugins.analysis.comparison.checks.causes import Cause
from optap_plugins.analysis.comparison.checks.suspects import suspect_of_passed
from optap_plugins.analysis.comparison.verdict import Verdict


def find_first_bit(verdict: Verdict) -> None:
    """In strict mode, any difference is a fault, and the first is the culprit."""
    if not any(verdict.real_errors.values()):
        return
    forward = [(it, it.error, it.judgement, "forward") for it in verdict.case.checks]
    backward = [(it.forward, it.error, it.judgement, "backward") for it in verdict.case.backward]
    for check, error, judgement, phase in (*forward, *backward):
        if error is not None and not (error.max_abs or error.mismatches):
            continue
        if (suspect := suspect_of_passed(check)) and verdict.case.settings.selects(suspect.call):
            cause = Cause(
                "bits", "It is the first whose results are not those of the reference, bit for bit."
            )
            verdict.suspects = [attrs.evolve(suspect, cause=cause, judgement=judgement, phase=phase)]  # type: ignore[arg-type]
            return
    verdict.hidden = True
