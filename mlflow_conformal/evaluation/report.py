"""``evaluate`` and its result."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from mlflow_conformal.core.assumptions import as_lines, as_table
from mlflow_conformal.core.checks import suffix
from mlflow_conformal.core.contracts import Request
from mlflow_conformal.core.errors import ConformalError, count, spelled_out, suggestion
from mlflow_conformal.core.threads import spaced
from mlflow_conformal.core.types import PerRow, Seed, TableLike
from mlflow_conformal.evaluation import diagnostics, metrics
from mlflow_conformal.evaluation.display import Displayed
from mlflow_conformal.evaluation.grouping import GroupsLike
from mlflow_conformal.evaluation.observation import Evaluation, as_levels, observe, or_usual
from mlflow_conformal.evaluation.premises import independence_of, warn_of_seen_rows
from mlflow_conformal.evaluation.validity import ClaimTest
from mlflow_conformal.inputs.table import take
from mlflow_conformal.predictors.base import Predictor
from mlflow_conformal.premises.sample import Sample

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_EXAMPLES = 200
_CLEARLY = 0.001


class Report(Displayed):
    """How a predictor did on labelled rows.

    Attributes
    ----------
    metrics : dict
        Numbers by key, such as ``coverage_90``.
    predictor : Predictor
        A copy of the predictor, as it was when it was measured.

    Examples
    --------
    >>> mc.evaluate(predictor, X_test, y_test).groups[["group", "rows"]]
      group  rows
    0   all  1000
    """

    def __init__(self, evaluation: Evaluation) -> None:
        self.evaluation, self.predictor = evaluation, evaluation.predictor
        self.metrics: dict[str, float] = metrics.overall(evaluation)
        data = evaluation.sample.rows.preview().data
        self._examples = take(data, spaced(data.shape[0], _EXAMPLES))

    def __len__(self) -> int:
        return len(self.evaluation)

    @cached_property
    def groups(self) -> pd.DataFrame:
        """A table with a row for each Mondrian category, class and requested group."""
        return metrics.by_group(self.evaluation)

    @property
    def calibration_id(self) -> str:
        """That of the predictor."""
        return self.predictor.calibration_id

    @cached_property
    def assumptions(self) -> pd.DataFrame:
        """The premises of the predictor's guarantee, and that of these figures."""
        own = as_table([independence_of(self.evaluation)])
        return pd.concat([self.predictor.assumptions, own], ignore_index=True)

    @property
    def guarantee(self) -> str:
        """The kind of guarantee that the predictor carries."""
        return self.predictor.guarantee.value

    @property
    def finite_metrics(self) -> dict[str, float]:
        """The metrics that can be logged."""
        return {name: value for name, value in self.metrics.items() if np.isfinite(value)}

    def worst_slab_coverage(self, X: TableLike, **options: int | float) -> float:
        """Find where coverage at the first level is worst.

        Parameters
        ----------
        X : table of shape (n, n_features)
            The rows that were evaluated.
        **options
            Those of `worst_slab_coverage`.

        Returns
        -------
        float
            The coverage in that slab.
        """
        return diagnostics.worst_slab_coverage(X, self.evaluation.claim.kept, **options)  # type: ignore[arg-type]

    @property
    def plot_kinds(self) -> list[str]:
        """What ``plot`` can draw."""
        outcomes = self.evaluation.outcomes
        needs = {"coverage": outcomes.p_values, "groups": True, "p_values": outcomes.p_values}
        shared = [kind for kind, has in (needs | {"sizes": outcomes.size}).items() if has]
        return [*outcomes.plots, *shared, *self.predictor.plots()]

    def plot(self, kind: str | None = None, ax: "Axes | None" = None) -> "Axes":
        """Draw one of ``plot_kinds``.

        Parameters
        ----------
        kind : str, optional
            By default the first: ``"coverage"``, a controller's ``"rates"``, or the
            ``"reliability"`` of probabilities. Others are ``"groups"``, ``"p_values"``,
            ``"sizes"``, and a regressor's ``"distributions"``.
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default in a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            With the plot.
        """
        from mlflow_conformal.evaluation import plots

        kind = kind or self.plot_kinds[0]
        if kind not in self.plot_kinds:
            raise ConformalError(f"There is no plot {kind!r}. {suggestion(kind, self.plot_kinds)}")
        ax = plots.axes(ax)
        if kind in self.predictor.plots():
            self.predictor.plots()[kind](self._examples, ax)
        elif kind in self.evaluation.outcomes.plots:
            self.evaluation.outcomes.plots[kind](ax)
        else:
            plots.SHARED[kind](self.evaluation, ax)
        return ax

    @property
    def summary(self) -> str:
        """The result in a sentence."""
        return self.predictor.calibration_.summary(self.evaluation.outcomes)

    def blocks(self) -> list[str | pd.DataFrame]:
        evaluation, calibration = self.evaluation, self.predictor.calibration_
        ends = [f"_{suffix(level)}" for level in evaluation.by_level]
        shown = {key: value for key, value in self.metrics.items() if self._is_telling(key, ends)}
        names = dict.fromkeys(
            key.removesuffix(end) for key in shown for end in ends if key.endswith(end)
        )
        by_level = pd.DataFrame(
            {"metric": [spelled_out(name) for name in names]}
            | {
                f"at {end[1:]}%": [self.metrics.get(name + end, np.nan) for name in names]
                for end in ends
            }
        )
        rest = {key: value for key, value in shown.items() if not key.endswith(tuple(ends))}
        return [
            self.summary,
            *(
                f"{claim.words.capitalize()} is only {claim.rate:.1%} on these rows, clearly below "
                f"the {suffix(1 - claim.bound)}% asked for."
                for claim in evaluation.outcomes.claims
                if ClaimTest(claim).p_values()[0] < _CLEARLY
            ),
            f"Measured: {type(self.predictor).__name__} on {count(len(self))}",
            f"Promise: {calibration.promise(evaluation.level)}",
            f"Guarantee: {self.predictor.guarantee.statement}",
            *as_lines(self.assumptions),
            by_level,
            *([pd.DataFrame([rest])] if rest else []),
            *group_blocks(self),
        ]

    def _is_telling(self, key: str, ends: list[str]) -> bool:
        """Whether a metric is defined, repeats no other, and counts something that happened."""
        value, evaluation = self.metrics[key], self.evaluation
        unstratified = key.removeprefix("size_stratified_")
        of_groups = key.startswith("worst_group_") or key.endswith(tuple(f"_gap{e}" for e in ends))
        return not (
            np.isnan(value)
            or (value == 0 and "_rate_" in key)
            or (of_groups and not evaluation.groupings)
            or (key != unstratified and value == self.metrics.get(unstratified))
            or any(one.root and one.name == key for one in evaluation.outcomes.averaged)
        )


