"""What is known of one version: its promise, and how that has fared."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import mlflow
import pandas as pd
from mlflow.entities.model_registry import ModelVersion, RegisteredModel

from mlflow_conformal.core.checks import as_level, suffix
from mlflow_conformal.core.errors import ConformalError, count, spelled_out
from mlflow_conformal.evaluation.drift import Monitor
from mlflow_conformal.evaluation.evidence import Evidence
from mlflow_conformal.evaluation.gate import tested_claims
from mlflow_conformal.evaluation.validity import ALL, subject
from mlflow_conformal.flavor.loading import load_judge
from mlflow_conformal.lifecycle.batches import BATCHES, history_table, rate_in, replay
from mlflow_conformal.lifecycle.journal import ATTEMPTS, Journal
from mlflow_conformal.lifecycle.tags import alarms_of, has_alarmed, tag
from mlflow_conformal.lifecycle.versions import unless_missing, uri_of
from mlflow_conformal.predictors.base import Predictor

ALARM, NO_ALARM, UNCHECKED = "ALARM", "no alarm", "not yet checked in use"
FAILED, LIVE_AS = "failed the gate", "It is live as"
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
    def _claims(self) -> dict[str, float]:
        """The level of each claim that was checked. Batches of format 1 had only coverage."""
        if entries := [one for one in self.monitor.entries(BATCHES) if one.size]:
            claims = Evidence.from_bytes(self.monitor.read(entries[-1])).terms.claims
            return {name: 1 - bound for name, (bound, _) in claims.items()}
        return {"coverage": float(self.level)}

    @property
    def main_claim(self) -> tuple[str, float]:
        """The name and the level of what its history records."""
        return next(iter(self._claims.items()))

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
        return {name: level for level, name in alarms_of(self.version).items()} | own

    @property
    def headline(self) -> str:
        """The state in a sentence, and under which aliases it is live."""
        aliases = " and ".join(f"{self.version.name}@{one}" for one in sorted(self.version.aliases))
        return f"{self._state_in_words} {LIVE_AS} {aliases}." if aliases else self._state_in_words

    @property
    def _state_in_words(self) -> str:
        number = self.version.version
        if self.state == ALARM:
            return f"ALARM: version {number} is right less often than it should be."
        if self.predictor is None:
            return f"Version {number} promises nothing that can be read here."
        words = {NO_ALARM: "has raised no alarm", UNCHECKED: f"is {UNCHECKED}", FAILED: FAILED}
        return f"Version {number} {words[self.state]}."

    def _alarm(self) -> str:
        """Each subject, with its latest figure if it alarmed at the level that is served."""
        evidence, own = self.evidence, suffix(self.level)
        tests = None if evidence is None else tested_claims(evidence).set_index("subject")
        sentences = []
        for name, level in list(self.alarms.items())[:_MOST_ALARMS]:
            if tests is not None and level == own and name in tests.index:
                sentences.append(f"{name} is too low: {_latest(tests.loc[name])}.")
            else:
                sentences.append(f"{name} is too low at the {level}% level.")
        remedy = "If the rows have changed, renew or recalibrate it."
        if self.alarms and not any(name.endswith(" overall") for name in self.alarms):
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
        if len(self.history):
            yield Fact("In use", self._in_use(), monitor)
        if (outcome := tag(version, "gate")) is not None:
            link, time = link_to(tag(version, "gate.run_id"))
            text = f"It {_OUTCOMES[outcome]}{f' on {when(time)}' if time else ''}."
            yield Fact("Gate", f"{text} {tag(version, 'gate.reasons')}", link)
        if (measured := tag(version, "measured")) is not None:
            text = f"{measured} That was on {when(version.creation_timestamp)}."
            yield Fact("When logged", text, link_to(version.run_id)[0])

    def _in_use(self) -> str:
        """The first claim's rate over all checks, and any other's on the latest rows."""
        history, (what, *others) = self.history, self._claims
        last = history["checked"].iloc[-1]
        date = "" if pd.isna(last) else f", on {when(last)}"
        sentences = [f"At the last check{date}, {spelled_out(what)} was {rate_in(history[-1:])}."]
        if len(history) > 1:
            sentences.append(f"In all, it is {rate_in(history)}.")
        if others and (evidence := self.evidence) is not None:
            tests = tested_claims(evidence).query("overall and counted > 0").set_index("subject")
            for name in tests.index.intersection([subject(one, ALL, ALL) for one in others]):
                sentences.append(f"{name} is {_latest(tests.loc[name])}.")
        return " ".join(sentences)

    @cached_property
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


def _latest(test: pd.Series) -> str:
    rate, rows, level = test[["rate", "counted", "target"]]
    return f"{rate:.1%} on the latest {count(rows)}, against {suffix(level)}%"


def holders_of(model: RegisteredModel) -> dict[str, ModelVersion]:
    """The versions that hold an alias, by number. MLflow 3.0 keeps the alias of a deleted one."""
    get, numbers = mlflow.MlflowClient().get_model_version, set(map(str, model.aliases.values()))
    found = {number: unless_missing(get, model.name, number) for number in numbers}
    return {number: version for number, version in found.items() if version is not None}


def alarms_first(live: Iterable[Standing]) -> list[Standing]:
    """Live versions in the order in which a reader needs them."""
    return sorted(live, key=lambda one: (one.state != ALARM, sorted(one.version.aliases)))
