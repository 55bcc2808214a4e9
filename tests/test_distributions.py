"""Learnt distributions: one system behind every answer, exact on ties, and sharp."""

import logging
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from scoringrules import crps_ensemble
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LinearRegression, Ridge
from synthetic import REGIONS, curved, forecasts, patients, rainfall

import mlflow_conformal as mc
from mlflow_conformal.core import progress
from mlflow_conformal.learners.boosting import Boosted, Growth, Loss
from mlflow_conformal.learners.fourier import _PENALTIES, _ridge
from mlflow_conformal.ranking.curves import KNOT_SCORES, Curves

pytestmark = pytest.mark.filterwarnings("ignore::mlflow_conformal.UnboundedWarning")
OPTIONS = {
    "plain": {},
    "bounds": {"bounds": (0, 12)},
    "categories": {"mondrian": mc.Groups("region"), "bounds": (-0.5, None)},
    "weights": {"weights": lambda X: np.exp(X["wet"] / 3), "difficulty": lambda X: 1 + X["h"] / 9},
}


def learnt(rows, train, **options):
    return mc.ConformalRegressor(mc.Column("h"), "distribution", **options).calibrate(*rows, train)


@pytest.fixture(scope="module", params=OPTIONS)
def rain(request):
    return learnt(rainfall(399, 0), rainfall(600, 1), **OPTIONS[request.param])


@pytest.mark.parametrize("level", [0.5, 0.9, 0.98])
def test_intervals_quantiles_and_p_values_agree(rain, level):
    (X, y), tail = rainfall(300, 2), round((1 - level) / 2, 6)
    found, ends = rain.predict_distribution(X), rain.predict_interval(X, level)
    assert np.array_equal(ends.T, [found.quantile(tail), found.quantile(1 - tail)])
    for t in (y, np.zeros(300), np.full(300, 12.0), found.median()):
        assert np.array_equal(t >= ends[:, 0], found.p_below(t) > tail)
        assert np.array_equal(t <= ends[:, 1], found.p_above(t) > tail)
    inside = (ends[:, 0] <= y) & (y <= ends[:, 1])
    assert np.array_equal(inside, rain.predict_p(X, y) > 2 * tail)


def test_the_mean_and_crps_are_those_of_the_points(rain):
    X, y = rainfall(40, 3)
    found, y = rain.predict_distribution(X), y + np.resize([0, 0, 0, -3, 20], 40)
    assert found.mean() == pytest.approx(found.expectation(lambda y: y))
    grids = [np.unique([*found.values(row), y[row]]) for row in range(40)]
    for row, (grid, crps) in enumerate(zip(grids, found.crps(y), strict=True)):
        one = rain.predict_distribution(X.iloc[[row] * len(grid)])
        below = one.expectation(np.less_equal, grid)
        assert crps == pytest.approx(
            ((below - (grid >= y[row])) ** 2)[:-1] @ np.diff(grid), abs=1e-9
        )


def test_piles_are_exact_and_every_level_is_valid():
    predictor, (X, y) = learnt(rainfall(99, 0), rainfall(1000, 1)), rainfall(500, 2)
    assert (predictor.predict_interval(X, 0.4)[X["wet"] < -2] == 0).mean() > 0.7
    assert (predictor.predict_interval(X, 0.9)[X["wet"] < 0, 0] == 0).all()
    misses, uniform = [], []
    for seed in range(3, 63):
        X, y = rainfall(300, seed)
        found = predictor.recalibrated(X[:39], y[:39], independent=True).predict_distribution(
            X[39:]
        )
        lower, upper = found.interval(0.8).T
        misses.append([np.mean(y[39:] < lower), np.mean(y[39:] > upper)])
        uniform.append(found.cdf(y[39:], np.random.default_rng(seed).random(261)))
    assert (np.mean(misses, axis=0) < 0.115).all()
    # The values share 60 × 39 calibration rows, so the test's own p-value does not apply.
    distance = stats.kstest(np.ravel(uniform), "uniform").statistic
    assert distance < stats.kstwo.isf(0.005, round(1 / (1 / (60 * 39) + 1 / (60 * 261))))


