"""What a task tells the rest of the package: what it is asked, answers and claims."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from mlflow_conformal.core import limits
from mlflow_conformal.core.categories import Categories, spell
from mlflow_conformal.core.checks import as_level
from mlflow_conformal.core.errors import ConformalError, spelled_out
from mlflow_conformal.core.types import Array, Seed

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True)
class Param:
    """Something that a request may ask.

    Parameters
    ----------
    name : str
        Its key in the request's ``params``.
    dtype : type, default=float
        ``float``, ``int``, ``bool`` or ``str``.
    default : object, optional
        Its value in a request that leaves it out.
    many : bool, default=False
        Whether it is a list, which is empty by default.
    check : callable, optional
        Raises `ConformalError` for a value, or an item of the list, that is wrong.
    slips : tuple of str, default=()
        Likely wrong names for it. MLflow drops unknown params, so these are declared and refused.

    Examples
    --------
    >>> Param("quantiles", many=True).read([0.1, 0.9])
    [0.1, 0.9]
    """

    name: str
    dtype: type = float
    default: float | bool | str | None = None
    many: bool = False
    check: Callable[[object], object] | None = None
    slips: tuple[str, ...] = ()

    def read(self, value: Any) -> object:
        """Check a request's value.

        Parameters
        ----------
        value : object
            What the request holds, or None.

        Returns
        -------
        object
            That value, or the default.
        """
        if value is None:
            return [] if self.many else self.default
        items = list(value) if self.many else [value]
        limits.refuse_above(len(items), limits.LIST_LENGTH, self.name, "Ask for fewer.")
        for item in items if self.check else ():
            self.check(item)  # type: ignore[misc]
        return items if self.many else value


CONFIDENCE = Param("confidence", slips=("alpha", "confidence_level"))
SMOOTHING = Param("smoothing", bool, False)


@dataclass(frozen=True)
class Request:
    """What is asked about some rows.

    Parameters
    ----------
    confidence : Fraction
        The level, exactly.
    params : mapping, default={}
        The value of each other `Param`, by name.
    seed : int, Generator or SeedSequence, optional
        The source of any randomness.
    diagnostics : {"all", "quick", "none"}, default="all"
        How much ``judge`` works out beside the claims and metrics at this level: everything, only
        what is quick, or nothing.

    Examples
    --------
    >>> Request.of([CONFIDENCE, SMOOTHING], {"smoothing": True}, 0.9).params
    {'smoothing': True}
    """

    confidence: Fraction
    params: Mapping[str, Any] = field(default_factory=dict)
    seed: Seed = None
    diagnostics: Literal["all", "quick", "none"] = "all"

    @classmethod
    def of(cls, known: Sequence[Param], given: Mapping[str, object], confidence: float) -> Self:
        """Check a request's params.

        Parameters
        ----------
        known : sequence of Param
            Those that the predictor takes.
        given : mapping
            The request's values.
        confidence : float
            The level of a request that names none.

        Returns
        -------
        Request
            With a value for each known param.
        """
        values = {param.name: param.read(given.get(param.name)) for param in known}
        for name in given.keys() - values.keys():
            if given[name] not in (None, [], ()) and given[name] is not False:
                meant = [param.name for param in known if name in param.slips] or values
                raise ConformalError(f"This model has no param {name!r}. Use {' or '.join(meant)}.")
        level = values.pop(CONFIDENCE.name, None)
        return cls(as_level(confidence if level is None else level), values)


@dataclass(frozen=True)
class Field:
    """A column of the reply. The signature, JSON, Spark's schema and file columns follow from it.

    Parameters
    ----------
    name : str
        Its name in the reply and in `Answers`.
    dtype : type, default=float
        ``float``, ``int``, ``bool`` or ``str``.
    per : str, optional
        If a row has several values, what each is for. With ``labels``, a cell is a map by label,
        or for booleans the list of labels that are true. Otherwise it is a list, with an item for
        each one in the param of the plural name, as ``"quantile"`` has ``quantiles``.
    labels : ndarray of shape (n_labels,), optional
        The labels of those values, such as the classes.
    heading : str, optional
        What the names of its columns in a file start with; by default ``name``.
    nullable : bool, default=False
        Whether a value may be missing or infinite, which is sent as null.
    choices : ndarray, optional
        The labels that a nullable value may be. A file's column has their type.

    Examples
    --------
    >>> asked = Request(Fraction(9, 10), {"quantiles": [0.1, 0.5]})
    >>> Field("quantiles", per="quantile", heading="quantile").headings(asked)
    ['quantile_0.1', 'quantile_0.5']
    """

    name: str
    dtype: type = float
    per: str | None = None
    labels: Array | None = None
    heading: str | None = None
    nullable: bool = False
    choices: Array | None = None

    def entries(self, request: Request) -> Sequence[object]:
        """What each of a row's several values is for.

        Parameters
        ----------
        request : Request
            What was asked.

        Returns
        -------
        sequence
            Labels, or the items of a param; none for a field of one value.
        """
        if self.labels is not None:
            return list(self.labels.tolist())
        return list(request.params.get(f"{self.per}s", ()))

    def headings(self, request: Request) -> list[str]:
        """Name a file's columns for a field of several values.

        Parameters
        ----------
        request : Request
            What was asked.

        Returns
        -------
        list of str
            One name for each entry.
        """
        return [f"{self.heading or self.name}_{spell(entry)}" for entry in self.entries(request)]


class Answers:
    """A predictor's answers about some rows: an attribute for each `Field`, and what judges them.

    Parameters
    ----------
    request : Request
        What was asked.
    **values : ndarray of shape (n,) or (n, n_entries)
        The fields by name. A subclass may work them out only when they are read.

    Examples
    --------
    >>> Answers(Request(Fraction(9, 10)), ceiling=[3.0]).ceiling
    [3.0]
    """

    def __init__(self, request: Request, **values: Array) -> None:
        self.request = request
        vars(self).update(values)

    def _record(self) -> dict[str, Array]:
        """What an endpoint keeps, beside the fields, so that these can be judged later."""
        return {name: one for name, one in vars(self).items() if isinstance(one, np.ndarray)}


@dataclass(frozen=True)
class Basis:
    """For each row: which calibration sample decided it, its size, and the loss to expect from it.

    Rows that share a sample share its luck, so their losses are dependent. An infinite size
    leaves no room for luck: the promise is about this very calibration.
    """

    sample: Array
    size: Array
    loss: Array


@dataclass(frozen=True)
class Claim:
    """The promise that the mean of ``loss``, over the rows ``where``, is at most ``bound``.

    Parameters
    ----------
    name : str
        What one minus that mean is called, such as ``"coverage"`` or ``"precision"``.
    loss : ndarray of shape (n,)
        True where the answer is wrong; or the share of it that is, from 0 to 1.
    bound : float or Fraction
        The most that the mean may be.
    where : ndarray of shape (n,), optional
        The rows that it is about; by default all.
    within : str, optional
        A grouping of the `Outcomes`, in each of whose groups it is promised too.
    basis : Basis, optional
        The calibration rows behind it. By default all, or for ``where`` that share of them.

    Examples
    --------
    >>> import numpy as np
    >>> Claim("coverage", np.array([False, False, False, True]), 0.1).rate
    0.75
    """

    name: str
    loss: Array
    bound: float | Fraction
    where: Array | None = None
    within: str | None = None
    basis: Basis | None = None

    def __post_init__(self) -> None:
        loss = np.asarray(self.loss)
        if loss.dtype != bool and not (
            loss.dtype.kind == "f" and ((loss >= 0) & (loss <= 1)).all()
        ):
            raise ConformalError(
                f"The loss of {self.name!r} must be booleans, or floats from 0 to 1, one a row."
            )
        object.__setattr__(self, "loss", loss)
        if self.where is not None:
            object.__setattr__(self, "where", np.asarray(self.where))
            if self.where.dtype != bool:
                raise ConformalError(f"The where of {self.name!r} must be booleans, one a row.")

    @property
    def words(self) -> str:
        """The name, for a sentence."""
        return spelled_out(self.name)

    @property
    def kept(self) -> Array:
        """One minus each row's loss."""
        return ~self.loss if self.loss.dtype == bool else 1 - self.loss

    @property
    def rows(self) -> Array | slice:
        """An index of the rows that it is about."""
        return slice(None) if self.where is None else self.where

    @property
    def rate(self) -> float:
        """One minus the mean loss; NaN without rows."""
        kept = self.kept[self.rows]
        return float(kept.mean()) if len(kept) else float("nan")


