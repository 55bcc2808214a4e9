"""Replace the live version by one that has learnt from the labels of what was served."""

import json
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from mlflow.entities.model_registry import ModelVersion, RegisteredModel

from mlflow_conformal.core.checks import as_amount, as_count, as_level, capped, suffix
from mlflow_conformal.core.contracts import Outcomes, Request
from mlflow_conformal.core.errors import ConformalError, count
from mlflow_conformal.core.guarantee import Guarantee
from mlflow_conformal.core.parts import changed
from mlflow_conformal.core.records import take_rows
from mlflow_conformal.core.types import Array
from mlflow_conformal.endpoint.feedback import Lineage
from mlflow_conformal.endpoint.inbox import Inbox
from mlflow_conformal.endpoint.judging import LABELLED_AT, OUTCOME, RecordedReport, Y
from mlflow_conformal.endpoint.ledger import REPLAYED_ROWS, Ledger, opened
from mlflow_conformal.endpoint.records import (
    SERVED_AT,
    Record,
    in_order_by,
    joined,
    to_record,
    to_table,
)
from mlflow_conformal.evaluation.evidence import Evidence
from mlflow_conformal.evaluation.gate import clearly_positive, tested_claims
from mlflow_conformal.evaluation.report import Report
from mlflow_conformal.evaluation.units import block_length
from mlflow_conformal.flavor.loading import load, load_judge
from mlflow_conformal.lifecycle.recalibration import log_child
from mlflow_conformal.lifecycle.registry import Promotion, conclude
from mlflow_conformal.lifecycle.runs import RunLog, in_run
from mlflow_conformal.lifecycle.tags import has_alarmed
from mlflow_conformal.lifecycle.tracking import write_report
from mlflow_conformal.lifecycle.versions import alias_in, registered_model, require_holder, uri_of
from mlflow_conformal.online.course import Course
from mlflow_conformal.online.stream import streamable
from mlflow_conformal.predictors.conformal import ConformalPredictor, answers_type
from mlflow_conformal.predictors.conformal_calibration import ConformalCalibration
from mlflow_conformal.ranking.tracker import STEADY

_FEWEST_MISSES, _DELAYS_A_REPLAY = 10, 20
_MOST_VACUOUS = 0.02
_EARLY, _FEW = 0.25, 0.02
# One call's rows may all share one bad day, so together they count as no more than these.
_ROWS_A_ROUND = 300
_STILL_FILLING = (
    "Labels are still coming for its earliest answers. The quickest labels may not be typical, so "
    "it waits until those have stopped, or are complete."
)
Outcome = Literal["pass", "fail", "inconclusive"]


@dataclass(frozen=True, repr=False, kw_only=True)
class Renewal(Promotion):
    """A `Promotion` that judged a replay. It is true only if the alias moved.

    Attributes
    ----------
    outcome : {"pass", "fail", "inconclusive"}
        Whether the replay holds its level.
    version, previous : str
        The version that is live now, and the one that was.
    report : Report or None
        How the replay did, if there was one.

    Examples
    --------
    >>> _ = mc.log_model(predictor, registered_model_name="price")
    >>> _ = mc.promote("models:/price/1", X_test, y_test)
    >>> mc.save_endpoint("models:/price@champion", "endpoint")
    >>> mc.renew("models:/price@champion").outcome
    'inconclusive'
    """

    report: Report | None  # type: ignore[assignment]
    evidence: Evidence | None  # type: ignore[assignment]

    def __bool__(self) -> bool:
        return self.moved

    def blocks(self) -> list[str | pd.DataFrame]:
        alias = f"{self.name}@{self.alias}"
        heading = f"Not renewed: {alias} stays on version {self.previous}"
        if self.moved:
            heading = f"Renewed: {alias} now points to version {self.version} (was {self.previous})"
        return [heading, *(f"  - {reason}" for reason in self.reasons)]


