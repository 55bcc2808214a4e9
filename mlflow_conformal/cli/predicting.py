"""The ``predict`` command. It holds only some of the rows at a time."""

import json
import time
from collections import Counter
from collections.abc import Iterator, Sequence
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
from mlflow_conformal.files.sources import format_of
from mlflow_conformal.flavor.loading import load
from mlflow_conformal.flavor.replies import cells_a_row

_PROGRESS_SECONDS = 5


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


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
    reader = reader_for([predictor], extra, **file_options)
    statuses: Counter[str] = Counter()

    def tables() -> Iterator[pd.DataFrame]:
        reported = time.monotonic()
        for chunk, raw in reader.chunks(data):
            X, kept = features(predictor, chunk, keep), raw[keep]
            if format_of(data)[0] == "jsonl":  # A column may mix types.
                kept = kept.map(_as_text, na_action="ignore").astype("string")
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
