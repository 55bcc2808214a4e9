"""Judged rows, reduced to what tests of claims read. They can be stored and pooled."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from io import BytesIO
from typing import Self

import numpy as np
import pandas as pd

from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.checks import generator
from mlflow_conformal.core.contracts import Basis, Claim, Outcomes
from mlflow_conformal.core.types import Array
from mlflow_conformal.evaluation.observation import Evaluation
from mlflow_conformal.evaluation.premises import errors_of, found_origins
from mlflow_conformal.evaluation.repeats import Hashes, repeats
from mlflow_conformal.evaluation.units import Units, units_of
from mlflow_conformal.evaluation.validity import ALL, everyone
from mlflow_conformal.premises.dependence import copies, sorted_by_label

_BASIS = ("sample", "size", "loss")
_FEW_VACUOUS = 0.01


def digest(fingerprints: Array) -> str:
    """A name for a set of rows, whatever their order."""
    return hashlib.sha256(np.sort(fingerprints).tobytes()).hexdigest()[:16]


def vacuous_in_words(outcomes: Outcomes) -> str | None:
    """What a reader of a batch's rate must know, if many of its answers say nothing."""
    if outcomes.vacuous is None or (share := outcomes.vacuous.mean()) < _FEW_VACUOUS:
        return None
    cause = "Their categories are unseen or too small."
    return f"{share:.1%} of its rows {outcomes.why_vacuous}. {cause}"


@dataclass(frozen=True)
class Terms:
    """What holds for all rows of some evidence.

    Attributes
    ----------
    claims
        Each one's bound, and the grouping within which it is promised.
    requested
        The groupings that the user named.
    declared
        Which of ``time``, ``entity`` and ``independent`` the user gave.
    measured
        Whether targets hardly ever tie, so that equal rows are one row.
    dates
        The first and the last, if the rows have any.
    vacuous
        A sentence on the answers that are right only for lack of calibration rows, if many are.
    """

    claims: dict[str, tuple[float, str | None]]
    requested: list[str]
    declared: list[str]
    measured: bool = False
    dates: list[str] | None = None
    batch_id: str | None = None
    checked: str | None = None
    vacuous: str | None = None


