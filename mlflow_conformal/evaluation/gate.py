"""The decision whether a predictor holds its guarantee. It reads and writes nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy import special

from mlflow_conformal.core.checks import as_amount, as_level, capped, suffix
from mlflow_conformal.core.contracts import Claim, Request
from mlflow_conformal.core.errors import ConformalError, count
from mlflow_conformal.core.types import Array, PerRow, TableLike
from mlflow_conformal.evaluation.display import Displayed
from mlflow_conformal.evaluation.evidence import Evidence
from mlflow_conformal.evaluation.grouping import GroupsLike
from mlflow_conformal.evaluation.observation import Evaluation, observe, or_usual
from mlflow_conformal.evaluation.premises import refuse_seen_rows
from mlflow_conformal.evaluation.report import Report
from mlflow_conformal.evaluation.validity import (
    ALL,
    SIGNIFICANCE,
    ClaimTest,
    lower_bound,
    subject,
    upper_bound,
)
from mlflow_conformal.predictors.base import Predictor
from mlflow_conformal.premises.sample import Sample

_MOST_ROWS = 1_000_000
_MOST_REASONS = 8
_FIRST_LOOK = 0.6
# In standard deviations: four times of five.
_USUALLY = 0.84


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
    evidence : object
        These rows' losses, which a later `gate` pools with its own.

    Examples
    --------
    >>> decision = mc.gate(predictor, X_test, y_test)
    >>> decision.outcome, decision.rows_needed
    ('pass', None)
    """

    outcome: Literal["pass", "fail", "inconclusive"]
    reasons: list[str]
    report: Report
    rows_needed: int | None
    evidence: Evidence

    def __bool__(self) -> bool:
        return self.outcome == "pass"

    def blocks(self) -> list[str | pd.DataFrame]:
        return [f"Gate: {self.outcome}", *(f"  - {reason}" for reason in self.reasons)]


def tested_claims(
    evidence: Evidence, tolerance: float | None = None, look: int = 1
) -> pd.DataFrame:
    """Test each claim overall, in each group where it is promised, and in each requested group.

    ``shown`` says that its rate is at least ``floor``. A test that is ``required`` must show that.
    ``refuted`` is corrected for the number of tests (Bonferroni).
    """
    units, parts = evidence.units, []
    significance = _significance(look)
    for claim, grouping, groups in evidence.claims():
        test = ClaimTest(claim, groups, units)
        target = 1 - claim.bound
        floor = _floor(claim, tolerance)
        subjects = [subject(claim.name, grouping, name) for name in groups.names]
        part = pd.DataFrame({"subject": subjects, "counted": test.counted, "rows": test.rows})
        part = part.assign(rate=test.rates, p=test.p_values(), test=test, place=part.index)
        # A group can be judged if it would usually be shown, were the claim to hold in it.
        usual = test.rows * target - _USUALLY * np.sqrt(test.rows * float(target * claim.bound))
        large = lower_bound(np.maximum(usual, 0), test.rows, significance) >= floor
        named, overall = grouping in evidence.terms.requested, grouping == ALL
        part = part.assign(low=lower_bound(test.right, test.rows, significance), floor=floor)
        part = part.assign(
            target=target, named=named, overall=overall, required=overall | named & large
        )
        parts.append(part[(test.counted > 0) | overall])
    table = pd.concat(parts, ignore_index=True)
    # The claims overall get one half of the chance of a wrong refutation, and the groups the other.
    shares = 1 / table["overall"].nunique() / table.groupby("overall")["p"].transform("size")
    table["bar"] = significance * shares / (1 if look == 1 else 2)
    return table.assign(shown=table["low"] >= table["floor"], refuted=table["p"] < table["bar"])


def _significance(look: int) -> float:
    """The chance of error that one look at growing evidence gets. Those of all looks add up."""
    return SIGNIFICANCE * (_FIRST_LOOK if look == 1 else (1 - _FIRST_LOOK) / (look * (look - 1)))


def _floor(claim: Claim, tolerance: float | None) -> float:
    half = float(min(claim.bound, 1 - claim.bound)) / 2
    allowed = half if tolerance is None else as_amount(tolerance, "tolerance")
    if allowed >= 1 - claim.bound:
        raise ConformalError(f"tolerance must be a small share, such as 0.05, not {allowed:g}.")
    return float(1 - claim.bound) - allowed


