"""Check batches of production rows against a version's guarantee.

Each version and level has one run. It gets a file for each batch, and files are only ever added,
so a crash or a second check at the same time loses nothing.
"""

import tempfile
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from time import time_ns
from typing import TYPE_CHECKING

import mlflow
import numpy as np
import pandas as pd
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from mlflow_conformal.core.checks import as_level, suffix
from mlflow_conformal.core.contracts import Request
from mlflow_conformal.core.errors import ConformalError, count
from mlflow_conformal.core.types import PerRow, TableLike
from mlflow_conformal.evaluation import drift
from mlflow_conformal.evaluation.description import settings
from mlflow_conformal.evaluation.display import Displayed
from mlflow_conformal.evaluation.grouping import GroupsLike
from mlflow_conformal.evaluation.observation import observe
from mlflow_conformal.evaluation.premises import one_row_an_entity, refuse_seen_rows
from mlflow_conformal.evaluation.report import Report, digest, group_blocks
from mlflow_conformal.evaluation.validity import ClaimTest
from mlflow_conformal.flavor.loading import Loaded, load
from mlflow_conformal.lifecycle.runs import PREFIX, RunLog, key_part
from mlflow_conformal.lifecycle.tracking import group_metrics
from mlflow_conformal.lifecycle.versions import require_version, uri_of
from mlflow_conformal.premises.sample import Sample

if TYPE_CHECKING:
    from matplotlib.axes import Axes

LAST_CHECK = f"{PREFIX}.last_check"
_BATCHES = "batches"


