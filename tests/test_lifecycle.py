"""Tracking, promotion, monitoring and recalibration, on a real SQLite store."""

import sys

import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from synthetic import forecasts, gaussian, identity, plain, probabilities

import mlflow_conformal as mc
from mlflow_conformal.cli.server import free_port, running
from mlflow_conformal.lifecycle import registry

TEST = gaussian(1500, 100)


def register(predictor, **options):
    info = mc.log_model(predictor, registered_model_name="m", **options)
    return f"models:/m/{info.registered_model_version}"


def champion():
    return mlflow.MlflowClient().get_registered_model("m").aliases.get("champion")


def files(client, run_id, folder=None):
    return sorted(entry.path.rpartition("/")[2] for entry in client.list_artifacts(run_id, folder))


class TestLogging:
    def test_a_report_lands_on_the_run_and_on_the_model(self, store):
        predictor = mc.ConformalRegressor(mc.Column("h"), mondrian=mc.Groups("region")).calibrate(
            *forecasts(300, 0)
        )
        report = mc.evaluate(predictor, *forecasts(300, 1), [0.9, 0.999])
        info = mc.log_model(predictor, report=report, registered_model_name="m")
        run, model = store.get_run(info.run_id), store.get_logged_model(info.model_id)
        assert mlflow.active_run() is None
        assert {m.key: m.value for m in model.metrics} == run.data.metrics
        assert report.finite_metrics.items() < run.data.metrics.items()
        assert "mean_width_99.9" not in run.data.metrics
        assert {m.dataset_name for m in model.metrics} == {"evaluation"}
        assert {one.dataset.name for one in run.inputs.dataset_inputs} == {
            "calibration",
            "evaluation",
        }
        assert (
            run.data.params["conformal.mondrian"]
            == model.params["conformal.mondrian"]
            == "Groups('region')"
        )
        assert files(store, info.run_id, "report") == [
            "coverage.png",
            "distributions.png",
            "groups.json",
            "groups.png",
            "p_values.png",
            "sizes.png",
        ]
        assert len(mlflow.load_table("report/groups.json", [info.run_id])) == 4
        assert store.get_model_version("m", "1").tags["conformal.guarantee"] == "finite-sample"
        assert model.status == "READY"
        for uri in ("models:/m/1", info.model_uri, f"runs:/{info.run_id}/model"):
            assert mc.load_model(uri).calibration_id == predictor.calibration_id

    def test_awkward_labels_log_without_collisions(self, store):
        labels = np.array(["<=50K", ">50K", "a/../b", "_50K"])
        (P, y), (P_test, y_test) = probabilities(300, 0), probabilities(300, 1)
        classifier = mc.ConformalClassifier(identity, classes=labels).calibrate(P, labels[y])
        info = mc.log_model(classifier, report=mc.evaluate(classifier, P_test, labels[y_test]))
        assert (
            sum(key.startswith("group/class/") for key in store.get_run(info.run_id).data.metrics)
            == 4
        )

    def test_two_models_in_one_run_keep_their_own_records(self, store):
        predictors = [plain(), plain(500, nonconformity="signed")]
        with mlflow.start_run() as run:
            infos = [mc.log_model(p, report=mc.evaluate(p, *TEST), plots=False) for p in predictors]
        for predictor, info in zip(predictors, infos, strict=True):
            model = store.get_logged_model(info.model_id)
            assert model.params["conformal.calibration_id"] == predictor.calibration_id
            assert [m.value for m in model.metrics if m.key == "crps"] == [
                mc.evaluate(predictor, *TEST).metrics["crps"]
            ]
        assert files(store, run.info.run_id) == ["report", "report-2"]
        with pytest.raises(mc.ConformalError, match="another calibration"):
            mc.log_model(predictors[0], report=mc.evaluate(predictors[1], *TEST))

    def test_compare_logs_a_parent_with_a_child_for_each(self, store):
        X, y = forecasts(2000, 0)
        variants = {
            "plain": {},
            "$normalized": {"difficulty": mc.Column("sigma")},
            "mondrian": {"mondrian": mc.Groups("region")},
        }
        predictors = {
            k: mc.ConformalRegressor(mc.Column("h"), **v).calibrate(X, y)
            for k, v in variants.items()
        }
        result = mc.compare(predictors, *forecasts(2000, 1), groups="region")
        assert result.best == "mondrian"
        assert result.table["refuted"].tolist() == [False, True, True]
        children = mlflow.search_runs(filter_string=f"tags.mlflow.parentRunId = '{result.run_id}'")
        assert sorted(children["metrics.interval_score_90"]) == sorted(
            result.table["interval_score_90"]
        )
        assert files(store, result.run_id) == ["comparison.json", "comparison.png"]

    @pytest.mark.parametrize("by_alias", [True, False])
    def test_mlflow_evaluate(self, store, by_alias):
        info = mc.log_model(plain(), registered_model_name="m", confidence=0.8)
        store.set_registered_model_alias("m", "live", "1")
        data = TEST[0].assign(y=TEST[1], side=TEST[0]["h"] > 0)
        uri = "models:/m@live" if by_alias else info.model_uri
        result = mlflow.models.evaluate(
            uri, data, targets="y", model_type="conformal", evaluator_config={"groups": "side"}
        )
        assert result.metrics == mc.evaluate(plain(), data, "y", 0.8, "side").finite_metrics
        assert (
            len(store.get_metric_history(mlflow.last_active_run().info.run_id, "coverage_80")) == 1
        )
        assert "coverage_80" in {m.key for m in store.get_logged_model(info.model_id).metrics}
        assert result.artifacts["coverage"].content.size == (640, 440)

    def test_the_evaluator_stays_out_of_other_evaluations(self, store):
        data = pd.DataFrame({"y": TEST[1], "p": TEST[0]["h"]})
        result = mlflow.models.evaluate(
            data=data, targets="y", predictions="p", model_type="regressor"
        )
        assert "mean_squared_error" in result.metrics
        assert "coverage_90" not in result.metrics


