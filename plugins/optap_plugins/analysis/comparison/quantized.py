"""What really quantized layers change in a verdict, and what is said of them."""

from collections import Counter
from collections.abc import Iterator

from optap_plugins.analysis.comparison.case import Case
from optap_plugins.analysis.comparison.checks.causes import Cause
from optap_plugins.analysis.comparison.checks.suspects import Suspect
from optap_plugins.analysis.comparison.runs.tape import TapeCall

_MOST_NAMED = 3


def explained_by_formats(case: Case) -> list[Suspect]:
    """The healthy quantized layers, as suspects that a repair can take out of the error."""
    quantization = case.review.quantization
    return [
        Suspect(quantization.call_of(calls[-1].layer), Cause("weight", ""), [check], check.judgement)
        for check, calls in case.review.healthy.items()
    ]


def share_of_formats(case: Case) -> float:
    """To first order, the part of the results' error that formats make, where no fault is left."""
    formats = sum(abs(check.judgement.effect) for check in case.review.healthy)
    total = sum(abs(check.judgement.effect) for check in case.checks if not check.judgement.failure)
    if case.review.faults:
        # Differences that make up for each other, as AWQ's scales do, leave the error of the format.
        left = abs(sum(check.judgement.effect for check in case.checks if check.judgement.failure))
        formats, total = formats + left, total + left
    return formats / total if total else 0.0


def formats_by_call(case: Case) -> dict[TapeCall, str]:
    """The format of each healthy quantized call of the candidate, in words."""
    quantization = case.review.quantization
    calls = (it for calls in case.review.healthy.values() for it in calls)
    return {quantization.call_of(it.layer): it.layer.weight.describe(it.format) for it in calls}


def unread_sentence(unread: list[Suspect]) -> str:
    first = unread[0]
    more = f" and {len(unread) - 1:,} more" if len(unread) > 1 else ""
    own = max((it.judgement.own.rel_l2 for it in unread if it.judgement.own), default=0.0)
    return (
        f"{first.call.address}{more} may differ only by quantization, with own errors up to {own:.1e}: "
        f"{first.cause.detail}. Pass the own error that the format should make as tolerance=, or compare "
        "with a reference that has the dequantized weights."
    )


def notes(case: Case) -> Iterator[str]:
    counts = Counter(formats_by_call(case).values())
    for format, count in counts.most_common(_MOST_NAMED):
        subject = f"{count:,} calls have their weights" if count > 1 else "1 call has its weight"
        yield f"{subject} in {format}. The error that this format explains counts as rounding."
    if len(counts) > _MOST_NAMED:
        yield f"The detail of each row names its format: there are {len(counts):,}."
