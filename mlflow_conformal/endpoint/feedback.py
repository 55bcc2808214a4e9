"""Join labels to the answers that were served, and monitor each version on those."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from mlflow.entities.model_registry import ModelVersion

from mlflow_conformal.core.checks import as_level
from mlflow_conformal.core.errors import ConformalError, count, listing
from mlflow_conformal.core.records import take_rows
from mlflow_conformal.core.types import Array, PerRow, TableLike
from mlflow_conformal.endpoint.inbox import Inbox
from mlflow_conformal.endpoint.judging import OUTCOME, RecordedReport, Y, as_served
from mlflow_conformal.endpoint.labels import NAME, once_each, read_labels, value_hashes
from mlflow_conformal.endpoint.ledger import Labelled, Ledger, Match, opened
from mlflow_conformal.endpoint.records import (
    CALIBRATION,
    LEVEL,
    SERVED_AT,
    VERSION,
    Record,
    in_order_by,
    joined,
    to_record,
    to_table,
)
from mlflow_conformal.endpoint.spool import drain
from mlflow_conformal.evaluation.evidence import digest
from mlflow_conformal.evaluation.grouping import GroupsLike
from mlflow_conformal.evaluation.report import Report
from mlflow_conformal.flavor.loading import load_judge
from mlflow_conformal.inputs.fingerprints import with_column
from mlflow_conformal.lifecycle.batches import replay
from mlflow_conformal.lifecycle.journal import Journal
from mlflow_conformal.lifecycle.monitor import Check, add_batch, histories_of
from mlflow_conformal.lifecycle.tags import alarms_of, tag
from mlflow_conformal.lifecycle.versions import require_version, unless_missing, uri_of
from mlflow_conformal.predictors.base import Predictor
from mlflow_conformal.predictors.conformal_calibration import ConformalCalibration

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_LEVELS, _KEPT_TABLES, _SECONDS_TO_DRAIN = 10, 20, 30


@dataclass(frozen=True, repr=False, kw_only=True)
class Feedback(Check):
    """The `Check` of the live version after some labels, and what became of those.

    Attributes
    ----------
    checks : list of Check
        One for each version and level whose answers got labels.
    report : Report or None
        That of the live version's answers among them, or else of the last of ``checks``.
    counted : int
        The answers that were judged, of all versions.
    matched, unmatched, repeated, conflicting : int
        The labels that found their answer; that found none; that came before; and that came before
        with another value, or for an earlier answer under their key.
    answers, waiting : int
        All recorded answers, and those that still have no label.

    Examples
    --------
    >>> import mlflow
    >>> _ = mc.log_model(predictor, registered_model_name="price")
    >>> mc.save_endpoint("models:/price/1", "endpoint")
    >>> reply = mlflow.pyfunc.load_model("endpoint").predict(X_test)
    >>> result = mc.feedback("models:/price/1", reply[:600], y_test[:600])
    >>> result.matched, result.waiting
    (600, 400)
    """

    report: Report | None  # type: ignore[assignment]
    checks: list[Check]
    matched: int
    unmatched: int
    repeated: int
    conflicting: int
    answers: int
    waiting: int
    _level: Fraction
    _notes: list[str]

    @property
    def over_covers(self) -> bool:
        """Whether the live version's answers were covered more often than chance explains."""
        return any(one.over_covers for one in self.checks if one.uri == self.uri)

    @property
    def reasons(self) -> list[str]:
        """The state in sentences."""
        return [*self._tally(), *(f"{c.uri}: {line}" for c in self.checks for line in c.reasons)]

    def _tally(self) -> list[str]:
        waiting = f"{self.waiting:,} of the {count(self.answers, 'recorded answer')} still wait."
        bias = " If labels come only for some kinds of row, coverage on those may mislead."
        found = f"{count(self.matched, 'new label')} matched an answer."
        return [found, *self._notes, waiting + bias if self.waiting else waiting]

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        from mlflow_conformal.evaluation import plots

        return (
            plots.timeline(self.history, "coverage", float(self._level), plots.axes(ax))
            if self.report is None
            else super().plot(ax)
        )

    def blocks(self) -> list[str | pd.DataFrame]:
        heading = f"{self.uri} is live: {'ALARM' if self.alarm else 'no alarm'}"
        checks = [block for one in self.checks for block in one.blocks()]
        return [heading, *(f"  - {line}" for line in self._tally()), *checks]


class Lineage(NamedTuple):
    """Versions of one ``origin`` have one model. This one has learnt the labels to ``step``."""

    origin: str
    step: int

    @classmethod
    def of(cls, version: ModelVersion, inbox: Inbox) -> "Lineage":
        """Read it from the tag that `renew` gave the version, if any."""
        run_id, *own = json.loads(tag(version, "renewal") or "[null]")
        return cls(*own) if run_id == inbox.run_id else cls(str(version.version), 0)