class TestPromotion:
    def test_the_alias_moves_only_on_pass_and_rollback_walks_back(self, store):
        good = [register(plain(seed=seed)) for seed in range(3)]
        assert mc.promote(good[0], *TEST, dry_run=True).outcome == "pass"
        assert mc.promote(good[0], TEST[0][:15], TEST[1][:15]).outcome == "inconclusive"
        assert champion() is None
        results = [mc.promote(uri, *TEST) for uri in good]
        assert [(r.moved, r.previous) for r in results] == [(True, None), (True, "1"), (True, "2")]
        assert mc.promote(register(plain(noise=0.6)), *TEST).outcome == "fail"
        assert not mc.promote(good[2], *TEST).moved
        tags = store.get_model_version("m", "4").tags
        assert (tags["conformal.gate"], tags["conformal.gate.previous"]) == ("fail", "3")
        assert store.get_run(tags["conformal.gate.run_id"]).data.metrics["coverage_90"] < 0.8
        assert [mc.rollback("m").version for _ in range(2)] == ["2", "1"]
        with pytest.raises(mc.ConformalError, match="before version 1"):
            mc.rollback("m")
        assert [(m.action, m.version) for m in mc.history("m")] == [
            *(("promote", v) for v in "123"),
            ("rollback", "2"),
            ("rollback", "1"),
        ]
        assert mc.history("m")[1].run_id == results[1].run_id

    def test_a_holder_of_another_flavour_sets_no_bar_and_can_come_back(self, store):
        mlflow.sklearn.log_model(
            LinearRegression().fit(*TEST), name="m", registered_model_name="m", pip_requirements=[]
        )
        store.set_registered_model_alias("m", "champion", "1")
        assert "not a conformal model" in mc.promote(register(plain()), *TEST).reasons[-1]
        assert mc.rollback("m").version == "1"

    @pytest.mark.parametrize(
        ("method", "call", "holder"),
        [
            ("set_registered_model_tag", 1, "1"),
            ("set_registered_model_alias", 1, "1"),
            ("set_registered_model_tag", 2, "2"),
        ],
    )
    def test_a_crash_leaves_a_readable_history(self, store, monkeypatch, method, call, holder):
        uris = [register(plain(seed=seed)) for seed in range(3)]
        mc.promote(uris[0], *TEST)
        real, calls = getattr(mlflow.MlflowClient, method), iter(range(1, 9))
        with monkeypatch.context() as patch:
            patch.setattr(
                mlflow.MlflowClient,
                method,
                lambda *a: sys.exit() if next(calls) == call else real(*a),
            )
            with pytest.raises(SystemExit):
                mc.promote(uris[1], *TEST)
        assert str(champion()) == mc.history("m")[-1].version == holder
        mc.promote(uris[2], *TEST)
        assert [move.version for move in mc.history("m")] == list(dict.fromkeys(["1", holder, "3"]))
        assert mc.rollback("m").version == holder

    def test_an_alias_that_moves_meanwhile_is_left_alone(self, store, monkeypatch):
        uris = [register(plain(seed=seed)) for seed in range(2)]

        def gate_and_interfere(*arguments, **options):
            store.set_registered_model_alias("m", "champion", "2")
            return mc.gate(*arguments, **options)

        monkeypatch.setattr(registry, "gate", gate_and_interfere)
        result = mc.promote(uris[0], *TEST)
        assert (result.outcome, result.moved, str(champion()), mc.history("m")) == (
            "inconclusive",
            False,
            "2",
            [],
        )

    def test_what_is_missing_is_named(self, store):
        uri = register(plain())
        for call, message in [
            (lambda: mc.check("models:/m@champion", *TEST), "has no alias 'champion'"),
            (lambda: mc.rollback("m"), "has no alias 'champion'"),
            (lambda: mc.promote("models:/other/1", *TEST), "'other'"),
            (lambda: mc.promote("models:/m/9", *TEST), "models:/m/9"),
            (lambda: mc.promote("runs:/1/model", *TEST), "not a registered version"),
            (lambda: mc.promote(uri, *TEST, alias="latest"), "cannot be an alias"),
            (lambda: mc.promote(uri, *gaussian(2000, 0)), "used for calibration"),
        ]:
            with pytest.raises(mc.ConformalError, match=message):
                call()