def gate(
    predictor: Predictor,
    X: TableLike,
    y: PerRow,
    confidence: float | None = None,
    groups: GroupsLike = None,
    tolerance: float | None = None,
    champion: Predictor | None = None,
    margin: float = 0.05,
    max_unbounded: float = 0.02,
    time: PerRow = None,
    entity: PerRow = None,
    independent: bool = False,
    unseen: bool = False,
    earlier: Sequence[Decision | Evidence] = (),
) -> Decision:
    """Decide whether a predictor may go into production.

    Parameters
    ----------
    predictor, X, y, confidence
        As for `evaluate`. Rows used for calibration or training are refused.
    groups : str, list, array-like of shape (n,) or dict, optional
        Groups in which coverage must not be refuted, and must be shown if they are large enough.
    tolerance : float, optional
        How far below its promise coverage, or another promised rate, may be. By default it is half
        of the error rate that the promise allows.
    champion : Predictor, optional
        The predictor in use, which sets a bar for efficiency unless its own coverage is refuted.
    margin : float, default=0.05
        The share by which the interval score or set size may exceed the champion's.
    max_unbounded : float, default=0.02
        The largest share of rows that may be covered only for lack of calibration rows.
    time, entity, independent, unseen
        As for `evaluate`. Rows of one entity, or close in time, count for what they are worth.
    earlier : sequence of Decision, default=()
        Earlier decisions on this predictor at this level, whose rows are pooled with these.
        `promote` does that by itself.

    Returns
    -------
    Decision
        True only if the predictor passes.

    Examples
    --------
    >>> mc.gate(predictor, X_test, y_test + 5).outcome
    'fail'
    """
    level = as_level(or_usual(confidence, predictor))
    sample = Sample.of(X, y, time, entity, independent, unseen)
    margin = as_amount(margin, "margin")
    max_unbounded = as_amount(max_unbounded, "max_unbounded")
    rivals = [predictor] if champion is None else [predictor, champion]
    own, *others = observe(rivals, sample, [level], groups, Request(level, {}, 0, "quick"))
    refuse_seen_rows(own)
    before = [one.evidence if isinstance(one, Decision) else one for one in earlier]
    decision = _judge_claims(Report(own), Evidence.of(own), before, tolerance)
    faults, notes = _vacuous_faults(own, max_unbounded), _weakest(own)
    for other in others:
        refuse_seen_rows(other, "the champion")
        beaten, sentence = _judge_efficiency(own, decision.evidence, other, margin)
        (faults if beaten else notes).append(sentence)
    if faults:
        return replace(
            decision, outcome="fail", reasons=faults + decision.reasons + notes, rows_needed=None
        )
    return replace(decision, reasons=decision.reasons + notes)


def _listed(tests: pd.DataFrame, ending: Callable[["pd.Series[Any]"], str]) -> list[str]:
    """A sentence on each of the first few tests."""
    sentences = []
    for _, one in tests.head(_MOST_REASONS).iterrows():
        worth = f" (worth {one.rows:,.0f} independent ones)" if one.rows < 0.9 * one.counted else ""
        figure = (
            f"is {one.rate:.1%} on {count(one.counted)}{worth}" if one.counted else "has no rows"
        )
        sentences.append(f"{one.subject} {figure}{ending(one)}")
    if (more := len(tests) - _MOST_REASONS) > 0:
        sentences.append(f"The same holds in {count(more, 'more group')}.")
    return sentences


def _looks(attempts: Sequence[Evidence]) -> int:
    """The attempts that brought rows of their own."""
    return sum(
        len(reduce(Evidence.beyond, attempts[:n], one)) > 0 for n, one in enumerate(attempts)
    )


def _judge_claims(
    report: Report, own: Evidence, earlier: Sequence[Evidence], tolerance: float | None
) -> Decision:
    pooled, look = own.pooled_with(earlier), _looks([*earlier, own])
    table = tested_claims(pooled, tolerance, look)
    refuted, notes = table[table["refuted"]], []
    if copies := len(report) - len(own):
        notes.append(f"{copies:,} of the rows are copies of others, and count once.")
    if len(pooled) > len(own):
        notes.append(f"This counts {count(len(pooled) - len(own))} of earlier attempts.")
        if refuted.empty:  # Good rows of the past must not hide bad ones of today.
            refuted = tested_claims(own, tolerance, look).query("refuted")
    if len(refuted):
        remedies = (
            "Recalibrate on recent rows.",
            "Calibrate with these groups as Mondrian categories.",
        )
        reasons = _listed(
            refuted.sort_values(["overall", "p"], ascending=[False, True]),
            lambda one: (
                f", which refutes {suffix(one.target)}% (p = {one.p:.2g}). "
                + remedies[int(one.named and not refuted["overall"].any())]
            ),
        )
        return Decision("fail", reasons + notes, report, None, own)
    small = table[table["named"] & ~table["required"] & ~table["shown"]].sort_values("rate")
    notes = _listed(small, lambda _: ", too few to judge.") + notes
    unshown = table[table["required"] & ~table["shown"]]
    if unshown.empty:
        groups = int((table["named"] & table["shown"]).sum())
        scope = f", as in {count(groups, 'group')}" if groups else ""
        reasons = _listed(
            table[table["overall"]],
            lambda one: f": at least {one.floor:.1%} with 95% confidence{scope}.",
        )
        return Decision("pass", reasons + notes, report, None, own)
    reasons = _listed(
        unshown,
        lambda one: (
            f", which shows only {one.low:.1%} of the {one.floor:.1%} required, "
            "and refutes nothing."
        ),
    )
    needed = _rows_to_decide(unshown, len(pooled), _significance(look + 1))
    advice = (
        f"About {count(needed, 'more labelled row')} like these would settle it."
        if needed
        else "More test rows are unlikely to settle it. Calibrate on more rows, or raise tolerance."
    )
    return Decision("inconclusive", [*reasons, *notes, advice], report, needed, own)


