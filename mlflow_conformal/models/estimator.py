"""scikit-learn-style estimators and Pipelines."""

import sys
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from mlflow_conformal.core.arrays import Array
from mlflow_conformal.core.categories import Categories, positions, spell
from mlflow_conformal.core.errors import ConformalError, blaming, listing
from mlflow_conformal.core.table import Table, take
from mlflow_conformal.core.threads import across_cores
from mlflow_conformal.models.base import Batch, Model, Results
from mlflow_conformal.models.forest import fast_forest
from mlflow_conformal.models.names import feature_names, matching
from mlflow_conformal.models.votes import Summary, Votes

_LIBRARIES = ("sklearn.", "lightgbm.sk", "xgboost.sk")
_VOTES_A_PIECE = 2_500_000
_VOTES_A_THREAD = 20_000


def is_fitted(estimator: Any) -> bool:
    """False only for an estimator of scikit-learn's kind that says it is not fitted."""
    final = _split(estimator)[1]
    if not type(final).__module__.startswith(_LIBRARIES):
        return True
    try:
        check_is_fitted(final)
    except NotFittedError:
        return False
    return True


def _learnt(step: Any) -> list[Any]:
    """The objects that fitting replaces. A user's own class may change others as it predicts."""
    state, ours = getattr(step, "__dict__", {}), type(step).__module__.startswith(_LIBRARIES)
    names = [name for name in state if name.endswith("_")] if ours else ["coef_", "estimators_"]
    found = [state.get(name) for name in (*names, "_Booster", "_predictors")]
    # A warm start adds to a list in place.
    return found + [value[-1] for value in found if isinstance(value, list) and value]


def _same(now: Any, then: Any) -> bool:
    # Pickling, as Spark does, keeps objects shared but not numbers.
    return now is then or (isinstance(now, int | float) and repr(now) == repr(then))


def _split(estimator: Any) -> tuple[list[Any], Any]:
    """The transformers of a plain Pipeline, and its last step."""
    if type(estimator) is FrozenEstimator:
        return _split(estimator.estimator)
    if type(estimator) is not Pipeline:
        return [], estimator
    *head, last = [step for _, step in estimator.steps]
    more, final = _split(last)
    return [step for step in head if step not in (None, "passthrough")] + more, final


