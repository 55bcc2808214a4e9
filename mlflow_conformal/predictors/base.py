"""The contract between a task and the rest of the package."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, Literal, Self

import pandas as pd
from sklearn.exceptions import NotFittedError

from mlflow_conformal.core.assumptions import ADAPTING, EXCHANGEABLE, NO_DRIFT, as_table
from mlflow_conformal.core.contracts import CONFIDENCE, Answers, Field, Outcomes, Param, Request
from mlflow_conformal.core.digests import digest_of
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.guarantee import Guarantee
from mlflow_conformal.core.parts import Part, State, fresh
from mlflow_conformal.core.types import Array, PerRow, TableLike
from mlflow_conformal.inputs.fingerprints import fingerprints
from mlflow_conformal.inputs.sources import labelled
from mlflow_conformal.inputs.table import Schema, Table
from mlflow_conformal.inputs.used_rows import UsedRows
from mlflow_conformal.predictors.calibration import Calibration

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class NotCalibratedError(ConformalError, NotFittedError):  # type: ignore[misc]
    """A predictor was used before ``calibrate`` or ``fit``."""


class Predictor(Part):
    """Anything that answers with a promise. A subclass is saved, served, gated and monitored.

    It takes its settings as a scikit-learn estimator does, and implements `calibrate`, `fields`,
    `answer` and `judge`.

    Attributes
    ----------
    task : str
        A name for its kind of answer. Only predictors of one task are compared.
    calibration_ : object
        What `calibrate` keeps. Its contents are the package's own.

    Examples
    --------
    >>> class Ceiling(mc.Predictor):
    ...     task = "ceiling"
    ...
    ...     def calibrate(self, X, y):
    ...         self.targets_ = np.sort(y)
    ...         return super().calibrate(X, y)
    ...
    ...     def fields(self):
    ...         return [mc.Field("ceiling")]
    ...
    ...     def answer(self, inputs, request):
    ...         top = np.quantile(self.targets_, float(request.confidence), method="higher")
    ...         return mc.Answers(request, ceiling=np.full(len(inputs), top))
    ...
    ...     def judge(self, answers, y):
    ...         claim = mc.Claim("coverage", y > answers.ceiling, 1 - answers.request.confidence)
    ...         return mc.Outcomes((claim,), mc.Metric("mean_ceiling", answers.ceiling))
    >>> predictor = Ceiling().calibrate(np.zeros((101, 1)), np.arange(101.0))
    >>> mc.evaluate(predictor, np.ones((4, 1)), [10, 50, 70, 95]).metrics["coverage_90"]
    0.75
    """

    task: ClassVar[str]
    calibration_: Calibration

    def calibrate(self, X: TableLike, y: PerRow) -> Self:
        """Record the columns and rows of calibration. A subclass calls this, and learns from them.

        Parameters
        ----------
        X : table of shape (n, n_features)
            Calibration rows.
        y : array-like of shape (n,)
            Their targets.

        Returns
        -------
        self : Predictor
            Calibrated.
        """
        rows = labelled(X, y).local()
        kind = "float" if rows.y.dtype.kind in "fiu" else "label"
        calibration = Calibration(Schema.of(rows.data), target_kind=kind, target=rows.target)
        calibration.rows = UsedRows(fingerprints(*calibration.read(rows)))
        self.calibration_ = calibration
        return self

    def recalibrated(
        self,
        X: TableLike,
        y: PerRow,
        window: int | None = None,
        time: PerRow = None,
        entity: PerRow = None,
        independent: bool = False,
        unseen: bool = False,
        population: Literal["source", "target"] | None = None,
    ) -> Self:
        """Make a copy with scores from new rows. No model or learnt signal is fitted again.

        Parameters
        ----------
        X, y, time, entity, independent, unseen
            As for `calibrate`. ``time`` and ``entity`` are by default the columns that it named.
        window : int, optional
            Add the new scores to the old and keep this many of the latest. By default they replace
            the old, and bins and pooled groups are drawn anew.
        population : {"source", "target"}, optional
            For a predictor with weights, where the rows are from. Those of the source, like the
            calibration rows, keep the weights. Those of the target need none.

        Returns
        -------
        Predictor
            The copy. This predictor is unchanged.
        """
        if any(option is not None for option in (window, time, entity, population)):
            raise ConformalError(
                f"A {self.task} predictor takes no window, time, entity or population."
            )
        rows = labelled(X, y).local()
        return fresh(self).calibrate(rows.data, rows.y)

    def params(self) -> Sequence[Param]:
        """Say what a request may ask.

        Returns
        -------
        sequence of Param
            By default only ``confidence``.
        """
        return [CONFIDENCE]

    def fields(self) -> Sequence[Field]:
        """Say what a reply holds.

        Returns
        -------
        sequence of Field
            The reply's columns, in order.
        """
        raise NotImplementedError

    def answer(self, inputs: Table, request: Request) -> Answers:
        """Answer a request.

        Parameters
        ----------
        inputs : Table
            The rows, from ``schema.read(X)``. ``inputs.column(name)`` gives one column as an
            array, and ``inputs.data()`` all of them as calibration had them.
        request : Request
            What is asked.

        Returns
        -------
        Answers
            With an array of ``n`` rows for each field.
        """
        raise NotImplementedError

    def judge(self, answers: Answers, y: PerRow) -> Outcomes:
        """Compare answers with the truth, without calling the model.

        Parameters
        ----------
        answers : Answers
            From `answer`.
        y : ndarray of shape (n,)
            The rows' targets.

        Returns
        -------
        Outcomes
            The claims, the cost and the metrics.
        """
        raise NotImplementedError

    def plots(self) -> Mapping[str, Callable[[TableLike, "Axes"], None]]:
        """Offer plots for reports, beside those that every task gets.

        Returns
        -------
        mapping
            By name, functions that draw the answers for some example rows on Matplotlib axes.
        """
        return {}

    @property
    def _calibration(self) -> Calibration:
        return as_predictor(self).calibration_

    @property
    def _usual_confidence(self) -> float:
        """The level of an evaluation that names none."""
        return Calibration.confidence

    @property
    def schema(self) -> Schema:
        """The input that the predictor reads. ``schema.read(X)`` checks rows against it."""
        return self._calibration.schema

    @property
    def guarantee(self) -> Guarantee:
        """What is proven about this predictor's promise."""
        return Guarantee(self._calibration.guarantee)

    @property
    def assumptions(self) -> pd.DataFrame:
        """Each ``premise``, its ``status``, whether it is ``violated``, and a ``detail``."""
        own = self._calibration.assumptions()
        if self.guarantee == Guarantee.LONG_RUN:
            return as_table([*(one for one in own if one.premise != EXCHANGEABLE), ADAPTING])
        return as_table([*own, NO_DRIFT])

    @property
    def method(self) -> dict[str, str]:
        """The score and the signals, in words."""
        return {k: v for k, v in self._calibration.settings().items() if k != "model"}

    @property
    def candidates(self) -> pd.DataFrame | None:
        """What `auto_calibrate` tried, best first; None if the method was chosen by hand."""
        tried = self._calibration.candidates
        return pd.DataFrame(tried) if tried else None

    @property
    def calibration_id(self) -> str:
        """A hash of the scores, the model and the method. Served answers carry it."""
        calibration = self._calibration
        if calibration.id is None:
            calibration.id = digest_of([self._own_state(), calibration.identity()])[:8]
        return calibration.id

    def _recalled(self, record: Mapping[str, Array], request: Request) -> Answers:
        """The answers that an endpoint recorded, as far as `judge` reads them."""
        return Answers(request, **record)

    def _own_state(self) -> State:
        """What decides its answers, beside ``calibration_``."""
        return {name: value for name, value in vars(self).items() if name != "calibration_"}

    def _state(self) -> State:
        self.__getstate__()
        return super()._state()

    def __getstate__(self) -> State:
        if "calibration_" in vars(self):
            self.calibration_id  # noqa: B018 - fixed before pickling changes the model's bytes
        return self.__dict__


def as_predictor(predictor: object) -> Predictor:
    """Refuse anything but a calibrated predictor."""
    name = type(predictor).__name__
    if not isinstance(predictor, Predictor):
        hint = " Load it with load_model." if isinstance(predictor, str) else ""
        raise ConformalError(f"Expected a conformal predictor, not {name}.{hint}")
    if "calibration_" not in vars(predictor):
        step = "calibrate" if getattr(predictor, "cv", None) is None else "fit"
        raise NotCalibratedError(f"This {name} is not calibrated. Call {step}(X, y).")
    return predictor
