"""Whether two runs saw the same data, however they split, ordered, repeated and padded it."""

from fractions import Fraction

from optap_plugins.analysis.diffing.gaps import activation_gap, gap_of, limit_of, shared_halves
from optap_plugins.features.record.sketch import Sketch, mixed


def repeats_of(a: Sketch, b: Sketch) -> Fraction | None:
    """How often `b` holds the data of `a`, as when each tensor-parallel rank gets all of it."""
    ratio = Fraction(b.count, a.count)
    if 1 not in ratio.as_integer_ratio():
        return None
    if a.bag is not None and b.bag is not None:
        if (a.bag[0] * ratio.numerator - b.bag[0] * ratio.denominator) % 2**64:
            return None
        if a.shape != b.shape or None in a.shape[1:]:
            return ratio
    gap = gap_of(a, b, shared_halves(a, b), 1 / float(ratio), 1 / float(ratio))
    return (
        ratio
        if gap is not None
        and gap.size <= limit_of(0)
        and (gap.is_exact or a.bag is None or a.dtype != b.dtype)
        else None
    )


def is_padded(a: Sketch, b: Sketch) -> bool:
    """Whether one is the other with more of a single value. For floats that must be zero."""
    if not (more := b.count - a.count):
        return False
    if a.bag is None or b.bag is None:
        gap = activation_gap(a, b)
        return gap is not None and gap.size <= limit_of(0) and abs(a.norm - b.norm) <= limit_of(0) * a.norm
    pad, rest = divmod(b.bag[1] - a.bag[1], more)
    return not rest and not (b.bag[0] - a.bag[0] - more * mixed(pad)) % 2**64


def is_same_data(a: Sketch, b: Sketch) -> bool:
    return repeats_of(a, b) is not None or is_padded(a, b)
