"""Check batches of production rows against a version's claims."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from fractions import Fraction
from functools import cached_property, partial
from typing import TYPE_CHECKING

import mlflow
import pandas as pd
from mlflow.entities.model_registry import ModelVersion

from mlflow_conformal.core.checks import as_level, suffix
from mlflow_conformal.core.contracts import Request
from mlflow_conformal.core.errors import count
from mlflow_conformal.core.types import PerRow, TableLike
from mlflow_conformal.evaluation.description import settings
from mlflow_conformal.evaluation.display import Displayed
from mlflow_conformal.evaluation.drift import Monitor
from mlflow_conformal.evaluation.evidence import Evidence, digest, vacuous_in_words
from mlflow_conformal.evaluation.grouping import GroupsLike
from mlflow_conformal.evaluation.observation import Evaluation, observe
from mlflow_conformal.evaluation.premises import refuse_seen_rows
from mlflow_conformal.evaluation.report import Report, group_blocks
from mlflow_conformal.evaluation.validity import ClaimTest
from mlflow_conformal.flavor.loading import load
from mlflow_conformal.lifecycle import descriptions
from mlflow_conformal.lifecycle.batches import (
    BATCHES,
    dependence_in,
    history_table,
    rate_in,
    replay,
)
from mlflow_conformal.lifecycle.journal import Journal
from mlflow_conformal.lifecycle.moves import moves_of
from mlflow_conformal.lifecycle.runs import PREFIX, RunLog, key_part, retried
from mlflow_conformal.lifecycle.status import log_page
from mlflow_conformal.lifecycle.tags import has_alarmed, reread, set_tag, tag
from mlflow_conformal.lifecycle.tracking import group_metrics
from mlflow_conformal.lifecycle.versions import (
    alias_in,
    registered_model,
    require_version,
    unless_missing,
    uri_of,
)
from mlflow_conformal.premises.sample import Sample

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_SUBJECTS = 5
# The logged figure goes back so many holders of the alias.
_HOLDERS_DRAWN = 5
# Fewer rows than this can equal an earlier batch by chance, in a table with many duplicates.
_TELLING_ROWS = 20


@dataclass(frozen=True, repr=False)
class Check(Displayed):
    """The state of a version's monitor after a batch.

    Attributes
    ----------
    uri : str
        The version.
    report : Report
        The batch's own report.
    alarm : bool
        Whether a claim has been shown to fail. Once raised, it stays raised.
    alarms : list of str
        Which claims, overall or in which groups.
    counted : int
        The batch's rows that no earlier batch held.
    run_id : str
        The run that holds the monitor's state and plots.

    Examples
    --------
    >>> _ = mc.log_model(predictor, registered_model_name="price")
    >>> mc.check("models:/price/1", X_test, y_test).history["rows"].tolist()
    [1000]
    """

    uri: str
    report: Report
    alarms: list[str]
    counted: int
    run_id: str
    _own: pd.DataFrame
    _earlier: Callable[[int | None], list[pd.DataFrame]]

    @property
    def alarm(self) -> bool:
        """See the class's attributes."""
        return bool(self.alarms)

    @cached_property
    def history(self) -> pd.DataFrame:
        """One row for each batch so far; for an alias, also those of its earlier holders.

        The columns are ``rows``, ``coverage``, ``evidence``, ``alarm``, the ``batch`` id, its
        ``start`` and ``end`` dates, when it was ``checked``, its independent ``units``, the rows
        that the rate was ``judged`` on, and the ``version``.
        """
        return self._back(None)

    def _back(self, holders: int | None) -> pd.DataFrame:
        earlier = [one for one in self._earlier(holders) if len(one)]
        table = pd.concat([*earlier, self._own])
        if earlier:
            table = table.sort_values("checked", kind="stable", na_position="first")
        return table.reset_index(drop=True)

    @property
    def over_covers(self) -> bool:
        """Whether this batch was covered more often than chance explains."""
        return ClaimTest(self.report.evaluation.claim).exceeded(0.01)

    @property
    def reasons(self) -> list[str]:
        """The state in sentences."""
        own, claim = self._own, self.report.evaluation.claim
        rows, what = own["rows"], claim.words.capitalize()
        batch = pd.DataFrame({"coverage": [claim.rate], "judged": len(claim.loss[claim.rows])})
        reasons = [
            f"{what} in this batch is {rate_in(batch)}. In all that were checked it is "
            f"{rate_in(own)}; {suffix(1 - claim.bound)}% was promised."
        ]
        if repeated := len(self.report) - self.counted:
            reasons.append(f"{count(repeated)} had been checked before, and did not count again.")
            if self.report.evaluation.requested:
                reasons[-1] += " Groups that they were not checked in then are only reported."
        elif dependence := dependence_in(own):
            reasons.append(dependence)
        if vacuous := vacuous_in_words(self.report.evaluation.outcomes):
            reasons.append(vacuous)
        if self.alarm:
            reasons += [f"{subject} has fallen." for subject in self.alarms[:_MOST_SUBJECTS]]
            if (more := len(self.alarms) - _MOST_SUBJECTS) > 0:
                reasons.append(f"So it has in {count(more, 'more group')}.")
            first = [
                f"That was first shown after {count(n)}. " for n in rows.cumsum()[own["alarm"]][:1]
            ]
            reasons.append("".join(first) + "Recalibrate on recent rows, or renew.")
        elif self.over_covers:
            reasons.append("The model over-covers. That is safe, but recalibrating may tighten it.")
        return reasons

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw coverage over time.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default in a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            With the plot.
        """
        return self._draw(self.history, ax)

    def _draw(self, history: pd.DataFrame, ax: "Axes | None") -> "Axes":
        from mlflow_conformal.evaluation import plots

        claim = self.report.evaluation.claim
        return plots.timeline(history, claim.name, float(1 - claim.bound), plots.axes(ax))

    def blocks(self) -> list[str | pd.DataFrame]:
        heading = f"{self.uri}: {'ALARM' if self.alarm else 'no alarm'}"
        return [heading, *(f"  - {reason}" for reason in self.reasons), *group_blocks(self.report)]


def check(
    model_uri: str,
    X: TableLike,
    y: PerRow,
    confidence: float | None = None,
    groups: GroupsLike = None,
    batch_id: str | None = None,
    time: PerRow = None,
    entity: PerRow = None,
    independent: bool = False,
    unseen: bool = False,
) -> Check:
    """Add a batch of labelled production rows to a version's monitor.

    On independent rows like the calibration rows, the chance of ever raising an alarm
    is below 5%, however many batches are checked.

    Parameters
    ----------
    model_uri : str
        A registered version, such as ``models:/price@champion``.
    X, y, groups
        As for `evaluate`.
    confidence : float, optional
        By default the level that the version serves. Each level has a monitor of its own.
    batch_id : str, optional
        A name for the batch. Under a new one, rows count even if they equal earlier rows.
    time, entity, independent, unseen
        As for `evaluate`. Rows of one entity, or close in time, count for what they are worth.

    Returns
    -------
    Check
        The monitor's state.

    Examples
    --------
    >>> _ = mc.log_model(predictor, registered_model_name="price")
    >>> mc.check("models:/price/1", X_test, y_test + 5).alarm
    True
    """
    version = require_version(model_uri)
    loaded = load(uri_of(version))
    rows = Sample.of(X, y, time, entity, independent, unseen)
    level = as_level(loaded.served.options.confidence if confidence is None else confidence)
    [evaluation] = observe(
        [loaded.predictor], rows, [level], groups, Request(level, {}, 0, "quick")
    )
    refuse_seen_rows(evaluation)
    evidence = Evidence.of(evaluation)
    given = None if batch_id is None else str(batch_id)
    evidence = replace(evidence, terms=replace(evidence.terms, batch_id=given))
    journal = Journal(version, "monitor", level)
    name = _batch_name(evaluation, evidence)
    journal.start(settings(loaded.predictor))
    return add_batch(journal, name, evidence, Report(evaluation), alias_in(model_uri))


def add_batch(
    journal: Journal, name: str, evidence: Evidence, report: Report, alias: str | None
) -> Check:
    """Store a batch in a monitor's journal, and bet on it."""
    terms = replace(evidence.terms, checked=datetime.now(UTC).isoformat())
    content = replace(evidence, terms=terms).to_bytes()
    entry = journal.add(BATCHES, len(journal.entries(BATCHES)) + 1, name, "parquet", content)
    journal.refresh()
    replayed = replay(journal, entry)
    version, was_calm = journal.version, not has_alarmed(journal.version)
    alarms = _keep_alarms(version, journal.level, replayed.monitor.alarms)
    replayed.save_if_due(journal)
    histories = histories_of(journal, replayed.monitor, alias)
    counted, uri = replayed.counted[entry], uri_of(journal.version)
    result = Check(uri, report, alarms, counted, entry.run_id, *histories)
    if result.counted:
        retried(partial(_publish, result))
    descriptions.refresh(version.name, [version.version], report.predictor)
    if result.alarm:  # The UI shows a finished run with a green tick.
        mlflow.MlflowClient().set_terminated(result.run_id, "FAILED")
    if result.alarm and was_calm:
        log_page(version.name, result.run_id)
    return result


