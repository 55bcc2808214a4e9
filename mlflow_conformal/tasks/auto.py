"""Choose the tightest method, with labels that never calibrate it."""

from copy import copy
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from mlflow_conformal.core.autolog import without_autologging
from mlflow_conformal.core.checks import as_level, capped
from mlflow_conformal.core.contracts import Metric, Request
from mlflow_conformal.core.errors import ConformalError, listing
from mlflow_conformal.core.records import concatenate, take_rows
from mlflow_conformal.core.types import Array, Estimator, PerRow, TableLike
from mlflow_conformal.inputs.fingerprints import fingerprints
from mlflow_conformal.models.adapters import as_model
from mlflow_conformal.models.training import Training
from mlflow_conformal.predictors.calibrator import Calibrator, Train
from mlflow_conformal.predictors.conformal import ConformalPredictor, answers_type, recipe_of
from mlflow_conformal.predictors.members import Members
from mlflow_conformal.premises.sample import Sample
from mlflow_conformal.tasks.classification.partitions import ByClass
from mlflow_conformal.tasks.classification.predictor import ConformalClassifier
from mlflow_conformal.tasks.inference import BuiltInPredictor, infer_task, task_named
from mlflow_conformal.tasks.regression.predictor import ConformalRegressor
from mlflow_conformal.tasks.task import Options

_FEWEST_ROWS = 60
_MOST_ROWS = 10_000
_FOLDS = 3
_STANDARD_ERRORS = 2


@without_autologging()
def auto_calibrate(
    model: Estimator,
    X: TableLike,
    y: PerRow,
    train: Train = None,
    confidence: float = 0.9,
    per_class: bool = False,
    task: str | None = None,
    time: PerRow = None,
    entity: PerRow = None,
    independent: bool = False,
    unseen: bool = False,
    **options: Any,
) -> ConformalRegressor | ConformalClassifier:
    """Calibrate with the score, difficulty and categories that do best at ``confidence``.

    Methods are judged by interval score or set size: on out-of-bag or cross-fitted predictions
    of ``train``, or without it on half of the calibration rows, which then give no scores. So the
    finite-sample guarantee holds. No method that stores rows is tried.

    Parameters
    ----------
    model, X, y, train, time, entity, independent, unseen
        As for `ConformalRegressor` and its ``calibrate``.
    confidence : float, default=0.9
        The level to choose for, at which the result is also served.
    per_class : bool, default=False
        For a classifier, cover every class at the level.
    task : {"regression", "classification"}, optional
        By default what the model or the targets show.
    **options
        Constructor arguments that every candidate must have, such as ``bounds`` or ``mondrian``.

    Returns
    -------
    ConformalRegressor or ConformalClassifier
        Calibrated. Its ``candidates`` list what was tried.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> h = rng.uniform(1, 9, 600)
    >>> best = mc.auto_calibrate(mc.Column("h"), {"h": h}, h + h * rng.normal(size=600))
    >>> easy, hard = np.diff(best.predict_interval({"h": [1.5, 8.5]}))
    >>> bool(easy < hard / 2)
    True
    """
    rows, level = Sample.of(X, y, time, entity, independent, unseen), as_level(confidence)
    adapter, shown = as_model(model), rows.rows.preview()
    chosen = task_named(task) if task else infer_task(adapter, shown, options)
    if options.get("cv") is not None:
        raise ConformalError("With cv=, the same labels would choose the method and calibrate it.")
    if per_class and not isinstance(options.setdefault("mondrian", ByClass()), ByClass):
        raise ConformalError("per_class makes the classes the categories, so it excludes mondrian.")
    if unknown := [name for name in options if not chosen.takes(name)]:
        raise ConformalError(f"A {chosen.predictor.__name__} has no option {listing(unknown)}.")

    def predictor(method: Options) -> BuiltInPredictor:
        return chosen.predictor(model, **method | options)

    def start(method: Options) -> Calibrator:
        calibrator = Calibrator.start(replace(recipe_of(predictor(method)), model=adapter), rows)
        calibrator.draft.confidence = float(level)
        return calibrator

    scout = start(chosen.widest)
    enough = train is not None or len(rows) >= 2 * _FEWEST_ROWS
    training, rest = scout.find_training(rows, train, share=enough / 2)
    if training is None or len(training) < _FEWEST_ROWS:
        best, calibrator = predictor({}), start({})
        best.calibration_ = calibrator.calibrate(*calibrator.find_training(rows, train))
        return best

    def branch(candidate: ConformalPredictor[Any]) -> Calibrator:
        """The scout's model and columns, under a candidate's score and signals."""
        recipe, bound = recipe_of(candidate), scout.draft.members.first.model
        recipe.scorer.adopt(scout.draft.scorer)
        members = Members([recipe.member(bound, rows, shown.data)])
        other = copy(scout)
        other.draft = replace(scout.draft, scorer=recipe.scorer, members=members)
        return other

    methods = chosen.candidates(
        scout.draft.members.first.model.has_votes, level, len(rest)
    ).values()
    distinct = {repr(one := predictor(method)): one for method in methods}.values()
    tried = [
        one
        for place, one in enumerate(distinct)
        if place == 0 or branch(one).draft.rows_needed(level) <= len(rest)
    ]
    sample = training.sample(_MOST_ROWS)
    costs = [_costs(one, branch(one), sample, level) for one in tried]
    winner, means = _choose(np.array([cost.values for cost in costs]))
    best, calibrator = tried[winner], branch(tried[winner])
    calibrator.draft.candidates = [
        {"method": costs[at].title, costs[at].name: float(means[at]), "chosen": at == winner}
        for at in np.argsort(means, kind="stable").tolist()
    ]
    best.calibration_ = calibrator.calibrate(training, rest)
    return best


def _choose(costs: Array) -> tuple[int, Array]:
    """The first candidate, unless another clearly costs less; and each one's mean cost.

    On a small sample the lowest mean is often luck, and the first candidate is usually the best.
    """
    costs = capped(costs)  # Half of the sample may not fill every category.
    savings = costs[0] - costs
    margins = _STANDARD_ERRORS * savings.std(axis=1) / np.sqrt(costs.shape[1])
    means = costs.mean(axis=1)
    return int(np.where(savings.mean(axis=1) >= margins, means, np.inf).argmin()), means


def _costs(
    candidate: ConformalPredictor[Any], calibrator: Calibrator, sample: Training, level: Fraction
) -> Metric:
    """The cost of each row, when the other half of the sample calibrates, titled by the method."""
    draft, table = calibrator.draft, sample.batch.table
    draft.members = draft.members.without("weights")
    member, request = draft.members.first, Request(level, diagnostics="none")
    measured = member.measure_held_out(sample, _FOLDS)
    member.fit_unlabelled(measured)
    readings, prints, costs = member.transform(measured), fingerprints(table, sample.y), []
    for one, other in sample.folds(2):
        observed = calibrator.observed(*take_rows((readings, sample.y, prints), one))
        draft.scores = calibrator.score(observed)
        answers = answers_type(candidate)(
            draft, table.take(other), request, take_rows(readings, other)
        )
        costs.append(answers.judge(sample.y[other]).cost)
    words = ", ".join(text for name, text in draft.settings().items() if name != "model")
    return replace(concatenate(costs), title=words)
