"""Decisions for rows that have one class each: accept, reject or refer."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.checks import as_level, as_vector, suffix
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
from mlflow_conformal.core.errors import ConformalError, listing, spelled_out
from mlflow_conformal.core.types import Array, Codes, PerRow
from mlflow_conformal.inputs.sources import LocalRows, SparkRows
from mlflow_conformal.inputs.table import Table
from mlflow_conformal.models.base import Model
from mlflow_conformal.predictors.members import Readings
from mlflow_conformal.tasks.classification.answers import probability_field
from mlflow_conformal.tasks.classification.labels import LabelScorer, label_type
from mlflow_conformal.tasks.risk.calibration import RateCalibration
from mlflow_conformal.tasks.risk.curves import Curve, RatePlot
from mlflow_conformal.tasks.risk.rules import (
    ACCURACY,
    NPV,
    PRECISION,
    RECALL,
    Rows,
    Rule,
    rates_to_prove,
)

_REFERRED = -1
# Pairs of labels of which the second is positive by convention.
_USUAL_PAIRS = ({"0", "1"}, {"-1", "1"}, {"False", "True"})


@dataclass(eq=False, kw_only=True)
class RateScorer(LabelScorer, kind="rate_scorer"):
    """Scores a row by the probability of the ``positive`` class, or for accuracy of the likeliest.

    ``positive`` is the user's label until ``bind`` makes it a position, or None for accuracy alone.
    """

    rates: dict[str, float]
    positive: object

    def bind(self, model: Model, table: Table | None, rows: LocalRows | SparkRows) -> None:
        super().bind(model, table, rows)
        if self.positive is not None:
            self.positive = self.position_of(self.positive, "positive")
        if set(self.rates) == {ACCURACY}:
            self.positive = None
        elif len(self.classes) > 2 and set(self.rates) != {PRECISION}:
            raise ConformalError(
                f"With {len(self.classes)} classes there is no one negative class. Ask for "
                "accuracy alone, or for the precision of one class alone."
            )
        elif self.positive is None:
            if set(self.labels) not in _USUAL_PAIRS:
                raise ConformalError(
                    f"Say which of {listing(self.classes.tolist())} is the positive class, with "
                    "positive= (--positive)."
                )
            self.positive = self.position_of(True, "positive")

    def candidates(self, output: Array) -> tuple[Array, Codes]:
        """Each row's score, and the class that accepting it would mean."""
        if isinstance(self.positive, int):
            return output[:, self.positive], self.positive
        return output.max(axis=1), output.argmax(axis=1)

    def compress(self, output: Array, y: Array, rng: np.random.Generator) -> Array:
        score, label = self.candidates(output)
        return np.stack([score, label == y, rng.random(len(y))], axis=1)

    def scores(self, readings: Readings[Categories], y: Array) -> dict[str, Array]:
        score, right, draw = readings.output.T.copy()
        return {"score": score, "right": right == 1, "draw": draw}

    def errors(self, scores: dict[str, Array]) -> list[Array]:
        signed = scores["right"] - scores["score"]
        return [signed, np.abs(signed)]

    def settings(self) -> dict[str, str]:
        named = {"positive": self.labels[self.positive]} if isinstance(self.positive, int) else {}
        return {name: f"{rate:.10g}" for name, rate in self.rates.items()} | named


