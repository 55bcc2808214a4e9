"""Which calibration scores a candidate class is ranked among."""

import numpy as np

from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.parts import Part
from mlflow_conformal.core.types import Array, Codes
from mlflow_conformal.predictors.answers import CATEGORY

CLASS = "class"


class ByRow(Part, kind="by_row"):
    """Those of the row's Mondrian category, whatever the class."""

    # The grouping in which coverage is promised.
    grouping = CATEGORY

    def categories(self, of_rows: Categories | None, classes: Categories) -> Categories | None:
        """Give the calibration rows their categories.

        Parameters
        ----------
        of_rows, classes : Categories
            The categories that the input decides, if any, and the true classes.

        Returns
        -------
        Categories or None
            None if there is only one.
        """
        return of_rows

    def codes(self, of_rows: Codes, classes: Array) -> Codes:
        """Find the category of each pair of a row and a class.

        Parameters
        ----------
        of_rows, classes : ndarray
            The codes of the rows' categories and of the classes, in shapes that broadcast.

        Returns
        -------
        ndarray
            The pairs' codes, in a shape that broadcasts.
        """
        return of_rows

    def settings(self) -> dict[str, str]:
        """Name the partition for reports.

        Returns
        -------
        dict
            Entries of the predictor's ``method``.
        """
        return {}


class ByClass(ByRow, kind="by_class"):
    """One category for each class, so that every class is covered at the level asked for.

    Examples
    --------
    >>> p, y = np.linspace(0, 1, 20), np.arange(20) >= 10
    >>> predictor = mc.ConformalClassifier(mc.Column("p"), mondrian=mc.ByClass())
    >>> mc.describe(predictor.calibrate({"p": p}, y)).categories["rows"].tolist()
    [10, 10]
    """

    grouping = CLASS

    def categories(self, of_rows: Categories | None, classes: Categories) -> Categories:
        return classes

    def codes(self, of_rows: Codes, classes: Array) -> Codes:
        return np.asarray(classes)

    def settings(self) -> dict[str, str]:
        return {"mondrian": "ByClass()"}
