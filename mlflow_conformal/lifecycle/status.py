"""What is live under a registered model's name, and whether it keeps its promise."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mlflow
import pandas as pd
from mlflow.entities.model_registry import RegisteredModel

from mlflow_conformal.core.errors import as_conformal_error
from mlflow_conformal.evaluation.display import Displayed
from mlflow_conformal.evaluation.metrics import worst_first
from mlflow_conformal.lifecycle import descriptions
from mlflow_conformal.lifecycle.moves import moved_aliases, moves_of
from mlflow_conformal.lifecycle.page import Section, as_page
from mlflow_conformal.lifecycle.standing import (
    ALARM,
    LIVE_AS,
    Fact,
    Standing,
    alarms_first,
    holders_of,
    link_to,
    when,
)
from mlflow_conformal.lifecycle.tags import tag
from mlflow_conformal.lifecycle.versions import registered_model, unless_missing

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PAGE, _VERSIONS_LOGGED = "status.html", 6
_MOST_VERSIONS, _MOST_DECISIONS, _MOST_GROUPS = 60, 10, 10
_VERBS = {"promote": "Promoted", "renew": "Renewed as", "rollback": "Rolled back to"}
_Decision = tuple[pd.Timestamp, str, str | None]  # Its time to the second, its words and its run.


@dataclass(frozen=True, repr=False)
class Status(Displayed):
    """The state of a registered model.

    Attributes
    ----------
    name : str
        The registered model.

    Examples
    --------
    >>> _ = mc.log_model(predictor, registered_model_name="price")
    >>> _ = mc.promote("models:/price/1", X_test, y_test)
    >>> mc.status("price").live
          alias version                   state
    0  champion       1  not yet checked in use
    """

    name: str
    _model: RegisteredModel
    _holders: dict[str, Standing]
    _versions: int = _MOST_VERSIONS

    @property
    def live(self) -> pd.DataFrame:
        """Each ``alias``, its ``version``, and that one's ``state``."""
        rows = [(a, str(one.version.version), one.state) for a, one in self._holders.items()]
        return pd.DataFrame(rows, columns=["alias", "version", "state"])

    @property
    def alarm(self) -> bool:
        """Whether a version that holds an alias has raised one."""
        return any(one.state == ALARM for one in self._holders.values())

    @cached_property
    def _recent(self) -> list[Standing]:
        """The latest versions and the live ones, oldest first."""
        client = mlflow.MlflowClient()
        found = {int(one.version.version): one for one in self._holders.values()}
        top = max([0, *found, *(int(one.version) for one in self._model.latest_versions or ())])
        for number in range(top, max(top - self._versions, 0), -1):
            if number not in found:
                version = unless_missing(client.get_model_version, self.name, str(number))
                found |= {} if version is None else {number: Standing(version)}
        return [found[number] for number in sorted(found)]

    @cached_property
    def history(self) -> pd.DataFrame:
        """The checked batches of the latest 60 versions, as in `Check.history`."""
        tables = [one.history for one in self._recent if tag(one.version, "last_check")]
        if not (tables := [table for table in tables if len(table)]):
            return pd.DataFrame(columns=["rows", "coverage", "alarm", "version"])
        return pd.concat(tables).sort_values(
            "checked", kind="stable", na_position="first", ignore_index=True
        )

    @cached_property
    def decisions(self) -> pd.DataFrame:
        """The latest moves and refusals by the gate: ``time``, ``decision``, ``run_id``."""
        latest = sorted([*self._moves(), *self._refusals()], key=itemgetter(0))[::-1]
        rows = [(when(time), *rest) for time, *rest in latest[:_MOST_DECISIONS]]
        return pd.DataFrame(rows, columns=["time", "decision", "run_id"], dtype=object)

    def _moves(self) -> Iterator[_Decision]:
        for alias in dict.fromkeys([*self._holders, *moved_aliases(self._model)]):
            for move in moves_of(self._model, alias):
                before = f", which was on {move.previous}" if move.previous else ""
                text = f"{_VERBS[move.action]} version {move.version} (@{alias}{before})."
                yield pd.Timestamp(move.time), text, move.run_id

    def _refusals(self) -> Iterator[_Decision]:
        for version in (one.version for one in self._recent):
            if tag(version, "gate") not in (None, "pass"):
                run_id = tag(version, "gate.run_id")
                milliseconds = link_to(run_id)[1] or version.creation_timestamp
                text = f"Did not promote version {version.version}. {tag(version, 'gate.reasons')}"
                yield pd.Timestamp(milliseconds // 1000, unit="s", tz="UTC"), text, run_id

    @cached_property
    def _live(self) -> list[Standing]:
        return alarms_first(set(self._holders.values()))

    def blocks(self) -> list[str | pd.DataFrame]:
        lines: list[str | pd.DataFrame] = []
        for one in self._live:
            lines += [one.headline, *(f"  - {fact.heading}: {fact.text}" for fact in one.facts)]
        if not lines:
            lines.append(f"No version of {self.name} is live. Promote one to give it an alias.")
        if len(latest := self.decisions.head(5)):
            lines += [
                "Latest decisions:",
                *(f"  - {r.time}: {r.decision}" for r in latest.itertuples()),
            ]
        return lines

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw coverage over time, across the versions.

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

        checked = (one.main_claim for one in self._recent[::-1] if tag(one.version, "last_check"))
        return plots.timeline(self.history, *next(checked, ("coverage", 0.0)), plots.axes(ax))

    def to_html(self) -> str:
        """Write one self-contained page.

        Returns
        -------
        str
            The page, with the promise, its assumptions, coverage over time, the weakest groups
            and the decisions.
        """
        sections = [Section(one.headline, one.facts, state=one.state) for one in self._live]
        sections = sections or [Section("No version is live.")]
        if len(self.history):
            sections.append(Section("Over time", figure=self.plot))
        for one in self._live:
            whose = f" of version {one.version.version}" if len(self._live) > 1 else ""
            sections += _groups_and_premises(one, whose)
        decisions = self.decisions.itertuples()
        if facts := [Fact(one.time, one.decision, link_to(one.run_id)[0]) for one in decisions]:
            sections.append(Section("Decisions", facts))
        return as_page(self.name, sections)


def _groups_and_premises(standing: Standing, whose: str) -> Iterator[Section]:
    if (predictor := standing.predictor) is None:
        return
    if evidence := standing.evidence:
        groups = worst_first(evidence.claims(), predictor.calibration_.title, evidence.units)
        if len(groups):
            yield Section(f"Weakest groups{whose}", table=groups.head(_MOST_GROUPS))
    premises = [_premise(row) for row in predictor.assumptions.itertuples()]
    yield Section(f"What the promise{whose} assumes", premises)


def _premise(row: Any) -> Fact:
    status = "violated" if row.violated else row.status
    return Fact(f"{row.premise.capitalize()} ({status})", row.detail)


def status(name: str, html: str | os.PathLike[str] | None = None) -> Status:
    """Say what is live, what it promises, and whether that holds.

    Parameters
    ----------
    name : str
        The registered model.
    html : str or path, optional
        Write the status page to this file, log it with the live versions' evidence, and bring the
        descriptions in the MLflow UI up to date. Otherwise nothing is written.

    Returns
    -------
    Status
        It prints as a summary.

    Examples
    --------
    >>> _ = mc.log_model(predictor, registered_model_name="price")
    >>> _ = mc.promote("models:/price/1", X_test, y_test)
    >>> _ = mc.check("models:/price@champion", X_test, y_test + 5)
    >>> mc.status("price", html="price.html").alarm
    True
    """
    model = registered_model(name.removeprefix("models:/").partition("@")[0])
    standings = {number: Standing(version) for number, version in holders_of(model).items()}
    aliases = sorted(model.aliases.items())
    live = {alias: standings[str(number)] for alias, number in aliases if str(number) in standings}
    result = Status(model.name, model, live)
    if html is not None:
        _publish(result, Path(html))
    return result


def _publish(result: Status, file: Path) -> None:
    """Write the page, log it beside each live version's evidence, and update the descriptions."""
    page = result.to_html()
    with as_conformal_error(f"Writing {file}"):
        file.write_text(page, encoding="utf-8")
    # An alias that was moved by hand has left its old holder's description behind.
    versions = [one.version for one in result._recent]
    stale = [one.version for one in versions if one.aliases or LIVE_AS in (one.description or "")]
    descriptions.refresh(result.name, stale)
    for one in result._live:
        runs = *one.monitor.run_ids, tag(one.version, "gate.run_id"), one.version.run_id
        if run_id := next((run for run in runs if link_to(run)[0]), None):
            mlflow.MlflowClient().log_text(run_id, page, PAGE)


def log_page(name: str, run_id: str) -> None:
    """Keep the page as it is now with some evidence."""
    mlflow.MlflowClient().log_text(
        run_id, replace(status(name), _versions=_VERSIONS_LOGGED).to_html(), PAGE
    )
