"""scikit-learn-style estimators and Pipelines."""

import sys
from collections.abc import Mapping, Sequence
from copy import copy
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from mlflow_conformal.core.categories import Categories, positions, spell
from mlflow_conformal.core.errors import ConformalError, as_conformal_error, listing
from mlflow_conformal.core.threads import across_cores
from mlflow_conformal.core.types import Array, ColumnName, Estimator, TableLike
from mlflow_conformal.inputs.table import Table, take
from mlflow_conformal.models.base import Batch, Model, Results
from mlflow_conformal.models.classes import (
    ClassOutput,
    backwards_class,
    could_be_labels,
    labels_only,
    scale_of,
)
from mlflow_conformal.models.fast.path import Original
from mlflow_conformal.models.forest import fast_forest
from mlflow_conformal.models.libraries import (
    LIBRARIES,
    booster_answer,
    booster_prediction_type,
    is_fitted,
    is_pairwise,
    own_classes,
    predicts_likeliest,
    predicts_several,
    reads_text,
    split_pipeline,
    unfitted_copy,
)
from mlflow_conformal.models.names import feature_names, matching, text_column
from mlflow_conformal.models.votes import Summary, Votes

_VOTES_A_PIECE = 2_500_000
_VOTES_A_THREAD = 20_000


class EstimatorModel(Model, kind="estimator_model"):
    """Anything with ``predict`` or ``predict_proba``.

    Attributes
    ----------
    names_
        The column names that the estimator wants, if it was fitted on a frame.
    opens_searches_
        Whether a search's best Pipeline is taken apart, so that signals see its features.
    decides_
        Whether a classifier's labels may be other than the likeliest ones.
    kernel_columns_
        For a precomputed kernel, the columns of the rows that this copy was fitted on.
    """

    names_: list[str] | None = None
    opens_searches_ = decides_ = False
    kernel_columns_: Array | None = None

    def __init__(self, estimator: Estimator) -> None:
        self.estimator = estimator

    @staticmethod
    def bound(
        estimator: Estimator, data: TableLike, classes: Array | None = None
    ) -> "EstimatorModel":
        """A fitted estimator, ready for rows like ``data``."""
        model = EstimatorModel(estimator)
        model.classes_ = classes
        model.bind(data, ())
        return model

    def bind(self, data: TableLike, spare: Sequence[ColumnName]) -> None:
        if not is_fitted(self.estimator):
            raise ConformalError(
                f"The {self.describe()} is not fitted. Fit it first, or pass cv= and call fit."
            )
        self.names_, self.opens_searches_ = feature_names(self.estimator), True
        if isinstance(data, pd.DataFrame):
            self.columns_ = self._choose(data, spare)
        self.fast = None  # Scores come from the model itself.
        self._take_apart()
        self.watch()

    def plan(self, data: TableLike, spare: Sequence[ColumnName]) -> None:
        """Decide which columns copies are fitted on: all, but spare text needs a Pipeline.

        An estimator that was fitted before keeps the columns that it had.
        """
        if self.selection_.kind is not None or self.selection_.column is not None:
            raise ConformalError("cv= fits copies to y itself, so it excludes an Output's choices.")
        head = split_pipeline(self.estimator)[0]
        if is_fitted(self.estimator) and feature_names(self.estimator):
            self.bind(data, spare)
        elif isinstance(data, pd.DataFrame) and reads_text(head):
            self.columns_ = self._choose(data, spare)
        elif isinstance(data, pd.DataFrame):
            usable = [name for name in data if head or data[name].dtype.kind in "fiu"]
            self.columns_ = [name for name in data.columns if name in usable or name not in spare]

    def _choose(self, data: pd.DataFrame, spare: Sequence[ColumnName]) -> list[Any]:
        present = data.columns.tolist()
        if self.names_:
            return matching(self.names_, present)
        if reads_text(split_pipeline(self.estimator)[0]):
            return text_column(data, spare, self.describe())
        others = [name for name in present if name not in spare]
        return others if len(others) == getattr(self.estimator, "n_features_in_", -1) else present

    def _prepare(self) -> None:
        self._take_apart()
        self.speed_up()
        self.watch()

    def _original(self) -> Original:
        ask = partial(booster_answer, self.final)
        return Original(self.columns_, self.input, self.head, self.final, ask)

    def _take_apart(self) -> None:
        self.head, self.final = split_pipeline(self.estimator, self.opens_searches_)
        self.forest = fast_forest(self.final)
        self._own_classes, self._reads_text = own_classes(self.final), reads_text(self.head)
        self._prediction_type = booster_prediction_type(self.final)

    @property
    def borrowed(self) -> Estimator:
        return self.estimator

    def native(self) -> Estimator:
        return self.estimator

    def _present_output(self, table: Table) -> Array:
        self._take_apart()
        if self.fast and not self.fast.describes([*self.head, self.final]):
            self.speed_up()
        return super()._present_output(table)

    def _refuse_misplaced_answers(self, table: Table) -> None:
        if not type(self.final).__module__.startswith(LIBRARIES):
            super()._refuse_misplaced_answers(table)

    def describe(self) -> str:
        head, final = split_pipeline(self.estimator, searches=False)
        return f"Pipeline ending in {type(final).__name__}" if head else type(final).__name__

    def bind_classes(self, table: Table, labels: Array, declared: Array | None) -> None:
        if self._own_classes is None:
            super().bind_classes(table, labels, declared)
            return
        if self.selection_.column is not None or self.selection_.kind not in (
            None,
            "probabilities",
        ):
            raise ConformalError(
                f"The {self.describe()} says what its output is. Drop the Output's kind and column."
            )
        self.classes_ = self._own_classes if declared is None else declared
        self.output_ = ClassOutput(source="model")
        if self.forest is not None:
            return
        batch = Batch(self.sample(table), self)
        with as_conformal_error("The model"):
            output = self.predict(batch)
        if not hasattr(self.final, "predict_proba") and could_be_labels(output):
            raise labels_only()
        self.output_.scale = scale_of(output)
        if not predicts_likeliest(self.final) and hasattr(self.final, "predict"):
            self._compare_with_labels(batch)

    def _compare_with_labels(self, batch: Batch) -> None:
        """Use the estimator's own labels, and refuse a reading of its scores that they refute."""
        assert self.classes_ is not None
        codes = self._predicted_codes(batch)
        self.decides_ = len(codes) == len(batch) and bool((codes >= 0).all())
        if self.decides_ and (code := backwards_class(batch.output, codes)) is not None:
            raise ConformalError(
                f"The {self.describe()} predicts {self.classes_.tolist()[code]!r} where its score "
                "for that class is low, so its scores are not in the order of its classes_. Pass "
                "a function that gives the probabilities, and classes=[…] in their order."
            )

    def _predicted_codes(self, batch: Batch) -> Array:
        with as_conformal_error("The model"):
            return self._codes_of(np.ravel(self.final.predict(self._final_input(batch))))

    def _codes_of(self, labels: Array) -> Array:
        assert self.classes_ is not None
        return Categories.of(labels).among(positions([spell(label) for label in self.classes_]))

    def own_labels(self, table: Table) -> Array | None:
        return self._predicted_codes(Batch(table, self)) if self.decides_ and len(table) else None

    def input(self, table: Table) -> TableLike:
        data = table.data(self.columns_)
        if self._reads_text and np.ndim(data) == 2:
            return np.asarray(data, object)[:, 0]
        if self.kernel_columns_ is not None:
            return table.numbers(self.columns_)[:, self.kernel_columns_]
        if isinstance(data, pd.DataFrame):
            # An estimator fitted on an array knows its width but no names.
            on_array = self.names_ is None and hasattr(self.estimator, "n_features_in_")
            return data.to_numpy() if on_array else data
        if self.names_ and isinstance(data, np.ndarray) and data.shape[1:] == (len(self.names_),):
            return pd.DataFrame(data, columns=self.names_).infer_objects()
        return data

    def features(self, table: Table) -> TableLike:
        if not self.head:
            return super().features(table)
        data = self.fast.features(table) if self.fast else None
        if data is None:
            data = self._original().transform(self.input(table), slice(None))
        return data.to_pandas() if hasattr(data, "to_pandas") else data

    def _final_input(self, batch: Batch) -> TableLike:
        return batch.features if self.head else self.input(batch.table)

    def call(self, batch: Batch) -> TableLike:
        final, classifies = self.final, self._own_classes is not None
        if self.classes_ is None and classifies:
            raise ConformalError(f"{self.describe()} is a classifier. Use ConformalClassifier.")
        if self.fast:
            output = self.fast.answer(batch.table, batch.features if self.head else None)
            if output is not None:
                return self._in_order(output)
        X = self._final_input(batch)
        if self.classes_ is not None and hasattr(final, "predict_proba"):
            return self._in_order(final.predict_proba(X))
        if classifies and hasattr(final, "decision_function"):
            if getattr(final, "decision_function_shape", None) == "ovo":  # A column for each pair.
                final = copy(final).set_params(decision_function_shape="ovr")
            margins = final.decision_function(X)
            both = np.stack([-margins, margins], axis=1) / 2 if margins.ndim == 1 else margins
            return self._in_order(special.softmax(both, axis=1))
        if self._prediction_type:
            return booster_answer(final, X, self._prediction_type)
        return final.predict(X)

    def _in_order(self, probabilities: TableLike) -> TableLike:
        """Put the estimator's columns under ``classes_``, of which it may know only some."""
        own = self._own_classes
        if own is None or self.classes_ is None or np.array_equal(own, self.classes_):
            return probabilities
        places = self._codes_of(own)
        if (places < 0).any():
            raise ConformalError(f"classes lacks the model's {listing(own[places < 0].tolist())}.")
        ordered = np.zeros((len(probabilities), len(self.classes_)))
        ordered[:, places] = probabilities
        return ordered

    @property
    def has_votes(self) -> bool:
        final = split_pipeline(self.estimator)[1]  # It may be asked before ``bind``.
        if self.n_outputs_ is not None or predicts_several(final):
            return False
        members = getattr(final, "estimators_", None)
        library = sys.modules.get("sklearn.ensemble")
        stacked = library and isinstance(final, library.StackingClassifier)
        return isinstance(members, list) and len(members) > 1 and not stacked

    def _run(
        self, batch: Batch, summaries: Sequence[Summary], silent: Array | None = None
    ) -> Results:
        same_task = (self._own_classes is None) == (self.classes_ is None)
        plain = self.n_outputs_ is None and self.selection_.kind != "logits"
        fast = self.forest is not None and same_task and plain
        if not fast and not ((summaries or silent is not None) and self.has_votes):
            return super()._run(batch, summaries)
        if len(batch) == 0:
            return super()._run(batch, ()) | {one: one(Votes.none()) for one in summaries}
        with as_conformal_error("The model"):
            results = self._poll(batch, summaries, silent)
        if not fast and silent is None:
            return results | super()._run(batch, ())  # Its members' mean need not be its answer.
        mean = results[None]
        return results | {None: mean[:, 0] if self.classes_ is None else self._in_order(mean)}

    def run_out_of_bag(
        self, batch: Batch, summaries: Sequence[Summary], in_bag: Array | None
    ) -> Results:
        """Like ``run``, but a member has no vote on the rows that ``in_bag`` marks for it."""
        return self._run(batch, summaries, in_bag)

    def _poll(self, batch: Batch, summaries: Sequence[Summary], silent: Array | None) -> Results:
        forest, members = self.forest, len(self.final.estimators_)
        X = forest.matrix(batch.features) if forest else self._final_input(batch)

        def work(rows: slice) -> list[Array]:
            votes = forest.votes(X[rows]) if forest else self._ask_members(take(X, rows))
            votes = votes if silent is None else votes.without(silent[:, rows])
            return [votes.mean, *(summary(votes) for summary in summaries)]

        width = forest.width if forest else members * len(getattr(self.final, "classes_", [0]))
        # Only our own walker is known to be safe on threads.
        least = _VOTES_A_THREAD // members if forest else len(batch)
        parts = across_cores(work, len(batch), least, _VOTES_A_PIECE // max(members, width))
        keys: list[Summary | None] = [None, *summaries]
        return dict(zip(keys, map(np.concatenate, zip(*parts, strict=True)), strict=True))

    def _ask_members(self, X: TableLike) -> Votes:
        members = self.final.estimators_
        subsets = getattr(self.final, "estimators_features_", [None] * len(members))
        plain = X.to_numpy() if isinstance(X, pd.DataFrame) else X
        outputs = []
        for member, subset in zip(members, subsets, strict=True):
            rows = X if hasattr(member, "feature_names_in_") else plain
            rows = rows if subset is None else plain[:, subset]
            if self.classes_ is None:
                outputs.append(member.predict(rows))
            else:
                known = member.predict_proba(rows)
                outputs.append(np.zeros((len(known), len(self.final.classes_))))
                whole = known.shape == outputs[-1].shape
                outputs[-1][:, slice(None) if whole else member.classes_.astype(int)] = known
        return Votes.of(outputs)

    def unfitted(self) -> Estimator:
        """A copy of the estimator to fit."""
        return unfitted_copy(self.estimator)

    def refit(
        self, table: Table, y: Array, rows: Array, params: Mapping[str, object] | None = None
    ) -> "EstimatorModel":
        """The same estimator, fitted anew on some ``rows``. For a classifier ``y`` holds codes.

        Those ``params`` of its ``fit`` that have a value for each row are cut to these rows.
        """
        estimator, own = self.unfitted(), table.take(rows)
        X = own.data(self.columns_)
        kernel_columns = rows if is_pairwise(estimator) else None
        if kernel_columns is not None:
            X = own.numbers(self.columns_)[:, kernel_columns]
        elif reads_text(split_pipeline(estimator)[0]) and np.ndim(X) == 2:
            X = np.asarray(X, object)[:, 0]
        cut = {
            name: np.asarray(value)[rows] if _has_length(value, len(table)) else value
            for name, value in (params or {}).items()
        }
        with as_conformal_error(f"Fitting a copy of the {self.describe()}"):
            estimator.fit(X, y[rows] if self.classes_ is None else self.classes_[y[rows]], **cut)
        model = EstimatorModel.bound(estimator, X)
        model.columns_, model.kernel_columns_ = model.columns_ or self.columns_, kernel_columns
        if self.n_outputs_ is not None:
            model.n_outputs_, model.output_names_ = self.n_outputs_, self.output_names_
        if self.classes_ is not None:
            model.bind_classes(own, self.classes_, self.classes_)
        return model


def _has_length(value: Any, rows: int) -> bool:
    return isinstance(value, list | np.ndarray | pd.Series) and len(value) == rows
