"""Each answer must belong to its row. Forecasters sort by date, and networks can mix a batch."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd
from pandas.api import types

from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.types import Array
from mlflow_conformal.inputs.table import Table
from mlflow_conformal.models.sampling import evenly_spaced

_PROBES = 16
# Half precision and quantisation move an output a little with its batch.
_NOISE = 0.05


def in_order_of(table: Table, answer: pd.DataFrame, predicted: Sequence[object]) -> pd.DataFrame:
    """An answer that repeats the input's dates, in the order of the input.

    Other columns that repeat the input's, apart from the ``predicted`` ones, tell series apart.
    Rows that agree in all of these are taken to have kept their order.
    """
    shared = [name for name in answer if name in table.schema.types and name not in predicted]
    dates = [name for name, dtype in answer.dtypes.items() if dtype.kind == "M" and name in shared]
    if not dates or len(answer) != len(table):
        return answer
    keys = {name: ranks for name in shared if (ranks := _ranks(table.column(name), answer[name]))}
    if keys.keys().isdisjoint(dates):
        return answer
    asked, given = (np.lexsort(ranks) for ranks in zip(*keys.values(), strict=True))
    if not all(np.array_equal(ours[asked], its[given]) for ours, its in keys.values()):
        raise ConformalError(
            "The model's answer has other rows than its input. Give a model that answers each row."
        )
    return answer.iloc[given[np.argsort(asked)]]


def _ranks(asked: Array, given: pd.Series) -> tuple[Array, Array] | None:
    """Codes for the values of both columns, if one is the other in some order."""
    with suppress(TypeError, ValueError):
        ours = pd.Series(asked)
        if types.is_datetime64_any_dtype(given):
            ours = pd.to_datetime(ours.astype(str) if ours.dtype.kind in "iu" else ours, utc=True)
            given = pd.to_datetime(given, utc=True)
        first, second = np.split(pd.factorize(pd.concat([ours, given]))[0], 2)
        if np.array_equal(np.sort(first), np.sort(second)):
            return first, second
    return None


def refuse_sorting(output: Callable[[Table], Array], table: Table, model: str) -> None:
    """Raise if a model of dated rows gives the same answers when the rows are reversed."""
    if not any(
        c.kind in ("datetime", "date") or c.name == "ds" for c in table.schema.columns or ()
    ):
        return
    rows = evenly_spaced(table, _PROBES)
    forward, backward = output(rows), output(rows.take(np.arange(len(rows))[::-1]))
    if _largest(backward - forward) < 1e-6 * _largest(backward[::-1] - forward):
        raise ConformalError(
            f"The {model} sorts its rows, so its answers are not in the order of its input. "
            "Have it keep the order, or return its dates too and choose the prediction with "
            "Output(model, column=…)."
        )


def refuse_mixing(output: Callable[[Table], Array], table: Table, model: str) -> None:
    """Raise if a network's answer to a row changes with the call or the other rows."""
    rows = evenly_spaced(table, _PROBES)
    few = slice(0, max(len(rows) // 4, 2))
    among_all, alone = output(rows), output(rows.take(np.arange(len(rows))[few]))
    allowed = _NOISE * np.ptp(among_all, axis=0).max() + 1e-4 * _largest(among_all)
    if _largest(among_all[few] - alone) > allowed:
        raise ConformalError(
            f"The {model} answers a row differently from call to call, as dropout and batch "
            "normalisation do in training mode. Call its eval() before you log or export it."
        )


def _largest(values: Array) -> float:
    return float(np.abs(values).max(initial=0))
