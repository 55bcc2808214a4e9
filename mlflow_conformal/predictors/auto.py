"""Choose the tightest method, with labels that never calibrate it."""

from fractions import Fraction
from typing import Any

import numpy as np

from mlflow_conformal.core.arrays import Array
from mlflow_conformal.core.autolog import without_autologging
from mlflow_conformal.core.checks import as_level
from mlflow_conformal.core.errors import ConformalError, listing
from mlflow_conformal.core.sources import Columns
from mlflow_conformal.models.base import Model
from mlflow_conformal.models.tasks import infer_task
from mlflow_conformal.models.training import Training
from mlflow_conformal.predictors.base import ConformalPredictor
from mlflow_conformal.predictors.classifier import ConformalClassifier
from mlflow_conformal.predictors.members import Member, Members, as_model
from mlflow_conformal.predictors.regressor import ConformalRegressor
from mlflow_conformal.premises.sample import Sample
from mlflow_conformal.scores.classification import CLASS_SCORES
from mlflow_conformal.scores.regression import capped
from mlflow_conformal.signals.mondrian import Bins, ByClass
from mlflow_conformal.signals.quantiles import TreeQuantiles
from mlflow_conformal.signals.residuals import ResidualQuantiles

_FEWEST_ROWS = 60
_MOST_ROWS = 10_000
_FOLDS = 3
_STANDARD_ERRORS = 2
_MISSES_A_BIN = 10


@without_autologging()
def auto_calibrate(
    model: Any,
    X: Any,
    y: Any,
    train: tuple[Any, Any] | None = None,
    confidence: float = 0.9,
    per_class: bool = False,
    task: str | None = None,
    time: Any = None,
    entity: Any = None,
    independent: bool = False,
    unseen: bool = False,
    **options: Any,
) -> Any:
    """Calibrate with the score, difficulty and categories that do best at ``confidence``.

    Methods are judged by interval score or set size: on out-of-bag or cross-fitted predictions
    of ``train``, or without it on half of the calibration rows, which then give no scores. So the
    finite-sample guarantee holds. ``candidates`` of the result lists what was tried, and the
    result is served at ``confidence``. No method that stores rows is tried.

    Parameters
    ----------
    model, X, y, train, time, entity, independent, unseen
        As for the predictors and their ``calibrate``.
    per_class
        For a classifier, cover every class at the level.
    task
        ``"regression"`` or ``"classification"``; by default what the model's output suggests.
    **options
        Constructor arguments that every candidate must have, such as ``bounds`` or ``mondrian``.
    """
    rows = Sample.of(X, y, time, entity, independent, unseen)
    level, adapter, shown = as_level(confidence), as_model(model), rows.rows.preview()
    task = task or ("classification" if "classes" in options else infer_task(adapter, shown))
    kind = _kind(task, per_class, options)
    # The scout reads every column that any candidate may need.
    widest = {"difficulty": "model"} if kind is ConformalRegressor else {}
    scout: ConformalPredictor[Any] = kind(adapter, **widest | options)
    member, scout.confidence_ = scout.bind(rows), float(level)
    enough = train is not None or len(rows) >= 2 * _FEWEST_ROWS
    found = scout.find_training(rows, train, enough, share=1 / 2)
    if found[0] is None or len(found[0]) < _FEWEST_ROWS:
        plain: ConformalPredictor[Any] = kind(model, **options)
        member, plain.confidence_ = plain.bind(rows), float(level)
        training, rows, spent = plain.find_training(rows, train, member.learns)
        return plain.complete(member, rows, training, spent)
    training, rows, spent = found[0], found[1], found[2]

    def candidate(method: dict[str, Any]) -> tuple[ConformalPredictor[Any], Member]:
        predictor = scout.replace(**kind(model, **method | options).get_params(deep=False))
        return predictor, predictor.new_member(member.model, shown.data)

    methods = _methods(scout.task, member.model, level, len(rows))
    methods = [{k: v for k, v in method.items() if k not in options} for method in methods]
    sample = training.sample(_MOST_ROWS)
    tried: list[tuple[dict[str, Any], str, Array]] = []
    for method in {repr(method): method for method in methods}.values():
        predictor, judged = candidate(method)
        if not tried or predictor.rows_needed(level) <= len(rows):
            costs = _costs(predictor, judged, sample, level)
            tried.append((method, ", ".join(predictor.method.values()), costs))
    winner, means = _choose(np.array([costs for *_, costs in tried]))
    best, chosen = candidate(tried[winner][0])
    measure = "interval_score" if kind is ConformalRegressor else "mean_set_size"
    best.candidates_ = [
        {"method": tried[place][1], measure: float(means[place]), "chosen": place == winner}
        for place in np.argsort(means, kind="stable").tolist()
    ]
    return best.complete(chosen, rows, training, spent)


