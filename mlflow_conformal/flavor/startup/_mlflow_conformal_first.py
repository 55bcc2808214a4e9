"""Make the installed mlflow_conformal win over the copy that each saved model carries.

MLflow puts a model's ``code`` folder first on ``sys.path`` before it imports anything of ours, so
only a hook that is already in place can help. The ``.pth`` file beside this module runs it at each
start of Python; it must import nothing that takes time.
"""

import sys

_PACKAGE = "mlflow_conformal"


class InstalledFirst:
    """Finds this package as Python would if no model's folder were on ``sys.path``."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> object:
        if name != _PACKAGE:
            return None
        from importlib.machinery import PathFinder
        from pathlib import Path

        def is_in_a_model(entry: str) -> bool:
            return Path(entry).name == "code" and Path(entry).with_name("MLmodel").is_file()

        spec = PathFinder.find_spec(name, [entry for entry in sys.path if not is_in_a_model(entry)])
        return spec if spec and spec.origin else None  # Without an origin it is any empty folder.


def install() -> None:
    """Put the hook ahead of Python's own finders."""
    finders: list[object] = sys.meta_path  # type: ignore[assignment]
    if InstalledFirst not in finders:
        finders.insert(0, InstalledFirst)