class TestMonitoring:
    def test_batches_accumulate_once_each_until_they_alarm(self, store):
        uri, (X, y) = register(plain()), gaussian(600, 1)
        assert mc.check(uri, X[:400], y[:400]).counted == 400
        assert mc.check(uri, X[:400][::-1], y[:400][::-1]).counted == 0
        calm = mc.check(uri, X, y)
        assert (calm.counted, calm.alarm, calm.history["rows"].tolist()) == (200, False, [400, 200])
        tight = mc.check(uri, *gaussian(500, 2, noise=0.5))
        assert (tight.alarm, tight.over_covers) == (False, True)
        alarms = [mc.check(uri, *gaussian(40, seed, noise=1.7)).alarm for seed in range(3, 9)]
        assert alarms == sorted(alarms)
        assert (alarms[0], alarms[-1]) == (False, True)
        assert [m.step for m in store.get_metric_history(calm.run_id, "coverage_90")][:3] == [
            400,
            600,
            1100,
        ]
        assert "coverage_over_time.png" in files(store, calm.run_id)

    def test_an_id_that_returns_hides_no_rows_and_another_level_clears_no_alarm(self, store):
        uri = register(plain())
        assert [
            mc.check(uri, *gaussian(300, n, noise=n), batch_id="daily").alarm for n in (1, 2)
        ] == [False, True]
        assert not mc.check(uri, *gaussian(5, 3), confidence=0.8).alarm
        assert store.get_model_version("m", "1").tags["conformal.last_check"] == "alarm"

    def test_a_sorted_batch_is_no_drift(self, store):
        X, y = gaussian(1000, 1)
        order = np.argsort(-abs(y - X["h"]).to_numpy())
        assert not mc.check(register(plain()), X.iloc[order], y[order]).alarm

    @pytest.mark.parametrize(
        "options",
        [
            {"cv": 5},
            {"cv": 5, "nonconformity": "signed"},
            {"weights": lambda X: 2 + np.tanh(X["h"])},
        ],
    )
    def test_other_kinds_of_predictor_are_monitored_too(self, store, options):
        model = LinearRegression().fit(*gaussian(500, 9))
        uri = register(mc.ConformalRegressor(model, **options).fit(*gaussian(1000, 0)))
        assert [
            mc.check(uri, *gaussian(500, seed, noise)).alarm for seed, noise in [(1, 1), (2, 1.6)]
        ] == [False, True]

    def test_drift_recalibrate_promote_and_a_refused_rollback(self, store):
        mc.promote(register(plain(), confidence=0.8, threshold_column="limit"), *TEST)
        assert mc.check("models:/m@champion", *gaussian(500, 1, noise=2)).alarm
        info = mc.recalibrate("models:/m@champion", *gaussian(1000, 2, noise=2))
        assert (str(info.registered_model_version), str(champion())) == ("2", "1")
        assert store.get_model_version("m", "2").tags["conformal.parent"] == "models:/m/1"
        reply = mlflow.pyfunc.load_model("models:/m/2").predict(
            pd.DataFrame({"h": [0.0], "limit": [1]})
        )
        assert (reply["confidence"][0], len(reply["p_below"][0])) == (0.8, 1)
        assert reply["calibration_id"][0] == plain(1000, 2, noise=2).calibration_id
        assert mc.promote("models:/m/2", *gaussian(1500, 3, noise=2)).moved
        with pytest.raises(mc.ConformalError, match="raised an alarm"):
            mc.rollback("m")
        assert mc.rollback("m", force=True).version == "1"

    def test_a_window_keeps_the_latest_scores(self, store):
        X, y = forecasts(900, 0)
        X.loc[800:, "region"] = "west"

        def calibrated(rows):
            return mc.ConformalRegressor(mc.Column("h"), mondrian=mc.Groups("region")).calibrate(
                X[rows], y[rows]
            )

        uri = register(calibrated(slice(500)))
        renewed = mc.load_model(mc.recalibrate(uri, X[500:], y[500:], window=600).model_uri)
        assert np.array_equal(
            renewed.predict_interval(X), calibrated(slice(300, None)).predict_interval(X)
        )
        with pytest.raises(mc.ConformalError, match="also used for calibration"):
            mc.recalibrate(uri, X, y, window=600)
        mc.recalibrate(uri, X[500:], y[500:], adapt=0.01)
        assert store.get_model_version("m", "3").tags["conformal.guarantee"] == "long-run"


