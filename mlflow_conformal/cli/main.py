"""The commands and their options. Their work is imported only when one runs, so --help is quick."""

import logging
import os
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any

import click

from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.version import __version__

FAILED, BAD_INPUT, INCONCLUSIVE, INTERNAL_ERROR = 1, 2, 3, 4
DEFAULT_STORE = "sqlite:///mlflow.db"

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
Decorator = Callable[[Any], Any]


def _together(*decorators: Decorator) -> Decorator:
    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _separator(text: str) -> str:
    separator = text.replace(r"\t", "\t")
    if len(separator) != 1:
        raise ValueError(r"Give one character, or \t for a tab.")
    return separator


_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
_alias = click.option("--alias", default="champion", show_default=True, help="The alias to move.")
_groups = click.option(
    "--groups", multiple=True, metavar="COL", help="Also judge each value of this column."
)
_confidence = click.option("--confidence", type=float, help="The level.  [default: the model's]")
_file_options = _together(
    click.option("--encoding", help="Such as cp1252, if the file is not UTF-8 or UTF-16."),
    click.option("--separator", type=_separator, metavar="CHAR", help="[default: inferred]"),
    click.option(
        "--quotes/--no-quotes", default=None, help="Whether quotes enclose cells, if in doubt."
    ),
    click.option(
        "--header/--no-header",
        default=None,
        help="Whether a row names the columns. If not, they are 0, 1, …  [default: it must]",
    ),
    click.option("--decimal", type=click.Choice(".,"), help="The decimal mark, if ambiguous."),
    click.option("--date-format", metavar="FORMAT", help="Such as %d/%m/%Y, if ambiguous."),
    click.option("--sheet", help="The sheet of a workbook that has several."),
)
_skip_unlabelled = click.option(
    "--skip-unlabelled", is_flag=True, help="Skip the rows whose target is missing."
)
_related = _together(
    click.option("--entity", metavar="COL", help="The column of patients, shops or the like."),
    click.option("--independent", is_flag=True, help="Declare the rows independent."),
)
_dependence = _together(
    click.option("--time", metavar="COL", help="The column of time, if the rows follow time."),
    _related,
    click.option("--unseen", is_flag=True, help="Declare the rows new to the model."),
)
_known_target = click.option(
    "--target",
    multiple=True,
    metavar="COL",
    help="The label column, or each of several.  [default: that of calibrate]",
)
_labelled = _together(
    click.argument("uri"),
    click.argument("data", type=_FILE),
    _known_target,
    _skip_unlabelled,
    _dependence,
)
_workbench = _together(
    click.argument("data", type=_FILE),
    click.option(
        "--target",
        required=True,
        multiple=True,
        metavar="COL",
        help="The label column, or each of several.",
    ),
    click.option(
        "--model",
        metavar="URI",
        help="An MLflow model, or column:NAME,…  [default: train a forest]",
    ),
    click.option(
        "--output-kind",
        type=click.Choice(["probabilities", "logits", "values"]),
        help="What the model's numbers are.  [default: inferred]",
    ),
    click.option(
        "--batch-size", type=click.IntRange(1), help="The most rows that the model gets at once."
    ),
    click.option(
        "--output-column",
        multiple=True,
        metavar="NAME",
        help="The part of the model's answer to read, or one for each class or target.",
    ),
    click.option("--test", type=_FILE, help="Rows to evaluate on.  [default: hold out a quarter]"),
    click.option("--train", type=_FILE, help="The model's training rows."),
    click.option(
        "--task", type=click.Choice(["regression", "classification"]), help="[default: inferred]"
    ),
    click.option("--classes", metavar="A,B,…", help="The labels of the model's columns, in order."),
    _skip_unlabelled,
    _dependence,
    click.option("--drop", multiple=True, metavar="COL", help="Leave this column out."),
    click.option("--text", multiple=True, metavar="COL", help="Read this column as text."),
    click.option("--min", "low", type=float, help="The least possible target."),
    click.option("--max", "high", type=float, help="The greatest possible target."),
    _groups,
    click.option(
        "--seed",
        default=0,
        show_default=True,
        type=click.IntRange(0, 2**31),
        help="For splits and training.",
    ),
    click.option("--register", metavar="NAME", help="Register the result under this name."),
    click.option("--experiment", metavar="NAME", help="The MLflow experiment to log in."),
)


