"""The conclusion about results that are NaN on both sides."""

from optap_plugins.analysis.comparison.distance import pieces
from optap_plugins.analysis.comparison.verdict import Verdict


def check_nans(verdict: Verdict) -> None:
    """A NaN on both sides is no difference, and no sign that the two compute the same."""
    tape = verdict.case.ours.tape
    outputs = (tape.untapped or tape.tapped).outputs
    counts = {}
    for name in verdict.case.outputs:
        if name in outputs and tape.values[outputs[name]].is_float and tape.has_plain([outputs[name]]):
            tensor = tape.store.get(outputs[name])
            counts[name] = int(sum(part.isnan().sum() for (part,) in pieces(tensor))), tensor.numel()
    if (first := next((name for name, (nans, _) in counts.items() if nans), None)) is None:
        return
    if all(nans == size for nans, size in counts.values()):
        verdict.unknown = verdict.unknown or (
            "The results of the reference are all NaN, so they cannot be judged. "
            "Find the cause with find_nan or `optap nan` first."
        )
    else:
        nans, size = counts[first]
        verdict.notes.append(
            f"{nans:,} of the {size:,} elements of the reference's result {first} are NaN. "
            "The verdict covers the others."
        )
