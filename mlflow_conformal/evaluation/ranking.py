"""Several predictors on the same rows, ranked."""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import pandas as pd

from mlflow_conformal.core.checks import as_level
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.evaluation.display import Displayed
from mlflow_conformal.evaluation.gate import claims
from mlflow_conformal.evaluation.outcomes import observe, suffix
from mlflow_conformal.evaluation.premises import warn_of_seen_rows
from mlflow_conformal.evaluation.report import Report, examples_of
from mlflow_conformal.predictors.base import ConformalPredictor, as_predictor
from mlflow_conformal.premises.sample import Sample

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, repr=False)
class Comparison(Displayed):
    """Predictors from best to worst.

    Attributes
    ----------
    table
        One row for each predictor. Those whose coverage is refuted come last.
    reports
        Each predictor's report, by name.
    run_id
        The parent run, if the comparison was logged.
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
        return efficiency_key(next(iter(self.reports.values())).predictor, self.confidence)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw efficiency against worst-group coverage."""
        from mlflow_conformal.evaluation import plots

        return plots.tradeoff(self.table, self.efficiency, self.confidence, ax)

    def blocks(self) -> list[str | pd.DataFrame]:
        return [
            f"Best: {self.best}" if self.best else "Every predictor's coverage is refuted",
            self.table,
        ]


def efficiency_key(predictor: ConformalPredictor[Any], level: Fraction) -> str:
    """The metric by which smaller is better."""
    return (
        f"{'interval_score' if predictor.task == 'regression' else 'mean_set_size'}_{suffix(level)}"
    )


def rank_predictors(
    predictors: Mapping[str, ConformalPredictor[Any]],
    rows: Sample,
    confidence: float,
    groups: Any,
) -> Comparison:
    """Evaluate and rank, without logging."""
    if len({as_predictor(predictor).task for predictor in predictors.values()}) != 1:
        raise ConformalError("compare needs one or more predictors, all of the same task.")
    level = as_level(confidence)
    examples, reports, lines = examples_of(rows), {}, []
    for name, outcomes in zip(
        predictors, observe(list(predictors.values()), rows, [level], groups), strict=True
    ):
        warn_of_seen_rows(outcomes)
        report = reports[str(name)] = Report(outcomes, examples)
        cost, end = efficiency_key(report.predictor, level), suffix(level)
        keys = [
            cost,
            *(
                f"{k}_{end}"
                for k in ("coverage", "worst_group_coverage", "unbounded_rate", "mean_width")
            ),
            "crps",
        ]
        lines.append(
            {"name": str(name), "refuted": bool(claims(report, level)["refuted"].any())}
            | {key: report.metrics[key] for key in keys if key in report.metrics}
            | {"tie_break": report.metrics.get(f"bounded_{cost}", 0.0)}
        )
    # An infinite cost ranks last. Only among equals does the bounded rows' average count.
    table = pd.DataFrame(lines).sort_values(
        ["refuted", cost, f"unbounded_rate_{end}", "tie_break"], kind="stable"
    )
    return Comparison(table.drop(columns="tie_break").reset_index(drop=True), reports, level)
