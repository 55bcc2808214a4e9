"""Venn-Abers against MAPIE and the ``venn-abers`` package, around a model that costs nothing."""

from functools import partial

import numpy as np
import venn_abers
from mapie.calibration import VennAbersCalibrator

import mlflow_conformal as mc
from benchmarks.problems import GivenProbabilities, probabilities
from benchmarks.timing import close, race, race_header

GOAL = 5


def ours(P: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    """With every check of the input and of the premises."""
    return mc.VennAbers(GivenProbabilities().fit(P)).calibrate(P, y).predict_proba(new)


def by_mapie(P: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Of several classes, it calibrates each pair."""
    peer = VennAbersCalibrator(GivenProbabilities().fit(P), cv="prefit")
    return peer.fit(P, y).predict_proba(new)


def by_package(P: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Of several classes, each against the rest, which is its quicker way."""
    if P.shape[1] == 2:
        return venn_abers.VennAbers().fit(P, y).predict_proba(new)[0]
    return venn_abers.venn_abers.predict_proba_prefitted_va(P, y, new, va_tpe="one_vs_all")[0]


def run() -> None:
    """Print the table."""
    race_header()
    for classes, n in ((2, 1_000), (2, 10_000), (2, 100_000), (10, 1_000), (10, 10_000)):
        rows = *probabilities(n, 0, classes), probabilities(n, 1, classes)[0]
        peers = {"venn-abers": by_package} | ({"MAPIE": by_mapie} if classes == 2 else {})
        work = f"Calibrate on {n:,} rows and answer as many, {classes} classes"
        jobs = [(name, partial(peer, *rows)) for name, peer in peers.items()]
        race(work, partial(ours, *rows), jobs, GOAL, close(1e-9))
    (P, y), model = probabilities(10_000, 0, 2), GivenProbabilities().fit(np.zeros((1, 2)))
    own, package = mc.VennAbers(model).calibrate(P, y), venn_abers.VennAbers().fit(P, y)
    mapie = VennAbersCalibrator(model, cv="prefit").fit(P, y)
    for n in (1, 1_000, 100_000):
        new = probabilities(n, 1, 2)[0]
        jobs = [
            ("venn-abers", lambda new=new: package.predict_proba(new)[0]),
            ("MAPIE", partial(mapie.predict_proba, new)),
        ]
        race(f"Only answer {n:,}, 2 classes", partial(own.predict_proba, new), jobs, GOAL)


if __name__ == "__main__":
    run()
