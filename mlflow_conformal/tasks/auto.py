"""Choose the sharpest method, with labels that never calibrate it."""

from copy import copy
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from mlflow_conformal.core.autolog import without_autologging
from mlflow_conformal.core.checks import as_level, capped
from mlflow_conformal.core.contracts import Metric, Request
from mlflow_conformal.core.errors import ConformalError, count, listing
from mlflow_conformal.core.parts import changed
from mlflow_conformal.core.progress import step, with_progress
from mlflow_conformal.core.records import concatenate, take_rows
from mlflow_conformal.core.types import Array, Estimator, PerRow, TableLike
from mlflow_conformal.inputs.fingerprints import fingerprints
from mlflow_conformal.models.adapters import as_model
from mlflow_conformal.models.base import Batch
from mlflow_conformal.models.training import Training
from mlflow_conformal.predictors.calibrator import Calibrator, Train
from mlflow_conformal.predictors.conformal import ConformalPredictor, answers_type
from mlflow_conformal.predictors.members import Members
from mlflow_conformal.premises.sample import Sample
from mlflow_conformal.signals.learner import MOST_ROWS, Learner
from mlflow_conformal.tasks.classification.partitions import ByClass
from mlflow_conformal.tasks.classification.predictor import ConformalClassifier
from mlflow_conformal.tasks.classification.rare import by_class, rare_classes
from mlflow_conformal.tasks.inference import BuiltInPredictor, infer_task, task_named
from mlflow_conformal.tasks.regression.predictor import ConformalRegressor
from mlflow_conformal.tasks.task import Options

_FEWEST_ROWS = 60
_FOLDS = 3
_STANDARD_ERRORS = 2


@without_autologging()
@with_progress("auto_calibrate")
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

    Methods learn, and are judged by interval score or set size, on out-of-bag or cross-fitted
    predictions of ``train``, or without it on half of the calibration rows, which then give no
    scores. So the finite-sample guarantee holds. No method that stores rows is tried. A regressor's
    intervals, quantiles and p-values all come from one distribution.

    Parameters
    ----------
    model, X, y, train, time, entity, independent, unseen
        As for `ConformalRegressor` and its ``calibrate``.
    confidence : float, default=0.9
        The level to choose for, at which the result is also served.
    per_class : bool, default=False
        For a classifier, cover every class at the level. If three or more are too rare for that,
        they are covered as one group, with a warning.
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
    rows = Sample.of(X, y, time, entity, independent, unseen)
    level = as_level(confidence)
    adapter, shown = as_model(model), rows.rows.preview()
    chosen = task_named(task) if task and not shown.outputs else infer_task(adapter, shown, options)
    if options.get("cv") is not None:
        raise ConformalError("With cv=, the same labels would choose the method and calibrate it.")
    if per_class and not chosen.takes("classes"):
        raise ConformalError("per_class is for classifiers. For groups of rows, pass mondrian.")
    may_pool = per_class and "mondrian" not in options
    if per_class and not isinstance(options.setdefault("mondrian", ByClass()), ByClass):
        options["mondrian"] = [options["mondrian"], ByClass()]
    if unknown := [name for name in options if not chosen.takes(name)]:
        raise ConformalError(f"A {chosen.predictor.__name__} has no option {listing(unknown)}.")

    def predictor(method: Options) -> BuiltInPredictor:
        return chosen.predictor(model, **method | options)

    def start(method: Options) -> Calibrator:
        calibrator = Calibrator.start(replace(predictor(method)._recipe(rows), model=adapter), rows)
        calibrator.draft.confidence = float(level)
        return calibrator

    scout = start(chosen.widest)
    enough = train is not None or len(rows) >= 2 * _FEWEST_ROWS
    bound = scout.draft.members.first.model
    if may_pool and train is None:
        shares = Batch(scout.draft.read(shown)[0], bound).output.mean(axis=0)
        halved, whole = (len(rare_classes(shares * len(rows) * part, level)) for part in (0.5, 1))
        enough = enough and halved == whole  # No class gives up its guarantee for the choice.
    training, rest = scout.find_training(rows, train, share=0.5) if enough else (None, rows)
    if may_pool:
        assert bound.classes_ is not None
        if training is not None:
            shares = np.bincount(training.y, minlength=len(bound.classes_)) / max(len(training), 1)
        options["mondrian"] = by_class(shares * len(rest), bound.classes_, level)
    if training is None or len(training) < _FEWEST_ROWS:
        simplest = chosen.simplest(level, len(rows))
        best, calibrator = predictor(simplest), start(simplest)
        best.calibration_ = calibrator.calibrate(*calibrator.find_training(rows, train))
        return best

    def branch(candidate: ConformalPredictor[Any]) -> Calibrator:
        """The scout's model and columns, under a candidate's score and signals."""
        recipe = candidate._recipe(rows)
        recipe.scorer.adopt(scout.draft.scorer)
        members = Members([recipe.member(bound, rows, shown.data)])
        other = copy(scout)
        other.draft = replace(scout.draft, scorer=recipe.scorer, members=members)
        return other

    methods = chosen.candidates(bound.has_votes, level, len(rest)).values()
    distinct = {repr(sorted((method | options).items())): method for method in methods}.values()
    tried = [(one, branch(one)) for one in map(predictor, distinct)]
    merits = [_merits(calibrator, level, len(rest)) for _, calibrator in tried]
    tried = [pair for pair, own in zip(tried, merits, strict=True) if own == max(merits)]
    sample = replace(training.sample(MOST_ROWS), of_model=training.of_model)
    costs = [_costs(*pair, sample, level) for pair in tried]
    winner, means = _choose(np.array([cost.values for cost in costs]))
    best, calibrator = tried[winner]
    calibrator.draft.candidates = [
        {"method": costs[at].title, costs[at].name: float(means[at]), "chosen": at == winner}
        for at in np.argsort(means, kind="stable").tolist()
    ]
    step(f"calibrating {costs[winner].title} on {count(len(rest))}")
    best.calibration_ = calibrator.calibrate(sample, rest)
    return best


def _merits(calibrator: Calibrator, level: Fraction, rows: int) -> tuple[bool, ...]:
    """What comes before any cost: it can learn, it is bounded, and its answers agree.

    Only a two-sided score gives the intervals of its own distribution.
    """
    draft = calibrator.draft
    suits = all(one.suits(draft.members.first.model) for one in _learners(calibrator))
    return suits, draft.rows_needed(level) <= rows, draft.two_sided


def _learners(calibrator: Calibrator) -> list[Learner]:
    return [one for one in calibrator.draft.members.first.sources() if isinstance(one, Learner)]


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
    calibrator, table = Calibrator(calibrator.draft), sample.batch.table
    draft = calibrator.draft
    words = ", ".join(text for name, text in draft.settings().items() if name != "model")
    step(f"trying {words} on {count(len(sample))}")
    draft.members = draft.members.without("weights")
    member, request = draft.members.first, Request(level, diagnostics="none")
    for learner in _learners(calibrator):
        learner.learn_and_measure(sample)
    measured = member.measure_held_out(sample, _FOLDS)
    member.fit_unlabelled(measured)
    readings = member.transform(measured)
    prints = fingerprints(table, sample.y)
    costs = []
    for one, other in sample.folds(2):
        observed = calibrator.observed(*take_rows((readings, sample.y, prints), one))
        draft.scores = calibrator.score(observed)
        answers = answers_type(changed(candidate, calibration_=draft))(
            draft, table.take(other), request, take_rows(readings, other)
        )
        costs.append(answers.judge(sample.y[other]).cost)
    return replace(concatenate(costs), title=words)
