"""Which rows belong together, where the user has not said."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from mlflow_conformal.core.types import Array, TableLike
from mlflow_conformal.premises.columns import FEWEST_ENTITIES, entity_columns, time_columns
from mlflow_conformal.premises.dependence import FEWEST_ROWS, Errors, sorted_by_label, stretches
from mlflow_conformal.premises.sample import Origins

_BLOCKS, _SHORTEST_BLOCK = 60, 20


def found_in(data: TableLike, errors: Sequence[Array]) -> Origins:
    """The entities, or else the times, of the first column along which errors are alike."""
    if not isinstance(data, pd.DataFrame) or len(data) < FEWEST_ROWS:
        return Origins()
    rows = stretches(len(data))
    times = time_columns(data.iloc[rows], varying=False)
    for name, (own, codes) in entity_columns(data.drop(columns=list(times)), rows).items():
        if Errors([one[own] for one in errors]).within_entities(name, data[name], codes):
            return Origins(entity=data[name].to_numpy())
    for name, instants in times.items():
        if Errors([one[rows] for one in errors]).in_sequence(instants):
            return Origins(time_columns(data[[name]], varying=False).get(name))
    return Origins()


def kept_together(
    data: TableLike, features: Array, errors: Sequence[Array], y: Array
) -> Array | None:
    """Groups that a split must not cut, or a learner would know the errors of the other part.

    They are entities, rows with the same hash of their ``features``, or blocks of neighbours.
    """
    found = found_in(data, errors)
    if found.entity is not None or len(y) < FEWEST_ROWS:
        return found.entity
    codes, distinct = pd.factorize(features)
    if FEWEST_ENTITIES <= len(distinct) <= 0.9 * len(y):
        same = pd.Series(codes, dtype=object)
        if Errors(errors).within_entities("features", same, codes):
            return np.asarray(codes)
    if found.time is None and (sorted_by_label(y) or not Errors(errors).in_sequence()):
        return None
    # Blocks from all over the table, since it may merely be sorted by a feature.
    places = np.arange(len(y)) if found.time is None else found.time.argsort().argsort()
    return np.asarray(places // max(len(y) // _BLOCKS, min(_SHORTEST_BLOCK, len(y) // 10)))
