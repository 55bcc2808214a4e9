from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LinearRegression
from synthetic import curved, forecasts, gaussian, identity, plain, probabilities

import mlflow_conformal as mc

pytestmark = pytest.mark.filterwarnings("ignore::mlflow_conformal.UnboundedWarning")
MARTINGALES = [
    mc.SimpleJumper(),
    mc.SleeperStayer(),
    mc.SleeperDrifter(),
    mc.Mixture([mc.SimpleJumper(), mc.SleeperStayer()]),
]


@pytest.mark.parametrize("window", [None, 25])
@pytest.mark.parametrize("name", ["absolute", "signed"])
def test_a_regression_stream_equals_calibrating_anew_for_each_row(window, name):
    X, y = forecasts(90, 0)
    X.loc[60:, "region"] = X.loc[60:, "region"].replace("east", "new")

    def calibrated(stop):
        start = max(stop - (window or stop), 0)
        predictor = mc.ConformalRegressor(
            mc.Column("h"), name, mc.Column("sigma"), mc.Groups("region")
        )
        return predictor.calibrate(X[start:stop], y[start:stop])

    stream = mc.Stream(calibrated(30), 0.6, window)
    for start, stop in [(30, 70), (70, 70), (70, 90)]:
        found = stream.run(X[start:stop], y[start:stop])
        for at, i in enumerate(range(start, stop)):
            anew, row = calibrated(i), X[i : i + 1]
            ours, theirs = found.distribution, anew.predict_distribution(row)
            assert np.array_equal(found.intervals[at], anew.predict_interval(row, 0.6)[0])
            assert found.p_values[at] == anew.predict_p(row, y[i : i + 1])[0]
            assert ours.cdf(y[i])[at] == theirs.cdf(y[i])[0]
            assert ours.quantile(0.3)[at] == theirs.quantile(0.3)[0]
            assert np.array_equal(ours.values(at), theirs.values(0))
            assert [ours.crps(y[i])[at], ours.mean()[at]] == pytest.approx(
                [theirs.crps(y[i])[0], theirs.mean()[0]], nan_ok=True
            )
    assert np.array_equal(
        stream.predictor.predict_interval(X, 0.6), calibrated(90).predict_interval(X, 0.6)
    )


@pytest.mark.parametrize("mondrian", [None, mc.ByClass()])
def test_a_class_stream_equals_calibrating_anew_for_each_row(mondrian):
    P, y = probabilities(60, 0)

    def calibrated(stop):
        return mc.ConformalClassifier(identity, "aps", mondrian, range(4)).calibrate(
            P[:stop], y[:stop]
        )

    result = mc.Stream(calibrated(10), 0.8).run(P[10:], y[10:])
    for i in range(10, 60):
        assert np.array_equal(result.sets[i - 10], calibrated(i).predict_set(P[i : i + 1], 0.8)[0])
        assert np.array_equal(
            result.class_p_values[i - 10], calibrated(i).predict_p(P[i : i + 1])[0]
        )


def test_smoothed_semi_online_p_values_are_uniform_and_independent():
    P, y = probabilities(8000, 0)
    classifier = mc.ConformalClassifier(identity, "aps", classes=range(4)).calibrate(P[:5], y[:5])
    streamed = mc.Stream(classifier, smoothing=True, random_state=0).run(P[5:], y[5:]).p_values
    for p in (streamed, mc.semi_online_p_values(y, random_state=0)):
        assert stats.kstest(p, "uniform").pvalue > 0.01
        assert abs(np.corrcoef(p[1:], p[:-1])[0, 1]) < 0.05


