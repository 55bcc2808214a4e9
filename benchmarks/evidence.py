"""How often the gate and the monitor decide rightly. The real tables are read from a folder."""

import argparse
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import signal, special
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

import mlflow_conformal as mc
from mlflow_conformal.evaluation.drift import Monitor
from mlflow_conformal.evaluation.evidence import Evidence

RUNS = 100


def rows(rng: np.random.Generator, n: int, spread: float = 1, memory: float = 0) -> pd.DataFrame:
    noise = signal.lfilter([np.sqrt(1 - memory**2)], [1, -memory], rng.normal(size=n + 500))[500:]
    h = rng.normal(size=n)
    return pd.DataFrame({"h": h, "y": h + spread * noise, "shop": rng.integers(50, size=n)})


def calibrated(rng: np.random.Generator, n: int, **options: object) -> mc.ConformalRegressor:
    return mc.ConformalRegressor(mc.Column("h"), **options).calibrate(
        rows(rng, n), "y", independent=True
    )


def spread_for(predictor: mc.ConformalRegressor, coverage: float) -> float:
    """The noise at which this predictor covers exactly so much."""
    return predictor.predict_interval({"h": [0]})[0, 1] / special.ndtri(0.5 + coverage / 2)


def watched(predictor: mc.Predictor, batches: Iterable[pd.DataFrame], **options: object) -> Monitor:
    monitor = Monitor()
    for number, batch in enumerate(batches):
        monitor.add(
            str(number), Evidence.of(mc.evaluate(predictor, batch, "y", **options).evaluation)
        )
    return monitor


def gated(
    rng: np.random.Generator, coverage: float | None, n: int, memory: float = 0, tries: int = 1
) -> str:
    predictor, earlier = calibrated(rng, 2000), []
    spread = spread_for(predictor, coverage) if coverage else 1
    while len(earlier) < tries and not any(earlier):
        earlier.append(mc.gate(predictor, rows(rng, n, spread, memory), "y", earlier=earlier))
    return earlier[-1].outcome


def alarms(
    rng: np.random.Generator, size: int, *plan: tuple[int, int, float | None], memory: float = 0
) -> bool:
    predictor = calibrated(rng, size)
    batches = []
    for count, n, coverage in plan:
        table = rows(rng, count * n, spread_for(predictor, coverage) if coverage else 1, memory)
        batches += [table[start : start + n] for start in range(0, len(table), n)]
    return bool(watched(predictor, batches).alarms)


def one_category(rng: np.random.Generator) -> bool:
    predictor, table = calibrated(rng, 5000, mondrian=mc.Groups("shop")), rows(rng, 2500)
    table["y"] += np.where(table["shop"] == 7, 4 * (table["y"] - table["h"]), 0)
    found = watched(predictor, (table[start::5] for start in range(5))).alarms
    return "Coverage in category '7'" in found


def real(folder: Path) -> dict[str, Callable[[np.random.Generator], bool]]:
    bike = pd.read_csv(folder / "bike_sharing_hour.csv").rename(columns={"cnt": "y"})
    bike_days = [
        day
        for _, day in bike.drop(columns=["instant", "casual", "registered", "dteday"]).groupby(
            bike["dteday"]
        )
    ]
    elec = pd.read_csv(folder / "elec2.csv.gz").rename(columns={"class": "y"})
    elec_days = [day for _, day in elec.groupby(elec.index // 48)]

    def on_days(
        rng: np.random.Generator,
        days: list[pd.DataFrame],
        later: list[pd.DataFrame] | None,
        a_batch: int = 1,
    ) -> bool:
        days = [days[at] for at in rng.permutation(len(days))]
        train, calibration = pd.concat(days[:180]), pd.concat(days[180:280])
        forest, kind = RandomForestRegressor, mc.ConformalRegressor
        if "period" in train:
            forest, kind = RandomForestClassifier, mc.ConformalClassifier
        model = forest(20, min_samples_leaf=3).fit(train.drop(columns="y"), train["y"])
        predictor, later = kind(model).calibrate(calibration, "y"), later or days[280:480]
        batches = (pd.concat(later[at : at + a_batch]) for at in range(0, len(later), a_batch))
        return bool(watched(predictor, batches, unseen=True).alarms)

    return {
        "Bike, 200 random days, one a batch: alarms": lambda r: on_days(r, bike_days, None),
        "Bike, 20 days a batch: alarms": lambda r: on_days(r, bike_days, None, 20),
        "elec2, 200 random days, one a batch: alarms": lambda r: on_days(r, elec_days, None),
        "elec2, 20 days a batch: alarms": lambda r: on_days(r, elec_days, None, 20),
        "Bike, 2011's model in the first 30 days of 2012: alarms": lambda r: on_days(
            r, bike_days[:365], bike_days[365:395]
        ),
    }


SIMULATED: dict[str, Callable[[np.random.Generator], bool]] = {
    "A valid model, 2,000 rows: passes": lambda r: gated(r, None, 2000) == "pass",
    "81%, 2,000 rows: fails": lambda r: gated(r, 0.81, 2000) == "fail",
    "84%, 20 attempts of 200 rows: passes": lambda r: gated(r, 0.84, 200, tries=20) == "pass",
    "80%, 1,000 rows of AR(0.98) errors: passes": lambda r: gated(r, 0.8, 1000, 0.98) == "pass",
    "A valid model, 2,000 such rows: fails": lambda r: gated(r, None, 2000, 0.98) == "fail",
    "A valid model, 100 calibration rows, 20 × 1,000 rows: alarms": lambda r: alarms(
        r, 100, (20, 1000, None)
    ),
    "A valid model, 40 × 100 rows of AR(0.98) errors: alarms": lambda r: alarms(
        r, 1000, (40, 100, None), memory=0.98
    ),
    "75% for 300 rows, after 5,000 calm ones: alarms": lambda r: alarms(
        r, 1000, (5, 1000, None), (1, 300, 0.75)
    ),
    "75% for 3 × 100 rows, after 50 calm batches: alarms": lambda r: alarms(
        r, 1000, (50, 100, None), (3, 100, 0.75)
    ),
    "80% for 20,000 rows, 100 calibration rows: alarms": lambda r: alarms(r, 100, (20, 1000, 0.8)),
    "One of 50 categories at 26%, 2,500 rows: names it": one_category,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.evidence", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="with the bike table and elec2")
    folder = parser.parse_args().folder
    warnings.simplefilter("ignore")
    print("| Case | Runs |\n| --- | --- |")
    for cases, runs in ((SIMULATED, RUNS), (real(folder) if folder else {}, 30)):
        for name, case in cases.items():
            found = sum(case(np.random.default_rng(seed)) for seed in range(runs))
            print(f"| {name} | {found} of {runs} |", flush=True)
