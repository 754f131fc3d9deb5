"""Find each weight of the reference among the candidate's by its values, and say how two weights differ."""

import math
from collections import defaultdict

import torch

from optap_plugins.analysis.comparison.distance import (
    agreed,
    pieces,
    sample_of,
    sorted_elements,
    sums_of,
    widened,
)
from optap_plugins.analysis.comparison.runs.tape import Tape, coarsest, unit
from optap_plugins.capture.tensors import dtype_name


def match_weights(reference: Tape, candidate: Tape) -> dict[int, int]:
    """The candidate's value for each parameter or buffer that is like exactly one of the other side's.

    Weights that all look alike, as those of fresh norms do, are left out.
    """
    samples = [
        {n: sample_of(tape.store.get(n)).cpu() for n in tape.state() if tape.store.has_plain(n)}
        for tape in (reference, candidate)
    ]
    found: dict[int, int] = {}
    dtypes = {it.dtype for side in samples for it in side.values() if it.is_floating_point()}
    for dtype in sorted(dtypes, key=unit):
        alike: dict[object, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for side, tape in enumerate((reference, candidate)):
            for number, sample in samples[side].items():
                if sample.is_floating_point() and len(set(rounded := sample.to(dtype).tolist())) > 1:
                    alike[tape.values[number].shape, tuple(rounded)][side].append(number)
        for ours, theirs in alike.values():
            if len(ours) == len(theirs) == 1:
                found.setdefault(ours[0], theirs[0])
    return found


def is_rearrangement(got: list[torch.Tensor], right: list[torch.Tensor], slack: float = 0.0) -> bool:
    """Whether both hold the same numbers in some order, but for rounding and a relative error of `slack`."""
    if not got or sum(it.numel() for it in got) != sum(it.numel() for it in right):
        return False
    limit = max(unit(coarsest(it.dtype for it in (*got, *right))), slack)
    # Order changes no norm, which spares most of the sorting.
    norms = [math.sqrt(sum(sums_of(it, it).expected for it in side)) for side in (got, right)]
    if abs(norms[0] - norms[1]) > (limit + 1e-5) * norms[1]:
        return False
    sums = sums_of(sorted_elements(got), sorted_elements(right))
    return not sums.lost and sums.errors <= limit**2 * sums.expected


def difference(got: torch.Tensor, right: torch.Tensor) -> str | None:
    """How a weight differs from the reference's by more than rounding, as the rest of a sentence."""
    if got.shape != right.shape:
        return f"has the shape {list(got.shape)}, and the reference's {list(right.shape)}"
    if _is_rounding_of(got, right, got.dtype):
        return None
    dtypes = [it.dtype for it in (got, right) if it.is_floating_point()]
    slack = sum(2 * unit(it) for it in dtypes) + 1e-6 * bool(dtypes)
    least = sum(2 * unit(it) * torch.finfo(it).tiny for it in dtypes)
    count, start, most = 0, 0, (-1.0, 0, 0.0, 0.0)
    for theirs, ours in pieces(got, right):
        a, b = widened(theirs).flatten(), widened(ours, theirs).flatten()
        error = (a - b).abs()
        wrong = ~((error <= slack * b.abs() + least) | agreed(a, b))
        if found := int(wrong.sum()):
            largest, at = error.masked_fill(~wrong, -1).nan_to_num(torch.inf).max(0)
            count, most = (
                count + found,
                max(most, (float(largest), start + int(at), float(a[at]), float(b[at]))),
            )
        start += len(a)
    if not count:
        return None
    for narrow in (torch.bfloat16, torch.float16):
        if got.is_floating_point() and _is_rounding_of(got, right, narrow):
            return f"is the reference's rounded to {dtype_name(narrow)}, and widened again"
    if got.dim() == 2 and got.shape == right.mT.shape and _is_rounding_of(got, right.mT, got.dtype):
        return "is the transpose of the reference's"
    shape = (*got.shape, 2) if got.is_complex() else got.shape
    place = [int(it) for it in torch.unravel_index(torch.tensor(most[1]), shape)] if shape else []
    return (
        f"differs in {count:,} of {start:,} elements, most at {place}: "
        f"{most[2]:.6g} in the candidate and {most[3]:.6g} in the reference"
    )


def _is_rounding_of(got: torch.Tensor, right: torch.Tensor, dtype: torch.dtype) -> bool:
    return all(torch.equal(a, b.to(a.device, dtype).to(a.dtype)) for a, b in pieces(got, right))
