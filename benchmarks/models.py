"""Intervals in process, where the forest or the neighbour search is most of the work."""

import copy
from functools import partial

import crepes
import numpy as np
from crepes.extras import DifficultyEstimator
from sklearn.ensemble import RandomForestClassifier

import mlflow_conformal as mc
from benchmarks.problems import Given, N, features, forest
from benchmarks.timing import close, race, race_header
from mlflow_conformal.core.errors import count


def crepes_variance(
    jobs: int, X: np.ndarray, y: np.ndarray, width: int = 8, rows: int = 4000
) -> crepes.WrapRegressor:
    """crepes around the forest, normalized by the variance of the trees."""
    model = copy.copy(forest(width, rows)).set_params(n_jobs=jobs)
    difficulty = DifficultyEstimator().fit(learner=model, scaler=False, beta=0.5)
    return crepes.WrapRegressor(model).calibrate(X, y, de=difficulty)


def same_centres_and_order(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """crepes scales by the variance and we by its root, so widths agree only in their order."""
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    widths = np.diff(theirs)[np.argsort(np.diff(ours), axis=0), 0].ravel()
    return np.allclose(ours.mean(axis=1), theirs.mean(axis=1)) and (np.diff(widths) > -1e-9).all()


def run() -> None:
    """Print the table."""
    race_header()
    (X, y), (X_test, _) = features(2000, 1), features(N, 2)
    ours = mc.ConformalRegressor(forest(), difficulty="variance").calibrate(X, y)
    peers = [crepes_variance(jobs, X, y) for jobs in (1, -1)]
    for rows, goal in [(1, 2), (100, 2), (N, 4)]:
        jobs = [
            ("crepes", partial(peer.predict_int, X_test[:rows], confidence=0.9)) for peer in peers
        ]
        work = f"500 trees, variance, {count(rows)}"
        race(
            work, partial(ours.predict_interval, X_test[:rows]), jobs, goal, same_centres_and_order
        )
    plain, peer = (
        mc.ConformalRegressor(forest()).calibrate(X, y),
        crepes.WrapRegressor(forest()).calibrate(X, y),
    )
    race(
        "500 trees at `n_jobs=-1`, 10,000 rows",
        partial(plain.predict_interval, X_test),
        [("crepes", partial(peer.predict_int, X_test, confidence=0.9))],
    )
    train, labels = features(4000, 0)
    model = RandomForestClassifier(500, n_jobs=-1, random_state=0).fit(train, labels // 8)
    known = np.isin(y // 8, model.classes_)
    classifier = mc.ConformalClassifier(model).calibrate(X[known], y[known] // 8)
    wrapped = crepes.WrapClassifier(model).calibrate(X[known], y[known] // 8)
    race(
        "500 classification trees, 10,000 rows",
        partial(classifier.predict_set, X_test),
        [
            (
                "crepes",
                partial(wrapped.predict_set, X_test, confidence=0.9, smoothing=False, labels=False),
            )
        ],
        agree=close(share=0.999),
    )
    for width in (8, 1024):
        _neighbours(width)


def _neighbours(width: int) -> None:
    train, (X, y), (X_test, _) = (
        features(4000, 0, width),
        features(1000, 1, width),
        features(N, 2, width),
    )
    # crepes clips features to the training range, and we do not.
    X, X_test = (np.clip(rows, train[0].min(axis=0), train[0].max(axis=0)) for rows in (X, X_test))
    difficulty = mc.KNNDifficulty(25, beta=0.01, scale=False)
    ours = mc.ConformalRegressor(Given().fit(), difficulty=difficulty).calibrate(X, y, train)
    theirs = DifficultyEstimator().fit(train[0], y=train[1], k=25, scaler=False, beta=0.01)
    peer = crepes.WrapRegressor(Given().fit()).calibrate(X, y, de=theirs)
    for rows in (1, N):
        race(
            f"25 neighbours of 4,000, {width:,} columns, {count(rows)}",
            partial(ours.predict_interval, X_test[:rows]),
            [("crepes", partial(peer.predict_int, X_test[:rows], confidence=0.9))],
            agree=close(1e-6, 0.999),
        )
