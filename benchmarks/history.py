"""The time of a check, by the number of batches before it."""

import time
from fractions import Fraction

import numpy as np

import mlflow_conformal as mc
from benchmarks.evidence import calibrated, rows
from mlflow_conformal.evaluation.evidence import Evidence
from mlflow_conformal.lifecycle.batches import BATCHES
from mlflow_conformal.lifecycle.journal import Journal
from mlflow_conformal.lifecycle.versions import require_version

URI, TIMED = "models:/history/1", 10


def run() -> None:
    rng = np.random.default_rng(0)
    mc.log_model(predictor := calibrated(rng, 2000), registered_model_name="history")
    print("| Earlier batches of 200 rows | Mean of ten checks, ms | Ratio |\n| --- | --- | --- |")
    stored, first = len(mc.check(URI, rows(rng, 200), "y").history), None
    for batches in (5, 1000, 10_000):
        journal = Journal(require_version(URI), "monitor", Fraction(9, 10))
        for number in range(stored + 1, batches):  # Stored as a check does, without its plots.
            evidence = Evidence.of(mc.evaluate(predictor, rows(rng, 200), "y").evaluation)
            journal.add(BATCHES, number, str(number), "parquet", evidence.to_bytes())
        mc.check(URI, rows(rng, 200), "y")
        start = time.perf_counter()
        stored = [len(mc.check(URI, rows(rng, 200), "y").history) for _ in range(TIMED)][-1]
        mean = (time.perf_counter() - start) / TIMED * 1000
        first = first or mean
        print(f"| {stored - TIMED:,} | {mean:,.0f} | {mean / first:.1f}× |", flush=True)
