"""Find out whether a table's rows follow time or belong to entities, before it is split."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from mlflow_conformal.cli.baseline import baseline, usable_columns
from mlflow_conformal.core.checks import generator
from mlflow_conformal.core.errors import ConformalError, as_conformal_error, listing
from mlflow_conformal.core.types import Array, Codes, Estimator
from mlflow_conformal.inputs.fingerprints import fingerprints
from mlflow_conformal.inputs.table import Schema
from mlflow_conformal.models.base import Model
from mlflow_conformal.models.training import gather
from mlflow_conformal.premises.columns import (
    FEWEST_ENTITIES,
    entity_columns,
    is_named_as_id,
    is_sorted,
    time_columns,
)
from mlflow_conformal.premises.dependence import Errors, copies, sorted_by_label, stretches
from mlflow_conformal.tasks.inference import BuiltIn

# As a value of --time: the rows are in order of time, and no column says so.
ROW_ORDER = "(row order)"
_FEWEST_ROWS, _MOST_ROWS = 60, 6_000
_PILOT_TREES = 20
_BLOCKS, _FEWEST_TIMES = 40, 4
# A weaker correlation of neighbours, as of houses listed by street, is no reason to split by time.
_SERIAL = 0.25
_MOST_ENTITY_COLUMNS = 3
# Whole numbers with fewer values may be ages, percentages or the like.
_MOST_AGES = 120
_INDEPENDENT = "--independent if new rows will be a random draw from the same pool"


class Structure(NamedTuple):
    """The columns of time and entity, and what shows them."""

    time: str | None = None
    entity: str | None = None
    reason: str = ""


@dataclass
class Pilot:
    """Errors on rows whose entity, or stretch of time, the model that predicts them has not seen.

    A random split would hide them: the model learns each entity and moment from its neighbours.
    """

    X: pd.DataFrame
    y: pd.Series
    targets: Array
    task: BuiltIn
    errors_of: Callable[[Estimator, pd.DataFrame, pd.Series], list[Array]]
    model: Model | None

    def take(self, rows: Array) -> Self:
        """Some of the rows."""
        return replace(self, X=self.X.iloc[rows], y=self.y.iloc[rows], targets=self.targets[rows])

    @cached_property
    def given(self) -> list[Array] | None:
        """The errors of the user's own model, if there is one."""
        return None if self.model is None else self.errors_of(self.model, self.X, self.y)

    def errors(self, units: Array, without: list[str], strata: Codes = 0) -> Errors:
        if self.given is not None:
            return Errors(self.given, strata)
        X = self.X[[name for name in usable_columns(self.X) if name not in without]]
        X = X if X.shape[1] else X.assign(constant=0.0)
        halves, parts = (units % 2 == 0, units % 2 == 1), []
        for held in halves:
            model = baseline(X, self.y, self.task, 0, _PILOT_TREES, least_leaf=3)
            with as_conformal_error("Training"):
                model.fit(X[~held], self.y[~held])
            parts.append(self.errors_of(model, X[held], self.y[held]))
        rows = [np.flatnonzero(held) for held in halves]
        return Errors([gather(series, rows) for series in zip(*parts, strict=True)], strata)

    def over_time(self, times: Array, without: list[str]) -> str | None:
        blocks = np.searchsorted(np.sort(times), times) * _BLOCKS // len(times)
        if np.ptp(blocks) == 0:
            return None
        by_class = self.targets.dtype.kind != "f" and sorted_by_label(self.targets)
        units = np.unique(blocks, return_inverse=True)[1]
        errors = self.errors(units, without, self.targets if by_class else 0)
        return errors.in_sequence(times, _SERIAL)

    def within(self, name: str, codes: Array) -> str | None:
        places = np.unique(codes, return_inverse=True)[1]
        units = generator(0, "pilot").permutation(places.max() + 1)[places]
        return self.errors(units, [name]).within_entities(name, self.X[name], codes)