def histories_of(
    journal: Journal, monitor: Monitor, alias: str | None
) -> tuple[pd.DataFrame, Callable[[int | None], list[pd.DataFrame]]]:
    """A monitor's own history, and a way to those of the alias's earlier holders."""
    version = journal.version
    return history_table(monitor, version), partial(_earlier, version, alias, journal.level)


def _batch_name(evaluation: Evaluation, evidence: Evidence) -> str:
    """A name that the batch would get again if it were sent again."""
    given = evidence.terms.batch_id
    timed = "time" in evidence.terms.declared
    name = digest(
        evidence.hashes.prints + evidence.hashes.times if timed else evaluation.fingerprints
    )
    rare = timed or evaluation.predictor.calibration_.rows.nearly_distinct
    if given or not (rare or len(evidence) >= _TELLING_ROWS):
        name += f"-{key_part(given or uuid.uuid4().hex)}"
    return name


def _keep_alarms(version: ModelVersion, level: Fraction, found: list[str]) -> list[str]:
    """An alarm has a tag that no calm check writes, so it outlasts races and the monitor's run."""
    name, before = f"alarm.{suffix(level)}", tag(version, "last_check")
    if found and tag(version, name) is None:
        set_tag(version, name, found[0])
    if before is None and not found:
        set_tag(version, "last_check", "ok")
    version = reread(version)
    if has_alarmed(version) and tag(version, "last_check") != "alarm":
        set_tag(version, "last_check", "alarm")
    return found or [*filter(None, [tag(version, name)])]