@dataclass(frozen=True)
class Metric:
    """Values, one a row, whose mean is reported.

    Parameters
    ----------
    name : str
        The key of the mean, such as ``"mean_width"``.
    values : ndarray of shape (n,)
        The rows' values.
    title : str, optional
        What one value is, for a plot.
    at_level : bool, default=True
        Whether it depends on the confidence, which then ends its key.
    median : str, optional
        A key under which the median is reported too.
    where : ndarray of shape (n,), optional
        The rows whose mean it is; by default all.
    root : str, optional
        A key under which the mean's square root is reported, and printed in its place.

    Examples
    --------
    >>> import numpy as np
    >>> Metric("mean_width", np.array([2.0, 4.0]), "Interval width").words
    'mean width'
    """

    name: str
    values: Array
    title: str = ""
    at_level: bool = True
    median: str | None = None
    where: Array | None = None
    root: str | None = None

    @property
    def words(self) -> str:
        """The name, for a sentence."""
        return spelled_out(self.name)


@dataclass(frozen=True)
class PValues:
    """The true labels' p-values, the same made uniform by smoothing, and the scores behind them.

    ``errors`` are series in which dependence between the rows would show.
    """

    plain: Array
    uniform: Array
    errors: tuple[Array, ...]
    scores: Array | None = None


