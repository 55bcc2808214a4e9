"""Sets of labels that hold a share of a row's true ones, in expectation."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pandas as pd
from scipy import special

from mlflow_conformal.core.categories import Categories, spell
from mlflow_conformal.core.checks import as_floats, as_level, refuse_rows, suffix
from mlflow_conformal.core.contracts import (
    CONFIDENCE,
    Answers,
    Basis,
    Claim,
    Field,
    Metric,
    Outcomes,
    Param,
)
from mlflow_conformal.core.errors import ConformalError, as_conformal_error
from mlflow_conformal.core.types import Array, Codes, ColumnName, Estimator, PerRow, TableLike
from mlflow_conformal.inputs.sources import LocalRows, SparkRows
from mlflow_conformal.inputs.table import Table
from mlflow_conformal.models.base import Batch, Model
from mlflow_conformal.models.classes import (
    could_be_labels,
    labels_only,
    match_classes,
    scale_of,
    values_only,
)
from mlflow_conformal.models.estimator import EstimatorModel
from mlflow_conformal.models.sampling import SAMPLE_ROWS, evenly_spaced
from mlflow_conformal.predictors.members import Readings
from mlflow_conformal.predictors.scorer import Scorer
from mlflow_conformal.ranking.split import rows_needed
from mlflow_conformal.tasks.classification.answers import probability_field
from mlflow_conformal.tasks.risk.calibration import RateCalibration
from mlflow_conformal.tasks.risk.curves import Curve, RatePlot
from mlflow_conformal.tasks.risk.label_order import refuse_contradicted
from mlflow_conformal.tasks.risk.rules import RECALL, Rule
from mlflow_conformal.tasks.risk.thresholds import ROUNDING, expected_recall_threshold


def refuse_confidence(_: object = None) -> None:
    """Raise, since no confidence would change the sets."""
    raise ConformalError(
        "The recall of sets of labels holds in expectation, so it takes no confidence. For more "
        "safety, ask for a higher recall."
    )


class LabelSetModel(Model, kind="label_set_model"):
    """Reads a probability for each label from an ``inner`` adapter.

    Attributes
    ----------
    names_
        If the answer is a table, its column for each label.
    logits_
        Whether the answer needs a sigmoid.
    """

    names_: list[str] | None = None
    logits_ = False

    def __init__(self, inner: Model) -> None:
        self.inner = inner

    def bind(self, data: TableLike, spare: Sequence[ColumnName]) -> None:
        self.inner.bind(data, spare)
        self.columns_ = self.inner.columns_

    def bind_labels(self, table: Table, labels: list[str]) -> None:
        """Learn which column of the answer is for which label, and on what scale."""
        self.n_outputs_, known = len(labels), np.array(labels, object)
        if not isinstance(self.inner, EstimatorModel):
            self.inner.classes_ = np.zeros(0)  # Asks for probabilities.
        some = evenly_spaced(table, SAMPLE_ROWS)
        with as_conformal_error("The model"):
            answer = self.predict(Batch(some, self))
        if isinstance(answer, pd.DataFrame):
            self.names_ = match_classes(list(answer), answer.shape[1], known, known)[1].names
        values = Batch(some, self).output
        kind = self.inner.selection_.kind
        if kind is None and self._method() is None and could_be_labels(values.ravel()):
            raise labels_only()
        if kind == "values":
            raise values_only()
        self.logits_ = scale_of(values, kind) != "probabilities"

    def _method(self) -> Estimator:
        """A classifier's own way to give scores, which the inner adapter takes for classes'."""
        estimator = self.inner.estimator if isinstance(self.inner, EstimatorModel) else None
        return getattr(estimator, "predict_proba", getattr(estimator, "decision_function", None))

    def predict(self, batch: Batch) -> TableLike:
        if (method := self._method()) is None:
            answer = self.inner.predict(Batch(batch.table, self.inner))
        elif isinstance(answer := method(self.input(batch.table)), list):
            # One array for each label. That of a label which was never true has one column.
            answer = np.stack([one[:, 1:].sum(axis=1) for one in answer], axis=1)
        if self.names_:
            answer = answer.rename(columns=spell)[self.names_]
        return special.expit(answer) if self.logits_ else answer

    def input(self, table: Table) -> TableLike:
        return self.inner.input(table)

    def native(self) -> Estimator:
        return self.inner.native()

    @property
    def borrowed(self) -> Estimator:
        return self.inner.borrowed

    def describe(self) -> str:
        return self.inner.describe()


@dataclass(eq=False)
class LabelSetScorer(Scorer, kind="label_set_scorer"):
    """Keeps the probabilities of each row's true labels."""

    recall: float

    takes_several_targets = True

    def bind(self, model: Model, table: Table | None, rows: LocalRows | SparkRows) -> None:
        assert isinstance(model, LabelSetModel)
        assert table is not None
        shown = rows.preview()
        labels = shown.outputs or []
        model.bind_labels(table, labels)
        refuse_contradicted(model, table, self.targets(shown.y), labels)

    def targets(self, y: Array) -> Array:
        values = as_floats(y, "y")
        remedy = "Give each label a column of 0 and 1, or of truth values."
        refuse_rows((values != 0) & (values != 1), "y is neither true nor false", remedy)
        return values.astype(np.int8)

    def scores(self, readings: Readings[Categories], y: Array) -> dict[str, Array]:
        return {"true": np.where(y, readings.output, np.nan)}

    def errors(self, scores: dict[str, Array]) -> list[Array]:
        return [np.nansum(1 - scores["true"], axis=1)]

    def settings(self) -> dict[str, str]:
        return {RECALL: f"{self.recall:.10g}"}


