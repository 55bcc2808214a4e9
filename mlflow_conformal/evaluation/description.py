"""What a predictor is and what it can support, without any test rows."""

from dataclasses import dataclass
from fractions import Fraction

import pandas as pd

from mlflow_conformal.core.assumptions import as_lines
from mlflow_conformal.core.checks import as_level
from mlflow_conformal.core.errors import count, printable
from mlflow_conformal.evaluation.display import Displayed
from mlflow_conformal.predictors.base import Predictor, as_predictor


def settings(predictor: Predictor) -> dict[str, str]:
    """The method in words, as it is logged."""
    calibration = predictor.calibration_
    found = {"task": predictor.task} | calibration.settings()
    for name in ("bounds", "cv"):
        if (value := getattr(predictor, name, None)) is not None:
            splits = isinstance(value, list) and name == "cv"
            found[name] = count(len(value), "split") if splits else " ".join(repr(value).split())
    found |= {role: str(name) for role, name in (calibration.sample_columns or {}).items()}
    return found | {
        "guarantee": predictor.guarantee.value,
        "calibration_rows": str(len(calibration)),
        "calibration_id": predictor.calibration_id,
    }


@dataclass(frozen=True, repr=False)
class Description(Displayed):
    """A predictor's ``settings``, the reach of its ``categories``, and what it ``discloses``.

    Attributes
    ----------
    predictor : Predictor
        What is described.
    confidence : Fraction
        The level that its categories are measured against.

    Examples
    --------
    >>> mc.describe(predictor, 0.99).rows_needed
    99
    """

    predictor: Predictor
    confidence: Fraction

    @property
    def settings(self) -> dict[str, str]:
        """The method in words."""
        return settings(self.predictor)

    @property
    def assumptions(self) -> pd.DataFrame:
        """The premises of the guarantee."""
        return self.predictor.assumptions

    @property
    def summary(self) -> str:
        """The method in one line."""
        skipped = ("task", "guarantee", "calibration_rows", "calibration_id")
        return printable(
            "; ".join(f"{k}: {v}" for k, v in self.settings.items() if k not in skipped)
        )

    @property
    def rows_needed(self) -> int:
        """The calibration rows that each category needs at this confidence."""
        return self.predictor.calibration_.rows_needed(self.confidence)

    @property
    def categories(self) -> pd.DataFrame:
        """Each category's rows, its highest finite confidence, and the rows that it lacks."""
        return self.predictor.calibration_.categories(self.confidence)

    @property
    def discloses(self) -> list[str]:
        """What a saved copy tells its reader about the data."""
        return self.predictor.calibration_.disclosures()

    def blocks(self) -> list[str | pd.DataFrame]:
        shown = self.settings | {"guarantee": self.predictor.guarantee.statement}
        schema = self.predictor.schema
        shown["input"] = (
            f"rows of shape {schema.shape}"
            if schema.columns is None
            else count(len(schema.names), "column")
        )
        shown["stores"] = "; ".join(self.discloses)
        lines = [f"  {name.replace('_', ' '):<17}{value}" for name, value in shown.items()]
        lines += [f"Promise: {self.predictor.calibration_.promise(self.confidence)}"]
        return [type(self.predictor).__name__, *lines, *as_lines(self.assumptions), self.categories]


def describe(predictor: Predictor, confidence: float | None = None) -> Description:
    """Say what a calibrated predictor is, and whether each category supports a level.

    Parameters
    ----------
    predictor : Predictor
        A calibrated predictor.
    confidence : float, optional
        By default the level at which it is served.

    Returns
    -------
    Description
        It prints as a summary.

    Examples
    --------
    >>> mc.describe(predictor).settings["calibration_rows"]
    '1000'
    """
    served = as_predictor(predictor).calibration_.confidence
    return Description(predictor, as_level(served if confidence is None else confidence))
