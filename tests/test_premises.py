"""A guarantee is claimed only where its premises hold, and says what is known of them."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import ExtraTreesRegressor, RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LinearRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import TargetEncoder
from synthetic import (
    autoregressive,
    curved,
    forecasts,
    gaussian,
    identity,
    patients,
    plain,
    probabilities,
)

import mlflow_conformal as mc

pytestmark = pytest.mark.filterwarnings("error::mlflow_conformal.PremiseWarning")
FEATURES = ["age", "weight", "dose"]


def status(predictor, premise):
    return predictor.assumptions.set_index("premise").loc[premise, "status"]


def coverage(predictor, X, y, **options):
    return mc.evaluate(predictor, X, y, **options).metrics["coverage_90"]


def standard(X, y, **options):
    return mc.ConformalRegressor(mc.Column("h")).calibrate(X, y, **options)


def calibrate(cli, table, *flags, status=0):
    table.to_csv("t.csv", index=False)
    flags = ["--target", "y", "--json", "--no-plots", "--register", "m", *flags]
    result = cli("calibrate", "t.csv", *flags, status=status)
    return json.loads(result.stdout or "{}"), result.stderr


class TestUnseenRows:
    @pytest.fixture(scope="class")
    @classmethod
    def trained(cls):
        X, y = curved(1000, 0)
        part = np.random.default_rng(0).permutation(1000)[:400]
        return ExtraTreesRegressor(30, random_state=0).fit(X, y), X[part], y[part]

    def test_every_step_refuses_them(self, trained, store):
        model, X, y = trained
        predictor = mc.ConformalRegressor(model).calibrate(*curved(500, 1))
        assert status(predictor, "unseen rows") == "checked"
        mc.log_model(predictor, registered_model_name="m")
        for step in [
            lambda: mc.ConformalRegressor(model).calibrate(X, y),
            lambda: mc.ConformalRegressor(model.predict).calibrate(X, y),
            lambda: mc.auto_calibrate(model, X, y),
            lambda: mc.gate(predictor, X, y),
            lambda: mc.Stream(predictor).run(X, y),
            lambda: mc.promote("models:/m/1", X, y),
            lambda: mc.check("models:/m/1", X, y),
            lambda: mc.recalibrate("models:/m/1", X, y),
        ]:
            with pytest.raises(mc.ConformalError, match="was trained on the"):
                step()
        with pytest.warns(UserWarning, match="was trained on the test rows"):
            mc.evaluate(predictor, X, y)
        assert status(predictor.recalibrated(X, y, unseen=True), "unseen rows") == "declared"

    @pytest.mark.parametrize("flavour", ["lightgbm", "xgboost"])
    def test_also_by_uri(self, flavour, tmp_path):
        import lightgbm
        import mlflow
        import xgboost

        X, y = curved(2000, 0)
        model = {
            "lightgbm": lambda: lightgbm.train({"verbose": -1}, lightgbm.Dataset(X, y)),
            "xgboost": lambda: xgboost.XGBRegressor().fit(X, y),
        }[flavour]()
        getattr(mlflow, flavour).save_model(model, tmp_path / "m", pip_requirements=[])
        with pytest.raises(mc.ConformalError, match="was trained on the"):
            mc.ConformalRegressor(tmp_path / "m").calibrate(X[::-3], y[::-3])

    def test_an_opaque_model_leaves_the_premise_assumed(self):
        assert status(plain(), "unseen rows") == "assumed"
        assert status(standard(*gaussian(99, 0), train=gaussian(99, 1)), "unseen rows") == "checked"

    def test_out_of_bag_scores_do_not_trust_a_target_encoder(self):
        def rows(n, seed):
            rng = np.random.default_rng(seed)
            return rng.integers(400, size=(n, 3)).astype(str).astype(object), rng.normal(size=n)

        model = make_pipeline(TargetEncoder(), RandomForestRegressor(40, random_state=0))
        predictor = mc.ConformalRegressor(model, cv="oob").fit(*rows(1500, 0))
        assert coverage(predictor, *rows(4000, 1)) == pytest.approx(0.9, abs=0.025)


class TestDependentRows:
    def test_a_finding_makes_the_guarantee_approximate_and_gives_the_remedy(self):
        X, y = autoregressive(1000, 0)
        for step in [
            lambda: standard(X, y),
            lambda: plain().recalibrated(X, y),
            lambda: plain().recalibrated(X, y, window=2500),
            lambda: mc.ConformalRegressor(LinearRegression(), cv=5).fit(X, y),
            lambda: mc.auto_calibrate(mc.Column("h"), X, y),
        ]:
            with pytest.warns(mc.PremiseWarning, match="Consecutive rows.*pass entity") as caught:
                predictor = step()
            streams = predictor.calibration_.scores.held_out_by is None
            assert ("Stream" in str(caught[0].message)) == streams
            assert predictor.guarantee == "approximate"
            assert predictor.assumptions["violated"].tolist() == [False, True, False]
        assert "VIOLATED" in repr(mc.describe(predictor))

    def test_what_is_declared_is_not_tested(self):
        X, y = autoregressive(1000, 0)
        assert standard(X, y, independent=True).guarantee == "finite-sample"
        assert status(standard(X, y, independent=True), "exchangeable rows") == "declared"
        assert standard(*gaussian(99, 0), time=np.arange(99)).guarantee == "approximate"
        with pytest.raises(mc.ConformalError, match="not independent"):
            standard(X, y, time="h", independent=True)

    def test_shuffled_rows_show_their_dates_entities_and_copies(self):
        X, y = autoregressive(1000, 0)
        dated = X.assign(day=pd.date_range("2020-01-01", periods=1000), y=y)
        visits, outcomes = patients(100, 0)
        copied = pd.concat([X.assign(y=y)[:40]] * 10)
        for table, message in [
            (dated, "In order of 'day'"),
            (visits.assign(h=0.0, y=outcomes), "entity='patient'"),
            (copied, "copies of only 40"),
        ]:
            with pytest.warns(mc.PremiseWarning, match=message):
                standard(table.sample(frac=1, random_state=0), "y")

    @pytest.mark.parametrize("rows", [30, 100, 1000])
    def test_exchangeable_rows_are_rarely_a_finding(self, rows):
        findings = 0
        for seed in range(300):
            X, y = forecasts(rows, seed)
            X["shop"] = np.random.default_rng(seed).integers(15, size=rows)
            with warnings.catch_warnings(action="ignore"):
                findings += standard(X, np.where(y > 55, y, X["h"])).guarantee != "finite-sample"
        assert findings <= 1

    def test_a_table_sorted_by_its_label_is_no_finding(self):
        X, y = gaussian(1000, 0)
        for order in (np.argsort(y), np.argsort(-y)):
            assert standard(X.iloc[order], y[order]).guarantee == "finite-sample"
        P, labels = probabilities(1000, 0)
        P = P * [4, 1, 1, 1] / (P * [4, 1, 1, 1]).sum(axis=1, keepdims=True)
        order = np.argsort(labels, kind="stable")
        classifier = mc.ConformalClassifier(identity).calibrate(P[order], labels[order])
        assert classifier.guarantee == "finite-sample"

    def test_a_new_entity_is_covered_though_large_entities_are_easy(self):
        def rows(number, rng):
            sizes = rng.choice([1, 30], number)
            who = np.repeat(np.arange(number), sizes)
            errors = (rng.normal(size=number) * np.where(sizes == 1, 3, 1))[who]
            return pd.DataFrame({"h": 0.0, "who": who}), errors + rng.normal(0, 0.1, len(who))

        rates = []
        for rng in map(np.random.default_rng, range(60)):
            predictor = standard(*rows(60, rng), entity="who")
            rates.append(mc.evaluate(predictor, *rows(200, rng)).metrics["entity_coverage_90"])
        assert 0.895 <= np.mean(rates) <= 0.925
        assert (predictor.guarantee, predictor.effective_sample_size) == ("finite-sample", 60)

    def test_entities_count_once_however_many_rows_they_have(self):
        X, y = gaussian(9, 0)
        rows = np.repeat(np.arange(9), [3, 7, 1, 6, 9, 11, 3, 2, 13])
        by_entity = standard(X.iloc[rows], y[rows], entity=rows)
        assert np.array_equal(by_entity.predict_interval(X), standard(X, y).predict_interval(X))
        with pytest.warns(mc.UnboundedWarning, match="9 calibration entities, and there are 3"):
            standard(X.iloc[rows], y[rows], entity=rows % 3)
        with pytest.raises(mc.ConformalError, match="calibrated by entity"):
            by_entity.recalibrated(*gaussian(99, 1))

    def test_entities_stay_on_one_side_of_every_split(self):
        train, (X, y) = patients(100, 0), patients(150, 1)
        model = RandomForestRegressor(20, random_state=0).fit(train[0][FEATURES], train[1])
        predictor = mc.ConformalRegressor(model, difficulty="model")
        predictor.calibrate(X, y, entity="patient")
        assert predictor.effective_sample_size == 100
        assert coverage(predictor, *patients(600, 2)) == pytest.approx(0.9, abs=0.05)
        visits = train[0].assign(dose=train[0]["dose"][::-1].to_numpy())
        with pytest.raises(mc.ConformalError, match="values of 'patient' are in the training"):
            predictor.calibrate(visits, train[1], train, entity="patient")

    def test_the_gate_counts_entities_and_distant_times(self):
        X, y = gaussian(15, 1)
        rows = np.repeat(np.arange(15), 200)
        decision = mc.gate(plain(), X.iloc[rows], y[rows], entity=rows)
        assert decision.outcome == "inconclusive"
        assert "on 15 rows" in decision.reasons[0]
        decision = mc.gate(plain(), *autoregressive(1000, 1, 0.98), time=np.arange(1000))
        assert decision.outcome == "inconclusive"

    def test_a_window_and_the_monitor_follow_time_not_the_file(self, store):
        (X, calm), wide = gaussian(3000, 1), gaussian(3000, 1, noise=3)[1]
        table = X.assign(t=np.arange(3000), y=np.append(calm[:2800], wide[2800:]))
        table = table.sample(frac=1, random_state=0)
        latest = plain().recalibrated(table, "y", window=200, time="t")
        assert coverage(latest, *gaussian(2000, 2, noise=3)) > 0.85
        assert mc.evaluate(plain(), table, "y", time="t").metrics["latest_coverage_90"] < 0.8
        mc.log_model(plain(), registered_model_name="m")
        assert mc.check("models:/m/1", table, "y", time="t").alarm

    def test_assumptions_are_saved_and_shown(self, cli, store):
        predictor = standard(*gaussian(99, 0), independent=True)
        report = mc.evaluate(predictor, *gaussian(99, 1))
        mc.log_model(predictor, report=report, registered_model_name="m")
        assert mc.load_model("models:/m/1").assumptions.equals(predictor.assumptions)
        described = store.get_model_version("m", "1").description
        for text in (repr(report), described, cli("inspect", "models:/m/1").stdout):
            assert "exchangeable rows (declared)" in text
            assert "unseen rows (assumed)" in text


class TestTheCommandLineSplits:
    @pytest.mark.parametrize("form", ["in order", "shuffled", "numbered"])
    def test_by_entity(self, cli, form):
        X, y = patients(200, 0)
        table = (
            X.assign(y=y).sample(frac=1, random_state=0) if form != "in order" else X.assign(y=y)
        )
        if form == "numbered":
            table = table.assign(patient=pd.factorize(table["patient"])[0])
            table = table.rename(columns={"patient": "nr"})
        facts, said = calibrate(cli, table)
        assert "split by entity" in said
        assert facts["guarantee"] == "finite-sample"
        X, y = patients(1000, 1)
        assert coverage(mc.load_model("models:/m/1"), X, y) == pytest.approx(0.9, abs=0.07)
        if form != "numbered":
            X.assign(y=y).to_csv("new.csv", index=False)
            decided = cli("promote", "models:/m/1", "new.csv", "--tolerance", 0.15).stdout
            assert "on 10,000 rows (worth 1," in decided

    @pytest.mark.parametrize("column", ["date", "shuffled date", None])
    def test_by_time(self, cli, column):
        X, y = autoregressive(1200, 0)
        table = X.assign(y=y + np.arange(1200) / 300)
        if column:
            table["date"] = pd.date_range("2020-01-01", periods=1200)
        table = table.sample(frac=1, random_state=0) if column == "shuffled date" else table
        facts, said = calibrate(cli, table)
        assert "split by time" in said
        assert facts["guarantee"] == "approximate"
        latest = table.sort_index()[900:]
        assert facts["metrics"]["coverage_90"] == coverage(
            mc.load_model("models:/m/1"), latest, "y"
        )

    def test_or_asks(self, cli):
        X, y = patients(60, 0, visits=30)
        day = np.tile(np.arange(30), 60)
        trend = np.random.default_rng(0).normal(size=30).cumsum()[day]
        panel = X.assign(date=pd.Timestamp("2020") + pd.to_timedelta(day, "D"), y=y + trend)
        assert "--entity 'patient' or --time 'date'" in calibrate(cli, panel, status=2)[1]
        assert calibrate(cli, panel, "--time", "date")[0]["guarantee"] == "approximate"
        X, y = curved(1000, 0)
        by_size = pd.DataFrame(X).add_prefix("x").assign(y=y).sort_values("x0")
        assert "sorted by 'x0'" in calibrate(cli, by_size, status=2)[1]
        assert calibrate(cli, by_size, "--independent")[0]["guarantee"] == "finite-sample"

    def test_a_row_number_is_no_feature(self, cli):
        P, labels = probabilities(900, 0, classes=3)
        table = pd.DataFrame(P).add_prefix("x").assign(y=np.array(list("abc"))[labels])
        facts, said = calibrate(cli, table.sort_values("y").assign(Id=np.arange(900) + 1))
        assert (facts["guarantee"], "'Id'" in said) == ("finite-sample", True)
        assert mc.load_model("models:/m/1").schema.names == ["x0", "x1", "x2"]

    @pytest.mark.parametrize("values", [26, 21, 3])
    def test_whole_numbers_need_a_task(self, cli, values):
        table = gaussian(500, 0)[0].assign(y=np.random.default_rng(0).integers(values, size=500))
        assert "--task" in calibrate(cli, table, status=2)[1]

    @pytest.mark.parametrize(
        ("name", "target", "flags", "guarantee"),
        [
            ("bank8FM.csv", "rej", [], "finite-sample"),
            ("qsar_biodeg.csv", "experimental_class", [], "finite-sample"),
            ("ames_housing.csv", "SalePrice", [], "finite-sample"),
            ("bike_sharing_hour.csv", "cnt", ["--drop=casual", "--drop=registered"], "approximate"),
            ("elec2.csv.gz", "class", [], "approximate"),
        ],
    )
    def test_real_tables(self, cli, data_path, name, target, flags, guarantee):
        result = cli(
            "calibrate", data_path(name), "--target", target, "--json", "--no-plots", *flags
        )
        assert json.loads(result.stdout)["guarantee"] == guarantee
        assert ("split by time" in result.stderr) == (guarantee == "approximate")


def trend(days=1500):
    rng, day = np.random.default_rng(0), np.arange(days)
    table = pd.DataFrame({"date": pd.date_range("2018", periods=days), "h": rng.normal(size=days)})
    return table.assign(y=table["h"] + day / 200 + rng.normal(size=days)).sample(frac=1)


def visits(entities, each, name):
    rng, codes = np.random.default_rng(0), np.repeat(np.arange(entities), each)
    table = pd.DataFrame({name: codes, "h": rng.normal(size=len(codes))})
    return table.assign(y=table["h"] + rng.normal(size=entities)[codes]).sample(frac=1)


class TestWhatHidesDependence:
    @pytest.mark.parametrize(
        "spelt",
        [
            lambda dates: dates.mask(dates.index == 5),
            lambda dates: dates.dt.strftime("%Y-%m"),
            lambda dates: dates.dt.to_period("Q").astype(str),
            lambda dates: dates.dt.to_period("M"),
            lambda dates: (dates - dates.min()).dt.days // 7,
        ],
    )
    def test_other_forms_of_time(self, spelt):
        table = trend()
        with pytest.warns(mc.PremiseWarning, match="In order of 'week'"):
            standard(table[["h"]].assign(week=spelt(table["date"])), table["y"])

    def test_an_index_is_time_and_a_birthday_is_not(self):
        table = trend()
        with pytest.warns(mc.PremiseWarning, match="In order of 'index'"):
            standard(table.set_index("date")[["h"]], table["y"])
        born = table[["h"]].assign(birth_date=table["date"])
        assert standard(born, table["y"]).guarantee == "finite-sample"

    def test_a_long_table_of_small_entities(self):
        table = visits(150_000, 2, "patient")
        with pytest.warns(mc.PremiseWarning, match="same 'patient'"):
            standard(table[["patient", "h"]], table["y"])

    def test_the_command_line_asks(self, cli):
        table, few = trend(), visits(300, 1, "id").drop(columns="id")
        labels = few.assign(y=few["y"] > 1)
        oversampled = labels[labels["y"]].sample(250, replace=True)
        for message, rows, *flags in [
            ("'date' has gaps", table.assign(date=table["date"].mask(table.index == 5))),
            ("too few values", table[["h", "y"]].assign(year=2020 + (table.index > 700))),
            ("--entity 'hospital'", visits(30, 30, "hospital")),
            ("--train to check", visits(200, 5, "patient"), "--model", "column:h"),
            ("copies of only 300", pd.concat([few] * 3).assign(id=range(900))),
            ("one class are copies", pd.concat([labels[~labels["y"]], oversampled])),
        ]:
            rows.to_csv("rows.csv", index=False)
            assert message in cli("calibrate", "rows.csv", "--target", "y", *flags, status=2).stderr

    def test_unseen_entities_are_assumed_without_train(self):
        table = visits(400, 3, "patient")
        train, rest = table[table["patient"] < 200], table[table["patient"] >= 200]
        forest = RandomForestRegressor(20).fit(train[["h"]], train["y"])
        for given, expected in ((None, "assumed"), ((train, "y"), "checked")):
            predictor = mc.ConformalRegressor(forest).calibrate(rest, "y", given, entity="patient")
            assert predictor.assumptions["status"][0] == expected

    def test_training_rows_that_were_rounded_or_are_in_a_wrapper(self):
        X, y = curved(600, 0)
        forest = RandomForestRegressor(30).fit(X, y)
        with pytest.raises(mc.ConformalError, match="was trained on"):
            mc.ConformalRegressor(forest).calibrate(X.round(4), y.round(4))
        labels = np.digitize(y, np.quantile(y, [0.3, 0.6]))
        wrapped = OneVsRestClassifier(RandomForestClassifier(30)).fit(X, labels)
        with pytest.raises(mc.ConformalError, match="was trained on"):
            mc.ConformalClassifier(wrapped).calibrate(X, labels)


def test_labels_that_contradict_the_declared_order_are_refused():
    rng = np.random.default_rng(0)
    p = rng.dirichlet([0.4] * 3, 500)
    y = np.array(["high", "low", "mid"])[(p.cumsum(axis=1) < rng.random((500, 1))).sum(axis=1)]
    with pytest.raises(mc.ConformalError, match="fit 'high', 'low', 'mid' far better"):
        mc.ConformalClassifier(np.asarray, classes=["low", "mid", "high"]).calibrate(p, y)
    assert mc.ConformalClassifier(np.asarray, classes=["high", "low", "mid"]).calibrate(p, y)


def test_a_loaded_catboost_model_must_not_be_fitted_again(tmp_path):
    catboost, (X, y) = pytest.importorskip("catboost"), curved(400, 0)
    model = catboost.CatBoostRegressor(20, verbose=0, allow_writing_files=False).fit(
        X[:200], y[:200]
    )
    mc.save_model(mc.ConformalRegressor(model).calibrate(X[200:], y[200:]), tmp_path / "model")
    loaded = mc.load_model(tmp_path / "model")
    assert loaded.predict_interval(X).shape == (400, 2)
    loaded.model.fit(X[:200], -y[:200])
    with pytest.raises(mc.ConformalError, match="fitted again"):
        loaded.predict_interval(X)


class TestSmallCategories:
    def test_a_rare_class_is_named_at_once(self, cli):
        P, labels = probabilities(600, 0, classes=2)
        table = pd.DataFrame(P).add_prefix("x").assign(y=np.array(["a", "b"])[labels])
        table.loc[::50, "y"] = "rare"
        with pytest.warns(mc.UnboundedWarning, match=r"at least 9 .* 'rare' has \d. With fewer"):
            calibrate(cli, table, "--mondrian", "class")

    def test_so_is_a_window_that_is_too_short(self):
        X, y = gaussian(2400, 0)
        X["hour"] = np.arange(2400) % 24
        predictor = mc.ConformalRegressor(mc.Column("h"), "signed", mondrian=mc.Groups("hour"))
        with pytest.warns(mc.UnboundedWarning, match="at least 19 .* and 19 more fall short"):
            predictor.calibrate(X[:1200], y[:1200]).recalibrated(X[1200:], y[1200:], window=400)


def test_a_seeded_draw_follows_from_the_row():
    (P, y), (X, targets) = probabilities(600, 0), gaussian(300, 1)
    classifier = mc.ConformalClassifier(identity, "aps").calibrate(P[:9], y[:9])
    regressor = plain(9)
    for answer in [
        lambda rows: classifier.predict_p(P[300:][rows], True, 7),
        lambda rows: classifier.predict_set(P[300:][rows], 0.8, True, 7),
        lambda rows: regressor.predict_p(X[rows], targets[rows], True, 7),
    ]:
        alone = np.concatenate([answer(slice(row, row + 1)) for row in range(300)])
        assert np.array_equal(alone, answer(slice(None)))
    assert len(np.unique(alone)) == 300


def test_aps_gives_small_sets_around_a_forest(real_table):
    X, y = real_table("letter.csv", "letter")
    forest = RandomForestClassifier(50, random_state=0).fit(X[:8000], y[:8000])
    classifier = mc.ConformalClassifier(forest, "aps").calibrate(X[8000:11000], y[8000:11000])
    metrics = mc.evaluate(classifier, X[11000:15000], y[11000:15000], [0.9, 0.99]).metrics
    assert metrics["coverage_90"] >= 0.89
    assert metrics["coverage_99"] >= 0.985
    assert metrics["mean_set_size_90"] < 2.3


@pytest.mark.parametrize("cv", [None, 5])
def test_a_distributions_own_points_are_ties(cv):
    X, y = forecasts(1000, 0)
    model = LinearRegression() if cv else mc.Column("h")
    predictor = mc.ConformalRegressor(model, difficulty=mc.Column("sigma"), cv=cv)
    predictor.fit(X[["h", "sigma"]], y)
    distribution = predictor.predict_distribution(X.iloc[[0] * 1000])
    points = distribution.values(0)
    assert distribution.cdf(points, 0) == pytest.approx(np.arange(1000) / 1001)
    assert distribution.cdf(points, 1) == pytest.approx(np.arange(2, 1002) / 1001)


@pytest.mark.parametrize("shown_by", ["features", "order", "column"])
def test_a_learner_does_not_meet_the_relatives_of_the_rows_that_calibrate(shown_by):
    rng = np.random.default_rng(0)
    traits, own = rng.normal(size=(400, 3)), rng.normal(size=400)
    patient = np.repeat(np.arange(400), 5)
    patient = patient if shown_by == "order" else rng.permutation(patient)
    jitter = 1e-3 * rng.normal(size=(2000, 3)) * (shown_by != "features")
    X, new = (
        pd.DataFrame(v, columns=list("abc"))
        for v in (traits[patient] + jitter, rng.normal(size=(3000, 3)))
    )
    y, y_new = (
        X["a"] + own[patient] + 0.5 * rng.normal(size=2000),
        new["a"] + 1.118 * rng.normal(size=3000),
    )
    if shown_by == "column":
        X["patient"], new["patient"] = patient, 1000 + np.arange(3000)
    with warnings.catch_warnings(action="ignore"):
        predictor = mc.auto_calibrate(lambda X: X["a"], X, y, task="regression")
    assert mc.evaluate(predictor, new, y_new).metrics["coverage_90"] > 0.84
