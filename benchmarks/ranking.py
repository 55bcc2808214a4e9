"""The conformal arithmetic alone: 10,000 calibration rows and 10,000 test rows."""

import crepes
import numpy as np
from crepes.extras import hinge
from mapie.classification import SplitConformalClassifier
from mapie.regression import SplitConformalRegressor

import mlflow_conformal as mc
from benchmarks.problems import Given, GivenProbabilities, N, forecasts, probabilities
from benchmarks.timing import close, race, race_header


def run() -> None:
    """Print the table."""
    race_header()
    (P, labels), (P_test, _) = probabilities(N, 0), probabilities(N, 1)
    model = GivenProbabilities().fit(P)
    classifier = mc.ConformalClassifier(model).calibrate(P, labels)
    peer = crepes.ConformalClassifier().fit(hinge(P, model.classes_, labels))
    mapie = SplitConformalClassifier(model, 0.9).conformalize(P, labels)
    race(
        "Smoothed p-values, 10 classes",
        lambda: classifier.predict_p(P_test, smoothing=True),
        [("crepes", lambda: peer.predict_p(hinge(P_test), smoothing=True))],
        50,
        close(1 / N),
    )
    race(
        "Sets, 10 classes",
        lambda: classifier.predict_set(P_test),
        [("MAPIE", lambda: mapie.predict_set(P_test)[1])],
        10,
        close(share=0.999),
    )
    race(
        "Sets, 10 classes",
        lambda: classifier.predict_set(P_test),
        [("crepes", lambda: peer.predict_set(hinge(P_test), confidence=0.9, smoothing=False))],
    )

    (X, y), (X_test, y_test), given = forecasts(N, 0), forecasts(N, 1), Given().fit()
    h, errors = X_test[:, 0], y - X[:, 0]
    regressor = mc.ConformalRegressor(given).calibrate(X, y)
    split = SplitConformalRegressor(given, 0.9).conformalize(X, y)
    wrapped = crepes.WrapRegressor(given).calibrate(X, y)
    system = crepes.ConformalPredictiveSystem().fit(errors)
    for name, job in [
        ("MAPIE", lambda: split.predict_interval(X_test)[1]),
        ("crepes", lambda: wrapped.predict_int(X_test, confidence=0.9)),
    ]:
        race("Intervals", lambda: regressor.predict_interval(X_test), [(name, job)])
    race(
        "CDF values",
        lambda: regressor.predict_distribution(X_test).cdf(y_test),
        [("crepes", lambda: system.predict_p(h, y_test, smoothing=False))],
        50,
    )

    def our_report() -> list[float]:
        found = mc.evaluate(regressor, X_test, y_test).metrics
        return [1 - found["coverage_90"], found["mean_width_90"], found["crps"]]

    def their_report() -> np.ndarray:
        found = system.evaluate(h, y_test, confidence=0.9)
        return np.array([found["error"], found["eff_mean"], found["CRPS"]])

    race("Report with CRPS and KS", our_report, [("crepes", their_report)], 200, close(0.01))