def _earlier(
    version: ModelVersion, alias: str | None, level: Fraction, most: int | None
) -> list[pd.DataFrame]:
    """The histories of the alias's earlier holders, or of the latest of those."""
    moves = moves_of(registered_model(version.name), alias) if alias else []
    numbers = dict.fromkeys(n for move in moves[::-1] for n in (move.version, move.previous))
    others = [number for number in numbers if number not in (None, str(version.version))][:most]
    found = (
        unless_missing(mlflow.MlflowClient().get_model_version, version.name, str(n))
        for n in others[::-1]
    )
    return [
        history_table(replay(Journal(one, "monitor", level)).monitor, one)
        for one in found
        if one is not None
    ]


def _publish(result: Check) -> None:
    """Log the batch's metrics at the number of rows so far, and redraw the plot."""
    log, report, own = RunLog(result.run_id), result.report, result._own
    state = {"log10_evidence": float(own["evidence"].iloc[-1]), "alarm": float(result.alarm)}
    log.metrics(report.finite_metrics | group_metrics(report) | state, step=int(own["rows"].sum()))
    log.client.set_tag(log.run_id, f"{PREFIX}.last_check", "alarm" if result.alarm else "ok")
    # Not log_table, which lists every path in one tag until that overflows.
    table = report.groups.assign(batch=len(own)).to_json(orient="split", index=False)
    log.client.log_text(log.run_id, table, f"groups/{len(own):06d}.json")
    log.note(result, replace=True)
    log.figure(partial(result._draw, result._back(_HOLDERS_DRAWN)), "coverage_over_time.png")
