"""The decision whether a predictor holds its guarantee. It reads and writes nothing."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd
from scipy import special

from mlflow_conformal.core.checks import as_amount, as_level, capped
from mlflow_conformal.core.contracts import Claim, Request
from mlflow_conformal.core.errors import ConformalError, count
from mlflow_conformal.core.types import PerRow, TableLike
from mlflow_conformal.evaluation.display import Displayed
from mlflow_conformal.evaluation.grouping import GroupsLike
from mlflow_conformal.evaluation.observation import Evaluation, observe
from mlflow_conformal.evaluation.premises import independent_rows, refuse_seen_rows
from mlflow_conformal.evaluation.report import Report
from mlflow_conformal.evaluation.validity import ALL, SIGNIFICANCE, ClaimTest, everyone, lower_bound
from mlflow_conformal.predictors.base import Predictor
from mlflow_conformal.premises.sample import Sample

_MOST_ROWS = 1_000_000
_MOST_REASONS = 8


@dataclass(frozen=True, repr=False)
class Decision(Displayed):
    """What the gate decided. It is true only for ``pass``.

    Attributes
    ----------
    outcome : {"pass", "fail", "inconclusive"}
        The decision.
    reasons : list of str
        Why, and what to do.
    report : Report
        The figures that it rests on.
    rows_needed : int or None
        If inconclusive: about how many further rows like these would decide it. None if no
        number of test rows is likely to.

    Examples
    --------
    >>> decision = mc.gate(predictor, X_test, y_test)
    >>> decision.outcome, decision.rows_needed
    ('pass', None)
    """

    outcome: Literal["pass", "fail", "inconclusive"]
    reasons: list[str]
    report: Report
    rows_needed: int | None = None

    def __bool__(self) -> bool:
        return self.outcome == "pass"

    def blocks(self) -> list[str | pd.DataFrame]:
        return [f"Gate: {self.outcome}", *(f"  - {reason}" for reason in self.reasons)]


def tested_claims(evaluation: Evaluation, tolerance: float | None = None) -> pd.DataFrame:
    """Each claim overall, in each requested group and in each group where it is promised.

    ``shown`` says that its rate is at least ``floor``. ``refuted`` is corrected for the number of
    tests (Bonferroni). A requested group was promised nothing, so it is not refuted if shown.
    """
    parts = []
    for claim in evaluation.outcomes.claims:
        required = {ALL: everyone(len(evaluation))} | evaluation.requested
        promised = {claim.within: evaluation.groupings[claim.within]} if claim.within else {}
        for grouping, groups in (required | promised).items():
            test = ClaimTest(claim, groups)
            part = pd.DataFrame({"group": groups.names, "rows": test.rows, "rate": test.rates})
            part = part.assign(claim=claim.name, grouping=grouping, test=test, place=part.index)
            part = part.assign(low=lower_bound(test.right, test.rows), p=test.p_values())
            part = part.assign(target=float(1 - claim.bound), floor=_floor(claim, tolerance))
            part = part.assign(required=grouping in required, promised=grouping in (ALL, *promised))
            parts.append(part[groups.sizes() > 0])
    table = pd.concat(parts, ignore_index=True)
    table["shown"] = table["low"] >= table["floor"]
    unlikely = table["p"] < SIGNIFICANCE / len(table)
    return table.assign(refuted=unlikely & (table["promised"] | ~table["shown"]))


def _floor(claim: Claim, tolerance: float | None) -> float:
    allowed = float(claim.bound) / 2 if tolerance is None else as_amount(tolerance, "tolerance")
    if allowed >= 1 - claim.bound:
        raise ConformalError(f"tolerance must be a small share, such as 0.05, not {allowed:g}.")
    return float(1 - claim.bound) - allowed


def gate(
    predictor: Predictor,
    X: TableLike,
    y: PerRow,
    confidence: float = 0.9,
    groups: GroupsLike = None,
    tolerance: float | None = None,
    champion: Predictor | None = None,
    margin: float = 0.05,
    max_unbounded: float = 0.02,
    time: PerRow = None,
    entity: PerRow = None,
    independent: bool = False,
    unseen: bool = False,
) -> Decision:
    """Decide whether a predictor may go into production.

    Parameters
    ----------
    predictor, X, y, confidence
        As for `evaluate`. Rows used for calibration or training are refused.
    groups : str, list, array-like of shape (n,) or dict, optional
        Groups in each of which coverage must be shown too.
    tolerance : float, optional
        How far below ``confidence`` coverage may be; by default half of ``1 − confidence``.
    champion : Predictor, optional
        The predictor in use, which sets a bar for efficiency unless its own coverage is refuted.
    margin : float, default=0.05
        The share by which the interval score or set size may exceed the champion's.
    max_unbounded : float, default=0.02
        The largest share of rows that may be covered only for lack of calibration rows.
    time, entity, independent, unseen
        As for `evaluate`. Only one row of each entity counts, and only rows far apart in time.

    Returns
    -------
    Decision
        True only if the predictor passes.

    Examples
    --------
    >>> mc.gate(predictor, X_test, y_test + 5).outcome
    'fail'
    """
    level, sample = as_level(confidence), Sample.of(X, y, time, entity, independent, unseen)
    margin, max_unbounded = as_amount(margin, "margin"), as_amount(max_unbounded, "max_unbounded")
    rivals = [predictor] if champion is None else [predictor, champion]
    own, *others = observe(rivals, sample, [level], groups, Request(level, {}, 0, "quick"))
    refuse_seen_rows(own)
    counted, notes = independent_rows(own)
    decision, faults = _judge_claims(counted, tolerance), _vacuous_faults(own, max_unbounded)
    distinct = len(pd.unique(own.fingerprints))
    if predictor.calibration_.rows.nearly_distinct and 2 * distinct <= len(own):
        notes.append(
            f"Only {distinct:,} of the rows are distinct. Copies of a row are no further evidence."
        )
    for other in others:
        refuse_seen_rows(other, "the champion")
        beaten, sentence = _judge_efficiency(own, other, margin)
        (faults if beaten else notes).append(sentence)
    if faults:
        return Decision("fail", faults + decision.reasons + notes, decision.report)
    return replace(decision, reasons=decision.reasons + notes)


def _measured(tests: pd.DataFrame) -> list[tuple[str, "pd.Series[float]"]]:
    """Each test, after the opening of a sentence about it."""
    found = []
    for _, one in tests.head(_MOST_REASONS).iterrows():
        where = "overall" if one.grouping == ALL else f"in {one.grouping} {one.group!r}"
        found.append(
            (f"{one.claim.capitalize()} {where} is {one.rate:.1%} on {count(one.rows)}", one)
        )
    return found


def _more(tests: pd.DataFrame) -> list[str]:
    more = len(tests) - _MOST_REASONS
    return [f"The same holds in {count(more, 'more group')}."] * (more > 0)


def _judge_claims(evaluation: Evaluation, tolerance: float | None) -> Decision:
    table, report = tested_claims(evaluation, tolerance), Report(evaluation)
    overall, unshown = table[table["grouping"] == ALL], table[table["required"] & ~table["shown"]]
    refuted = table[table["refuted"] & ~(table["required"] & table["shown"])].sort_values("p")
    if unshown.empty and refuted.empty:
        groups = int(table["required"].sum()) // len(overall) - 1
        scope = f", overall and in {count(groups, 'group')}" if groups else ""
        reasons = [
            f"{one.claim.capitalize()} is {one.rate:.1%} on {count(one.rows)}: at least "
            f"{one.floor:.1%} with 95% confidence{scope}."
            for _, one in overall.iterrows()
        ]
        return Decision("pass", reasons, report)
    if len(refuted):
        reasons = [
            f"{opening}, which refutes {100 * one.target:.10g}% (p = {one.p:.2g}). "
            + (
                "Recalibrate on recent rows."
                if one.promised or overall["refuted"].any()
                else "Calibrate with these groups as Mondrian categories."
            )
            for opening, one in _measured(refuted)
        ]
        return Decision("fail", reasons + _more(refuted), report)
    reasons = [
        f"{opening}, which shows only {one.low:.1%} of the {one.floor:.1%} required, and refutes "
        "nothing."
        for opening, one in _measured(unshown)
    ]
    needed = _rows_to_decide(unshown, len(evaluation), SIGNIFICANCE / len(table))
    advice = (
        f"About {count(needed, 'more labelled row')} like these would settle it."
        if needed
        else "More test rows are unlikely to settle it. Calibrate on more rows, or raise tolerance."
    )
    return Decision("inconclusive", [*reasons, *_more(unshown), advice], report, needed)


def _rows_to_decide(unshown: pd.DataFrame, rows: int, significance: float) -> int | None:
    """The further rows after which all groups would be shown, or one refuted, at today's rates."""
    floor, target = unshown["floor"].to_numpy(), unshown["target"].to_numpy()
    # A perfect record on a few rows is luck, so no group is expected to beat its promise.
    rates = np.minimum(unshown["rate"].to_numpy(), target)
    growth = np.geomspace(1.02, max(_MOST_ROWS / rows, 2), 200)
    sizes = np.outer(growth, unshown["rows"])
    decided = (lower_bound(sizes * rates, sizes) >= floor).all(axis=1)
    for _, part in unshown[rates <= floor].groupby(["claim", "grouping"]):
        test = part["test"].iloc[0]
        low, _ = test.band(2 * significance, np.outer(growth, test.rows))
        decided |= (part["rate"].to_numpy() < low[:, part["place"]]).any(axis=1)
    if not decided.any():  # Too near the floor to tell: plan for a model that keeps its promise.
        decided = (lower_bound(sizes * target, sizes) >= floor).all(axis=1)
    return int(np.ceil((growth[decided.argmax()] - 1) * rows)) if decided.any() else None


