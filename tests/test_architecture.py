"""The direction of imports, and what each entry point loads."""

import ast
import re
import subprocess
import sys
import tomllib
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
import yaml

import mlflow_conformal as mc

PACKAGE = Path(mc.__file__).parent
ROOT = Path(__file__).parents[1]
LAYERS = [
    "core",
    "inputs",
    "ranking",
    "shipping",
    "models",
    "learners",
    "signals",
    "premises",
    "predictors",
    "tasks",
    "online",
    "evaluation",
    "storage",
    "files",
    "flavor",
    "lifecycle",
    "endpoint",
    "cli",
]


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_each_package_imports_only_from_those_before_it():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LAYERS)
    for path in PACKAGE.glob("*/*.py"):
        tree, layer = ast.parse(path.read_text()), LAYERS.index(path.parent.name)
        for top, *rest in (name.split(".") for name in imports(ast.walk(tree))):
            assert top != "mlflow_conformal" or LAYERS.index(rest[0]) <= layer, path
            assert top != "mlflow" or not any(part.startswith("_") for part in rest), path
        assert layer >= LAYERS.index("flavor") or not any(
            n.split(".")[0] == "mlflow" for n in imports(tree.body)
        ), path


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import mlflow_conformal", "numpy mlflow"),
        ("import mlflow_conformal.cli.main", "numpy mlflow"),
        (
            "import mlflow_conformal as mc; X = {'h': range(40)}\n"
            "cp = mc.ConformalRegressor(mc.Column('h')).calibrate(X, range(40))\n"
            "repr(mc.evaluate(cp, X, [0] * 40))",
            "mlflow matplotlib numba",
        ),
    ],
    ids=["import", "help", "report"],
)
def test_heavy_libraries_load_only_when_needed(code, absent):
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"], text=True
    )
    assert set(absent.split()).isdisjoint(loaded.split())


def test_no_modules_import_each_other():
    graph = {}
    for path in PACKAGE.glob("*/**/*.py"):
        names = imports(ast.walk(ast.parse(path.read_text())))
        module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        graph[module] = {one for name in names for one in (name, name.rpartition(".")[0])}
    graph["mlflow_conformal.shipping.loaded"].remove("mlflow_conformal.shipping.code")  # A type.
    assert list(TopologicalSorter(graph).static_order())


def test_only_tasks_know_which_tasks_there_are():
    names = {"ConformalRegressor", "ConformalClassifier", "regression", "classification"}
    # These make a predictor of a fixed task, list the tasks' names, or read an old format.
    makers = {"cli/demo.py", "cli/main.py", "online/stream.py", "storage/migrations.py"}
    for path in PACKAGE.glob("*/*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        if path.parent.name != "tasks":
            used = {getattr(node, "id", None) or getattr(node, "value", 0) for node in nodes}
            assert path.relative_to(PACKAGE).as_posix() in makers or not used & names, path
        asked = [n for n in nodes if isinstance(n, ast.Compare | ast.Match)]
        assert not [n for n in asked if re.search(r"\btask [=!]= ", ast.unparse(n))], path


def test_conda_installs_what_the_package_needs():
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert yaml.safe_load((ROOT / "conda.yaml").read_text())["dependencies"][-1]["pip"] == needed