def _run(job: str, /, **options: Any) -> None:
    """Run ``module.function``, print its result, and exit with its status."""
    os.environ.setdefault("MLFLOW_TRACKING_URI", DEFAULT_STORE)
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    as_json, out = options.pop("as_json", False), sys.stdout
    # MLflow prints links on standard output, which is reserved for the result.
    with redirect_stdout(sys.stderr):
        from mlflow.exceptions import MlflowException

        from mlflow_conformal.cli.console import Console

        logging.getLogger("mlflow").setLevel(logging.WARNING)
        module, function = job.split(".")
        try:
            status = getattr(import_module(f"{__package__}.{module}"), function)(
                Console(out, as_json), **options
            )
        except BrokenPipeError:  # As with `| head`.
            raise
        except (ConformalError, MlflowException, OSError) as error:
            Console(out, as_json).error(str(error))
            status = BAD_INPUT
        except Exception:  # Python's own status, 1, would read as a failed gate.
            traceback.print_exc()
            status = INTERNAL_ERROR
    sys.exit(status or 0)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__)
def main() -> None:
    """Coverage guarantees for any MLflow model.

    Tables may be CSV or TSV (also compressed), Parquet, JSON or Excel. The store is
    sqlite:///mlflow.db unless MLFLOW_TRACKING_URI says otherwise.

    Exit status: 0 success or pass, 1 fail or alarm, 2 bad input, 3 inconclusive.
    """


@main.command()
def demo() -> None:
    """Calibrate, register and serve two small models."""
    _run("demo.demo")


@main.command()
@_workbench
@click.option(
    "--confidence",
    type=float,
    multiple=True,
    help="Levels to report; the first is served. With a rate, the chance that it holds.  "
    "[default: 0.9]",
)
@click.option(
    "--nonconformity",
    metavar="NAME",
    help="absolute, signed, relative, distribution, cqr, cqr_leaves or cqr_residuals; "
    "hinge, sharpened, margin, aps, raps, saps or top_k.",
)
@click.option(
    "--difficulty",
    metavar="NAME",
    help="knn, knn:distance, knn:residual, variance, model or column:NAME.",
)
@click.option(
    "--mondrian",
    multiple=True,
    metavar="SPEC",
    help="class, prediction:N, difficulty:N or column:NAME. Repeat it to cross them.",
)
@click.option(
    "--class-confidence",
    multiple=True,
    metavar="LABEL=LEVEL",
    help="Cover each class, and this one at a level of its own.",
)
@click.option(
    "--min-size", type=int, metavar="N", help="Pool the column's values that have fewer rows."
)
@click.option(
    "--quantile-models", nargs=2, metavar="LOW HIGH", help="For CQR: two URIs, or column:NAME."
)
@click.option(
    "--cv",
    metavar="SPEC",
    help="No calibration set: N folds, loo, oob, bootstrap:N or enbpi:BLOCK.",
)
@click.option("--weights", metavar="COL", help="A column of weights for covariate shift.")
@click.option("--shift", type=_FILE, help="Unlabelled target rows to learn such weights from.")
@click.option("--auto", is_flag=True, help="Choose the score, difficulty and categories.")
@click.option("--precision", type=float, help="Decide rows positive with at least this precision.")
@click.option("--recall", type=float, help="Keep at least this share of the positives.")
@click.option("--npv", type=float, help="Decide rows negative, at least this share rightly.")
@click.option("--accuracy", type=float, help="Decide rows with at least this accuracy.")
@click.option("--positive", metavar="LABEL", help="The positive class, unless it is 1 or true.")
@click.option("--venn-abers", is_flag=True, help="Give calibrated probabilities instead of sets.")
@click.option(
    "--threshold-column", metavar="COL", help="Serve per-row thresholds from this column."
)
@click.option("--quantile-column", metavar="COL", help="Serve per-row quantile levels likewise.")
@click.option("--plots/--no-plots", default=True, help="Whether to log figures.")
@_file_options
@_json
def calibrate(**options: object) -> None:
    """Calibrate a model on the table DATA, evaluate it, and log it."""
    _run("calibrating.calibrate", **options)


@main.command()
@_workbench
@click.option("--confidence", type=float, default=0.9, show_default=True, help="The level.")
@click.option(
    "--variant",
    multiple=True,
    metavar="SPEC",
    help="Such as difficulty=knn,mondrian=prediction:5; or a URI.",
)
@click.option("--variants", type=_FILE, help="A YAML or JSON file that maps names to variants.")
@_file_options
@_json
def compare(**options: object) -> None:
    """Rank several methods, or logged models, on the table DATA."""
    _run("calibrating.compare", **options)