def test_the_whole_life_against_a_real_server(store, tmp_path):
    with running(
        "server", "--backend-store-uri", mlflow.get_tracking_uri(), "--workers", "1"
    ) as server:
        mlflow.set_tracking_uri(server.url)
        mlflow.set_experiment("remote")
        assert mc.promote(register(plain()), *TEST).moved
        assert [
            mc.check("models:/m@champion", *gaussian(300, seed, noise)).alarm
            for seed, noise in [(1, 1), (2, 2)]
        ] == [False, True]
        mc.recalibrate("models:/m@champion", *gaussian(1000, 3, noise=2))
        assert mc.promote("models:/m/2", *gaussian(1500, 4, noise=2)).moved
        assert mc.rollback("m", force=True).version == "1"
        with pytest.raises(mc.ConformalError, match="no alias 'other'"):
            mc.check("models:/m@other", *TEST)


def test_an_unreachable_server_is_an_error_without_retries(store):
    mlflow.set_tracking_uri(f"http://user:secret@127.0.0.1:{free_port()}")
    for call in (
        lambda: mc.promote("models:/m/1", *TEST),
        lambda: mc.log_model(plain()),
        lambda: mc.load_model("models:/m/1"),
    ):
        with pytest.raises(
            mc.ConformalError, match=r"Cannot reach the MLflow server at http://127\.0\.0\.1"
        ):
            call()