@dataclass(frozen=True)
class Evidence:
    """A ``table`` of losses, groups and hashes, in order of time where that is known."""

    table: pd.DataFrame
    terms: Terms

    @classmethod
    def of(cls, evaluation: Evaluation) -> Self:
        """The rows at the evaluation's first level, with copies once."""
        sample = evaluation.sample
        origins = found_origins(evaluation)
        y = evaluation.targets
        declared = [*sample.given, *(["independent"] if sample.independent else [])]
        prints, times = evaluation.fingerprints, np.zeros(len(y), np.uint64)
        columns = {f"error/{n}": one.astype("f4") for n, one in enumerate(errors_of(evaluation))}
        if origins.entity is not None:
            columns["entity"] = pd.util.hash_array(Categories.of(origins.entity).labels())
        if "time" in declared:
            times = pd.util.hash_array(np.asarray(origins.time, np.float64)) | np.uint64(1)
        keys = times + columns["entity"] if {"time", "entity"} <= {*declared} else 0 * times
        columns |= Hashes(evaluation.features, prints, times, keys)._asdict()
        for claim in evaluation.outcomes.claims:
            about = np.ones(len(y), bool) if claim.where is None else claim.where
            narrow = np.int8 if claim.loss.dtype == bool else np.float32
            columns[f"wrong/{claim.name}"] = np.where(about, claim.loss, -1).astype(narrow)
            columns |= {f"{name}/{claim.name}": getattr(claim.basis, name) for name in _BASIS}
        table = pd.DataFrame(columns)
        for name, groups in evaluation.groupings.items():
            table[f"group/{name}"] = pd.Categorical.from_codes(groups.codes, pd.Index(groups.names))
        if origins.time is not None:
            table = table.assign(time=origins.time).sort_values("time", kind="stable")
        elif sorted_by_label(y):  # Errors follow such an order.
            table = table.iloc[generator(0, "evidence").permutation(len(y))]
        distinct = len(pd.unique(prints))
        measured = len(pd.unique(y)) >= max(0.95 * distinct, 5)
        if distinct < len(y) and not sample.independent:
            # Rows whose features recur with other targets are a panel, in which all count.
            alike = measured or distinct == len(pd.unique(evaluation.features))
            rare = evaluation.predictor.calibration_.rows.nearly_distinct
            if alike and (rare or copies(prints, y)):
                table = table.drop_duplicates(["prints", "times", "keys"])
        claims = {one.name: (float(one.bound), one.within) for one in evaluation.outcomes.claims}
        terms = Terms(claims, [*evaluation.requested], declared, measured, origins.dates)
        return cls(table, replace(terms, vacuous=vacuous_in_words(evaluation.outcomes)))

    def __len__(self) -> int:
        return len(self.table)

    def to_bytes(self) -> bytes:
        """As Parquet."""
        table = self.table.copy(deep=False)
        table.attrs = asdict(self.terms)
        return bytes(table.to_parquet(index=False))

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """The inverse of ``to_bytes``."""
        table = pd.read_parquet(BytesIO(content))
        terms, table.attrs = Terms(**table.attrs), {}
        return cls(table, terms)

    @property
    def errors(self) -> Array:
        """Series in which dependence would show, of shape ``(series, rows)``."""
        return np.array([self.table[name] for name in self.table if name.startswith("error/")])

    @property
    def units(self) -> Units:
        """The parts of these rows that are independent of each other."""
        return units_of(self.table, self.terms.declared, self.errors)

    @property
    def hashes(self) -> Hashes:
        """What tells the rows apart."""
        return Hashes(*(self.table[name].to_numpy() for name in Hashes._fields))

    def without(self, rows: Array) -> Self:
        """The other rows."""
        return replace(self, table=self.table[~rows]) if rows.any() else self

    def beyond(self, other: Self) -> Self:
        """The rows that ``other`` lacks."""
        return self.without(repeats(other.hashes, self.hashes, self.terms.measured, whole=True))

    def pooled_with(self, earlier: Sequence[Self]) -> Self:
        """Earlier rows and then these, each once."""
        parts = [self]
        for one in reversed(earlier):
            for place, later in enumerate(parts):
                if "entity" in one.table and "entity" not in later.table:
                    parts[place] = later.beyond(one)
                else:
                    one = one.beyond(later)
            parts.append(one)
        table = pd.concat([one.table for one in parts[::-1]], ignore_index=True)
        if any("entity" in one.table for one in parts):  # Without one, a row is its own entity.
            table["entity"] = np.hstack(
                [one.table.get("entity", one.table["prints"]) for one in parts[::-1]]
            )
        if "time" in table and not table["time"].hasnans:
            table = table.sort_values("time", kind="stable")
        return replace(self, table=table)

    def groups(self, name: str) -> Categories:
        """A grouping. Earlier rows that lack it have the code −1."""
        if name == ALL:
            return everyone(len(self))
        column = self.table[f"group/{name}"].astype("category")
        return Categories(column.cat.codes.to_numpy(np.intp), column.cat.categories.tolist())

    def claims(self) -> Iterator[tuple[Claim, str, Categories]]:
        """Each claim overall, where it is promised, and in each requested grouping."""
        for name, (bound, within) in self.terms.claims.items():
            wrong = self.table[f"wrong/{name}"].to_numpy()
            loss = wrong == 1 if wrong.dtype.kind == "i" else np.maximum(wrong, 0, dtype=np.float64)
            basis = Basis(*(self.table[f"{part}/{name}"].to_numpy() for part in _BASIS))
            for grouping in (ALL, *filter(None, [within]), *self.terms.requested):
                groups = self.groups(grouping)
                where = (wrong >= 0) & (groups.codes >= 0)
                yield Claim(name, loss, bound, where, within, basis), grouping, groups
