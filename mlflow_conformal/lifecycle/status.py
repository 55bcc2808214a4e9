"""What is live under a registered model's name, and whether it keeps its promise."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mlflow
import pandas as pd
from mlflow.entities.model_registry import RegisteredModel

from mlflow_conformal.core.errors import as_conformal_error
from mlflow_conformal.evaluation.display import Displayed
from mlflow_conformal.evaluation.metrics import worst_first
from mlflow_conformal.evaluation.units import units_of
from mlflow_conformal.lifecycle import descriptions
from mlflow_conformal.lifecycle.moves import moved_aliases, moves_of
from mlflow_conformal.lifecycle.page import Section, as_page
from mlflow_conformal.lifecycle.standing import ALARM, Fact, Standing, link_to, when
from mlflow_conformal.lifecycle.tags import tag
from mlflow_conformal.lifecycle.versions import registered_model, unless_missing

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PAGE, _VERSIONS_LOGGED = "status.html", 6
_MOST_VERSIONS, _MOST_DECISIONS, _MOST_GROUPS = 60, 10, 10
_VERBS = {"promote": "Promoted", "renew": "Renewed as", "rollback": "Rolled back to"}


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
        rows = [
            (
                when(move.time),
                f"{_VERBS[move.action]} version {move.version} (@{alias}"
                + (f", which was on {move.previous})." if move.previous else ")."),
                move.run_id,
                move.time,
            )
            for alias in dict.fromkeys([*self._holders, *moved_aliases(self._model)])
            for move in moves_of(self._model, alias)
        ]
        for version in (one.version for one in self._recent):
            if tag(version, "gate") not in (None, "pass"):
                time = (
                    link_to(run_id := tag(version, "gate.run_id"))[1] or version.creation_timestamp
                )
                text = f"Did not promote version {version.version}. {tag(version, 'gate.reasons')}"
                rows.append((when(time), text, run_id, pd.Timestamp(time, unit="ms").isoformat()))
        rows.sort(key=lambda row: row[3][:19])
        table = pd.DataFrame(
            [row[:3] for row in rows[::-1]], None, ["time", "decision", "run_id"], object
        )
        return table.head(_MOST_DECISIONS)

    def _leads(self) -> Iterator[tuple[str, Standing]]:
        """A headline for each live version, alarms first."""
        distinct = {one.version.version: one for one in self._holders.values()}.values()
        for one in sorted(distinct, key=lambda one: one.state != ALARM):
            aliases = " and ".join(f"{self.name}@{alias}" for alias in sorted(one.version.aliases))
            yield f"{one.headline} It is live as {aliases}.", one

    def blocks(self) -> list[str | pd.DataFrame]:
        lines: list[str | pd.DataFrame] = []
        for headline, one in self._leads():
            lines += [headline, *(f"  - {fact.heading}: {fact.text}" for fact in one.facts)]
        lines = lines or [f"No version of {self.name} is live. Promote one to give it an alias."]
        decisions = [f"  - {row.time}: {row.decision}" for row in self.decisions[:5].itertuples()]
        return lines + ["Latest decisions:", *decisions] * bool(decisions)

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
        leads, sections = list(self._leads()), list[Section]()
        if len(self.history):
            sections.append(Section("Over time", figure=self.plot))
        for _, one in leads:
            whose = f" of version {one.version.version}" * (len(leads) > 1)
            if (evidence := one.evidence()) and one.predictor:
                units = units_of(evidence.table, evidence.terms.declared, evidence.errors)
                table = worst_first(evidence.claims(), one.predictor.calibration_.title, units)[
                    :_MOST_GROUPS
                ]
                sections += [Section(f"Weakest groups{whose}", table=table)] * bool(len(table))
            if one.predictor is not None:
                premises = list(map(_premise, one.predictor.assumptions.itertuples()))
                sections.append(Section(f"What the promise{whose} assumes", premises))
        decisions = [
            Fact(r.time, r.decision, link_to(r.run_id)[0]) for r in self.decisions.itertuples()
        ]
        sections += [Section("Decisions", decisions)] * bool(decisions)
        states = [Section(text, one.facts, state=one.state) for text, one in leads]
        return as_page(self.name, (states or [Section("No version is live.")]) + sections)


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
    client = mlflow.MlflowClient()
    numbers = {alias: str(number) for alias, number in sorted(model.aliases.items())}
    standings = {
        n: Standing(version)
        for n in set(numbers.values())
        # MLflow 3.0 keeps the alias of a deleted version.
        if (version := unless_missing(client.get_model_version, model.name, n))
    }
    live = {alias: standings[n] for alias, n in numbers.items() if n in standings}
    result = Status(model.name, model, live)
    if html is not None:
        page = result.to_html()
        with as_conformal_error(f"Writing {html}"):
            Path(html).write_text(page, encoding="utf-8")
        stale = [
            one.version
            for one in result._recent
            if "It is live as" in (one.version.description or "")
        ]
        descriptions.refresh(model.name, [*standings, *(one.version for one in stale)])
        for one in standings.values():
            runs = *one.monitor.run_ids, tag(one.version, "gate.run_id"), one.version.run_id
            if run_id := next((run for run in runs if link_to(run)[0]), None):
                client.log_text(run_id, page, PAGE)
    return result


def log_page(name: str, run_id: str) -> None:
    """Keep the page as it is now with some evidence."""
    mlflow.MlflowClient().log_text(
        run_id, replace(status(name), _versions=_VERSIONS_LOGGED).to_html(), PAGE
    )