def feedback(
    model_uri: str,
    labels: TableLike,
    y: PerRow,
    groups: GroupsLike = None,
    entity: PerRow = None,
    independent: bool = False,
) -> Feedback:
    """Judge the answers that an endpoint served, and add them to each version's monitor.

    Labels may come in any order, in parts, or twice. The model is not run.

    Parameters
    ----------
    model_uri : str
        The URI that the endpoint follows.
    labels : table of shape (n, n_columns)
        It has the replies' ``answer_id``, or the endpoint's key.
    y : array-like of shape (n,), or str
        The true targets, or the name of that column.
    groups, entity, independent
        As for `check`, with the columns of ``labels``.

    Returns
    -------
    Feedback
        A `Check` of the live version, with the counts of labels and of answers that wait.

    Examples
    --------
    >>> import mlflow
    >>> _ = mc.log_model(predictor, registered_model_name="price")
    >>> mc.save_endpoint("models:/price/1", "endpoint", key="order")
    >>> _ = mlflow.pyfunc.load_model("endpoint").predict({**X_test, "order": np.arange(1000)})
    >>> mc.feedback("models:/price/1", {"order": np.arange(1000)}, y_test + 5).alarm
    True
    """
    inbox, live = Inbox(model_uri), require_version(model_uri)
    judge = load_judge(uri_of(live))
    given = read_labels(labels, y, inbox.keys(), groups, entity, independent, judge.calibration_)
    new = once_each(given)
    drain(inbox, _SECONDS_TO_DRAIN)
    with opened(inbox) as ledger:
        step = _Step(ledger, {str(live.version): judge})
        if ledger.take_in():
            step.retry()
        match = step.join(new)
        ledger.state.unmatched = ledger.state.unmatched[-_KEPT_TABLES:]
        checks = list(step.monitor())
        ledger.commit()
    repeated = int(match.repeated.sum()) + len(given[Y]) - len(new[Y])
    live = require_version(model_uri)
    level = as_level(judge.calibration_.confidence)
    return Feedback(
        **_standing(live, level, inbox.alias, checks),
        counted=sum(one.counted for one in checks),
        checks=checks,
        matched=step.matched,
        unmatched=int(match.unmatched.sum()),
        repeated=repeated,
        conflicting=int((match.conflicting | match.reused).sum()),
        answers=ledger.state.answers,
        waiting=ledger.state.answers - ledger.state.settled,
        _level=level,
        _notes=[*_notes(new[NAME], match, repeated), *step.notes()],
    )


def _standing(
    live: ModelVersion, level: Fraction, alias: str | None, checks: list[Check]
) -> dict[str, Any]:
    """The live version's part of a `Check`, whether or not its answers got labels."""
    own = [one for one in checks if one.uri == uri_of(live)]
    own.sort(key=lambda one: one.report.evaluation.level == level)
    journal = Journal(live, "monitor", level)
    history, earlier = histories_of(journal, monitor := replay(journal).monitor, alias)
    return {
        "uri": uri_of(live),
        "report": (own or checks)[-1].report if checks else None,
        "alarms": list(dict.fromkeys([*monitor.alarms, *alarms_of(live).values()])),
        "run_id": next(iter(journal.run_ids), ""),
        "_own": history,
        "_earlier": earlier,
    }


def _notes(names: Array, match: Match, repeated: int) -> Iterator[str]:
    if repeated:
        yield f"{count(repeated, 'label')} had come before, and did not count again."
    for rows, fate in (
        (
            match.unmatched,
            "matched no answer ({}). They count if their answers arrive later. Mind that "
            "the server, like pandas, reads the CSV cell 007 as 7.",
        ),
        (match.conflicting, "had come before with another value ({}). The first value stands."),
        (
            match.reused,
            "did not count, since their key was answered again after its first label ({}). Send "
            "labels with their answer_id, or use a key that names one outcome.",
        ),
    ):
        if rows.any():
            yield f"{count(int(rows.sum()), 'label')} {fate.format(listing(names[rows], 3))}"


def _retries(record: Record, keys: list[list[str]]) -> Array:
    """Mark the answers that were given again under another id, with the same key and numbers.

    If even one of those has another label, they are a panel instead, in which all count.
    """
    columns = [record[name] for key in keys for name in key if name in record]
    if not columns and not (record[Y].dtype.kind == "f" and (record[Y] % 1 > 0).any()):
        return np.zeros(len(record[Y]), bool)  # Without a key, only measurements tell rows apart.
    columns += [one for name, one in record.items() if one.dtype.kind == "f" and name != Y]
    rows = np.zeros(len(record[Y]), np.uint64)
    for column in columns:
        rows = with_column(rows, column.reshape(len(rows), -1))
    again = pd.Index(rows).duplicated("last")
    same = again == pd.Index(rows + value_hashes(record[Y])).duplicated("last")
    return np.asarray(again & same.all())


