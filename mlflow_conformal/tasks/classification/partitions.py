"""Which calibration scores a candidate class is ranked among."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mlflow_conformal.core import limits
from mlflow_conformal.core.categories import Categories, joined
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.parts import Part
from mlflow_conformal.core.types import Array, Codes
from mlflow_conformal.predictors.conformal_calibration import CATEGORY

CLASS = "class"


class ByRow(Part, kind="by_row"):
    """Those of the row's Mondrian category, whatever the class."""

    # The grouping in which coverage is promised.
    _grouping, _scope = CATEGORY, ""
    confidence: Mapping[Any, float] | None = None

    def _categories(self, of_rows: Categories | None, classes: Categories) -> Categories | None:
        """The calibration rows' categories, from those that the input decides and the classes."""
        return of_rows

    def _placed(self, of_rows: Categories, labels: Sequence[str]) -> Categories:
        """Test rows' categories, under the names that give `_codes` its ``of_rows``."""
        return of_rows

    def _codes(self, of_rows: Codes, classes: Array, n_classes: int) -> Codes:
        """The category of each pair of a row and a class. The codes broadcast."""
        return of_rows

    def _settings(self) -> dict[str, str]:
        return {}


class ByClass(ByRow, kind="by_class"):
    """One category for each class, so that every class is covered at its level.

    In a list with other categories, it covers every class within each of those.

    Parameters
    ----------
    confidence : dict, optional
        Fixed levels for some classes, such as ``{"fraud": 0.99}``. The other classes get the level
        that is asked for.

    Examples
    --------
    >>> p, y = np.linspace(0, 1, 200), np.arange(200) >= 100
    >>> predictor = mc.ConformalClassifier(mc.Column("p"), mondrian=mc.ByClass({True: 0.99}))
    >>> mc.describe(predictor.calibrate({"p": p}, y)).categories["confidence"].tolist()
    [0.9, 0.99]
    """

    _grouping, _scope = CLASS, ", in each class"

    def __init__(self, confidence: Mapping[Any, float] | None = None) -> None:
        self.confidence = confidence

    def _categories(self, of_rows: Categories | None, classes: Categories) -> Categories:
        return classes

    def _codes(self, of_rows: Codes, classes: Array, n_classes: int) -> Codes:
        return np.asarray(classes)

    def _settings(self) -> dict[str, str]:
        return {"mondrian": f"ByClass({self.confidence or ''})"}


class ByRowAndClass(ByClass, kind="by_row_and_class"):
    """Those of the class within the row's category. Each category has a run of codes."""

    _grouping = f"{CLASS} and {CATEGORY}"

    def _categories(self, of_rows: Categories | None, classes: Categories) -> Categories:
        assert of_rows is not None
        size, remedy = len(of_rows.names) * len(classes.names), "Pool rare groups with min_size."
        limits.refuse_above(size, limits.CATEGORIES, "pairs of a category and a class", remedy)
        names = [_pair(label, name) for name in of_rows.names for label in classes.names]
        return Categories(of_rows.codes * len(classes.names) + classes.codes, names)

    def _placed(self, of_rows: Categories, labels: Sequence[str]) -> Categories:
        return Categories(of_rows.codes, [_pair(labels[0], name) for name in of_rows.names])

    def _codes(self, of_rows: Codes, classes: Array, n_classes: int) -> Codes:
        return np.where(of_rows < 0, -1, of_rows - of_rows % n_classes + classes)


class ByClassOrPool(ByClass, kind="by_class_or_pool"):
    """Those of the class; but the classes at the positions ``pooled`` share the last category."""

    _grouping, _scope = CATEGORY, ", in each common class and in the rare ones taken together"

    def __init__(self, pooled: list[int]) -> None:
        self.pooled = pooled

    def _categories(self, of_rows: Categories | None, classes: Categories) -> Categories:
        names = np.delete(np.array(classes.names, object), self.pooled).tolist()
        codes = np.asarray(self._codes(0, classes.codes, len(classes.names)))
        return Categories(codes, [*names, "(rare classes)"])

    def _codes(self, of_rows: Codes, classes: Array, n_classes: int) -> Codes:
        alone = np.ones(n_classes, bool)
        alone[self.pooled] = False
        return np.asarray(np.where(alone, alone.cumsum() - 1, alone.sum())[classes])

    def _settings(self) -> dict[str, str]:
        return {"mondrian": f"ByClass() with {len(self.pooled)} rare classes pooled"}


def _pair(label: str, category: str) -> str:
    return f"{joined(label)}, {category}"


def split_mondrian(spec: object) -> tuple[ByRow, list[object]]:
    """A classifier's ``mondrian`` as its partition, and the categories that the input decides."""
    if isinstance(spec, ByClassOrPool):
        return spec, []
    items = list(spec) if isinstance(spec, list | tuple) else [] if spec is None else [spec]
    of_rows = [item for item in items if not isinstance(item, ByClass)]
    levels = [item.confidence for item in items if isinstance(item, ByClass)]
    if not levels:
        return ByRow(), of_rows
    if len(levels) > 1 or not isinstance(levels[0], Mapping | None):
        raise ConformalError(
            "mondrian takes one ByClass, with any levels by label: ByClass({'fraud': 0.99})."
        )
    return (ByRowAndClass if of_rows else ByClass)(dict(levels[0] or {}) or None), of_rows
