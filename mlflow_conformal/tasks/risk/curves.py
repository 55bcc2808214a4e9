"""The plot of each rate against the share of the rows that are decided."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mlflow_conformal.core.contracts import Claim
from mlflow_conformal.core.drawing import GREY, percent
from mlflow_conformal.core.types import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_POINTS, _FEWEST_ROWS = 400, 20


@dataclass(frozen=True)
class Curve:
    """How a claim's rate would move, were more or fewer rows decided in the way that it is about.

    Attributes
    ----------
    score, loss, decided
        The highest scores are decided first, at these losses. Some rows really were.
    of_all_losses
        Whether the rate is the share of all losses that is avoided, as recall is.
    """

    claim: Claim
    score: Array
    loss: Array
    decided: Array
    of_all_losses: bool = False

    def points(self) -> tuple[Array, Array]:
        """Shares decided, and the rate at each."""
        order = np.argsort(-self.score.ravel())
        score, lost = self.score.ravel()[order], np.cumsum(self.loss.ravel()[order])
        sizes = np.flatnonzero(np.append(score[1:] < score[:-1], True)) + 1
        sizes = sizes[sizes >= min(_FEWEST_ROWS, len(score))]
        sizes = np.append(sizes[:: len(sizes) // _POINTS + 1], len(score))
        out_of = max(lost[-1], 1e-9) if self.of_all_losses else sizes
        return sizes / len(score), 1 - lost[sizes - 1] / out_of


@dataclass(frozen=True)
class RatePlot:
    """A curve for each claim, with its promise and the controller's own point."""

    curves: tuple[Curve, ...]
    what: str = "rows"

    def __call__(self, ax: "Axes") -> None:
        ax.set(title="Rates against the share decided", ylabel="Observed rate")
        ax.set(xlabel=f"Share of the {self.what} decided that way, the surest first")
        ways = {"precision": "accepted", "accuracy": "decided"}
        for curve in self.curves:
            claim = curve.claim
            label = f"{claim.words}, by the share {ways.get(claim.name, 'rejected')}"
            [line] = ax.plot(*curve.points(), label=label)
            ax.axhline(float(1 - claim.bound), color=line.get_color(), ls="--", lw=1)
            ax.plot(np.mean(curve.decided), claim.rate, "o", color=line.get_color(), ms=8)
        ax.plot([], [], "o", color=GREY, label="the controller")
        ax.plot([], [], "--", color=GREY, lw=1, label="promised")
        lowest = min(float(1 - curve.claim.bound) for curve in self.curves)
        lowest = np.nanmin([lowest, *(curve.claim.rate for curve in self.curves)])
        ax.set(xlim=(0, 1), ylim=(max(2.5 * lowest - 1.5, 0) - 0.01, 1.01))
        ax.xaxis.set_major_formatter(percent)
        ax.yaxis.set_major_formatter(percent)
        ax.legend(frameon=False, fontsize=8)
