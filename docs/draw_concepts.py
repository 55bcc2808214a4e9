"""Draw the pictures of concepts.md from simulated rows."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

import mlflow_conformal as mc

FOLDER = Path(__file__).with_name("pictures")
BLUE, RED, GREY = "#0072b2", "#d55e00", "#777777"
rng = np.random.default_rng(1)


def houses(n: int, uneven: bool) -> pd.DataFrame:
    """Predicted and true prices, in thousands."""
    predicted = np.sort(rng.uniform(100, 500, n))
    noise = 0.1 * predicted**2 / 300 if uneven else 30
    return pd.DataFrame({"predicted": predicted, "price": rng.normal(predicted, noise)})


def band(ax: Axes, predictor: mc.ConformalRegressor, rows: pd.DataFrame) -> pd.Series:
    """Draw the rows in their intervals. Gives those that are covered."""
    lower, upper = predictor.predict_interval(rows).T
    covered = rows["price"].between(lower, upper)
    ax.fill_between(rows["predicted"], lower, upper, color=BLUE, alpha=0.2, lw=0)
    ax.plot(rows["predicted"], np.column_stack([lower, upper]), color=BLUE, lw=1)
    ax.scatter(rows["predicted"], rows["price"], 4, np.where(covered, GREY, RED))
    ax.set(xlabel="Predicted price")
    return covered


def panels(n: int, **options: bool) -> np.ndarray:
    """A row of axes."""
    return plt.subplots(1, n, figsize=(9, 3.1), layout="constrained", squeeze=False, **options)[1][
        0
    ]


def how_it_works() -> None:
    rows, (left, right) = houses(1000, False).sample(frac=1, random_state=0), panels(2)
    predictor = mc.ConformalRegressor(mc.Column("predicted")).calibrate(rows, "price")
    reach = predictor.predict_interval({"predicted": [0]})[0, 1]
    errors, edges = (rows["price"] - rows["predicted"]).abs(), np.arange(25) * reach / 12
    left.hist(
        [errors[errors <= reach], errors[errors > reach]], edges, stacked=True, color=[GREY, RED]
    )
    left.axvline(reach, color=BLUE)
    left.set(title=f"90% of the calibration errors are below {reach:.0f}")
    left.set(xlabel="Absolute error", ylabel="Calibration rows")
    covered = band(right, predictor, houses(600, False))
    right.set(
        title=f"Prediction ± {reach:.0f} covers {covered.mean():.0%} of new rows", ylabel="Price"
    )


def average() -> None:
    rows, new = houses(3000, True).sample(frac=1, random_state=0), houses(1500, True)
    methods = {
        "One width": {},
        "A difficulty": {"difficulty": lambda X: X["predicted"] ** 2},
        "Mondrian categories": {"mondrian": mc.Bins("prediction", 4)},
    }
    for ax, (title, options) in zip(panels(3, sharey=True), methods.items(), strict=True):
        predictor = mc.ConformalRegressor(mc.Column("predicted"), **options).calibrate(
            rows, "price"
        )
        covered = band(ax, predictor, new)
        figures = f"{covered.mean():.0%} of all, {covered[-375:].mean():.0%} of the dearest quarter"
        ax.set_title(f"{title}\n{figures}", fontsize=10)
        ax.set_ylabel("Price")
        ax.label_outer()


def drift() -> None:
    rows, [ax] = houses(8000, False).sample(frac=1, random_state=0, ignore_index=True), panels(1)
    rows.loc[4500:, "price"] += 50
    predictor, new = mc.ConformalRegressor(mc.Column("predicted")), rows[2000:]
    fixed = new["price"].between(*predictor.calibrate(rows[:2000], "price").predict_interval(new).T)
    adaptive = mc.Stream(predictor, adapt="auto").run(new, "price", delay=24).covered
    for label, covered, colour in (("Calibrated once", fixed, RED), ("Adaptive", adaptive, BLUE)):
        ax.plot(pd.Series(np.asarray(covered)).rolling(300).mean(), color=colour, label=label)
    ax.axhline(0.9, color=GREY, ls="--", lw=1)
    ax.set(
        title="Prices rise after 2,500 rows", xlabel="Rows", ylabel="Coverage of the last 300 rows"
    )
    ax.yaxis.set_major_formatter(PercentFormatter(1, 0))
    ax.legend(frameon=False)


if __name__ == "__main__":
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    FOLDER.mkdir(exist_ok=True)
    for draw in (how_it_works, average, drift):
        draw()
        plt.savefig(FOLDER / f"{draw.__name__.replace('_', '-')}.png", dpi=100)
