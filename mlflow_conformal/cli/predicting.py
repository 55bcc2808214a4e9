"""The ``predict`` command. It holds only some of the rows at a time."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from mlflow_conformal.cli.console import Console
from mlflow_conformal.cli.tables import as_spelt, features, kinds, pop_file_options, reader_for
from mlflow_conformal.core.errors import ConformalError, as_conformal_error, count
from mlflow_conformal.core.limits import PIECE_CELLS
from mlflow_conformal.core.threads import pieces
from mlflow_conformal.files import writing
from mlflow_conformal.files.reading import COPY
from mlflow_conformal.flavor.loading import load
from mlflow_conformal.flavor.replies import cells_a_row

_PROGRESS_SECONDS = 5


def predict(
    console: Console,
    uri: str,
    data: Path,
    quantile: tuple[float, ...],
    threshold: tuple[float, ...],
    param: tuple[str, ...],
    keep: Sequence[str],
    output: Path | None,
    **options: Any,
) -> None:
    """Answer each row, in order."""
    if output is not None and output.exists() and output.samefile(data):
        raise ConformalError("--output would overwrite the input. Name another file.")
    served, file_options = load(uri).served, pop_file_options(options)
    with as_conformal_error("Reading --param"):
        own = {name: yaml.safe_load(value) for name, _, value in (p.partition("=") for p in param)}
    request = served.request(options | {"quantiles": quantile, "thresholds": threshold} | own)
    predictor, fields = served.predictor, served.fields
    keep = as_spelt(keep, predictor)
    extra = kinds(keep, "verbatim") | kinds(served.options.columns.values(), "float")
    reader = replace(reader_for([predictor], extra, **file_options), copied=keep)
    statuses: Counter[str] = Counter()

    def tables() -> Iterator[pd.DataFrame]:
        reported = time.monotonic()
        for chunk in reader.chunks(data):
            copies = {COPY + name: name for name in keep}
            kept, X = (
                chunk[list(copies)].rename(columns=copies),
                features(predictor, chunk.drop(columns=list(copies)), keep),
            )
            for piece in pieces(len(chunk), PIECE_CELLS // cells_a_row(fields, request)):
                reply = served.reply(predictor.schema.read(X.iloc[piece]), request)
                statuses.update(
                    reply["status"].tolist() if "status" in reply else {"ok": len(X.iloc[piece])}
                )
                yield writing.flatten(fields, request, reply, kept.iloc[piece])
            if time.monotonic() - reported > _PROGRESS_SECONDS:
                console.note(f"{count(statuses.total())} so far …")
                reported = time.monotonic()

    if output is None:
        writing.write_to(console.out.buffer, tables())
    else:
        writing.write(output, tables())
        console.note(f"Wrote {count(statuses.total())} to {output.resolve()}.")
    if unproven := statuses["unproven"]:
        console.note(
            f"Warning: no threshold is proven for {count(unproven)}; see the status column."
        )
    if unbounded := statuses["unbounded"] + statuses["unseen_category"]:
        needed = predictor.calibration_.rows_needed(request.confidence)
        console.note(
            f"Warning: the answer is unbounded for {count(unbounded)}; see the status column. "
            f"This level needs {count(needed, 'calibration row')} in each category."
        )
