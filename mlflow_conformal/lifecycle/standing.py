"""What is known of one version: its promise, and how that has fared."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import mlflow
import pandas as pd
from mlflow.entities.model_registry import ModelVersion

from mlflow_conformal.core.checks import as_level, suffix
from mlflow_conformal.core.errors import ConformalError, count, spelled_out
from mlflow_conformal.evaluation.drift import Monitor
from mlflow_conformal.evaluation.evidence import Evidence
from mlflow_conformal.evaluation.gate import tested_claims
from mlflow_conformal.flavor.loading import load_judge
from mlflow_conformal.lifecycle.batches import BATCHES, history_table, rate_in, replay
from mlflow_conformal.lifecycle.journal import ATTEMPTS, Journal
from mlflow_conformal.lifecycle.tags import alarms_of, has_alarmed, tag
from mlflow_conformal.lifecycle.versions import unless_missing, uri_of
from mlflow_conformal.predictors.base import Predictor

ALARM, NO_ALARM, UNCHECKED = "ALARM", "no alarm", "not yet checked in use"
FAILED = "failed the gate"
_OUTCOMES = {"pass": "passed", "fail": "failed", "inconclusive": "was inconclusive"}
_POOLED_BATCHES, _MOST_ALARMS = 30, 3


class Fact(NamedTuple):
    """A sentence under a heading, and the run with its evidence, by the page's path in the UI."""

    heading: str
    text: str
    link: str | None = None


def when(time: object) -> str:
    """A time, from text, a timestamp or milliseconds."""
    moment = pd.Timestamp(time, unit="ms") if isinstance(time, int) else pd.Timestamp(time)
    return f"{moment:%Y-%m-%d %H:%M} UTC"


def link_to(run_id: str | None) -> tuple[str | None, int | None]:
    """A run's page and its start, if it still exists."""
    run = unless_missing(mlflow.MlflowClient().get_run, run_id) if run_id else None
    if run is None:
        return None, None
    return f"#/experiments/{run.info.experiment_id}/runs/{run_id}", run.info.start_time


class Standing:
    """A version, and its predictor if that is at hand."""

    def __init__(self, version: ModelVersion, predictor: Predictor | None = None) -> None:
        self.version, self._given = version, predictor

    @cached_property
    def predictor(self) -> Predictor | None:
        """None for a model of another flavour, or one that cannot be fetched."""
        with suppress(ConformalError):
            return self._given or load_judge(uri_of(self.version))
        return None

    @property
    def level(self) -> Fraction:
        """That at which it is served."""
        return as_level(0.9 if self.predictor is None else self.predictor.calibration_.confidence)

    @cached_property
    def monitor(self) -> Journal:
        """Its checks at that level."""
        return Journal(self.version, "monitor", self.level)

    @cached_property
    def _replayed(self) -> Monitor:
        return replay(self.monitor).monitor

    @cached_property
    def history(self) -> pd.DataFrame:
        """One row for each of those."""
        return history_table(self._replayed, self.version)

    @cached_property
    def main_claim(self) -> tuple[str, float]:
        """The name and the level of what its history records."""
        for entry in [one for one in self.monitor.entries(BATCHES) if one.size][-1:]:
            claims = Evidence.from_bytes(self.monitor.read(entry)).terms.claims
            return next((spelled_out(name), 1 - bound) for name, (bound, _) in claims.items())
        return "coverage", float(self.level)

    @property
    def state(self) -> str:
        """In a few words."""
        if has_alarmed(self.version):
            return ALARM
        if tag(self.version, "gate") == "fail":
            return FAILED
        return NO_ALARM if tag(self.version, "last_check") and self.monitor.run_ids else UNCHECKED

    @cached_property
    def alarms(self) -> dict[str, str]:
        """What has alarmed, with the level in percent."""
        own = dict.fromkeys(self._replayed.alarms, suffix(self.level))
        return {subject: level for level, subject in alarms_of(self.version).items()} | own

    @property
    def headline(self) -> str:
        """The state in a sentence."""
        number = self.version.version
        if self.state == ALARM:
            return f"ALARM: version {number} is right less often than it should be."
        if self.predictor is None:
            return f"Version {number} promises nothing that can be read here."
        words = {NO_ALARM: "has raised no alarm", UNCHECKED: f"is {UNCHECKED}", FAILED: FAILED}
        return f"Version {number} {words[self.state]}."

    def _alarm(self) -> str:
        """Each subject, with its latest figure if it alarmed at the level that is served."""
        evidence, own = self.evidence(), suffix(self.level)
        tests = None if evidence is None else tested_claims(evidence).set_index("subject")
        sentences = []
        for subject, level in list(self.alarms.items())[:_MOST_ALARMS]:
            if tests is not None and level == own and subject in tests.index:
                one = tests.loc[subject]
                figure = f"{one['rate']:.1%} on the latest {count(one['counted'])}"
                sentences.append(
                    f"{subject} is too low: {figure}, against {suffix(one['target'])}%."
                )
            else:
                sentences.append(f"{subject} is too low at the {level}% level.")
        remedy = "If the rows have changed, renew or recalibrate it."
        if not any(subject.endswith(" overall") for subject in self.alarms) and self.alarms:
            remedy += " A group has the promise only if it is a Mondrian category."
        return " ".join([*sentences, remedy])

    @cached_property
    def facts(self) -> list[Fact]:
        """Any alarm, the promise, and what was measured, the latest first."""
        return list(self._facts())

    def _facts(self) -> Iterator[Fact]:
        version, predictor = self.version, self.predictor
        monitor, _ = link_to(next(iter(self.monitor.run_ids), None))
        if self.state == ALARM:
            yield Fact("Alarm", self._alarm(), monitor)
        if predictor is None:
            return
        yield Fact(
            "Promise", f"{predictor.calibration_.promise(self.level)} {predictor.guarantee.caveat}"
        )
        if len(history := self.history):
            last, what = history["checked"].iloc[-1], self.main_claim[0]
            text = f"At the last check{'' if pd.isna(last) else f', on {when(last)}'}, {what} was "
            text += rate_in(history[-1:]) + f". In all, it is {rate_in(history)}" * (
                len(history) > 1
            )
            yield Fact("In use", f"{text}.", monitor)
        if (outcome := tag(version, "gate")) is not None:
            link, time = link_to(tag(version, "gate.run_id"))
            text = f"It {_OUTCOMES[outcome]}{f' on {when(time)}' if time else ''}."
            yield Fact("Gate", f"{text} {tag(version, 'gate.reasons')}", link)
        if (measured := tag(version, "measured")) is not None:
            text = f"{measured} That was on {when(version.creation_timestamp)}."
            yield Fact("When logged", text, link_to(version.run_id)[0])

    def evidence(self) -> Evidence | None:
        """The latest checked rows, or else those of the gate, in all their groupings."""
        journal, entries = self.monitor, [e for e in self.monitor.entries(BATCHES) if e.size]
        if not entries:
            journal = Journal(self.version, "attempt", self.level)
            entries = journal.entries(ATTEMPTS)
        if not entries:
            return None
        parts = [Evidence.from_bytes(journal.read(one)) for one in entries[-_POOLED_BATCHES:]]
        pooled = parts[-1].pooled_with(parts[:-1])
        names = [name.removeprefix("group/") for name in pooled.table if name.startswith("group/")]
        claims = {name: (bound, None) for name, (bound, _) in pooled.terms.claims.items()}
        return replace(pooled, terms=replace(pooled.terms, claims=dict(claims), requested=names))