def test_each_row_has_its_own_probability_of_a_pile():
    X, _ = rainfall(1000, 2)
    found = learnt(rainfall(1500, 0), rainfall(1500, 1)).predict_distribution(X).p_below(0)
    truth = stats.gumbel_r.cdf(-1.5 * X["wet"], -0.4, X["region"].map(REGIONS) ** 0.5)
    assert np.abs(found - truth).mean() < 0.08


def test_the_calibration_rows_themselves_are_covered_by_rank():
    X, y = forecasts(199, 0)
    ends = learnt((X, y), forecasts(300, 1)).predict_interval(X, 0.9)
    assert [(y < ends[:, 0]).sum(), (y > ends[:, 1]).sum()] == [9, 9]


def test_tied_rows_stay_inside_in_any_batch():
    def rows(seed):
        rng = np.random.default_rng(seed)
        h = rng.integers(3, size=900) / 10
        return pd.DataFrame({"h": h}), h + 0.3 * rng.choice([-1, 0, 1], 900, p=[0.04, 0.92, 0.04])

    predictor, (X, y) = learnt(rows(0), rows(1)), rows(2)
    ends = predictor.predict_interval(X, 0.8)
    assert np.mean((ends[:, 0] <= y) & (y <= ends[:, 1])) > 0.8
    assert np.array_equal(
        ends[:9], [predictor.predict_interval(X[i : i + 1], 0.8)[0] for i in range(9)]
    )


@pytest.mark.parametrize("seed", range(5))
def test_a_curve_never_rounds_a_target_out(seed):
    rng = np.random.default_rng(seed)
    steps = rng.lognormal(0, 4, (3000, len(KNOT_SCORES))) * (rng.random((3000, 13)) < 0.7)
    knots = rng.normal(size=(3000, 1)) * 10.0 ** rng.integers(-3, 9, (3000, 1)) + steps.cumsum(1)
    curves = Curves.through(knots, rng.lognormal(size=3000))
    y = knots[range(3000), rng.integers(13, size=3000)] + rng.choice([0, 1e-9, -1, 1e4], 3000)
    scores = curves.score_within(y, rng.choice([0, 0.3, 1], 3000))
    assert (curves.target(scores, "lower") <= y).all()
    assert (curves.target(scores, "upper") >= y).all()
    assert curves.target(scores) == pytest.approx(y, rel=1e-12, abs=1e-6)


def test_it_nears_the_true_distribution_and_covers_the_hard_rows():
    X, y = forecasts(4000, 2)
    predictor = mc.auto_calibrate(mc.Column("h"), *forecasts(1500, 0), forecasts(1500, 1))
    sigma, (lower, upper) = X["sigma"] * X["region"].map(REGIONS), predictor.predict_interval(X).T
    assert predictor.method == {"nonconformity": "distribution"}
    assert predictor.predict_distribution(X).crps(y).mean() < 1.05 * sigma.mean() / np.sqrt(np.pi)
    assert ((lower <= y) & (y <= upper))[sigma > sigma.quantile(0.8)].mean() > 0.85


@pytest.mark.parametrize(("rows", "train", "score"), [(15, 99, "absolute"), (50, 0, "signed")])
def test_with_few_rows_the_choice_is_bounded_and_coherent_if_it_can_be(rows, train, score):
    chosen = mc.auto_calibrate(
        mc.Column("h"), *forecasts(rows, 0), forecasts(train, 1) if train else None
    )
    assert chosen.method == {"nonconformity": score}
    assert np.isfinite(chosen.predict_interval(forecasts(5, 2)[0])).all()