def group_blocks(report: Report) -> list[pd.DataFrame]:
    """The groups at the first level, worst first, if there are any."""
    evaluation, outcomes = report.evaluation, report.evaluation.outcomes
    groupings = (evaluation.groupings | evaluation.crosses).items()
    claims = ((claim, *grouping) for claim in outcomes.claims for grouping in groupings)
    title, size = report.predictor.calibration_.title, outcomes.size or outcomes.cost
    return [metrics.worst_first(claims, title, size=size)] if groupings else []


def evaluate(
    predictor: Predictor,
    X: TableLike,
    y: PerRow,
    confidence: float | Sequence[float] | None = None,
    groups: GroupsLike = None,
    smoothing: bool = False,
    random_state: Seed = 0,
    time: PerRow = None,
    entity: PerRow = None,
    independent: bool = False,
    unseen: bool = False,
) -> Report:
    """Measure coverage, efficiency and uniformity on labelled rows. Nothing is drawn or logged.

    Parameters
    ----------
    predictor : Predictor
        A calibrated predictor.
    X : table of shape (n, n_features)
        Rows that it has not seen.
    y : array-like of shape (n,), or str
        Their targets, or the name of that column, which Spark needs.
    confidence : float or sequence of float, optional
        One level or several; by default 0.9, or a `RiskController`'s own.
    groups : str, list, array-like of shape (n,) or dict, optional
        Columns to report by: a name or a list of names; one label a row; or a dict of these.
    smoothing : bool, default=False
        Judge a classifier's smoothed sets.
    random_state : int or Generator, default=0
        The seed of the smoothed p-values.
    time, entity, independent, unseen
        As for ``calibrate``; by default the columns that it named. The metrics then have the
        coverage of the latest quarter of the rows, or of the average entity.

    Returns
    -------
    Report
        The figures, overall and by group.

    Examples
    --------
    >>> round(mc.evaluate(predictor, X_test, y_test).metrics["coverage_90"], 1)
    0.9
    """
    sample = Sample.of(X, y, time, entity, independent, unseen)
    levels = as_levels(or_usual(confidence, predictor))
    request = Request(levels[0], {"smoothing": smoothing}, random_state)
    [evaluation] = observe([predictor], sample, levels, groups, request)
    warn_of_seen_rows(evaluation)
    return Report(evaluation)
