import collections
import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from optap_plugins.report.thinning import POINT, Grid, fair_share, thin


def noise(operators, variants, steps, seed):
    random = np.random.default_rng(seed)
    points = np.zeros(operators * variants * steps, POINT)
    step, points["operator"], points["variant"] = np.indices((steps, operators, variants)).reshape(3, -1)
    points["step"] = 7 * step + 3
    points["value"] = random.standard_cauchy(len(points))
    for special in (math.nan, math.inf, -math.inf):
        points["value"][random.random(len(points)) < 0.01] = special
    return points


def extremes(points, grid):
    cells = collections.defaultdict(list)
    for operator, variant, step, value in points.tolist():
        place = operator // grid.operators, None if grid.all_variants else variant, step // (grid.steps or 1)
        cells[place].append(value)
    return {
        place: (
            min(filter(math.isfinite, values), default=None),
            max(filter(math.isfinite, values), default=None),
            any(map(math.isnan, values)),
            any(map(math.isinf, values)),
        )
        for place, values in cells.items()
    }


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 30), st.integers(1, 5), st.integers(1, 80), st.integers(16, 2000), st.integers(1, 4))
def test_each_cell_keeps_its_extremes_however_often_it_is_thinned(operators, variants, steps, most, rounds):
    points = noise(operators, variants, steps, seed=most)
    kept, grid = points[:0], Grid()
    for part in np.array_split(points, min(rounds, len(points))):
        kept, grid = thin(np.concatenate([kept, part]), grid, most)
    assert len(kept) <= most
    assert extremes(kept, grid) == extremes(points, grid)
    assert set(map(repr, kept.tolist())) <= set(map(repr, points.tolist()))


def test_a_curve_keeps_its_first_and_last_step():
    kept, grid = thin(noise(3, 1, 1000, seed=0), Grid(), 300)
    assert grid.operators == 1
    for operator in range(3):
        steps = kept["step"][kept["operator"] == operator]
        assert (steps.min(), steps.max()) == (3, 7 * 999 + 3)


def test_many_ranks_merge_before_steps_or_operators_do():
    _, grid = thin(noise(5, 100, 20, seed=0), Grid(), 500)
    assert grid == Grid(steps=1, all_variants=True, operators=1)


def test_small_columns_leave_their_room_to_large_ones():
    assert fair_share([100, 5000, 200, 9000], 2300) == 1000
    assert fair_share([100, 200], 2300) == 200
