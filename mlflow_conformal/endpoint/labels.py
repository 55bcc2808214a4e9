"""A table of labels, as a record that can be matched, and kept if nothing matches yet."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import pandas as pd

from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.checks import refuse_rows
from mlflow_conformal.core.errors import ConformalError, count, listing
from mlflow_conformal.core.records import take_rows
from mlflow_conformal.core.types import Array, PerRow, TableLike
from mlflow_conformal.endpoint.judging import ENTITY, GROUP, INDEPENDENT, LABELLED_AT, OUTCOME, Y
from mlflow_conformal.endpoint.records import ANSWER_ID, Record, key_hashes, key_text
from mlflow_conformal.evaluation.grouping import Grouping, GroupsLike
from mlflow_conformal.inputs.fingerprints import with_column
from mlflow_conformal.inputs.table import as_data, column_of
from mlflow_conformal.predictors.calibration import Calibration
from mlflow_conformal.premises.sample import Sample

# The key as the user would know it.
NAME = "label/name"


def read_labels(
    labels: TableLike,
    y: PerRow,
    keys: Sequence[Sequence[str]],
    groups: GroupsLike,
    entity: PerRow,
    independent: bool,
    calibration: Calibration,
) -> Record:
    """One row for each label, under the first of ``answer_id`` and the ``keys`` that it has."""
    data = as_data(labels.to_frame() if isinstance(labels, pd.Series) else labels)
    if isinstance(data, pd.DataFrame):
        data = data.reset_index([n for n in data.index.names if n is not None and n not in data])
    known = [[ANSWER_ID], *keys]
    key = next((one for one in known if set(one) <= set(getattr(data, "columns", ()))), None)
    if key is None:
        choices = " or ".join(" and ".join(map(repr, one)) for one in known)
        raise ConformalError(f"The labels must be a table with the column {choices}.")
    named = {k: v for k, v in (calibration.sample_columns or {}).items() if k == "entity"}
    sample = Sample.of(data, y, None, entity, independent).or_as_before(named)
    rows = sample.rows.local()
    refuse_rows(
        pd.isna(rows.y), "y is missing", "Leave those rows out until their labels are known."
    )
    texts = {}
    for name in key:
        values = column_of(data, name)
        if name == ANSWER_ID:  # An answer that could not be recorded has none, and matches nothing.
            values = np.where(
                pd.isna(values), np.char.add("row ", np.arange(len(data)).astype(str)), values
            )
        refuse_rows(pd.isna(values), f"{name!r} is missing", "Leave those rows out.")
        texts[name] = key_text(values, name)
    grouping, now = Grouping(groups, rows), pd.Timestamp.now("UTC").to_datetime64()
    record = {
        Y: calibration.aligned(rows),
        OUTCOME: key_hashes(texts),
        NAME: reduce(lambda names, more: names + " " + more, texts.values()),
        LABELLED_AT: np.full(len(rows), now, "M8[ns]"),
        INDEPENDENT: np.full(len(rows), sample.independent),
    }
    if (entities := sample.origins(rows.data).entity) is not None:
        record[ENTITY] = Categories.of(entities).labels()
    found = grouping.finish(grouping.measure(rows.data))
    return record | {GROUP + name: one.labels() for name, one in found.items()}


def value_hashes(y: Array) -> Array:
    """A hash of each label's value."""
    return with_column(np.zeros(len(y), np.uint64), y)


def once_each(record: Record) -> Record:
    """Without the rows that repeat an earlier one. One key with two labels is an error."""
    again = pd.Index(record[OUTCOME]).duplicated()
    other = again & ~pd.Index(record[OUTCOME] + value_hashes(record[Y])).duplicated()
    if other.any():
        raise ConformalError(
            f"{count(int(other.sum()), 'label')} contradict another under the same key: "
            f"{listing(record[NAME][other], 3)}. A key must name one outcome. Correct those rows, "
            "or send each label with its answer_id."
        )
    return take_rows(record, ~again)
