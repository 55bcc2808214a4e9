"""Values that can be worked out by hand, from the nine rows of Boström's tutorial."""

from fractions import Fraction
from math import ceil, floor

import numpy as np
import pandas as pd
import pytest

import mlflow_conformal as mc

Y = [25, 23, 27, 18, 12, 33, 19, 11, 14]
X = pd.DataFrame({"h": [24, 24, 24, 22, 14, 34, 17, 14, 14], "sigma": [1, 2, 3, 3, 2, 1, 2, 3, 1]})
STANDARD = mc.ConformalRegressor(mc.Column("h")).calibrate(X, Y)
NORMALIZED = mc.ConformalRegressor(mc.Column("h"), difficulty=mc.Column("sigma")).calibrate(X, Y)


def exactly(expected):
    return pytest.approx(expected, rel=1e-14, abs=1e-14)


def row(sigma=1):
    return {"h": [20], "sigma": [sigma]}


@pytest.mark.parametrize(
    ("predictor", "confidence", "half"),
    [(STANDARD, 0.9, 4), (STANDARD, 0.8, 3), (NORMALIZED, 0.9, 8), (NORMALIZED, 0.8, 6)],
)
def test_intervals(predictor, confidence, half):
    assert predictor.predict_interval(row(6), confidence)[0] == exactly([20 - half, 20 + half])


@pytest.mark.parametrize("tau", [0, 0.3, 1])
def test_distribution_function(tau):
    distribution = NORMALIZED.predict_distribution(row())
    expected = {15: tau, 18.8: 1 + tau, 19: 1 + 4 * tau, 22: 9 + tau}
    for t, tenths in expected.items():
        assert distribution.cdf(t, tau)[0] == exactly(tenths / 10)


def test_points_quantiles_and_mean():
    distribution = NORMALIZED.predict_distribution(row())
    points = [20 - 4 / 3, 19, 19, 19, 19.5, 20, 21, 21, 21]
    assert distribution.values(0) == exactly(points)
    assert distribution.mean()[0] == exactly(np.mean(points))
    assert distribution.median()[0] == exactly(19.5)
    assert distribution.quantile(0.15)[0] == exactly(points[0])
    assert distribution.quantile(0.15, side="upper")[0] == exactly(19)
    assert distribution.quantile(0.05)[0] == -np.inf
    assert distribution.interval(0.8)[0] == exactly([points[0], 21])
    assert (distribution.p_below(19)[0], distribution.p_above(19)[0]) == exactly((0.5, 0.9))


@pytest.mark.parametrize(
    ("sigma", "y", "crps"), [(1, 20.5, 130 / 243), (2, 20.5, 439 / 486), (10, 25, 1300 / 243)]
)
def test_crps(sigma, y, crps):
    assert NORMALIZED.predict_distribution(row(sigma)).crps(y)[0] == exactly(crps)


@pytest.mark.filterwarnings("ignore::mlflow_conformal.UnboundedWarning")
def test_ranks_match_rational_arithmetic():
    for q in range(1, 501):
        rows, scores = {"h": np.zeros(q)}, np.arange(1.0, q + 1)
        regressor = mc.ConformalRegressor(mc.Column("h")).calibrate(rows, scores)
        distribution = regressor.predict_distribution({"h": [0.0]})
        padded = [-np.inf, *scores, np.inf]
        for text in ("0.5", "0.7", "0.8", "0.85", "0.9", "0.95", "0.975", "0.99", "0.999"):
            level = Fraction(text)
            upper = regressor.predict_interval({"h": [0.0]}, float(text))[0, 1]
            assert upper == exactly(padded[ceil(level * (q + 1))])
            j = floor((1 - level) * (q + 1) / 2)
            assert distribution.interval(float(text))[0] == exactly([padded[j], padded[q + 1 - j]])


def test_a_level_in_float32_means_its_decimal():
    assert STANDARD.predict_interval(row(), np.float32(0.8))[0] == exactly([17, 23])