def test_the_adaptive_level_follows_its_rule_and_survives_saving(tmp_path):
    X, y = gaussian(3000, 1, noise=np.linspace(1, 6, 3000))
    whole = mc.Stream(plain(), adapt=0.02).run(X, y)
    assert np.diff(whole.levels) == pytest.approx(0.02 * (0.9 - whole.covered[:-1]))
    assert whole.coverage == pytest.approx(0.9, abs=0.01)
    first = mc.Stream(plain(), adapt=0.02)
    first.run(X[:1000], y[:1000])
    mc.save_model(first.predictor, tmp_path / "m")
    loaded = mc.load_model(tmp_path / "m")
    assert loaded.guarantee == "long-run"
    widths = [np.ptp(loaded.predict_interval(X[:1], c)) for c in (0.5, 0.89, 0.9, 0.91, 0.95)]
    assert widths == sorted(widths)
    assert loaded.predict_interval(X[1000:1001]) == pytest.approx(whole.intervals[1000:1001])
    assert np.array_equal(
        mc.Stream(loaded, adapt=0.02).run(X[1000:], y[1000:]).intervals, whole.intervals[1000:]
    )


def test_adaptive_coverage_on_bike_sharing(data_path):
    table = pd.read_csv(data_path("bike_sharing_hour.csv"))
    X, y = table.drop(columns=["instant", "dteday", "casual", "registered", "cnt"]), table["cnt"]
    forest = RandomForestRegressor(20, random_state=0).fit(X[:4000], y[:4000])
    predictor = mc.ConformalRegressor(forest, difficulty="variance").calibrate(
        X[4000:5000], y[4000:5000]
    )
    assert mc.evaluate(predictor, X[5000:], y[5000:]).metrics["coverage_90"] < 0.8
    assert mc.Stream(predictor, adapt=0.005).run(X[5000:], y[5000:]).coverage == pytest.approx(
        0.9, abs=0.01
    )


def test_adaptive_coverage_on_electricity(data_path):
    X = pd.read_csv(data_path("elec2.csv.gz"))
    y = X.pop("class")
    forest = RandomForestClassifier(20, random_state=0).fit(X[:5000], y[:5000])
    classifier = mc.ConformalClassifier(forest, mondrian=mc.ByClass()).calibrate(
        X[5000:7000], y[5000:7000]
    )
    covered = mc.Stream(classifier, window=2000, adapt=0.005).run(X[7000:], y[7000:]).covered
    assert [covered[y[7000:] == k].mean() for k in (0, 1)] == pytest.approx([0.9, 0.9], abs=0.01)


def test_enbpi_centres_on_the_ensemble_and_slides_its_out_of_bag_errors():
    X, y = curved(1500, 0)
    stream = mc.enbpi(LinearRegression(), X[:300], y[:300], block_size=10)
    splits = list(mc.Bootstrap(30, 10).split(X[:300]))
    outputs = np.array([LinearRegression().fit(X[a], y[a]).predict(X) for a, _ in splits])
    errors = [
        y[i] - np.mean([out[i] for out, (_, b) in zip(outputs, splits, strict=True) if i in b])
        for i in range(300)
    ]
    errors += list(y[300:] - outputs.mean(axis=0)[300:])
    result = stream.run(X[300:], y[300:])
    for t in (300, 450, 1499):
        assert result.intervals[t - 300] == pytest.approx(
            outputs[:, t].mean() + np.sort(errors[t - 300 : t])[[14, 285]]
        )
    assert result.coverage == pytest.approx(0.9, abs=0.02)


def test_unsound_streams_are_refused():
    with pytest.raises(mc.ConformalError, match=r"unsound with CV\+"):
        mc.Stream(mc.ConformalRegressor(LinearRegression(), cv=3).fit(*curved(60, 0)))
    with pytest.raises(mc.ConformalError, match="unsound with weights"):
        mc.Stream(plain(weights=lambda X: np.ones(len(X))))


@pytest.mark.parametrize("martingale", MARTINGALES, ids=lambda m: type(m).__name__)
def test_martingales_are_fair_and_find_a_change(martingale):
    rng = np.random.default_rng(0)
    past, grid = rng.random(130), (np.arange(400) + 0.5) / 400
    following = [martingale.capital([*past, p])[-1] for p in grid]
    assert np.mean(following) == pytest.approx(martingale.capital(past)[-1], rel=2e-3)
    scores = np.concatenate([rng.normal(size=400), rng.normal(1.5, 1, 200)])
    assert (
        400 <= martingale.first_alarm(mc.semi_online_p_values(scores, random_state=0), 0.01) < 500
    )
    assert np.isfinite(martingale.log_capital(np.zeros(3000))).all()