def test_trees_do_not_read_the_target_from_held_out_predictions():
    def rows(seed):
        rng = np.random.default_rng(seed)
        return rng.integers(3, size=(2000, 2)).astype(float), rng.normal(size=2000)

    forest = RandomForestRegressor(30, random_state=0).fit(*rows(0))
    predictor = mc.ConformalRegressor(forest, "distribution").calibrate(*rows(1), rows(0))
    assert mc.evaluate(predictor, *rows(2)).metrics["interval_score_90"] < 1.07 * 4.125


def test_the_targets_unit_changes_nothing():
    def ends(unit):
        rows = [
            (X.assign(h=X["h"] * unit), y * unit) for X, y in (forecasts(200, s) for s in range(3))
        ]
        return learnt(*rows[:2]).predict_interval(rows[2][0]) / unit

    assert ends(1e-12) == pytest.approx(ends(1.0), abs=1e-3)


@pytest.mark.parametrize("rows", [2, 80])
@pytest.mark.parametrize("noise", [0.0, 1.0])
@pytest.mark.parametrize(
    "h", [lambda n: np.full(n, 7.0), lambda n: np.arange(n) / 3 + n / 1000], ids=["flat", "line"]
)
def test_degenerate_rows_give_bounded_answers(rows, noise, h):
    rng = np.random.default_rng(0)
    train, (X, y) = (({"h": h(n)}, h(n) + noise * rng.normal(size=n)) for n in (rows, 59))
    predictor = mc.ConformalRegressor(mc.Column("h"), "distribution")
    ends = predictor.calibrate(X, y, train, independent=True).predict_interval(X)
    assert np.isfinite(ends).all()
    assert np.mean((ends[:, 0] <= y) & (y <= ends[:, 1])) >= 0.9
    assert predictor.predict_interval({"h": h(0)}).shape == (0, 2)


@pytest.mark.parametrize("adapt", [0.0, 0.005, "auto"])
def test_a_stream_follows_a_learnt_distribution(adapt):
    start = mc.ConformalRegressor(mc.Column("h"), "distribution")
    start.calibrate(*forecasts(500, 0), train=forecasts(500, 1))
    (X, y), stream = forecasts(2500, 2, noise=2.0), mc.Stream(start, adapt=adapt)
    found = stream.run(X, y, delay=5)
    assert found.covered[1500:].mean() == pytest.approx(0.9, abs=0.025 if adapt else 0.05)
    if adapt != 0.005:  # A step moves the level of the intervals, and not the distribution.
        assert np.array_equal(found.intervals, found.distribution.interval(0.9))
        assert np.array_equal(found.covered, found.p_values > 0.1)
    X, y = forecasts(2000, 3, noise=2.0)
    later = stream.predictor.predict_distribution(X)
    assert np.mean(y <= later.quantile(0.8)) == pytest.approx(0.8, abs=0.06)
    points = later.values(0)
    assert later.mean()[0] == pytest.approx(points.mean())
    assert later.crps(y)[0] == pytest.approx(crps_ensemble(y[0], points, estimator="nrg"))


def test_recorded_readings_are_judged_without_the_model(rain):
    (X, y), request = rainfall(200, 2), mc.Request.of(rain.params(), {}, 0.9)
    answers = rain.answer(rain.schema.read(X), request)
    recalled = type(answers).from_record(rain.calibration_, answers._record(), request)
    first, again = (rain.judge(one, y).averaged for one in (answers, recalled))
    assert [m.values.tolist() for m in first] == [m.values.tolist() for m in again]
    assert answers._record()["reading/band"].shape == (200, 14)


