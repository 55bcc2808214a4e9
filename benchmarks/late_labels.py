"""Streams on hourly series whose labels come a day late, beside MAPIE's adaptive method.

Each file has the columns ``time`` and ``y``. MAPIE answers a day at a time and then learns from
it, so its labels are 1 to 24 rows late, and its step is the best of three in hindsight.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from mapie.regression import TimeSeriesRegressor
from scoringrules import interval_score
from sklearn.ensemble import RandomForestRegressor

import mlflow_conformal as mc
from benchmarks.problems import Given
from benchmarks.timing import header, row

DAY, WEEK, MOST_HOURS = 24, 168, 8760


def mapie(h: np.ndarray, y: np.ndarray, known: int, gamma: float) -> np.ndarray:
    """Its intervals. An infinite end is moved to the most extreme error so far."""
    peer = TimeSeriesRegressor(Given().fit(), method="aci", cv="prefit").fit(h[:known], y[:known])
    ends, errors = [], y[:, None] - h
    for start in range(known, len(y), DAY):
        day = slice(start, start + DAY)
        found = peer.predict(h[day], confidence_level=0.9, allow_infinite_bounds=True)[1][..., 0]
        ends.append(np.clip(found, h[day] + errors[:start].min(), h[day] + errors[:start].max()))
        peer.adapt_conformal_inference(h[day], y[day], gamma=gamma, confidence_level=0.9)
        peer.update(h[day], y[day])
    return np.vstack(ends)


def compare(series: pd.Series, lags: bool) -> tuple[float, float, float]:
    """Our coverage, that of our 80% quantile, and our interval score over MAPIE's."""
    X = pd.DataFrame({"hour": series.index.hour, "day": series.index.day_of_week}, series.index)
    if lags:
        X = X.assign(yesterday=series.shift(DAY), last_week=series.shift(WEEK))
    X, y = X[WEEK:], series.to_numpy()[WEEK:]
    trained, known = int(0.35 * len(y)), int(0.15 * len(y))
    forest = RandomForestRegressor(50, min_samples_leaf=5, random_state=0)
    h, y = forest.fit(X[:trained], y[:trained]).predict(X[trained:])[:, None], y[trained:]
    rows = np.column_stack([h, np.arange(len(y))])
    predictor = mc.ConformalRegressor(mc.Column(0)).calibrate(rows[:known], y[:known], time=1)
    ours = mc.Stream(predictor, adapt="auto").run(rows[known:], y[known:], delay=DAY)
    own, *peers = (
        interval_score(y[known:], *ends.T, 0.1, backend="numpy").mean()
        for ends in (ours.intervals, *(mapie(h, y, known, g) for g in (0.001, 0.005, 0.02)))
    )
    return ours.coverage, (y[known:] <= ours.distribution.quantile(0.8)).mean(), own / min(peers)


def one_row(scores: int) -> float:
    """The median milliseconds of a run of one row."""
    h, y = np.random.default_rng(0).normal(size=(2, scores + 200, 1))
    stream = mc.Stream(mc.ConformalRegressor(mc.Column(0)).calibrate(h[:scores], y[:scores]))
    times = []
    for at in range(scores, len(y)):
        start = time.perf_counter()
        stream.run(h[at : at + 1], y[at : at + 1])
        times.append(time.perf_counter() - start)
    return 1000 * float(np.median(times))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    warnings.showwarning = lambda *_, **__: None
    header("Series", "Features", "Coverage", "80% quantile", "Interval score over MAPIE's")
    ratios = []
    for file in parser.parse_args().files:
        series = pd.read_csv(file, index_col="time", parse_dates=True)["y"][:MOST_HOURS]
        for lags in (False, True):
            coverage, met, ratio = compare(series, lags)
            ratios.append(ratio)
            row(
                file.stem,
                "With lags" if lags else "Calendar",
                f"{coverage:.1%}",
                f"{met:.1%}",
                f"{ratio:.2f}",
            )
    row("Geometric mean", "", "", "", f"{np.exp(np.log(ratios).mean()):.2f}")
    print(*(f"\nOne row at {n:,} scores: {one_row(n):.1f} ms" for n in (1000, 100_000)))
