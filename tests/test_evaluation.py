"""Reports, diagnostics, the gate and the monitor's statistics. None of these touches MLflow."""

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from scipy import stats
from synthetic import forecasts, gaussian, identity, plain, probabilities

import mlflow_conformal as mc
from mlflow_conformal.evaluation.drift import Monitor
from mlflow_conformal.evaluation.evidence import Evidence


def noise_for(coverage):
    """The noise at which intervals calibrated for 90% at noise 1 have this coverage."""
    return stats.norm.ppf(0.95) / stats.norm.ppf((1 + coverage) / 2)


def regional(n=3000, **options):
    return mc.ConformalRegressor(mc.Column("h"), **options).calibrate(*forecasts(n, 0))


class TestReport:
    def test_regression_metrics(self):
        predictor, (X, y) = regional(mondrian=mc.Groups("region")), forecasts(1000, 1)
        report = mc.evaluate(predictor, X, y, [0.9, 0.975], groups={"wide": X["sigma"] > 1})
        lower, upper = predictor.predict_interval(X, 0.975).T
        hits, distribution = (
            pd.Series((lower <= y) & (y <= upper)),
            predictor.predict_distribution(X),
        )
        by_group = pd.concat(
            [hits.groupby(X["region"]).mean(), hits.groupby(X["sigma"] > 1).mean()]
        )
        expected = {
            "coverage_97.5": hits.mean(),
            "worst_group_coverage_97.5": by_group.min(),
            "coverage_gap_97.5": abs(by_group - 0.975).mean(),
            "mean_width_97.5": np.mean(upper - lower),
            "median_width_97.5": np.median(upper - lower),
            "unbounded_rate_97.5": 0,
            "crps": distribution.crps(y).mean(),
            "mse": np.mean((y - X["h"]) ** 2),
            "mse_calibrated": np.mean((y - distribution.mean()) ** 2),
            "ks_statistic": stats.kstest(
                report.evaluation.outcomes.p_values.uniform, "uniform"
            ).statistic,
        }
        assert {key: report.metrics[key] for key in expected} == pytest.approx(expected)
        assert report.groups["coverage_97.5"].tolist() == pytest.approx([hits.mean(), *by_group])
        east = report.groups.set_index("group").loc["east"]
        q = predictor.calibration_.scores.sizes[0]
        k = -(-9 * (q + 1) // 10)
        law = stats.betabinom(east["rows"], k, q + 1 - k)
        assert east["coverage_pvalue_90"] == pytest.approx(
            law.cdf(round(east["coverage_90"] * east["rows"]))
        )

    def test_classification_metrics(self):
        classifier, (P, y) = (
            mc.ConformalClassifier(identity).calibrate(*probabilities(500, 0)),
            probabilities(500, 1),
        )
        report, sets = mc.evaluate(classifier, P, y, 0.6), classifier.predict_set(P, 0.6)
        sizes = sets.sum(axis=1)
        expected = {
            "mean_set_size_60": sizes.mean(),
            "singleton_rate_60": np.mean(sizes == 1),
            "empty_rate_60": np.mean(sizes == 0),
        }
        assert {key: report.metrics[key] for key in expected} == pytest.approx(expected)
        assert report.groups["coverage_60"][1:].tolist() == pytest.approx(
            [sets[y == k, k].mean() for k in range(4)]
        )
        assert report.metrics["size_stratified_coverage_60"] < report.metrics["coverage_60"] + 0.1

    def test_unbounded_rows_make_averages_infinite(self):
        X, y = forecasts(300, 1)
        X.loc[:2, "region"] = "west"
        report = mc.evaluate(regional(mondrian=mc.Groups("region")), X, y)
        assert (report.metrics["interval_score_90"], report.metrics["unbounded_rate_90"]) == (
            np.inf,
            0.01,
        )
        assert {"crps", "mean_width_90"}.isdisjoint(report.finite_metrics)
        assert {"bounded_crps", "bounded_mean_width_90"} <= report.finite_metrics.keys()

    def test_diagnostics_find_what_a_standard_regressor_misses(self):
        X, y = forecasts(6000, 1)
        standard = mc.evaluate(regional(), X, y)
        tailored = mc.evaluate(
            regional(difficulty=mc.Column("sigma"), mondrian=mc.Groups("region")), X, y
        )
        assert standard.worst_slab_coverage(X) < 0.7
        assert tailored.worst_slab_coverage(X) > 0.84
        useless = mc.evaluate(regional(difficulty=lambda X: np.exp(X["h"] / 10)), X, y)
        assert (
            useless.metrics["size_stratified_coverage_90"]
            < 0.75
            < tailored.metrics["size_stratified_coverage_90"]
        )

    def test_a_list_of_labels_is_not_a_list_of_columns(self):
        X, y = gaussian(100, 1)
        report = mc.evaluate(plain(), X.assign(a=0, b=1), y, groups=["a", "b"] * 50)
        assert report.groups["group"].tolist() == ["all", "a", "b"]

    def test_users_text_stays_text(self):
        X, y = gaussian(100, 1)
        report = mc.evaluate(plain(), X, y, groups=["<script>", "$\\bad{$\x1b[2J"] * 50)
        assert "<script>" not in report._repr_html_()
        assert "&lt;script&gt;" in report._repr_html_()
        assert "\x1b" not in repr(report)
        _, ax = pyplot.subplots()
        assert report.plot("groups", ax=ax) is ax
        ax.figure.canvas.draw()
        pyplot.close(ax.figure)

    def test_description_gives_each_categorys_reach(self):
        predictor = mc.ConformalRegressor(mc.Column("h"), mondrian=mc.Groups("g"))
        predictor.calibrate({"h": np.zeros(103), "g": ["a"] * 99 + ["b"] * 4}, np.arange(103))
        table = mc.describe(predictor, 0.95).categories
        assert table["highest_confidence"].tolist() == pytest.approx([0.99, 0.8])
        assert table["rows_lacking_for_95"].tolist() == [0, 15]


class TestGate:
    def rate(self, outcome, calibration, test, coverage=0.9, runs=200):
        return np.mean(
            [
                mc.gate(
                    plain(calibration, seed), *gaussian(test, seed + 10**6, noise_for(coverage))
                ).outcome
                == outcome
                for seed in range(runs)
            ]
        )

    def test_error_rates(self):
        assert self.rate("pass", 2000, 2000) >= 0.93
        assert self.rate("fail", 300, 10_000) <= 0.05
        assert self.rate("fail", 2000, 2000, coverage=0.81) >= 0.97
        assert self.rate("pass", 2000, 15, coverage=0.999, runs=20) == 0

    def test_a_valid_mondrian_model_passes_in_its_groups(self):
        def outcome(seed):
            predictor = mc.ConformalRegressor(mc.Column("h"), mondrian=mc.Groups("region"))
            return mc.gate(
                predictor.calibrate(*forecasts(3000, seed)),
                *forecasts(4000, seed + 999),
                groups="region",
            ).outcome

        assert np.mean([outcome(seed) == "pass" for seed in range(60)]) >= 0.9

    def test_the_rows_that_it_asks_for_settle_it(self):
        def gate(rows, earlier=()):
            h, rng = np.arange(rows) + 1000.0 * len(earlier), np.random.default_rng(0)
            missed = rng.permutation(rows) < rows // 10
            return mc.gate(plain(), {"h": h}, h + 9 * missed + rng.random(rows), earlier=earlier)

        decision = gate(40)
        assert (decision.outcome, bool(decision)) == ("inconclusive", False)
        assert f"{decision.rows_needed} more labelled rows" in decision.reasons[-1]
        assert gate(decision.rows_needed, [decision]).outcome == "pass"

    def test_a_neglected_group_fails_only_if_it_is_named(self):
        X, y = forecasts(3000, 1)
        assert mc.gate(regional(), X, y).outcome == "pass"
        decision = mc.gate(regional(), X, y, groups="region")
        assert decision.outcome == "fail"
        assert "region 'east'" in decision.reasons[0]

    def test_a_refuted_category_fails_though_the_whole_is_covered(self):
        X, y = forecasts(3000, 1)
        y = X["h"] + (y - X["h"]) * np.where(X["region"] == "north", 1.5, 0.8)
        decision = mc.gate(regional(mondrian=mc.Groups("region")), X, y)
        assert decision.report.metrics["coverage_90"] > 0.87
        assert (decision.outcome, "'north'" in decision.reasons[0]) == ("fail", True)

    def test_efficiency_counts_only_against_a_champion_that_covers(self):
        tight, wide = plain(), plain(seed=2, noise=2)
        calm, stormy = gaussian(2000, 3), gaussian(2000, 4, noise=2)
        assert mc.gate(wide, *calm, champion=tight).outcome == "fail"
        assert mc.gate(wide, *calm, champion=tight, margin=1).outcome == "pass"
        assert mc.gate(plain(seed=5), *calm, champion=tight).outcome == "pass"
        assert "sets no bar" in mc.gate(wide, *stormy, champion=tight).reasons[-1]

    def test_covering_by_being_unbounded_fails_and_never_wins(self):
        X, y = forecasts(2000, 1)
        X.loc[X["region"] == "east", "region"] = "west"
        mondrian = regional(mondrian=mc.Groups("region"))
        assert "only by being unbounded" in mc.gate(mondrian, X, y).reasons[0]
        assert mc.gate(mondrian, X, y, max_unbounded=0.5).outcome == "pass"
        assert mc.gate(mondrian, X, y, max_unbounded=0.5, champion=regional()).outcome == "fail"
        assert (
            mc.compare({"mondrian": mondrian, "plain": regional()}, X, y, log=False).best == "plain"
        )

    def test_calibration_rows_are_refused_even_after_a_trip_through_a_file(self, tmp_path):
        X, y = forecasts(3000, 0)
        table = pd.concat([X.assign(y=y)[:100], forecasts(1000, 1)[0].assign(y=50.0)])
        table.to_csv(tmp_path / "rows.csv")
        with pytest.raises(
            mc.ConformalError, match="100 of the 1,100 test rows were also used for calibration"
        ):
            mc.gate(regional(mondrian=mc.Groups("region")), pd.read_csv(tmp_path / "rows.csv"), "y")

    def test_a_refuted_predictor_is_never_the_best(self):
        test = gaussian(3000, 1)
        comparison = mc.compare(
            {"narrow": plain(noise=0.85), "wide": plain(noise=1.6)}, *test, log=False
        )
        assert comparison.table["name"].tolist() == ["wide", "narrow"]
        assert mc.compare({"narrow": plain(noise=0.5)}, *test, log=False).best is None


class TestMonitorStatistics:
    def alarms(self, seed, plan, calibration=1000):
        """The alarm after each batch of a plan of (rows, true coverage)."""
        predictor, monitor = plain(calibration, seed), Monitor()
        for number, (rows, coverage) in enumerate(plan, 1):
            batch = gaussian(rows, seed + 1000 * number, noise_for(coverage))
            monitor.add(str(number), Evidence.of(mc.evaluate(predictor, *batch).evaluation))
        return [line.alarm for line in monitor.history.values()]

    def test_false_alarms_are_rare_even_with_a_small_calibration_set(self):
        assert (
            np.mean([self.alarms(seed, [(500, 0.9)] * 8, 100)[-1] for seed in range(100)]) <= 0.05
        )

    @pytest.mark.parametrize("calm", [1, 5000])
    def test_a_fall_to_75_percent_alarms_within_300_rows(self, calm):
        assert (
            np.mean([self.alarms(seed, [(calm, 0.9), (300, 0.75)])[-1] for seed in range(60)])
            >= 0.9
        )

    def test_over_covering_and_the_return_from_it_do_not_alarm(self):
        assert (
            np.mean([self.alarms(seed, [(4000, 0.99), (2000, 0.93)])[-1] for seed in range(20)])
            == 0
        )
