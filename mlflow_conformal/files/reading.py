"""One reader for every format. A source gives blocks of named cells, which are then typed."""

from collections.abc import Iterator
from pathlib import Path
from warnings import warn

import pandas as pd

from mlflow_conformal.core.errors import ConformalError, as_conformal_error, listing
from mlflow_conformal.files.cells import ColumnParser
from mlflow_conformal.files.header import Options
from mlflow_conformal.files.sources import TYPED_FORMATS, blocks_of, format_of
from mlflow_conformal.files.text import where
from mlflow_conformal.inputs.spelling import GAP_WORDS


class Reader(Options):
    """Reads files with these options."""

    def read(self, path: Path, allow_empty: bool = False) -> pd.DataFrame:
        """The whole table."""
        [(table, raw)] = self.chunks(path, whole=True)
        if table.empty and not allow_empty:
            fault = "No row has a target." if len(raw) else "It has a header but no rows."
            raise ConformalError(f"{path}: {fault}")
        return table

    def chunks(self, path: Path, whole: bool = False) -> Iterator[tuple[pd.DataFrame, ...]]:
        """The table in at least one piece, each typed and also as the file has it."""
        try:
            with as_conformal_error("Reading it"):
                blocks, parser = blocks_of(path, self), None
                for raw in [pd.concat(blocks)] if whole else blocks:
                    parser = parser or ColumnParser(raw, self, format_of(path)[0] in TYPED_FORMATS)
                    table = parser.parse(raw)
                    if (skipped := self._unlabelled(table[list(self.targets)])).any():
                        table = parser.parse(raw[~skipped]).infer_objects()  # No gaps, no floats.
                    yield table.reset_index(drop=True), raw
        except ConformalError as error:
            raise ConformalError(f"{path}: {error}") from error

    def _unlabelled(self, labels: pd.DataFrame) -> pd.Series:
        """Which rows lack a label. It is an error unless they are to be skipped."""
        # R writes NA for a missing label, but it is also a region. Only a model's classes tell.
        unknown = [name for name, of in self.types.items() if of.kind == "label"]
        worded = labels.filter(unknown).isin(GAP_WORDS - {"None"} | {"?"}).any(axis=1)
        missing = labels.isna().any(axis=1) | (worded & self.skip_unlabelled)
        if missing.any():
            fault = f"The target {listing(labels)} is missing in {where(labels.index[missing])}."
            if not self.skip_unlabelled:
                remedy = "No row has one." if missing.all() else "Pass --skip-unlabelled to go on."
                raise ConformalError(f"{fault} {remedy}")
            warn(f"{fault} Those rows are skipped.", stacklevel=1)
        elif worded.any():
            fault = (
                f"The target has a class such as NA, NULL or ? in {where(labels.index[worded])}."
            )
            warn(f"{fault} If it means a missing label, pass --skip-unlabelled.", stacklevel=1)
        return missing