def _vacuous_faults(evaluation: Evaluation, most: float) -> list[str]:
    vacuous = evaluation.outcomes.vacuous
    if vacuous is None or vacuous.mean() <= most:
        return []
    return [
        f"{vacuous.mean():.1%} of the rows are covered only by being unbounded, and {most:.1%} may "
        "be. Their categories are unseen or too small: add calibration rows, or pool with min_size."
    ]


def _judge_efficiency(own: Evaluation, champion: Evaluation, margin: float) -> tuple[bool, str]:
    """Whether the challenger is clearly less efficient, by a paired test, and a sentence on it."""
    if tested_claims(champion)["refuted"].any():
        kept = f"{champion.claim.name} ({champion.claim.rate:.1%} overall)"
        return False, f"The champion's {kept} is refuted, so it sets no bar."
    new, old = capped(np.array([one.outcomes.cost.values for one in (own, champion)], np.float64))
    excess = new - old - margin * np.abs(old)
    error = excess.std(ddof=1) / np.sqrt(len(excess)) if len(excess) > 1 else np.inf
    beaten = excess.mean() > special.stdtrit(max(len(excess) - 1, 1), 1 - SIGNIFICANCE) * error
    figures = (
        f"{own.outcomes.cost.words} is {new.mean():.4g} against the champion's {old.mean():.4g}"
    )
    if beaten:
        return True, f"Its {figures}: clearly more than {margin:.0%} worse. Keep the champion."
    return False, f"Its {figures}: not clearly worse."