@dataclass(frozen=True, repr=False)
class Check(Displayed):
    """The state of a version's monitor after a batch.

    Attributes
    ----------
    uri : str
        The version.
    report : Report
        The batch's own report.
    history : DataFrame
        One row for each batch so far: ``rows``, ``coverage``, ``evidence`` and ``alarm``.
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
    history: pd.DataFrame
    counted: int
    run_id: str

    @property
    def alarm(self) -> bool:
        """Whether coverage has been shown to have fallen. Once raised, it stays raised."""
        return bool(self.history["alarm"].iloc[-1])

    @property
    def over_covers(self) -> bool:
        """Whether this batch was covered more often than chance explains."""
        return bool(1 - ClaimTest(self.report.evaluation.claim).p_values(fewer=1)[0] < 0.01)

    @property
    def reasons(self) -> list[str]:
        """The state in sentences."""
        rows, claim = self.history["rows"], self.report.evaluation.claim
        overall = np.average(self.history["coverage"], weights=rows)
        reasons = [
            f"{claim.name.capitalize()} is {claim.rate:.1%} on this batch of "
            f"{count(len(self.report))}, and {overall:.1%} on all {rows.sum():,} checked; "
            f"{100 * float(1 - claim.bound):.10g}% was promised."
        ]
        if repeated := len(claim.loss[claim.rows]) - self.counted:
            reasons.append(f"{count(repeated)} had been checked before, and did not count again.")
        if self.alarm:
            first = rows.cumsum()[self.history["alarm"]].iloc[0]
            reasons.append(
                f"A fall in {claim.name} was shown after {count(first)}. "
                "Recalibrate on recent rows."
            )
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
        from mlflow_conformal.evaluation import plots

        return plots.timeline(self.history, self.report.evaluation.claim, plots.axes(ax))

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

    While the rows are exchangeable with the calibration rows, the chance of ever raising an alarm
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
        Tells batches apart whose rows could be equal by chance. By default the rows do.
    time, entity, independent, unseen
        As for `evaluate`. Rows are then taken in order of time, or one for each entity.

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
    loaded, rows = load(uri_of(version)), Sample.of(X, y, time, entity, independent, unseen)
    level = as_level(loaded.served.options.confidence if confidence is None else confidence)
    [evaluation] = observe(
        [loaded.predictor], rows, [level], groups, Request(level, {}, 0, "quick")
    )
    refuse_seen_rows(evaluation)
    evaluation = one_row_an_entity(evaluation)
    log, report = _monitor_run(version, loaded, level), Report(evaluation)
    name = digest(evaluation.fingerprints) + (f"-{key_part(str(batch_id))}" if batch_id else "")
    with tempfile.TemporaryDirectory() as folder:
        batches, counted = _read_batches(log, folder), 0
        if name not in batches:
            batch = drift.advance(evaluation, list(batches.values()))
            if counted := len(batch.p):
                file = Path(folder, f"{len(batches) + 1:06d}-{time_ns()}-{name}.npz")
                np.savez(file, **batch._asdict())
                log.client.log_artifact(log.run_id, str(file), _BATCHES)
                batches[name] = batch
    if not batches:
        raise ConformalError(f"No row of this batch is one that {evaluation.claim.name} is about.")
    history = drift.timeline(list(batches.values()), float(evaluation.claim.bound))
    result = Check(uri_of(version), report, history, counted, log.run_id)
    if version.tags.get(LAST_CHECK) != "alarm":  # Calm at another level must not clear it.
        state = "alarm" if result.alarm else "ok"
        log.client.set_model_version_tag(version.name, str(version.version), LAST_CHECK, state)
    if counted:
        _publish(log, result)
    return result


def _monitor_run(version: ModelVersion, loaded: Loaded, level: Fraction) -> RunLog:
    client, tag = mlflow.MlflowClient(), f"{PREFIX}.monitor.{suffix(level)}"
    subject = f"{uri_of(version)} at {suffix(level)}%"
    if tag in version.tags:
        run = client.get_run(version.tags[tag])
        # A copied version inherits tags, and a deleted run starts the monitor anew.
        if (
            run.data.tags.get(f"{PREFIX}.monitors") == subject
            and run.info.lifecycle_stage == "active"
        ):
            return RunLog(run.info.run_id)
    name, tags = f"monitor {version.name} v{version.version}", {f"{PREFIX}.monitors": subject}
    try:
        run = client.create_run(
            client.get_run(version.run_id or "").info.experiment_id, tags=tags, run_name=name
        )
    except MlflowException:  # The version's own run or experiment is gone.
        with mlflow.start_run(run_name=name, tags=tags, nested=True) as run:
            pass
    # Not linked to the logged model, which should keep showing its test results.
    log = RunLog(run.info.run_id)
    log.params(settings(loaded.predictor) | {"uri": uri_of(version), "confidence": float(level)})
    client.set_terminated(log.run_id)
    client.set_model_version_tag(version.name, str(version.version), tag, log.run_id)
    return log


def _read_batches(log: RunLog, folder: str) -> dict[str, drift.Checked]:
    """The batches by name, oldest first. Of two with one name, the first counts."""
    batches: dict[str, drift.Checked] = {}
    if any(entry.path == _BATCHES for entry in log.client.list_artifacts(log.run_id)):
        for file in sorted(
            Path(log.client.download_artifacts(log.run_id, _BATCHES, folder)).glob("*.npz")
        ):
            with np.load(file, allow_pickle=False) as arrays:
                batches.setdefault(file.stem.split("-", 2)[2], drift.Checked(**arrays))
    return batches


def _publish(log: RunLog, result: Check) -> None:
    """Log the batch's metrics at the number of rows so far, and redraw the plots."""
    report, last = result.report, result.history.iloc[-1]
    state = {"log10_evidence": float(last["evidence"]), "alarm": float(last["alarm"])}
    log.metrics(
        report.finite_metrics | group_metrics(report) | state,
        step=int(result.history["rows"].sum()),
    )
    log.client.set_tag(log.run_id, LAST_CHECK, "alarm" if result.alarm else "ok")
    log.table(
        report.groups.assign(batch=len(result.history)), f"groups/{len(result.history):06d}.json"
    )
    log.note(result, replace=True)
    log.figure(result.plot, "coverage_over_time.png")
