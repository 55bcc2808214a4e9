"""Spark ML pipelines, whose pyfunc flavour gives only hard labels."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from mlflow_conformal.core.errors import ConformalError, suggestion
from mlflow_conformal.core.types import Estimator
from mlflow_conformal.inputs.table import Table, as_dense
from mlflow_conformal.models.runners.base import Columns, Runner
from mlflow_conformal.models.signatures import as_declared

_ROW = "_mlflow_conformal_row"


def _stages(model: Estimator) -> Iterator[Estimator]:
    """The stages that transform, through nested pipelines and searches."""
    if hasattr(model, "bestModel"):
        yield from _stages(model.bestModel)
    elif hasattr(model, "stages"):
        for stage in model.stages:
            yield from _stages(stage)
    else:
        yield model


def _param(stage: Estimator, name: str) -> Any:
    return stage.getOrDefault(name) if stage.hasParam(name) and stage.isDefined(name) else None


class SparkRunner(Runner):
    """Reads the last model's probabilities, or else its margins, or else its prediction."""

    flavor = "spark"

    @staticmethod
    def takes(model: Estimator) -> bool:
        module = type(model).__module__
        return module.startswith("pyspark.ml.") and not module.startswith("pyspark.ml.connect")

    @property
    def picklable(self) -> bool:
        return False

    @property
    def _final(self) -> Estimator:
        stages = list(_stages(self.model))
        return next((one for one in stages[::-1] if _param(one, "predictionCol")), stages[-1])

    def answer(self, table: Table, columns: Columns) -> dict[str, Any]:
        from pyspark.ml.functions import vector_to_array
        from pyspark.ml.linalg import VectorUDT

        frame = self.model.transform(self._frame(table, columns))
        wanted = self._wanted(frame.columns)
        vectors = {
            key for key, name in wanted.items() if frame.schema[name].dataType == VectorUDT()
        }
        cells = [frame[f"`{name}`"] for name in wanted.values()]
        cells = [
            vector_to_array(c) if k in vectors else c for k, c in zip(wanted, cells, strict=True)
        ]
        rows = sorted(frame.select(_ROW, *cells).collect(), key=lambda row: row[0])
        if len(rows) != len(table):
            raise ConformalError(
                f"The Spark model answered {len(rows):,} of {len(table):,} rows. Each needs an "
                "answer: set its stages' handleInvalid to 'keep' in place of 'skip'."
            )
        outputs = {key: np.array([row[i] for row in rows]) for i, key in enumerate(wanted, 1)}
        labels = self._labels()
        return {
            # An indexer that keeps invalid labels adds a class that no row has.
            key: pd.DataFrame(values[:, : len(labels)], columns=labels)
            if labels and key in vectors
            else values
            for key, values in outputs.items()
        }

    def _frame(self, table: Table, columns: Columns) -> Any:
        """The rows in Spark, numbered, with arrays as vectors."""
        from pyspark.ml.functions import array_to_vector
        from pyspark.sql import SparkSession

        data = as_declared(table.data(columns), self.inputs)
        if not isinstance(data, pd.DataFrame):
            name = _param(next(_stages(self.model)), "inputCol") or _param(
                self._final, "featuresCol"
            )
            data = pd.DataFrame({name: list(as_dense(data))})
        vectors = [name for name in data if isinstance(data[name].iloc[0], np.ndarray)]
        # Said outright, since Spark can infer no type from a missing text.
        texts = {name: "string" for name, kind in table.schema.types.items() if kind.textual}
        data = data.astype({name: texts[name] for name in data if name in texts})
        data = data.assign(
            **{name: [c.astype(float).tolist() for c in data[name]] for name in vectors}
        )
        data = data.reset_index(drop=True).assign(**{_ROW: np.arange(len(data))})
        spark = SparkSession.builder.getOrCreate()
        frame = spark.createDataFrame(data)
        return frame.withColumns({name: array_to_vector(frame[f"`{name}`"]) for name in vectors})

    def _wanted(self, present: list[str]) -> dict[str, str]:
        """The columns to fetch, under the names by which a `Selection` finds them."""
        names = self.selection.columns
        if names and all(name in present for name in names):
            return {str(name): str(name) for name in names}
        usual = {"probability": "probabilityCol", "logits": "rawPredictionCol"}
        for key, param in (usual | {"prediction": "predictionCol"}).items():
            if not names and (name := _param(self._final, param)) in present:
                return {key: name}
        raise ConformalError(
            "Name the Spark model's output with Output(model, column=…). "
            + suggestion(self.selection.column, [name for name in present if name != _ROW])
        )

    def _labels(self) -> list[str] | None:
        """The classes in the model's order, if the pipeline indexes its label or spells it out."""
        label, prediction = (_param(self._final, name) for name in ("labelCol", "predictionCol"))
        for stage in _stages(self.model):
            outputs = _param(stage, "outputCols") or [_param(stage, "outputCol")]
            if label in outputs and hasattr(stage, "labelsArray"):
                return list(stage.labelsArray[outputs.index(label)])
            if _param(stage, "inputCol") == prediction and _param(stage, "labels"):
                return list(_param(stage, "labels"))
        return None
