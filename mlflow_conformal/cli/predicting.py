"""The ``predict`` command. It holds only a run of rows at a time."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlflow_conformal.cli.console import Console
from mlflow_conformal.cli.tables import as_spelt, features, kinds, pop_file_options, reader_for
from mlflow_conformal.core.categories import spell
from mlflow_conformal.core.errors import ConformalError, count
from mlflow_conformal.core.limits import PIECE_CELLS
from mlflow_conformal.core.threads import pieces
from mlflow_conformal.evaluation.description import describe
from mlflow_conformal.files import writing
from mlflow_conformal.files.reading import COPY
from mlflow_conformal.flavor.loading import load
from mlflow_conformal.flavor.replies import Question
from mlflow_conformal.flavor.serving import ServedPredictor

_PROGRESS_SECONDS = 5


def _headings(served: ServedPredictor, question: Question) -> dict[str, Sequence[str]]:
    labels = getattr(served.predictor, "labels", ())
    thresholds = [served.threshold_column] if served.threshold_column else []
    thresholds += [spell(threshold) for threshold in question.thresholds]
    return {
        "quantiles": [f"quantile_{level}" for level in question.quantiles],
        "p_below": [f"p_below_{threshold}" for threshold in thresholds],
        "p_above": [f"p_above_{threshold}" for threshold in thresholds],
        "prediction_set": [f"in_set_{label}" for label in labels],
        "p_values": [f"p_value_{label}" for label in labels],
    }


def predict(
    console: Console,
    uri: str,
    data: Path,
    quantile: tuple[float, ...],
    threshold: tuple[float, ...],
    keep: Sequence[str],
    output: Path | None,
    **options: Any,
) -> None:
    """Answer each row, in order."""
    if output is not None and output.exists() and output.samefile(data):
        raise ConformalError("--output would overwrite the input. Name another file.")
    served, file_options = load(uri).served, pop_file_options(options)
    question = served.question(options | {"quantiles": quantile, "thresholds": threshold})
    predictor, headings = served.predictor, _headings(served, question)
    keep = as_spelt(keep, predictor)
    extra = kinds(keep, "verbatim") | kinds(filter(None, [served.threshold_column]), "float")
    reader = replace(reader_for([predictor], extra, **file_options), copied=keep)
    statuses: Counter[str] = Counter()

    def tables() -> Iterator[Any]:
        reported = time.monotonic()
        for chunk in reader.chunks(data):
            copies = {COPY + name: name for name in keep}
            kept, X = (
                chunk[list(copies)].rename(columns=copies),
                features(predictor, chunk.drop(columns=list(copies)), keep),
            )
            for run in pieces(len(chunk), PIECE_CELLS // question.cells_a_row(predictor)):
                reply = served.reply(X.iloc[run], question)
                statuses.update(reply["status"].tolist())
                yield writing.flatten(reply, headings, kept.iloc[run])
            if time.monotonic() - reported > _PROGRESS_SECONDS:
                console.note(f"{count(statuses.total())} so far …")
                reported = time.monotonic()

    if output is None:
        writing.write_to(console.out.buffer, tables())
    else:
        writing.write(output, tables())
        console.note(f"Wrote {count(statuses.total())} to {output.resolve()}.")
    if unbounded := statuses["unbounded"] + statuses["unseen_category"]:
        needed = describe(predictor, float(question.confidence)).rows_needed
        console.note(
            f"Warning: the answer is unbounded for {count(unbounded)}; see the status column. "
            f"This level needs {needed} calibration rows in each category."
        )
