"""The other methods, on models that cost little or nothing."""

from functools import partial
from typing import Any

import crepes
import numpy as np
from crepes import martingales
from crepes.extras import hinge
from mapie import classification, regression
from mapie.subsample import Subsample
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import KFold, LeaveOneOut

import mlflow_conformal as mc
from benchmarks.problems import Given, GivenProbabilities, N, features, forecasts, probabilities
from benchmarks.timing import close, race, race_header


def _similar_sizes(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return abs(ours.sum() / theirs.sum() - 1) < 0.15


def run() -> None:
    """Print the table."""
    race_header()
    _scores()
    _cross()
    _streams()


def _scores() -> None:
    (P, labels), (P_test, _) = probabilities(N, 0), probabilities(N, 1)
    model = GivenProbabilities().fit(P)
    for name in ("aps", "raps", "top_k"):
        ours = mc.ConformalClassifier(model, name).calibrate(P, labels)
        peer = classification.SplitConformalClassifier(
            model, 0.9, name, random_state=0
        ).conformalize(P, labels)
        options = (
            {}
            if name == "top_k"
            else {"conformity_score_params": {"include_last_label": "randomized"}}
        )
        race(
            f"Sets by `{name}`",
            partial(ours.predict_set, P_test, smoothing=name != "top_k"),
            [("MAPIE", lambda peer=peer, options=options: peer.predict_set(P_test, **options)[1])],
            agree=_similar_sizes,
        )
    (X, y), (X_test, _) = forecasts(N, 0), forecasts(N, 1)
    X, X_test = (np.asfortranarray(rows + np.array([0, -1.5, 1.5])) for rows in (X, X_test))
    middle, low, high = (Given(column).fit() for column in range(3))
    relative = regression.SplitConformalRegressor(middle, 0.9, "gamma").conformalize(X, y)
    race(
        "Intervals by the relative score",
        partial(mc.ConformalRegressor(middle, "relative").calibrate(X, y).predict_interval, X_test),
        [("MAPIE", lambda: relative.predict_interval(X_test)[1])],
    )
    cqr = regression.ConformalizedQuantileRegressor(
        [low, high, middle], 0.9, prefit=True
    ).conformalize(X, y)
    race(
        "Intervals by CQR",
        partial(
            mc.ConformalRegressor(middle, mc.CQR(low, high)).calibrate(X, y).predict_interval,
            X_test,
        ),
        [("MAPIE", lambda: cqr.predict_interval(X_test, symmetric_correction=True)[1])],
        agree=close(0.01),
    )


def _cross() -> None:
    X_test, _ = features(N, 1)
    bootstrap = partial(Subsample, 30, random_state=0)
    cases: list[tuple[str, int, Any, Any]] = [
        (
            "CV+, 5 folds",
            5000,
            KFold(5),
            regression.CrossConformalRegressor(LinearRegression(), 0.9, cv=KFold(5)),
        ),
        (
            "Jackknife+",
            500,
            LeaveOneOut(),
            regression.CrossConformalRegressor(LinearRegression(), 0.9, cv=LeaveOneOut()),
        ),
        (
            "Jackknife+-after-bootstrap",
            2000,
            bootstrap(),
            regression.JackknifeAfterBootstrapRegressor(
                LinearRegression(), 0.9, resampling=bootstrap()
            ),
        ),
    ]
    for name, rows, cv, peer in cases:
        ours = mc.ConformalRegressor(LinearRegression(), cv=cv).fit(*features(rows, 0))
        peer.fit_conformalize(*features(rows, 0))
        job = [("MAPIE", lambda peer=peer: peer.predict_interval(X_test)[1])]
        race(f"{name}, {rows:,} training rows", partial(ours.predict_interval, X_test), job)
    (P, labels), (P_test, _) = probabilities(2000, 0), probabilities(2000, 1)
    classifier = mc.ConformalClassifier(GivenProbabilities(), cv=KFold(5)).fit(P, labels)
    mapie = classification.CrossConformalClassifier(
        GivenProbabilities(), 0.9, cv=KFold(5)
    ).fit_conformalize(P, labels)
    race(
        "Cross-conformal sets, 2,000 × 2,000 rows",
        partial(classifier.predict_set, P_test),
        [("MAPIE", lambda: mapie.predict_set(P_test, agg_scores="crossval")[1])],
        agree=close(share=0.999),
    )


def _streams() -> None:
    (X, y), (X_test, y_test), given = forecasts(N, 0), forecasts(N, 1), Given().fit()
    regressor = mc.ConformalRegressor(given).calibrate(X, y)
    peer = crepes.ConformalRegressor().fit(y - X[:, 0])
    race(
        "Semi-online intervals",
        lambda: mc.Stream(regressor).run(X_test, y_test).intervals,
        [("crepes", lambda: peer.predict_int_online(X_test[:, 0], y_test, confidence=0.9))],
        agree=close(0.01),
    )
    (P, labels), (P_test, labels_test) = probabilities(N, 0), probabilities(N, 1)
    classes = np.arange(10)
    classifier = mc.ConformalClassifier(GivenProbabilities().fit(P)).calibrate(P, labels)
    wrapped = crepes.ConformalClassifier().fit(hinge(P, classes, labels))
    race(
        "Semi-online p-values, 10 classes",
        lambda: mc.Stream(classifier, smoothing=True).run(P_test, labels_test).class_p_values,
        [("crepes", lambda: wrapped.predict_p_online(hinge(P_test), classes, labels_test))],
        agree=close(2 / N),
    )

    def adaptive() -> np.ndarray:
        series = regression.TimeSeriesRegressor(given, method="aci", cv="prefit").fit(
            X[:1000], y[:1000]
        )
        ends = []
        for row in range(500):
            rows, label = X_test[row : row + 1], y_test[row : row + 1]
            ends.append(series.predict(rows, confidence_level=0.9, allow_infinite_bounds=True)[1])
            series.adapt_conformal_inference(rows, label, gamma=0.005, confidence_level=0.9)
        return np.concatenate(ends)

    def ours() -> np.ndarray:
        start = mc.ConformalRegressor(given).calibrate(X[:1000], y[:1000])
        return mc.Stream(start, adapt=0.005).run(X_test[:500], y_test[:500]).intervals

    race(
        "Adaptive conformal inference, 500 rows",
        ours,
        [("MAPIE", adaptive)],
        agree=close(0.25, 0.95),
    )
    p = np.random.default_rng(0).random(N)
    jumper = martingales.SimpleJumper(bf=martingales.EpsilonBettingFunction([-1, 0, 1]))
    for name, peer_martingale in [
        ("SimpleJumper", jumper),
        ("SleeperStayer", martingales.SleeperStayer()),
    ]:
        race(
            f"`{name}`",
            partial(getattr(mc, name)().capital, p),
            [("crepes", partial(peer_martingale.apply, p))],
            agree=close(1e-6),
        )
    race(
        "`SleeperDrifter`",
        partial(mc.SleeperDrifter().capital, p),
        [("crepes", partial(martingales.SleeperDrifter().apply, p))],
        agree=close(1e-6),
    )
