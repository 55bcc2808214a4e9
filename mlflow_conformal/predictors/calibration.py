"""What any predictor keeps of its calibration."""

from dataclasses import dataclass
from fractions import Fraction

import pandas as pd

from mlflow_conformal.core.assumptions import UNRECORDED, Assumption
from mlflow_conformal.core.checks import refuse_rows, suffix
from mlflow_conformal.core.contracts import Outcomes
from mlflow_conformal.core.errors import ConformalError, listing
from mlflow_conformal.core.guarantee import Guarantee
from mlflow_conformal.core.parts import Part
from mlflow_conformal.core.types import Array, ColumnName
from mlflow_conformal.inputs.sources import LocalRows, refuse_several_targets
from mlflow_conformal.inputs.table import Schema, Table
from mlflow_conformal.inputs.used_rows import UsedRows
from mlflow_conformal.premises.sample import Sample

_NO_ROWS = UsedRows()


@dataclass(eq=False, repr=False)
class Calibration(Part, kind="calibration"):
    """The input that a predictor reads, the rows that it has met, and what it promises.

    Parameters
    ----------
    schema : Schema
        The form of the calibration input.
    rows, training_rows : UsedRows
        The calibration rows, and those that the model or its signals learnt from.
    guarantee : str, default="finite-sample"
        A value of `Guarantee`.
    premises : tuple of Assumption
        What is known of whether the rows were unseen and exchangeable.
    confidence : float, default=0.9
        The level at which the predictor is served, unless it is saved with another.
    sample_columns : dict, optional
        The columns that were named as ``time`` and ``entity``.
    id : str, optional
        The predictor's ``calibration_id``, once that has been asked for.
    candidates : list of dict, optional
        The rows of the table of methods that `auto_calibrate` tried.
    selection_rows : UsedRows
        Those on which the predictor was chosen from among others.
    target_kind : {"float", "label"}
        How a file's targets are read, unless there are ``classes``.
    outputs : list of str, optional
        If ``y`` has several columns, their names, or else their positions as text.
    target : str, optional
        The name of a single ``y``.
    """

    schema: Schema
    rows: UsedRows = _NO_ROWS
    training_rows: UsedRows = _NO_ROWS
    guarantee: str = Guarantee.FINITE_SAMPLE.value
    premises: tuple[Assumption, ...] = UNRECORDED
    confidence: float = 0.9
    sample_columns: dict[str, ColumnName] | None = None
    id: str | None = None
    candidates: list[dict[str, object]] | None = None
    selection_rows: UsedRows = _NO_ROWS
    target_kind: str = "float"
    outputs: list[str] | None = None
    target: str | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def classes(self) -> Array | None:
        """The values that a target may take, if it is a label."""
        return None

    def main_scores(self) -> Array | None:
        """The calibration rows' scores, if one model gave them all."""
        return None

    def metrics(self) -> dict[str, float]:
        """Figures of its own for a report."""
        return {}

    def identity(self) -> object:
        """What decides the answers."""
        return self.rows.digest

    def warm_up(self) -> None:
        """Do now what the first request would otherwise wait for."""

    def read(self, rows: LocalRows) -> tuple[Table, Array]:
        """Checked rows and targets."""
        refuse_rows(pd.isna(rows.y), "y is missing", "Label or remove those rows.")
        return self.schema.read(rows.data), self.aligned(rows)

    def aligned(self, rows: LocalRows) -> Array:
        """The targets as given. Several are put in the order of ``outputs``, if both have names."""
        if self.outputs is None:
            refuse_several_targets(rows.y)
            return rows.y
        given, unnamed = rows.outputs or ["0"], list(map(str, range(len(self.outputs))))
        if sorted(given) == sorted(self.outputs):
            return rows.y[:, [given.index(name) for name in self.outputs]]
        if len(given) == len(unnamed) and unnamed in (given, self.outputs):
            return rows.y
        raise ConformalError(
            f"y must have the {len(unnamed)} columns of calibration, {listing(self.outputs)}, and "
            f"it has {listing(rows.names) if rows.names else len(given)}."
        )

    def pieces(self, rows: int) -> list[slice]:
        """How to cut so many rows, so that answering a piece takes bounded memory."""
        return [slice(0, rows)]

    def refuse_trained(self, sample: Sample, prints: Array, role: str, remedy: str) -> bool:
        """Raise if the rows were learnt from. Tells whether the model itself could show that."""
        self.training_rows.refuse_reuse(prints, role, "training", remedy)
        return False

    def assumptions(self) -> list[Assumption]:
        """The premises of the rows and of the method."""
        return list(self.premises)

    def settings(self) -> dict[str, str]:
        """The model and the method, in words."""
        return {}

    def promise(self, confidence: Fraction) -> str:
        """What is promised, in a sentence."""
        return f"Its answers keep their claims at a level of {suffix(confidence)}%."

    def summary(self, outcomes: Outcomes) -> str:
        """How some answers fared, in a sentence."""
        rates = [f"{one.words} was {one.rate:.1%}" for one in outcomes.claims if one.rate >= 0]
        text = ", ".join(rates) or "none of the answers is of the kind that the promise is about"
        return f"{text[0].upper()}{text[1:]}."

    def title(self, grouping: str) -> str:
        """One of the task's groupings, by the name of the column that decides it."""
        return grouping

    def rows_needed(self, confidence: Fraction) -> int:
        """The calibration rows that a category needs for bounded answers."""
        return 0

    def shortfalls(self, confidence: Fraction) -> list[str]:
        """Where too few calibration rows leave the answers useless, in sentences."""
        return []

    def categories(self, confidence: Fraction) -> pd.DataFrame:
        """Each category's calibration rows, and what they support."""
        return pd.DataFrame({"category": ["all"], "rows": [len(self)]})

    def disclosures(self) -> list[str]:
        """What a saved copy tells its reader about the data."""
        return self.schema.disclosures()