def renew(
    model_uri: str,
    delay: int | None = None,
    tolerance: float | None = None,
    margin: float = 0.05,
    dry_run: bool = False,
) -> Renewal:
    """Give an alias a version that has adapted to recent labels, if the live one needs that.

    The answers that `feedback` labelled since the last renewal go through a `Stream` with
    ``adapt="auto"``, and each is judged before its label is used. If that replay holds its level,
    and the live version has alarmed, falls short or is clearly less efficient, the stream's last
    state becomes a new version with the alias. Otherwise nothing is written.

    Parameters
    ----------
    model_uri : str
        The alias that an endpoint follows, such as ``models:/price@champion``.
    delay : int, optional
        As for `Stream.run`. By default it is the number of answers that were usually served while
        one waited for its label. That is cut to a twentieth of the replay, unless the live
        version's guarantee is ``approximate`` and it has not alarmed.
    tolerance, margin
        As for `gate`: how far the replay's coverage may fall short, and how much less efficient
        than the replay the live version may be.
    dry_run : bool, default=False
        Decide, but write nothing.

    Returns
    -------
    Renewal
        A `Promotion` whose ``reasons`` say why the alias ``moved`` or did not.

    Examples
    --------
    >>> import mlflow
    >>> _ = mc.log_model(predictor, registered_model_name="price")
    >>> _ = mc.promote("models:/price/1", X_test, y_test)
    >>> mc.save_endpoint("models:/price@champion", "endpoint")
    >>> reply = mlflow.pyfunc.load_model("endpoint").predict(X_test)
    >>> _ = mc.feedback("models:/price@champion", reply, y_test + 3)
    >>> mc.renew("models:/price@champion").version
    '2'
    """
    if alias_in(model_uri) is None:
        raise ConformalError(
            f"renew moves an alias, as in models:/price@champion, not {model_uri}."
        )
    inbox, margin = Inbox(model_uri), as_amount(margin, "margin")
    delay = None if delay is None else as_count(delay, "delay")
    with opened(inbox) as ledger:
        model, alias = registered_model(inbox.name), str(inbox.alias)
        number = require_holder(model, alias)
        live = inbox.client.get_model_version(model.name, number)
        names: Any = {"name": model.name, "alias": alias, "version": number, "previous": number}
        result = Renewal("inconclusive", [], rows_needed=None, report=None, evidence=None, **names)
        loaded = load_judge(uri_of(live))
        level = as_level(loaded.calibration_.confidence)
        needed = int(_FEWEST_MISSES / min(level, 1 - level))
        try:
            record = _unlearnt(ledger, live, judge := streamable(loaded))
            if (rows := len(record.get(Y, ()))) < needed:
                has = (
                    f"It has {count(rows, 'labelled answer')} to learn from, and needs {needed:,}."
                )
                return replace(result, reasons=[has], rows_needed=needed - rows)
            if _still_filling(ledger, live, record, needed):
                return replace(result, reasons=[_STILL_FILLING])
            replay = _replay(judge, record, level, delay or _usual_delay(record, live, judge))
        except ConformalError as error:
            return replace(
                result, reasons=[f"{error} So only `recalibrate` can renew this version."]
            )
        outcome, due, reasons = _decide(replay, live, needed, tolerance, margin)
        result = replace(result, outcome=outcome, reasons=reasons, report=replay.report)
        result = replace(result, evidence=replay.report.evidence())
        if not due or dry_run:
            return replace(result, reasons=[*reasons, "This was a dry run."] if due else reasons)
        return _log_and_move(result, replay, ledger, model, live)


def _unlearnt(ledger: Ledger, live: ModelVersion, judge: ConformalPredictor[Any]) -> Record:
    """The latest labelled answers of the live version's model that it has not learnt from."""
    origin, step = Lineage.of(live, ledger.inbox)
    paths = [one.path for one in ledger.state.labelled if one.origin == origin and one.step > step]
    if not paths:
        return {}
    tables = [to_record(table) for table in ledger.read(paths)]
    for one in tables:  # Files may spell the same labels with other types.
        one[Y] = judge.calibration_.scorer.targets(one[Y])
    record = to_record(joined(list(map(to_table, tables))).sort_by(SERVED_AT))
    latest = np.flatnonzero(~pd.Index(record[OUTCOME]).duplicated("last"))
    # In order of serving, the last rows would be one shop's, or those with the quickest labels.
    record = in_order_by(take_rows(record, latest), LABELLED_AT)
    return take_rows(record, slice(-REPLAYED_ROWS, None))


