"""Adapters of models that predict several targets."""

import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.multioutput import MultiOutputRegressor, RegressorChain
from sklearn.neighbors import KNeighborsRegressor
from sklearn.tree import DecisionTreeRegressor

import mlflow_conformal as mc
from mlflow_conformal.inputs.table import Schema
from mlflow_conformal.models.adapters import as_model
from mlflow_conformal.models.base import Batch
from mlflow_conformal.models.training import Training
from mlflow_conformal.premises.seen import training_evidence

X = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)), columns=["a", "b", "c"])
Y = X[["b", "a"]].to_numpy()
TABLE = Schema.of(X).read(X)


def bound(spec, width=2, names=None):
    model = as_model(spec)
    model.bind(X, ())
    model.n_outputs_, model.output_names_ = width, names
    return model


@pytest.mark.parametrize(
    "estimator", [Ridge(), RandomForestRegressor(5), MultiOutputRegressor(Ridge())], ids=repr
)
def test_estimators_give_a_matrix_also_out_of_sample(estimator):
    model = bound(estimator.fit(X, Y))
    np.testing.assert_allclose(Batch(TABLE, model).output, estimator.predict(X))
    assert Batch(TABLE.take(slice(0, 0)), model).output.shape == (0, 2)
    assert not as_model(estimator).has_votes
    errors = np.abs(Y - Training.seen_by(model, TABLE, Y, 0).batch.output)
    assert errors.shape == Y.shape
    assert errors.mean() > np.abs(Y - estimator.predict(X)).mean()


def test_a_uri_gives_a_matrix(tmp_path):
    ridge = Ridge().fit(X, Y)
    mlflow.sklearn.save_model(ridge, tmp_path / "model", pip_requirements=[])
    np.testing.assert_allclose(Batch(TABLE, bound(tmp_path / "model")).output, ridge.predict(X))


@pytest.mark.parametrize(
    ("spec", "names"),
    [
        (mc.Column(["b", "a"]), ["y1", "y2"]),
        (lambda rows: rows[["b", "a"]], None),
        (lambda rows: rows[["a", "b"]], ["b", "a"]),
    ],
)
def test_columns_are_matched_by_name_or_else_by_position(spec, names):
    np.testing.assert_array_equal(Batch(TABLE, bound(spec, names=names)).output, Y)


def test_one_output_is_a_matrix_if_asked():
    forest = RandomForestRegressor(5).fit(X, Y[:, 0])
    np.testing.assert_allclose(Batch(TABLE, bound(forest, 1)).output, forest.predict(X)[:, None])


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (RandomForestRegressor(5).fit(X, Y[:, 0]), r"shape \(60,\), but y has 2 columns"),
        (lambda rows: rows, "columns 'a', 'b', 'c', and y has 2"),
        (lambda rows: Y * [1, np.nan], "missing or infinite in 60 rows"),
    ],
)
def test_other_answers_are_refused(spec, message):
    with pytest.raises(mc.ConformalError, match=message):
        Batch(TABLE, bound(spec)).read(None)


@pytest.mark.parametrize(
    "estimator",
    [
        RandomForestRegressor(50),
        RandomForestRegressor(50, min_samples_leaf=3),
        KNeighborsRegressor(),
        MultiOutputRegressor(DecisionTreeRegressor()),
        RegressorChain(DecisionTreeRegressor(), order=[1, 0]),
    ],
    ids=repr,
)
def test_training_rows_show(estimator):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(1200, 3))
    y = (rows[:, :2] + rng.normal(size=(1200, 2))) * [1, 100]
    estimator.fit(rows[:600], y[:600])
    assert training_evidence(estimator, rows[:600], y[:600]).seen
    assert training_evidence(estimator, rows[600:], y[600:])[:2] == (True, False)
