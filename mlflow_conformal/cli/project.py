"""The entry points of ``MLproject``, which cannot leave a parameter out.

Each arrives as ``--name=value``. An empty one is dropped, as is a file left at its default, ``.``.
Without a table, ``calibrate`` and ``compare`` use scikit-learn's diabetes data.
"""

import sys
import tempfile
from pathlib import Path

from mlflow_conformal.cli.main import main

_POSITIONAL = ("--uri", "--name", "--data", "--labels")
_FILES = ("--data", "--test", "--train", "--variants")
_SWITCHES = (
    "--auto",
    "--dry-run",
    "--force",
    "--independent",
    "--renew",
    "--venn-abers",
    "--skip-unlabelled",
)


def arguments(given: list[str]) -> list[str]:
    """The command line that a project's parameters mean."""
    words = []
    for word in given:
        name, equals, value = word.partition("=")
        if not equals:
            words.append(word)
        elif name in _SWITCHES:
            words += [name] if value.lower() in ("true", "1", "yes") else []
        elif value and not (name in _FILES and Path(value).is_dir()):
            words.append(value if name in _POSITIONAL else word)
    return words


def run(command: str, data: str, *rest: str) -> None:
    """Run a command of the project."""
    with tempfile.TemporaryDirectory() as folder:
        words = arguments([data, *rest])
        if command in ("calibrate", "compare") and not arguments([data]) and "--target=" in rest:
            from sklearn.datasets import load_diabetes

            sample = Path(folder, "diabetes.csv")
            load_diabetes(as_frame=True, scaled=False).frame.to_csv(sample, index=False)
            words = [str(sample), "--target=target", *words]
        main([command, *words], prog_name="mlflow-conformal")


if __name__ == "__main__":
    run(*sys.argv[1:])
