"""Find the tensors of token ids and other indices in a run whose records have no dtype."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from optap_plugins.features.stats.magnitudes import op_of
from optap_plugins.features.stats.operators import holds_indices, may_hold_integers
from optap_plugins.report import Column


def integer_operators(pairs: Iterable[tuple[Column, Column]]) -> Iterator[tuple[Column, int]]:
    """Each column of magnitudes with the number of an operator whose tensor in it holds integers.

    A pair has a table's magnitudes, and those of its records that show no fraction.
    """
    indices: set[tuple[int, float]] = set()
    doubtful = []
    for column, whole in pairs:
        with np.errstate(invalid="ignore"):
            has_fraction = column.points["operator"][~(column.points["value"] % 1 == 0)]
        points = whole.points[~np.isin(whole.points["operator"], has_fraction)]
        points = points[np.argsort(points["operator"], kind="stable")]
        for curve in np.split(points, np.flatnonzero(np.diff(points["operator"])) + 1) if len(points) else ():
            record = whole.record(curve[0])
            op, tensor = op_of(record), record.get("tensor", "")
            pairs_of_curve = set(curve[["step", "value"]].tolist())
            is_either = may_hold_integers(op, tensor)
            if holds_indices(op, tensor) or (is_either and not _is_whole_in_16_bits(curve["value"])):
                indices |= pairs_of_curve
                yield column, int(curve["operator"][0])
            elif is_either:
                doubtful.append((column, int(curve["operator"][0]), pairs_of_curve))
    # What has the very extremes of a tensor of indices, step by step, is a view or a copy of it.
    yield from ((column, operator) for column, operator, curve in doubtful if curve <= indices)


def _is_whole_in_16_bits(sizes: NDArray[np.float64]) -> bool:
    """Whether a float's few digits explain that all are whole, as they do from 128 on in bfloat16."""
    wide = torch.from_numpy(sizes.copy())
    types = (torch.bfloat16, torch.float16, torch.float32)
    return any(bool(((wide.to(one) == wide) & (wide >= 1 / torch.finfo(one).eps)).all()) for one in types)