def drifting(n, seed):
    """Errors whose level and size wander, in two series of other scales."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"h": rng.uniform(10, 20, n), "series": np.arange(n) % 2})
    wave = np.sin(np.arange(n) / 900)
    return X, X["h"] + (1 + 99 * X["series"]) * (3 * wave + np.exp(wave) * rng.normal(size=n))


def by_series(**options):
    X, y = drifting(400, 0)
    predictor = mc.ConformalRegressor(mc.Column("h"), mondrian=mc.Groups("series"), **options)
    return predictor.calibrate(X, y, independent=True)


@settings(max_examples=20)
@given(st.integers(1, 30), st.sampled_from([None, 7, 60]), st.lists(st.integers(0, 50), max_size=3))
def test_late_labels_equal_calibrating_on_those_known(delay, window, cuts):
    X, y = forecasts(80, 0)
    y = np.round(y - X["h"]) + X["h"].round()
    X = X.assign(h=X["h"].round(), row=range(80))

    def calibrated(stop):
        rows = slice(max(stop - (window or stop), 0), stop)
        predictor = mc.ConformalRegressor(mc.Column("h"), mondrian=mc.Groups("region"))
        return predictor.calibrate(X[rows], y[rows], independent=True)

    stream, ends = mc.Stream(calibrated(30), 0.6, window), [30, *(30 + c for c in sorted(cuts)), 80]
    found = np.vstack([stream.run(X[a:b], y[a:b], delay).intervals for a, b in pairwise(ends)])
    for i in range(30, 80, 7):
        known = calibrated(max(i - delay + 1, 30))
        assert np.array_equal(found[i - 30], known.predict_interval(X[i : i + 1], 0.6)[0])
    assert np.array_equal(
        stream.predictor.predict_interval(X, 0.6), calibrated(80).predict_interval(X, 0.6)
    )


@pytest.mark.parametrize("adapt", ["auto", 0.01])
def test_no_label_counts_before_its_delay_however_the_rows_are_cut(adapt):
    X, y = drifting(5000, 1)
    whole = mc.Stream(by_series(), adapt=adapt).run(X, y, delay=24)
    stream, ends = mc.Stream(by_series(), adapt=adapt), [0, 1, 2, 30, 4500, 4501, 5000]
    parts = [stream.run(X[a:b], y[a:b], delay=24).intervals for a, b in pairwise(ends)]
    assert np.array_equal(np.vstack(parts), whole.intervals)
    other = mc.Stream(by_series(), adapt=adapt).run(X, y + 1e4 * (X.index >= 4600), delay=24)
    same = other.distribution.quantile(0.8) == whole.distribution.quantile(0.8)
    assert np.array_equal(other.intervals[:4624], whole.intervals[:4624])
    assert same[:4624].all() and not same[4624]


@pytest.mark.parametrize("adapt", ["auto", 0.005])
def test_intervals_and_quantiles_adapt_in_each_category(adapt):
    X, y = drifting(12_000, 1)
    result = mc.Stream(by_series(), adapt=adapt).run(X, y, delay=24)
    met = {p: y <= result.distribution.quantile(p) for p in (0.2, 0.5, 0.8)}
    rates = pd.DataFrame(met | {0.9: result.covered}).groupby(X["series"]).mean()
    assert rates.to_numpy() == pytest.approx(np.tile([0.2, 0.5, 0.8, 0.9], (2, 1)), abs=0.02)
    if adapt == "auto":
        assert np.isfinite(result.intervals).all()
        assert result.intervals == pytest.approx(result.distribution.interval(0.9))


def test_an_automatic_stream_is_saved_served_and_continued(tmp_path):
    X, y = drifting(5000, 1)
    X.loc[3000:, "series"] = X.loc[3000:, "series"].replace(1, 7)
    whole, first = (mc.Stream(by_series(), adapt="auto") for _ in range(2))
    first.run(X[:2500], y[:2500])
    mc.save_model(first.predictor, tmp_path / "m")
    loaded = mc.load_model(tmp_path / "m")
    assert mc.evaluate(loaded, X[2500:2900], y[2500:2900]).metrics["coverage_90"] > 0.8
    expected = whole.run(X, y).intervals[2500:]
    found = mc.Stream(loaded, adapt="auto").run(X[2500:], y[2500:]).intervals
    assert found == pytest.approx(expected)
    assert np.isinf(found).any(axis=1).sum() == 19  # The new series' first rows.
    renewed = loaded.recalibrated(X[2500:3000], y[2500:3000], window=900, independent=True)
    assert "adapt" not in renewed.method and loaded.method["adapt"] == "auto"


def test_an_automatic_stream_takes_any_unit():
    X, y = drifting(1500, 1)

    def intervals(unit):
        rows = {"h": X["h"] * unit}
        predictor = mc.ConformalRegressor(mc.Column("h"))
        predictor.calibrate({"h": rows["h"][:300]}, y[:300] * unit, independent=True)
        stream = mc.Stream(predictor, adapt="auto")
        return stream.run({"h": rows["h"][300:]}, y[300:] * unit, 5).intervals / unit

    assert intervals(2.0**-40) == pytest.approx(intervals(2.0**40))


def test_automatic_sets_on_electricity_with_late_labels(data_path):
    X = pd.read_csv(data_path("elec2.csv.gz"))
    y = X.pop("class")
    forest = RandomForestClassifier(20, min_samples_leaf=5, random_state=0).fit(X[:5000], y[:5000])
    classifier = mc.ConformalClassifier(forest, mondrian=mc.ByClass())
    classifier.calibrate(X[5000:7000], y[5000:7000], time=np.arange(2000))
    result = mc.Stream(classifier, adapt="auto").run(X[7000:], y[7000:], delay=48)
    rates = [result.covered[y[7000:] == k].mean() for k in (0, 1)]
    assert rates == pytest.approx([0.9, 0.9], abs=0.01) and result.levels.max() < 1


@pytest.mark.parametrize("options", [{"adapt": "fast"}, {"adapt": True}, {"adapt": -1}])
def test_a_wrong_adaptation_is_refused(options):
    with pytest.raises(mc.ConformalError, match="adapt must be"):
        mc.Stream(plain(), **options)


@pytest.mark.parametrize("column", ["h", "y"])
def test_one_wild_row_hardly_moves_an_automatic_stream(column):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"h": (h := rng.uniform(10, 20, 1600)), "y": rng.normal(h)})
    rows.loc[[5, 1590], column] = 1e7
    stream = mc.Stream(
        mc.ConformalRegressor(mc.Column("h")).calibrate(rows[:1000], "y"), adapt="auto"
    )
    assert np.diff(stream.run(rows[1000:], "y").intervals).max() < 6
    assert np.diff(stream.predictor.predict_interval(rows)).max() < 5


@pytest.mark.parametrize(("level", "share"), [(0.9, 0.08), (0.5, 0.08), (0.9, 0.003)])
def test_a_saved_state_keeps_tied_targets_inside(level, share):
    rng = np.random.default_rng(9)
    y = (rng.random(8000) < share) * rng.exponential(10, 8000)
    X = pd.DataFrame({"h": np.full(8000, 0.8), "row": range(8000)})
    predictor = mc.ConformalRegressor(lambda X: X["h"]).calibrate(
        X[:1000], y[:1000], independent=True
    )
    stream = mc.Stream(predictor, level, adapt="auto")
    for start in range(1000, 8000, 100):
        stream.run(X[start : start + 100], y[start : start + 100], delay=24)
        [[lower, upper]] = stream.predictor.predict_interval(X[:1], level)
        assert lower <= 0 <= upper
