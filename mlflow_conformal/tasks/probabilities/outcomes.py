"""How probabilities are judged."""

from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING

import numpy as np

from mlflow_conformal.core.contracts import Metric
from mlflow_conformal.core.drawing import BLUE, GREY, RED, label_text, percent
from mlflow_conformal.core.types import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BINS, _ROWS_A_BIN = 15, 30


def scoring_rules(probabilities: Array, y: Array, prefix: str = "") -> tuple[Metric, Metric]:
    """The log loss and the Brier score, as scikit-learn has them."""
    own = probabilities[np.arange(len(y)), y]
    squares = (probabilities**2).sum(axis=1) - 2 * own + 1
    brier = squares / 2 if probabilities.shape[1] == 2 else squares
    log_loss = -np.log(np.maximum(own, np.finfo(float).eps))
    return (
        Metric(f"{prefix}log_loss", log_loss, at_level=False),
        Metric(f"{prefix}brier_score", brier, at_level=False),
    )


def beyond(probabilities: Array, y: Array, level: Fraction) -> Array:
    """The share of each true class that lies outside the likeliest ``level`` of the probability.

    If the probabilities are calibrated, its mean is ``1 − level``. Overconfident ones give more.
    """
    own = probabilities[np.arange(len(y)), y, None]
    likelier, tied = (
        (probabilities * f(probabilities, own)).sum(axis=1) for f in (np.greater, np.equal)
    )
    return np.asarray(np.clip((likelier + tied - float(level)) / tied, 0, 1))


@dataclass(frozen=True)
class ReliabilityPlot:
    """Frequency against probability: of the second of two classes, or of the likeliest of more."""

    calibrated: Array
    raw: Array
    y: Array
    second: str

    def __call__(self, ax: "Axes") -> None:
        binary, rows = self.raw.shape[1] == 2, np.arange(len(self.y))
        what = f"class {label_text(self.second)}" if binary else "the likeliest class"
        ax.set(title="Reliability", xlabel=f"Probability of {what}", ylabel="Observed frequency")
        ax.plot([0, 1], [0, 1], color=GREY, ls="--", lw=1)
        for p, name, colour in (
            (self.raw, "The model", RED),
            (self.calibrated, "Calibrated", BLUE),
        ):
            about = 1 if binary else p.argmax(axis=1)
            stated, happened = p[rows, about], self.y == about
            n_bins = int(np.clip(len(rows) // _ROWS_A_BIN, 1, _BINS))
            edges = np.quantile(stated, np.arange(1, n_bins) / n_bins)
            _, bins, sizes = np.unique(edges.searchsorted(stated), False, True, True)
            x, y = (np.bincount(bins, values) / sizes for values in (stated, happened))
            error = 1.645 * np.sqrt(y * (1 - y) / sizes)
            ax.errorbar(x, y, error, fmt="o-", ms=4, lw=1, color=colour, label=name)
        ax.xaxis.set_major_formatter(percent)
        ax.yaxis.set_major_formatter(percent)
        ax.legend(frameon=False, title="With 90% intervals", loc="upper left")
