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
from mlflow_conformal.evaluation.validity import ALL, subject, upper_bound
from mlflow_conformal.flavor.loading import load_judge
from mlflow_conformal.lifecycle.batches import (
    BATCHES,
    dependence_in,
    history_table,
    rate_in,
    replay,
)
from mlflow_conformal.lifecycle.journal import ATTEMPTS, Entry, Journal
from mlflow_conformal.lifecycle.tags import alarms_of, has_alarmed, tag
from mlflow_conformal.lifecycle.versions import unless_missing, uri_of
from mlflow_conformal.predictors.base import Predictor

ALARM, NO_ALARM, UNCHECKED = "ALARM", "no alarm", "not yet checked in use"
FAILED, SHORT = "failed the gate", "no alarm, but the last check fell short"
LIVE_AS = "It is live as"
_STATES_IN_WORDS = {
    NO_ALARM: "has raised no alarm",
    SHORT: "has raised no alarm, but its last check fell short of the promise",
    UNCHECKED: f"is {UNCHECKED}",
    FAILED: FAILED,
}
_OUTCOMES = {"pass": "passed", "fail": "failed", "inconclusive": "was inconclusive"}
_POOLED_BATCHES, _MOST_ALARMS = 30, 3
_BAD_LUCK, _LATEST = 0.001, "the latest {}"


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
    def _entries(self) -> dict[str, Entry]:
        """The batches that hold evidence, by name. Those of format 1 do not."""
        return {one.name: one for one in self.monitor.entries(BATCHES) if one.size}

    def _batch(self, name: str | None) -> Evidence | None:
        entry = self._entries.get(name or "")
        return entry and Evidence.from_bytes(self.monitor.read(entry))

    @cached_property
    def _last_batch(self) -> Evidence | None:
        return self._batch(next(reversed(self._replayed.history), None))

    @property
    def _claims(self) -> dict[str, float]:
        """The level of each claim that was checked. Batches of format 1 had only coverage."""
        if self._last_batch is None:
            return {"coverage": float(self.level)}
        return {name: 1 - bound for name, (bound, _) in self._last_batch.terms.claims.items()}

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
        if not tag(self.version, "last_check") or self.history.empty:
            return UNCHECKED
        return SHORT if self._fell_short else NO_ALARM

    @property
    def _fell_short(self) -> bool:
        """Whether the last batch was clearly low. On few units, that raises no alarm."""
        rate, rows = self.history[["coverage", "judged"]].iloc[-1]
        _, level = self.main_claim
        return bool(rows and upper_bound(rate * rows, rows, _BAD_LUCK) < level - (1 - level) / 2)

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
        return f"Version {number} {_STATES_IN_WORDS[self.state]}."

    def _alarm(self) -> str:
        """Each subject, with a figure if it alarmed at the level that is served."""
        figures, sentences = self._low_figures(), []
        for name, level in list(self.alarms.items())[:_MOST_ALARMS]:
            if level == suffix(self.level) and name in figures:
                sentences.append(f"{name} is too low: {figures[name]}.")
            else:
                sentences.append(f"{name} is too low at the {level}% level.")
        remedy = "If the rows have changed, renew or recalibrate it."
        if self.alarms and not any(name.endswith(" overall") for name in self.alarms):
            remedy += " A group has the promise only if it is a Mondrian category."
        return " ".join([*sentences, remedy])

    def _low_figures(self) -> dict[str, str]:
        """For each subject, the rows that speak most against it. Calm ones would hide a fall."""
        alarmed = (name for name, line in self._replayed.history.items() if line.alarm)
        batches = filter(None, [self._batch(next(alarmed, None)), self._last_batch])
        sources = [(one, f"{{}} checked on {when(one.terms.checked)}") for one in batches]
        sources += [(self.evidence, _LATEST)] if self.evidence else []
        low = [
            (test["p"], test["subject"], _figure(test, rows))
            for evidence, rows in sources
            for _, test in tested_claims(evidence).query("rate < target").iterrows()
        ]
        return {name: figure for _, name, figure in sorted(low, reverse=True)}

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
        if shortfalls := predictor.calibration_.shortfalls(self.level):
            yield Fact("Too few rows", " ".join(shortfalls))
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
        vacuous = self._last_batch.terms.vacuous if self._last_batch else None
        sentences += filter(None, [dependence_in(history), vacuous])
        if len(history) > 1:
            sentences.append(f"Over all checks, {spelled_out(what)} is {rate_in(history)}.")
        if others and (evidence := self.evidence) is not None:
            tests = tested_claims(evidence).query("overall and counted > 0").set_index("subject")
            for name in tests.index.intersection([subject(one, ALL, ALL) for one in others]):
                sentences.append(f"{name} is {_figure(tests.loc[name], _LATEST)}.")
        return " ".join(sentences)

    @cached_property
    def evidence(self) -> Evidence | None:
        """The latest checked rows, or else those of the gate, in all their groupings."""
        journal, entries = self.monitor, list(self._entries.values())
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


def _figure(test: pd.Series, rows: str) -> str:
    """A test's rate. ``rows`` says which they were, with a place for their number."""
    rate, counted, level = test[["rate", "counted", "target"]]
    return f"{rate:.1%} on {rows.format(count(counted))}, against {suffix(level)}%"


def holders_of(model: RegisteredModel) -> dict[str, ModelVersion]:
    """The versions that hold an alias, by number. MLflow 3.0 keeps the alias of a deleted one."""
    get, numbers = mlflow.MlflowClient().get_model_version, set(map(str, model.aliases.values()))
    found = {number: unless_missing(get, model.name, number) for number in numbers}
    return {number: version for number, version in found.items() if version is not None}


def alarms_first(live: Iterable[Standing]) -> list[Standing]:
    """Live versions in the order in which a reader needs them."""
    return sorted(live, key=lambda one: (one.state != ALARM, sorted(one.version.aliases)))
