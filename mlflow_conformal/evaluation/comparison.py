"""Several predictors on the same rows, ranked."""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING

import pandas as pd

from mlflow_conformal.core.checks import suffix
from mlflow_conformal.core.contracts import Request
from mlflow_conformal.evaluation.display import Displayed
from mlflow_conformal.evaluation.evidence import Evidence
from mlflow_conformal.evaluation.gate import tested_claims
from mlflow_conformal.evaluation.grouping import GroupsLike
from mlflow_conformal.evaluation.metrics import key_of
from mlflow_conformal.evaluation.observation import Evaluation, observe
from mlflow_conformal.evaluation.premises import warn_of_seen_rows
from mlflow_conformal.evaluation.report import Report
from mlflow_conformal.predictors.base import Predictor
from mlflow_conformal.premises.sample import Sample

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, repr=False)
class Comparison(Displayed):
    """Predictors from best to worst.

    Attributes
    ----------
    table : DataFrame
        One row for each predictor. Those whose coverage is refuted come last.
    reports : dict
        Each predictor's `Report`, by name.
    confidence : Fraction
        The level at which they were compared.
    run_id : str or None
        The parent run, if the comparison was logged.

    Examples
    --------
    >>> mc.compare({"plain": predictor}, X_test, y_test, log=False).efficiency
    'interval_score_90'
    """

    table: pd.DataFrame
    reports: dict[str, Report]
    confidence: Fraction
    run_id: str | None = None

    @property
    def best(self) -> str | None:
        """The name of the most efficient predictor that is not refuted; None if all are."""
        return None if self.table["refuted"].iloc[0] else str(self.table["name"].iloc[0])

    @property
    def efficiency(self) -> str:
        """The metric that ranks them."""
        return key_of(self._first.outcomes.cost, suffix(self.confidence))

    @property
    def _first(self) -> Evaluation:
        return next(iter(self.reports.values())).evaluation

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw efficiency against worst-group coverage.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default in a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            With the plot.
        """
        from mlflow_conformal.evaluation import plots

        return plots.tradeoff(self.table, self._first, plots.axes(ax))

    def blocks(self) -> list[str | pd.DataFrame]:
        return [
            f"Best: {self.best}" if self.best else "Every predictor's coverage is refuted",
            self.table,
        ]


def rank_predictors(
    predictors: Mapping[str, Predictor], sample: Sample, level: Fraction, groups: GroupsLike
) -> Comparison:
    """Evaluate and rank, without logging."""
    evaluations = observe(
        list(predictors.values()), sample, [level], groups, Request(level, seed=0)
    )
    reports, lines, end = {}, [], suffix(level)
    for name, evaluation in zip(map(str, predictors), evaluations, strict=True):
        warn_of_seen_rows(evaluation)
        report = reports[name] = Report(evaluation)
        outcomes, claim, figures = evaluation.outcomes, evaluation.claim.name, report.metrics
        cost, unbounded = key_of(outcomes.cost, end), f"unbounded_rate_{end}"
        keys = [cost, f"{claim}_{end}", f"worst_group_{claim}_{end}", unbounded]
        keys += [key_of(outcomes.size or outcomes.cost, end), "crps"]
        refuted = bool(tested_claims(Evidence.of(evaluation))["refuted"].any())
        # An infinite cost ranks last. Only among equals does the bounded rows' average count.
        rank = refuted, *(figures.get(key, 0) for key in (cost, unbounded, f"bounded_{cost}"))
        line = {"name": name, "refuted": refuted} | {k: figures[k] for k in keys if k in figures}
        lines.append((rank, line))
    table = pd.DataFrame([line for _, line in sorted(lines, key=lambda pair: pair[0])])
    return Comparison(table, reports, level)