def _kind(task: str, per_class: bool, options: dict[str, Any]) -> Any:
    """The predictor's class, if it can take these options. ``per_class`` is added to them."""
    kind = {"regression": ConformalRegressor, "classification": ConformalClassifier}.get(task)
    if kind is None:
        raise ConformalError(f"task must be 'regression' or 'classification', not {task!r}.")
    if options.get("cv") is not None:
        raise ConformalError("With cv=, the same labels would choose the method and calibrate it.")
    if per_class and not isinstance(options.setdefault("mondrian", ByClass()), ByClass):
        raise ConformalError(
            "per_class makes the classes the categories, so it excludes mondrian=."
        )
    if unknown := options.keys() - kind(None).get_params().keys():
        raise ConformalError(f"A predictor for {task} has no option {listing(unknown)}.")
    return kind


def _choose(costs: Array) -> tuple[int, Array]:
    """The first candidate, unless another clearly costs less; and each one's mean cost.

    On a small sample the lowest mean is often luck, and the first candidate is usually the best.
    """
    costs = capped(costs)  # Half of the sample may not fill every category.
    savings = costs[0] - costs
    margins = _STANDARD_ERRORS * savings.std(axis=1) / np.sqrt(costs.shape[1])
    means = costs.mean(axis=1)
    return int(np.where(savings.mean(axis=1) >= margins, means, np.inf).argmin()), means


def _methods(task: str, model: Model, level: Fraction, rows: int) -> list[dict[str, Any]]:
    """Constructor arguments to try, the likeliest to win first."""
    if task == "classification":
        return [{"nonconformity": name} for name in CLASS_SCORES]
    coverage, n_bins = float(level), min(10, int(rows * (1 - level) / _MISSES_A_BIN))
    methods: list[dict[str, Any]] = [
        *({"nonconformity": ResidualQuantiles(coverage, shift)} for shift in (True, False)),
        {},
        {"nonconformity": "signed"},
        {"difficulty": "model"},
    ]
    if n_bins > 1:
        methods.append({"nonconformity": "signed", "mondrian": Bins("prediction", n_bins)})
    if model.has_votes:
        methods += [{"difficulty": "variance"}, {"nonconformity": TreeQuantiles(coverage)}]
        methods += [{"mondrian": Bins("variance", n_bins)}] * (n_bins > 1)
    return methods


def _costs(
    predictor: ConformalPredictor[Any], member: Member, sample: Training, level: Fraction
) -> Array:
    """The cost of each row, when the other half of the sample calibrates."""
    predictor.members_ = Members([member]).without("weights")
    member = predictor.members_.first
    measured = member.measure_held_out(sample, _FOLDS)
    member.settle(measured)

    def half(rows: Array) -> tuple[Any, Any, Array]:
        part: Columns = {name: values[rows] for name, values in measured.items()}
        return member.finish(part), sample.batch.table.take(rows), sample.y[rows]

    costs = []
    for calibrating, judged in sample.folds(2):
        predictor.ledger_ = predictor.score_readings(*half(calibrating))
        readings, table, y = half(judged)
        costs.append(predictor.view_of(table, readings).costs(y, level))
    return np.concatenate(costs)
