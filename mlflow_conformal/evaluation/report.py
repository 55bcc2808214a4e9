"""``evaluate`` and its result."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mlflow_conformal.core.arrays import Array, Seed
from mlflow_conformal.core.errors import count
from mlflow_conformal.core.table import take
from mlflow_conformal.evaluation import diagnostics, metrics
from mlflow_conformal.evaluation.display import Displayed
from mlflow_conformal.evaluation.outcomes import Outcomes, as_levels, observe, suffix
from mlflow_conformal.evaluation.premises import independence_of, warn_of_seen_rows
from mlflow_conformal.predictors.base import ConformalPredictor, as_predictor
from mlflow_conformal.premises.assumptions import as_lines, as_table
from mlflow_conformal.premises.sample import Sample

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_EXAMPLES = 200


def digest(fingerprints: Array) -> str:
    """A name for a set of rows, whatever their order."""
    return hashlib.sha256(np.sort(fingerprints).tobytes()).hexdigest()[:16]


class Report(Displayed):
    """How a predictor did on labelled rows.

    Attributes
    ----------
    metrics
        Numbers by key, such as ``coverage_90``.
    groups
        A table with a row for each Mondrian category, class and requested group.
    examples
        A few of the rows, for plots.
    """

    def __init__(self, outcomes: Outcomes, examples: Any = None) -> None:
        self.outcomes = outcomes
        self.predictor = outcomes.predictor
        self.examples = examples
        self.metrics: dict[str, float] = metrics.overall(outcomes)

    def __len__(self) -> int:
        return len(self.outcomes)

    @cached_property
    def groups(self) -> pd.DataFrame:
        """See the class's attributes."""
        return metrics.by_group(self.outcomes)

    @property
    def calibration_id(self) -> str:
        """That of the predictor."""
        return self.predictor.calibration_id

    @cached_property
    def assumptions(self) -> pd.DataFrame:
        """The premises of the predictor's guarantee, and that of these figures."""
        own = as_table([independence_of(self.outcomes)])
        return pd.concat([self.predictor.assumptions, own], ignore_index=True)

    @property
    def guarantee(self) -> str:
        """The kind of guarantee that the predictor carries."""
        return self.predictor.guarantee.value

    @property
    def finite_metrics(self) -> dict[str, float]:
        """The metrics that can be logged."""
        return {name: value for name, value in self.metrics.items() if np.isfinite(value)}

    def worst_slab_coverage(self, X: Any, **options: Any) -> float:
        """Coverage at the first level in the worst slab of ``X``, the evaluated rows."""
        covered = self.outcomes.at("covered", self.outcomes.levels[0])
        return diagnostics.worst_slab_coverage(X, covered, **options)

    @property
    def plot_kinds(self) -> list[str]:
        """What ``plot`` can draw."""
        regression = self.predictor.task == "regression" and self.examples is not None
        return ["coverage", "groups", "p_values", "sizes", *["distributions"] * regression]

    def plot(self, kind: str = "coverage", ax: "Axes | None" = None) -> "Axes":
        """Draw ``coverage``, ``groups``, ``p_values``, ``sizes`` or ``distributions``."""
        from mlflow_conformal.evaluation import plots

        return plots.draw(kind, self, ax)

    def blocks(self) -> list[str | pd.DataFrame]:
        ends = [f"_{suffix(level)}" for level in self.outcomes.levels]
        names = dict.fromkeys(
            key.removesuffix(end) for key in self.metrics for end in ends if key.endswith(end)
        )
        by_level = pd.DataFrame(
            {"metric": list(names)}
            | {
                f"{end[1:]}%": [self.metrics.get(name + end, np.nan) for name in names]
                for end in ends
            }
        )
        rest = {key: value for key, value in self.metrics.items() if not key.endswith(tuple(ends))}
        return [
            f"{type(self.predictor).__name__} on {count(len(self))}",
            f"Guarantee: {self.predictor.guarantee.statement}",
            *as_lines(self.assumptions),
            by_level,
            pd.DataFrame([rest]),
            *self.group_blocks(),
        ]

    def group_blocks(self) -> list[pd.DataFrame]:
        """The main columns of ``groups`` at the first level, if there are groups."""
        end = suffix(self.outcomes.levels[0])
        size = "mean_width" if self.predictor.task == "regression" else "mean_set_size"
        shown = ["grouping", "group", "rows", f"coverage_{end}", f"{size}_{end}"]
        return [self.groups[shown].iloc[1:]] if self.outcomes.groupings else []


def evaluate(
    predictor: ConformalPredictor[Any],
    X: Any,
    y: Any,
    confidence: float | Sequence[float] = 0.9,
    groups: Any = None,
    smoothing: bool = False,
    random_state: Seed = 0,
    time: Any = None,
    entity: Any = None,
    independent: bool = False,
    unseen: bool = False,
) -> Report:
    """Measure coverage, efficiency and uniformity on labelled rows. Nothing is drawn or logged.

    Parameters
    ----------
    predictor
        A calibrated predictor.
    X, y
        Rows that it has not seen. ``y`` may name a column, and must for a Spark DataFrame.
    confidence
        One level or several.
    groups
        Columns to report by: a name or a list of names; one label a row; or a dict of these.
    smoothing
        Judge a classifier's smoothed sets.
    random_state
        The seed of the smoothed p-values.
    time, entity, independent, unseen
        As for ``calibrate``; by default the columns that it named. The metrics then have the
        coverage of the latest quarter of the rows, or of the average entity.

    Examples
    --------
    >>> from mlflow_conformal import Column, ConformalRegressor
    >>> rng = np.random.default_rng(0)
    >>> h = rng.normal(size=4000)
    >>> y = h + rng.normal(size=4000)
    >>> cp = ConformalRegressor(Column("h")).calibrate({"h": h[:2000]}, y[:2000])
    >>> round(evaluate(cp, {"h": h[2000:]}, y[2000:]).metrics["coverage_90"], 1)
    0.9
    """
    rows, levels = Sample.of(X, y, time, entity, independent, unseen), as_levels(confidence)
    [outcomes] = observe([as_predictor(predictor)], rows, levels, groups, smoothing, random_state)
    warn_of_seen_rows(outcomes)
    return Report(outcomes, examples_of(rows))


def examples_of(sample: Sample) -> Any:
    """A copy of a few rows, evenly spaced."""
    data = sample.rows.preview().data
    return take(data, np.arange(0, data.shape[0], -(-data.shape[0] // _EXAMPLES)))
