"""Results as text for a terminal and HTML for a notebook."""

from collections.abc import Sequence
from html import escape

import pandas as pd

from mlflow_conformal.core.errors import figure, printable

_MOST_ROWS = 40


class Displayed:
    """A result that prints as lines of text and tables."""

    def blocks(self) -> Sequence[str | pd.DataFrame]:
        """Say what to show.

        Returns
        -------
        sequence of str or DataFrame
            Lines and tables in order, the heading first.
        """
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n".join(map(as_text, self.blocks()))

    def _repr_html_(self) -> str:
        heading, *rest = self.blocks()
        return f"<div><p><strong>{escape(heading)}</strong></p>{''.join(map(_as_html, rest))}</div>"


def as_text(block: str | pd.DataFrame) -> str:
    """A line, or a table with a blank line above it."""
    if isinstance(block, str):
        return printable(block)
    return "\n" + str(block.map(figure).to_string(index=False, max_rows=_MOST_ROWS))


def _as_html(block: str | pd.DataFrame) -> str:
    if isinstance(block, str):
        return f"<p>{escape(block)}</p>"
    return str(block.map(figure).to_html(index=False, max_rows=_MOST_ROWS, border=0))
