"""Thin a column of points so that its spikes stay.

Points fall into the cells of a grid, and each cell keeps its lowest, its highest, its first NaN and its
first infinity. What is kept is a real record's value at its real step, never an average. Cells only ever
double, so thinning a thinned column gives what thinning all its points at once would.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np
from numpy.typing import NDArray

POINT = np.dtype([("operator", "i4"), ("variant", "i4"), ("step", "i8"), ("value", "f8")])
Points: TypeAlias = NDArray[Any]

_FEWEST_BUCKETS = 16  # below this, a curve says less than the extremes over ranks do
_FEWEST_POINTS = 16  # the coarsest grid can always reach this


@attrs.frozen
class Grid:
    """The size of the cells by which `thin` has thinned a column. The page's captions tell it."""

    steps: int = 0
    """0 while every point is kept."""
    all_variants: bool = False
    """Whether it spans the ranks, visits and outputs of an operator."""
    operators: int = 1


def fair_share(sizes: Sequence[int], budget: int) -> int:
    """The largest size to which the columns must be cut to fit `budget` together."""
    for done, size in enumerate(sorted(sizes)):
        share = budget // (len(sizes) - done)
        if size > share:
            return max(share, _FEWEST_POINTS)
        budget -= size
    return max(sizes, default=0)


def thin(points: Points, grid: Grid, most: int) -> tuple[Points, Grid]:
    """At most `most` points, on the finest grid that allows it and is no finer than `grid`."""
    if not grid.steps and len(points) <= most:
        return points, grid
    grid = attrs.evolve(grid, steps=grid.steps or 1)
    span = int(points["step"].max()) - int(points["step"].min())
    while True:
        lanes = (points["operator"] // grid.operators).astype(np.int64) << 32
        if not grid.all_variants:
            lanes |= points["variant"]
        order = np.lexsort((points["step"], lanes))
        points, new_lane = points[order], changes(lanes[order])
        # Decide this before the steps are made coarser in vain.
        is_crowded = min(len(points), 2 * _FEWEST_BUCKETS * int(new_lane.sum())) > most
        if is_crowded and not grid.all_variants:
            grid = attrs.evolve(grid, all_variants=True)
            continue
        steps = np.ascontiguousarray(points["step"])
        while True:
            new_cell = new_lane | changes(steps // grid.steps)
            # Counting cells is much cheaper than finding their extremes.
            fits = min(len(points), 2 * int(new_cell.sum())) <= most
            if fits or not _widens(grid, span):
                break
            grid = attrs.evolve(grid, steps=2 * grid.steps)
        points = points[_extremes(np.ascontiguousarray(points["value"]), new_cell, new_lane)]
        if len(points) <= most:
            return points, grid
        if _widens(grid, span):
            grid = attrs.evolve(grid, steps=2 * grid.steps)
        elif not grid.all_variants:
            grid = attrs.evolve(grid, all_variants=True)
        else:
            grid = attrs.evolve(grid, operators=2 * grid.operators)


def changes(keys: NDArray[Any]) -> NDArray[np.bool_]:
    """True at the first of each run of equal keys."""
    new = np.ones(len(keys), dtype=bool)
    new[1:] = keys[1:] != keys[:-1]
    return new


def _widens(grid: Grid, span: int) -> bool:
    return span // grid.steps >= (1 if grid.all_variants else _FEWEST_BUCKETS)


def _extremes(
    values: NDArray[np.float64], new_cell: NDArray[np.bool_], new_lane: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    starts, cells = np.flatnonzero(new_cell), np.cumsum(new_cell) - 1
    finite = np.where(np.isfinite(values), values, np.nan)
    keep = new_lane | np.roll(new_lane, -1)  # the first and the last point of each curve
    ends = (finite == end.reduceat(finite, starts)[cells] for end in (np.fmin, np.fmax))
    for wanted in (*ends, np.isnan(values), np.isinf(values)):
        found = np.flatnonzero(wanted)
        keep[found[changes(cells[found])]] = True
    return keep
