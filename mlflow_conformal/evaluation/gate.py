"""The decision whether a predictor holds its guarantee. It reads and writes nothing."""

from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
from scipy import special

from mlflow_conformal.core.checks import as_amount, as_level
from mlflow_conformal.core.errors import ConformalError, count
from mlflow_conformal.evaluation.display import Displayed
from mlflow_conformal.evaluation.metrics import ALL, everyone, mix_of
from mlflow_conformal.evaluation.outcomes import Outcomes, observe, suffix
from mlflow_conformal.evaluation.premises import independent_rows, refuse_seen_rows
from mlflow_conformal.evaluation.report import Report, examples_of
from mlflow_conformal.evaluation.validity import SIGNIFICANCE, CoverageLaw, lower_bound
from mlflow_conformal.predictors.base import ConformalPredictor, as_predictor
from mlflow_conformal.premises.sample import Sample
from mlflow_conformal.scores.regression import capped

Outcome: TypeAlias = Literal["pass", "fail", "inconclusive"]

_MOST_ROWS = 1_000_000
_MOST_REASONS = 8


@dataclass(frozen=True, repr=False)
class Decision(Displayed):
    """The gate's ``outcome``, its ``reasons``, and the ``report`` that they rest on.

    Attributes
    ----------
    rows_needed
        If inconclusive: about how many further rows like these would settle it. None if no
        number of test rows is likely to.
    """

    outcome: Outcome
    reasons: list[str]
    report: Report
    rows_needed: int | None = None

    def __bool__(self) -> bool:
        return self.outcome == "pass"

    def blocks(self) -> list[str | pd.DataFrame]:
        return [f"Gate: {self.outcome}", *(f"  - {reason}" for reason in self.reasons)]


def claims(report: Report, level: Fraction, floor: float | None = None) -> pd.DataFrame:
    """Coverage overall, in each requested group and in each Mondrian category, with its tests.

    ``shown`` says that it is at least ``floor``. ``refuted`` is corrected for the number of these
    claims (Bonferroni). A requested group was promised nothing, so it is not refuted if shown.
    """
    outcomes, end = report.outcomes, suffix(level)
    table = report.groups.rename(columns=lambda name: name.removesuffix(f"_{end}"))
    table["required"] = table["grouping"].isin([ALL, *outcomes.requested])
    table["promised"] = table["grouping"].isin([ALL, outcomes.promised])
    table = table[table["required"] | table["promised"]].copy()
    table["shown"] = table["coverage_low"] >= (_floor(level, None) if floor is None else floor)
    unlikely = table["coverage_pvalue"] < SIGNIFICANCE / len(table)
    table["refuted"] = unlikely & (table["promised"] | ~table["shown"])
    return table


def _floor(level: Fraction, tolerance: float | None) -> float:
    allowed = float(1 - level) / 2 if tolerance is None else as_amount(tolerance, "tolerance")
    if allowed >= level:
        raise ConformalError(f"tolerance must be a small share, such as 0.05, not {allowed:g}.")
    return float(level) - allowed


def gate(
    predictor: ConformalPredictor[Any],
    X: Any,
    y: Any,
    confidence: float = 0.9,
    groups: Any = None,
    tolerance: float | None = None,
    champion: ConformalPredictor[Any] | None = None,
    margin: float = 0.05,
    max_unbounded: float = 0.02,
    time: Any = None,
    entity: Any = None,
    independent: bool = False,
    unseen: bool = False,
) -> Decision:
    """Decide whether a predictor may go into production.

    Parameters
    ----------
    predictor, X, y, confidence
        As for `evaluate`. Rows used for calibration or training are refused.
    groups
        Groups in each of which coverage must be shown too.
    tolerance
        How far below ``confidence`` coverage may be; by default half of ``1 − confidence``.
    champion
        The predictor in use, which sets a bar for efficiency unless its own coverage is refuted.
    margin
        The share by which the interval score or set size may exceed the champion's.
    max_unbounded
        The largest share of rows that may be covered only for lack of calibration rows.
    time, entity, independent, unseen
        As for `evaluate`. Only one row of each entity counts, and only rows far apart in time.
    """
    level = as_level(confidence)
    floor = _floor(level, tolerance)
    margin, max_unbounded = as_amount(margin, "margin"), as_amount(max_unbounded, "max_unbounded")
    rivals = [as_predictor(one) for one in (predictor, champion) if one is not None]
    if len({one.task for one in rivals}) > 1:
        raise ConformalError("A classifier and a regressor cannot be compared.")
    rows = Sample.of(X, y, time, entity, independent, unseen)
    outcomes, *others = observe(rivals, rows, [level], groups, thrifty=True)
    refuse_seen_rows(outcomes)
    counted, notes = independent_rows(outcomes)
    decision = _judge_coverage(Report(counted, examples_of(rows)), level, floor)
    faults, distinct = (
        _unbounded_faults(outcomes, level, max_unbounded),
        outcomes.columns["fingerprint"],
    )
    if predictor.ledger.calibrated.nearly_distinct and 2 * (n := len(pd.unique(distinct))) <= len(
        rows
    ):
        notes.append(
            f"Only {n:,} of the rows are distinct. Copies of a row are no further evidence."
        )
    for other in others:
        refuse_seen_rows(other, "the champion's ")
        beaten, sentence = _judge_efficiency(outcomes, other, level, margin)
        (faults if beaten else notes).append(sentence)
    if faults:
        return Decision("fail", faults + decision.reasons + notes, decision.report)
    return replace(decision, reasons=decision.reasons + notes)


