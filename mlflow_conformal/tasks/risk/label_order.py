"""Refuse columns of labels that clearly are not those of the model's probabilities."""

import numpy as np

from mlflow_conformal.core.checks import generator
from mlflow_conformal.core.errors import ConformalError, listing
from mlflow_conformal.core.types import Array
from mlflow_conformal.inputs.table import Table
from mlflow_conformal.models.base import Batch, Model
from mlflow_conformal.models.classes import backwards_class

_MOST_ROWS, _MOST_LABELS = 2_000, 300
# Another order must gain so many standard errors, and so much correlation for a label that moves.
_Z, _MARGIN = 4, 0.1


def refuse_contradicted(model: Model, table: Table, y: Array, labels: list[str]) -> None:
    """Raise if the commonest labels fit another order, or the opposite of their probability."""
    rows = generator(0, "label order").choice(len(y), min(len(y), _MOST_ROWS), replace=False)
    kept = np.sort(np.argsort(-y[rows].sum(axis=0))[:_MOST_LABELS])
    output, y = Batch(table.take(rows), model).output[:, kept], y[rows][:, kept]
    names = [labels[place] for place in kept]
    remedy = "Give y its columns in the order of the model's."
    if (order := _better_order(output, y)) is not None:
        moved = np.flatnonzero(order != np.arange(len(order)))
        raise ConformalError(
            "The labels contradict the order of y's columns. What was taken for the probabilities "
            f"of {listing([names[k] for k in moved], 10)} fits "
            f"{listing([names[k] for k in order[moved]], 10)} far better. {remedy}"
        )
    for name, p, true in zip(names, output.T, y.T, strict=True):
        if backwards_class(np.stack([1 - p, p], axis=1), true.astype(np.intp)) is not None:
            raise ConformalError(
                f"What was taken for the probability of {name!r} is lowest in that label's own "
                f"rows. {remedy} Each must be true where its label applies."
            )


def _better_order(output: Array, y: Array) -> Array | None:
    """The label of each column, if half of the rows suggest an order that the others confirm."""
    from scipy.optimize import linear_sum_assignment

    p, true = ((one - one.mean(axis=0)) / np.maximum(one.std(axis=0), 1e-9) for one in (output, y))
    fits = p[::2].T @ true[::2]
    # Labels of which the model knows nothing stay in place, or they would dilute the gain.
    order: Array = linear_sum_assignment(fits + _MARGIN * len(p[::2]) * np.eye(len(fits)), True)[1]
    gains = (p[1::2] * (true[1::2, order] - true[1::2])).sum(axis=1)
    least = _MARGIN * len(gains) * (order != np.arange(len(order))).sum()
    return order if gains.sum() > max(_Z * np.linalg.norm(gains), least) else None