class _Step:
    """One call's work. Every answer is judged before any monitor is written to."""

    def __init__(self, ledger: Ledger, judges: dict[str, Predictor]) -> None:
        self._ledger, self._judges, self.matched = ledger, judges, 0
        self._judged: list[tuple[ModelVersion, Record, list[RecordedReport]]] = []
        self._left_out = Counter[str]()

    def retry(self) -> None:
        """Try the labels that matched nothing before."""
        state = self._ledger.state
        paths, state.unmatched = state.unmatched, []
        for path, table in zip(paths, self._ledger.read(paths), strict=True):
            try:
                self.join(to_record(table), path)
            except ConformalError as error:  # Nobody could correct them, so they must not block.
                self._left_out[f"had earlier labels that cannot be used: {error}"] += len(table)

    def join(self, labels: Record, path: str | None = None) -> Match:
        """Judge the answers that these labels are the first for. ``path`` holds them already."""
        ledger, values = self._ledger, value_hashes(labels[Y])
        match, by_version = ledger.match(labels[OUTCOME], values), defaultdict(list)
        for rows, table in ledger.answers_at(match.places):
            own = to_table(take_rows(labels, match.labels[rows]))
            for name in own.column_names:
                table = table.append_column(name, own[name])
            by_version[table[VERSION][0].as_py()].append(table)
        judged = [self._judge(n, joined(by_version[n])) for n in sorted(by_version, key=int)]
        self._judged += filter(None, judged)
        ledger.settle(match.places, values[match.labels])
        self.matched += len(np.unique(match.labels))
        if path is not None and match.unmatched.all():
            ledger.state.unmatched.append(path)
        elif match.unmatched.any():
            live = next(iter(self._judges.values())).calibration_
            if isinstance(live, ConformalCalibration):
                live.scorer.targets(labels[Y][match.unmatched])  # Later nobody could correct them.
            rest = to_table(take_rows(labels, match.unmatched))
            ledger.state.unmatched.append(ledger.inbox.store(rest, "unmatched"))
        return match

    def _judge(
        self, number: str, table: pa.Table
    ) -> tuple[ModelVersion, Record, list[RecordedReport]] | None:
        """A version's answers in the order of serving, and a report for each of their levels."""
        inbox, record = self._ledger.inbox, in_order_by(to_record(table), SERVED_AT)
        version = unless_missing(inbox.client.get_model_version, inbox.name, number)
        if version is not None and number not in self._judges:
            self._judges[number] = load_judge(uri_of(version))
        if version is None or (record[CALIBRATION] != self._judges[number].calibration_id).any():
            self._left_out[f"came from version {number}, which no longer exists."] += len(table)
            return None
        again = pd.DataFrame({name: record[name] for name in (OUTCOME, LEVEL)}).duplicated(
            keep="last"
        )
        again = again.to_numpy() | _retries(record, inbox.keys())
        self._left_out["did not count, since a later one is about the same outcome."] += int(
            again.sum()
        )
        record = take_rows(record, ~again)
        judge = self._judges[number]
        reports = []
        levels = pd.Series(record[LEVEL]).value_counts()
        rare = f"did not count, since a call monitors only {_MOST_LEVELS} levels of a version."
        self._left_out[rare] += int(levels.iloc[_MOST_LEVELS:].sum())
        for value in levels.index[:_MOST_LEVELS]:
            own, level = take_rows(record, record[LEVEL] == value), as_level(value)
            reports.append(RecordedReport.of(judge, own, level, as_served(judge, own, level)))
        return version, record, reports

    def monitor(self) -> Iterator[Check]:
        """Add the judged answers to their monitors, and keep them for `renew`."""
        inbox, state = self._ledger.inbox, self._ledger.state
        for version, record, reports in self._judged:
            path = inbox.store(to_table(record), "labelled")
            origin = Lineage.of(version, inbox).origin
            state.labelled.append(Labelled(path, state.step + 1, origin, len(record[Y])))
            earliest = int(record[SERVED_AT].min().view(np.int64))
            state.since[origin] = min(earliest, state.since.get(origin, earliest))
            for report in reports:
                journal = Journal(version, "monitor", report.evaluation.level)
                journal.start({"calibration_id": report.calibration_id})
                name = f"{digest(report.evaluation.fingerprints)}-{inbox.run_id[:8]}"
                evidence = report.evidence(f"feedback {state.step + 1}")
                yield add_batch(journal, name, evidence, report, inbox.alias)

    def notes(self) -> list[str]:
        """What was left out, and why."""
        return [f"{count(n, 'answer')} {why}" for why, n in self._left_out.items() if n]