def find_structure(whole: Pilot, recurring: set[str], knows_training: bool) -> Structure:
    """What the table shows. If that could be several things, the user is asked.

    New rows share the values of the ``recurring`` columns, so those are no entities.
    """
    X, targets = whole.X, whole.targets
    if len(X) < _FEWEST_ROWS:
        return Structure()
    features = X[usable_columns(X) or list(X)]
    if reason := copies(fingerprints(Schema.of(features).read(features), targets), targets):
        raise ConformalError(
            f"The table cannot be split: {reason}. Remove the copies; or pass {_INDEPENDENT}."
        )
    pilot = whole.take(rows := stretches(len(X), _MOST_ROWS))
    times = time_columns(pilot.X)
    columns = entity_columns(X.drop(columns=[*times, *recurring], errors="ignore"), rows)
    pilots = {name: pilot if own is rows else whole.take(own) for name, (own, _) in columns.items()}
    entities = _find_entities(pilots, {name: codes for name, (_, codes) in columns.items()})
    dates = _find_dates(pilot, times)
    found = {f"--entity {name!r}": Structure(None, name, why) for name, why in entities.items()}
    found |= {f"--time {name!r}": Structure(name, None, why) for name, why in dates.items()}
    reasons = f"The rows are not independent: {'; '.join(one.reason for one in found.values())}."
    if len(found) > 1 or any(_could_recur(name, X[name]) for name in entities):
        raise ConformalError(
            f"{reasons} Say what new rows will be: pass {' or '.join(found)}, for new entities or "
            f"later times; or {_INDEPENDENT}."
        )
    if entities and not knows_training:
        raise ConformalError(
            f"{reasons} New ones are covered only if the model was trained on none of these. Pass "
            f"--train to check that, {next(iter(found))} to declare it, or {_INDEPENDENT}."
        )
    for name in dates:
        if X[name].hasnans or X[name].nunique() < _FEWEST_TIMES:
            fault = "gaps" if X[name].hasnans else "too few values"
            raise ConformalError(
                f"{reasons} But {name!r} has {fault}, so it cannot split the table. Give each row "
                f"its date, and pass that column as --time; or {_INDEPENDENT}."
            )
    if found or sorted_by_label(targets):
        return next(iter(found.values()), Structure())
    return _in_row_order(pilot, X)


def _could_recur(name: str, column: pd.Series) -> bool:
    """Whether it may as well be a category or a measurement, whose values new rows will share."""
    measured = column.dtype.kind in "fiu" and not is_named_as_id(name)
    return int(column.nunique()) < (_MOST_AGES if measured else FEWEST_ENTITIES)


def _find_entities(pilots: dict[str, Pilot], codes: dict[str, Array]) -> dict[str, str]:
    """A pilot is dear, so only the columns whose rows have the most alike targets get one."""
    alike = {
        name: np.divide(
            *Errors(one.given or [one.targets]).likeness(name, one.X[name], codes[name])
        )
        for name, one in pilots.items()
    }
    found: dict[str, str] = {}
    for name in sorted(alike, key=lambda name: -alike[name])[:_MOST_ENTITY_COLUMNS]:
        pilot = pilots[name]
        # A patient's number and name are one entity.
        same = any(pilots[other].X.groupby(other)[name].nunique().max() <= 1 for other in found)
        if alike[name] > 2 and not same and (reason := pilot.within(name, codes[name])):
            found[name] = reason
    return found


def _find_dates(pilot: Pilot, times: dict[str, Array]) -> dict[str, str]:
    """Of columns in nearly the same order, the finest stands for all."""
    found: dict[str, str] = {}
    for name in sorted(times, key=lambda name: -len(np.unique(times[name]))):
        order = pd.Series(times[name])
        same = any(order.corr(pd.Series(times[other]), "spearman") > 0.8 for other in found)
        if not same and (reason := pilot.over_time(times[name], list(times))):
            found[name] = f"in order of {name!r}, {reason}"
    return found


def _in_row_order(pilot: Pilot, X: pd.DataFrame) -> Structure:
    """A table that depends on its order is in time, unless a column could have sorted it."""
    ordered = [name for name in usable_columns(X) if is_sorted(_sort_keys(X[name]))]
    reason = pilot.over_time(np.arange(len(pilot.y)), ordered)
    if reason is None:
        return Structure()
    if ordered:
        raise ConformalError(
            f"The table is sorted by {listing(ordered)}, and {reason}. Pass --time {ordered[0]!r} "
            f"if that is time, --entity if it names patients, shops or the like; or {_INDEPENDENT}."
        )
    return Structure(ROW_ORDER, None, reason)


def _sort_keys(column: pd.Series) -> Array:
    """Numbers as they are, and other values in order of first appearance."""
    numeric = column.dtype.kind in "fiu"
    return np.asarray(column.to_numpy(float, na_value=np.nan) if numeric else column.factorize()[0])
