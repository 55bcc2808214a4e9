"""The predict, observe, append loop that online methods and the monitor share."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mlflow_conformal.core.arrays import Array, Seed
from mlflow_conformal.core.calibration import Tally
from mlflow_conformal.core.checks import as_finite_vector, generator
from mlflow_conformal.core.window import Window


def follow(
    window: Window, scores: Array, codes: Array, before: Callable[[int], None] | None = None
) -> Tally:
    """Rank each score among the earlier ones of its category, then append it.

    ``before(i)`` is called while the window does not yet hold row ``i``.
    """
    counts = []
    for row, (score, code) in enumerate(zip(scores.tolist(), codes.tolist(), strict=True)):
        if before is not None:
            before(row)
        counts.append(window.tally(score, code))
        window.append(score, code)
    return Tally(*np.array(counts, np.int64).reshape(-1, 3).T)


def semi_online_p_values(scores: Any, calibration: Any = (), random_state: Seed = None) -> Array:
    """Smoothed p-values of each score among the ``calibration`` scores and those before it.

    On exchangeable scores they are independent and uniform, as a martingale needs.

    >>> semi_online_p_values([1.0, 2.0, 3.0, 4.0], random_state=0) <= [1, 1 / 2, 1 / 3, 1 / 4]
    array([ True,  True,  True,  True])
    """
    new = as_finite_vector(scores, "The score", len(scores))
    old = as_finite_vector(calibration, "The calibration score", len(calibration))
    tally = follow(Window(old, np.zeros(len(old), int)), new, np.zeros(len(new), int))
    return np.asarray(tally.at_least(generator(random_state, "stream").random(len(new))))