def _rows_to_decide(unshown: pd.DataFrame, rows: int, significance: float) -> int | None:
    """The further rows after which all groups would be shown, or one refuted, at today's rates."""
    floor, target = unshown["floor"].to_numpy(), unshown["target"].to_numpy()
    # A perfect record on a few rows is luck, so no group is expected to beat its promise.
    rates = np.fmin(unshown["rate"].to_numpy(), target)
    growth = np.geomspace(1.02, max(_MOST_ROWS / rows, 2), 200)
    sizes = np.outer(growth, unshown["rows"])
    decided = (lower_bound(sizes * rates, sizes, significance) >= floor).all(axis=1)
    for _, one in unshown[rates <= floor].head(_MOST_REASONS).iterrows():
        low, _ = one.test.band(one.bar / 2, np.outer(growth, one.test.rows))
        decided |= one.rate < low[:, one.place]
    if not decided.any():  # Too near the floor to tell: plan for a model that keeps its promise.
        decided = (lower_bound(sizes * target, sizes, significance) >= floor).all(axis=1)
    return int(np.ceil((growth[decided.argmax()] - 1) * rows)) if decided.any() else None


def _weakest(evaluation: Evaluation) -> list[str]:
    """The class that most surely fares worst, and the worst group within a class."""
    name, claim, found = evaluation.outcomes.by_target, evaluation.claim, []
    classes = {name: evaluation.groupings[name]} if name else {}
    for what, groupings in ((name, classes), (f"group within a {name}", evaluation.crosses)):
        worst = []
        for grouping, groups in groupings.items():
            test = ClaimTest(claim, groups)
            at = (high := upper_bound(test.right, test.rows) + (test.rows == 0)).argmin()
            figure = f"{claim.words} of {test.rates[at]:.1%} on {count(test.rows[at])}"
            worst.append(
                (
                    high[at],
                    f"The weakest {what} is {groups.names[at]!r} ({grouping}), with a {figure}.",
                )
            )
        found += [min(worst)[1].replace(f" ({name})", "")] if worst else []
    return found


def _vacuous_faults(evaluation: Evaluation, most: float) -> list[str]:
    vacuous = evaluation.outcomes.vacuous
    if vacuous is None or vacuous.mean() <= most:
        return []
    return [
        f"{vacuous.mean():.1%} of the rows {evaluation.outcomes.why_vacuous}, and {most:.1%} may "
        "be. Their categories are unseen or too small: add calibration rows, or pool with min_size."
    ]


def clearly_positive(differences: Array, evidence: Evidence) -> bool:
    """Whether a paired test, by the units of the ``evidence``, puts their mean above 0."""
    units = evidence.units
    totals = np.bincount(units.codes, differences[evidence.table.index])
    error = totals.std(ddof=1) / np.sqrt(len(totals)) if len(totals) > 1 else np.inf
    return bool(totals.mean() > special.stdtrit(max(len(totals) - 1, 1), 1 - SIGNIFICANCE) * error)


def _judge_efficiency(
    own: Evaluation, evidence: Evidence, champion: Evaluation, margin: float
) -> tuple[bool, str]:
    """Whether the challenger is clearly less efficient, by a paired test, and a sentence on it."""
    if own.promised != champion.promised:
        return False, "The champion promises other rates, so it sets no bar."
    if tested_claims(Evidence.of(champion))["refuted"].any():
        kept = f"{champion.claim.words} ({champion.claim.rate:.1%} overall)"
        return False, f"The champion's {kept} is refuted, so it sets no bar."
    new, old = capped(np.array([one.outcomes.cost.values for one in (own, champion)], np.float64))
    figures = (
        f"{own.outcomes.cost.words} is {new.mean():.4g} against the champion's {old.mean():.4g}"
    )
    if clearly_positive(new - old - margin * np.abs(old), evidence):
        return True, f"Its {figures}: clearly more than {margin:.0%} worse. Keep the champion."
    if clearly_positive(old - new, evidence):
        return False, f"Its {figures}: {(old - new).mean() / abs(old.mean()):.0%} better."
    return False, f"Its {figures}: not clearly worse."
