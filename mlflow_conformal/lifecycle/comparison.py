"""Compare predictors and log the comparison."""

from collections.abc import Mapping
from dataclasses import replace

from mlflow_conformal.core.checks import as_level
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.types import PerRow, TableLike
from mlflow_conformal.evaluation.comparison import Comparison, rank_predictors
from mlflow_conformal.evaluation.description import settings
from mlflow_conformal.evaluation.grouping import GroupsLike
from mlflow_conformal.evaluation.observation import or_usual
from mlflow_conformal.flavor.connection import require_server
from mlflow_conformal.flavor.loading import load_model
from mlflow_conformal.lifecycle.runs import PREFIX, RunLog, in_run
from mlflow_conformal.lifecycle.tracking import write_report
from mlflow_conformal.predictors.base import Predictor
from mlflow_conformal.premises.sample import Sample


def compare(
    predictors: Mapping[str, Predictor | str],
    X: TableLike,
    y: PerRow,
    confidence: float | None = None,
    groups: GroupsLike = None,
    log: bool = True,
    time: PerRow = None,
    entity: PerRow = None,
    independent: bool = False,
    unseen: bool = False,
) -> Comparison:
    """Rank predictors on the same rows. A model that several of them wrap runs once.

    The best has the smallest interval score or mean set size among those whose coverage is not
    refuted, overall, in ``groups`` or in their own categories.

    Parameters
    ----------
    predictors : dict
        Calibrated predictors, or their URIs, by name.
    X, y, confidence, groups, time, entity, independent, unseen
        As for `gate`.
    log : bool, default=True
        Log a parent run with the table and a plot, and a child run for each predictor.

    Returns
    -------
    Comparison
        The ranking, and each predictor's report.

    Examples
    --------
    >>> scaled = mc.ConformalRegressor(mc.Column("h"), "relative").calibrate(X_cal, y_cal)
    >>> mc.compare({"plain": predictor, "scaled": scaled}, X_test, y_test).best
    'plain'
    """
    if not isinstance(predictors, Mapping) or not predictors:
        raise ConformalError("compare takes predictors by name, as in {'plain': a, 'knn': b}.")
    if log:
        require_server()
    loaded = {name: load_model(p) if isinstance(p, str) else p for name, p in predictors.items()}
    confidence = or_usual(confidence, next(iter(loaded.values())))
    comparison = rank_predictors(
        loaded, Sample.of(X, y, time, entity, independent, unseen), as_level(confidence), groups
    )
    if not log:
        return comparison
    with in_run("compare", child=True) as run_id:
        parent = RunLog(run_id)
        parent.params({"confidence": confidence, "predictors": len(loaded)})
        parent.client.set_tag(run_id, f"{PREFIX}.best", comparison.best or "none")
        parent.note(comparison)
        if comparison.best is not None:
            parent.metrics(comparison.reports[comparison.best].finite_metrics)
        parent.table(comparison.table, "comparison.json")
        parent.figure(comparison.plot, "comparison.png")
        for place, (name, refuted) in enumerate(
            comparison.table[["name", "refuted"]].to_numpy(), 1
        ):
            with in_run(name, child=True) as child_id:
                child, report = RunLog(child_id), comparison.reports[name]
                child.params(settings(report.predictor) | {"rank": place, "refuted": refuted})
                write_report(child, report, plots=False)
    return replace(comparison, run_id=run_id)