def _still_filling(ledger: Ledger, live: ModelVersion, record: Record, rows: int) -> bool:
    """Whether the latest labels are still about the model's earliest answers, and some are missing.

    Slower labels have then not begun to come, and they may be the larger ones.
    """
    served = record[SERVED_AT]
    since = np.datetime64(ledger.state.since[Lineage.of(live, ledger.inbox).origin], "ns")
    latest = record[LABELLED_AT] >= record[LABELLED_AT][-rows]
    early = served[latest] - since <= _EARLY * (served.max() - since)
    return bool(early.mean() > _FEW and ledger.waiting_up_to(served.max()) > _FEW * len(served))


def _round_sizes(record: Record) -> Array:
    """For each row, how many labels came in the same call."""
    _, calls, sizes = np.unique(record[LABELLED_AT], return_inverse=True, return_counts=True)
    return np.asarray(sizes[calls])


def _usual_delay(record: Record, live: ModelVersion, judge: ConformalPredictor[Any]) -> int:
    times = np.sort(record[SERVED_AT])
    served, labelled = (np.searchsorted(times, record[name]) for name in (SERVED_AT, LABELLED_AT))
    delay = int(max(np.median(labelled - served), np.median(_round_sizes(record))))
    # Rows that depend on each other would flatter a replay that learns sooner than a version can.
    if judge.guarantee == Guarantee.APPROXIMATE and not has_alarmed(live):
        return delay
    return int(np.clip(delay, 1, max(len(times) // _DELAYS_A_REPLAY, 1)))


class Replay(NamedTuple):
    """A stream's last state and its report, beside the live version's answers to the same rows."""

    final: ConformalCalibration
    report: RecordedReport
    live: RecordedReport
    continues: bool
    delay: int


def _replay(judge: ConformalPredictor[Any], record: Record, level: Fraction, delay: int) -> Replay:
    calibration, request = judge.calibration_, Request(level, {"smoothing": False}, None, "none")
    y, course = record[Y], Course(calibration, level, None, "auto")
    live, replayed = (answers_type(judge).from_record(calibration, record, request) for _ in "ab")
    # A served version has only the steady tracker, so the replay must do with that too.
    course.advance(replayed, y, record[OUTCOME], delay, STEADY)
    outcomes, continues = live.judge(y), calibration.guarantee == Guarantee.LONG_RUN
    # Errors without a memory leave a state nothing to fall behind on. One change is no memory.
    errors = course.calibration.scores.scores.get(STEADY, np.zeros(0))[-len(y) :]
    stales = min(map(block_length, np.array_split(errors, 2))) > 1
    weights = np.minimum(_ROWS_A_ROUND / _round_sizes(record), 1)
    excess = float(weights @ (outcomes.claims[0].loss - float(1 - level)))
    final = course.final(excess if continues or stales else 0.0)
    report = RecordedReport.of(changed(judge, calibration_=final), record, level, replayed.judge(y))
    served = RecordedReport.of(judge, record, level, outcomes)
    return Replay(final, report, served, continues, delay)


def _decide(
    replay: Replay, live: ModelVersion, needed: int, tolerance: float | None, margin: float
) -> tuple[Outcome, bool, list[str]]:
    """Whether the replay holds its level, whether a renewal is due, and why."""
    outcomes, whole = replay.report.evaluation.outcomes, replay.report.evidence()
    claim, rows = outcomes.claims[0], len(whole)
    reasons = [
        f"Replayed with labels {count(replay.delay)} late, {claim.name} is {claim.rate:.1%} on "
        f"{count(rows, 'labelled answer')}; {suffix(1 - claim.bound)}% is promised."
    ]
    # No stream can foresee a change. What counts is that it has caught up since.
    later = whole.without(whole.table.index < rows // 2)
    stretches = [whole, later] if rows >= 2 * needed else [whole]
    for evidence in stretches:
        tests = tested_claims(evidence, tolerance)
        faults = tests[tests["refuted"] | tests["overall"] & (tests["rate"] < tests["floor"])]
        if faults.empty:
            break
    if evidence is not whole:
        reasons.append(f"In the later half it is {tests['rate'].iloc[0]:.1%}.")
    if len(faults):
        worst = faults.sort_values("p").iloc[0]
        reason = (
            f"{worst.subject} is {worst.rate:.1%} there, so the replay does not hold its level."
        )
        return "fail", False, [*reasons, reason]
    if (vacuous := np.asarray(outcomes.vacuous)[rows // 2 :].mean()) > _MOST_VACUOUS:
        reason = (
            f"{vacuous:.1%} of its later answers are unbounded: their categories need more rows."
        )
        return "inconclusive", False, [*reasons, reason]
    served = replay.live.evaluation.outcomes
    new, old = capped(np.array([outcomes.cost.values, served.cost.values], np.float64))
    costs = _costs(outcomes, old, new, whole)
    if has_alarmed(live):
        return "pass", True, [*reasons, f"Version {live.version} has alarmed. Its {costs}."]
    shown, excess = tests["shown"].iloc[0], old - new - margin * np.abs(new)
    # To the monitor, requests for one shop after another are too few units to raise an alarm.
    short = tested_claims(replay.live.evidence(), tolerance).query("refuted and rate < floor")
    if shown and short["overall"].any():
        figure = f"{claim.name} is {served.claims[0].rate:.1%}"
        return "pass", True, [*reasons, f"Version {live.version} falls short: its {figure}."]
    if replay.continues:
        # It is an earlier state of this stream, whose promise holds only while that goes on. So
        # the margin need not be shown, and each of the latest rows counts in full.
        recent = whole.without(whole.table.index < rows - 2 * needed)
        recent = replace(recent, terms=replace(recent.terms, declared=["independent"]))
        better = [
            one
            for one in (whole, recent)
            if clearly_positive(old - new, one) and excess[one.table.index].mean() > 0
        ]
        due = bool(better) and (shown or claim.rate >= served.claims[0].rate)
        if due and better[0] is recent:
            costs = f"{_costs(outcomes, old, new, recent)} on the latest {count(len(recent))}"
    else:
        due = shown and clearly_positive(excess, whole)
    verdict = (
        "is clearly less efficient" if due else "has not alarmed, nor been shown less efficient"
    )
    return "pass", bool(due), [*reasons, f"Version {live.version} {verdict}: its {costs}."]


def _costs(outcomes: Outcomes, old: Array, new: Array, among: Evidence) -> str:
    live, replayed = (one[among.table.index].mean() for one in (old, new))
    return f"{outcomes.cost.words} is {live:.4g} against the replay's {replayed:.4g}"


def _log_and_move(
    result: Renewal, replay: Replay, ledger: Ledger, model: RegisteredModel, live: ModelVersion
) -> Renewal:
    parent, final, inbox = load(uri_of(live)), replay.final, ledger.inbox
    members = streamable(parent.predictor).calibration_.members
    predictor = changed(parent.predictor, calibration_=replace(final, members=members))
    lineage = json.dumps([inbox.run_id, Lineage.of(live, inbox).origin, ledger.state.step])
    with in_run(f"renew {model.name} v{live.version}", child=True) as run_id:
        info = log_child(predictor, parent, uri_of(live), model.name, renewal=lineage)
        version = inbox.client.get_model_version(model.name, str(info.registered_model_version))
        write_report(log := RunLog(run_id, info.model_id), replay.report, plots=False)
        result = replace(result, version=str(version.version), run_id=run_id)
        return conclude(log, model, version, result, final.confidence, "renew")