def _where(claim: Any) -> str:
    return "overall" if claim.grouping == ALL else f"in {claim.grouping} {claim.group!r}"


def _listed(sentences: list[str]) -> list[str]:
    more = len(sentences) - _MOST_REASONS
    return (
        sentences
        if more <= 0
        else [*sentences[:_MOST_REASONS], f"The same holds in {count(more, 'more group')}."]
    )


def _judge_coverage(report: Report, level: Fraction, floor: float) -> Decision:
    table = claims(report, level, floor)
    unshown = table[table["required"] & ~table["shown"]]
    refuted = table[table["refuted"] & ~(table["required"] & table["shown"])]
    if unshown.empty and refuted.empty:
        first, groups = table.iloc[0], int(table["required"].sum()) - 1
        scope = f", overall and in {count(groups, 'group')}" if groups else ""
        reason = (
            f"Coverage is {first.coverage:.1%} on {count(first.rows)}: at least {floor:.1%} with "
            f"95% confidence{scope}."
        )
        return Decision("pass", [reason], report)
    if len(refuted):
        reasons = [
            f"Coverage {_where(c)} is {c.coverage:.1%} on {count(c.rows)}, which refutes "
            f"{suffix(level)}% (p = {c.coverage_pvalue:.2g}). "
            + (
                "Calibrate with these groups as Mondrian categories."
                if c.grouping in report.outcomes.requested and not table["refuted"].iloc[0]
                else "Recalibrate on recent rows."
            )
            for c in refuted.sort_values("coverage_pvalue").itertuples()
        ]
        return Decision("fail", _listed(reasons), report)
    reasons = [
        f"Coverage {_where(c)} is {c.coverage:.1%} on {count(c.rows)}, which shows only "
        f"{c.coverage_low:.1%} of the {floor:.1%} required, and refutes nothing."
        for c in unshown.itertuples()
    ]
    needed = _rows_to_settle(report, level, floor, unshown, SIGNIFICANCE / len(table))
    advice = (
        f"About {count(needed, 'more labelled row')} like these would settle it."
        if needed
        else "More test rows are unlikely to settle it. Calibrate on more rows, or raise tolerance."
    )
    return Decision("inconclusive", [*_listed(reasons), advice], report, needed)


def _rows_to_settle(
    report: Report, level: Fraction, floor: float, unshown: pd.DataFrame, significance: float
) -> int | None:
    """The further rows after which all groups would be shown, or one refuted, at today's rates."""
    outcomes, rows = report.outcomes, unshown["rows"].to_numpy()
    # A perfect record on a few rows is luck, so no group is expected to beat its promise.
    rates = np.minimum(unshown["coverage"].to_numpy(), float(level))
    growth = np.geomspace(1.02, max(_MOST_ROWS / len(report), 2), 200)
    sizes = np.outer(growth, rows)
    settled = (lower_bound(sizes * rates, sizes) >= floor).all(axis=1)
    for name, part in unshown[rates <= floor].groupby("grouping"):
        groups = everyone(outcomes) if name == ALL else outcomes.requested[str(name)]
        law = CoverageLaw(report.predictor, level, mix_of(outcomes, groups))
        places = [groups.names.index(g) for g in part["group"]]
        low, _ = law.band(2 * significance, np.outer(growth, law.rows))
        settled |= (part["coverage"].to_numpy() < low[:, places]).any(axis=1)
    if not settled.any():  # Too near the floor to tell: plan for a model that keeps its promise.
        settled = (lower_bound(sizes * float(level), sizes) >= floor).all(axis=1)
    return int(np.ceil((growth[settled.argmax()] - 1) * len(report))) if settled.any() else None


def _unbounded_faults(outcomes: Outcomes, level: Fraction, most: float) -> list[str]:
    share = outcomes.at("lucky", level).mean()
    if share <= most:
        return []
    return [
        f"{share:.1%} of the rows are covered only by being unbounded, and {most:.1%} may be. "
        "Their categories are unseen or too small: add calibration rows, or pool with min_size."
    ]


def _judge_efficiency(
    challenger: Outcomes, champion: Outcomes, level: Fraction, margin: float
) -> tuple[bool, str]:
    """Whether the challenger is clearly less efficient, by a paired test, and a sentence on it."""
    if claims(Report(champion), level)["refuted"].any():
        coverage = champion.at("covered", level).mean()
        return (
            False,
            f"The champion's coverage ({coverage:.1%} overall) is refuted, so it sets no bar.",
        )
    costs = np.array([one.at("cost", level) for one in (challenger, champion)], np.float64)
    new, old = capped(costs)
    excess = new - (1 + margin) * old
    error = excess.std(ddof=1) / np.sqrt(len(excess)) if len(excess) > 1 else np.inf
    beaten = bool(
        excess.mean() > special.stdtrit(max(len(excess) - 1, 1), 1 - SIGNIFICANCE) * error
    )
    measure = "interval score" if challenger.predictor.task == "regression" else "mean set size"
    verdict = (
        f"clearly more than {margin:.0%} worse. Keep the champion"
        if beaten
        else "not clearly worse"
    )
    return (
        beaten,
        f"Its {measure} is {new.mean():.4g} against the champion's {old.mean():.4g}: {verdict}.",
    )
