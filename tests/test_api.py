"""The public names: their docstrings, their examples, and scikit-learn's conventions."""

import doctest
import importlib
import inspect
import pkgutil
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.utils.estimator_checks import parametrize_with_checks

import mlflow_conformal as mc

DOCS = Path(__file__).parents[1] / "docs"
PUBLIC = sorted(set(mc.__all__) - {"__version__"})
MODULES = [one.name for one in pkgutil.walk_packages(mc.__path__, f"{mc.__name__}.")]


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith(mc.__name__)


def assert_documented(function, text):
    signature = inspect.signature(function)
    listed = re.findall(r"^([\w*, ]+?)(?: : .*)?$", text.partition("---\n")[2], re.MULTILINE)
    listed = {name.strip(" *") for line in listed for name in line.split(",")}
    assert signature.parameters.keys() - {"self", "cls"} <= listed, function
    if not inspect.isclass(function) and signature.return_annotation is not None:
        assert re.search(r"^(Returns|Yields)\n---", text, re.MULTILINE), function


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_parameters_returns_and_an_example(name):
    thing = getattr(mc, name)
    text = inspect.getdoc(thing)
    if inspect.isclass(thing) and issubclass(thing, Exception | str):
        assert text
        return
    assert "Examples\n--------\n>>> " in text
    is_result = "Attributes\n" in text or thing is mc.Distribution  # Users do not make these.
    if not is_result or "Parameters\n" in text:
        assert_documented(thing, text)


@pytest.mark.parametrize("name", [name for name in PUBLIC if inspect.isclass(getattr(mc, name))])
def test_public_methods_have_parameters_and_returns(name):
    from mlflow_conformal.signals.base import Signal

    cls = getattr(mc, name)
    for attribute, member in inspect.getmembers(cls, lambda m: is_ours(m) and callable(m)):
        # A signal's other methods are hooks that only the package calls.
        is_hook = issubclass(cls, Signal) and not (
            cls is mc.Difficulty and attribute in ("fit", "estimate")
        )
        if attribute[0] != "_" and not is_hook:
            assert_documented(member, inspect.getdoc(getattr(cls, attribute)) or "")


@pytest.mark.parametrize(
    "module",
    [name for name in MODULES if ">>> " in Path(importlib.util.find_spec(name).origin).read_text()],
)
def test_the_examples_run(module, request):
    module, runner, shared = importlib.import_module(module), doctest.DocTestRunner(), {}
    for example in doctest.DocTestParser().get_examples(mc.__doc__):
        exec(example.source, shared)
    for test in doctest.DocTestFinder().find(module, extraglobs=shared):
        if test.examples:
            store = request.getfixturevalue("store")
            for model in store.search_registered_models():
                store.delete_registered_model(model.name)
            shutil.rmtree("endpoint", ignore_errors=True)
            assert runner.run(test).failed == 0


@pytest.mark.parametrize(
    "predictor",
    [mc.ConformalRegressor(mc.Column("p")), mc.ConformalClassifier(mc.Column("p"))],
    ids=lambda predictor: predictor.task,
)
def test_a_predictors_public_attributes_are_documented(predictor):
    predictor.calibrate({"p": np.linspace(0, 1, 40)}, np.arange(40) // 20)
    inherited = {name for cls in type(predictor).__mro__ if not is_ours(cls) for name in dir(cls)}
    public = {
        name for name in dir(predictor) if not re.match(r"_|set_\w+_request", name)
    } - inherited
    for name in public - predictor.get_params(deep=False).keys() - {"task", "calibration_"}:
        assert inspect.getdoc(getattr(type(predictor), name)), name


def test_the_api_page_is_that_of_the_docstrings():
    page = runpy.run_path(str(DOCS / "write_api.py"))["page"]()
    assert all(f"### `{name}" in page for name in PUBLIC)
    assert (DOCS / "api.md").read_text(encoding="utf-8") == page, "Run `make docs`."


OWN_WORDS = "The input is refused, but in this package's words and not in scikit-learn's."
EXPECTED_FAILURES = {
    "check_n_features_in_after_fitting": OWN_WORDS,
    "check_complex_data": OWN_WORDS,
    "check_fit2d_predict1d": OWN_WORDS,
    "check_requires_y_none": OWN_WORDS,
    "check_dtype_object": "A model's TypeError becomes a ConformalError, which is a ValueError.",
    "check_supervised_y_2d": "A y of one column is read as a vector, without a warning.",
}


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks(
    [
        mc.ConformalRegressor(Ridge(alpha=0.01), cv=3),
        mc.ConformalClassifier(LogisticRegression(), cv=3),
    ],
    expected_failed_checks=lambda _: EXPECTED_FAILURES,
)
def test_predictors_follow_scikit_learn(estimator, check):
    check(estimator)
