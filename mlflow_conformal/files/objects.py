"""Read JSON that has one object for each row."""

import json
from collections.abc import Iterator
from typing import Any, TextIO

import pandas as pd

from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.files.layout import TEXT

_REMEDY = "Write one JSON object for each row: a line each, or all in one array."


def json_objects(text: TextIO) -> Iterator[dict[str, Any]]:
    """The items of one array, or else the object on each line."""
    for number, line in enumerate(text, 1):
        array = line.lstrip().startswith("[")
        try:
            items = json.loads(line + text.read() if array else f"[{line.strip()}]")
        except json.JSONDecodeError as error:
            place = number + error.lineno - 1
            raise ConformalError(f"Line {place} is not valid: {error.msg}. {_REMEDY}") from None
        if not all(isinstance(item, dict) for item in items):
            raise ConformalError(f"It holds something other than objects. {_REMEDY}")
        alone = number == 1 and not array and not line.endswith("\n")
        if alone and any(all(isinstance(v, dict) for v in item.values()) for item in items):
            raise ConformalError(f"It is one object that holds the whole table. {_REMEDY}")
        yield from items


def json_text(column: pd.Series) -> pd.Series:
    """JSON values as text, since a column may mix their types."""
    return column.map(
        lambda v: v if isinstance(v, str) else json.dumps(v), na_action="ignore"
    ).astype(TEXT)
