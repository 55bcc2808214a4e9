"""Run the sections that are named, or all, and print Markdown tables."""

import argparse
import logging
import tempfile
import warnings
from contextlib import chdir
from importlib import import_module
from pathlib import Path

import mlflow

SECTIONS = [
    "ranking",
    "models",
    "deployed",
    "methods",
    "serving",
    "scale",
    "history",
    "endpoint",
    "probabilities",
    "soak",
]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}")
sections = parser.parse_args().sections or SECTIONS
if unknown := set(sections) - set(SECTIONS):
    parser.error(f"no section {', '.join(unknown)}")
modules = [import_module(f"benchmarks.{name}") for name in sections]
warnings.showwarning = lambda *_, **__: None
logging.disable(logging.WARNING)
with tempfile.TemporaryDirectory() as folder, chdir(folder):
    mlflow.set_tracking_uri(f"sqlite:///{Path(folder, 'mlflow.db')}")
    for name, module in zip(sections, modules, strict=True):
        print(f"\n## {name}\n", flush=True)
        module.run()
