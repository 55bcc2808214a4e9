"""Scores of every class, from probabilities of shape ``(n, classes)``. Larger is stranger."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from mlflow_conformal.core.arrays import Array
from mlflow_conformal.core.checks import as_amount, as_count, as_finite
from mlflow_conformal.core.errors import ConformalError, blaming, suggestion
from mlflow_conformal.core.parts import Part


class ClassScore(Part):
    """A score of each class. A randomised one also reads a uniform draw ``u`` for each row."""

    randomised: ClassVar[bool] = False

    def of(self, p: Array, u: Any) -> Array:
        """Scores of the shape of ``p``. ``u`` is a column of draws, or 1 without smoothing."""
        raise NotImplementedError

    def __call__(self, p: Array, u: Any = 1.0) -> Array:
        """Like ``of``, with any leading axes, such as one for the members."""
        draws = np.broadcast_to(u, p.shape[:-1]).reshape(-1, 1) if np.ndim(u) else u
        return self.of(p.reshape(-1, p.shape[-1]), draws).reshape(p.shape)


class Hinge(ClassScore, kind="hinge"):
    """One minus the class's probability. It gives the smallest sets on average."""

    def of(self, p: Array, u: Any) -> Array:
        return 1 - p


class Margin(ClassScore, kind="margin"):
    """The largest other probability, minus the class's own."""

    def of(self, p: Array, u: Any) -> Array:
        second, first = np.partition(p, -2, axis=1)[:, -2:].T[..., None]
        return np.asarray(np.where(p == first, second, first) - p)


class _Ranked(ClassScore):
    """A score that is simplest on probabilities in descending order."""

    def descending(self, p: Array, ranks: Array, u: Any) -> Any:
        raise NotImplementedError

    def of(self, p: Array, u: Any) -> Array:
        if p.min(initial=0) < -1e-9:
            raise ConformalError(
                f"The score {self.kind_name!r} needs probabilities, not negative numbers."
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
        scores[order] = self.descending(p.ravel()[order], np.arange(1, p.shape[1] + 1), u)
        return scores.reshape(p.shape)


class TopK(_Ranked, kind="top_k"):
    """The class's rank, so that sets have one size (Angelopoulos et al. 2021)."""

    def descending(self, p: Array, ranks: Array, u: Any) -> Any:
        return ranks


class APS(_Ranked, kind="aps"):
    """The probability of the class and all likelier ones (Romano, Sesia and Candès 2020).

    Smoothing counts a random share of the class's own probability. Without it ``own_share`` counts:
    none, since all of it would give a confident model's right answers the worst possible score.
    """

    randomised = True

    def __init__(self, own_share: float = 0.0) -> None:
        self.own_share = own_share

    def descending(self, p: Array, ranks: Array, u: Any) -> Any:
        mass = p.cumsum(axis=1)
        mass -= (1 - (u if np.ndim(u) else self.own_share)) * p
        return mass


class RAPS(APS, kind="raps"):
    """APS plus ``penalty`` for each rank past ``free`` (Angelopoulos et al. 2021)."""

    own_share = 1.0  # The penalty keeps its sets small.

    def __init__(self, penalty: float = 0.01, free: int = 1) -> None:
        self.penalty = penalty
        self.free = free

    def descending(self, p: Array, ranks: Array, u: Any) -> Any:
        excess = np.maximum(ranks - as_count(self.free, "free", least=0), 0)
        return super().descending(p, ranks, u) + as_amount(self.penalty, "penalty") * excess


class SAPS(_Ranked, kind="saps"):
    """The top probability, then ``weight`` for each further rank (Huang et al. 2024)."""

    randomised = True

    def __init__(self, weight: float = 0.2) -> None:
        self.weight = weight

    def descending(self, p: Array, ranks: Array, u: Any) -> Any:
        top = p[:, :1]
        return np.where(
            ranks == 1, u * top, top + (ranks - 2 + u) * as_amount(self.weight, "weight")
        )


class UserScore(ClassScore, kind="user_score"):
    """The user's function from probabilities to scores of the same shape."""

    def __init__(self, function: Callable[[Array], Any]) -> None:
        self.function = function

    def of(self, p: Array, u: Any) -> Array:
        if len(p) == 0:
            return p
        with blaming("The nonconformity function"):
            scores = as_finite(self.function(p.copy()), "The nonconformity score")
        if scores.shape != p.shape:
            raise ConformalError(
                f"The nonconformity function must give a score for each row and class, {p.shape}, "
                f"but gave shape {scores.shape}."
            )
        return scores


CLASS_SCORES = {score.kind_name: score for score in (Hinge, Margin, APS, RAPS, SAPS, TopK)}


def as_class_score(spec: Any) -> ClassScore:
    """The score that a ``nonconformity`` argument means."""
    if isinstance(spec, ClassScore):
        return spec
    if callable(spec):
        return UserScore(spec)
    if not isinstance(spec, str) or spec not in CLASS_SCORES:
        raise ConformalError(f"{spec!r} is no score for classes. {suggestion(spec, CLASS_SCORES)}")
    return CLASS_SCORES[spec]()
