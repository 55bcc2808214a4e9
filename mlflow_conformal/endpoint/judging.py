"""From recorded answers and their labels to an evaluation, without the model."""

import json
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pandas as pd

from mlflow_conformal.core.categories import Categories, rows_by_code
from mlflow_conformal.core.contracts import Outcomes, Request
from mlflow_conformal.core.records import concatenate, take_rows
from mlflow_conformal.endpoint.records import PARAMS, SERVED_AT, Record
from mlflow_conformal.evaluation.evidence import Evidence
from mlflow_conformal.evaluation.observation import Evaluation, completed
from mlflow_conformal.evaluation.report import Report
from mlflow_conformal.inputs.sources import LocalRows
from mlflow_conformal.predictors.base import Predictor
from mlflow_conformal.premises.sample import Origins, Sample, date_range

# What a label adds to the record of its answer. The outcome is a hash of the label's key.
Y, OUTCOME, LABELLED_AT = "label/y", "label/outcome", "label/received_at"
ENTITY, INDEPENDENT, GROUP = "label/entity", "label/independent", "label/group/"
_NOT_GIVEN = "(not given)"


def as_served(judge: Predictor, record: Record, level: Fraction) -> Outcomes:
    """How the recorded answers fared."""
    params, parts, groups = Categories.of(record[PARAMS]), [], []
    for code, rows in rows_by_code(params.codes):
        given, own = json.loads(params.names[code]), take_rows(record, rows)
        values = {one.name: one.read(given.get(one.name)) for one in judge.params()}
        request = Request(level, values, np.random.SeedSequence(int(own[OUTCOME][0])), "quick")
        parts.append(judge.judge(judge._recalled(own, request), own[Y]))
        groups.append(rows)
    return take_rows(concatenate(parts), np.argsort(np.hstack(groups)))


class RecordedReport(Report):
    """A report on answers whose rows are gone."""

    @classmethod
    def of(
        cls, judge: Predictor, record: Record, level: Fraction, outcomes: Outcomes
    ) -> "RecordedReport":
        """The ``outcomes`` of a record's rows, with the groups and entities of their labels."""
        ids, entity = record[OUTCOME], record.get(ENTITY)
        if entity is not None:  # Without one, a row is its own entity.
            entity = np.where(pd.isna(entity), ids.astype(str), entity)
        rows = LocalRows(np.empty((len(ids), 0)), record[Y])
        independent = entity is None and bool(record[INDEPENDENT].all())
        requested = {
            name.removeprefix(GROUP): Categories.of(
                np.where(pd.isna(values), _NOT_GIVEN, values)
            ).in_order()
            for name, values in record.items()
            if name.startswith(GROUP)
        }
        origins = Origins(None, entity, date_range(record[SERVED_AT]))
        sample = Sample(rows, None, entity, independent)
        by_level = completed({level: outcomes}, judge)
        return cls(Evaluation(judge, sample, origins, requested, by_level, record[Y], ids, ids))

    @property
    def plot_kinds(self) -> Sequence[str]:  # type: ignore[override]
        return [kind for kind in super().plot_kinds if kind not in self.predictor.plots()]

    def evidence(self, batch_id: str | None = None) -> Evidence:
        """Its losses, in which a row is known by its outcome."""
        found = Evidence.of(self.evaluation)
        table = found.table.assign(keys=found.table["prints"])
        # Rows of calls without that grouping are in no group.
        for name in self.evaluation.requested:
            table[f"group/{name}"] = table[f"group/{name}"].mask(lambda own: own == _NOT_GIVEN)
        return Evidence(table, replace(found.terms, batch_id=batch_id))
