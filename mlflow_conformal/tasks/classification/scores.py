"""Scores of every class, from probabilities of shape ``(n, classes)``. Larger is stranger."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from mlflow_conformal.core.checks import as_amount, as_count, as_finite
from mlflow_conformal.core.errors import ConformalError, as_conformal_error, suggestion
from mlflow_conformal.core.parts import Part
from mlflow_conformal.core.types import Array, Numbers


class ClassScore(Part):
    """The base of your own score for a classifier. Larger is stranger.

    Attributes
    ----------
    randomised : bool, default=False
        Whether `score` reads its draws.

    Examples
    --------
    >>> class Surprise(mc.ClassScore):
    ...     def score(self, p, u):
    ...         return -np.log(p + 1e-9)
    >>> predictor = mc.ConformalClassifier(mc.Column("p"), Surprise())
    >>> predictor.calibrate({"p": [0.8] * 9}, [True] * 9).predict_set({"p": [0.1]})
    array([[ True, False]])
    """

    randomised: ClassVar[bool] = False

    def score(self, p: Array, u: Numbers) -> Array:
        """Score every class of every row.

        Parameters
        ----------
        p : ndarray of shape (n, n_classes)
            The model's probabilities. Do not change them.
        u : ndarray of shape (n, 1), or float
            A uniform draw for each row under smoothing, or else 1.

        Returns
        -------
        ndarray of shape (n, n_classes)
            The scores.
        """
        raise NotImplementedError

    def _describe(self) -> str:
        return self._kind if self._kind and repr(self).endswith("()") else repr(self)

    def __call__(self, p: Array, u: Numbers = 1.0) -> Array:
        """Like ``score``, with any leading axes, such as one for the members."""
        draws = np.broadcast_to(u, p.shape[:-1]).reshape(-1, 1) if np.ndim(u) else u
        rows = p.reshape(-1, p.shape[-1])
        if self._kind not in ("", "user_score") or not len(rows):
            return self.score(rows, draws).reshape(p.shape) if len(rows) else p
        with as_conformal_error("The nonconformity function"):
            scores = as_finite(self.score(rows.copy(), draws), "The nonconformity score")
        if scores.shape != rows.shape:
            raise ConformalError(
                "The nonconformity function must give a score for each row and class, "
                f"{rows.shape}, but gave shape {scores.shape}."
            )
        return scores.reshape(p.shape)


class Hinge(ClassScore, kind="hinge"):
    """One minus the class's probability. It gives the smallest sets on average."""

    def score(self, p: Array, u: Numbers) -> Array:
        return 1 - p


class Margin(ClassScore, kind="margin"):
    """The largest other probability, minus the class's own."""

    def score(self, p: Array, u: Numbers) -> Array:
        second, first = np.partition(p, -2, axis=1)[:, -2:].T[..., None]
        return np.asarray(np.where(p == first, second, first) - p)


class _Ranked(ClassScore):
    """A score that is simplest on probabilities in descending order."""

    def _descending(self, p: Array, ranks: Array, u: Numbers) -> Array:
        raise NotImplementedError

    def score(self, p: Array, u: Numbers) -> Array:
        if p.min(initial=0) < -1e-9:
            raise ConformalError(
                f"The score {self._kind!r} needs probabilities, not negative numbers."
            )
        # Floats that are not negative sort as their bits do. With the column in the last few bits,
        # a plain sort gives the order, ties going to the earlier class, on any machine.
        last = 2 ** (p.shape[1] - 1).bit_length() - 1
        order = np.abs(p, order="C").view(np.int64)
        order |= last
        np.subtract(np.arange(p.shape[1]) - 1, order, out=order)
        order.sort(axis=1)
        order &= last
        order += np.arange(0, p.size, p.shape[1])[:, None]
        scores = np.empty(p.size)
        scores[order] = self._descending(p.ravel()[order], np.arange(1, p.shape[1] + 1), u)
        return scores.reshape(p.shape)


class TopK(_Ranked, kind="top_k"):
    """The class's rank, so that sets have one size (Angelopoulos et al. 2021)."""

    def _descending(self, p: Array, ranks: Array, u: Numbers) -> Array:
        return ranks


class APS(_Ranked, kind="aps"):
    """The probability of the class and all likelier ones (Romano, Sesia and Candès 2020).

    Smoothing counts a random share of the class's own probability. Without it ``own_share`` counts:
    none, since all of it would give a confident model's right answers the worst possible score.
    """

    randomised = True

    def __init__(self, own_share: float = 0.0) -> None:
        self.own_share = own_share

    def _descending(self, p: Array, ranks: Array, u: Numbers) -> Array:
        mass = p.cumsum(axis=1)
        mass -= (1 - (u if np.ndim(u) else self.own_share)) * p
        return mass

    def _describe(self) -> str:
        return "aps" if type(self) is APS else super()._describe()


class RAPS(APS, kind="raps"):
    """APS plus ``penalty`` for each rank past ``free`` (Angelopoulos et al. 2021).

    Parameters
    ----------
    penalty : float, default=0.01
        Added for each further rank.
    free : int, default=1
        The ranks that cost nothing.

    Examples
    --------
    >>> mc.RAPS(penalty=0.1).score(np.array([[0.6, 0.3, 0.1]]), 1.0).round(6)
    array([[0.6, 1. , 1.2]])
    """

    own_share = 1.0  # The penalty keeps its sets small.

    def __init__(self, penalty: float = 0.01, free: int = 1) -> None:
        self.penalty = penalty
        self.free = free

    def _descending(self, p: Array, ranks: Array, u: Numbers) -> Array:
        excess = np.maximum(ranks - as_count(self.free, "free", least=0), 0)
        return np.asarray(
            super()._descending(p, ranks, u) + as_amount(self.penalty, "penalty") * excess
        )


class SAPS(_Ranked, kind="saps"):
    """The top probability, then ``weight`` for each further rank (Huang et al. 2024).

    Parameters
    ----------
    weight : float, default=0.2
        Added for each further rank.

    Examples
    --------
    >>> mc.SAPS().score(np.array([[0.6, 0.3, 0.1]]), 1.0).round(6)
    array([[0.6, 0.8, 1. ]])
    """

    randomised = True

    def __init__(self, weight: float = 0.2) -> None:
        self.weight = weight

    def _descending(self, p: Array, ranks: Array, u: Numbers) -> Array:
        top = p[:, :1]
        return np.where(
            ranks == 1, u * top, top + (ranks - 2 + u) * as_amount(self.weight, "weight")
        )


class UserScore(ClassScore, kind="user_score"):
    """The user's function from probabilities to scores of the same shape."""

    def __init__(self, function: Callable[[Array], Any]) -> None:
        self.function = function

    def score(self, p: Array, u: Numbers) -> Array:
        return np.asarray(self.function(p))

    def _describe(self) -> str:
        return f"{getattr(self.function, '__name__', 'function')}(probabilities)"


CLASS_SCORES = {score._kind: score for score in (Hinge, Margin, APS, RAPS, SAPS, TopK)}
# The hinge score of probabilities that a signal has improved.
SHARPENED = "sharpened"


def as_class_score(spec: object) -> ClassScore:
    """The score that a ``nonconformity`` argument means."""
    if isinstance(spec, ClassScore):
        return spec
    if callable(spec):
        return UserScore(spec)
    known = CLASS_SCORES | {SHARPENED: Hinge}
    if not isinstance(spec, str) or spec not in known:
        raise ConformalError(f"{spec!r} is no score for classes. {suggestion(spec, known)}")
    return known[spec]()