@dataclass(frozen=True)
class Outcomes:
    """How answers fared against their labels. Reports, the gate and the monitor see only this.

    Parameters
    ----------
    claims : tuple of Claim
        What was promised, the main promise first.
    cost : Metric
        What ranks predictors that keep their promises. Smaller is better.
    metrics : tuple of Metric, default=()
        Further figures.
    size : Metric, optional
        How large each answer is.
    groups : dict, default={}
        Ways to group the rows, by name.
    p_values : PValues, optional
        Those of the true labels.
    vacuous : ndarray of shape (n,), optional
        The rows whose answer is right only because too few calibration rows left it unbounded.
        By default those whose cost is not finite.
    by_target : str, optional
        The grouping that the targets decide, such as the classes. Reports cross it with the others.
    errors : ndarray of shape (n,), optional
        Without ``p_values``, a series in which dependence between the rows would show. By default
        the loss of the main claim.
    plots : dict, default={}
        By name, callables that draw these rows on Matplotlib axes. One that is a dataclass of
        arrays with an entry a row is joined over pieces of the rows.
    why_vacuous : str, default="are covered only by being unbounded"
        What a sentence says of the ``vacuous`` rows.

    Examples
    --------
    >>> import numpy as np
    >>> y, ceiling = np.array([1.0, 5.0]), np.array([3.0, 3.0])
    >>> outcomes = Outcomes((Claim("coverage", y > ceiling, 0.1),), Metric("ceiling", ceiling))
    >>> outcomes.claims[0].rate
    0.5
    """

    claims: tuple[Claim, ...]
    cost: Metric
    metrics: tuple[Metric, ...] = ()
    size: Metric | None = None
    groups: dict[str, Categories] = field(default_factory=dict)
    p_values: PValues | None = None
    vacuous: Array | None = None
    by_target: str | None = None
    errors: Array | None = None
    plots: dict[str, Callable[["Axes"], None]] = field(default_factory=dict)
    why_vacuous: str = "are covered only by being unbounded"

    @property
    def averaged(self) -> list[Metric]:
        """The size, the cost and the other metrics, each once."""
        every = (self.size, self.cost, *self.metrics)
        return list({one.name: one for one in every if one is not None}.values())