def test_entities_and_bags_work_and_folds_are_refused():
    model = LinearRegression().fit(patients(50, 0)[0][["dose"]], patients(50, 0)[1])
    predictor = mc.auto_calibrate(model, *patients(300, 1, 4), entity="patient")
    assert mc.evaluate(predictor, *patients(1000, 2, 1)).metrics["coverage_90"] > 0.86
    bagged = mc.ConformalRegressor(
        RandomForestRegressor(30, random_state=0), "distribution", cv="oob"
    )
    found = mc.evaluate(bagged.fit(*curved(300, 0)), *curved(2000, 1)).metrics
    assert found["coverage_90"] == pytest.approx(0.9, abs=0.05)
    with pytest.raises(mc.ConformalError, match="needs a calibration set, or cv='oob'"):
        mc.ConformalRegressor(Ridge(), "distribution", cv=3).fit(*curved(90, 0))


@pytest.mark.parametrize("cv", [None, 3])
def test_a_band_gives_the_distribution_its_centre_and_spread(cv):
    def edge(side):
        return lambda X: (
            10 + 5 * np.sin(3 * X[:, 1]) + 3 * X[:, 2] + side * (0.1 + 3 * X[:, 0] ** 2)
        )

    model = Ridge() if cv else Ridge().fit(*curved(99, 0))
    predictor = mc.ConformalRegressor(model, mc.CQR(edge(-1), edge(1)), cv=cv).fit(*curved(900, 1))
    X, y = curved(3000, 2)
    lower, upper = predictor.predict_distribution(X).interval(0.9).T
    assert ((lower <= y) & (y <= upper))[X[:, 0] > 0.8].mean() > 0.84
    assert (upper - lower)[X[:, 0] < 0.2].mean() < 1


@pytest.mark.parametrize("options", [{"nonconformity": "distribution"}, {"difficulty": "model"}])
def test_sparse_rows_are_never_all_dense(options):
    def rows(n, seed):
        rng = np.random.default_rng(seed)
        cells = np.ones(5 * n), rng.integers(1000, size=5 * n), np.arange(n + 1) * 5
        return sparse.csr_array(cells, (n, 100_000)), rng.normal(size=n)

    predictor = mc.ConformalRegressor(lambda X: X @ np.ones(100_000) - 5, **options)
    predictor.calibrate(*rows(50, 0), rows(60, 1))
    X = rows(16_000, 2)[0]
    tracemalloc.start()
    predictor.predict_interval(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16_000 * 2048 * 4


def test_a_long_choice_shows_progress_unless_silenced(monkeypatch, capsys, caplog):
    monkeypatch.setattr(progress, "_PATIENCE", 0)
    mc.auto_calibrate(mc.Column("h"), *forecasts(150, 0))
    assert "s: boosting trees, 1 of 4" in capsys.readouterr().err
    with caplog.at_level(logging.WARNING, "mlflow_conformal"):
        mc.auto_calibrate(mc.Column("h"), *forecasts(150, 0))
    assert capsys.readouterr().err == ""


def test_leave_one_out_errors_equal_those_of_refitting():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(25, 6))
    y = X[:, 0] + rng.normal(size=25)

    def refitted(alpha):
        fits = (
            Ridge(alpha, fit_intercept=False).fit(np.delete(X, i, 0), np.delete(y, i))
            for i in range(25)
        )
        return y - [fit.coef_ @ row for fit, row in zip(fits, X, strict=True)]

    best = min(map(refitted, _PENALTIES * (X**2).sum() / 6), key=lambda errors: abs(errors).mean())
    assert _ridge(X, y[:, None])[1][:, 0] == pytest.approx(best)


def test_boosted_trees_find_steps_in_several_outputs():
    X = np.random.default_rng(0).integers(4, size=(600, 3)).astype(np.float32)
    Y = np.column_stack([X[:, 0] > 1, (X[:, 1] == 2) * (X[:, 2] > 0)])
    loss = Loss(lambda found: ((Y - found) ** 2).sum(axis=1), lambda found: Y - found)
    trees, held_out = Boosted.fit(X, np.zeros(Y.shape), loss, Growth(5, 2, 0.3, 100), 0)
    assert np.abs([held_out - Y, trees.predict(X) - Y]).max() < 0.05