@dataclass(eq=False, repr=False, kw_only=True)
class DecisionCalibration(RateCalibration, kind="decision_calibration"):
    """Its rates hold all at once, so each test in each category gets a share of the risk."""

    scorer: RateScorer

    def _risk(self, confidence: Fraction) -> float:
        tests = len(rates_to_prove(self.scorer.rates)) * np.count_nonzero(self.scores.sizes)
        return float(1 - confidence) / int(tests)

    def _find_rules(self, confidence: Fraction) -> list[Rule]:
        tests, risk = rates_to_prove(self.scorer.rates), self._risk(confidence)
        return [Rows(**scores).rule(tests, risk) for scores in self.by_category()]

    def _advice(
        self, scores: dict[str, Array], rate: str, confidence: Fraction
    ) -> tuple[float, str]:
        value = rates_to_prove(self.scorer.rates)[rate]
        return value, Rows(**scores).advice(rate, value, self._risk(confidence), self._unit)

    def promise(self, confidence: Fraction) -> str:
        rates, positive = self.scorer.rates, self.scorer.settings().get("positive")
        parts = [f"{spelled_out(name)} is at least {suffix(rate)}%" for name, rate in rates.items()]
        about = "" if positive is None else f" The positive class is {positive!r}."
        if RECALL in rates and PRECISION in rates_to_prove(rates):
            about += " A positive row that is referred counts as found."
        where = "" if self.scores.names is None else " in each category"
        return f"With {suffix(confidence)}% probability, {' and '.join(parts)}{where}.{about}"

    def params(self) -> list[Param]:
        return [CONFIDENCE]

    def fields(self) -> list[Field]:
        classes = self.scorer.classes
        # MLflow's spark_udf keeps a null only among floats. Among booleans it would become false.
        kind = str if label_type(classes) is str else float
        decision = Field("decision", kind, nullable=True, choices=classes)
        return [decision, Field("referred", bool), probability_field(classes), Field("confidence")]

    def decide(self, output: Array, codes: Codes, confidence: Fraction) -> dict[str, Array]:
        above, below, unproven = self._thresholds(codes, confidence)
        score, label = self.scorer.candidates(output)
        decided = np.where(score > above, label, np.where(score < below, 1 - label, _REFERRED))
        # Where nothing limits acceptance, that is what rows get for lack of a threshold.
        by_default = (decided == _REFERRED) | set(self.scorer.rates).issubset({RECALL, NPV})
        return {
            "decision": np.array([*self.scorer.classes.tolist(), None], object)[decided],
            "confidence": np.full(len(score), float(confidence)),
            "referred": decided == _REFERRED,
            "decided": decided,
            "unproven": by_default & (unproven == 1),
        }

    def judge(self, answers: Answers, y: PerRow) -> Outcomes:
        given, groups = vars(answers), self.groups(answers)
        decided, output = given["decided"], given["probabilities"]
        y = self.scorer.targets(as_vector(y, "y", len(decided)))
        made, right = decided != _REFERRED, decided == y
        metrics = [Metric("decided_rate", made), Metric("decided_accuracy", right, where=made)]
        if self.scorer.positive is not None:
            metrics.append(Metric("true_positive_rate", right, where=y == self.scorer.positive))
        claims = tuple(self._claims(decided, y, next(iter(groups), None)))
        return Outcomes(
            claims,
            Metric("referred_or_wrong_rate", ~right),
            tuple(metrics),
            groups=groups,
            vacuous=given["status"] != "ok",
            errors=1 - output[np.arange(len(y)), y],
            plots={
                "rates": RatePlot(tuple(self._curve(one, decided, output, y) for one in claims))
            },
            why_vacuous="are left undecided for lack of a proven threshold",
        )

    def _claims(self, decided: Array, y: Array, within: str | None) -> Iterator[Claim]:
        made, positive = decided != _REFERRED, self.scorer.positive
        wrong, accepted = made & (decided != y), decided == positive
        rows = {PRECISION: accepted, RECALL: y == positive, NPV: made & ~accepted, ACCURACY: made}
        for name, rate in self.scorer.rates.items():
            # The margin for an unlucky calibration set is in the thresholds already.
            basis = Basis(*(np.broadcast_to(one, len(y)) for one in (0, np.inf, 1 - rate)))
            yield Claim(name, wrong, 1 - as_level(rate), rows[name], within, basis)

    def _curve(self, claim: Claim, decided: Array, output: Array, y: Array) -> Curve:
        score, label = self.scorer.candidates(output)
        if claim.name == ACCURACY:
            return Curve(
                claim, output.max(axis=1), output.argmax(axis=1) != y, decided != _REFERRED
            )
        if claim.name == PRECISION:
            return Curve(claim, score, y != label, decided == label)
        rejected = (decided != _REFERRED) & (decided != label)
        return Curve(claim, -score, y == label, rejected, of_all_losses=claim.name == RECALL)
