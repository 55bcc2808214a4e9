"""The shortcuts that rankings take on large inputs, against the plain way."""

import numpy as np
import pytest

from mlflow_conformal.ranking.cross import CrossRanking
from mlflow_conformal.ranking.integrals import crps_of_points
from mlflow_conformal.ranking.segments import Segments
from mlflow_conformal.ranking.split import Placement


@pytest.mark.parametrize("bounds", [(-np.inf, np.inf), (-0.5, 3)])
@pytest.mark.parametrize("shape", ["normal", "heavy", "tied"])
def test_long_folds_keep_their_mean_and_crps(shape, bounds):
    rng = np.random.default_rng(0)
    draws = rng.standard_t(2, 12_000) if shape == "heavy" else rng.normal(size=12_000)
    scores, y = np.split(draws.round() if shape == "tied" else draws, [-60])
    codes = (np.arange(len(scores)) < 50).astype(int)  # One category is short, and one is empty.
    ranking = CrossRanking(scores, codes, 3, rng.integers(4, size=len(scores)))
    center, unit = rng.normal(0, 0.3, (60, 4)), rng.uniform(0.8, 1.2, (60, 4))
    rows = Placement(np.arange(60) % 3)
    means = ranking.mean(center, unit, bounds, rows)
    crps = ranking.crps(center, unit, y, bounds, rows)
    assert np.isnan([means[2::3], crps[2::3]]).all()
    for row in np.flatnonzero(rows.codes < 2):
        points = ranking.points(center, unit, row, row % 3).clip(*bounds)
        assert means[row] == pytest.approx(points.mean(), abs=1e-3 if bounds[1] == 3 else 1e-12)
        assert crps[row] == pytest.approx(crps_of_points(points, y[row]), rel=2e-3)


def test_a_huge_matrix_is_counted_as_its_pieces_are():
    rng = np.random.default_rng(0)
    codes = 1 + rng.geometric(0.01, 5000)  # The first categories and many later ones are empty.
    segments = Segments.of(rng.normal(size=5000).round(1), codes)
    asked, columns = rng.normal(size=(1000, 500)).round(1), np.arange(-1, 499)[None]
    asked[0], asked[1] = -np.inf, np.inf
    halves = [segments.count(half, columns, "right") for half in np.split(asked, 2)]
    assert np.array_equal(segments.count(asked, columns, "right"), np.vstack(halves))