def _with_labels(scores: dict[str, Array]) -> Array:
    """A row without labels has no recall."""
    return np.asarray(scores["true"][~np.isnan(scores["true"]).all(axis=1)])


@dataclass(eq=False, repr=False, kw_only=True)
class LabelSetCalibration(RateCalibration, kind="label_set_calibration"):
    """One threshold for all the labels of a category's rows."""

    scorer: LabelSetScorer

    def _prepare(self) -> None:
        super()._prepare()
        self.target_kind = "label"

    def _find_rules(self, confidence: Fraction) -> list[Rule]:
        rules = []
        for scores in self.by_category():
            least = expected_recall_threshold(_with_labels(scores), self.scorer.recall)
            least *= 1 - ROUNDING
            rules.append(
                Rule(np.nextafter(least, -np.inf), least, (RECALL,) if least == -np.inf else ())
            )
        return rules

    def _advice(
        self, scores: dict[str, Array], rate: str, confidence: Fraction
    ) -> tuple[float, str]:
        rows = len(_with_labels(scores))
        needed = rows_needed(as_level(self.scorer.recall))
        return self.scorer.recall, (
            f"It needs {needed:,} {self._unit} with labels, and has {rows:,}. These show "
            f"{100 * rows // (rows + 1)}%."
        )

    def promise(self, confidence: Fraction) -> str:
        where = "" if self.scores.names is None else " in each category"
        return (
            f"A set holds at least {suffix(self.scorer.recall)}% of its row's true labels{where}, "
            "in expectation over the calibration rows and the new row."
        )

    def params(self) -> list[Param]:
        return [Param(CONFIDENCE.name, check=refuse_confidence, slips=CONFIDENCE.slips)]

    def fields(self) -> list[Field]:
        labels = np.array(self.outputs, object)
        return [Field("decision", bool, "label", labels), probability_field(labels)]

    def decide(self, output: Array, codes: Codes, confidence: Fraction) -> dict[str, Array]:
        above, _, unproven = self._thresholds(codes, confidence)
        sizes = self.derived("sizes", lambda: [len(_with_labels(s)) for s in self.by_category()])
        values = {"unproven": unproven == 1, "sample": codes, "size": np.asarray(sizes)[codes]}
        found = {name: np.full(len(output), value) for name, value in values.items()}
        return found | {"decision": output > np.reshape(above, (-1, 1))}

    def judge(self, answers: Answers, y: PerRow) -> Outcomes:
        given, groups = vars(answers), self.groups(answers)
        sets = given["decision"]
        output = given["probabilities"]
        true = self.scorer.targets(np.asarray(y)) == 1
        if true.shape != sets.shape:
            raise ConformalError(f"y must have shape {sets.shape}, not {true.shape}.")
        sizes, bound = true.sum(axis=1), 1 - as_level(self.scorer.recall)
        shares = true / np.maximum(sizes, 1)[:, None]
        basis = Basis(given["sample"], given["size"], np.full(len(sets), float(bound)))
        lost = np.minimum((shares * ~sets).sum(axis=1), 1)
        claim = Claim(RECALL, lost, bound, sizes > 0, next(iter(groups), None), basis)
        size = Metric("mean_set_size", sets.sum(axis=1), "Set size")
        return Outcomes(
            (claim,),
            size,
            (Metric("mean_false_labels", (sets & ~true).sum(axis=1)),),
            size,
            groups,
            vacuous=given["status"] != "ok",
            errors=(true * (1 - output)).sum(axis=1),
            plots={"rates": RatePlot((Curve(claim, -output, shares, ~sets, True),), "labels")},
        )
