"""A monitor's state, as it follows from the batches in its journal.

Every process takes the batches in one order, so all reach the same state. A checkpoint only saves
work: it names the batches that it covers, and is passed over if another has come between them.
"""

import hashlib
from io import BytesIO
from typing import NamedTuple

import numpy as np
import pandas as pd
from mlflow.entities.model_registry import ModelVersion

from mlflow_conformal.core.errors import count
from mlflow_conformal.evaluation.drift import ALARM_LEVEL, Line, Monitor
from mlflow_conformal.evaluation.evidence import Evidence, Terms
from mlflow_conformal.evaluation.repeats import Hashes
from mlflow_conformal.evaluation.validity import ALL, subject
from mlflow_conformal.lifecycle.journal import Entry, Journal
from mlflow_conformal.online.martingales import Mixture, SleeperStayer

BATCHES, _CHECKPOINTS = "batches", "checkpoints"
_BATCHES_A_CHECKPOINT = 10


class Replayed(NamedTuple):
    """The ``monitor`` after some ``entries``, and the rows of those since a checkpoint."""

    monitor: Monitor
    entries: list[Entry]
    counted: dict[Entry, int]

    def save_if_due(self, journal: Journal) -> None:
        """Add a checkpoint, if enough batches have come since the last."""
        if len(self.counted) >= _BATCHES_A_CHECKPOINT:
            content = self.monitor.to_bytes()
            journal.add(_CHECKPOINTS, len(self.entries), _name(self.entries), "npz", content)


def _name(entries: list[Entry]) -> str:
    return hashlib.sha256("\n".join(entry.path for entry in entries).encode()).hexdigest()[:16]


def replay(journal: Journal, own: Entry | None = None) -> Replayed:
    """Go on from the latest checkpoint that still holds, and that lies before ``own`` batch."""
    entries = journal.entries(BATCHES)
    monitor, done = Monitor(), 0
    for checkpoint in reversed(journal.entries(_CHECKPOINTS)):
        covered = entries[: int(checkpoint.path.split("/")[1].partition("-")[0])]
        if checkpoint.name == _name(covered) and own not in covered:
            monitor = Monitor.from_bytes(journal.read(checkpoint))
            done = len(covered)
            break
    old = [entry for entry in entries[done:] if entry.size is None]
    counted = dict.fromkeys(old, 0)
    if old:
        _add_format_1(monitor, journal, old, float(1 - journal.level))
    for entry in entries[done:]:
        if entry not in counted:
            counted[entry] = monitor.add(entry.name, Evidence.from_bytes(journal.read(entry)))
    return Replayed(monitor, entries, counted)


def history_table(monitor: Monitor, version: ModelVersion) -> pd.DataFrame:
    """One row for each of a version's batches."""
    table = pd.DataFrame(monitor.history.values(), columns=Line._fields)
    for name in ("start", "end", "checked"):
        table[name] = pd.to_datetime(table[name], format="ISO8601", utc=name == "checked")
    return table.assign(version=str(version.version))


def rate_in(history: pd.DataFrame) -> str:
    """The main claim's rate in some batches, for a sentence."""
    if (rows := int(history["judged"].sum())) == 0:
        return "unknown, since no row was of the kind that it is about"
    return f"{(history['coverage'] * history['judged']).sum() / rows:.1%} on {count(rows)}"


def dependence_in(history: pd.DataFrame) -> str | None:
    """A sentence on the last batch, if its rows are worth fewer independent ones."""
    units, rows = history[["units", "rows"]].iloc[-1]
    if units >= rows:
        return None
    return f"Its rows depend on each other, and count as {count(units, 'unit')}."


def _add_format_1(monitor: Monitor, journal: Journal, entries: list[Entry], error: float) -> None:
    """Bet on the misses of batches of format 1. Their lines keep the evidence that was reported."""
    firsts: dict[str, Entry] = {}
    for entry in entries:
        firsts.setdefault(entry.name, entry)
    batches = {name: np.load(BytesIO(journal.read(entry))) for name, entry in firsts.items()}
    params = journal.params(entries[0])
    for name, batch in batches.items():
        prints = batch["fingerprint"]
        columns = Hashes(prints, prints, 0 * prints, 0 * prints)._asdict() | {"error/0": batch["p"]}
        table = pd.DataFrame(columns | {"wrong/coverage": (~batch["covered"]).astype(np.int8)})
        table[["sample/coverage", "size/coverage", "loss/coverage"]] = (
            0,
            int(params["calibration_rows"]),
            error,
        )
        terms = Terms({"coverage": (error, None)}, [], ["independent"], batch_id=name[17:])
        monitor.add(name, Evidence(table, terms))
    bets = [(error, odds * error / (1 - error + odds * error)) for odds in (1.6, 3.0, 8.0)]
    martingale = Mixture([SleeperStayer(rate, bets) for rate in (1e-2, 1e-3, 1e-4, 1e-5, 1e-7)])
    joined = (np.hstack([one[field] for one in batches.values()]) for field in ("p", "covered"))
    evidence = np.minimum(*map(martingale.log_capital, joined)) / np.log(10)
    alarms = np.maximum.accumulate(evidence) >= ALARM_LEVEL
    for name, end in zip(
        batches, np.cumsum([len(one["p"]) for one in batches.values()]), strict=True
    ):
        monitor.history[name] = monitor.history[name]._replace(
            evidence=float(evidence[end - 1]), alarm=bool(alarms[end - 1]), batch=name[17:] or None
        )
    monitor.alarms = [subject("coverage", ALL, ALL)] if alarms[-1] else []