@main.command()
@click.argument("uri")
@click.argument("data", type=_FILE)
@_confidence
@click.option(
    "--quantile", type=float, multiple=True, metavar="P", help="Add the threshold at this level."
)
@click.option(
    "--threshold",
    type=float,
    multiple=True,
    metavar="T",
    help="Add p-values for this target value.",
)
@click.option("--smoothing", is_flag=True, help="Break ties at random.")
@click.option("--param", multiple=True, metavar="NAME=VALUE", help="For a task of your own.")
@click.option("--keep", multiple=True, metavar="COL", help="Carry this column into the output.")
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A .csv, .tsv, .parquet or .jsonl file.  [default: print CSV]",
)
@_file_options
def predict(**options: object) -> None:
    """Answer each row of DATA with the model at URI."""
    _run("predicting.predict", **options)


@main.command()
@_labelled
@_alias
@_confidence
@_groups
@click.option(
    "--tolerance",
    type=float,
    help="How far coverage or a rate may fall short.  [default: half the error rate]",
)
@click.option(
    "--margin",
    default=0.05,
    show_default=True,
    help="How much less efficient than the holder it may be.",
)
@click.option(
    "--max-unbounded", default=0.02, show_default=True, help="The largest share of unbounded rows."
)
@click.option("--dry-run", is_flag=True, help="Decide, but change nothing.")
@_file_options
@_json
def promote(**options: object) -> None:
    """Move an alias to the version URI, if it passes the gate on DATA."""
    _run("operating.promote", **options)


@main.command()
@_labelled
@_confidence
@_groups
@click.option("--batch-id", help="A name for this batch.  [default: a hash of its rows]")
@_file_options
@_json
def check(**options: object) -> None:
    """Monitor the version URI with the labelled rows in DATA."""
    _run("operating.check", **options)


@main.command()
@_labelled
@click.option(
    "--window",
    type=int,
    metavar="N",
    help="Add to the scores and keep the last N.  [default: replace]",
)
@click.option(
    "--adapt",
    default="0",
    type=lambda text: text if text == "auto" else float(text),
    metavar="auto|STEP",
    help="Go through the rows in order as an adaptive stream.",
)
@click.option(
    "--population",
    type=click.Choice(["source", "target"]),
    help="For a model with weights: where the rows are from.",
)
@click.option("--register", metavar="NAME", help="[default: the parent's name]")
@_file_options
@_json
def recalibrate(**options: object) -> None:
    """Make a new version of URI from the labelled rows in DATA."""
    _run("operating.recalibrate", **options)


@main.command()
@click.argument("uri")
@click.option("--key", multiple=True, metavar="COL", help="The request's column that labels name.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", default=5000, show_default=True, help="The port to listen on.")
@click.option("--workers", default=1, type=click.IntRange(1), help="The number of processes.")
@click.option("--record/--no-record", default=True, help="Whether to record the answers.")
def serve(**options: object) -> None:
    """Serve whichever version holds the alias in URI, and record its answers."""
    _run("looping.serve", **options)


@main.command()
@click.argument("uri")
@click.argument("labels", type=_FILE)
@_known_target
@_skip_unlabelled
@click.option("--renew", is_flag=True, help="Then renew the live version, if it needs that.")
@_related
@_groups
@_file_options
@_json
def feedback(**options: object) -> None:
    """Judge the answers that URI served by the table LABELS, which has their key or answer_id."""
    _run("looping.feedback", **options)


@main.command()
@click.argument("name")
@_alias
@click.option("--force", is_flag=True, help="Go back even to a version whose last check alarmed.")
@_json
def rollback(**options: object) -> None:
    """Give an alias of the model NAME back to its previous holder."""
    _run("operating.rollback", **options)


@main.command()
@click.argument("name")
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write a self-contained page, and log it.",
)
@_json
def status(**options: object) -> None:
    """Say which versions of the model NAME are live, and whether they keep their promise."""
    _run("operating.status", **options)


@main.command()
@click.argument("uri")
@_confidence
@_json
def inspect(**options: object) -> None:
    """Describe the model at URI, and what its categories support."""
    _run("operating.inspect", **options)