class EstimatorModel(Model, kind="estimator_model"):
    """Anything with ``predict`` or ``predict_proba``.

    Attributes
    ----------
    names_
        The column names that the estimator wants, if it was fitted on a frame.
    """

    _watched: Sequence[tuple[Any, list[Any]]] = ()

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator

    @staticmethod
    def bound(estimator: Any, data: Any, classes: Array | None = None) -> "EstimatorModel":
        """A fitted estimator, ready for rows like ``data``."""
        model = EstimatorModel(estimator)
        model.classes_ = classes
        model.bind(data, ())
        return model

    def bind(self, data: Any, spare: Sequence[Any]) -> None:
        if not is_fitted(self.estimator):
            raise ConformalError(
                f"The {self.describe()} is not fitted. Fit it first, or pass cv= and call fit."
            )
        self.names_ = feature_names(self.estimator)
        if isinstance(data, pd.DataFrame):
            self.columns_ = self._choose(data.columns.tolist(), spare)
        self.prepare()

    def plan(self, data: Any, spare: Sequence[Any]) -> None:
        """Decide which columns copies are fitted on: all, but spare text needs a Pipeline.

        An estimator that was fitted before keeps the columns that it had.
        """
        if hasattr(self.estimator, "feature_names_in_") and is_fitted(self.estimator):
            self.bind(data, spare)
        elif isinstance(data, pd.DataFrame):
            usable = (
                data.columns if _split(self.estimator)[0] else data.select_dtypes("number").columns
            )
            self.columns_ = [name for name in data.columns if name in usable or name not in spare]

    def _choose(self, present: list[Any], spare: Sequence[Any]) -> list[Any]:
        if self.names_:
            return matching(self.names_, present)
        others = [name for name in present if name not in spare]
        return others if len(others) == getattr(self.estimator, "n_features_in_", -1) else present

    def prepare(self) -> None:
        self.head, self.final = _split(self.estimator)
        self.forest = fast_forest(self.final)
        self._watched = [(step, _learnt(step)) for step in (*self.head, self.final)]

    def refuse_changes(self) -> None:
        """Raise if the estimator was fitted again, since the scores no longer describe it."""
        if not all(all(map(_same, _learnt(step), then)) for step, then in self._watched):
            raise ConformalError(
                f"The {self.describe()} was fitted again after calibration, which voids the "
                "guarantee. Call calibrate again."
            )

    def state(self) -> dict[str, Any]:
        self.refuse_changes()
        return super().state()

    def describe(self) -> str:
        head, final = _split(self.estimator)
        return f"Pipeline ending in {type(final).__name__}" if head else type(final).__name__

    def identity(self) -> Hashable:
        self.refuse_changes()  # Another adapter's output is about to stand for this one's.
        return id(self.estimator)

    def find_classes(self, table: Table, labels: Array) -> Array:
        if hasattr(self.final, "classes_"):
            return np.asarray(self.final.classes_)
        return super().find_classes(table, labels)

    def _input(self, table: Table) -> Any:
        data = table.data(self.columns_)
        if isinstance(data, pd.DataFrame):
            # An estimator fitted on an array knows its width but no names.
            on_array = self.names_ is None and hasattr(self.estimator, "n_features_in_")
            return data.to_numpy() if on_array else data
        if self.names_ and isinstance(data, np.ndarray) and data.shape[1:] == (len(self.names_),):
            return pd.DataFrame(data, columns=self.names_).infer_objects()
        return data

    def features(self, table: Table) -> Any:
        if not self.head:
            return super().features(table)
        data = self._input(table)
        for step in self.head:
            data = step.transform(data)
        return data.to_pandas() if hasattr(data, "to_pandas") else data

    def _final_input(self, batch: Batch) -> Any:
        return batch.features if self.head else self._input(batch.table)

    def predict(self, batch: Batch) -> Any:
        X, final = self._final_input(batch), self.final
        classifies = hasattr(final, "classes_")
        if self.classes_ is None and classifies:
            raise ConformalError(f"{self.describe()} is a classifier. Use ConformalClassifier.")
        if self.classes_ is not None and hasattr(final, "predict_proba"):
            return self._in_order(final.predict_proba(X))
        if classifies and hasattr(final, "decision_function"):
            margins = final.decision_function(X)
            both = np.stack([-margins, margins], axis=1) / 2 if margins.ndim == 1 else margins
            return self._in_order(special.softmax(both, axis=1))
        # XGBoost's own Booster takes arrays only through inplace_predict.
        return final.inplace_predict(X) if hasattr(final, "inplace_predict") else final.predict(X)

    def _in_order(self, probabilities: Any) -> Any:
        """Put the estimator's columns under ``classes_``, of which it may know only some."""
        own = getattr(self.final, "classes_", None)
        if own is None or self.classes_ is None or np.array_equal(own, self.classes_):
            return probabilities
        places = Categories.of(np.asarray(own)).among(positions(list(map(spell, self.classes_))))
        if (places < 0).any():
            raise ConformalError(f"classes lacks the model's {listing(own[places < 0].tolist())}.")
        ordered = np.zeros((len(probabilities), len(self.classes_)))
        ordered[:, places] = probabilities
        return ordered

    @property
    def has_votes(self) -> bool:
        final = _split(self.estimator)[1]  # It may be asked before ``bind``.
        members = getattr(final, "estimators_", None)
        library = sys.modules.get("sklearn.ensemble")
        stacked = library and isinstance(final, library.StackingClassifier)
        return isinstance(members, list) and len(members) > 1 and not stacked

    def run(
        self, batch: Batch, summaries: Sequence[Summary], silent: Array | None = None
    ) -> Results:
        """The output and summaries; without the ``silent`` (members, rows) votes, if given."""
        self.refuse_changes()
        fast = self.forest is not None and hasattr(self.final, "classes_") != (
            self.classes_ is None
        )
        if not fast and not (self.has_votes and (summaries or silent is not None)):
            return super().run(batch, summaries)
        if len(batch) == 0:
            return super().run(batch, ()) | {one: one(Votes.none()) for one in summaries}
        with blaming("The model"):
            results = self._poll(batch, summaries, silent)
        if not fast and silent is None:
            return results | super().run(batch, ())  # Its members' mean need not be its answer.
        mean = results[None]
        return results | {None: mean[:, 0] if self.classes_ is None else self._in_order(mean)}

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

    def _ask_members(self, X: Any) -> Votes:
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

    def refit(self, table: Table, y: Array) -> "EstimatorModel":
        """The same estimator, fitted anew on other rows. For a classifier ``y`` holds codes."""
        if type(self.estimator) is FrozenEstimator:
            raise ConformalError("A FrozenEstimator cannot be fitted on folds. Unwrap it.")
        data = table.data(self.columns_)
        with blaming(f"Fitting a copy of the {self.describe()}"):
            fitted = clone(self.estimator).fit(
                data, y if self.classes_ is None else self.classes_[y]
            )
        return EstimatorModel.bound(fitted, data, self.classes_)
