"""The text classification pipelines of transformers."""

import sys
import threading
from collections.abc import Sequence
from copy import copy
from typing import Any

import numpy as np
import pandas as pd

from mlflow_conformal.core.checks import refuse_rows
from mlflow_conformal.core.errors import ConformalError, listing
from mlflow_conformal.core.types import ColumnName, Estimator
from mlflow_conformal.inputs.table import Table
from mlflow_conformal.models.modules import evaluating
from mlflow_conformal.models.names import text_column
from mlflow_conformal.models.runners.base import Columns, Runner

_PAIR: list[ColumnName] = ["text", "text_pair"]
_TEXTS_AT_ONCE = 16
_tokenizing = threading.Lock()  # A fast tokenizer fails if two threads set its truncation.


class TextRunner(Runner):
    """Gives every class's score. Texts are cut to the length that the model reads."""

    flavor = "transformers"
    sample_rows = 16
    names_classes = True

    @staticmethod
    def takes(model: Estimator) -> bool:
        library = sys.modules.get("transformers.pipelines")
        return library is not None and isinstance(model, library.TextClassificationPipeline)

    @property
    def module(self) -> Estimator:
        return self.model.model

    def choices(self, data: pd.DataFrame, spare: Sequence[ColumnName]) -> Sequence[Columns]:
        if "text" in data:
            return [[name for name in _PAIR if name in data]]
        return [text_column(data, spare, "pipeline, without a column named 'text',")]

    def answer(self, table: Table, columns: Columns) -> pd.DataFrame:
        cells = np.asarray(table.data(columns), object).reshape(len(table), -1)
        if cells.shape[1] > len(_PAIR):
            raise ConformalError(
                f"The pipeline reads a text or a pair, not {cells.shape[1]} values a row."
            )
        is_text = np.vectorize(lambda cell: isinstance(cell, str))(cells)
        refuse_rows(~is_text, "The text is missing or no string", "Send a string in each row.")
        # Texts of like length need little padding.
        order = np.argsort([sum(map(len, row)) for row in cells], kind="stable")
        texts = [dict(zip(_PAIR, row, strict=False)) for row in cells[order]]
        pipeline = copy(self.model)
        pipeline.model = evaluating(self.module)
        with _tokenizing:
            replies = pipeline(texts, **self._settings())
        labels = [label for _, label in sorted(self.module.config.id2label.items())]
        if len(set(labels)) < len(labels):
            raise ConformalError(f"The model's id2label repeats a label: {listing(labels)}.")
        scores = [{one["label"]: one["score"] for one in replies[i]} for i in np.argsort(order)]
        return pd.DataFrame(scores, columns=labels)

    def _settings(self) -> dict[str, Any]:
        tokenizer = self.model.tokenizer
        settings: dict[str, Any] = {"truncation": True}
        positions = getattr(self.module.config, "max_position_embeddings", 0)
        if 0 < positions < tokenizer.model_max_length:  # The tokenizer does not know the limit.
            # RoBERTa's positions start after its padding index.
            embeddings = getattr(self.module.base_model, "embeddings", None)
            padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
            settings["max_length"] = positions - (0 if padding is None else padding + 1)
        pads = None not in (tokenizer.pad_token_id, self.module.config.pad_token_id)
        size = (self.selection.batch_size or _TEXTS_AT_ONCE) if pads else 1
        settings |= {name: value for name, value in self.options.items() if value}
        settings.pop("return_all_scores", None)
        return settings | {"top_k": None, "batch_size": size}
